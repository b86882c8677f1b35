"""The `vere-spec` command."""

from typing import Annotated

import typer

import vere_spec
from vere_spec.cli import backdoor, batch, patch, repair, verify
from vere_spec.cli.program import Command, make_app, start

app = make_app()
for command in (repair.demo, verify.verify, verify.falsify, repair.repair, repair.check, batch.batch):
    app.command(cls=Command)(command)
app.add_typer(batch.acasxu, name="acasxu")
app.command(cls=patch.PatchCommand)(patch.patch)
app.command(cls=Command)(patch.watermark)
app.command(cls=Command)(backdoor.backdoor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vere-spec {vere_spec.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Check an ONNX network against VNN-LIB properties, repair its weights, and prove the repair.

    \b
    Exit codes: 0 proved or written, 1 violated or failed, 2 bad input,
    3 unknown, 4 a fault in vere-spec.

    \b
    Examples:
      vere-spec demo
      vere-spec repair model.onnx prop.vnnlib --report report.html
    """


def main() -> None:
    start(app, "vere-spec")
