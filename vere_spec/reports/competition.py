"""Answers in the formats of VNN-COMP and of the VNN-LIB 2.0 solver interface."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from onnx import numpy_helper

from vere_spec.api.results import Counterexample, PropertyResult, VerifyResult, joint_verdict
from vere_spec.files.reading import read_text
from vere_spec.files.writing import write_atomically
from vere_spec.spec.declaration import INTEGER_TYPES, Declaration, Tensor
from vere_spec.spec.vnnlib import read_query


def answer(results: Sequence[PropertyResult], timeout: str) -> str:
    """`timeout` is the answer if time ran out, which the two formats spell differently."""
    undecided = timeout if any(result.timed_out for result in results) else "unknown"
    return {"holds": "unsat", "violated": "sat", "unknown": undecided}[joint_verdict(results)]


def to_result_file(result: VerifyResult) -> str:
    """The answer for all properties together, then the first counterexample in its property's VNN-LIB version."""
    lines = [answer(result.properties, "timeout")]
    violated = next((prop for prop in result.properties if prop.counterexample), None)
    if violated and violated.counterexample:
        may_declare = not violated.name and "declare-network" in read_text(violated.path)
        variables = read_query(violated.path).variables if may_declare else None
        declared = variables.declaration if variables and variables.is_version_2 else None
        lines += assignment(violated.counterexample, declared) if declared else [_pairs(violated.counterexample)]
    return "\n".join(lines) + "\n"


def _tensors(witness: Counterexample, declared: Declaration) -> Iterator[tuple[Tensor, list[float]]]:
    for network in declared.networks:
        for tensors, values in ((network.inputs, witness.x), (network.computed, witness.y)):
            yield from ((tensor, values[tensor.start : tensor.start + tensor.size]) for tensor in tensors)


def assignment(witness: Counterexample, declared: Declaration) -> Iterator[str]:
    for tensor, values in _tensors(witness, declared):
        yield f"{tensor.name} {tensor.element_type} [{','.join(map(str, tensor.shape))}]"
        yield from (f"{int(value)}" for value in values) if tensor.element_type in INTEGER_TYPES else _numbers(values)


def write_tensors(witness: Counterexample, declared: Declaration, folder: Path) -> None:
    """One TensorProto file for each tensor. A `real` one is stored as float64."""
    for tensor, values in _tensors(witness, declared):
        array = np.array(values, tensor.element_type.replace("real", "float64")).reshape(tensor.shape)
        write_atomically(folder / f"{tensor.name}.pb", numpy_helper.from_array(array, tensor.name).SerializeToString())


def _pairs(witness: Counterexample) -> str:
    sides = ("X", witness.x), ("Y", witness.y)
    pairs = (f"({name}_{i} {text})" for name, values in sides for i, text in enumerate(_numbers(values)))
    return "(" + "\n ".join(pairs) + ")"


def _numbers(values: Sequence[float]) -> Iterator[str]:
    """With enough digits to read back exactly, and no exponent, which VNN-LIB 2.0 does not allow."""
    return (np.format_float_positional(value, trim="0") for value in values)
