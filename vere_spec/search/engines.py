"""Which engines work on a region, and how they share the time."""

from __future__ import annotations

from vere_spec.network.graph import Network
from vere_spec.search import compiled
from vere_spec.search.heads import on_logits
from vere_spec.search.proof import Obligation, Proof
from vere_spec.search.scheduler import Task, take_turns

SPLITTING_SUFFICES = 6
"""With more free inputs than this, the compiled engine takes turns with the batched one."""
HEAD_START = 1.0
"""The work that the compiled engine does alone first: about the time that importing torch takes."""
EVEN_INPUTS = 14
"""With this many free inputs both engines get the same time. The compiled one's falls with the cube of their number."""


def prove(network: Network, obligation: Obligation) -> Proof:
    """Which engine is quicker cannot be told in advance, so where both apply, the first to finish decides."""
    network, obligation.region = on_logits(network, obligation.region, obligation.settings.arithmetic)
    tasks, free = [], len(obligation.region.free)
    if compiled.applies(network, obligation.region):
        search = compiled.CompiledSplitting(network, obligation)
        proof = search.run(until=lambda: free > SPLITTING_SUFFICES and search.work >= HEAD_START)
        if proof.status != "timeout" or obligation.budget.spent:
            return proof
        tasks.append(Task(search.run, weight=(EVEN_INPUTS / free) ** 3, work=search.work))
    from vere_spec.search.batched.strategy import batched_task

    tasks.append(batched_task(network, obligation, splits_inputs=not tasks))
    return take_turns(tasks, lambda proof: proof.is_final)
