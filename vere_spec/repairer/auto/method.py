"""The default method's strategy: the output layer alone where that is cheap, and hidden neurons too where it is not."""

from __future__ import annotations

import numpy as np

from vere_spec.errors import InputError
from vere_spec.network.graph import Network
from vere_spec.repairer.auto.damage import P, sample_damage
from vere_spec.repairer.auto.demands import Demands, Points, split_off_activation
from vere_spec.repairer.auto.freeing import every_neuron, significant_neurons
from vere_spec.repairer.auto.lift import cheap_lifts
from vere_spec.repairer.auto.metric import can_change
from vere_spec.repairer.auto.settle import Settler
from vere_spec.repairer.auto.shape import Shaper, with_body
from vere_spec.repairer.task import Neuron, Proposal, Task

LOST_DECISIONS = 0.003
"""The share of decisions beyond which the output layer alone costs too much."""
SHAPING_STEPS = (60, 150, 400)


class Auto:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._original, tail = split_off_activation(task.network)
        layers = [node for node in self._original.layers if can_change(self._original, node)]
        self._layers = [node for node in layers if task.options.layer in (None, task.network.layers.index(node) + 1)]
        if not self._layers:
            raise InputError("only dense layers and convolutions without groups can be repaired; try another --layer")
        self._demands = Demands(task.targets, tail)
        self._damage = sample_damage(task, self._original)
        self._settler = self._new_settler(self._original)
        self._body, self._attempts = self._original, 0
        self._neurons: tuple[Neuron, ...] = ()

    def propose(self) -> Proposal | None:
        for target in self._task.targets:
            if len(target.stubborn_boxes) and self._layers[-1] == self._original.layers[-1]:
                self._settler.lifts += cheap_lifts(self._body, target, self._damage, self._settler.lifts)
        self._body = self._settler.solve()
        while self._attempts < len(SHAPING_STEPS) and self._costs_too_much() and not self._task.budget.spent:
            self._reshape()
        if not self._settler.satisfied and self._attempts == len(SHAPING_STEPS):
            return None
        return Proposal(with_body(self._task.network, self._body), self._neurons)

    def _new_settler(self, body: Network, found: Points | None = None) -> Settler:
        settler = Settler(self._task, body, self._layers[-1], self._demands, self._damage)
        if found:
            settler.add(found)
        return settler

    def _lost(self, body: Network, settler: Settler) -> float:
        return self._damage.lost(body(self._damage.x)) if settler.satisfied else np.inf

    def _costs_too_much(self) -> bool:
        """A first try at hidden neurons is made for a small loss. Later ones only to stay clear of the limits."""
        behaviour = self._task.behaviour
        limit = 1 - behaviour.min_agreement / 100 if behaviour.rules else behaviour.deviation_limit
        bearable = 0.6 * limit if self._attempts else min(0.6 * limit, LOST_DECISIONS if behaviour.rules else 0.02)
        if P("V", 0):
            print("lost", self._lost(self._body, self._settler), self._attempts)
        return self._lost(self._body, self._settler) > bearable

    def _reshape(self) -> None:
        """The first attempt frees the most significant neurons, and later ones all. The better result stays."""
        task, neurons = self._task, self._neurons
        task.budget.report("Reshaping hidden neurons")
        if self._attempts:
            freed = every_neuron(self._original, self._layers)
        else:
            freed, neurons = significant_neurons(task, self._layers, self._damage.x)
        shaper = Shaper(task, self._demands, self._damage, freed)
        shaped = shaper.run(self._settler.base, SHAPING_STEPS[self._attempts])
        self._attempts += 1
        settler = self._new_settler(shaped, shaper.found)
        settler.lifts = self._settler.lifts
        body = settler.solve()
        if P("V", 0):
            print("shaped", self._damage.lost(shaped(self._damage.x)), self._lost(body, settler))
        if self._lost(body, settler) <= self._lost(self._body, self._settler):
            self._body, self._settler, self._neurons = body, settler, neurons
