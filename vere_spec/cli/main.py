"""The `vere-spec` command."""

from typing import Annotated

import typer

import vere_spec
from vere_spec.cli import backdoor, batch, patch, repair, verify

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(repair.demo)
app.command()(verify.verify)
app.command()(verify.falsify)
app.command()(repair.repair)
app.command()(repair.check)
app.command()(batch.batch)
app.add_typer(batch.acasxu, name="acasxu")
app.command(cls=patch.PatchCommand)(patch.patch)
app.command()(patch.watermark)
app.command()(backdoor.backdoor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vere-spec {vere_spec.__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["--help", "-h"]})
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Check an ONNX network against VNN-LIB properties, repair its weights, and prove the repair.

    \b
    Exit codes: 0 proved or written, 1 violated or failed, 2 bad input,
    3 unknown, 4 a fault in vere-spec.

    \b
    Example:
      vere-spec repair model.onnx prop.vnnlib
    """


def main() -> None:
    app(prog_name="vere-spec")
