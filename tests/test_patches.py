"""The compiled passes over receptive fields give the bounds of those in torch."""

from functools import partial

import numpy as np
import pytest
import torch
from batched_networks import BUILDERS
from models import Graph
from test_operators import FORMS, examples

from vere_spec.bounds.batched import circuit as circuits
from vere_spec.bounds.batched import patches
from vere_spec.bounds.batched.circuit import Assembly
from vere_spec.bounds.batched.condense import condense
from vere_spec.bounds.batched.crown import Crown, crown, propagate, tighten
from vere_spec.network.rounding import Rounding


def circuit_and_boxes(network, radii):
    assembly = Assembly(network, Rounding.of(network, "float"), "cpu")
    centre = assembly.tensor(np.random.default_rng(0).uniform(-1, 1, (len(radii), 1, network.inputs)))
    radius = assembly.tensor(np.array(radii))[:, None, None]
    return assembly.circuit(), {0: (centre - radius, centre + radius)}


def passes(relaxed, step):
    """[boxes, 2, size]: by CROWN alone, so that intervals cannot hide a loose pass."""
    wide = relaxed.lower.new_full((len(relaxed.lower), 1, relaxed.circuit.steps[step].size), torch.inf)
    return torch.cat(tighten(relaxed, step, (-wide, wide), wide > 0, crown), 1).numpy()


def assert_same_bounds(network, monkeypatch, radii=(0.3,)):
    relaxed, _, in_range = propagate(*circuit_and_boxes(network, radii), crown)
    for step in relaxed.errors if in_range.all() else ():
        with monkeypatch.context() as context:
            context.setattr(circuits, "SLOW", 0)
            compiled = passes(relaxed, step)
        np.testing.assert_allclose(compiled, passes(relaxed, step), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", FORMS)
def test_each_operator_gets_the_same_bounds(name, monkeypatch):
    for (_, model), _ in zip(examples(name, 3), range(8 if "Conv" in name or "Pool" in name else 1), strict=False):
        assert_same_bounds(model.network, monkeypatch)


@pytest.mark.parametrize("name", BUILDERS)
def test_each_network_gets_the_same_bounds(name, tmp_path, monkeypatch):
    assert_same_bounds(BUILDERS[name](1).load(tmp_path).network, monkeypatch)


def encoder_decoder():
    g = Graph([1, 2, 10, 9], 0)
    x = g("Relu", g("Conv", "x", g.random(6, 2, 3, 3), 0.1 * g.random(6), pads=[1] * 4))
    y = g("Conv", x, g.random(6, 3, 3, 3), pads=[2] * 4, dilations=[2, 2], group=2)
    y = g("BatchNormalization", y, *g.rng.uniform(0.5, 1.5, (4, 6)))
    x = g("MaxPool", g("Relu", g("Add", x, y)), kernel_shape=[2, 2], strides=[2, 2])
    x = g("LeakyRelu", g("ConvTranspose", x, g.random(6, 2, 3, 2), g.random(4), strides=[2, 1], group=2))
    g("Conv", g("Tanh", g("Conv", x, g.random(5, 4, 2, 2), strides=[2, 1])), g.random(2, 5, 1, 1))
    return g


@pytest.mark.parametrize("threads", [1, 3])
def test_several_boxes_turns_and_threads_give_the_same_bounds(threads, tmp_path, monkeypatch):
    monkeypatch.setattr(patches, "TURN", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_same_bounds(encoder_decoder().load(tmp_path).network, monkeypatch, (0, 0.01, 0.5))


def test_the_bounds_hold_sampled_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(circuits, "SLOW", 0)
    model = encoder_decoder().load(tmp_path)
    circuit, boxes = circuit_and_boxes(model.network, [0.002])
    ((lower, upper),) = passes(propagate(circuit, boxes, crown).relaxed, circuit.last)
    corners = np.random.default_rng(1).random((300, 180)) < 0.5
    y = model.runtime.replay(np.where(corners, *(end.numpy()[0] for end in boxes[0])))
    assert (lower <= y).all() and (y <= upper).all() and np.median((upper - lower) / np.ptp(y, axis=0)) < 5


@pytest.mark.parametrize("radius", [0.0, 0.003, 0.1])
def test_one_pass_for_each_stable_neuron_holds_it_from_both_sides(radius, tmp_path, monkeypatch):
    circuit, boxes = circuit_and_boxes(encoder_decoder().load(tmp_path).network, [radius])
    relaxed, corners = propagate(circuit, boxes, crown).relaxed, np.random.default_rng(1).random((300, 180)) < 0.5
    values = circuit.values(torch.where(torch.from_numpy(corners), *(end[0] for end in boxes[0])), circuit.last)
    monkeypatch.setattr(circuits, "SLOW", 0)
    for step in relaxed.errors:
        wide, both = torch.full_like(values[step][None, :1], 1e9), torch.from_numpy(passes(relaxed, step))
        span = values[step][0] - wide, values[step][0] + wide
        lower, upper = tighten(relaxed, step, span, wide > 0, crown, by_sign=True)
        assert (lower <= values[step]).all() and (values[step] <= upper).all()
        assert ((lower >= 0) >= (both[:, 0] >= 0)).all() and ((upper <= 0) >= (both[:, 1] <= 0)).all()
        assert (upper - lower).sum() <= 3 * (both[:, 1] - both[:, 0]).sum()


def crossed_branches():
    """The ReLU that comes last reads the layer that comes first."""
    g = Graph([1, 4], 0)
    first, second = (g("MatMul", "x", g.random(4, 40)) for _ in range(2))
    g.dense(g("Add", g("Relu", second), g("Relu", first)), 40, 2)
    return g


@pytest.mark.parametrize(
    "build", [encoder_decoder, crossed_branches, *(partial(BUILDERS[name], 1) for name in BUILDERS)]
)
def test_a_circuit_is_condensed_alike(build, tmp_path, monkeypatch):
    circuit, boxes = circuit_and_boxes(build().load(tmp_path).network, [0.05])
    free = torch.arange(circuit.steps[0].size) > 0
    relaxed, found = propagate(circuit, boxes, crown).relaxed, []
    for least in (np.inf, 0):
        monkeypatch.setattr(circuits, "SLOW", least)
        small = condense(relaxed, free, 0, crown.meter).relaxed
        assert small is not relaxed
        found.append([small.circuit(small.upper), *small.errors.values()])
    torch.testing.assert_close(*found, rtol=1e-7, atol=1e-9)


def test_a_meter_can_stop_the_passes(tmp_path, monkeypatch):
    def meter(effort):
        raise TimeoutError

    monkeypatch.setattr(circuits, "SLOW", 0)
    with pytest.raises(TimeoutError):
        propagate(*circuit_and_boxes(encoder_decoder().load(tmp_path).network, [0.1]), Crown(meter))


@pytest.mark.parametrize(("gain", "is_tight"), [(1.0, False), (1e38, True)])
def test_an_unread_neuron_is_bounded_only_to_rule_out_an_overflow(gain, is_tight, tmp_path, monkeypatch):
    # The second neuron of the second layer is relu(x + 20) - relu(x + 20.5) = -0.5, where intervals reach 9.5.
    monkeypatch.setattr(circuits, "SLOW", 0)
    g = Graph([1, 1])
    x = g("Relu", g("MatMul", g("Relu", g("Gemm", "x", [[5.0, 5.0]], [20.0, 20.5])), [[1.0, 1.0], [0.0, -1.0]]))
    g("MatMul", g("Relu", g("MatMul", x, [[1.0, 0.0], [0.0, gain]])), [[1.0], [0.0]])
    network = g.load(tmp_path).network
    relaxed, _, in_range = propagate(*circuit_and_boxes(network, [1.0]), crown)
    assert in_range.all() and bool([*relaxed.relaxations.values()][1].upper[0, 0, 1] < 0) == is_tight
