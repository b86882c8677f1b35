"""Models as PyTorch and Keras export them, and writing new weights back into such graphs."""

import numpy as np
import onnx
import pytest
import torch
from campaign.builder import Graph, opsets
from onnx import helper, numpy_helper
from test_operators import assert_same, examples
from torch import nn

from vere_spec.network.model import Model
from vere_spec.network.storage import Stored


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, padding="same"), nn.ReLU6())
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False), nn.BatchNorm2d(4), nn.PReLU(4))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.stem((x - 0.5) / 0.25)
        x = torch.relu(x + self.block(x))
        pooled = torch.cat([nn.functional.adaptive_avg_pool2d(x, 1).view(x.size(0), -1), x.amax((2, 3))], 1)
        return self.head(pooled).softmax(1)


def mlp():
    hidden = nn.Linear(5, 40), nn.BatchNorm1d(40), nn.LeakyReLU(), nn.Dropout(), nn.Linear(40, 30, bias=False)
    return nn.Sequential(*hidden, nn.PReLU(), nn.Linear(30, 4), nn.Sigmoid(), nn.Linear(4, 2), nn.Tanh())


def cnn():
    first = nn.ReflectionPad2d(1), nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.ConvTranspose2d(4, 2, 2, stride=2), nn.Hardtanh(), nn.AvgPool2d(3, 2, 1), nn.Flatten(2)
    return nn.Sequential(*first, *second, nn.Conv1d(2, 2, 3, dilation=2), nn.Flatten(), nn.Linear(10, 3))


def perturbed(model, rng):
    network = model.network
    old = {i: network.weighted(i) for i in network.layers}
    new = {i: tuple(p + rng.normal(0, 0.1, p.shape) for p in (op.weight, op.bias)) for i, op in old.items()}
    return network.with_parameters(new)


def outline(proto):
    """All but the values."""
    graph = proto.graph
    nodes = [(node.name, node.op_type, list(node.input), list(node.output)) for node in graph.node]
    tensors = [(tensor.name, tensor.data_type, list(tensor.dims)) for tensor in graph.initializer]
    return proto.ir_version, list(proto.opset_import), list(graph.input), list(graph.output), nodes, tensors


def written_back(model, rng):
    """The model with all weights changed, after checking that the new graph holds exactly the new weights."""
    wanted = perturbed(model, rng)
    changed, x = model.with_network(wanted), rng.uniform(-1, 1, (4, wanted.inputs))
    assert np.array_equal(changed.network(x), wanted(x)) and not np.array_equal(wanted(x), model.network(x))
    onnx.checker.check_model(changed.stored.proto)
    return changed


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(("build", "shape"), [(mlp, (5,)), (cnn, (2, 6, 6)), (Residual, (2, 5, 5))])
def test_torch_exports(build, shape, dynamo, tmp_path):
    torch.manual_seed(0)
    module, x, path, rng = build(), torch.randn(8, *shape), tmp_path / "m.onnx", np.random.default_rng(0)
    module(3 * x + 1)  # gives BatchNorm its statistics
    named = {"dynamic_shapes": ({0: torch.export.Dim("batch")},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(module.eval(), (x[:2],), path, input_names=["x"], dynamo=dynamo, verbose=False, **named)
    model = Model.load(path)
    assert bool(model.stored.side_files) == dynamo
    np.testing.assert_allclose(model.network(x.flatten(1).numpy()), module(x).detach(), atol=1e-5)

    changed = written_back(model, rng)
    changed.save(tmp_path / "out.onnx")
    reread = Model.load(tmp_path / "out.onnx")
    assert outline(reread.stored.proto) == outline(model.stored.proto)
    assert np.array_equal(reread.runtime.replay(x.numpy()), changed.runtime.replay(x.numpy()))


def test_a_channels_last_graph_as_keras_exports_it():
    g = Graph(np.random.default_rng(0), (1, 6, 6, 2), opset=15)
    x = g.node("Transpose", g.input, perm=[0, 3, 1, 2])
    x = g.node("Relu", g.node("Conv", x, g.weights(3, 2, 3, 3), g.weights(3), pads=[0, 0, 1, 1], strides=[2, 2]))
    x = g.node("Add", g.node("Mul", x, g.weights(1, 3, 1, 1)), g.weights(1, 3, 1, 1))
    x = g.node("Transpose", g.node("MaxPool", x, kernel_shape=[2, 2]), perm=[0, 2, 3, 1])
    batch = g.node("Slice", g.node("Cast", g.node("Shape", x), to=6), g.index([0]), g.index([1]))
    x = g.node("Reshape", x, g.node("Cast", g.node("Concat", batch, g.constant([12], np.int32), axis=0), to=7))
    x = g.node("Add", g.node("MatMul", x, g.weights(12, 3)), g.weights(3))
    proto = g.proto(g.node("Softmax", x), typed=True)
    for port in (proto.graph.input[0], proto.graph.output[0]):
        port.type.tensor_type.shape.dim[0].dim_param = "unk__7"
    model = reloaded(g, proto)
    assert_same(model, g.rng, 1e-5)
    assert outline(written_back(model, g.rng).stored.proto) == outline(proto)


def reloaded(g, proto):
    return Model.of(Stored(g.model(g.input).path, proto))


@pytest.mark.parametrize("name", ["dense", "Gemm", "MatMul", "Conv"])
def test_only_values_change_in_every_form_type_and_opset(name):
    found = [example for seed in range(2) for example in examples(name, seed)]
    assert {g.opset for g, _ in found} >= {8, opsets()[-1]}
    for g, model in found:
        assert outline(written_back(model, g.rng).stored.proto) == outline(model.stored.proto)


def test_a_bias_in_its_own_add_can_be_changed():
    g = Graph(np.random.default_rng(0), (1, 2, 4, 4))
    network = g.model(g.node("Add", g.node("Conv", g.input, g.weights(3, 2, 2, 2)), g.weights(1, 3, 1, 1))).network
    assert len(network.nodes) == 2 and network.weighted(1).bias_slot


def in_a_constant_node(g):
    return g.node("Constant", value=numpy_helper.from_array(g.values(4, 2).astype(np.float32)))


def in_float_data(g):
    weight = g.weights(4, 2)
    g.tensors[-1] = helper.make_tensor(weight.name, onnx.TensorProto.FLOAT, (4, 2), g.values(8))
    return weight


def transposed(g):
    return g.node("Transpose", g.weights(2, 4))


def reshaped_and_transposed(g):
    return g.node("Transpose", g.reshape(g.weights(8), 2, 4), perm=[1, 0])


@pytest.mark.parametrize("stored", [in_a_constant_node, in_float_data, transposed, reshaped_and_transposed])
def test_weights_are_changed_where_they_are_stored(stored):
    g = Graph(np.random.default_rng(0), (1, 4))
    model = g.model(g.node("MatMul", g.input, stored(g)))
    assert outline(written_back(model, g.rng).stored.proto) == outline(model.stored.proto)


@pytest.mark.parametrize("opset", [8, 17])
def test_a_computed_weight_gives_way_to_a_stored_one(opset):
    g = Graph(np.random.default_rng(0), (1, 3), opset=opset)
    weight = g.node("Neg", g.weights(3, 3))
    model = g.model(g.node("MatMul", g.input, g.node("Transpose", weight)))
    proto = written_back(model, g.rng).stored.proto
    assert proto.ir_version == (3 if opset == 8 else 8)
    assert [tensor.name for tensor in proto.graph.initializer] == ["c0", f"{weight.name}_repaired"]
    assert proto.graph.initializer[0] == model.stored.proto.graph.initializer[0]
