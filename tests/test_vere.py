"""The VeRe engine: its bounds, its two rules, folding a mini-network back, and `--method vere`."""

from dataclasses import replace

import numpy as np
import pytest
from models import differences, random_layers, run, save_dense, save_graph, with_squares
from properties import SPECS

import vere_spec
from vere_spec.budget import Budget
from vere_spec.metrics.reading import label_margins
from vere_spec.network.model import Model
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.vere.bounds import Bounds, bound
from vere_spec.repairer.vere.engine import Engine, KeptPoints
from vere_spec.repairer.vere.hidden import MiniNetwork, hidden_layers
from vere_spec.repairer.vere.intervals import RULES, highest, ideal
from vere_spec.repairer.vere.localise import cut_ranges, significance
from vere_spec.spec.region import Condition

ACTIVATIONS = ["Relu", "LeakyRelu", "Sigmoid", "Tanh"]


def scaled_network(path, activation, biases=True):
    """3-12-12-3, with a constant gain and shift on both sides of each activation."""
    if activation == "Square":
        return with_squares(scaled_network(path, "Relu", biases))
    rng, steps = np.random.default_rng(0), []
    for weight, bias in random_layers(rng, 3, 12, 12, 3):
        gain, shift = ("Mul", [rng.uniform(0.5, 1.5, 12) * rng.choice([-1, 1], 12)], {}), rng.normal(0, 0.2, 12)
        steps += [("Gemm", [weight, bias] if biases else [weight], {"transB": 1})]
        steps += [gain, ("Add", [shift], {}), (activation, [], {}), gain, ("Add", [shift], {})]
    return Model.load(save_graph(path, steps[:-5], [3])).network


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "Square"])
@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("kind", ["margin", "labels"])
def test_bounds_lie_under_the_score_and_close_in_on_it(tmp_path, activation, layer, kind):
    rng, network = np.random.default_rng(1), scaled_network(tmp_path / "m.onnx", activation)
    hidden, x = hidden_layers(network)[network.layers[layer]], rng.normal(size=(5, 3))
    clauses = np.array([0, 1]), np.array([2])
    condition = Condition(rng.normal(size=(3, 3)), rng.normal(size=(3, 3)), rng.normal(size=3), clauses)
    labels, raised = rng.integers(3, size=5), np.array([0, 0.5, 0])
    demands, score = Demands.avoiding(condition, x, 0), lambda y: condition.margin(x, y)
    if kind == "labels":
        demands, score = Demands.deciding(labels, "argmax", x, 3, 0), lambda y: label_margins(y + raised, labels)
        demands = replace(demands, offset=demands.rows @ np.tile(raised, 5))
    values, tail = hidden.values(x), network.tail(hidden.next_node - 1)

    def truth(places):
        found = np.zeros((5, *places.shape))
        for neuron, interval in np.ndindex(places.shape):
            moved = values.copy()
            moved[:, neuron] = places[neuron, interval]
            found[:, neuron, interval] = score(tail(moved))
        return found

    slack = []
    for intervals in (2, 24):
        edges = cut_ranges(np.abs(values).max(axis=0), intervals)
        bounds = bound(hidden, values, demands, np.arange(12), edges)
        at_ends = np.stack([truth(edges[:, :-1]), truth(edges[:, 1:])])
        assert (bounds.ends <= at_ends + 1e-3).all()
        assert (bounds.least <= truth(edges[:, :-1] + 0.37 * np.diff(edges)) + 1e-3).all()
        slack.append((at_ends - bounds.ends).mean())
    assert slack[1] <= slack[0] / 10 + 1e-4


@pytest.mark.parametrize(
    "rest", [[("Mul", [[2, -1, 0.5]], {})], [("Relu", [], {}), ("Gemm", [np.eye(3) - 0.4], {})] * 2]
)
def test_bounds_hold_behind_a_last_scaling_and_through_falling_lines(tmp_path, rest):
    rng = np.random.default_rng(4)
    first, second = (("Gemm", layer, {"transB": 1}) for layer in random_layers(rng, 3, 4, 3))
    network = with_squares(
        Model.load(save_graph(tmp_path / "m.onnx", [first, ("Relu", [], {}), second, *rest], [3])).network
    )
    hidden, x = hidden_layers(network)[network.layers[0]], rng.normal(size=(6, 3))
    demands, values = Demands.deciding(rng.integers(3, size=6), "argmax", x, 3, 0), hidden.values(x)
    least = bound(hidden, values, demands, np.array([2]), np.array([[-2.0, 3.0]])).least[:, 0, 0]
    for value in np.linspace(-2, 3, 21):
        values[:, 2] = value
        assert (least <= demands.scores(network.tail(hidden.next_node - 1)(values)) + 1e-3).all()


def test_significance_of_a_network_solved_by_hand(tmp_path):
    """All values are 1, so each can move to -2 or 2: gains of 1 x 1, 3 x 2, nothing, and nothing for a dead neuron."""
    layers = [([[1], [1], [1], [-1]], [0] * 4), ([[1, -2, 0, 9]], [0])]
    network, x = Model.load(save_dense(tmp_path / "m.onnx", layers)).network, np.ones((1, 1))
    negative = Condition(np.ones((1, 1)), None, np.zeros(1), (np.array([0]),))
    assert significance(hidden_layers(network)[network.layers[0]], x, x, negative, 4) == pytest.approx([1 / 6, 1, 0, 0])


def test_the_two_rules():
    """The second point has no interval that stays positive."""
    heights = np.array([[5, 4, -1, -1, 1, 2, 1], [-4, -1, -2, -3, -3, -3, -3]], float)[:, None]
    ends = np.stack([heights[..., :-1], heights[..., 1:]])
    arguments = Bounds(ends, ends.min(axis=0)), np.arange(-3.0, 4)[None], np.zeros((2, 1)), 0.0
    assert np.array(ideal(*arguments)).tolist() == [[[1, -2]], [[3, -2]]]
    assert np.array(highest(*arguments)).tolist() == [[[-3, -2]], [[-3, -2]]]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_folded_network_computes_what_its_mini_network_does(tmp_path, activation):
    rng, network = np.random.default_rng(2), scaled_network(tmp_path / "m.onnx", activation)
    hidden, x = hidden_layers(network)[network.layers[0]], rng.normal(size=(20, 3))
    mini, values = MiniNetwork(4, rng.normal(size=3), 0.3, -1.7, 0.6), hidden.values(x)
    values[:, 4] = hidden.response([mini], hidden.inputs(x)).values[0]
    assert hidden.folded([mini])(x) == pytest.approx(network.tail(hidden.next_node - 1)(values), abs=1e-4)


def engine_for(network, damage, rule="ideal"):
    """Asks that a cluster of points get the class after their present one."""
    rng = np.random.default_rng(3)
    x = rng.normal(2, 0.05, (40, 3))
    labels = np.full(40, (network(x[:1]).argmax() + 1) % 3)
    kept = KeptPoints(rng.normal(-1, 0.5, (200, 3)), np.ones(200), damage)
    engine = Engine(hidden_layers(network)[network.layers[-2]], kept, RULES[rule], 8, rng)
    engine.add([Demands.deciding(labels, "argmax", x, 3, 0.1)])
    return engine, x, labels


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("biases", "rule"), [(True, "highest"), (True, "ideal"), (False, "ideal")])
def test_the_engine_mends_its_points_in_the_folded_network(tmp_path, activation, biases, rule):
    network = scaled_network(tmp_path / "m.onnx", activation, biases)
    engine, x, labels = engine_for(network, lambda y: 0.0, rule)
    assert engine.state.wrong > 30
    repaired = engine.run(20, Budget())
    assert (repaired.network(x).argmax(axis=1) == labels).all()
    first, node = network.layers[:2]
    changed = (repaired.network.weighted(node).weight != network.weighted(node).weight).any(axis=1)
    assert set(np.flatnonzero(changed)) <= {neuron.index for neuron in repaired.neurons}
    assert np.array_equal(repaired.network.weighted(first).weight, network.weighted(first).weight)


@pytest.mark.parametrize(("damage", "budget"), [(1.5, Budget()), (0.0, Budget(deadline=0))])
def test_nothing_changes_past_the_damage_limit_or_the_deadline(tmp_path, damage, budget):
    network = scaled_network(tmp_path / "m.onnx", "Relu")
    engine, x, _ = engine_for(network, lambda y: damage)
    repaired = engine.run(3, budget)
    assert not repaired.neurons
    assert np.array_equal(repaired.network(x), network(x))


def test_a_layer_with_a_connection_round_it_is_not_offered(tmp_path):
    network = Model.load(save_dense(tmp_path / "m.onnx", random_layers(np.random.default_rng(0), 4, 4, 4, 4))).network
    assert tuple(hidden_layers(network)) == network.layers[:2]
    skipping = replace(network, nodes=(*network.nodes[:-1], replace(network.nodes[-1], inputs=(2,))))
    assert hidden_layers(skipping) == {}


OPERATING = {"domain": SPECS / "domain.vnnlib", "decision": "argmin"}


@pytest.fixture
def acasxu(shared):
    return shared / "benchmarks" / "acasxu" / "onnx" / "ACASXU_run2a_2_1_batch_2000.onnx"


@pytest.mark.parametrize("layer", [None, 5])
def test_the_papers_protocol_on_acasxu(acasxu, tmp_path, layer):
    keep, output = [SPECS / f"prop_{i}.vnnlib" for i in (1, 3, 4)], tmp_path / "out.onnx"
    options = {"method": "vere", "proof": False, "layer": layer, "keep": keep, "output": output}
    result = vere_spec.repair(acasxu, SPECS / "prop_2.vnnlib", **options, **OPERATING)
    assert result.rsr >= 99.88 and result.generalization >= 99.87 and result.drawdown <= 1.5
    assert {neuron.layer for neuron in result.neurons} == {layer or 6}
    assert all(0 <= neuron.significance <= 1 for neuron in result.neurons)
    assert len(differences(acasxu, output)) == 4
    x = np.random.default_rng(0).uniform([-0.32, -0.5, -0.5, -0.5, -0.5], [0.67, 0.5, 0.5, 0.5, 0.5], (2000, 5))
    assert (run(acasxu, x).argmin(axis=1) == run(output, x).argmin(axis=1)).mean() >= 0.95


def test_later_proposals_reach_a_proof(acasxu, tmp_path):
    options = {"method": "vere", "samples": 5, "output": tmp_path / "out.onnx"}
    result = vere_spec.repair(acasxu, SPECS / "prop_2.vnnlib", **options, **OPERATING)
    assert (result.verdict, result.exit_code) == ("holds", 0)
    assert result.rounds > 1


@pytest.mark.parametrize("layer", [0, 7, -1])
def test_only_hidden_layers_can_be_named(acasxu, tmp_path, layer):
    with pytest.raises(vere_spec.InputError, match="--layer"):
        vere_spec.repair(acasxu, SPECS / "prop_2.vnnlib", method="vere", layer=layer, output=tmp_path / "out.onnx")
