"""Model files: side files, gzip, .nnet, and one message for each kind of bad file."""

import gzip
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from vere_spec.errors import InputError
from vere_spec.network import storage
from vere_spec.network.model import Model
from vere_spec.network.nnet import LINE_LENGTH, dense_model

NNET = """// Two inputs, two hidden neurons, one output
2,2,1,2,
2,2,1,
0,
-5.0,0.0,
5.0,100.0,
0.0,50.0,7.5,
10.0,100.0,373.9,
1.0,-2.0,
2.0,-1.0,
0.5,
0.0,
1.0,-1.0e0,
0.25,
"""
POINT, OUTPUT = np.array([[3.0, 1.0]]), -3.25
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def proto():
    return dense_model([(np.array([[1, -2], [2, -1]]), np.array([0.5, 0])), (np.array([[1, -1]]), np.array([0.25]))])


def with_side_file(folder):
    folder.mkdir(exist_ok=True)
    onnx.save(proto(), folder / "m.onnx", save_as_external_data=True, location="m.onnx.data", size_threshold=0)
    return folder / "m.onnx"


def with_bias(model, bias):
    last = model.network.layers[-1]
    return model.with_network(model.network.with_parameters({last: (np.array([[1.0, -1.0]]), np.array([bias]))}))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("name", ["out.onnx", "out.onnx.gz", "OUT.ONNX.GZ", "out.nnet", "out.nnet.gz"])
def test_each_format_is_written_and_read_again(name, tmp_path):
    with_bias(Model.load(with_side_file(tmp_path / "in")), 1.25).save(tmp_path / name)
    shutil.rmtree(tmp_path / "in")
    assert Model.load(tmp_path / name).runtime.replay(POINT) == OUTPUT + 1
    assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b") == name.lower().endswith(".gz")


def test_a_plain_name_finds_the_gzipped_file(tmp_path):
    (tmp_path / "m.onnx.gz").write_bytes(gzip.compress(proto().SerializeToString()))
    assert Model.load(tmp_path / "m.onnx")(POINT) == OUTPUT


def test_weights_from_a_side_file_go_to_a_new_one_that_onnxruntime_reads(tmp_path):
    model = Model.load(with_side_file(tmp_path))
    before = [path.read_bytes() for path in model.stored.files]
    with_bias(model, 1.25).save(tmp_path / "out.onnx")
    assert [path.read_bytes() for path in model.stored.files] == before and len(names(tmp_path)) == 4
    session = onnxruntime.InferenceSession(tmp_path / "out.onnx")
    assert session.run(None, {"input": POINT.astype(np.float32)})[0] == OUTPUT + 1


def test_a_replaced_output_leaves_no_stale_side_file(tmp_path):
    model = Model.load(with_side_file(tmp_path / "in"))
    for bias in (1.0, 2.0, 2.0, 3.0):
        with_bias(model, bias).save(tmp_path / "out" / "m.onnx")
        assert list(Model.load(tmp_path / "out" / "m.onnx").stored.files) == sorted((tmp_path / "out").iterdir())


def test_a_side_file_stays_while_a_copy_of_the_old_output_needs_it(tmp_path):
    model = Model.load(with_side_file(tmp_path))
    model.save(tmp_path / "out.onnx")
    shutil.copy(tmp_path / "out.onnx", tmp_path / "backup.onnx")
    with_bias(model, 9.0).save(tmp_path / "out.onnx")
    assert Model.load(tmp_path / "backup.onnx")(POINT) == OUTPUT


def test_a_failed_write_leaves_the_old_output_and_nothing_else(tmp_path, monkeypatch):
    model, write = Model.load(with_side_file(tmp_path)), storage.write_atomically
    model.save(tmp_path / "out.onnx")
    before = names(tmp_path)
    monkeypatch.setattr(
        storage, "write_atomically", lambda path, data: write(path / "x" if path.suffix == ".onnx" else path, data)
    )
    with pytest.raises(InputError, match="cannot be written"):
        with_bias(model, 9.0).save(tmp_path / "out.onnx")
    assert names(tmp_path) == before and Model.load(tmp_path / "out.onnx")(POINT) == OUTPUT


def external(location):
    tensor = numpy_helper.from_array(np.zeros(1, np.float32), "outside")
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    return tensor


def as_initializer(model, tensor):
    model.graph.initializer.append(tensor)


def as_sparse_initializer(model, tensor):
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.zeros(1, int)), [2])
    )


def in_a_subgraph(model, tensor):
    branch = helper.make_graph([], "branch", [], [helper.make_empty_tensor_value_info("outside")], [tensor])
    model.graph.node.append(helper.make_node("If", ["flag"], ["chosen"], then_branch=branch, else_branch=branch))


def in_a_function(model, tensor):
    body = [helper.make_node("Constant", [], ["value"], value=tensor)]
    model.functions.append(helper.make_function("local", "f", [], ["value"], body, model.opset_import))


@pytest.mark.parametrize("place", [as_initializer, as_sparse_initializer, in_a_subgraph, in_a_function])
@pytest.mark.parametrize("location", ["../other.bin", "a/../../other.bin", "{folder}/other.bin", "link.bin"])
def test_a_side_file_outside_the_folder_is_refused(place, location, tmp_path):
    model, folder = proto(), tmp_path / "model"
    folder.mkdir()
    (tmp_path / "other.bin").write_bytes(bytes(4))
    (folder / "link.bin").symlink_to(tmp_path / "other.bin")
    place(model, external(location.format(folder=tmp_path)))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        Model.load(folder / "m.onnx")


@pytest.mark.parametrize(("content", "cause"), [(None, "is missing"), (b"abc", "cannot read"), (LFS, "Git LFS")])
def test_a_bad_side_file_is_named(content, cause, tmp_path):
    path, side_file = with_side_file(tmp_path), tmp_path / "m.onnx.data"
    side_file.unlink() if content is None else side_file.write_bytes(content)
    with pytest.raises(InputError, match=cause) as caught:
        Model.load(path)
    assert "m.onnx.data" in str(caught.value)


def edited(change):
    model = proto()
    change(model.graph)
    return model.SerializeToString()


def with_weight(value):
    weight = numpy_helper.from_array(np.full((2, 2), value, np.float32), "weight_1")
    return edited(lambda graph: graph.initializer[0].CopyFrom(weight))


def port(name, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, [1, 2])


BAD_FILES = {
    "lfs.onnx": (LFS, "Git LFS pointer"),
    "cut.onnx": (proto().SerializeToString()[:150], "cut short after 150 bytes"),
    "empty.onnx": (b"", "empty or cut short"),
    "cut.onnx.gz": (gzip.compress(proto().SerializeToString())[:90], "not a complete gzip file"),
    "nan.onnx": (with_weight(np.nan), "'weight_1' holds NaN or infinity"),
    "infinite.onnx": (with_weight(np.inf), "'weight_1' holds NaN or infinity"),
    "short.onnx": (edited(lambda graph: graph.initializer[0].dims.append(2)), "'weight_1' is damaged"),
    "strings.onnx": (edited(lambda graph: graph.input.append(port("name", TensorProto.STRING))), "holds strings"),
    "complex.onnx": (edited(lambda graph: graph.input.append(port("z", TensorProto.COMPLEX64))), "not a tensor of"),
    "invalid.onnx": (edited(lambda graph: graph.node.pop(0)), "onnxruntime cannot run"),
    "nameless.onnx": (
        edited(lambda graph: graph.node[1].CopyFrom(helper.make_node("Min", ["dense_1", ""], ["relu_1"]))),
        "a Min node has an input with no name",
    ),
    "swapped.vnnlib": (b"; bounds\n(declare-const X_0 Real)\n", "the model comes first"),
    "weights.pt": (b"\x80\x04N.", "export this one to ONNX"),
    "cut.nnet": (NNET[:-6].encode(), "ends before a bias of layer 2"),
    "long.nnet": (NNET.encode() + b"1.0,\n", ":15: more lines follow"),
    "row.nnet": (NNET.replace("2.0,-1.0,", "2.0,").encode(), ":10: expected 2 finite numbers"),
    "nan.nnet": (NNET.replace("0.25", "nan").encode(), ":14: expected 1 finite"),
    "word.nnet": (NNET.replace("0.25", "x").encode(), ":14: expected a bias"),
    "sizes.nnet": (NNET.replace("2,2,1,2,", "2,3,1,3,").encode(), "disagree"),
    "fraction.nnet": (NNET.replace("2,2,1,2,", "2.5,2,1,2,").encode(), "whole numbers"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_each_bad_file_gets_its_own_message(name, tmp_path):
    content, cause = BAD_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause) as caught:
        Model.load(tmp_path / name)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    "text", [NNET, "\ufeff" + NNET.replace("\n", "\r\n"), NNET.replace(",\n", "\n\n").replace(",", ", ").strip()]
)
def test_nnet_is_read_in_normalised_units_and_says_so(text, tmp_path):
    (tmp_path / "m.nnet").write_bytes(text.encode())
    model = Model.load(tmp_path / "m.nnet")
    assert model.runtime.replay(POINT) == OUTPUT
    assert "normalised units" in model.notices[0]


def test_nnet_keeps_its_header_and_every_bit_through_onnx(tmp_path):
    (tmp_path / "m.nnet").write_text(NNET)
    changed = with_bias(Model.load(tmp_path / "m.nnet"), 0.1)
    changed.save(tmp_path / "between.onnx")
    Model.load(tmp_path / "between.onnx").save(tmp_path / "out.nnet")
    old, new = (text.splitlines()[1:8] for text in (NNET, (tmp_path / "out.nnet").read_text()))
    assert [list(map(float, line.split(",")[:-1])) for line in new] == [
        list(map(float, line.split(",")[:-1])) for line in old
    ]
    assert Model.load(tmp_path / "out.nnet").stored.proto == changed.stored.proto


@pytest.mark.parametrize("scale", [1, 0.03, 1e-4, 1e-30])
def test_nnet_lines_of_an_mnist_layer_fit_the_reference_reader(tmp_path, scale):
    weight = scale * np.random.default_rng(0).standard_normal((3, 784))
    weight[0, :5] = np.finfo(np.float32).max, 7.038531e-26, 1e-45, -0.0, 100
    onnx.save(dense_model([(weight, np.ones(3))]), tmp_path / "m.onnx")
    (model := Model.load(tmp_path / "m.onnx")).save(tmp_path / "out.nnet")
    assert Model.load(tmp_path / "out.nnet").stored.proto.graph == model.stored.proto.graph
    assert scale < 0.01 or max(map(len, (tmp_path / "out.nnet").read_text().splitlines())) <= LINE_LENGTH


@pytest.mark.parametrize(
    "body",
    [
        "<int64[2] s = {40000000000, 2}> {e = Expand(x, s)",
        "<int64[2] s = {40000000000, 1}> {e = Tile(x, s)",
        "<float[2] s = {9000000, 2}> {t = Cast<to = 7>(s) e = Expand(x, t)",
    ],
)
def test_a_huge_tensor_is_refused(tmp_path, body):
    text = f'<ir_version: 8, opset_import: ["" : 17]> g (float[1,2] x) => (float[1,1] y) {body} y = ReduceMax(e)}}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"000,000 entries, from (Expand|Tile)"):
        Model.load(tmp_path / "m.onnx")


def other_activation(graph):
    graph.node[1].op_type = "Tanh"


def bias_beyond_float32(graph):
    graph.node[0].attribute.append(helper.make_attribute("beta", 0.1))
    graph.initializer[1].CopyFrom(numpy_helper.from_array(np.float32([0.3, 0.7]), "bias_1"))


@pytest.mark.parametrize("change", [other_activation, bias_beyond_float32])
def test_a_model_that_nnet_cannot_hold_exactly_is_refused(change, tmp_path):
    (tmp_path / "m.onnx").write_bytes(edited(change))
    with pytest.raises(InputError, match=r"write \.onnx instead"):
        Model.load(tmp_path / "m.onnx").save(tmp_path / "out.nnet")
    assert names(tmp_path) == ["m.onnx"]
