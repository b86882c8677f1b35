"""The commands `repair`, `check` and `demo`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import vere_spec
from vere_spec.cli import options
from vere_spec.cli.console import run


@options.taking(options.REPAIR, options.BEHAVIOUR, options.PROVER, options.PAGE, options.PRINTING)
def repair(
    model: options.Model,
    properties: options.Properties,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT.onnx", help="[default: MODEL.repaired.onnx]"),
    ] = None,
    **settings: Any,
) -> None:
    """Change the weights until the properties are proved.

    \b
    Example:
      vere-spec repair model.onnx prop.vnnlib --keep other.vnnlib
    """
    from vere_spec.reports.terminal import repair_lines

    run(vere_spec.repair, repair_lines, model, properties, output=output, **settings)


@options.taking(options.BEHAVIOUR, options.PROVER, options.PAGE, options.PRINTING)
def check(
    original: Annotated[Path, Argument(metavar="ORIGINAL", help="The model before the repair.")],
    repaired: Annotated[Path, Argument(metavar="REPAIRED", help="The model after it, from any tool.")],
    properties: options.Properties,
    counterexamples: Annotated[Path | None, Option(metavar="FILE", help="The repair's own, for the RSR.")] = None,
    **settings: Any,
) -> None:
    """Prove a repaired model, and measure what it changed.

    \b
    Example:
      vere-spec check old.onnx new.onnx prop.vnnlib --min-agreement 99
    """
    from vere_spec.reports.terminal import repair_lines

    run(vere_spec.check, repair_lines, original, repaired, properties, counterexamples=counterexamples, **settings)


@options.taking(options.PAGE, options.PRINTING)
def demo(
    folder: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Where its files go. [default: a temporary folder]")
    ] = None,
    **settings: Any,
) -> None:
    """Repair and prove a small collision-avoidance network.

    \b
    Example:
      vere-spec demo -o playground --report demo.html
    """
    from vere_spec.reports.terminal import demo_lines

    run(vere_spec.demo, demo_lines, folder, **settings)
