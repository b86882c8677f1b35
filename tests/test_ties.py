"""Layers that share a tensor stay tied through every change, and runs can be joined into one network."""

import numpy as np
import onnx
import pytest
import torch
from batched_networks import BUILDERS
from campaign.builder import Graph as RandomGraph
from campaign.graphs import conv_twin, dense_twin
from models import Graph, differences, random_layers, run, save_dense, save_points
from properties import at_most, write_property
from test_exports import outline, written_back
from test_operators import assert_same
from test_soundness import ENGINES
from torch import nn

import vere_spec
from vere_spec.bounds.batched.outputs import output_bounds
from vere_spec.bounds.compiled.chain import build_chain, is_chain
from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.network.joining import join
from vere_spec.network.model import Model
from vere_spec.network.ports import Port
from vere_spec.network.rounding import Rounding
from vere_spec.repairer.vere.head import cut
from vere_spec.search.falsifier import Falsifier
from vere_spec.search.proof import Obligation, Settings, Witness


class Twin(nn.Module):
    """f(a) - f(b), for inputs [a, b]."""

    def __init__(self):
        super().__init__()
        self.f = nn.Sequential(nn.Linear(2, 12), nn.ReLU(), nn.Linear(12, 12), nn.ReLU(), nn.Linear(12, 1))

    def forward(self, x):
        return self.f(x[:, :2]) - self.f(x[:, 2:])


X = np.random.default_rng(0).uniform(-1, 1, (2000, 4))
SWAPPED = X[:, [2, 3, 0, 1]]
LOWER, UPPER = [0.7, 0.7, -1, -1], [1, 1, -0.7, -0.7]
IN_BOX = LOWER + (X + 1) / 2 * np.subtract(UPPER, LOWER)


@pytest.fixture(scope="module", params=["script", "dynamo"])
def exported(request, tmp_path_factory):
    """A twin that was trained to compare sums, and a limit that it passes in a corner of its inputs."""
    torch.manual_seed(0)
    module, x, folder = Twin(), torch.tensor(X).float(), tmp_path_factory.mktemp("twin")
    optimiser = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(100):
        optimiser.zero_grad()
        (module(x) - x @ torch.tensor([[1.0], [1], [-1], [-1]])).square().mean().backward()
        optimiser.step()
    torch.onnx.export(module.eval(), (x[:1],), folder / "twin.onnx", dynamo=request.param == "dynamo", verbose=False)
    limit = round(float(np.quantile(run(folder / "twin.onnx", IN_BOX), 0.9)), 3)
    return folder / "twin.onnx", write_property(folder / "p.vnnlib", LOWER, UPPER, 1, f"(>= Y_0 {limit})"), limit


def assert_still_a_twin(original, written):
    assert outline(onnx.load(written)) == outline(onnx.load(original))
    assert differences(original, written)
    assert np.array_equal(run(written, X), -run(written, SWAPPED))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"layer": 2}, {"method": "lp"}], ids=str)
def test_a_twin_is_repaired_and_stays_antisymmetric(exported, options, tmp_path):
    (model, prop, limit), output = exported, tmp_path / "out.onnx"
    data = save_points(tmp_path / "x.npz", X)
    result = vere_spec.repair(model, prop, output=output, data=data, max_deviation=0.2, **options)
    assert result.exit_code == 0
    assert_still_a_twin(model, output)
    assert run(output, IN_BOX).max() < limit
    assert vere_spec.verify(output, prop).verdict == "holds"
    if "layer" in options:
        assert {change.shape for change in differences(model, output).values()} <= {(12, 12), (12,)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"layer": 1}, {"split": [2]}, {"norm": "l1", "biases": True}], ids=str)
def test_a_patch_of_a_twin_reports_the_change_in_the_file(exported, options, tmp_path):
    (model, prop, limit), output = exported, tmp_path / "out.onnx"
    x = IN_BOX[run(model, IN_BOX)[:, 0].argsort()[-2:]]
    result = vere_spec.patch(model, save_points(tmp_path / "x.npz", x), prop, output=output, **options)
    assert result.status == "patched" and run(output, x).max() < limit
    assert_still_a_twin(model, output)
    change = np.concatenate([np.abs(part).ravel() for part in differences(model, output).values()])
    assert result.written_cost == pytest.approx(change.sum() if "norm" in options else change.max())
    assert sum(layer.weights for layer in result.layers) == np.count_nonzero(change)
    assert result.minimal or "layer" in options or "split" in options


@pytest.mark.filterwarnings("ignore")
def test_vere_refuses_a_twin(exported, tmp_path):
    with pytest.raises(InputError, match="--method vere needs a dense hidden layer"):
        vere_spec.repair(*exported[:2], output=tmp_path / "out.onnx", method="vere", max_deviation=np.inf)


@pytest.mark.parametrize("twin", [dense_twin, conv_twin])
@pytest.mark.parametrize("seed", range(15))
def test_every_form_of_twin_is_one_layer_and_is_written_to_its_one_tensor(twin, seed):
    g = RandomGraph(np.random.default_rng(seed), (1, 2, 4, 3))
    model = g.model(twin(g, g.input))
    assert model.network.weighted(model.network.layers[-1]).weight_slot.uses == 2
    changed = written_back(model, g.rng)
    assert outline(changed.stored.proto) == outline(model.stored.proto)
    assert_same(changed, g.rng, 1e-5)


def branches(g, first, second):
    return g("Sub", g("Relu", first), g("Tanh", second))


def in_sequence(g, weight):
    return g("MatMul", g("Relu", g("MatMul", "x", weight)), weight)


def autoencoder(g, weight):
    return g("MatMul", g("Relu", g("MatMul", "x", weight)), g("Transpose", weight))


def also_negated(g, weight):
    return branches(g, g("MatMul", "x", weight), g("MatMul", "x", g("Neg", weight)))


def also_transposed(g, weight):
    return branches(g, g("MatMul", "x", weight), g("MatMul", "x", g("Transpose", weight)))


def also_scaled(g, weight):
    return branches(g, g("Gemm", "x", weight), g("Gemm", "x", weight, alpha=2.0))


def also_added(g, weight):
    return g("ReduceSum", g("Add", g("MatMul", "x", weight), weight), np.array([0]))


@pytest.mark.parametrize("build", [in_sequence, autoencoder, also_negated, also_transposed, also_scaled, also_added])
def test_any_other_shared_weight_is_left_alone(build, tmp_path):
    g = Graph([1, 3])
    weight = g.constant(np.eye(3) + 0.1)  # symmetric, so that only its layout tells it from its transpose
    g.dense(build(g, weight), 3, 1)
    model, output = g.load(tmp_path), tmp_path / "out.onnx"
    assert model.network.layers == (len(model.network.nodes) - 1,)
    limit = np.quantile(run(model.path, X[:, :3]), 0.99)
    prop = write_property(tmp_path / "p.vnnlib", [-1] * 3, [1] * 3, 1, f"(>= Y_0 {limit:.4f})")
    assert vere_spec.repair(model.path, prop, output=output, min_agreement=0, max_deviation=np.inf).exit_code == 0
    assert outline(onnx.load(output)) == outline(model.stored.proto)
    assert weight not in differences(model.path, output) and run(output, X[:, :3]).max() < limit


def test_backdoor_removal_sees_that_a_weight_is_also_read_in_front_of_its_cut(tmp_path):
    g = Graph([1, 3])
    hidden = g("Relu", in_sequence(g, g.constant(g.random(3, 3))))
    g.dense(g("Relu", g.dense(hidden, 3, 3)), 3, 2)
    model = g.load(tmp_path)
    assert cut(model, 3)
    with pytest.raises(InputError, match="--layer 2 is not a dense hidden layer with unshared weights"):
        cut(model, 2)


@pytest.mark.filterwarnings("ignore")
def test_equal_biases_that_an_exporter_stores_once_stay_as_they_are(tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
    for layer in module[::2]:
        nn.init.zeros_(layer.bias)
    torch.onnx.export(module.eval(), (torch.zeros(1, 2),), tmp_path / "m.onnx", dynamo=False)
    model = Model.load(tmp_path / "m.onnx")
    assert len(model.stored.proto.graph.initializer) == 5 and len(model.network.layers) == 3
    written_back(model, np.random.default_rng(0)).save(tmp_path / "out.onnx")
    assert set(differences(model.path, tmp_path / "out.onnx")) == {"0.weight", "2.weight", "4.weight", "4.bias"}


def dense_model(folder, seed, *sizes, **options):
    return Model.load(
        save_dense(folder / f"{seed}.onnx", random_layers(np.random.default_rng(seed), *sizes), **options)
    )


def test_ports_name_the_parts_of_a_joined_network(tmp_path):
    f, g = dense_model(tmp_path, 0, 2, 5, 3).network, dense_model(tmp_path, 1, 2, 4, 4, 1).network
    assert (f.input_ports, f.output_ports) == ((Port("x", (1, 2)),), (Port("t2", (1, 3)),))
    joined = join({"a": f, "b": f, "c": g}, shared={"c.x": "b.x"})
    assert joined.input_ports == (Port("a.x", (1, 2), 0), Port("b.x", (1, 2), 2))
    assert joined.output_ports == (Port("a.t2", (1, 3), 0), Port("b.t2", (1, 3), 3), Port("c.t4", (1, 1), 6))
    assert joined(X) == pytest.approx(np.hstack([f(X[:, :2]), f(X[:, 2:]), g(X[:, 2:])]))
    again = join({"p": joined, "q": f}, shared={"p.a.x": "q.x"})
    assert [port.name for port in again.input_ports] == ["p.b.x", "q.x"]
    assert again(X) == pytest.approx(np.hstack([joined(SWAPPED), f(X[:, 2:])]))
    with pytest.raises(ValueError, match=r"b\.x cannot read a\.y"):
        join({"a": f, "b": f}, shared={"b.x": "a.y"})


@pytest.mark.parametrize("name", BUILDERS)
def test_runs_of_one_network_are_tied_and_bounded_as_each_alone(name, tmp_path):
    network, rng = BUILDERS[name](0).load(tmp_path).network, np.random.default_rng(0)
    joined, x = join({"a": network, "b": network}), rng.uniform(-1, 1, (2, network.inputs))
    alone = np.hstack([output_bounds(network, row - 0.1, row + 0.1) for row in x])
    assert output_bounds(joined, x.ravel() - 0.1, x.ravel() + 0.1) == pytest.approx(alone, abs=1e-4)

    assert len(joined.layers) == len(network.layers)
    changed = joined.with_parameters({i: tuple(2 * part for part in joined.parameters(i)) for i in joined.layers})
    doubled = network.with_parameters({i: tuple(2 * part for part in network.parameters(i)) for i in network.layers})
    assert changed(x.reshape(1, -1)).ravel() == pytest.approx(doubled(x).ravel())
    assert len(join({"old": network, "new": network.with_parameters({})}).layers) == 2 * len(network.layers)


@pytest.mark.parametrize("seed", range(20))
def test_the_chain_of_a_joined_network_computes_its_outputs(seed, tmp_path):
    rng = np.random.default_rng(seed)
    depths, kinds = rng.integers(3, size=3), rng.choice(["Relu", "LeakyRelu"], 3, p=[0.8, 0.2])
    models = [dense_model(tmp_path, i, 2, *[3] * depths[i], 2, hidden=kinds[i], last=kinds[i]) for i in range(3)]
    joined = join(
        {name: models[i].network for name, i in zip("abcd", [0, 1, 2, 0], strict=True)}, {"b.x": "a.x", "c.x": "d.x"}
    )
    leaky_ends_early = any(kind != "Relu" and depth < depths.max() for kind, depth in zip(kinds, depths, strict=True))
    assert is_chain(joined) == (len(set(kinds)) == 1 and not leaky_ends_early)
    if is_chain(joined):
        row, h = rng.normal(size=joined.outputs), X
        for layer in build_chain(joined, at_most(row, 0, [-1] * 4, [1] * 4), Rounding.of(joined, "float")).layers:
            sums = h @ layer.weight.T + layer.bias
            h = np.maximum(sums, layer.leak * sums)
        assert h[:, 0] == pytest.approx(joined(X) @ row)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("other", ["the same", "deeper", "float64"])
def test_both_engines_and_the_falsifier_take_a_joined_network(engine, other, tmp_path):
    first = second = dense_model(tmp_path, 0, 2, 5, 1, last="Relu" if other == "deeper" else None)
    if other != "the same":
        second = dense_model(tmp_path, 1, 2, 4, 4, 4, 1, dtype=np.float64 if other == "float64" else np.float32)
    joined = join({"a": first.network, "b": second.network}, None if other == "the same" else {"b.x": "a.x"})
    joined = joined.without_twins()  # bounds on the runs' difference are a further search, which may give up
    assert is_chain(joined)

    def replay(x):
        return np.hstack([first.runtime.replay(x[:, :2]), second.runtime.replay(x[:, -2:])]).astype(float)

    def status(limit):
        def referee(x):
            bad = np.flatnonzero(replay(x) @ [1, -1] <= limit)
            return Witness(x[bad[0]], replay(x)[bad[0]]) if len(bad) else None

        return ENGINES[engine](
            joined, Obligation(at_most([1, -1], limit, *box), Settings(), Budget.of(60, 1), referee)
        ).status

    box = -np.ones(joined.inputs), np.ones(joined.inputs)
    x, margins = Falsifier(joined, at_most([1, -1], 0, *box), np.random.default_rng(0), Budget(), -np.inf).attack(1)
    assert replay(x) @ [1, -1] == pytest.approx(margins, abs=1e-4)
    assert status(margins.min() - 0.01) == "proved" and status(margins.min() + 0.01) == "violated"
