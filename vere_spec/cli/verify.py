"""The commands `verify` and `falsify`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import vere_spec
from vere_spec.budget import DEFAULT_TIMEOUT
from vere_spec.cli import options
from vere_spec.cli.console import run


@options.taking(options.PROVER, options.GATES, options.PAGE, options.PRINTING)
def verify(
    model: options.Model,
    properties: options.Properties,
    result: Annotated[Path | None, Option(metavar="FILE", help="Write the answer in the VNN-COMP format.")] = None,
    no_attack: options.NoAttack = False,
    **settings: Any,
) -> None:
    """Prove each property, or find a counterexample.

    \b
    Example:
      vere-spec verify model.onnx prop_1.vnnlib prop_2.vnnlib
    """
    from vere_spec.reports.terminal import verify_lines

    run(vere_spec.verify, verify_lines, model, properties, attack=not no_attack, result=result, **settings)


def falsify(
    model: options.Model,
    prop: Annotated[Path, Argument(metavar="PROP", help="A VNN-LIB file.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.npz", help="Gets the arrays x and outputs.")],
    count: Annotated[int, Option("--count", "-n", metavar="COUNT", help="How many to collect.")] = 1000,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    device: options.Device = "cpu",
    seed: options.Seed = 0,
    threads: options.Threads = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Collect many distinct, well-spread counterexamples.

    \b
    Example:
      vere-spec falsify model.onnx prop.vnnlib -o bad.npz -n 5000
    """
    settings = dict(locals())
    from vere_spec.reports.terminal import falsify_lines

    run(vere_spec.falsify, falsify_lines, **settings)
