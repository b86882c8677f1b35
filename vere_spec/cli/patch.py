"""The commands `patch` and `watermark`."""

import re
from pathlib import Path
from typing import Any

import vere_spec
from vere_spec.cli.console import run
from vere_spec.cli.options import (
    COLUMNS,
    LAYER,
    MODEL,
    NORM,
    PRINTING,
    SEED,
    choice,
    flag,
    option,
    output,
)
from vere_spec.cli.program import Argument, Command, command


class _PatchCommand(Command):
    """Lets `--split 2 4` stand for `--split 2 --split 4`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled: list[str] = []
        for argument in args:
            continues = spelled[-2:-1] == ["--split"] and re.fullmatch(r"-?\d+", argument)
            spelled += ["--split", argument] if continues else [argument]
        return super().parse_args(ctx, spelled)


@command(
    MODEL,
    Argument("points", "POINTS", "The inputs to fix: .npz, .npy or CSV; labels in y."),
    Argument("prop", "[PROP]", "Instead of labels: the bad case to avoid."),
    output("OUT.onnx", "The patched model."),
    NORM,
    option("--margin", "M", "0 gives the exact minimum. [default: just survives rounding]", float),
    LAYER,
    option("--split", "L...", "Change these hidden layers as well as the last (3M-DNN).", int, multiple=True),
    choice("--strategy", "greedy|random|mcts|exhaustive", "How --split searches its grid.", "greedy"),
    option("--step", "S", "The grid's spacing. [default: from the model]", float),
    option("--reach", "N", "The grid's steps on each side of zero.", int, 12),
    option("--keep-points", "FILE", "Inputs that must keep their decision."),
    option("--data", "FILE", "Other rows, on which to report what changed."),
    *COLUMNS,
    flag("--biases", "Let biases change too."),
    choice("--decision", "argmin|argmax|sign", "Which output wins. [default: argmax; with PROP, keep both]"),
    option("--tolerance", "D", "y holds outputs, not labels: meet them, and kept ones, to within D.", float),
    option("--timeout", "SECONDS", "Take the best so far after this long. [default: search for 10 s more]", float),
    *(SEED, *PRINTING),
    kind=_PatchCommand,
)
def patch(**settings: Any) -> None:
    """Make the smallest change of weights that fixes given points.

    \b
    Example:
      vere-spec patch model.onnx mistakes.npz -o patched.onnx --norm l1
    """
    from vere_spec.reports.patching import patch_lines

    run(vere_spec.patch, patch_lines, **settings)


@command(
    MODEL,
    Argument("marks", "MARKS.npz...", "Sets of marks, compared side by side."),
    NORM,
    option("--together", "K", "Also remove the K cheapest marks at once.", int),
    option("--data", "FILE", "Labelled points, to measure the accuracy lost."),
    *COLUMNS,
    choice("--decision", "argmin|argmax", "Which output wins.", "argmax"),
    option("--timeout", "SECONDS", "Give up after this long.", float),
    *PRINTING,
)
def watermark(model: Path, marks: tuple[Path, ...], **settings: Any) -> None:
    """Measure how large a change of weights watermarks withstand.

    \b
    Example:
      vere-spec watermark model.onnx marks.npz --together 10 --data test.npz
    """
    from vere_spec.reports.patching import watermark_lines

    run(vere_spec.watermark, watermark_lines, model, *marks, **settings)
