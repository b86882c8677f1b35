"""The ways to prove a rule over two runs.

`rises` and `falls` are proved of the exact network, and each run's rounding error is then added to what is stated.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.network.sharing import computes_alike
from vere_spec.search import engines
from vere_spec.search.attacks import Attacker
from vere_spec.search.falsifier import Falsifier
from vere_spec.search.pairs import PROVED_SHARE, Pair
from vere_spec.search.proof import Obligation, Proof, Way, Witness
from vere_spec.search.scheduler import take_turns
from vere_spec.spec.region import Condition, Region
from vere_spec.spec.sampling import pull_inside

UNREAD = "no weight that is in use reads the input, so both runs compute the same numbers"
ALIKE = "both models have the same graph and weights, so they compute the same numbers"

DISTANCES = np.geomspace(1, 1e-6, 13)
"""As shares of the input's range: the pairs that are tried round a point where the output goes the wrong way."""
LAST_RESORT = 0.5
"""The work that the derivative and single steps get before all pairs are bounded as well."""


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
        direct = attacker.way(region, partial(engines.prove, network))
        if relation.other:
            self._is_constructed = self._are_alike
            return [_in_range(direct)] if self._are_alike else [direct]
        from vere_spec.search.batched.slopes import effect
        from vere_spec.search.batched.strategy import torch_task

        run, hull, outputs = pair.first.versions[version].network, pair.hull(region), list(relation.outputs)
        survey = partial(effect, run, hull, relation.varied, attacker.settings)
        found = take_turns([torch_task(survey, attacker.budget)])
        if not found.changes[outputs or slice(None)].any():
            return [_in_range(direct)]
        self._is_constructed = False
        if not relation.is_monotone:
            return [direct]
        if not np.isfinite(found.error).all():
            return [direct._replace(region=_fractional(region, region.whole), prover=lambda _: Proof("overflow"))]
        wrong_way = found.falls if relation.kind == "rises" else found.rises
        slack = PROVED_SHARE * pair.allowance * (len(relation.varied) > 1 or wrong_way[outputs].any())
        self._error = max(self._error, slack + 2 * found.error[outputs].max())
        if len(relation.varied) == 1 and not wrong_way[outputs].any():
            return [_in_range(direct)]
        offset = np.full(len(outputs), float(relation.tolerance) + slack)
        region = replace(region, condition=replace(region.condition, offset=offset))
        direct = direct._replace(region=region, prover=partial(_exactly, network))
        if len(relation.varied) > 1:
            return [direct]
        return [*self._along_lines(attacker, run, region), direct._replace(delay=LAST_RESORT)]

    def _along_lines(self, attacker: Attacker, run: Network, region: Region) -> Iterator[Way]:
        """By the derivative, and for a whole input also by its single steps."""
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

        def by_slopes(obligation: Obligation) -> Proof:
            return take_turns([torch_task(partial(prove_slopes, run, varied, obligation), attacker.budget)])

        on_change = replace(condition, on_outputs=condition.on_outputs[:, run.outputs :])
        yield Way(replace(_fractional(hull, [varied]), condition=on_change), by_slopes, attack, margins)
        if varied in hull.whole:
            each = replace(condition, offset=condition.offset / (hull.upper - hull.lower)[varied])
            stepped, starts = pair.stepping(attacker.model.network, region, 1)
            yield Way(replace(starts, condition=each), partial(_exactly, stepped), attack, margins)


def _in_range(way: Way) -> Way:
    """Where the rule is true by construction, all that is left to prove is that no value overflows or is NaN."""
    never = Condition(np.zeros_like(way.region.condition.on_outputs[:1]), None, np.ones(1), (np.zeros(1, int),))
    return way._replace(region=replace(way.region, condition=never))


def _fractional(region: Region, inputs: np.ndarray | list[int]) -> Region:
    return replace(region, whole=np.setdiff1d(region.whole, inputs))


def _exactly(network: Network, obligation: Obligation) -> Proof:
    obligation.settings = replace(obligation.settings, arithmetic="real")
    return engines.prove(network, obligation)
