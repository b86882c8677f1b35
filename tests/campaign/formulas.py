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


@np.errstate(over="ignore")
def nearest(value, kind):
    """The number of that type that is nearest to an exact value. A tie keeps the cast's own choice."""
    cast = kind.type(float(value))
    if not np.isfinite(cast):
        return cast
    neighbours = [np.nextafter(cast, kind.type(end)) for end in (-np.inf, np.inf)]
    return min(filter(np.isfinite, [cast, *neighbours]), key=lambda near: abs(Fraction(float(near)) - Fraction(value)))


@dataclass(frozen=True)
class Atom:
    """`on_y @ y + on_x @ x + offset <= 0`, or `< 0`."""

    on_y: np.ndarray
    on_x: np.ndarray
    offset: Fraction
    strict: bool = False
    ballast: float = 0.0
    """Added to both sides. In a floating-point type it absorbs the last digits of the sum."""

    def values(self, x, y):
        return y @ self.on_y + x @ self.on_x + float(self.offset)

    def exact(self, x, y):
        pairs = zip([*self.on_y.tolist(), *self.on_x.tolist()], [*y.tolist(), *x.tolist()], strict=True)
        return sum(Fraction(factor) * Fraction(value) for factor, value in pairs if factor) + self.offset

    @np.errstate(all="ignore")
    def is_true(self, x, y, kind=None):
        """In exact arithmetic, or from left to right in the type `kind`."""
        if kind is None:
            left, right = self.exact(x, y), 0
        else:
            pairs = zip([*self.on_y, *self.on_x, self.ballast], [*y, *x, 1], strict=True)
            left = sum((kind.type(factor) * kind.type(value) for factor, value in pairs if factor), kind.type(0))
            right = nearest(Fraction(self.ballast) - self.offset, kind)
        return left < right if self.strict else left <= right

    def text(self, rng, name, negates):
        rows = ("Y", self.on_y), ("X", self.on_x)
        named = [(name.format(letter, i), a) for letter, row in rows for i, a in enumerate(row)]
        terms = [variable if a == 1 else f"(* {number(a)} {variable})" for variable, a in named if a]
        terms += [number(self.ballast)] * bool(self.ballast)
        left = terms[0] if len(terms) == 1 else f"(+ {' '.join(terms)})"
        right = number(Fraction(self.ballast) - self.offset)
        less, more, opposite = ("<", ">", ">=") if self.strict else ("<=", ">=", ">")
        forms = f"({less} {left} {right})", f"({more} {right} {left})", f"(not ({opposite} {left} {right}))"
        return forms[rng.integers(2 + negates)]


@dataclass(frozen=True)
class Formula:
    """The bad case: in one of the boxes and all of the halfspaces, with all atoms of some clause true."""

    boxes: list
    halfspaces: list
    clauses: list
    kind: np.dtype | None = None
    """The type that it declares in VNN-LIB 2.0. None for a 1.0 file, which is exact."""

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
        boxes = self.boxes
        if self.kind is not None:
            x, boxes = x.astype(self.kind), np.array(boxes).astype(self.kind)
        in_box = any(((lower <= x) & (x <= upper)).all() for lower, upper in boxes)
        return in_box and any(all(a.is_true(x, y, self.kind) for a in self.halfspaces + c) for c in self.clauses)

    def typed(self, rng, kind, size):
        """As a VNN-LIB 2.0 file. Some atoms get a ballast so large that a sum of this `size` keeps few digits."""

        def loaded(atom):
            power = np.floor(np.log2(size) + (1 - rng.random() ** 2) * (np.finfo(kind).nmant + 1))
            fits = np.finfo(kind).minexp < power < np.finfo(kind).maxexp - 2
            return replace(atom, ballast=rng.choice([-1, 1]) * 2.0**power) if fits and rng.random() < 0.4 else atom

        return replace(self, clauses=[list(map(loaded, clause)) for clause in self.clauses], kind=kind)

    def shifted(self, by):
        """With every margin higher by that much."""
        return replace(self, clauses=[[replace(a, offset=a.offset + by) for a in clause] for clause in self.clauses])

    def text(self, rng, negates=True):
        """Without `negates` it has no `not`."""
        name = "{}_{}" if self.kind is None else "{}[{}]"

        def joined(kind, parts):
            parts = list(parts)
            return parts[0] if len(parts) == 1 and rng.random() < 0.7 else f"({kind} {' '.join(parts)})"

        def box(ends):
            pairs = enumerate(zip(*ends, strict=True))
            return joined(
                "and", (f"(<= {number(low)} {name.format('X', i)} {number(high)})" for i, (low, high) in pairs)
            )

        first = self.clauses[0][0]
        names = [f"X_{i}" for i in range(len(first.on_x))] + [f"Y_{i}" for i in range(len(first.on_y))]
        bad = joined(
            "or", (joined("and", (atom.text(rng, name, negates) for atom in clause)) for clause in self.clauses)
        )
        asserts = [joined("or", map(box, self.boxes)), bad, *(a.text(rng, name, negates) for a in self.halfspaces)]
        lines = [f"(declare-const {scalar} Real)" for scalar in names]
        if self.kind is not None:
            x, y = (f"{self.kind} [{len(row)}]" for row in (first.on_x, first.on_y))
            lines = ["(vnnlib-version <2.0>)", f"(declare-network net (declare-input X {x}) (declare-output Y {y}))"]
        return "\n".join(lines + [f"(assert {asserts[i]})" for i in rng.permutation(len(asserts))])


def random_region(rng, inputs, outputs, scale, origin=0):
    """A formula with no clause yet. Some inputs are fixed, and the first box's centre meets every halfspace."""
    boxes = []
    for _ in range(rng.choice([1, 1, 1, 2])):
        centre, radius = rng.uniform(-1, 1, inputs), rng.uniform(0.1, 1, inputs) * rng.choice([1, 1, 1, 0.03, 1e-6, 0])
        radius *= rng.random(inputs) < 0.85
        boxes.append((origin + scale * (centre - radius), origin + scale * (centre + radius)))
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
