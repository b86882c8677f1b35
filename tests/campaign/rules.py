"""The campaign's rule files: whole inputs, one-hot groups, and rules over two runs or two models.

Pairs of runs in onnxruntime are the judge: every pair of a small whole domain, and otherwise those of a grid and the
MILP's optimum. Tolerances, slopes and thresholds are moved until the worst known pair is a hair to either side.
"""

import contextlib
import re
from decimal import Decimal
from fractions import Fraction
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx import numpy_helper
from properties import at_most

from campaign import milp
from campaign.builder import TYPES, Graph, opsets
from campaign.cases import FALSIFIER_SHARE, BaseTrial
from campaign.domains import names, random_domain
from campaign.graphs import attempt, dense, plain, random_steps
from vere_spec.api.inputs import as_subject
from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.network.graph import Network
from vere_spec.network.joining import join
from vere_spec.network.model import Model
from vere_spec.network.storage import Stored
from vere_spec.search import compiled
from vere_spec.search.batched.effect import effect
from vere_spec.search.crosscheck import Replay
from vere_spec.search.decide import decide
from vere_spec.search.pairs import PROVED_SHARE, Pair
from vere_spec.search.proof import Settings
from vere_spec.spec.rules.properties import read_rules

SECONDS = 0.1
MILP_SHARE, BATCHED_SHARE, HEAD_SHARE = 0.5, 0.5, 0.3


class Signed(Graph):
    """So large a share of its constants is positive that its paths may all have one sign."""

    positive = 0.0

    def values(self, *shape):
        values = super().values(*shape)
        return np.where(self.rng.random(shape) < self.positive * (len(shape) > 1), np.abs(values), values)


class RuleTrial(BaseTrial):
    """One random graph and domain, and a few rules of each kind."""

    suffix = ".rules"

    def __init__(self, seed, number, folder, patience=1.0):
        super().__init__(seed, number, folder, patience)
        dtype, inputs = TYPES[self.rng.choice(3, p=[0.1, 0.75, 0.15])], int(self.rng.integers(1, 5))
        self.g = g = Signed(self.rng, (1, inputs), dtype, int(self.rng.choice(opsets())), int(self.chance(0.2)))
        g.positive, self.domain = g.pick(0, 0, 0, 0.9, 1), random_domain(g, inputs)
        varied = int(self.rng.integers(inputs))
        self.varied = self.domain.group if varied in self.domain.group else [varied]
        first = g.values(inputs, g.pick(2, 3, 5))
        first[self.varied] *= g.pick(1, 1, 1, 1, 0.01, 0, self.rng.random(first.shape[1]) < 0.3)
        x = g.node("Add", g.node("MatMul", g.input, g.constant(first)), g.weights(first.shape[1]))
        x = g.node(g.pick("Relu", "Relu", "Identity", "Tanh"), x)
        y = random_steps(g, x, self.chance(0.5)) if self.chance(0.8) else dense(g, x, g.pick(1, 2))
        self.y = g.reshape(y, 1, y.size)
        if self.chance(HEAD_SHARE):
            self.y = attempt(partial(plain, g.pick("Sigmoid", "Tanh", "Softmax", "LogSoftmax")), g, self.y)

    def run(self):
        self.count("graphs")
        self.model, self.output = self.g.model(self.y), int(self.rng.integers(self.y.size))
        self.x, self.is_all = self.domain.lines(self.rng, self.varied)
        self.inside = self.domain.contains(self.x.reshape(-1, self.x.shape[-1])).reshape(self.x.shape[:2])
        self.values = self.replay(self.model, self.x)
        if not isinstance(self.model.graph, Network) or not np.isfinite(self.values).all() or not self.inside.any():
            self.count("graphs: refused, so with no case")
            return self.tally
        self.check_effect()
        self.bound()
        self.match()
        if (self.inside.sum(axis=1) > 1).any():
            self.ignore()
            self.rise()
        return self.tally

    def replay(self, model, x):
        flat = x.reshape(-1, x.shape[-1]).astype(self.g.dtype)
        return model.runtime.replay(flat).astype(float).reshape(*x.shape[:-1], -1)

    def limits(self, worst):
        """Just below the worst known value, at it or just above, and well above. Each is written exactly."""
        hair = abs(worst) * 10 ** self.rng.uniform(-7, -1)
        close = self.g.pick(np.nextafter(worst, -np.inf), worst - hair, worst - hair), self.g.pick(worst, worst + hair)
        return [*close, worst + abs(worst) * 10 ** self.rng.uniform(-1, 1)]

    def pairs(self, model=None):
        """The inputs and outputs of both runs of each known pair. The second has the higher input."""
        ordered = np.triu(self.inside[:, :, None] & self.inside[:, None], 1)
        line, first, second = ordered.nonzero()
        y = self.replay(model, self.x) if model else self.values
        return self.x[line, first], self.x[line, second], y[line, first], y[line, second]

    def with_optimum(self, pairs, first, second, sign):
        """With the pair at which the MILP finds the most of `sign * (y - y2)`, where it can."""
        if not (milp.is_piecewise_linear(first.network) and self.chance(MILP_SHARE)):
            return pairs
        domain, inputs, varied = self.domain, len(self.domain.lower), self.varied if second is first else []
        sources = np.tile(np.arange(inputs), 2)
        sources[inputs + np.array(varied, int)] = inputs + np.arange(len(varied))
        own = [*range(inputs), *varied]
        with contextlib.suppress(milp.TooLarge):
            joined = join({"a": first.network, "b": second.network}, sources=sources)
            program = milp.Program(joined, domain.lower[own], domain.upper[own])
            program.integral[1 : 1 + len(own)] = domain.whole[own]
            runs = np.split(program.x[sources], 2)
            sums = [side * (run[domain.group].sum(axis=0) - program.one) for run in runs for side in (1, -1)]
            order = np.arange(1, len(varied) + 1) @ (runs[0] - runs[1])[varied]
            gap = program.y[self.output + self.y.size] - program.y[self.output]
            best = program.minimise(sign * gap[None], [order, *sums * bool(domain.group)])[1]
            x = (
                np.where(domain.whole[own], best.round(), best)
                .astype(self.g.dtype)
                .astype(float)[sources]
                .reshape(2, -1)
            )
            if domain.contains(x).all():
                self.count("oracle: MILP")
                found = x[:1], x[1:], self.replay(first, x[:1]), self.replay(second, x[1:])
                return tuple(map(np.concatenate, zip(pairs, found, strict=True)))
        return pairs

    def check_effect(self):
        """Over the box, and along one line, where bounds are so tight that a missing error term shows."""
        for x, y in ((self.x, self.values), (self.x[:1], self.values[:1]), (self.x[:1, :1], self.values[:1, :1])):
            box = at_most([1], 0, x.min(axis=(0, 1)), x.max(axis=(0, 1)))
            found = effect(self.model.network, box, tuple(self.varied), Settings())
            exact = self.model.network(x.reshape(-1, x.shape[-1])).reshape(y.shape)
            steps = np.diff(exact, axis=1) / (1e-300 + np.abs(exact).max())
            self.count("bounds compared with onnxruntime")
            if not self.model.rewritten and (np.abs(y - exact) > found.error).any():
                self.fault("onnxruntime rounds by more than is stated")
            if ((y != y[:, :1]) & ~found.changes).any():
                self.fault("an output changes with an input that it is said not to read")
            if len(self.varied) == 1 and ((steps > 1e-9) & ~found.rises | (steps < -1e-9) & ~found.falls).any():
                self.fault("an output goes against the signs along its paths")

    def bound(self):
        x, y = self.x[self.inside], self.values[self.inside]
        for limit in self.limits(y[:, self.output].max()):
            claim = f"y{self.output} <= {Decimal(limit)}"
            self.judge("one run", claim, self.model, (x, x, y, y), lambda y, _, c=limit: y[:, self.output] > c)

    def within(self, kind, claim, pairs, other=None):
        def gaps(y, y2):
            return np.abs(y - y2)[:, self.output]

        for sign in (1, -1):
            pairs = self.with_optimum(pairs, self.model, other or self.model, sign)
        for limit in sorted({max(0.0, limit) for limit in self.limits(gaps(*pairs[2:]).max())}):
            text = f"y{self.output} {claim} within {Decimal(limit)}"
            self.judge(f"{kind}, within", text, self.model, pairs, lambda *y, c=limit: gaps(*y) > c, other)

    def decisions(self, kind, claim, model, pairs, other=None):
        if model.unclear_sign:
            return
        is_lowest = self.y.size > 1 and self.chance(0.3)

        def decision(y, of):
            return y[:, 0] > of.sign_threshold if self.y.size == 1 else (-y if is_lowest else y).argmax(axis=1)

        def differ(y, y2):
            return decision(y, model) != decision(y2, other or model)

        self.judge(
            f"{kind}, decision", f"decision {claim}", model, pairs, differ, other, "decision lowest\n" * is_lowest
        )

    def ignore(self):
        claim = f"ignores {names(self.varied)}"
        self.within("ignores", claim, self.pairs())
        self.decisions("ignores", claim, self.model, self.pairs())
        y = self.values[self.inside]
        rest = np.delete(y, self.output, axis=1).max(axis=1) if self.y.size > 1 else 0
        leads = np.sort(y[:, self.output] - rest)
        shift = -self.g.pick(*self.limits(self.g.pick(leads[-1], leads[len(leads) // 2])))
        moved = self.g.model(self.g.node("Add", self.y, self.g.constant(np.eye(self.y.size)[[self.output]] * shift)))
        self.decisions("ignores", claim, moved, self.pairs(moved))

    def match(self):
        proto, path = self.g.proto(self.y, typed=True), self.path.with_suffix(".onnx")
        tensors = [t for t in proto.graph.initializer if numpy_helper.to_array(t).dtype == self.g.dtype and t.dims]
        noise = 10 ** self.rng.uniform(-6, -1)
        for tensor in self.g.pick(tensors, tensors, tensors[-1:], tensors[:1], []):
            values = numpy_helper.to_array(tensor)
            noisy = values * (1 + noise * self.rng.standard_normal(values.shape))
            tensor.CopyFrom(numpy_helper.from_array(noisy.astype(values.dtype), tensor.name))
        with contextlib.suppress(InputError):  # noise on a Resize's scales changes a shape
            other = Model.of(Stored(Path("other.onnx"), proto))
            x, y = self.x[self.inside], self.values[self.inside]
            if isinstance(other.graph, Network) and (y2 := self.replay(other, x)).shape == y.shape:
                onnx.save(proto, path)
                self.within("matches", f'matches "{path.name}"', (x, x, y, np.nan_to_num(y2)), other)
                self.decisions("matches", f'matches "{path.name}"', self.model, (x, x, y, y2), other)
                path.unlink()

    def rise(self):
        """As it is, with a tolerance, and with a line added that leaves the steepest known fall nearly level."""
        verb, sign = self.g.pick(("rises", 1), ("rises", 1), ("falls", -1))
        claim, ranks = f"y{self.output} {verb} with {names(self.varied)}", np.arange(1, len(self.varied) + 1)
        pairs = x, x2, y, y2 = self.with_optimum(self.pairs(), self.model, self.model, sign)
        falls, runs = sign * (y - y2)[:, self.output], (x2 - x)[:, self.varied] @ ranks
        cases = [(self.model, pairs, 0.0), (self.model, pairs, max(0.0, self.g.pick(*self.limits(falls.max()))))]
        steepest = (falls[runs > 0] / runs[runs > 0]).max()
        for share in (-(10 ** self.rng.uniform(-3, -1)), 10 ** self.rng.uniform(-3, -1), self.rng.uniform(0.1, 2)):
            line = np.zeros((x.shape[1], self.y.size))
            line[self.varied, self.output] = sign * (steepest + share * abs(steepest)) * ranks
            model = self.g.model(self.g.node("Add", self.y, self.g.node("MatMul", self.g.input, self.g.constant(line))))
            cases.append((model, self.pairs(model), 0.0))
        for model, pairs, limit in cases:

            def goes_wrong(y, y2, by=0.0, limit=limit):
                return sign * (y - y2)[:, self.output] > limit + by

            self.judge("rises or falls", f"{claim} within {Decimal(limit)}", model, pairs, goes_wrong)

    def judge(self, kind, claim, model, pairs, is_bad, other=None, head=""):
        outputs = ", ".join(f"y{j}" for j in range(self.y.size))
        self.path.write_text(f"{self.domain.text}outputs {outputs}\n{head}rule r: {self.domain.premise}{claim}\n")
        (prop,) = read_rules(self.path, as_subject(model))
        self.path.unlink()
        settings, is_batched = Settings(attack=self.chance(FALSIFIER_SHARE)), self.chance(BATCHED_SHARE)
        with (
            mock.patch.object(Replay, "refutes", self.watched(kind)),
            mock.patch.object(compiled, "is_chain", lambda _: False) if is_batched else contextlib.nullcontext(),
        ):
            decision = decide(model, prop, settings, Budget.of(self.patience * SECONDS, 1))
        is_violated = is_bad(*pairs[2:]).any()
        if kind == "rises or falls" and decision.verdict == "holds" and isinstance(model.graph, Network):
            stated = float(found[1]) if (found := re.search(r"more than (\S+)", decision.reason)) else 0.0
            exact = [model.network(x) for x in pairs[:2]]
            slack = PROVED_SHARE * Pair.of(model, prop).allowance + 1e-12 * np.abs(exact).max()
            is_violated = is_bad(*pairs[2:], stated).any() or is_bad(*exact, slack).any()
        if decision.verdict == "holds" and is_violated:
            self.fault(f"{kind}: holds, but it has a known violation")
        if (witness := decision.witness) and not self.is_witness(witness, model, other, is_bad, kind):
            self.fault(f"{kind}: the witness does not violate")
        self.count(
            "cases",
            f"verdict: {kind}, {decision.verdict}",
            f"setting: falsifier {'on' if settings.attack else 'off'}",
            "setting: batched engine alone" * is_batched,
            "oracle: has a known violation" * bool(is_violated),
            "oracle: every point" * self.is_all,
            "domain: whole inputs" * bool(self.domain.whole.any()),
            "domain: one-hot group" * bool(self.domain.group),
            "domain: with an `if`" * bool(self.domain.premise),
        )

    def is_witness(self, witness, model, other, is_bad, kind):
        x = np.array([witness.x, (witness.second or witness).x], float)
        changed, rise = np.flatnonzero(x[0] != x[1]), (x[1] - x[0])[self.varied] @ np.arange(1, len(self.varied) + 1)
        is_pair = set(changed) <= set([] if other else self.varied) and (kind != "rises or falls" or rise > 0)
        y = self.replay(model, x[:1]), self.replay(other or model, x[1:])
        return is_pair and self.domain.contains(x).all() and is_bad(*np.vectorize(Fraction)(y)).all()
