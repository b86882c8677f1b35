"""The ways to prove a rule over two runs.

`rises` and `falls` are proved of the exact network, and each run's rounding error is then added to what is stated.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.network.rounding import Arithmetic
from vere_spec.network.sharing import computes_alike
from vere_spec.operators import Sigmoid, Softmax, Tanh
from vere_spec.search import engines
from vere_spec.search.attacks import Attacker
from vere_spec.search.falsifier import Falsifier
from vere_spec.search.heads import differences_on_logits, under_one_head
from vere_spec.search.pairs import PROVED_SHARE, Pair, usual_error
from vere_spec.search.proof import Obligation, Proof, Way, Witness
from vere_spec.search.scheduler import take_turns
from vere_spec.spec.region import Condition, Region
from vere_spec.spec.sampling import pull_inside

if TYPE_CHECKING:
    from vere_spec.search.batched.effect import Effect

UNREAD = "no weight that is in use reads the input, so both runs compute the same numbers"
ALIKE = "both models have the same graph and weights, so they compute the same numbers"

DISTANCES = np.geomspace(1, 1e-6, 13)
"""As shares of the input's range: the pairs that are tried round a point where the output goes the wrong way."""
HEAD_START, LATER_WEIGHT = 0.5, 0.25
"""The work that the more promising ways get before another starts, and its share beside each of them."""
CLEAR_ERRORS = 16
"""A decision that leads by so many rounding errors is clear of the boundary."""


class PairProofs:
    def __init__(self, pair: Pair) -> None:
        self._pair, self._is_constructed, self._error = pair, True, 0.0

    @property
    def remark(self) -> str:
        """On a proof of every region."""
        if self._is_constructed:
            return ALIKE if self._pair.relation.other else UNREAD
        if self._pair.relation.is_monotone:
            beyond = " beyond the tolerance" * bool(self._pair.relation.tolerance)
            return f"up to rounding: no pair goes the wrong way by more than {1.05 * self._error:.2g}{beyond}"
        return ""

    @cached_property
    def _are_alike(self) -> bool:
        return bool(self._pair.relation.other) and computes_alike(self._pair.first, self._pair.second)

    def ways(self, attacker: Attacker, version: int, region: Region) -> list[Way]:
        """For one of the joined model's versions, which is the attacker's."""
        pair, network, relation = self._pair, attacker.model.network, self._pair.relation
        plain, outputs = attacker.way(region, partial(engines.prove, network)), list(relation.outputs)
        run = pair.first.versions[version].network if relation.varied else None
        effect = run and _effect(run, pair.hull(region), relation.varied, attacker)
        is_finite = bool(effect and np.isfinite(effect.error).all())
        in_range = _in_range(run or network, pair.hull(region), is_finite)
        if self._are_alike or (effect and not effect.changes[outputs or slice(None)].any()):
            return [in_range]
        self._is_constructed = False
        if relation.decision:
            return self._of_decisions(plain._replace(prover=partial(engines.prove, under_one_head(network))))
        if not (relation.is_monotone and run and effect):
            return _of_values(plain, network, attacker.settings.arithmetic)
        if not is_finite:
            return [plain._replace(region=region.relaxed, prover=lambda _: Proof("overflow"))]
        is_group, wrong_way = len(relation.varied) > 1, effect.falls if relation.kind == "rises" else effect.rises
        slack = PROVED_SHARE * pair.allowance if is_group or wrong_way[outputs].any() else None
        self._error = max(self._error, (slack or 0) + 2 * effect.error[outputs].max())
        if slack is None:
            return [in_range]
        region = _with_offset(region, np.full(len(outputs), float(relation.tolerance) + slack))
        of_all_pairs = _of_values(plain._replace(region=region), network, "real")
        return of_all_pairs if is_group else self._along_lines(attacker, run, region) + _later(of_all_pairs)

    def _of_decisions(self, way: Way) -> list[Way]:
        """Where both runs lie on a decision boundary there is no proof, and a search would stop at the first such pair.

        A second search, which proves nothing, goes on to look for decisions that differ by more than rounding.
        """
        error = usual_error(self._pair.first, [self._pair.hull(way.region)], (0,))
        clear = _with_offset(way.region, way.region.condition.offset + CLEAR_ERRORS * error)
        return [way, *_later([way._replace(region=clear, is_proof=False)])]

    def _along_lines(self, attacker: Attacker, run: Network, region: Region) -> list[Way]:
        """By the derivative, of the logits first, and for a whole input also by its single steps."""
        from vere_spec.search.batched.slopes import prove_slopes
        from vere_spec.search.batched.strategy import torch_task

        pair, hull, condition = self._pair, self._pair.hull(region), region.condition
        (varied,), distances = pair.relation.varied, pair.distances(region, DISTANCES)
        stepped, starts = pair.stepping(attacker.model.network, region, distances[-1])
        margins = Falsifier(stepped, starts, np.random.default_rng(0), attacker.budget).margins

        def attack(x: np.ndarray) -> Witness | None:
            along = np.eye(1, pair.inputs, varied)
            pairs = [pair.at_distance(x - back * far * along, far) for far in distances for back in (0, 0.5, 1)]
            return attacker.from_points(region, pull_inside(region, np.vstack(pairs)))

        def by_slopes(network: Network, obligation: Obligation) -> Proof:
            """It branches on the other whole inputs itself."""
            obligation.region = replace(obligation.region, whole=np.setdiff1d(hull.whole, varied))
            return take_turns([torch_task(partial(prove_slopes, network, varied, obligation), attacker.budget)])

        def along(network: Network, both: Condition) -> Way:
            on_change = replace(both, on_outputs=both.on_outputs[:, network.outputs :])
            return Way(replace(hull.relaxed, condition=on_change), partial(by_slopes, network), attack, margins)

        ways = [way := along(run, condition)]
        moved = differences_on_logits(attacker.model.network, region, "real")
        if moved and isinstance(run.last, Sigmoid | Tanh | Softmax):
            ways = [along(run.head(run.nodes[-1].inputs[0]), moved[1].condition), *_later(ways)]
        if varied not in hull.whole:
            return ways
        stepped, starts = pair.stepping(attacker.model.network, region, 1)
        starts = _with_offset(starts, condition.offset / (hull.upper - hull.lower)[varied])
        return [*ways, *_of_values(way._replace(region=starts), stepped, "real")]


def _effect(run: Network, region: Region, varied: tuple[int, ...], attacker: Attacker) -> Effect:
    from vere_spec.search.batched.effect import effect
    from vere_spec.search.batched.strategy import torch_task

    return take_turns([torch_task(partial(effect, run, region, varied, attacker.settings), attacker.budget)])


def _of_values(way: Way, network: Network, arithmetic: Arithmetic) -> list[Way]:
    """Where the runs' outputs must not differ by much. If their logits do not either, that is far quicker to prove."""

    def prove(network: Network, obligation: Obligation) -> Proof:
        obligation.settings = replace(obligation.settings, arithmetic=arithmetic)
        return engines.prove(network, obligation)

    ways = [way._replace(prover=partial(prove, network))]
    if moved := differences_on_logits(network, way.region, arithmetic):
        return [way._replace(prover=partial(prove, moved[0]), region=moved[1]), *_later(ways)]
    return ways


def _in_range(network: Network, region: Region, is_shown: bool) -> Way:
    """Where the rule is true by construction, all that is left to prove is that no value overflows or is NaN."""
    never = Condition(np.zeros((1, network.outputs)), None, np.ones(1), (np.zeros(1, int),))
    prover = (lambda _: Proof("proved")) if is_shown else partial(engines.prove, network)
    return Way(replace(region, condition=never), prover, lambda _: None, lambda x: np.zeros(len(x)))


def _later(ways: list[Way]) -> list[Way]:
    return [way._replace(delay=way.delay + HEAD_START, weight=LATER_WEIGHT) for way in ways]


def _with_offset(region: Region, offset: np.ndarray) -> Region:
    return replace(region, condition=replace(region.condition, offset=offset))
