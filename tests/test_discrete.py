"""Flags and one-hot groups, judged by running every combination in onnxruntime."""

from itertools import product

import numpy as np
import pytest
from models import random_layers, run, save_dense
from properties import write_property

import vere_spec
from vere_spec.spec.sampling import sample
from vere_spec.spec.vnnlib import read_property

pytestmark = pytest.mark.usefixtures("in_tmp_path")
FLAG = [[0], [1]]


def write_choices(path, choices, bad):
    """Each choice lists the points that the next few inputs may take."""
    asserts, start = [], 0
    for points in choices:
        options = (" ".join(f"(= X_{start + i} {value})" for i, value in enumerate(point)) for point in points)
        asserts.append(f"(assert (or {' '.join(f'(and {option})' for option in options)}))")
        start += len(points[0])
    return write_property(path, [-9] * start, [9] * start, 1, bad, "\n".join(asserts))


def combinations(choices):
    return np.array([np.concatenate(picks) for picks in product(*choices)], np.float32)


def one_hot(size):
    return np.eye(size, dtype=int).tolist()


CHOICES = {
    "flags": [FLAG] * 10,
    "one-hot": [one_hot(5), one_hot(4), one_hot(3), FLAG],
    "wide": [one_hot(9)] * 3,
    "counts": [[[-1], [2], [0], [1]]] * 4,
    "gaps": [FLAG] * 6 + [[[0], [2]], [[0.5], [1.5]], one_hot(3)[:2], [[0, 0], [0, 1], [1, 0]]],
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", CHOICES)
def test_the_verdict_turns_at_the_greatest_output_of_any_combination(name, seed, tmp_path):
    x = combinations(CHOICES[name])
    model = save_dense(tmp_path / "m.onnx", random_layers(np.random.default_rng(seed), x.shape[1], 12, 12, 1))
    greatest = float(run(model, x).max())
    over = write_choices(tmp_path / "over.vnnlib", CHOICES[name], f"(>= Y_0 {greatest + 0.001})")
    under = write_choices(tmp_path / "under.vnnlib", CHOICES[name], f"(>= Y_0 {greatest - 0.001})")
    assert vere_spec.verify(model, over, timeout=10).verdict == "holds"
    assert list(vere_spec.verify(model, under, timeout=10).counterexample.x) in x.tolist()


def test_only_the_flags_that_matter_are_branched_on(tmp_path):
    """The output adds min(x, 1 - x) over the last three of 40 flags. That is zero at whole values only."""
    first = np.vstack([np.eye(40)[-3:], 2 * np.eye(40)[-3:]]), np.repeat([0.0, -1.0], 3)
    model = save_dense(tmp_path / "m.onnx", [first, (np.repeat([[1.0, -1.0]], 3, axis=1), np.zeros(1))])
    result = vere_spec.verify(model, write_choices(tmp_path / "p.vnnlib", [FLAG] * 40, "(>= Y_0 0.1)"), timeout=10)
    assert result.verdict == "holds"


def test_samples_are_the_combinations_and_nothing_between_them_is_inside(tmp_path):
    prop = read_property(write_choices(tmp_path / "p.vnnlib", CHOICES["one-hot"], "(>= Y_0 0)"))
    (region,), every = prop.regions, combinations(CHOICES["one-hot"])
    for faces in (False, True):
        x = sample(region, 3000, np.random.default_rng(0), faces)
        assert np.array_equal(np.unique(x, axis=0), np.unique(every, axis=0))
    assert prop.contains(every).all() and not prop.contains(every.mean(axis=0, keepdims=True)).any()


def test_a_repair_holds_at_every_combination(tmp_path):
    x = combinations(choices := CHOICES["one-hot"] + [FLAG] * 3)
    model = save_dense(tmp_path / "m.onnx", random_layers(np.random.default_rng(0), x.shape[1], 24, 24, 1))
    limit = float(np.quantile(run(model, x), 0.995))
    prop = write_choices(tmp_path / "p.vnnlib", choices, f"(>= Y_0 {limit})")
    np.save("rows.npy", x)
    result = vere_spec.repair(model, prop, output="fixed.onnx", data="rows.npy", timeout=30)
    assert result.status == "repaired" and run("fixed.onnx", x).max() < limit
