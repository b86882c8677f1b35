"""The `vere-spec-solver` command: the solver interface of VNN-LIB 2.0."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import click

import vere_spec
from vere_spec import watchdog
from vere_spec.cli.console import write
from vere_spec.cli.options import option
from vere_spec.cli.program import Argument, Command, Program, start
from vere_spec.errors import InputError, OutOfTime

LOWEST_OPSET = 7
"""onnxruntime does not support older opsets."""


def _opsets() -> Iterable[int]:
    """The lowest supported opset, and the newest that the installed onnxruntime runs."""
    import onnx

    from vere_spec.network.runtime import open_session

    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 7]> g (float x) => (float y) {y = Relu(x)}')
    for version in range(onnx.defs.onnx_opset_version(), LOWEST_OPSET, -1):
        model.opset_import[0].version = version
        try:
            open_session(model.SerializeToString())
        except Exception:  # onnxruntime's errors share no narrower base class
            continue
        break
    return LOWEST_OPSET, version


def _element_types() -> Iterable[str]:
    from vere_spec.spec.declaration import ELEMENT_TYPES

    return ELEMENT_TYPES


def _operators() -> Iterable[str]:
    from onnx import defs

    from vere_spec.operators import RULES

    return sorted({*filter(defs.has, RULES), "ConstantOfShape"})  # whose shape is always a constant


CAPABILITIES: dict[str, Iterable[str] | Callable[[], Iterable[object]]] = {
    "--onnx-opset-versions": _opsets,
    "--onnx-element-types": _element_types,
    "--onnx-operators": _operators,
    "--vnnlib-versions": ("2.0", "2.0"),
    "--hidden-node-theories": ("NH", "H"),
    "--multiple-input-output-theories": ("SIO", "MIO"),
    "--multiple-network-theories": ("SNET", "MENET", "MINET", "MNET"),
    "--multiple-node-comparison-theories": ("SNC", "MNC"),
    "--arithmetic-complexity-theories": ("BND", "OUTC", "LIN", "POLY"),
    "--optimised-disjunctive-reasoning": ("true",),
    "--serialise-assignments": ("true",),
}


@click.command(
    cls=Command,
    params=[Argument("flag", "FLAG", "One of those below.", str)],
    context_settings={"ignore_unknown_options": True},
    epilog="\b\nFlags:\n  " + "\n  ".join(CAPABILITIES),
)
def supports(flag: str) -> None:
    """Print one capability, an item on each line.

    \b
    Example:
      vere-spec-solver supports --onnx-operators
    """
    flag = flag.replace("-inputs-", "-input-")  # the standard spells it both ways
    if flag not in CAPABILITIES:
        raise click.BadParameter(f"{flag!r} is not one of {', '.join(CAPABILITIES)}")
    items = CAPABILITIES[flag]
    print(*(items() if callable(items) else items), sep="\n")


_VERIFY_PARAMETERS = [
    Argument("query", "QUERY", "A VNN-LIB 2.0 file."),
    option("--network", "NAME=MODEL", "A declared network's ONNX file.", str, multiple=True, required=True),
    option("--timeout", "SECONDS", "[default: none]", click.FloatRange(0)),
    option("--serialise-assignments folder", "DIR", "Write NAME.pb files, not a listing."),
]


@click.command(cls=Command, params=_VERIFY_PARAMETERS)
def verify(query: Path, network: tuple[str, ...], timeout: float | None, folder: Path | None) -> None:
    """Print sat and an assignment, or unsat, unknown or timed-out.

    \b
    Example:
      vere-spec-solver verify query.vnnlib --network acas=model.onnx
    """
    from vere_spec.api.queries import read_declared, solve
    from vere_spec.files.writing import check_output
    from vere_spec.network.storage import model_files
    from vere_spec.reports.competition import answer, assignment, write_tensors
    from vere_spec.reports.text import printable

    models = {name: Path(model) for name, _, model in (pair.partition("=") for pair in network) if model}
    if len(models) < len(network):
        raise InputError("give --network NAME=MODEL once for each network")
    with watchdog.limit(timeout, _timed_out):
        watchdog.on_timeout(OutOfTime)
        read, declared = read_declared(query)
        if folder:
            inputs = [query, *(file for model in models.values() for file in model_files(model))]
            for tensor in declared.tensors:
                if Path(tensor.name).name != tensor.name:
                    raise InputError(f"{query}: the tensor's name {tensor.name!r} cannot be a file's. Rename it.")
                check_output(folder / f"{tensor.name}.pb", inputs)
        result = solve(read, declared, models, timeout)
    print(answer([result], "timed-out"), flush=True)
    if result.counterexample and folder:
        write_tensors(result.counterexample, declared, folder)
    elif result.counterexample:
        print(*map(printable, assignment(result.counterexample, declared)), sep="\n", flush=True)
    for remark in filter(None, (result.reason, *result.notices)):
        print(printable(remark), file=sys.stderr)


def _timed_out(_: OutOfTime) -> int:
    write("timed-out\n")
    return 0


@click.group(cls=Program, commands=[supports, verify])
@click.version_option("vere-spec", "--name", message="%(version)s", help="Print the solver's name.")
@click.version_option(vere_spec.__version__, message="%(version)s", help="Print the solver's version.")
def app() -> None:
    """Answer VNN-LIB 2.0 queries. Every answer exits with 0, bad input with 2, and a fault in vere-spec with 4.

    \b
    Example:
      vere-spec-solver verify query.vnnlib --network acas=model.onnx
    """


def main() -> None:
    start(app, "vere-spec-solver")


if __name__ == "__main__":
    main()
