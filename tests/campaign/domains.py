"""Random declarations of a rule file's inputs, with an `if`, and their meaning worked out apart from the product's."""

import itertools
from dataclasses import dataclass

import numpy as np

MOST_LINES = 48
"""Of the settings of the inputs that do not vary. A domain of whole inputs with no more is enumerated."""


@dataclass(frozen=True)
class Domain:
    lower: np.ndarray
    upper: np.ndarray
    whole: np.ndarray
    """[inputs] flags."""
    group: list
    """The flags of the one-hot group, if there is one."""
    premise: str = ""
    meets: object = lambda x: np.ones(len(x), bool)

    @property
    def text(self):
        ranges = zip(self.lower, self.upper, self.whole, strict=True)
        lines = [f"input x{i} in {a}..{b} {'whole' if whole else 'real'}" for i, (a, b, whole) in enumerate(ranges)]
        return "\n".join([*lines, *[f"one of {names(self.group)}"] * bool(self.group), ""])

    def contains(self, x):
        inside = ((self.lower <= x) & (x <= self.upper) & ~(self.whole & (x % 1 != 0))).all(axis=1)
        return inside & (x[:, self.group].sum(axis=1) == bool(self.group)) & self.meets(x)

    def lines(self, rng, varied):
        """[lines, values, inputs]: along each, only `varied` changes, and rises. Also whether that is every point."""
        axes = [[i] for i in range(len(self.lower)) if i not in self.group] + [self.group] * bool(self.group)
        others = [axis for axis in axes if axis != varied]
        settings = list(itertools.product(*(self._values(axis, 4) for axis in others)))
        is_all = len(settings) <= MOST_LINES and bool(self.whole.all())
        along = self._values(varied, 32) if varied else np.zeros((1, 0))
        chosen = rng.permutation(len(settings))[: MOST_LINES if varied else 8 * MOST_LINES]
        x = np.zeros((len(chosen), len(along), len(self.lower)))
        x[..., [i for axis in others for i in axis]] = [[np.concatenate([[], *settings[k]])] for k in chosen]
        x[..., varied] = along
        return x, is_all

    def _values(self, axis, steps):
        if axis == self.group:
            return np.eye(len(axis))
        low, high = self.lower[axis[0]], self.upper[axis[0]]
        return np.linspace(low, high, int(high - low if self.whole[axis[0]] else steps) + 1)[:, None]


def names(inputs):
    return ", ".join(f"x{i}" for i in inputs)


def random_domain(g, inputs):
    """All its numbers are multiples of 1/64, which every type holds."""
    whole = g.rng.random(inputs) < g.pick(0, 0.5, 1, 1)
    lower = np.where(whole, g.rng.integers(-2, 1, inputs), g.rng.integers(-4, 2, inputs) / 4)
    upper = lower + np.where(whole, g.rng.choice([1, 1, 2, 3, 5], inputs), g.rng.choice([0.5, 1, 2], inputs))
    group = sorted(g.rng.permutation(inputs)[: g.pick(2, 3)].tolist()) if inputs > 2 and g.pick(0, 0, 1) else []
    lower[group], upper[group], whole[group] = 0, 1, True
    i, j = g.rng.choice(inputs, 2)
    middle, sum_ = (lower[i] + upper[i]) / 2, (lower[i] + upper[i] + lower[j] + upper[j]) / 2
    premises = [
        (f"if x{i} < {middle} then ", lambda x: x[:, i] < middle),
        (f"if x{i} + x{j} <= {sum_} then ", lambda x: x[:, i] + x[:, j] <= sum_),
        (f"if x{i} <= {middle - 1 / 8} or x{i} >= {middle + 1 / 8} then ", lambda x: abs(x[:, i] - middle) >= 1 / 8),
    ]
    return Domain(lower, upper, whole, group, *g.pick((), (), (), *premises))
