"""Random properties, with their VNN-LIB text and their exact meaning, worked out apart from the product's."""

from dataclasses import dataclass, replace
from decimal import Context, Decimal
from fractions import Fraction

import numpy as np

_EXACT = Context(prec=2000)


def number(value):
    """Every number here is a dyadic fraction, so its decimal form is finite."""
    value = Fraction(value)
    return str(_EXACT.divide(Decimal(value.numerator), Decimal(value.denominator)))


@dataclass(frozen=True)
class Atom:
    """`on_y @ y + on_x @ x + offset <= 0`, or `< 0`."""

    on_y: np.ndarray
    on_x: np.ndarray
    offset: Fraction
    strict: bool = False

    def values(self, x, y):
        return y @ self.on_y + x @ self.on_x + float(self.offset)

    def exact(self, x, y):
        pairs = zip([*self.on_y.tolist(), *self.on_x.tolist()], [*y.tolist(), *x.tolist()], strict=True)
        return sum(Fraction(factor) * Fraction(value) for factor, value in pairs if factor) + self.offset

    def is_true(self, x, y):
        return self.exact(x, y) < 0 if self.strict else self.exact(x, y) <= 0

    def text(self, rng):
        named = [(f"{kind}_{i}", a) for kind, row in (("Y", self.on_y), ("X", self.on_x)) for i, a in enumerate(row)]
        terms = [name if a == 1 else f"(* {number(a)} {name})" for name, a in named if a]
        left, right = terms[0] if len(terms) == 1 else f"(+ {' '.join(terms)})", number(-self.offset)
        less, more, opposite = ("<", ">", ">=") if self.strict else ("<=", ">=", ">")
        forms = f"({less} {left} {right})", f"({more} {right} {left})", f"(not ({opposite} {left} {right}))"
        return forms[rng.integers(3)]


@dataclass(frozen=True)
class Formula:
    """The bad case: in one of the boxes and all of the halfspaces, with all atoms of some clause true."""

    boxes: list
    halfspaces: list
    clauses: list

    def inside(self, x):
        """[points], leaving out those within rounding of a halfspace's edge."""
        inside = np.any([((lower <= x) & (x <= upper)).all(axis=1) for lower, upper in self.boxes], axis=0)
        for atom in self.halfspaces:
            inside &= x @ atom.on_x + float(atom.offset) < -1e-14 * (np.abs(x) @ np.abs(atom.on_x))
        return inside

    def margins(self, x, y):
        return np.min([np.max([atom.values(x, y) for atom in clause], axis=0) for clause in self.clauses], axis=0)

    def exact_margin(self, x, y):
        return min(max(atom.exact(x, y) for atom in clause) for clause in self.clauses)

    def is_true(self, x, y):
        in_box = any(((lower <= x) & (x <= upper)).all() for lower, upper in self.boxes)
        return in_box and any(all(a.is_true(x, y) for a in self.halfspaces + clause) for clause in self.clauses)

    def shifted(self, by):
        """With every margin higher by that much."""
        return replace(self, clauses=[[replace(a, offset=a.offset + by) for a in clause] for clause in self.clauses])

    def text(self, rng):
        def joined(kind, parts):
            parts = list(parts)
            return parts[0] if len(parts) == 1 and rng.random() < 0.7 else f"({kind} {' '.join(parts)})"

        def box(ends):
            pairs = enumerate(zip(*ends, strict=True))
            return joined("and", (f"(<= {number(low)} X_{i} {number(high)})" for i, (low, high) in pairs))

        first = self.clauses[0][0]
        names = [f"X_{i}" for i in range(len(first.on_x))] + [f"Y_{i}" for i in range(len(first.on_y))]
        bad = joined("or", (joined("and", (atom.text(rng) for atom in clause)) for clause in self.clauses))
        asserts = [joined("or", map(box, self.boxes)), bad, *(atom.text(rng) for atom in self.halfspaces)]
        lines = [f"(declare-const {name} Real)" for name in names]
        return "\n".join(lines + [f"(assert {asserts[i]})" for i in rng.permutation(len(asserts))])


def random_region(rng, inputs, outputs, scale):
    """A formula with no clause yet. Some inputs are fixed, and the first box's centre meets every halfspace."""
    boxes = []
    for _ in range(rng.choice([1, 1, 1, 2])):
        centre, radius = rng.uniform(-1, 1, inputs), rng.uniform(0.1, 1, inputs) * rng.choice([1, 1, 1, 0.03, 1e-6, 0])
        radius *= rng.random(inputs) < 0.85
        boxes.append((scale * (centre - radius), scale * (centre + radius)))
    lower, upper = boxes[0]
    halfspaces = []
    for _ in range(rng.choice([0, 0, 1, 2]) if inputs > 1 else 0):
        normal = _coefficients(rng, inputs)
        if width := np.abs(normal) @ (upper - lower):
            limit = normal @ (lower + upper) / 2 + rng.uniform(0.01, 0.3) * width
            halfspaces.append(Atom(np.zeros(outputs), normal, Fraction(-limit), rng.random() < 0.3))
    return Formula(boxes, halfspaces, [])


def with_random_clauses(rng, region, x, y):
    """Atoms that are true at some of the sampled points `x`, `y`, or that only compare two outputs."""

    def atom():
        on_y, on_x, strict = _coefficients(rng, y.shape[1]), np.zeros(x.shape[1]), rng.random() < 0.15
        if y.shape[1] > 1 and rng.random() < 0.3:
            return Atom(rng.permutation([1.0, -1.0, *[0.0] * (y.shape[1] - 2)]), on_x, Fraction(0), strict)
        on_x = _coefficients(rng, x.shape[1]) if rng.random() < 0.2 else on_x
        point = rng.integers(len(x))
        return Atom(on_y, on_x, -Fraction(y[point] @ on_y + x[point] @ on_x), strict)

    sizes = rng.choice([1, 1, 2, 3], rng.choice([1, 1, 1, 2, 5]))
    return replace(region, clauses=[[atom() for _ in range(size)] for size in sizes])


def _coefficients(rng, size):
    row = rng.choice([-2, -1, -0.375, 0.5, 1, 3], size) * (rng.random(size) < 2 / size)
    row[rng.integers(size)] = rng.choice([-1, 1])
    return row
