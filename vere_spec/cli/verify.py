"""The commands `verify` and `falsify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import vere_spec
from vere_spec.budget import DEFAULT_TIMEOUT
from vere_spec.cli import options
from vere_spec.cli.console import run


def verify(
    model: options.Model,
    properties: options.Properties,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    arithmetic: options.Arithmetic = "float",
    device: options.Device = "cpu",
    seed: options.Seed = 0,
    threads: options.Threads = None,
    no_attack: Annotated[bool, Option("--no-attack", help="Switch the falsifier off, to test the prover.")] = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Prove each property, or find a counterexample.

    \b
    Example:
      vere-spec verify model.onnx prop_1.vnnlib prop_2.vnnlib
    """
    from vere_spec.reports.terminal import verify_lines

    run(
        lambda progress: vere_spec.verify(
            model,
            properties,
            timeout=timeout,
            arithmetic=arithmetic,
            device=device,
            seed=seed,
            threads=threads,
            attack=not no_attack,
            progress=progress,
        ),
        verify_lines,
        as_json,
        quiet,
    )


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
    from vere_spec.reports.terminal import falsify_lines

    run(
        lambda progress: vere_spec.falsify(
            model,
            prop,
            output,
            count=count,
            timeout=timeout,
            device=device,
            seed=seed,
            threads=threads,
            progress=progress,
        ),
        falsify_lines,
        as_json,
        quiet,
    )
