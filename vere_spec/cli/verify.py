"""The commands `verify` and `falsify`."""

from pathlib import Path
from typing import Any

import vere_spec
from vere_spec.cli.console import run
from vere_spec.cli.options import (
    DEVICE,
    GATES,
    MODEL,
    NO_ATTACK,
    PRINTING,
    PROPERTIES,
    PROVER,
    REPORT,
    SEED,
    THREADS,
    TIMEOUT,
    option,
    output,
)
from vere_spec.cli.program import Argument, command


@command(
    MODEL,
    PROPERTIES,
    option("--result", "FILE", "Write the answer in the VNN-COMP format."),
    NO_ATTACK,
    *PROVER,
    *GATES,
    REPORT,
    *PRINTING,
)
def verify(model: Path, properties: tuple[Path, ...], no_attack: bool, **settings: Any) -> None:
    """Prove each property, or find a counterexample.

    \b
    Example:
      vere-spec verify model.onnx prop_1.vnnlib prop_2.vnnlib
    """
    from vere_spec.reports.terminal import verify_lines

    run(vere_spec.verify, verify_lines, model, properties, attack=not no_attack, **settings)


@command(
    MODEL,
    Argument("prop", "PROP", "A VNN-LIB file."),
    output("FILE.npz", "Gets the arrays x and outputs."),
    option("--count -n", "COUNT", "How many to collect.", int, 1000),
    *(TIMEOUT, DEVICE, SEED, THREADS, *PRINTING),
)
def falsify(**settings: Any) -> None:
    """Collect many distinct, well-spread counterexamples.

    \b
    Example:
      vere-spec falsify model.onnx prop.vnnlib -o bad.npz -n 5000
    """
    from vere_spec.reports.terminal import falsify_lines

    run(vere_spec.falsify, falsify_lines, **settings)
