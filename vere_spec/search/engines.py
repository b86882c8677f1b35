"""Which engines work on a region, and how they share the time."""

from __future__ import annotations

from functools import partial

from vere_spec.network.graph import Network
from vere_spec.search import compiled
from vere_spec.search.heads import on_logits
from vere_spec.search.proof import Obligation, Proof
from vere_spec.search.scheduler import Task, take_turns

SPLITTING_SUFFICES = 6
"""With more free inputs than this, splitting them takes turns with splitting neurons."""
EVEN_INPUTS = 14
"""With this many, splitting them gets as much time as the batched engine. That falls with the cube of their number."""
NEURON_WEIGHT = 8.0
"""The time of the compiled engine's neuron splitting, for each unit of the batched engine's."""
HEAD_START, NEURON_HEAD_START = 1.0, 4.0
"""The work that each compiled search does before the batched engine starts. Importing torch takes about one."""


def prove(network: Network, obligation: Obligation) -> Proof:
    """Which search is quicker cannot be told in advance, so where several apply, the first to finish decides."""
    network, obligation.region = on_logits(network, obligation.region, obligation.settings.arithmetic)
    tasks, free, delay, neurons = [], len(obligation.region.free), 0.0, None
    if splits_inputs := compiled.applies(network, obligation.region):
        search = compiled.CompiledSplitting(network, obligation)
        if free <= SPLITTING_SUFFICES:
            return search.run()
        tasks.append(Task(search.run, weight=(EVEN_INPUTS / free) ** 3))
        delay = HEAD_START / tasks[0].weight
    if compiled.splits_neurons(network, obligation.region):
        neurons = compiled.CompiledNeuronSplitting(network, obligation)
        tasks.append(Task(neurons.run, weight=NEURON_WEIGHT))
        delay = max(delay, NEURON_HEAD_START / NEURON_WEIGHT)
    tasks.append(Task(partial(_batched, network, obligation, not splits_inputs), work=delay))

    def is_final(proof: Proof) -> bool:
        """The region need not be halved at a whole input while a search is going on that splits those itself."""
        return proof.is_final and (proof.point is None or neurons is None or neurons.obstacle is not None)

    return take_turns(tasks, is_final)


def _batched(network: Network, obligation: Obligation, splits_inputs: bool) -> Proof:
    from vere_spec.search.batched.strategy import batched_task

    return take_turns([batched_task(network, obligation, splits_inputs)])
