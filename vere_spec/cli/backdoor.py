"""The command `backdoor`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import vere_spec
from vere_spec.cli import options
from vere_spec.cli.console import run

HeldOut = Annotated[Path | None, Option(metavar="FILE", help="Others to measure on. [default: hold out a fifth]")]


def backdoor(
    model: options.Model,
    clean: Annotated[Path, Option(metavar="FILE", help="Samples without the trigger: .npz or CSV, labels in y.")],
    poisoned: Annotated[Path, Option(metavar="FILE", help="Samples with the trigger, and their true labels.")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.onnx", help="The model without the backdoor.")],
    target: Annotated[
        int | None, Option(metavar="CLASS", help="Where the trigger leads. [default: the commonest wrong class]")
    ] = None,
    test_clean: HeldOut = None,
    test_poisoned: HeldOut = None,
    layer: options.Layer = None,
    intervals: Annotated[int, Option(metavar="K", help="The parts that a neuron's range is bounded in.")] = 8,
    rule: Annotated[
        Literal["ideal", "highest"], Option(help="Move a neuron just far enough, or to where it helps most.")
    ] = "ideal",
    max_attack_success: Annotated[float, Option(metavar="PERCENT", help="Fail if more attacks still succeed.")] = 10.0,
    max_accuracy_loss: Annotated[float, Option(metavar="POINTS", help="Fail if more accuracy is lost.")] = 5.0,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="Take the best so far after this long.")] = None,
    seed: options.Seed = 0,
    report: options.Report = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Remove a classifier's backdoor. The result is measured, not proved.

    \b
    Example:
      vere-spec backdoor model.onnx --clean a.npz --poisoned b.npz -o fixed.onnx
    """
    settings = dict(locals())
    from vere_spec.reports.backdoors import backdoor_lines

    run(vere_spec.backdoor, backdoor_lines, **settings)
