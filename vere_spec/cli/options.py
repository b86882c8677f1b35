"""Arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from vere_spec.budget import DEFAULT_TIMEOUT


def _option(name: str, metavar: str, text: str) -> object:
    return Option(f"--{name}", metavar=metavar, help=text)


Model = Annotated[Path, Argument(metavar="MODEL", help="An .onnx, .onnx.gz or .nnet file.")]
Properties = Annotated[list[Path], Argument(metavar="PROP...", help="VNN-LIB files. Each states the bad case.")]

Timeout = Annotated[float, _option("timeout", "SECONDS", "Give up after this long; inf for never.")]
Arithmetic = Annotated[Literal["float", "real"], Option(help="float also covers the model's rounding; real does not.")]
Device = Annotated[Literal["cpu", "cuda"], Option(help="Where large networks are bounded.")]
Seed = Annotated[int, _option("seed", "N", "The same seed gives the same result.")]
Threads = Annotated[int | None, _option("threads", "N", "Cores to use. [default: all]")]
NoAttack = Annotated[bool, Option("--no-attack", help="Switch the falsifier off, to test the prover.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]

Method = Annotated[
    Literal["auto", "vere", "lp"],
    Option(help="auto: least change in behaviour; vere: neuron by neuron; lp: least change in the last weights."),
]
Norm = Annotated[Literal["linf", "l1"], Option(help="How a change in weights is measured.")]
Layer = Annotated[int | None, _option("layer", "L", "The layer to change: 1 is the first with weights, -1 the last.")]
Samples = Annotated[int | None, _option("samples", "N", "Counterexamples to learn from, and fresh ones to test on.")]
Proof = Annotated[bool, Option(help="--no-proof writes the best model without proving it.")]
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

Junit = Annotated[Path | None, _option("junit", "FILE", "Write JUnit XML, in which only holds passes.")]
Summary = Annotated[Path | None, _option("summary", "FILE.md", "Write a Markdown summary for a CI job's page.")]
Report = Annotated[Path | None, _option("report", "FILE.html", "Write a page with the verdict, figures and pictures.")]

Group = dict[str, tuple[Any, Any]]
"""Options by the name of the keyword argument that they become, each with its annotation and its default."""

REPAIR: Group = {
    "method": (Method, "auto"),
    "norm": (Norm, "linf"),
    "layer": (Layer, None),
    "samples": (Samples, None),
    "proof": (Proof, True),
    "rewrite_region": (RewriteRegion, False),
}
LIMITS: Group = {"min_agreement": (MinAgreement, 95.0), "max_deviation": (MaxDeviation, None)}
BEHAVIOUR: Group = {
    "keep": (Keep, None),
    "domain": (Domain, None),
    "data": (Data, None),
    "decision": (Decision, None),
    **LIMITS,
}
PROVER: Group = {
    "timeout": (Timeout, DEFAULT_TIMEOUT),
    "arithmetic": (Arithmetic, "float"),
    "device": (Device, "cpu"),
    "seed": (Seed, 0),
    "threads": (Threads, None),
}
GATES: Group = {"junit": (Junit, None), "summary": (Summary, None)}
PAGE: Group = {"report": (Report, None)}
PRINTING: Group = {"as_json": (Json, False), "quiet": (Quiet, False)}


def taking(*groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the groups' options after its own. It gets them in `**settings`, or by naming them after `*`."""

    def extend(command: Callable[..., None]) -> Callable[..., None]:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            for group in groups
            for name, (annotation, default) in group.items()
        ]
        command.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return command

    return extend
