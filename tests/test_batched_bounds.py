import numpy as np
import pytest
import torch
from batched_networks import BUILDERS
from models import Graph

from vere_spec.bounds.batched.alpha_beta import Duals, certify, joined
from vere_spec.bounds.batched.circuit import Assembly
from vere_spec.bounds.batched.condense import condense
from vere_spec.bounds.batched.crown import Objective, crown, propagate
from vere_spec.bounds.batched.outputs import forward, lower_bounds, output_bounds
from vere_spec.bounds.batched.tightening import Tightener
from vere_spec.network.rounding import Rounding

every_network = pytest.mark.parametrize("name", BUILDERS)


def box_and_points(network, radius, rng):
    centre = rng.uniform(-1, 1, network.inputs)
    radius = radius * (np.arange(network.inputs) % 3 > 0)
    shares = np.clip(rng.uniform(-2, 2, (200, network.inputs)), -1, 1)
    return centre - radius, centre + radius, centre + radius * shares


def relaxed_over(network, lower, upper, effort=0):
    assembly = Assembly(network, Rounding.of(network, "float"), "cpu")
    box = tuple(assembly.tensor(end)[None, None] for end in assembly.rounding.box(lower, upper))
    circuit = assembly.circuit()
    efforts = {i: torch.full((2, circuit.neurons(i)), effort * circuit.costs[i]) for i in circuit.activations}
    return propagate(circuit, {0: box}, crown, refiner=Tightener(efforts, torch.float32, lambda _: None)).relaxed


def both_signs(size):
    return torch.cat([torch.eye(size), -torch.eye(size)]).double()


def test_bounds_on_a_network_solved_by_hand(tmp_path):
    # y = relu(a + b) - 2 relu(a - b), with a in [0, 2] and b in [-1, 1]: both neurons span [-1, 3].
    # Each lies between z and 3 (z + 1) / 4, so -a/2 + 5b/2 - 3/2 <= y <= -5a/4 + 11b/4 + 3/4.
    g = Graph([1, 2])
    g("MatMul", g("Relu", g("MatMul", "x", [[1.0, 1.0], [1.0, -1.0]])), [[1.0], [-2.0]])
    network, lower, upper = g.load(tmp_path).network, np.array([0.0, -1]), np.array([2.0, 1])
    found = lower_bounds(network, torch.tensor(lower[None]), torch.tensor(upper[None]), both_signs(1))
    assert found[0].tolist() == pytest.approx([-5, -3.5], abs=1e-9)
    assert np.ravel(output_bounds(network, lower, upper, "real")) == pytest.approx([-5, 3], abs=1e-9)


@every_network
@pytest.mark.parametrize("radius", [0, 0.05, 1, 30])
def test_bounds_contain_onnxruntime(name, radius, tmp_path):
    model = BUILDERS[name](1).load(tmp_path)
    lower, upper, x = box_and_points(model.network, radius, np.random.default_rng(0))
    low, high = output_bounds(model.network, lower, upper)
    y = model.runtime.replay(x.astype(np.float32))
    assert (low <= y).all() and (y <= high).all()
    if radius <= 0.05:
        assert (high - low).sum() <= 3 * np.ptp(y, axis=0).sum() + 1e-3


@every_network
def test_any_duals_and_condensed_circuits_stay_sound(name, tmp_path):
    model = BUILDERS[name](2).load(tmp_path)
    lower, upper, x = box_and_points(model.network, 0.4, np.random.default_rng(1))
    rows = both_signs(3)
    lowest = (torch.tensor(model.runtime.replay(x.astype(np.float32))).double() @ rows.T).amin(0)
    whole = relaxed_over(model.network, lower, upper, effort=60)
    small = condense(whole, torch.tensor(lower < upper), 0, lambda effort: None).relaxed
    assert small.lower.shape[-1] == (lower < upper).sum()
    generator = torch.Generator().manual_seed(0)
    for relaxed in (whole, small):
        objective, start = Objective({relaxed.circuit.last: rows[None]}), joined(relaxed, lambda part: part.start)
        for size in (0.01, 0.3, 10):
            duals = Duals(start + size * torch.randn(1, 6, start.shape[-1], generator=generator))
            assert (certify(relaxed, objective, duals).bound <= lowest).all()


@every_network
def test_forward_and_bounds_follow_overrides(name, tmp_path):
    network = BUILDERS[name](3).load(tmp_path).network
    lower, upper, x = box_and_points(network, 0.3, np.random.default_rng(2))
    parameters = {i: (network.weighted(i).weight * 2, network.weighted(i).bias / 2) for i in network.layers}
    overrides = {i: tuple(torch.tensor(p, requires_grad=True) for p in pair) for i, pair in parameters.items()}
    expected = network.with_parameters(parameters)(x)
    assert forward(network, torch.tensor(x), overrides).detach().numpy() == pytest.approx(expected)
    assert forward(network, torch.tensor(x).float(), overrides).detach().numpy() == pytest.approx(expected, abs=1e-4)

    boxes = [torch.tensor(np.stack([end, x[0]])) for end in (lower, upper)]
    bounds = lower_bounds(network, *boxes, torch.eye(3), overrides)
    assert (bounds[0].detach().numpy() <= expected).all()
    assert bounds[1].detach().numpy() == pytest.approx(expected[0], abs=1e-6)
    bounds.sum().backward()
    assert all(tensor.grad.isfinite().all() for pair in overrides.values() for tensor in pair)


def test_gradient_of_the_bound_matches_differences(tmp_path):
    network = BUILDERS["relu"](4).load(tmp_path).network
    first, ones = network.layers[0], torch.ones(1, 4).double()
    start = [
        torch.tensor(p, requires_grad=True) for p in (network.weighted(first).weight, network.weighted(first).bias)
    ]
    assert torch.autograd.gradcheck(lambda *p: lower_bounds(network, -ones, ones, torch.eye(3), {first: p}), start)


def test_possible_overflow_gives_no_bound(tmp_path):
    network = BUILDERS["relu"](0).load(tmp_path).network
    assert np.isinf(output_bounds(network, np.full(4, -3e38), np.full(4, 3e38))).all()
    assert np.isfinite(output_bounds(network, np.full(4, -3e38), np.full(4, 3e38), "real")).all()


@pytest.mark.parametrize("name", ["relu", "many inputs", "convolution"])
def test_crown_agrees_with_auto_lirpa(name, tmp_path):
    lirpa = pytest.importorskip("auto_LiRPA")
    network = BUILDERS[name](5).load(tmp_path).network
    lower, upper, _ = box_and_points(network, 0.5, np.random.default_rng(3))
    lower, upper = torch.tensor(lower[None]), torch.tensor(upper[None])
    layers = []
    for i, node in enumerate(network.nodes[1:], 1):
        if i not in network.layers:
            layers.append(torch.nn.ReLU())
            continue
        size = network.nodes[i - 1].size
        bias = node.operator.forward(np.zeros((1, size)))
        layers.append(torch.nn.Linear(size, node.size))
        weight = (node.operator.forward(np.eye(size)) - bias).T
        layers[-1].load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias[0])})
    box = lirpa.PerturbationLpNorm(x_L=lower.float(), x_U=upper.float())
    module = lirpa.BoundedModule(torch.nn.Sequential(*layers), lower.float(), {"compare_crown_with_ibp": True})
    low, high = module.compute_bounds(x=(lirpa.BoundedTensor(lower.float(), box),), method="CROWN")
    ours = np.ravel(output_bounds(network, lower[0].numpy(), upper[0].numpy(), "real"))
    assert ours == pytest.approx(torch.cat([low[0], high[0]]).tolist(), abs=1e-4)


def test_condensing_drops_what_no_free_input_reaches(tmp_path):
    g = Graph([1, 1, 12, 12])
    g.dense(g("Flatten", g("Tanh", g("Conv", "x", g.random(2, 1, 3, 3), g.random(2)))), 200, 1)
    network, free = g.load(tmp_path).network, np.arange(144) == 5 * 12 + 5
    lower = np.random.default_rng(0).uniform(-1, 1, 144)
    small = condense(
        relaxed_over(network, lower, lower + free), torch.tensor(free), 1, lambda effort: None
    ).relaxed.circuit
    assert [step.size for step in small.steps] == [1, 18, 18, 1]
    assert small(torch.tensor(lower[free] + 0.5)).item() == pytest.approx(
        network(lower[None] + free / 2).item(), abs=1e-5
    )
