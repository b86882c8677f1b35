"""A dense simplex method for small linear programs in which every variable has two bounds (Chvátal, 1983, chapter 8).

It only proposes. The variables are scaled to ranges of about one, so the tolerances are absolute.
"""

from __future__ import annotations

import math

from vere_spec.bounds.compiled.lanes import add_scaled, kernel, lane, load, multiply_add, skip, splat, store
from vere_spec.bounds.compiled.state import LANES, Floats, Tableau

TOLERANCE = 1e-9
STEPS = 3
"""For each variable. A solve that takes more ends where it is."""
OBJECTIVE = 0
"""The variable that is minimised, and its row."""
NONE = -1


@kernel
def move(t: Tableau, column: int, value: float) -> None:
    """Give a nonbasic variable this value."""
    step = value - t.value[t.nonbasic[column]]
    if step:
        t.value[t.nonbasic[column]] = value
        for row in range(t.rows):
            t.value[t.basic[row]] += step * t.entries[row * t.width + column]
        t.work[0] += 2 * t.rows


@kernel
def pivot(t: Tableau, row: int, column: int) -> None:
    """Exchange a basic and a nonbasic variable. No value changes."""
    source = skip(t.entries, row * t.width)
    inverse, blocks = 1 / source[column], t.width // LANES
    source[column] = -1.0
    for block in range(blocks):
        store(source, block, load(source, block) * splat(-inverse))
    count = 0
    for other in range(t.rows):
        t.touched[count] = other
        count += (abs(t.entries[other * t.width + column]) > 1e-14) & (other != row)
    source[column] -= 1.0  # so that the sum below replaces this column's entries
    for k in range(count):
        target = skip(t.entries, t.touched[k] * t.width)
        add_scaled(target, source, target[column], blocks)
    source[column] = inverse
    t.basic[row], t.nonbasic[column] = t.nonbasic[column], t.basic[row]
    t.place[t.basic[row]], t.place[t.nonbasic[column]] = row, ~column
    t.work[0] += count * (2 * blocks + 8) + 6 * t.rows + 8 * t.columns


@kernel
def add_variable_to(t: Tableau, target: Floats, variable: int, factor: float) -> None:
    """Add a multiple of the variable's row, which is a unit vector if it is nonbasic."""
    if t.place[variable] < 0:
        target[~t.place[variable]] += factor
    else:
        add_scaled(target, skip(t.entries, t.place[variable] * t.width), factor, t.width // LANES)


@kernel
def excess(t: Tableau, variable: int) -> float:
    """How far it lies above its range, or if negative, below."""
    return t.value[variable] - min(max(t.value[variable], t.low[variable]), t.high[variable])


@kernel
def steepest_row(t: Tableau) -> int:
    """The row whose variable lies furthest from its range, for the length of the row (Forrest and Goldfarb, 1992)."""
    best, chosen = 0.0, NONE
    for row in range(1, t.rows):
        distance = excess(t, t.basic[row])
        if abs(distance) > TOLERANCE:
            entries, squares, norm = skip(t.entries, row * t.width), splat(0.0), 1e-6
            for block in range(t.width // LANES):
                squares = multiply_add(load(entries, block), load(entries, block), squares)
            for k in range(LANES):
                norm += lane(squares, k)
            if distance * distance > best * norm:
                best, chosen = distance * distance / norm, row
    return chosen


@kernel
def other_bound(t: Tableau, variable: int) -> float:
    return t.high[variable] if t.value[variable] == t.low[variable] else t.low[variable]


@kernel
def restore_row(t: Tableau, row: int) -> bool:
    """One dual step with the bound-flipping ratio test. False if the row's variable cannot reach its range."""
    entries, leaving, count = skip(t.entries, row * t.width), t.basic[row], 0
    sign = 1.0 if excess(t, leaving) < 0 else -1.0
    for column in range(t.columns):
        variable = t.nonbasic[column]
        room = t.low[variable] + t.high[variable] - 2 * t.value[variable]
        t.touched[count] = column
        t.ratio[count] = (abs(t.entries[column]) + 0.1 * TOLERANCE) / abs(entries[column])
        count += (sign * entries[column] * room > 0) & (abs(entries[column]) > TOLERANCE)
    while count:
        best, least = 0, math.inf
        for k in range(count):
            if t.ratio[k] < least:
                best, least = k, t.ratio[k]
        column = t.touched[best]
        variable, step = t.nonbasic[column], -excess(t, leaving) / entries[column]
        if abs(step) <= t.high[variable] - t.low[variable] + TOLERANCE:
            move(t, column, t.value[variable] + step)
            t.value[leaving] = t.low[leaving] if sign > 0 else t.high[leaving]
            pivot(t, row, column)
            return True
        move(t, column, other_bound(t, variable))
        count -= 1
        t.touched[best], t.ratio[best] = t.touched[count], t.ratio[count]
    return False


@kernel
def dual_simplex(t: Tableau) -> int:
    """Minimise from any basis. Returns a row whose variable cannot reach its range, as soon as there is one, or NONE.

    That may be the objective's, whose upper bound is thus a cutoff.
    """
    for column in range(t.columns):
        variable, cost = t.nonbasic[column], t.entries[column]
        is_low = cost > 0 if abs(cost) > TOLERANCE else t.value[variable] < t.high[variable]
        move(t, column, t.low[variable] if is_low else t.high[variable])
    for _ in range(STEPS * (t.rows + t.columns)):
        if t.value[OBJECTIVE] > t.high[OBJECTIVE]:
            return OBJECTIVE
        row = steepest_row(t)
        if row == NONE or not restore_row(t, row):
            return row
    return NONE


@kernel
def steepest_column(t: Tableau) -> int:
    """The column that lowers the objective most for its Devex weight (Harris, 1973), which is in `t.ratio`."""
    best, chosen = 0.0, NONE
    for column in range(t.columns):
        variable, cost = t.nonbasic[column], t.entries[column]
        room = t.low[variable] + t.high[variable] - 2 * t.value[variable]
        if (cost * room < -100 * TOLERANCE) & (cost * cost > best * t.ratio[column]):
            best, chosen = cost * cost / t.ratio[column], column
    return chosen


@kernel
def primal_simplex(t: Tableau, enough: float) -> None:
    """Minimise from a feasible basis, until the objective is below `enough`."""
    for column in range(t.columns):
        t.ratio[column] = 1.0
    for _ in range(STEPS * (t.rows + t.columns)):
        column = steepest_column(t)
        if column == NONE or t.value[OBJECTIVE] < enough:
            return
        entering, chosen = t.nonbasic[column], NONE
        sign, reach = -1.0 if t.entries[column] > 0 else 1.0, t.high[entering] - t.low[entering]
        for row in range(1, t.rows):
            variable, rate = t.basic[row], sign * t.entries[row * t.width + column]
            room = max(t.high[variable] - t.value[variable] if rate > 0 else t.value[variable] - t.low[variable], 0.0)
            if (room + 0.1 * TOLERANCE < reach * abs(rate)) & (abs(rate) > TOLERANCE):
                reach, chosen = (room + 0.1 * TOLERANCE) / abs(rate), row
        if chosen == NONE:
            move(t, column, other_bound(t, entering))
            continue
        entries, leaving, weight = skip(t.entries, chosen * t.width), t.basic[chosen], t.ratio[column]
        bound = t.high[leaving] if sign * entries[column] > 0 else t.low[leaving]
        move(t, column, t.value[entering] + (bound - t.value[leaving]) / entries[column])
        t.value[leaving], t.ratio[column] = bound, 1.0
        pivot(t, chosen, column)
        for other in range(t.columns):
            t.ratio[other] = max(t.ratio[other], weight * entries[other] * entries[other])
