"""Damaged properties and models: reading one gives a result or an InputError, and nothing else."""

import contextlib
import os
import re

import numpy as np
import onnx
import pytest
from campaign.formulas import random_region, with_random_clauses
from campaign.graphs import random_model

from vere_spec.errors import InputError
from vere_spec.network import nnet
from vere_spec.network.model import Model
from vere_spec.spec.vnnlib import read_property

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "8"))
VOCABULARY = """( ) (( )) and or not => = == != < <= + - * / ! true false assert declare-const define-fun Real Int ; , |
// 0 -1 1.5 1e400 1e-400 1/0 nan inf -inf 99999999999999999999 X_0 X_9 Y_0 Y_99999999999 x[0,7] [ ] " é"""
WORDS = [*VOCABULARY.split(), "\n", "\0", ""]
VERSION_2 = """(vnnlib-version <2.0>)
(declare-network net (declare-input x float32 [1,2]) (declare-output y float32 [1,2]))
(assert (and (<= -1.0 x[0,0]) (<= x[0,0] 1.0) (<= 0.0 x[0,1]) (<= (+ x[0,1] x[0,0]) 1.0)))
(assert (or (>= y[0,0] y[0,1]) (== (* 2.0 y[0,1]) 0.5)))"""

pytestmark = pytest.mark.filterwarnings("error")


def mutated(parts, replacements, rng):
    parts = list(parts)
    for _ in range(rng.integers(1, 4)):
        at, other = rng.integers(len(parts), size=2)
        new = replacements[rng.integers(len(replacements))]
        parts[at : at + 1] = ([new], [parts[at], new], [parts[other]], parts[at : at + 1] * 2)[rng.integers(4)]
    return parts if rng.random() < 0.9 else parts[: rng.integers(len(parts))]


def mutated_text(text, rng):
    return " ".join(mutated(re.findall(r"[(),\n]|[^\s(),]+", text), WORDS, rng)).encode()


def mutated_graph(proto, rng):
    """Still a well-formed message, which gets further than damaged bytes do."""
    result = onnx.ModelProto()
    result.CopyFrom(proto)
    graph = result.graph
    node, other = (graph.node[i] for i in rng.integers(len(graph.node), size=2))
    tensor, number = graph.initializer[rng.integers(len(graph.initializer))], int(rng.choice([-2, -1, 0, 1, 2, 3, 7]))
    match rng.integers(8):
        case 0:
            node.op_type = other.op_type
        case 1 if node.input:
            node.input[rng.integers(len(node.input))] = rng.choice([other.output[0], tensor.name, "x", ""])
        case 2 if node.attribute:
            attribute = node.attribute[rng.integers(len(node.attribute))]
            attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, [number] * len(attribute.ints) or number))
        case 3:
            tensor.dims[:] = [*tensor.dims[::-1], *[1] * (number > 1)]
        case 4:
            tensor.data_type = rng.integers(25)
        case 5:
            graph.input[0].type.tensor_type.shape.dim[-1].dim_value = number
        case 6:
            graph.node.reverse()
        case _:
            result.opset_import[0].version += number
    return result.SerializeToString()


def accepted(read, path, contents):
    count = 0
    for content in contents:
        path.write_bytes(content)
        with contextlib.suppress(InputError):
            read(path)
            count += 1
    return count


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_properties(seed, tmp_path):
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(-1, 1, (2, 9, 2))
    text = with_random_clauses(rng, random_region(rng, 2, 2, 1.0), x, y).text(rng) if seed % 4 else VERSION_2
    assert accepted(read_property, tmp_path / "p.vnnlib", [text.encode()])
    assert accepted(read_property, tmp_path / "p.vnnlib", (mutated_text(text, rng) for _ in range(100))) < 100


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_onnx_files(seed, tmp_path):
    rng = np.random.default_rng(seed)
    proto = random_model(rng, chain=False)[0].stored.proto
    damaged = (bytes(mutated(proto.SerializeToString(), range(256), rng)) for _ in range(100))
    assert accepted(Model.load, tmp_path / "m.onnx", damaged) < 100
    if proto.graph.initializer:
        assert 0 < accepted(Model.load, tmp_path / "m.onnx", (mutated_graph(proto, rng) for _ in range(50))) < 50


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_nnet_files(seed, tmp_path):
    rng, path = np.random.default_rng(seed), tmp_path / "m.nnet"
    onnx.save(nnet.dense_model([(rng.standard_normal((2, 2)), np.ones(2))] * 2), tmp_path / "m.onnx")
    Model.load(tmp_path / "m.onnx").save(path)
    text = path.read_text()
    assert 0 < accepted(Model.load, path, (mutated_text(text, rng) for _ in range(50))) < 50
