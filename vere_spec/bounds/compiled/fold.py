"""Folding: over one box, a stable neuron is linear, and can be multiplied into the weights of those after it.

What is left are the inputs, the unstable neurons and the atoms. Each is an affine function of all before it, with the
rounding errors of the neurons that it has absorbed. A fold serves every box inside the one that it was made for.
"""

from __future__ import annotations

from vere_spec.bounds.compiled.crown import NEURON_WORK, net_in, pick_rows, substitute
from vere_spec.bounds.compiled.lanes import kernel, lane, skip, splat, store
from vere_spec.bounds.compiled.neurons import bound_by_intervals, list_unstable, relax
from vere_spec.bounds.compiled.state import CHAIN, LANES, Floats, Net, State


@kernel
def pass_work(s: State, net: Net, bounds: Floats) -> tuple[int, int, int]:
    """The work of one pass through `net`, and through a new fold; and how many hidden neurons that fold would have."""
    work = folded_work = unstable_before = sources = 0
    for layer in range(s.layers + 1):
        alive = unstable = 0
        for k in range(net.member_start[layer], net.member_start[layer + 1]):
            lower, upper = bounds[net.member[k]], bounds[s.neurons + net.member[k]]
            alive += (upper > 0) | (s.leak[layer] > 0)
            unstable += (lower < 0) & (upper > 0) & (s.leak[layer] < 1)
        work += alive * (sources + NEURON_WORK)
        folded_work += unstable * (s.inputs + unstable_before + NEURON_WORK)
        sources, unstable_before = alive + sources * net.folded, unstable_before + unstable
    return work, folded_work, unstable_before


@kernel
def take_rows(s: State, chain: Net, net: Net, layer: int, first: int, count: int) -> None:
    """Find the weights, bias and error of up to LANES members of a fold."""
    pick_rows(s, layer, skip(net.member, first), count, False)
    lowered, errors, _ = substitute(s, chain, layer, s.plain_slope)
    for k in range(count):
        m, error = net.member[first + k], lane(errors, k)
        net.bias[m] = lane(lowered, k) + error
        size = abs(net.bias[m]) + error
        for place in range(net.member_start[layer]):
            n = net.member[place]
            weight = s.outer[LANES * n + k]
            net.weight[net.row[m] + place] = net.weight[net.row[n] + first + k] = weight
            size += abs(weight) * max(s.high[n], -s.low[n])
        net.error[m] = error + s.own_error[0] * size + 1e-150  # the fold's own sums round too


@kernel
def fold(s: State, slot: int, unstable: int, bounds: Floats) -> bool:
    """Fold the chain over a box with at most so many `unstable` neurons. False if there is no room, or on overflow."""
    chain, net = net_in(s, CHAIN), net_in(s, slot)
    width = s.inputs + unstable + chain.member_start[s.layers + 1] - chain.member_start[s.layers]
    if s.fold_end[slot - 1] + width * width > s.fold_room:
        return False
    s.fold_end[slot], count = s.fold_end[slot - 1] + width * width, 0
    for layer in range(s.layers + 1):
        if layer and not bound_by_intervals(s, chain, layer, bounds):
            return False
        list_unstable(s, chain, layer, bounds)
        kept, starts = (s.unstable, s.unstable_start) if 0 < layer < s.layers else (chain.member, chain.member_start)
        for k in range(starts[layer], starts[layer + 1]):
            n = kept[k]
            net.member[count], net.column[n], net.row[n] = n, count, s.fold_end[slot - 1] + count * width
            count += 1
        net.member_start[layer + 1] = count
        for first in range(net.member_start[layer], count if layer else 0, LANES):
            take_rows(s, chain, net, layer, first, min(LANES, count - first))
        relax(s, chain, layer, bounds)
        for k in range(s.unstable_start[layer], s.unstable_start[layer + 1]):  # later rows stop at these
            s.chord[s.unstable[k]] = s.intercept[s.unstable[k]] = 0.0
            store(s.plain_slope, s.unstable[k], splat(0.0))
    return True


@kernel
def fold_if_it_pays(s: State, depth: int, boxes: float) -> None:
    """Give the box at `depth` a fold of its own, if about so many `boxes` below it would save more than that costs."""
    bounds = skip(s.stack_bounds, 2 * s.neurons * depth)
    work, folded_work, unstable = pass_work(s, net_in(s, s.stack_slot[depth]), bounds)
    passes = boxes * (8 + 0.3 * unstable)
    if passes * (work - folded_work) > s.fold_price * (unstable + 4 * LANES) or not s.fold_price:
        slot = CHAIN + 1
        for waiting in range(depth):
            slot = max(slot, s.stack_slot[waiting] + 1)
        s.stack_slot[depth] = slot if fold(s, slot, unstable, bounds) else CHAIN
