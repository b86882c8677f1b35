"""Each engine by itself on one region."""

from contextlib import closing
from functools import partial
from unittest import mock

import numpy as np

from vere_spec.bounds.compiled.lemmas import deep_layers
from vere_spec.budget import Budget
from vere_spec.search.batched import sparse_rounds, splitting, strategy
from vere_spec.search.batched.boxes import boxes_task
from vere_spec.search.batched.strategy import batched_task
from vere_spec.search.compiled import CompiledNeuronSplitting, CompiledSplitting, MarginSearch
from vere_spec.search.proof import Obligation, Proof, Settings, Witness


def obligation(region, model=None, arithmetic="float", budget=None):
    """Given a `model`, suspicious points are replayed in it, but not attacked."""

    def replay(x):
        x = x.astype(model.runtime.input_type)
        y = model.runtime.replay(x)
        bad = np.flatnonzero((region.condition.margin(x, y.astype(float)) <= 0) & region.contains(x))
        return Witness(x[bad[0]], y[bad[0]]) if len(bad) else None

    return Obligation(region, Settings(arithmetic), budget or Budget.of(60, 1), *[replay] * bool(model))


def compiled(network, obligation):
    return CompiledSplitting(network, obligation).run()


def neurons(network, obligation):
    return CompiledNeuronSplitting(network, obligation).run()


def with_lemmas(search, work):
    """Left to itself, it proves them only once a search has been slow."""
    if deep_layers(search._pool.problem):
        list(search._tighten(work))
    return search


def neurons_after_lemmas(network, obligation):
    return with_lemmas(CompiledNeuronSplitting(network, obligation), 1e-3).run()


def batched(network, obligation, make=batched_task):
    with closing(make(network, obligation)) as task:
        return task.run(obligation.budget) or Proof("timeout")


def boxes(network, obligation):
    return batched(network, obligation, boxes_task)


def batched_neurons(network, obligation, first_search=0.0):
    """Neuron splitting as on a large network: by the kernel, with every domain narrowed, and with early sweeps."""
    with (
        mock.patch.object(splitting, "LARGE_CIRCUIT", 0),
        mock.patch.object(sparse_rounds, "FAR", 0),
        mock.patch.multiple(strategy, FIRST_SWEEP=0.002, FIRST_SEARCH=first_search, PROGRESS=0),
    ):
        return batched(network, obligation, partial(batched_task, splits_inputs=False))


def run_rounds(search, count):
    rounds = iter(range(count))
    return search.run(until=lambda: next(rounds, None) is None)


def margin_search(network, region, rounds, arithmetic="float", earlier=None):
    """After so many rounds. It sets aside the boxes that it is stuck on."""
    search = MarginSearch(network, obligation(region, arithmetic=arithmetic), earlier=earlier)
    run_rounds(search, rounds)
    return search
