"""The commands `repair`, `check` and `demo`."""

from pathlib import Path
from typing import Any

import vere_spec
from vere_spec.cli.console import run
from vere_spec.cli.options import (
    BEHAVIOUR,
    MODEL,
    PRINTING,
    PROPERTIES,
    PROVER,
    REPAIR,
    REPORT,
    option,
    output,
)
from vere_spec.cli.program import Argument, command


@command(
    MODEL,
    PROPERTIES,
    output("OUT.onnx", "[default: MODEL.repaired.onnx]", required=False),
    *(*REPAIR, *BEHAVIOUR, *PROVER, REPORT, *PRINTING),
)
def repair(model: Path, properties: tuple[Path, ...], **settings: Any) -> None:
    """Change the weights until the properties are proved.

    \b
    Example:
      vere-spec repair model.onnx prop.vnnlib --keep other.vnnlib
    """
    from vere_spec.reports.terminal import repair_lines

    run(vere_spec.repair, repair_lines, model, properties, **settings)


@command(
    Argument("original", "ORIGINAL", "The model before the repair."),
    Argument("repaired", "REPAIRED", "The model after it, from any tool."),
    PROPERTIES,
    option("--counterexamples", "FILE", "The repair's own, for the RSR."),
    *(*BEHAVIOUR, *PROVER, REPORT, *PRINTING),
)
def check(original: Path, repaired: Path, properties: tuple[Path, ...], **settings: Any) -> None:
    """Prove a repaired model, and measure what it changed.

    \b
    Example:
      vere-spec check old.onnx new.onnx prop.vnnlib --min-agreement 99
    """
    from vere_spec.reports.terminal import repair_lines

    run(vere_spec.check, repair_lines, original, repaired, properties, **settings)


@command(option("--output -o folder", "DIR", "Where its files go. [default: a temporary folder]"), REPORT, *PRINTING)
def demo(folder: Path | None, **settings: Any) -> None:
    """Repair and prove a small collision-avoidance network.

    \b
    Example:
      vere-spec demo -o playground --report demo.html
    """
    from vere_spec.reports.terminal import demo_lines

    run(vere_spec.demo, demo_lines, folder, **settings)
