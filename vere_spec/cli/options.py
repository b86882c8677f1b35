"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option


def _option(name: str, metavar: str, text: str) -> object:
    return Option(f"--{name}", metavar=metavar, help=text)


Model = Annotated[Path, Argument(metavar="MODEL", help="An .onnx, .onnx.gz or .nnet file.")]
Properties = Annotated[list[Path], Argument(metavar="PROP...", help="VNN-LIB files. Each states the bad case.")]

Timeout = Annotated[float, _option("timeout", "SECONDS", "Give up after this long; inf for never.")]
Arithmetic = Annotated[Literal["float", "real"], Option(help="float also covers the model's rounding; real does not.")]
Device = Annotated[Literal["cpu", "cuda"], Option(help="Where large networks are bounded.")]
Seed = Annotated[int, _option("seed", "N", "The same seed gives the same result.")]
Threads = Annotated[int | None, _option("threads", "N", "Cores to use. [default: all]")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]

Method = Annotated[
    Literal["auto", "vere", "lp"],
    Option(help="auto: least change in behaviour; vere: neuron by neuron; lp: least change in the last weights."),
]
Norm = Annotated[Literal["linf", "l1"], Option(help="How a change in weights is measured.")]
Layer = Annotated[int | None, _option("layer", "L", "The layer to change: 1 is the first with weights, -1 the last.")]
Samples = Annotated[int | None, _option("samples", "N", "Counterexamples to learn from, and fresh ones to test on.")]
NoProof = Annotated[bool, Option("--no-proof", help="Write the best model without proving it.")]
RewriteRegion = Annotated[bool, Option("--rewrite-region", help="Repair even where every point violates.")]

Keep = Annotated[list[Path] | None, _option("keep", "PROP", "Another property that must hold afterwards; repeatable.")]
Domain = Annotated[Path | None, _option("domain", "BOX.vnnlib", "The inputs on which behaviour is kept.")]
Data = Annotated[Path | None, _option("data", "FILE", "Points on which behaviour is kept: .npz, .npy or CSV.")]
Decision = Annotated[
    Literal["argmin", "argmax", "none"] | None,
    Option(help="Which output the model's user acts on. [default: protect both]"),
]
MinAgreement = Annotated[float, _option("min-agreement", "PERCENT", "Fail under this agreement outside the regions.")]
MaxDeviation = Annotated[
    float | None,
    _option("max-deviation", "D", "Fail over this relative change in outputs. [default: 0.05 with no decision]"),
]
