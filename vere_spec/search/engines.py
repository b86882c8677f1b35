"""Which engines work on a region, and how they share the time."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from vere_spec.bounds.compiled.native import RECORDED, load_search
from vere_spec.network.graph import Network
from vere_spec.network.rounding import Rounding
from vere_spec.operators import Affine, Dense
from vere_spec.search import compiled
from vere_spec.search.attacks import Attacker
from vere_spec.search.heads import on_logits
from vere_spec.search.nearby import with_nearby_inputs
from vere_spec.search.proof import MAX_SPLIT_INPUTS, Obligation, Proof, Way
from vere_spec.search.scheduler import TIME_SLICE, Task, take_turns
from vere_spec.spec.narrowing import few_valued
from vere_spec.spec.region import Region

SPLITTING_SUFFICES = 6
"""With more free inputs than this, splitting them takes turns with splitting neurons."""
EVEN_INPUTS = 14
"""With this many, splitting them has the weight 1. That falls with the cube of their number."""
NEURON_WEIGHT, BATCHED_WEIGHT = 8.0, 1.0
"""Of the compiled engine's neuron splitting, and of the batched engine in plain torch."""
LP_WEIGHT, SPARSE_WEIGHT = 2.0, 6.0
"""The same two where the batched engine has its sparse kernel, which wins most long proofs over many inputs."""
HEAD_START = 1.0
"""The work for each compiled search before the batched engine starts. Importing torch takes about as much."""
BOXES_WEIGHT, BOXES_HEAD_START = 4.0, 0.1
"""The most time of the search over boxes, for each unit of the other searches', and its work before they start."""
MOST_FORWARD_WORK = 2**29
"""The most multiplications of taking one factor for each neuron through the network, in each box of that search."""
TWIN_WEIGHT, TWIN_DELAY = 8.0, 0.03
"""For joined runs: the time for bounding their differences, and what is done first for each unit of weight."""


def ways(attacker: Attacker, region: Region) -> list[Way]:
    """Neuron splitting takes a region with flags as a whole. If few other inputs are free, halving it is quicker."""
    network, flags = attacker.model.network, len(few_valued(region))
    whole, free = attacker.way(region, partial(prove, network)), len(region.free)
    if not (flags and free > SPLITTING_SUFFICES and compiled.splits_neurons(*on_logits(network, region, "real"))):
        return [whole]
    delay = TIME_SLICE if free <= MAX_SPLIT_INPUTS else HEAD_START
    return [whole, whole._replace(prover=partial(prove, network, halves_flags=True), delay=delay)]


def prove(network: Network, obligation: Obligation, halves_flags: bool = False) -> Proof:
    """Which search is quicker cannot be told in advance, so where several apply, the first to finish decides.

    With `halves_flags`, a region with flags gets only the searches that stop for it to be halved.
    """
    network, obligation.region = on_logits(network, obligation.region, obligation.settings.arithmetic)
    others = partial(_prove_without_boxes, network, obligation, halves_flags)
    if obligation.settings.certify or not _suits_boxes(network, obligation.region):
        return others()
    weight = min(BOXES_WEIGHT, _input_weight(len(obligation.region.free)))
    delay = (HEAD_START if compiled.applies(network, obligation.region) else BOXES_HEAD_START) / weight
    tasks = Task(partial(_boxes, network, obligation), weight), Task(others, work=delay)
    return take_turns(tasks, lambda proof: proof.is_final)


def _suits_boxes(network: Network, region: Region) -> bool:
    """Of chains, only one with a sparse layer does, since the compiled engine writes that out in full."""
    if network.has_twins or not 0 < len(region.free) <= MAX_SPLIT_INPUTS:
        return False
    if any(isinstance(node.operator, Dense) and node.operator.sparse is not None for node in network.nodes):
        return True
    neurons = sum(node.size for node in network.nodes[1:] if not isinstance(node.operator, Affine))
    work = neurons * sum(node.operator.cost(node.size) for node in network.nodes)
    return work <= MOST_FORWARD_WORK and not compiled.applies(network, region)


def _input_weight(free: int) -> float:
    return (EVEN_INPUTS / max(free, SPLITTING_SUFFICES)) ** 3


def _prove_without_boxes(network: Network, obligation: Obligation, halves_flags: bool) -> Proof:
    region = obligation.region
    tasks, free, neurons = [], len(region.free), None
    neuron_weight, batched_weight = NEURON_WEIGHT, BATCHED_WEIGHT
    may_compile = not obligation.settings.certify or compiled.is_plain_chain(network)
    if splits_inputs := may_compile and compiled.applies(network, region):
        search = compiled.CompiledSplitting(network, obligation)
        if free <= SPLITTING_SUFFICES and not network.has_twins:
            return search.run()
        tasks.append(Task(search.run, _input_weight(free)))
    if may_compile and compiled.splits_neurons(network, region) and not (halves_flags and len(few_valued(region))):
        way = RECORDED * obligation.settings.certify
        load_search(obligation.budget, way + "neurons", *[way + "inputs"] * splits_inputs)
        neurons = compiled.CompiledNeuronSplitting(network, obligation)
        if not network.has_twins and network.working_type == np.float32 and not len(region.whole):
            neuron_weight, batched_weight = LP_WEIGHT, SPARSE_WEIGHT / max(1.0, _input_weight(free))
        tasks.append(Task(neurons.run, neuron_weight))
    delay = HEAD_START * len(tasks) / (sum(task.weight for task in tasks) or 1)
    if network.has_twins and not halves_flags:
        work = TWIN_WEIGHT * min(delay, TWIN_DELAY)
        tasks.append(Task(partial(_differences, network, obligation), TWIN_WEIGHT, work))
    batched = partial(_batched, network.without_twins(), obligation, not splits_inputs)
    tasks.append(Task(batched, batched_weight, batched_weight * delay))

    def is_final(proof: Proof) -> bool:
        """The region need not be halved at a whole input while a search is going on that splits those itself."""
        return proof.is_final and (proof.point is None or neurons is None or neurons.obstacle is not None)

    return take_turns(tasks, is_final)


def _boxes(network: Network, obligation: Obligation) -> Proof:
    from vere_spec.search.batched.boxes import boxes_task

    return take_turns([boxes_task(network, obligation)])


def _differences(network: Network, obligation: Obligation) -> Proof:
    """It does not stop for whole inputs, and so it leaves an obstacle to the other searches."""
    own = replace(obligation, region=obligation.region.relaxed, work=0.0, branches=0)
    network = with_nearby_inputs(network, own.region, Rounding.of(network, own.settings.arithmetic))
    try:
        proof = _batched(network, own, True)
    finally:
        obligation.work, obligation.branches = obligation.work + own.work, obligation.branches + own.branches
    return replace(proof, is_final=proof.status in ("proved", "violated"))


def _batched(network: Network, obligation: Obligation, splits_inputs: bool) -> Proof:
    from vere_spec.search.batched.strategy import batched_task

    return take_turns([batched_task(network, obligation, splits_inputs)])
