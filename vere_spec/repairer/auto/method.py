"""The default method's strategy: the output layer alone if that is cheap, then a local correction, then all layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vere_spec.errors import InputError
from vere_spec.network.graph import Network
from vere_spec.repairer.auto.freeing import dense_layers, every_neuron, significant_neurons
from vere_spec.repairer.auto.gauge import Emphasis, sample_gauge
from vere_spec.repairer.auto.lift import Lift, cheap_lifts
from vere_spec.repairer.auto.local import LocalRepair
from vere_spec.repairer.auto.margins import Margins, Points, split_off_activation
from vere_spec.repairer.auto.metric import can_change
from vere_spec.repairer.auto.settle import Settler
from vere_spec.repairer.auto.shape import Shaper
from vere_spec.repairer.auto.spare import relu_chain
from vere_spec.repairer.goal import Goal, Target
from vere_spec.repairer.task import Neuron, Proposal, Task
from vere_spec.search.falsifier import FEW_INPUTS, operations
from vere_spec.spec.region import Region

CHEAP = 0.1
"""Beyond this share of an allowance, the output layer alone costs too much."""
CLEARANCE = 0.6
"""Further attempts are made until every figure is within this share of its allowance. The gate needs the rest."""
SMALL = 1e5
"""With more multiply-adds the later steps take seconds, so a deviation is cheap if its square is."""
WIDENING = 3
OUT_OF_REACH = 8
"""After two attempts, damage this many times over the allowance is not worth a third."""
LOCAL_ATTEMPTS = 3, 6
"""In one round, and in all."""
ATTEMPTS = (80, 1.0), (200, 3.0), (500, 3.0), (500, 5.0)
"""The steps of each attempt at reshaping, and how long they are."""


@dataclass(frozen=True)
class _Candidate:
    body: Network
    settler: Settler
    """What adjusts it to new weak points."""
    used: float
    """The largest share of an allowance that it uses; infinite if some point lacks its margin."""
    neurons: tuple[Neuron, ...] = ()
    is_local: bool = False
    """Whether it is the local correction, which is fitted afresh to new weak points."""


def _least(*candidates: _Candidate) -> _Candidate:
    return min(candidates, key=lambda candidate: candidate.used)


def _share(earlier: _Candidate | None) -> float:
    """About how many decisions will change: under the default limits, a twentieth uses up an allowance."""
    return float(np.clip(earlier.used / 20 if earlier else 0, 0.005, 0.3))


class Auto:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._original, tail = split_off_activation(task.network)
        layers = [node for node in self._original.layers if can_change(self._original, node)]
        self._layers = [node for node in layers if task.options.layer in (None, task.network.layers.index(node) + 1)]
        if not self._layers:
            raise InputError("only dense layers and convolutions without groups can be repaired; try another --layer")
        self._margins, self._gauge = Margins(task.goal, tail), sample_gauge(task, self._original, tail)
        self._cheap = CHEAP if task.behaviour.rules or operations(self._original) < SMALL else CHEAP**0.5
        self._slack = task.behaviour.slack
        self._damage = self._gauge.damage(_share(None), {}, task.rng).thinned(task.rng)
        self._best = self._plain = _Candidate(self._original, self._settler(self._original), np.inf)
        """`_plain` is the best but for the local correction. Reshaping starts from it."""
        self._chain = [] if task.options.layer else relu_chain(self._original)
        self._local_attempts, self._tolerated = LOCAL_ATTEMPTS[1], self._cheap
        """Beyond that damage a local correction is tried: again, if further weak points make the last one dearer."""
        self._local: LocalRepair | None = None
        self._bounded: list[Region] = []
        self._lifts: list[Lift] = []
        self._unlifted: Counter[Region] = Counter()
        """How often a proof stalled and no lift was found."""
        self._emphasis: Emphasis = {}
        self._attempts, self._unshaped = 0, self._original

    def propose(self, goal: Goal) -> Proposal | None:
        task, self._margins.goal = self._task, goal
        for target in goal.targets:
            if len(target.stubborn_boxes):
                self._ease_proof(target)
        self._best = self._refitted(self._best.settler)
        self._plain = self._plain if self._best.is_local else self._best
        hopeless = [target.region for target in goal.targets if target.needs_bound]
        if self._chain and not self._bounded and (self._best.used > self._tolerated or (hopeless and not self._local)):
            self._try_local()
        if hopeless:
            self._bound(hopeless)
        while self._attempts < len(ATTEMPTS) and self._worth_reshaping() and not task.budget.spent:
            self._best = _least(self._reshaped(), self._best)
        if not self._best.settler.satisfied:  # there may be room for a repair, but not for the margins
            self._best = self._with_margins(self._margins.goal.targets, 1 / 32)
        if not self._best.settler.satisfied:
            return None
        network = task.network.with_layers_of(self._best.body, self._layers)
        margins = {target.region: target.margin for target in self._margins.goal.targets}
        return Proposal(network, self._best.neurons, self._best.used > self._slack, margins)

    def _try_local(self) -> None:
        """Which neurons are spared varies with the sample, so a near miss is tried again, stressing what it missed."""
        task, emphasis, least = self._task, self._emphasis, self._best if self._best.is_local else None
        for _ in range(min(LOCAL_ATTEMPTS[0], self._local_attempts)):
            self._local_attempts -= 1
            task.budget.report("Fitting a local correction")
            local = LocalRepair(task, self._original, self._chain, self._margins, self._gauge, _share(least), emphasis)
            if not local.has_room:
                self._chain = []
                return
            local.grow(self._cheap)
            found = self._corrected(local)
            if least is None or found.used < least.used:
                self._local, least, self._best = local, found, _least(found, self._best)
            if not CLEARANCE < self._best.used < OUT_OF_REACH / 2 or task.budget.spent:
                break
            emphasis = self._gauge.emphasised(emphasis, found.body)
        self._tolerated = max(CLEARANCE, 1.2 * self._best.used)

    def _corrected(self, local: LocalRepair | None) -> _Candidate:
        """The output layer does what the correction leaves, such as mending a kept property."""
        assert local
        return replace(self._settled(self._settler(local.solve()), ()), is_local=True)

    def _bound(self, regions: list[Region]) -> None:
        """Make the bound itself reach the margin: by a stronger local correction, or else by training."""
        self._bounded, self._attempts = list(dict.fromkeys([*self._bounded, *regions])), 0
        candidates = (
            [self._corrected(self._local)]
            if self._local and self._local.raise_to_bound(self._bounded_targets(), self._cheap)
            else []
        )
        if not candidates or candidates[0].used > CLEARANCE:
            self._plain = self._reshaped()
            candidates.append(self._plain)
        self._best = _least(*candidates)

    def _bounded_targets(self) -> list[Target]:
        current = {target.region: target for target in self._margins.goal.targets}
        return [current[region] for region in self._bounded]

    def _ease_proof(self, target: Target) -> None:
        """After a stall: a cheap lift if there is one. If the stalls go on, a wider margin if that costs little."""
        found = []
        if self._layers[-1] == self._original.layers[-1]:
            found = list(cheap_lifts(self._best.body, target, self._gauge, self._lifts))
        self._lifts += found
        self._unlifted[target.region] += not found
        if not found and self._unlifted[target.region] >= 2:
            wider = self._with_margins([target], WIDENING)
            if wider.used <= min(CLEARANCE, 2 * self._best.used + 0.02 * self._unlifted[target.region]):
                self._best = wider
            else:
                self._margins.goal = self._margins.goal.updated([target])

    def _with_margins(self, targets: Sequence[Target], factor: float) -> _Candidate:
        self._margins.goal = self._margins.goal.with_margins({t.region: t.margin * factor for t in targets})
        return self._refitted(self._settler(self._best.settler.base))

    def _refitted(self, settler: Settler) -> _Candidate:
        return self._corrected(self._local) if self._best.is_local else self._settled(settler, self._best.neurons)

    def _settler(self, body: Network, found: Points | None = None) -> Settler:
        settler = Settler(self._task, body, self._layers[-1], self._margins, self._damage)
        if found:
            settler.add(found)
        return settler

    def _settled(self, settler: Settler, neurons: tuple[Neuron, ...]) -> _Candidate:
        body = settler.solve(self._lifts)
        return _Candidate(body, settler, self._gauge.used(body) if settler.satisfied else np.inf, neurons)

    def _worth_reshaping(self) -> bool:
        """The longer attempts are made only for the user's own limits, and only while they may come near the best."""
        best, plain = self._best, self._plain
        if self._attempts < (1 if best.is_local and best.used < 1 else 2):
            return best.used > (CLEARANCE if self._attempts or best.is_local else self._cheap)
        reach = min(OUT_OF_REACH * self._slack, 2 * best.used)
        return best.used > CLEARANCE * self._slack and not reach < plain.used < np.inf

    def _reshaped(self) -> _Candidate:
        """Attempts grow bolder: the most significant neurons, then all of them. Each stresses the worst figures."""
        budget, start, attempt = self._task.budget, self._plain, self._attempts
        half = budget.capped(budget.seconds_left / 2)  # leave time for the proof
        task = replace(self._task, goal=self._margins.goal, budget=half)
        self._attempts, (steps, stride) = attempt + 1, ATTEMPTS[attempt]
        if not attempt:
            self._unshaped = start.body
            self._bounded = self._bounded or [
                t.region for t in task.goal.targets if t.violated and len(t.region.free) > FEW_INPUTS
            ]
        self._emphasis = self._gauge.emphasised(self._emphasis, start.body)
        damage = self._gauge.damage(_share(start), self._emphasis, task.rng).thinned(task.rng)

        neurons: tuple[Neuron, ...] = ()
        if self._bounded:
            from vere_spec.repairer.auto.certify import Certifier

            certifier = Certifier(task, start.settler.base, self._layers, self._bounded_targets(), damage)
            settler = self._settler(certifier.run(2 * steps))
        else:
            freed = every_neuron(self._original, self._layers)
            if not attempt:
                freed, neurons = significant_neurons(task, dense_layers(self._original, self._layers), damage.x)
            distance = float(np.nan_to_num(2 * damage.loss(self._unshaped(damage.x))[0], nan=1.0, posinf=1.0)) ** 0.5
            shaper = Shaper(task, start.settler.base, freed, self._margins, damage)
            settler = self._settler(shaper.run(steps, stride * distance), shaper.found)
        if task.budget.spent:
            self._attempts = len(ATTEMPTS)
        found = self._settled(settler, neurons)
        self._plain = _least(found, start)
        return found
