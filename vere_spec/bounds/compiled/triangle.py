"""The linear program of one subproblem, with the triangle relaxation of each unstable ReLU (Ehlers, ATVA 2017).

It minimises the LEVEL that the clause's atoms must stay below. Stable neurons are multiplied out, and one with a bound
at zero, as a split leaves it, adds that constraint. An unstable neuron has three variables, one for each side of its
triangle: its positive part, its negative part, and its distance from the chord. A split sets one of the parts to zero.
"""

from __future__ import annotations

from vere_spec.bounds.compiled.lanes import add_scaled, kernel, load, skip, store
from vere_spec.bounds.compiled.simplex import NONE, OBJECTIVE, add_variable_to, pivot
from vere_spec.bounds.compiled.state import LANES, Floats, Program, Tableau

LEVEL = 1
NEGATIVE, CHORD = 1, 2
"""The places of an unstable neuron's variables after its positive part."""
JITTER = 1e-8
"""Costs and constants are perturbed by about this much, since the simplex method stalls where many are equal."""


@kernel
def jitter(k: int) -> float:
    return JITTER * (1 + (k * 157 & 255) / 256)


@kernel
def neuron_of(p: Program, side: int) -> tuple[int, float]:
    """For a place in the bounds: its neuron, and the sign with which that is a lower bound."""
    return (side, 1.0) if side < p.neurons else (side - p.neurons, -1.0)


@kernel
def frame_size(p: Program) -> int:
    """How many numbers a tableau takes with its variables. It is a multiple of LANES."""
    rows, width = p.shape[0], p.shape[2]
    return rows * width + 3 * LANES * ((rows + width) // LANES + 1)


@kernel
def tableau_at(p: Program, depth: int) -> Tableau:
    rows, columns, width = p.shape[0], p.shape[1], p.shape[2]
    count = rows + columns
    entries, indices = skip(p.frames, depth * frame_size(p)), skip(p.indices, 2 * depth * count)
    value = skip(entries, rows * width)
    ranges, places = (skip(value, count), skip(value, 2 * count)), (skip(indices, rows), skip(indices, count))
    return Tableau(rows, columns, width, entries, value, *ranges, indices, *places, p.touched, p.ratio, p.work)


@kernel
def copy_upwards(p: Program, depth: int, stack: Floats) -> None:
    """The tableau and the bounds at `depth`, to the next place on the stack."""
    bounds = skip(stack, 2 * p.neurons * depth)
    for n in range(2 * p.neurons):
        bounds[2 * p.neurons + n] = bounds[n]
    size, count = frame_size(p), 2 * (p.shape[0] + p.shape[1])
    source, indices = skip(p.frames, depth * size), skip(p.indices, depth * count)
    for block in range(size // LANES):
        store(skip(source, size), block, load(source, block))
    for k in range(count):
        indices[count + k] = indices[k]
    p.work[0] += size // 2


@kernel
def rows_of(p: Program, bounds: Floats, layer: int, n: int) -> int:
    """How many rows a hidden neuron needs."""
    lower, upper = bounds[n], bounds[p.neurons + n]
    return 0 if p.leak[layer] == 1 or lower > 0 or upper < 0 else 2 if lower < 0 < upper else 1


@kernel
def lay_out(p: Program, bounds: Floats) -> int:
    """Set the tableau's shape. Returns how many such tableaus there is room for."""
    rows, columns = 1 + p.atoms[0], 1 + p.inputs
    for layer in range(1, p.goal[0]):
        for n in range(p.start[layer], p.start[layer] + p.size[layer]):
            count = rows_of(p, bounds, layer, n)
            rows, columns = rows + count, columns + count // 2
    p.shape[0], p.shape[1], p.shape[2] = rows, columns, (columns + LANES - 1) // LANES * LANES
    return p.room // frame_size(p) if columns <= p.most_columns else 0


@kernel
def add_variable(p: Program, t: Tableau, is_basic: bool, n: int, rate: float, high: float) -> int:
    """The next variable, from zero to `high`. It belongs to the neuron `n`, and rises with its `z` at this `rate`."""
    rows, columns = p.shape[3], p.shape[4]
    variable = rows + columns
    if is_basic:
        t.basic[rows], t.place[variable], p.shape[3] = variable, rows, rows + 1
    else:
        t.nonbasic[columns], t.place[variable], p.shape[4] = variable, ~columns, columns + 1
    p.owner[variable], p.rate[variable], t.high[variable] = n, rate, high
    return variable


@kernel
def add_row(p: Program, t: Tableau, n: int, factor: float, rate: float, high: float) -> Floats:
    """A basic variable that starts as a multiple of the neuron's form. Returns its row."""
    variable = add_variable(p, t, True, n, rate, high)
    row = skip(t.entries, t.place[variable] * t.width)
    add_scaled(row, skip(p.forms, n * t.width), factor, t.width // LANES)
    t.value[variable] = factor * p.constant[n] + jitter(variable)
    return row


@kernel
def find_form(p: Program, t: Tableau, layer: int, n: int) -> None:
    """The neuron's value before activation, as an affine function of the columns."""
    form, blocks = skip(p.forms, n * t.width), (p.shape[4] + LANES - 1) // LANES
    p.constant[n] = p.bias[n]
    for m in range(p.start[layer - 1], p.start[layer - 1] + p.size[layer - 1]):
        weight, variable = p.weight[p.row[n] + m], p.variable[m]
        if p.passed[m]:
            add_scaled(form, skip(p.forms, m * t.width), weight * p.passed[m], blocks)
            p.constant[n] += weight * p.passed[m] * p.constant[m]
            p.work[0] += 2 * blocks
        if variable != NONE and layer > 1:
            form[~t.place[variable]] += weight * (1 - p.leak[layer - 1]) * p.unit[m]
    p.work[0] += 6 * p.size[layer - 1]


@kernel
def add_neuron(p: Program, t: Tableau, bounds: Floats, layer: int, n: int) -> None:
    lower, upper, leak, rows = bounds[n], bounds[p.neurons + n], p.leak[layer], rows_of(p, bounds, layer, n)
    p.unit[n] = unit = max(upper - lower, 1e-300)
    p.passed[n] = p.slope[n] = 1.0 if lower >= 0 else leak
    if rows or p.slope[n]:
        find_form(p, t, layer, n)
    if rows == 1:
        sign = 1.0 if lower >= 0 else -1.0
        add_row(p, t, n, sign / unit, sign / unit, 1.0)
    if rows == 2:
        above, below, rate = upper / unit, -lower / unit, 1 / ((1 - leak) * unit)
        p.variable[n], p.slope[n] = add_variable(p, t, False, n, -leak * rate, 1.01 * above), 0.0
        column = ~t.place[p.variable[n]]
        add_row(p, t, n, -1 / unit, -rate, 1.01 * below)[column] = 1.0
        add_row(p, t, n, above / unit, (below * leak + above) * rate, 1.01 * above * below)[column] = -1.0
        t.value[p.variable[n] + CHORD] += above * below


@kernel
def add_atoms(p: Program, t: Tableau) -> None:
    """The atoms on outputs share the unit of the LEVEL, and each input constraint has its own."""
    first, level_unit = p.start[p.layers], 1e-300
    for k in range(p.atoms[0]):
        atom = p.atoms[1 + k]
        n, form = first + atom, skip(p.forms, (first + atom) * t.width)
        find_form(p, t, p.layers, n)
        for i in range(p.inputs):
            form[1 + i] += p.atom_inputs[atom * p.inputs + i] * p.unit[i]
            p.constant[n] += p.atom_inputs[atom * p.inputs + i] * p.constant[i]
        p.unit[n] = abs(p.constant[n]) + 1e-300
        for column in range(t.columns):
            p.unit[n] += abs(form[column])
        if atom < p.first_constraint:
            level_unit = max(level_unit, p.unit[n])
    for k in range(p.atoms[0]):
        n, is_output = first + p.atoms[1 + k], p.atoms[1 + k] < p.first_constraint
        factor = -1 / (level_unit if is_output else p.unit[n])
        add_row(p, t, n, factor, factor, 4.0)[0] = is_output


@kernel
def build(p: Program, bounds: Floats) -> Tableau:
    """The tableau at depth zero, once it is laid out. Where the goal is a neuron's bound, that is its objective."""
    t = tableau_at(p, 0)
    for k in range(frame_size(p)):
        t.entries[k] = 0.0
    for k in range(p.neurons * t.width):
        p.forms[k] = 0.0
    for n in range(p.neurons):
        p.variable[n], p.passed[n], p.slope[n] = NONE, 0.0, 0.0
    p.shape[3] = p.shape[4] = 0
    add_variable(p, t, True, 0, 0.0, 0.0)
    add_variable(p, t, False, 0, 0.0, 2.0)
    t.entries[0], t.low[LEVEL], t.low[OBJECTIVE] = 1.0, -2.0, -2.0
    for i in range(p.inputs):
        p.variable[i] = add_variable(p, t, False, i, 0.0, 1.0)
        p.constant[i], p.passed[i] = bounds[i], 1.0
        p.forms[i * t.width + 1 + i] = p.unit[i] = bounds[p.neurons + i] - bounds[i]
    for layer in range(1, p.goal[0]):
        for n in range(p.start[layer], p.start[layer] + p.size[layer]):
            add_neuron(p, t, bounds, layer, n)
    add_atoms(p, t)
    for column in range(1, t.columns):
        t.entries[column] = jitter(column)
    if p.goal[0] == p.layers:
        pivot(t, t.rows - p.atoms[0], 0)
    else:
        n, sign = neuron_of(p, p.goal[1])
        find_form(p, t, p.goal[0], n)
        p.unit[n] = bounds[p.neurons + n] - bounds[n]
        t.entries[0], t.value[OBJECTIVE] = 0.0, sign * p.constant[n] / p.unit[n]
        add_scaled(t.entries, skip(p.forms, n * t.width), sign / p.unit[n], t.width // LANES)
    return t


@kernel
def value_of(p: Program, t: Tableau, n: int) -> float:
    """Of an input or an unstable neuron, before activation, at the tableau's point."""
    variable = p.variable[n]
    if n < p.inputs:
        return p.constant[n] + p.unit[n] * t.value[variable]
    return p.unit[n] * (t.value[variable] - t.value[variable + NEGATIVE])


@kernel
def aim_at(p: Program, t: Tableau, n: int, sign: float) -> None:
    """Make the objective `sign` times an input or an unstable neuron, in its unit."""
    for column in range(t.columns):
        t.entries[column] = 0.0
    add_variable_to(t, t.entries, p.variable[n], sign)
    if n >= p.inputs:
        add_variable_to(t, t.entries, p.variable[n] + NEGATIVE, -sign)
    t.value[OBJECTIVE] = sign * value_of(p, t, n) / p.unit[n]


@kernel
def read_multipliers(p: Program, t: Tableau, row: int, factor: float) -> None:
    """Those with which the Lagrangian bound shows how low `factor` times a row's variable can be."""
    for n in range(p.neurons):
        p.multiplier[n] = 0.0
    p.multiplier[p.owner[t.basic[row]]] = factor * p.rate[t.basic[row]]
    for column in range(t.columns):
        variable = t.nonbasic[column]
        p.multiplier[p.owner[variable]] -= factor * t.entries[row * t.width + column] * p.rate[variable]
