"""Small properties, as VNN-LIB files and as regions."""

from pathlib import Path

import numpy as np

from vere_spec.spec.region import Condition, Region

SPECS = Path(__file__).resolve().parents[1] / "specs" / "acasxu"
SQUARE = "(assert (<= -1 X_0 1)) (assert (<= -1 X_1 1))"
BAD = "(assert (>= Y_0 0))"


def declarations(inputs):
    return "".join(f"(declare-const {name} Real)" for name in [*(f"X_{i}" for i in range(inputs)), "Y_0", "Y_1"])


def write_property(path, lower, upper, outputs, bad, extra=""):
    """A box, with `bad` as the output condition; a plain box if `bad` is None."""
    lines = [f"(declare-const X_{i} Real)" for i in range(len(lower))]
    lines += [f"(declare-const Y_{j} Real)" for j in range(outputs)]
    for i, (low, high) in enumerate(zip(lower, upper, strict=True)):
        lines += [f"(assert (>= X_{i} {float(low)!r}))", f"(assert (<= X_{i} {float(high)!r}))"]
    path.write_text("\n".join([*lines, f"(assert {bad})" if bad else "", extra]))
    return path


def write_condition(path, outputs, bad):
    return write_property(path, [], [], outputs, bad)


def write_threshold(path, threshold):
    """For the toy model: Y_0 reaches `threshold` on the box [-1, 1]^2."""
    return write_property(path, [-1, -1], [1, 1], 2, f"(>= Y_0 {threshold})")


def write_query(path, threshold, kind="float32", shape="1,2"):
    """As `write_threshold`, in VNN-LIB 2.0."""
    first = "0," * shape.count(",")
    lines = [f"(declare-network net (declare-input x {kind} [{shape}]) (declare-output y {kind} [1,2]))"]
    lines += [f"(assert (>= x[{first}{i}] -1.0)) (assert (<= x[{first}{i}] 1.0))" for i in range(2)]
    path.write_text("\n".join(["(vnnlib-version <2.0>)", *lines, f"(assert (>= y[0,0] {threshold}))"]))
    return path


def region(lower, upper, rows, offsets, clauses=None, on_inputs=None, normals=None, limits=()):
    """By default the bad case is that all the atoms `rows @ y + offsets <= 0` hold."""
    lower, upper, rows, offsets, limits = (np.array(part, float) for part in (lower, upper, rows, offsets, limits))
    clauses = tuple(map(np.array, clauses or [range(len(rows))]))
    condition = Condition(rows, None if on_inputs is None else np.array(on_inputs, float), offsets, clauses)
    return Region(lower, upper, np.zeros((0, len(lower))) if normals is None else np.array(normals), limits, condition)


def at_most(row, limit, lower, upper):
    """The region in which `row @ y <= limit` is bad."""
    return region(lower, upper, [row], [-limit])


def meaning(prop):
    """Equal for two properties of plain boxes whose regions and clauses differ only in order."""

    def atoms(condition, clause):
        return frozenset((*condition.on_outputs[atom], condition.offset[atom]) for atom in clause)

    return {
        (*region.lower, *region.upper, frozenset(atoms(region.condition, c) for c in region.condition.clauses))
        for region in prop.regions
    }
