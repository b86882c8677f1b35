"""`logits`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from vere_spec.api.inputs import PathLike
from vere_spec.certificates.heads import HEADS, head_of, without_head
from vere_spec.errors import InputError
from vere_spec.files.writing import check_output
from vere_spec.network.model import Model


@dataclass(frozen=True)
class LogitsResult:
    output: Path
    operator: str
    """The one that was cut off."""
    message: str
    """How a property of the model's outputs reads on the logits."""
    exit_code: int = 0


def logits(model: PathLike, output: PathLike) -> LogitsResult:
    """Write the model without its last Softmax, LogSoftmax, Sigmoid or Tanh, which a certificate cannot cover."""
    loaded, path = Model.load(model), Path(output)
    check_output(path, loaded.stored.files)
    if (head := head_of(loaded)) is None:
        raise InputError(f"{loaded.path}: its outputs must come from its only node of these: {', '.join(HEADS)}.")
    without_head(loaded, head).save(path)
    return LogitsResult(path, head.op_type, HEADS[head.op_type])
