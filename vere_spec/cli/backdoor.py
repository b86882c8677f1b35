"""The command `backdoor`."""

from typing import Any

import vere_spec
from vere_spec.cli.console import run
from vere_spec.cli.options import COLUMNS, LAYER, MODEL, PRINTING, REPORT, SEED, choice, option, output
from vere_spec.cli.program import command

_HELD_OUT = "Others to measure on. [default: hold out a fifth]"


@command(
    MODEL,
    option("--clean", "FILE", "Samples without the trigger: .npz or CSV, labels in y.", required=True),
    option("--poisoned", "FILE", "Samples with the trigger, and their true labels.", required=True),
    output("OUT.onnx", "The model without the backdoor."),
    option("--target", "CLASS", "Where the trigger leads. [default: the commonest wrong class]", int),
    option("--test-clean", "FILE", _HELD_OUT),
    option("--test-poisoned", "FILE", _HELD_OUT),
    *COLUMNS,
    LAYER,
    option("--intervals", "K", "The parts that a neuron's range is bounded in.", int, 8),
    choice("--rule", "ideal|highest", "Move a neuron just far enough, or to where it helps most.", "ideal"),
    option("--max-attack-success", "PERCENT", "Fail if more attacks still succeed.", float, 10.0),
    option("--max-accuracy-loss", "POINTS", "Fail if more accuracy is lost.", float, 5.0),
    option("--min-agreement", "PERCENT", "Of the clean samples that were right. [default: 100 - POINTS]", float),
    option("--min-class-agreement", "PERCENT", "The same in each class. [default: 85]", float),
    option("--timeout", "SECONDS", "Take the best so far after this long.", float),
    *(SEED, REPORT, *PRINTING),
)
def backdoor(**settings: Any) -> None:
    """Remove a classifier's backdoor. The result is measured, not proved.

    \b
    Example:
      vere-spec backdoor model.onnx --clean a.npz --poisoned b.npz -o fixed.onnx
    """
    from vere_spec.reports.backdoors import backdoor_lines

    run(vere_spec.backdoor, backdoor_lines, **settings)
