"""The commands `repair`, `check` and `demo`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import vere_spec
from vere_spec.cli import options
from vere_spec.cli.console import run


@options.taking(options.REPAIR, options.BEHAVIOUR, options.PROVER, options.PRINTING)
def repair(
    model: options.Model,
    properties: options.Properties,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.onnx", help="[default: MODEL.repaired.onnx]")
    ] = None,
    *,
    as_json: bool,
    quiet: bool,
    **settings: Any,
) -> None:
    """Change the weights until the properties are proved.

    \b
    Example:
      vere-spec repair model.onnx prop.vnnlib --keep other.vnnlib
    """
    from vere_spec.reports.terminal import repair_lines

    run(
        lambda progress: vere_spec.repair(model, properties, output=output, progress=progress, **settings),
        repair_lines,
        as_json,
        quiet,
    )


@options.taking(options.BEHAVIOUR, options.PROVER, options.PRINTING)
def check(
    original: Annotated[Path, Argument(metavar="ORIGINAL", help="The model before the repair.")],
    repaired: Annotated[Path, Argument(metavar="REPAIRED", help="The model after it, from any tool.")],
    properties: options.Properties,
    counterexamples: Annotated[Path | None, Option(metavar="FILE", help="The repair's own, for the RSR.")] = None,
    *,
    as_json: bool,
    quiet: bool,
    **settings: Any,
) -> None:
    """Prove a repaired model, and measure what it changed.

    \b
    Example:
      vere-spec check old.onnx new.onnx prop.vnnlib --min-agreement 99
    """
    from vere_spec.reports.terminal import repair_lines

    run(
        lambda progress: vere_spec.check(
            original, repaired, properties, counterexamples=counterexamples, progress=progress, **settings
        ),
        repair_lines,
        as_json,
        quiet,
    )


def demo(
    folder: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Where its files go. [default: a temporary folder]")
    ] = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Repair and prove a small collision-avoidance network.

    \b
    Example:
      vere-spec demo -o playground
    """
    from vere_spec.reports.terminal import demo_lines

    run(lambda progress: vere_spec.demo(folder, progress=progress), demo_lines, as_json, quiet)
