"""What can be certified. The auditor's own readers decide, so that no certificate is written that it cannot read."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import onnx

from vere_spec.audit import model as auditor
from vere_spec.audit.certificate import Proof
from vere_spec.audit.files import Refusal, reading
from vere_spec.audit.vnnlib import branches
from vere_spec.certificates.heads import HEADS, head_of
from vere_spec.certificates.tables import statement
from vere_spec.errors import InputError
from vere_spec.files.reading import read_text
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.network.storage import TORCH_SUFFIXES, format_of
from vere_spec.spec.property import Property
from vere_spec.spec.rules.export import Unstatable, of_one_run

NAMES_SHOWN, REFUSALS_SHOWN = 30, 4


def _refusal(subject: object, cause: object) -> InputError:
    return InputError(f"--certificate cannot cover {subject}: {str(cause).removesuffix('.')}.")


@contextmanager
def _refusing(subject: object, advice: Callable[[str], str] = lambda _: "") -> Iterator[None]:
    try:
        with reading("the auditor refuses it"):
            yield
    except Refusal as cause:
        raise _refusal(subject, f"{cause}. {advice(str(cause))}".strip()) from None


def require_all(checks: Iterable[Callable[[], object]]) -> None:
    """One error names several obstacles, so that they need not be met one run at a time."""
    refusals = []
    for check in checks:
        try:
            check()
        except InputError as refusal:
            refusals.append(str(refusal))
    if refusals:
        raise InputError(" ".join(list(dict.fromkeys(refusals))[:REFUSALS_SHOWN]))


def require_onnx_file(model: Model, written: Path | None) -> None:
    """The model's file is the one `written`, if a repair writes one."""
    if format_of(written or model.path) == ".nnet":
        raise _refusal(written or model.path, "the auditor reads only ONNX. `repair -o NAME.onnx` converts a model")
    if model.stored.export and (written is None or format_of(written) in TORCH_SUFFIXES):
        advice = "Pass the file that torch.onnx.export writes, or give `repair` an output that ends in .onnx"
        raise _refusal(model.path, f"the auditor needs an ONNX file, not a module. {advice}")


def audited_model(model: Model) -> auditor.Model:
    with _refusing(model.path, partial(_advice, model)):
        audited = _read(model.stored.content or model.stored.proto.SerializeToString())
    if not isinstance(model.graph, Network):
        raise _refusal(model.path, f"it has {model.graph}")
    if model.rewritten:
        raise _refusal(model.path, "onnxruntime may drop some of its nodes, or compute its constants differently")
    return audited


@lru_cache(1)
def _read(content: bytes) -> auditor.Model:
    """The rows of a batch often share their model."""
    return auditor.Model(onnx.load_from_string(content))


def _advice(model: Model, cause: str) -> str:
    """If a last Softmax or the like is the first thing in the auditor's way."""
    if (head := head_of(model)) is None or f"{head.op_type} {head.name or head.output[0]!r}" not in cause:
        return ""
    command = shlex.join(["vere-spec", "logits", str(model.path), "-o", "logits.onnx"])
    return f"`{command}` writes the model without it, which can be certified. {HEADS[head.op_type]}"


def require_plain(prop: Property) -> None:
    """A property of one run, over real inputs."""
    if prop.relation:
        raise _refusal(_subject(prop), "it is over two runs. Move it to a file that is verified without a certificate")
    if prop.declared:
        raise _refusal(_subject(prop), "it is VNN-LIB 2.0, and the auditor reads only 1.0")
    whole = sorted({index for region in prop.regions for index in np.intersect1d(region.whole, region.free).tolist()})
    if whole:
        names = [prop.rule.names.inputs[index] if prop.rule else f"X_{index}" for index in whole[:NAMES_SHOWN]]
        listed = ", ".join(names) + ", ..." * (len(whole) > NAMES_SHOWN)
        advice = "Declare them with `input NAME real`, and in no `one of`" if prop.rule else "Give each a range instead"
        raise _refusal(prop.path, f"it has whole inputs: {listed}. {advice}, to prove it between those values too")


def require_covered(prop: Property, audited: auditor.Model) -> None:
    """Proofs of its regions must cover each branch that the auditor finds in its file, or in a rule's export."""
    try:
        text = of_one_run(prop, np.zeros(0, int)).text if prop.rule else read_text(prop.path)
    except Unstatable as cause:
        raise _refusal(_subject(prop), f"VNN-LIB cannot state it: {cause}") from None
    proofs = defaultdict(list)
    with _refusing(_subject(prop)):
        found = branches(text, audited)
        for region in prop.regions:
            proof = Proof(statement(region, np.arange(prop.outputs), prop.outputs))
            proofs[(proof.box + 0.0).tobytes()].append(proof)
    for branch in found:
        if not any(proof.covers(*branch) for proof in proofs[(branch[0] + 0.0).tobytes()]):
            empty = "it has a branch that only a strict inequality or a linear constraint leaves empty"
            raise _refusal(_subject(prop), empty + ", or a number with endless decimals" * bool(prop.rule))


def _subject(prop: Property) -> str:
    return f"{prop.title} in {prop.path}" if prop.rule else str(prop.path)
