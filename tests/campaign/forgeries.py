"""Rejection trials: certificates that are offered to the auditor for a model and a property that are violated.

A small network gets a property that only just holds, by an exact MILP, and one search certifies it. Then the weights,
the box or the thresholds move until onnxruntime shows a violation, and no further. So nearly every leaf of the
certificate is still true, and an auditor that is a little too trusting would accept it.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain
from unittest import mock

import numpy as np
import onnx
from engines import batched, compiled, neurons, neurons_after_lemmas
from models import Graph
from onnx import numpy_helper

import vere_spec
from campaign import milp
from campaign.cases import BaseTrial
from campaign.formulas import Formula, random_region, with_random_clauses
from vere_spec.audit.certificate import CASES, PASS, SPLIT
from vere_spec.audit.command import audit
from vere_spec.audit.files import Refusal
from vere_spec.network.model import Model
from vere_spec.network.runtime import open_session
from vere_spec.search import engines

SEARCHES = {"inputs": compiled, "neurons": neurons, "lemmas": neurons_after_lemmas, "batched": batched}
BISECTIONS = 12
SECONDS = 2
"""For one proof. A network whose proof takes longer gets no trials."""


def dense(g):
    return g.dense(g("Relu", g.dense(g("Relu", g.dense("x", 3, 7)), 7, 6)), 6, 2)


def convolutional(g):
    first = g("Relu", g("Conv", "x", g.random(2, 1, 2, 2), g.random(2)))
    second = g("Relu", g("Conv", first, g.random(2, 2, 2, 2), g.random(2), pads=[1, 1, 0, 0], strides=[1, 2]))
    return g.dense(g("Flatten", second), 4, 2)


def residual(g):
    first = g("Relu", g.dense("x", 3, 5))
    return g.dense(g("Relu", g("Add", first, g.dense(g("Relu", g.dense(first, 5, 4)), 4, 5))), 5, 2)


SHAPES = {dense: [1, 3], convolutional: [1, 1, 3, 3], residual: [1, 3]}
KINDS = [*((dense, search) for search in SEARCHES), (convolutional, "batched"), (residual, "batched")]
"""Each network, with each search that takes it."""


def certify(model, prop, path, search, seconds=SECONDS):
    """Whether this search by itself, with the falsifier off, says `holds` and so writes a certificate."""
    with mock.patch.object(engines, "prove", SEARCHES[search]):
        result = vere_spec.verify(model, prop, certificate=path, attack=False, timeout=seconds, threads=1)
    return result.certificate is not None


def verdict(model, prop, path):
    try:
        return "rejected" if audit(model, [prop], path) else "accepted"
    except Refusal:
        return "refused as damaged"


@dataclass(frozen=True)
class Case:
    proto: onnx.ModelProto
    formula: Formula
    x: np.ndarray
    """[points, inputs] in float32: where the formula is nearest to being true."""

    def outputs(self):
        session = open_session(self.proto.SerializeToString())
        rows = self.x.reshape(-1, *session.get_inputs()[0].shape)
        return np.array([session.run(None, {"x": row})[0].ravel() for row in rows], float)

    @property
    def is_violated(self):
        """In onnxruntime, and in exact fractions."""
        x, y = self.x.astype(float), self.outputs()
        return any(self.formula.is_true(x[k], y[k]) for k in np.flatnonzero(self.formula.margins(x, y) < 1e-9))

    def with_margin(self, margin):
        least = min(map(self.formula.exact_margin, self.x.astype(float), self.outputs()))
        return replace(self, formula=self.formula.shifted(Fraction(margin) - least))

    def save(self, stem):
        model, prop = stem.with_suffix(".onnx"), stem.with_suffix(".vnnlib")
        model.write_bytes(self.proto.SerializeToString())
        prop.write_text(self.formula.text(np.random.default_rng(0), negates=False))
        return model, prop


def tight_case(rng, network, folder, scale=2.0):
    """With its one point at the MILP's optimum; None if there is no such point."""
    g = Graph(SHAPES[network], seed=rng.integers(2**32))
    network(g)
    model, inputs = Model.load(g.save(folder / "drawn.onnx")), int(np.prod(g.shape))
    formula = random_region(rng, inputs, 2, scale)
    boxes = formula.boxes[:1] if formula.halfspaces else formula.boxes  # the halfspaces might leave another empty
    formula = replace(formula, boxes=[tuple(np.float32(box).astype(float)) for box in boxes])
    x = rng.uniform(*formula.boxes[0], (20, inputs))
    formula = with_random_clauses(rng, formula, x, model.network(x))
    try:
        _, best = milp.least_margin(model.network, formula)
    except milp.TooLarge:
        return None
    inwards = np.mean(formula.boxes[0], axis=0) - best  # a halfspace's edge has few float32 numbers
    x = np.float32([np.clip(best + step * inwards, *box) for step in (0, 1e-6, 1e-5) for box in formula.boxes])
    x = x[formula.inside(x.astype(float))]
    x = x[np.argsort(formula.margins(x.astype(float), model.network(x.astype(float))))[:1]]
    return Case(model.stored.proto, formula, x) if len(x) else None


def just_violated(changed):
    """`changed(size)` for about the least size, up to 1, at which it is violated; None if there is none."""
    found, low, high = changed(1.0), -24.0, 0.0
    if not found.is_violated:
        return None
    for _ in range(BISECTIONS):
        if (case := changed(2.0 ** (middle := (low + high) / 2))).is_violated:
            found, high = case, middle
        else:
            low = middle
    return found


def changed_weights(rng, case):
    """One tensor's, in a random direction or its opposite."""
    index = rng.integers(len(case.proto.graph.initializer))
    weights = numpy_helper.to_array(tensor := case.proto.graph.initializer[index])
    direction = 0.1 * rng.normal(size=weights.shape) * (rng.random(weights.shape) < rng.choice([0.3, 1]))

    def changed(size):
        proto = onnx.ModelProto()
        proto.CopyFrom(case.proto)
        moved = numpy_helper.from_array(np.float32(weights + size * direction), tensor.name)
        proto.graph.initializer[index].CopyFrom(moved)
        return replace(case, proto=proto)

    return just_violated(changed) or just_violated(lambda size: changed(-size))


def widened_box(rng, case):
    directions = 0.1 * rng.choice([-1, 0, 1], (6, case.x.shape[1]))

    def changed(size):
        x = np.float32(case.x + size * directions)
        ends = (np.float32([lower - 0.1 * size, upper + 0.1 * size]) for lower, upper in case.formula.boxes)
        return Case(case.proto, replace(case.formula, boxes=[tuple(box.astype(float)) for box in ends]), x)

    return just_violated(changed)


def moved_thresholds(rng, case):
    moved = case.with_margin(-(10 ** rng.uniform(-12, -7)))
    return moved if moved.is_violated else None


CHANGES = (changed_weights, changed_weights, widened_box, moved_thresholds)


def restated(proof, old, new):
    """The proof with the box and the thresholds that a prover would have stated for the `new` formula."""
    proof = {name: table.copy() for name, table in proof.items()}
    for before, after in zip(old.boxes, new.boxes, strict=True):
        proof["box"] = np.where(proof["box"] == before, after, proof["box"])
    for before, after in zip(chain(*old.clauses), chain(*new.clauses), strict=True):
        row = [*before.on_x, *before.on_y, float(before.offset)]
        proof["atoms"][(proof["atoms"] == row).all(axis=1), -1] = float(after.offset)
    return proof


def _some(rng, count):
    """A mask that picks one, a few, or all."""
    chosen = rng.random(count) < rng.choice([0, 0.2, 1])
    chosen[rng.permutation(count)[:1]] = True
    return chosen


def _without_steps(proof, dropped):
    """The tables stay consistent, so that only the replay can notice."""
    kind, count = proof["steps"][:, 1:3].T.astype(int)
    kept = {each: np.repeat(~dropped[kind == each], count[kind == each]) for each in (PASS, SPLIT, CASES)}
    by_entry = np.repeat(kept[PASS], proof["passes"][:, 3]) if "passes" in proof else None
    masks = {"steps": ~dropped, "passes": kept[PASS], "entries": by_entry, "values": by_entry}
    for name, mask in (masks | {"splits": kept[SPLIT], "cuts": kept[SPLIT], "cases": kept[CASES]}).items():
        if name in proof:
            proof[name] = proof[name][mask]


def unaltered(rng, proof):
    """Only restated."""


def dropped_leaves(rng, proof):
    node, kind = proof["steps"][:, :2].T
    leaves = np.setdiff1d(node, node[kind >= SPLIT])
    _without_steps(proof, np.isin(node, leaves[_some(rng, len(leaves))]))


def dropped_branches(rng, proof):
    forks = np.flatnonzero(proof["steps"][:, 1] >= SPLIT)
    _without_steps(proof, np.isin(np.arange(len(proof["steps"])), forks[_some(rng, len(forks))]))


def dropped_cases(rng, proof):
    if "cases" in proof:
        steps, dropped = proof["steps"], _some(rng, len(proof["cases"]))
        forks = np.flatnonzero(steps[:, 1] == CASES)
        np.subtract.at(steps[:, 2], np.repeat(forks, steps[forks, 2])[dropped], 1)
        proof["cases"] = proof["cases"][~dropped]


def dropped_clauses(rng, proof):
    """They are still listed, but ask for every atom."""
    proof["clauses"][_some(rng, len(proof["clauses"]))] = True


def _multipliers(change):
    def alter(rng, proof):
        if "values" in proof:
            chosen, values = _some(rng, len(proof["values"])), proof["values"].astype(float)
            values[chosen, 1] = change(rng, values[chosen, 1])
            proof["values"] = values

    return alter


def wild_slopes(rng, proof):
    for name in {"slopes", "values"} & proof.keys():
        proof[name] = proof[name].astype(float)
        slopes = proof[name].reshape(len(proof[name]), -1)[:, 0]
        chosen = _some(rng, len(slopes))
        slopes[chosen] += rng.normal(size=chosen.sum()) * 10 ** rng.uniform(-4, 0.5)


def moved_cuts(rng, proof):
    if "cuts" in proof:
        proof["cuts"] += _some(rng, len(proof["cuts"])) * rng.normal() * 10 ** rng.uniform(-6, 1)


def changed_indices(rng, proof):
    name = rng.choice(sorted({"steps", "passes", "splits", "cases", "entries", "columns"} & proof.keys()))
    proof[name] = proof[name].astype(int)
    proof[name].flat[rng.integers(proof[name].size)] += rng.choice([-1, 1])


def one_false_pass(rng, proof):
    """In place of the tree: one atom with a weight that is negative, or that its clause alone may have."""
    atom = rng.choice(np.unique(proof.get("entries", 0))[-len(proof["atoms"]) :])  # they are numbered last
    stated = {name: proof[name] for name in ("box", "atoms", "clauses")}
    proof.clear()
    proof |= stated | {"steps": np.array([[0, PASS, 1, 0, 0, 0]]), "passes": np.array([[-1, 0, 0, 1]])}
    proof |= {"entries": np.array([atom]), "values": np.array([[0, rng.normal()]])}


ALTERATIONS = {
    "none": unaltered,
    "dropped leaves": dropped_leaves,
    "dropped branches": dropped_branches,
    "dropped cases": dropped_cases,
    "dropped clauses": dropped_clauses,
    "scaled multipliers": _multipliers(lambda rng, m: m * (1 + rng.normal(size=len(m)) * 10 ** rng.uniform(-4, 0))),
    "negative multipliers": _multipliers(lambda rng, m: -np.abs(m) - rng.choice([0, 1])),
    "NaN multipliers": _multipliers(lambda rng, m: np.nan),
    "huge or infinite multipliers": _multipliers(lambda rng, m: np.sign(m) * rng.choice([1e30, 1e300, 1e308, np.inf])),
    "wild slopes": wild_slopes,
    "moved cuts": moved_cuts,
    "changed indices": changed_indices,
    "one false pass": one_false_pass,
}


def read_proofs(path):
    proofs = {}
    with np.load(path) as archive:
        for number, _, name in (member.partition("/") for member in archive if "/" in member):
            proofs.setdefault(number, {})[name] = archive[f"{number}/{name}"]
    return list(proofs.values())


def write_proofs(path, proofs):
    with path.open("wb") as file:
        np.savez(file, version=1, **{f"{k}/{name}": t for k, proof in enumerate(proofs) for name, t in proof.items()})


class Forgeries(BaseTrial):
    """One network and its true certificate, and all the trials that are made of those."""

    suffix = ".cert"

    def __init__(self, seed, number, folder, rounds=2):
        """Each of the `rounds` makes each change once, and offers each alteration for it."""
        super().__init__(seed, number, folder, 1.0)
        (self.network, self.search), self.rounds = KINDS[number % len(KINDS)], rounds

    def run(self):
        if not (case := tight_case(self.rng, self.network, self.path.parent)):
            return self.tally
        case = case.with_margin(10 ** self.rng.uniform(-4.3, -2))
        files = case.save(self.path)
        if not certify(*files, self.path, self.search):
            self.count("networks: not proved, so with no trial")
            return self.tally
        self.count("networks: certified")
        if (found := verdict(*files, self.path)) != "accepted":
            self.fault(f"{self.search}: a true certificate was {found}")
        proofs = read_proofs(self.path)
        self.count("networks: certified with splits" * any("splits" in proof for proof in proofs))
        for change in CHANGES * self.rounds:
            if violated := change(self.rng, case):
                self.offer(proofs, case, violated, change.__name__.replace("_", " "))
        return self.tally

    def offer(self, proofs, case, violated, change):
        files = violated.save(self.path)
        self.trial(files, proofs, change, "none, and not even restated")
        for name, alter in ALTERATIONS.items():
            forged = [restated(proof, case.formula, violated.formula) for proof in proofs]
            for proof in forged:
                with np.errstate(all="ignore"):
                    alter(self.rng, proof)
            self.trial(files, forged, change, name)

    def trial(self, files, proofs, change, alteration):
        write_proofs(self.path, proofs)
        found, kind = verdict(*files, self.path), f"{self.network.__name__}, {self.search}"
        self.count("cases", f"kind: {kind}", f"change: {change}", f"alteration: {alteration}", f"verdict: {found}")
        if found == "accepted":
            self.fault(f"{kind}: accepted after {change} (alteration: {alteration})")
