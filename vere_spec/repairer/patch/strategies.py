"""Ways to search 3M-DNN's grid. The grid itself remembers the best point, so each may be stopped at any time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from vere_spec.repairer.patch.split import Grid

EXPLORATION = 0.02
"""How much a rarely visited branch is favoured, as a share of the best cost."""
PATIENCE = 200
"""The tree search ends after this many roll-outs in a row that meet no new grid point."""


def _moved(levels: np.ndarray, neuron: int, distance: int) -> np.ndarray:
    result = levels.copy()
    result[neuron] += distance
    return result


def greedy(grid: Grid, rng: np.random.Generator) -> None:
    """Rank all neighbours and follow the good moves while they lower the cost. When stuck, try longer ones."""
    here, length = grid.origin, 1
    while grid.is_open and length <= grid.reach:
        moves = [(neuron, sign * length) for neuron in rng.permutation(len(here)) for sign in (1, -1)]
        costs = {move: grid.cost(_moved(here, *move)) for move in moves}
        good = sorted((move for move in moves if _is_cheaper(costs[move], grid.cost(here))), key=costs.__getitem__)
        length = 1 if good else 2 * length
        while good:
            # In L-infinity only the largest move counts, so all neurons advance together. In L1 the best goes first.
            taken = []
            for move in good:
                if _is_cheaper(grid.cost(_moved(here, *move)), grid.cost(here)):
                    here = _moved(here, *move)
                    taken.append(move)
                    if grid.norm == "l1":
                        break
            good = taken


def _is_cheaper(cost: float, other: float) -> bool:
    return cost < other * (1 - 1e-9)


def random(grid: Grid, rng: np.random.Generator) -> None:
    """Independent draws, at all distances from zero and with any share of the neurons moved."""
    count = len(grid.origin)
    while grid.is_open:
        radius = int((grid.reach + 1) ** rng.random())
        moved = rng.permutation(count) < int((count + 1) ** rng.random())
        grid.cost(rng.integers(-radius, radius + 1, count) * moved)


@dataclass(eq=False)
class _Node:
    levels: np.ndarray
    lowest: float
    """The lowest cost seen at or below this node."""
    visits: int = 1
    children: list[_Node] = field(default_factory=list)


def mcts(grid: Grid, rng: np.random.Generator) -> None:
    """Monte Carlo tree search with progressive widening, since there are too many moves to try them all."""
    root, idle = _Node(grid.origin, grid.alone), 0
    while grid.is_open and idle < PATIENCE:
        path, seen = [root], len(grid.costs)
        while len(path[-1].children) ** 2 >= path[-1].visits:
            path.append(_select(path[-1], grid.lowest))
        child = _roll_out(grid, path[-1].levels, rng)
        path[-1].children.append(child)
        idle = 0 if len(grid.costs) > seen else idle + 1
        for node in path:
            node.visits, node.lowest = node.visits + 1, min(node.lowest, child.lowest)


def _select(node: _Node, lowest: float) -> _Node:
    def upper_confidence(child: _Node) -> float:
        value = lowest / child.lowest if child.lowest < math.inf else 0
        return value + EXPLORATION * math.sqrt(math.log(node.visits) / child.visits)

    return max(node.children, key=upper_confidence)


def _roll_out(grid: Grid, levels: np.ndarray, rng: np.random.Generator, length: int = 8) -> _Node:
    """Random moves, mostly short ones. The first is always kept, and each other only if it lowers the cost."""
    cost = None
    for _ in range(length):
        distance = rng.choice([-1, 1]) * rng.geometric(0.7)
        trial = _moved(levels, int(rng.integers(len(levels))), distance).clip(-grid.reach, grid.reach)
        if cost is None or _is_cheaper(grid.cost(trial), cost):
            levels, cost = trial, grid.cost(trial)
    return _Node(levels, grid.cost(levels))


def exhaustive(grid: Grid, rng: np.random.Generator) -> None:
    """Every grid point, short steps first: for cuts of a few neurons."""
    for levels in itertools.product(sorted(range(-grid.reach, grid.reach + 1), key=abs), repeat=len(grid.origin)):
        if not grid.is_open:
            break
        grid.cost(np.array(levels))


STRATEGIES: dict[str, Callable[[Grid, np.random.Generator], None]] = {
    strategy.__name__: strategy for strategy in (greedy, random, mcts, exhaustive)
}
