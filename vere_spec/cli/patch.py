"""The commands `patch` and `watermark`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import vere_spec
from vere_spec.cli import options
from vere_spec.cli.console import run
from vere_spec.cli.program import Command

Timeout = Annotated[
    float | None,
    Option(metavar="SECONDS", help="Take the best so far after this long. [default: search for 10 s more]"),
]


def patch(
    model: options.Model,
    points: Annotated[Path, Argument(metavar="POINTS", help="The inputs to fix: .npz, .npy or CSV; labels in y.")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.onnx", help="The patched model.")],
    prop: Annotated[Path | None, Argument(metavar="[PROP]", help="Instead of labels: the bad case to avoid.")] = None,
    norm: options.Norm = "linf",
    margin: Annotated[
        float | None, Option(metavar="M", help="0 gives the exact minimum. [default: just survives rounding]")
    ] = None,
    layer: options.Layer = None,
    split: Annotated[
        list[int] | None, Option(metavar="L...", help="Change these hidden layers as well as the last (3M-DNN).")
    ] = None,
    strategy: Annotated[
        Literal["greedy", "random", "mcts", "exhaustive"], Option(help="How --split searches its grid.")
    ] = "greedy",
    step: Annotated[float | None, Option(metavar="S", help="The grid's spacing. [default: from the model]")] = None,
    reach: Annotated[int, Option(metavar="N", help="The grid's steps on each side of zero.")] = 12,
    keep_points: Annotated[Path | None, Option(metavar="FILE", help="Inputs that must keep their decision.")] = None,
    biases: Annotated[bool, Option("--biases", help="Let biases change too.")] = False,
    decision: Annotated[
        Literal["argmin", "argmax"] | None, Option(help="Which output wins. [default: argmax; with PROP, keep both]")
    ] = None,
    tolerance: Annotated[
        float | None, Option(metavar="D", help="y holds outputs, not labels: meet them, and kept ones, to within D.")
    ] = None,
    timeout: Timeout = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Make the smallest change of weights that fixes given points.

    \b
    Example:
      vere-spec patch model.onnx mistakes.npz -o patched.onnx --norm l1
    """
    settings = locals() | {"split": split or ()}
    from vere_spec.reports.patching import patch_lines

    run(vere_spec.patch, patch_lines, **settings)


class PatchCommand(Command):
    """Lets `--split 2 4` stand for `--split 2 --split 4`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled: list[str] = []
        for argument in args:
            continues = spelled[-2:-1] == ["--split"] and re.fullmatch(r"-?\d+", argument)
            spelled += ["--split", argument] if continues else [argument]
        return super().parse_args(ctx, spelled)


def watermark(
    model: options.Model,
    marks: Annotated[list[Path], Argument(metavar="MARKS.npz...", help="Sets of marks, compared side by side.")],
    norm: options.Norm = "linf",
    together: Annotated[int | None, Option(metavar="K", help="Also remove the K cheapest marks at once.")] = None,
    data: Annotated[Path | None, Option(metavar="FILE", help="Labelled points, to measure the accuracy lost.")] = None,
    decision: Annotated[Literal["argmin", "argmax"], Option(help="Which output wins.")] = "argmax",
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="Give up after this long.")] = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Measure how large a change of weights watermarks withstand.

    \b
    Example:
      vere-spec watermark model.onnx marks.npz --together 10 --data test.npz
    """
    settings = dict(locals())
    from vere_spec.reports.patching import watermark_lines

    run(vere_spec.watermark, watermark_lines, settings.pop("model"), *settings.pop("marks"), **settings)
