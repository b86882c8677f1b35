"""The commands `repair`, `check` and `demo`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import vere_spec
from vere_spec.budget import DEFAULT_TIMEOUT
from vere_spec.cli import options
from vere_spec.cli.console import run


def repair(
    model: options.Model,
    properties: options.Properties,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.onnx", help="[default: MODEL.repaired.onnx]")
    ] = None,
    method: options.Method = "auto",
    norm: options.Norm = "linf",
    layer: options.Layer = None,
    samples: options.Samples = None,
    no_proof: options.NoProof = False,
    rewrite_region: options.RewriteRegion = False,
    keep: options.Keep = None,
    domain: options.Domain = None,
    data: options.Data = None,
    decision: options.Decision = None,
    min_agreement: options.MinAgreement = 95.0,
    max_deviation: options.MaxDeviation = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    arithmetic: options.Arithmetic = "float",
    device: options.Device = "cpu",
    seed: options.Seed = 0,
    threads: options.Threads = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Change the weights until the properties are proved.

    \b
    Example:
      vere-spec repair model.onnx prop.vnnlib --keep other.vnnlib
    """
    from vere_spec.reports.terminal import repair_lines

    run(
        lambda progress: vere_spec.repair(
            model,
            properties,
            output=output,
            method=method,
            norm=norm,
            layer=layer,
            samples=samples,
            proof=not no_proof,
            rewrite_region=rewrite_region,
            keep=keep or (),
            domain=domain,
            data=data,
            decision=decision,
            min_agreement=min_agreement,
            max_deviation=max_deviation,
            timeout=timeout,
            arithmetic=arithmetic,
            device=device,
            seed=seed,
            threads=threads,
            progress=progress,
        ),
        repair_lines,
        as_json,
        quiet,
    )


def check(
    original: Annotated[Path, Argument(metavar="ORIGINAL", help="The model before the repair.")],
    repaired: Annotated[Path, Argument(metavar="REPAIRED", help="The model after it, from any tool.")],
    properties: options.Properties,
    keep: options.Keep = None,
    domain: options.Domain = None,
    data: options.Data = None,
    decision: options.Decision = None,
    min_agreement: options.MinAgreement = 95.0,
    max_deviation: options.MaxDeviation = None,
    counterexamples: Annotated[Path | None, Option(metavar="FILE", help="The repair's own, for the RSR.")] = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    arithmetic: options.Arithmetic = "float",
    device: options.Device = "cpu",
    seed: options.Seed = 0,
    threads: options.Threads = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Prove a repaired model, and measure what it changed.

    \b
    Example:
      vere-spec check old.onnx new.onnx prop.vnnlib --min-agreement 99
    """
    from vere_spec.reports.terminal import repair_lines

    run(
        lambda progress: vere_spec.check(
            original,
            repaired,
            properties,
            keep=keep or (),
            domain=domain,
            data=data,
            decision=decision,
            min_agreement=min_agreement,
            max_deviation=max_deviation,
            counterexamples=counterexamples,
            timeout=timeout,
            arithmetic=arithmetic,
            device=device,
            seed=seed,
            threads=threads,
            progress=progress,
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
