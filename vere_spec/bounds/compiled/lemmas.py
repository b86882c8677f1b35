"""Sharing work among the hidden neurons' bounds, each of which can be tightened by a search of its own."""

from __future__ import annotations

import numpy as np

from vere_spec.bounds.compiled.problem import Problem
from vere_spec.bounds.compiled.searcher import Lemma


def deep_layers(problem: Problem) -> list[int]:
    """The hidden layers after the first, whose bounds CROWN does not find exactly."""
    return [k for k, layer in enumerate(problem.chain.layers[1:], 2) if layer.leak < 1]


@np.errstate(all="ignore")
def lemmas_for(problem: Problem, layer: int, bounds: np.ndarray, work: float) -> list[Lemma]:
    """They share `work` by how much tightening each bound would lower its neuron's chord. The largest comes first."""
    neurons = np.arange(problem.start[layer], problem.start[layer] + problem.sizes[layer])
    neurons = neurons[(bounds[0, neurons] < 0) & (bounds[1, neurons] > 0) & (problem.importance[neurons] > 0)]
    lower, upper = bounds[:, neurons]
    gains = (problem.importance[neurons] * np.array([upper**2, lower**2]) / (upper - lower)).ravel()
    sides, shares = np.append(neurons, bounds.shape[1] + neurons), np.nan_to_num(gains / gains.sum())
    return [Lemma(layer, sides[k], int(work * shares[k]), bounds) for k in np.argsort(-shares, kind="stable")]
