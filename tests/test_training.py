"""Training for wide regions: its coordinates, its partition, and repairs of networks that have no local correction."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from models import random_layers, save_dense
from properties import at_most, write_property
from threadpoolctl import threadpool_limits

import vere_spec
from vere_spec.budget import Budget
from vere_spec.network.model import Model
from vere_spec.repairer.auto import method
from vere_spec.repairer.auto.certified import Partition
from vere_spec.repairer.auto.coordinates import Coordinates
from vere_spec.repairer.auto.kfac import layer_gradients
from vere_spec.repairer.auto.problem import Candidate, Problem
from vere_spec.repairer.goal import Goal, Target
from vere_spec.repairer.task import Options, Task

INPUTS = 10


def network_of(folder, layers, hidden="Tanh"):
    return Model.load(save_dense(folder / "net.onnx", layers, hidden, dtype=np.float64)).network


def test_the_gradient_in_coordinates_predicts_a_step(tmp_path):
    rng = np.random.default_rng(0)
    network, x = network_of(tmp_path, random_layers(rng, 4, 6, 5, 2)), rng.normal(3, 2, (50, 4))
    layers = list(network.layers)
    coordinates = Coordinates(network, layers, x[:40], x[40:], {layers[0]: [2]})
    gradient = coordinates.gradient(layer_gradients(network, layers, network.trace(x), np.ones((50, 2))))
    step = 1e-7 * rng.normal(size=coordinates.size)
    moved = coordinates.moved(network, step)
    assert (moved(x) - network(x)).sum() == pytest.approx(gradient @ step, rel=1e-4)
    changed = (moved.parameters(layers[0])[0] != network.parameters(layers[0])[0]).any(axis=1)
    assert changed.tolist() == [True, True, False, True, True, True]


def test_a_step_does_not_depend_on_the_units(tmp_path):
    rng = np.random.default_rng(1)
    (weight, bias), (last, offset) = random_layers(rng, 3, 8, 2)
    x, step, changes = rng.normal(size=(200, 3)), rng.normal(size=8 * 4 + 2 * 9) / 10, []
    for scale, shift, size in ((np.ones(3), np.zeros(3), 1), (np.array([1e4, 1, 1e-3]), np.array([6e4, -5, 1]), 300)):
        layers = [(weight / scale, bias - weight @ (shift / scale)), (size * last, size * offset)]
        network, raw = network_of(tmp_path, layers), x * scale + shift
        moved = Coordinates(network, list(network.layers), raw, raw[:0], {}).moved(network, step)
        changes.append((moved(raw) - network(raw)) / size)
    assert np.abs(changes[0]).max() > 0.01 and changes[0] == pytest.approx(changes[1], abs=1e-6)


def test_refining_a_partition_raises_its_bound_and_keeps_it_true(tmp_path):
    rng = np.random.default_rng(2)
    network, region = network_of(tmp_path, random_layers(rng, 3, 12, 12, 1)), at_most([1], 0, [-1] * 3, [1] * 3)
    x = rng.uniform(-1, 1, (20_000, 3))
    target = Target(region, True, 0.1, x[:0], x[:0], np.zeros((0, 2, 3)))
    partition = Partition(Task(network, Goal(), None, Options(), 0, rng, Budget()), target)
    lowest, layers = region.condition.margin(x, network(x)).min(), list(network.layers)
    before = partition.weakest(network, layers, 0.1)[0]
    for _ in range(31):
        partition.refine(network)
    after, gradient = partition.weakest(network, layers, 0.1)
    assert before + (lowest - before) / 3 < after <= lowest
    assert gradient[layers[-1]][0, -1] == pytest.approx(1)  # the output's bias moves every bound


def trained_classifier(path, *layers):
    """Two inputs decide the class. The others nearly repeat the second, so most of their box is unlike the rows."""
    torch.manual_seed(0)
    latent = torch.randn(3000, 2)
    x = torch.column_stack([latent, latent[:, 1:] + 0.5 * torch.randn(3000, INPUTS - 2)])
    y = (latent[:, 0] + 0.5 * x[:, 1:].mean(1) > 0).long()
    module = torch.nn.Sequential(*(make() for make in layers))
    optimiser = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(150):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(module(x[:1000]), y[:1000]).backward()
        optimiser.step()
    lower, upper = x.amin(0).numpy(), x.amax(0).numpy()
    upper[:2] = -0.8, 0.0
    return module.eval(), x, y, write_property(path, lower, upper, 2, "(>= Y_1 Y_0)"), (lower, upper)


nn = torch.nn
NETWORKS = {
    "tanh": (lambda: nn.Linear(INPUTS, 16), nn.Tanh, lambda: nn.Linear(16, 8), nn.Tanh, lambda: nn.Linear(8, 2)),
    "convolutions": (
        lambda: nn.Unflatten(1, (1, INPUTS)),
        lambda: nn.Conv1d(1, 4, 3, padding=1),
        nn.ELU,
        lambda: nn.Conv1d(4, 4, INPUTS),
        nn.ELU,
        lambda: nn.Conv1d(4, 2, 1),
        nn.Flatten,
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_wide_region_is_repaired_through_any_operator(tmp_path, name):
    """On one thread: on a busy machine, torch's threads wait for each other many times longer than they work."""
    module, x, y, prop, box = trained_classifier(tmp_path / "prop.vnnlib", *NETWORKS[name])
    with threadpool_limits(1):
        result = vere_spec.repair(module, prop, data=(x[:2000], y[:2000]), timeout=120, threads=1)
    assert (result.status, result.verdict) == ("repaired", "holds"), result.message
    corners = torch.tensor(np.where(np.random.default_rng(0).random((5000, INPUTS)) < 0.5, *box))
    assert module(corners).argmax(1).any() and not result.module(corners).argmax(1).any()
    assert (module(x[2000:]).argmax(1) == result.module(x[2000:]).argmax(1)).float().mean() > 0.96
    first, trained = (next(each.parameters()) for each in (module, result.module))
    assert not torch.equal(first, trained)  # the last layer alone is not enough


def test_each_region_that_stalls_gets_its_bounds(tmp_path, monkeypatch):
    asked = []

    def search(start):
        asked.append(len(start.problem.certified))
        return replace(start, cost=0.0)

    network = network_of(tmp_path, random_layers(np.random.default_rng(3), 40, 4, 1))
    first, second = (at_most([1], 0, [low] * 40, [low + 1] * 40) for low in (0, 2))
    task = SimpleNamespace(behaviour=SimpleNamespace(slack=1.0))
    best = Candidate(Problem(task, Goal(), network, [], None, 0.1), network, 0.0, None)
    monkeypatch.setattr(method, "_search", search)
    monkeypatch.setattr(method, "is_beyond_search", lambda _: False)
    auto = method.Auto(best.problem)
    for region in (first, second):
        best = auto._with_more_bound(best, [region])
    assert asked == [1, 2] and best.problem.certified == {first: 1, second: 1}
