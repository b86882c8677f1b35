"""Running the campaign. A case is one graph, formula and arithmetic, with every verdict that we gave on it.

Each formula is moved so that its least known margin is zero, or a hair to either side. A `holds` is then wrong if a
known point violates, and the thinner that violation, the smaller the fault in a bound that it shows.
"""

import itertools
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from itertools import product
from unittest import mock

import numpy as np
from engines import batched, batched_neurons, boxes, margin_search, neurons, neurons_after_lemmas

from campaign import milp
from campaign.formulas import random_region, with_random_clauses
from campaign.graphs import random_model
from vere_spec.bounds.batched import circuit
from vere_spec.bounds.batched.outputs import output_bounds
from vere_spec.bounds.compiled import problem
from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.network.graph import Network
from vere_spec.search.attacks import Attacker
from vere_spec.search.batched import splitting, strategy
from vere_spec.search.compiled import applies, splits_neurons
from vere_spec.search.crosscheck import Replay
from vere_spec.search.decide import decide
from vere_spec.search.proof import MAX_SPLIT_INPUTS, Obligation, Settings
from vere_spec.spec.covering import covering
from vere_spec.spec.vnnlib import read_property

CHAIN_SHARE = 0.5
"""Of the graphs. A chain gets many more cases than another graph, because its engine is so much faster."""
REGIONS, FORMULAS = 2, {True: 8, False: 1}
"""For each graph, and for each region of a chain or another graph. Every formula gets three thresholds."""
MILP_SHARE = {True: 0.15, False: 0.5}
SECOND_ENGINE_SHARE, FALSIFIER_SHARE, REAL_SHARE = 0.03, 0.1, 0.25
NEURONS_EVERY = {True: 13, False: 1}
"""The batched engine splits neurons by itself in one of so many cases, where the compiled one applies or does not."""
TYPED_SHARE = 0.25  # of the formulas that are judged in floating point
FOLDED_SHARE = 0.5  # left to itself, the compiled engine would seldom fold networks this small
SECONDS = {"compiled": 0.01, "batched": 0.06}
"""For one verdict. Running out gives `unknown`, so a slow machine finds fewer faults but never a false one."""


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)

    def __iadd__(self, other):
        self.counts += other.counts
        self.faults += other.faults
        return self


class BaseTrial:
    """The same `seed` and `number` give the same cases."""

    suffix = ".vnnlib"

    def __init__(self, seed, number, folder, patience):
        self.rng, self.patience = np.random.default_rng([seed, number]), patience
        self.label, self.path = f"seed {seed}, graph {number}", folder / f"{seed}-{number}{self.suffix}"
        self.tally = Tally()

    def count(self, *kinds):
        self.tally.counts.update(kind for kind in kinds if kind)

    def fault(self, what):
        self.tally.faults.append(f"{self.label}, case {self.tally.counts['cases']}: {what}")

    def chance(self, share):
        return self.rng.random() < share

    def watched(self, engine):
        """The last comparison with onnxruntime would hide a wrong proof, so here it is a fault if it has to act."""
        refutes = Replay.refutes

        def watch(*arguments):
            if refuted := refutes(*arguments):
                self.fault(f"{engine}: proved, but onnxruntime refutes it inside the region")
            return refuted

        return watch


class Trial(BaseTrial):
    """One random graph and all the cases on it."""

    def __init__(self, seed, number, folder, patience=1.0):
        super().__init__(seed, number, folder, patience)
        self.chain = bool(self.rng.random() < CHAIN_SHARE)
        self.model, self.badly_scaled, self.origin = random_model(self.rng, self.chain)

    def run(self):
        self.count("graphs")
        if not isinstance(self.model.graph, Network):
            self.count("graphs: refused, so with no case")
            return self.tally
        self.network, runtime = self.model.network, self.model.runtime
        for _ in range(REGIONS):
            scale = 10.0 ** self.rng.uniform(-3, 3) if self.badly_scaled else 1.0
            region = random_region(self.rng, runtime.inputs, runtime.outputs, scale, self.origin)
            x = self.sample(region)
            with np.errstate(all="ignore"):
                y = runtime.replay(x).astype(float)
            self.check_bounds(region, x, y)
            for _ in range(FORMULAS[self.chain]):
                self.run_formula(with_random_clauses(self.rng, region, x, np.clip(np.nan_to_num(y), -1e99, 1e99)), x, y)
        self.path.unlink(missing_ok=True)
        return self.tally

    def sample(self, region):
        """Inner points, faces, corners and the centres."""
        points = []
        for lower, upper in region.boxes:
            shares = self.rng.uniform(-0.3, 1.3, (100, len(lower)))
            shares[:25], shares[25] = np.sign(shares[:25] - 0.5) + 0.5, 0.5
            points.append(np.clip(lower + shares * (upper - lower), lower, upper))
        x = np.unique(np.concatenate(points), axis=0)
        return x[region.inside(x)]

    def check_bounds(self, region, x, y):
        """Over a box, and at a single point, where all that is left of a bound is its allowance for rounding."""
        for (lower, upper), slow in product((region.boxes[0], (x[0], x[0])), (circuit.SLOW, 0)):
            with mock.patch.object(circuit, "SLOW", slow):
                bounds = np.array([output_bounds(version.network, lower, upper) for version in self.model.versions])
            outputs = y[((lower <= x) & (x <= upper)).all(axis=1)]
            self.count("bounds compared with onnxruntime")
            if np.isfinite(bounds).all() and not any(((a <= outputs) & (outputs <= b)).all() for a, b in bounds):
                self.fault("onnxruntime's output is outside the batched engine's bounds")

    def search(self, formula, x):
        """Points near a local minimum of the margin."""
        with np.errstate(all="ignore"):
            for reach in np.geomspace(0.3, 1e-5, 8):
                x = x[np.argsort(formula.margins(x, self.network.trace(x)[-1]))[:6]]
                lower, upper = next(box for box in formula.boxes if ((box[0] <= x[0]) & (x[0] <= box[1])).all())
                near = np.clip(
                    x[0] + reach * (upper - lower) * self.rng.standard_normal((40, len(lower))), lower, upper
                )
                x = np.vstack([x, near[formula.inside(near)]])
        return x[:12]

    def optimum(self, formula):
        """The MILP's least margin and its input, for a share of the cases where its tolerances can be trusted."""
        is_plain = not self.badly_scaled and not self.model.rewritten
        if is_plain and milp.is_piecewise_linear(self.network) and self.chance(MILP_SHARE[self.chain]):
            try:
                return milp.least_margin(self.network, formula)
            except milp.TooLarge:
                pass
        return None, None

    def run_formula(self, formula, x, y):
        optimum, where = self.optimum(formula)
        found = self.search(formula, x)
        if where is not None:
            clipped = np.array([np.clip(where, *box) for box in formula.boxes])
            found = np.vstack([found, clipped[formula.inside(clipped)]])
        x, arithmetic = np.vstack([x, found]), "real" if self.chance(REAL_SHARE) else "float"
        with np.errstate(all="ignore"):
            y = self.network(x) if arithmetic == "real" else np.vstack([y, self.model.runtime.replay(found)])
            finite = (np.abs(y) < 1e100).all(axis=1)
        overflows = arithmetic == "float" and not np.isfinite(y).all()
        x, y = x[finite], y[finite]
        if not len(x):
            self.run_case(formula, arithmetic, x, "may overflow" * overflows, None)
            return
        order = np.argsort(formula.margins(x, y))
        x, y, size = x[order], y[order], np.abs(y).max() + np.ptp(formula.margins(x, y)) + 1e-30
        least = formula.exact_margin(x[0], y[0])
        if arithmetic == "float" and self.chance(TYPED_SHARE):
            formula, optimum = formula.typed(self.rng, self.network.input_type, size), None
        # A float64 run stands in for real arithmetic, so there a point has to violate by more than a hair.
        hair = Fraction(1e-11 * size if arithmetic == "real" else 0)
        step = Fraction(size * 10 ** self.rng.uniform(-9, -3))
        either = self.rng.choice([-2 * hair - step, step, -2 * hair - step * 100, -least, least])
        for margin in (
            -2 * hair,
            least if self.chance(0.2) else either,
            Fraction(size * 10 ** self.rng.uniform(-3, 0)),
        ):
            moved = formula.shifted(margin - least)
            strictest = moved.shifted(hair)
            rows = np.flatnonzero(moved.margins(x, y) <= (1e-12 * size if moved.kind is None else np.inf))[:4]
            bad = x[[row for row in rows if strictest.is_true(x[row], y[row])]]
            truth = "has a known violation" if len(bad) else "may overflow" * overflows
            exact = None if optimum is None else (optimum + float(margin - least)) / max(1.0, size)
            self.run_case(moved, arithmetic, bad, truth, exact)

    def run_case(self, formula, arithmetic, bad, why_unsafe, exact):
        """`bad` are inputs that are known to violate, and `exact` is the MILP's least margin over the outputs' size."""
        price = 0 if self.chance(FOLDED_SHARE) else problem.FOLD_PRICE
        large = splitting.LARGE_CIRCUIT * (self.tally.counts["cases"] % 2)  # else no circuit here gets the kernel
        slow = circuit.SLOW * (self.tally.counts["cases"] % 4 // 2)  # nor the patches
        sweeps = self.tally.counts["cases"] % 3 == 0  # and splitting inputs would end before the first sweep
        with (
            mock.patch.multiple(strategy, FIRST_SEARCH=0, HEAD_START=-0.1) if sweeps else nullcontext(),
            mock.patch.object(problem, "FOLD_PRICE", price),
            mock.patch.object(splitting, "LARGE_CIRCUIT", large),
            mock.patch.object(circuit, "SLOW", slow),
        ):
            self.judge(formula, arithmetic, bad, why_unsafe, exact)

    def judge(self, formula, arithmetic, bad, why_unsafe, exact):
        self.path.write_text(formula.text(self.rng))
        try:
            prop, settings = read_property(self.path), Settings(arithmetic, attack=self.chance(FALSIFIER_SHARE))
        except InputError:
            if formula.kind is None or len(bad):
                raise
            self.count("formulas: left empty by their type, so with no case")
            return
        compiled = all(applies(self.network, region) for region in prop.regions)
        engine = "compiled" if compiled else "batched"
        with mock.patch.object(Replay, "refutes", self.watched(engine)):
            decision = decide(self.model, prop, settings, self.budget(engine))
        if prop.query:
            prop = covering(prop, Replay.of(self.model, prop, 0).y, self.model.output_limit)
        verdicts = {engine: (decision.verdict, decision.witness)}
        if compiled and self.chance(SECOND_ENGINE_SHARE):
            verdicts["batched"] = self.verdict_alone(batched, "batched", prop, arithmetic)
        has_few_inputs = all(0 < len(region.free) <= MAX_SPLIT_INPUTS for region in prop.regions)
        if has_few_inputs and "batched" in verdicts:  # beside the boxes, the other batched searches seldom finish first
            verdicts["boxes"] = self.verdict_alone(boxes, "batched", prop, arithmetic)
            if not compiled:
                few = self.tally.counts["cases"] % 3 > 0  # else as with many inputs
                make = partial(strategy.batched_task, splits_inputs=few)
                verdicts["batched alone"] = self.verdict_alone(partial(batched, make=make), "batched", prop, arithmetic)
        turn, place = divmod(self.tally.counts["cases"], NEURONS_EVERY[compiled])
        if not place:  # with so few inputs, splitting them would finish before the first neuron is split
            search = partial(batched_neurons, first_search=2 * (turn % 2))
            verdicts["batched neurons"] = self.verdict_alone(search, "batched", prop, arithmetic)
        if all(splits_neurons(self.network, region) for region in prop.regions):
            search = neurons_after_lemmas if self.tally.counts["cases"] % 2 else neurons
            verdicts["neuron"] = self.verdict_alone(search, "compiled", prop, arithmetic)
        self.describe(formula, settings, why_unsafe, exact, verdicts)

        tolerance = 1e-5 + 100 * float(np.finfo(self.network.precision).eps)
        if exact is not None and exact < -tolerance:
            why_unsafe = why_unsafe or "is violated by the MILP"
        for name, (verdict, witness) in verdicts.items():
            if witness and not self.is_witness(formula, prop, witness.x):
                self.fault(f"{name}: the witness does not violate")
            if witness and exact is not None and exact > tolerance:
                self.fault(f"{name}: violated, but the MILP proves it")
            if verdict == "holds" and why_unsafe:
                self.fault(f"{name}: holds, but it {why_unsafe}")
        if arithmetic == "float" and {"holds", "violated"} <= {verdict for verdict, _ in verdicts.values()}:
            self.fault("the engines contradict each other")
        if compiled and len(bad) and not self.stays_open(prop, arithmetic, bad):
            self.fault("compiled: a box with a known violation was closed")

    def describe(self, formula, settings, why_unsafe, exact, verdicts):
        atoms = [atom for clause in formula.clauses for atom in clause]
        self.count(
            "cases",
            f"model: {self.network.input_type}",
            "model: badly scaled" * self.badly_scaled,
            "model: onnxruntime may rewrite it" * bool(self.model.rewritten),
            "formula: typed VNN-LIB 2.0" * (formula.kind is not None),
            "formula: several boxes" * (len(formula.boxes) > 1),
            "formula: linear input constraints" * bool(formula.halfspaces),
            "formula: mixed atoms" * any(atom.on_x.any() for atom in atoms),
            "formula: strict atoms" * any(atom.strict for atom in atoms),
            f"setting: {settings.arithmetic} arithmetic",
            f"setting: falsifier {'on' if settings.attack else 'off'}",
            f"oracle: {why_unsafe}" * bool(why_unsafe),
            "setting: folds at every split" * ("compiled" in verdicts and not problem.FOLD_PRICE),
            "oracle: MILP" * (exact is not None),
            "oracle: both engines" * ({"compiled", "batched"} <= verdicts.keys()),
            *(f"verdict: {name} engine, {verdict}" for name, (verdict, _) in verdicts.items()),
        )

    def budget(self, engine):
        return Budget.of(self.patience * SECONDS[engine], 1)

    def verdict_alone(self, search, engine, prop, arithmetic):
        """Of one search by itself, with the falsifier off."""
        budget, settings, proofs = self.budget(engine), Settings(arithmetic, attack=False), []
        for version, region in itertools.product(self.model.versions, prop.regions):
            find_witness = partial(Attacker(version, prop, settings, budget).from_points, region)
            proofs.append(search(version.network, Obligation(region, settings, budget, find_witness)))
            if proofs[-1].witness:
                return "violated", proofs[-1].witness
        return "holds" if all(proof.status == "proved" for proof in proofs) else "unknown", None

    def is_witness(self, formula, prop, x):
        """`x` may stand for a real point that rounds to it. The product names that point, and it is judged here."""
        y, meant = self.model.runtime.replay(x[None])[0].astype(float), [x.astype(float)]
        for point in filter(None, (region.real_point(x, y) for region in prop.regions if formula.kind is None)):
            meant.append(np.array([Fraction(point.input(i)) for i in range(len(x))]))
        return any((point.astype(float).astype(x.dtype) == x).all() and formula.is_true(point, y) for point in meant)

    def stays_open(self, prop, arithmetic, bad):
        """Whether each violating input is in a box that the search has not proved, with no witness to end it early."""
        seen = bad.astype(self.network.input_type).astype(float) if arithmetic == "float" else bad
        covered = np.zeros(len(bad), bool)
        for version, region in itertools.product(self.model.versions, prop.regions):
            search = margin_search(version.network, region, 2, arithmetic)
            for left in (search.failed, search.open):
                lower, upper = (search.inputs(end)[:, None] for end in (left.lower, left.upper))
                covered |= ((lower <= seen) & (seen <= upper)).all(axis=2).any(axis=0)
        return covered.all()
