"""Draws the pictures as PNG. A user's text comes only through `Labels`, and no global state is changed."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from PIL import Image

from vere_spec.metrics.reading import Rule, decide
from vere_spec.reports.labels import Labels
from vere_spec.reports.slices import Slice

WIDE, HALF = (9.0, 3.9), (4.5, 3.6)
INK, RED, BLUE, ORANGE = "#1f2430", "#c62828", "#1f62a8", "#d97706"
SHADES = ("#eceff3", "#a6cbea", "#fbdc9a", "#6c9fd2", "#e5ad4f", "#a9d8b4", "#c9b6e4", "#7fc4bf", "#d5c3a5", "#f0c9dd")
"""The colours of decisions. If there are too few, the last is shared by all remaining decisions."""
SHOWN_CLASSES = 10

_MARK: dict[str, Any] = {"marker": "o", "ms": 7, "mfc": "white", "mec": INK, "mew": 1.6, "ls": ""}
_LINES = ORANGE, BLUE
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.edgecolor": "#8a919c",
    "axes.formatter.limits": (-3, 6),
    "legend.frameon": False,
    "hatch.color": RED,
    "hatch.linewidth": 0.7,
}


def render(draw: Callable[..., None], *args: Any, size: tuple[float, float] = HALF) -> bytes:
    """The PNG that `draw(figure, *args)` makes, reduced to a palette to keep the page small."""
    full, small = io.BytesIO(), io.BytesIO()
    with style.context(["default", _STYLE]):
        figure = Figure(size, dpi=150, layout="constrained")
        draw(figure, *args)
        figure.savefig(full, format="png", pil_kwargs={"compress_level": 0})
    Image.open(full).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(small, "png")
    return small.getvalue()


def draw_slice(figure: Figure, cut: Slice, titles: Sequence[str], labels: Labels) -> None:
    """A panel for each model."""
    panels = figure.subplots(1, len(titles), sharex=True, sharey=True, squeeze=False)[0]
    quantities = [labels.input(axis) for axis in cut.axes]
    ticks = [quantity.physical(values) for quantity, values in zip(quantities, cut.ticks, strict=True)]
    centre = [quantity.physical(cut.centre.x[axis]) for quantity, axis in zip(quantities, cut.axes, strict=True)]
    name = "worst counterexample" if cut.centre.violates else "nearest to violating"
    marked: dict[str, Any] = _MARK | {"label": name}
    handles = []
    if len(ticks) == 2 and labels.rule:
        handles = _fill_decisions(panels, ticks, cut, labels, labels.rule)
    elif len(ticks) == 2:
        _fill_values(figure, panels, ticks, cut, labels.output)
    for number, (panel, title) in enumerate(zip(panels, titles, strict=True)):
        panel.set(title=title, xlabel=quantities[0].title)
        panel.locator_params(nbins=6)
        if len(ticks) == 2:
            _outline(panel, ticks, cut.inside, cut.violating[number])
            panel.plot(*centre, **marked)
        else:
            _curve(panel, ticks[0], cut.margins[number], cut.inside, cut.violating[number])
            panel.plot(centre[0], np.interp(centre[0], ticks[0], cut.margins[number]), **marked)
    panels[0].set_ylabel(quantities[1].title if len(ticks) == 2 else "margin")
    handles += [
        Line2D([], [], color=INK, ls="--", lw=1.2, label="region"),
        Patch(fc=(RED, 0.3), ec=RED, hatch="////", label="violations"),
        Line2D([], [], **marked),
    ]
    columns = 3 if len(panels) == 1 else len(handles) if len(handles) <= 6 else 5
    figure.legend(handles=handles, loc="outside lower center", ncols=columns, columnspacing=1, handlelength=1.4)


def _fill_decisions(panels: Sequence[Axes], ticks: list[np.ndarray], cut: Slice, labels: Labels, rule: Rule) -> list:
    outputs = np.stack(cut.outputs)
    decisions = decide(outputs.reshape(-1, outputs.shape[-1]), rule, labels.threshold).reshape(outputs.shape[:-1])
    present = np.unique(decisions)
    shades = np.arange(max(2, outputs.shape[-1]))
    if len(shades) > len(SHADES):
        shades[present] = np.minimum(np.arange(len(present)), len(SHADES) - 1)
    for panel, grid in zip(panels, decisions, strict=True):
        panel.pcolormesh(*ticks, shades[grid], cmap=ListedColormap(SHADES), vmin=0, vmax=len(SHADES) - 1)
    names = {int(shades[index]): labels.decision(index) for index in present}
    names |= {len(SHADES) - 1: "others"} if len(present) > len(SHADES) else {}
    return [Patch(fc=SHADES[shade], ec="#8a919c", lw=0.5, label=name) for shade, name in names.items()]


def _fill_values(figure: Figure, panels: Sequence[Axes], ticks: list[np.ndarray], cut: Slice, output: str) -> None:
    single = cut.outputs[0].shape[-1] == 1
    values = np.ma.masked_invalid(np.stack(cut.outputs)[..., 0] if single else np.stack(cut.margins))
    levels = ticker.MaxNLocator(12).tick_values(values.min(), values.max())
    for panel, grid in zip(panels, values, strict=True):
        bands = panel.contourf(*ticks, grid, levels, cmap="Blues", alpha=0.55)
    figure.colorbar(bands, ax=list(panels), label=f"the output, {output}" if single else "margin", pad=0.02)


def _outline(panel: Axes, ticks: list[np.ndarray], inside: np.ndarray, violating: np.ndarray) -> None:
    if violating.any():
        panel.contourf(*ticks, violating.astype(float), [0.5, 1.5], colors=[(RED, 0.3)], hatches=["////"])
        panel.contour(*ticks, violating.astype(float), [0.5], colors=RED, linewidths=1)
    if inside.any():
        panel.contour(*ticks, inside.astype(float), [0.5], colors=INK, linestyles="--", linewidths=1.2)


def _curve(panel: Axes, x: np.ndarray, margins: np.ndarray, inside: np.ndarray, violating: np.ndarray) -> None:
    panel.axhline(0, color=RED, lw=0.8)
    panel.fill_between(x, margins, 0, where=violating.tolist(), fc=(RED, 0.3), ec=RED, hatch="////")
    panel.plot(x, margins, color=BLUE)
    for edge in x[np.flatnonzero(np.diff(inside))]:
        panel.axvline(edge, color=INK, ls="--", lw=1.2)


def draw_margins(
    figure: Figure, margins: Sequence[np.ndarray], titles: Sequence[str], bad: str, worst: float | None
) -> None:
    """`bad` says what a margin under zero means. `worst` is the margin at the slice's centre."""
    panel, finite = figure.subplots(), [values[np.isfinite(values)] for values in margins]
    edges = np.histogram_bin_edges(np.concatenate([*finite, [0.0, worst or 0.0]]), 48)
    edges = np.append(edges, 2 * edges[-1] - edges[-2])
    edges -= edges[edges >= 0][0]  # no bar mixes the two sides of zero
    for values, title, colour in zip(finite, titles, _LINES[-len(titles) :], strict=True):
        panel.hist(values, edges.tolist(), histtype="stepfilled", log=True, fc=(colour, 0.3), ec=colour, label=title)
    left = edges[0] - 0.03 * np.ptp(edges)
    panel.axvspan(left, 0, color=(RED, 0.1), lw=0, label=bad, zorder=0)
    panel.axvline(0, color=RED, lw=1)
    if worst is not None:
        panel.plot(worst, 1, label="worst found", **_MARK)
    panel.set(xlabel="margin", ylabel="points", xlim=(left, None), ylim=(0.7, None))
    panel.locator_params("x", nbins=6)
    figure.legend(loc="outside upper center", ncols=4, columnspacing=1, handlelength=1.4)


def draw_changed_points(figure: Figure, x: np.ndarray, change: np.ndarray, labels: Labels) -> None:
    """`change` [points] is a mask of changed decisions, or how far the outputs moved.

    The axes are the two inputs on which the changed points differ most from the rest.
    """
    panel, weights = figure.subplots(), change.astype(float)

    def unevenness(values: np.ndarray) -> float:
        return float(np.std([part.mean() for part in np.array_split(weights[np.argsort(values)], min(8, len(x)))]))

    axes = sorted(np.argsort([-unevenness(values) for values in x.T], kind="stable")[:2])
    first, second = (labels.input(axis) for axis in axes)
    across, up = first.physical(x[:, axes[0]]), second.physical(x[:, axes[1]])
    if change.dtype == bool:
        panel.scatter(across[~change], up[~change], 4, "#d5d9df", lw=0, label="same decision")
        panel.scatter(across[change], up[change], 9, BLUE, lw=0, label="changed")
        figure.legend(loc="outside upper center", ncols=2, markerscale=2.5)
    else:
        order = np.argsort(change)
        dots = panel.scatter(across[order], up[order], 6, change[order], cmap="YlGnBu", lw=0)
        figure.colorbar(dots, label="largest change of an output")
    panel.set(xlabel=first.title, ylabel=second.title)
    panel.locator_params(nbins=5)


def draw_output_changes(figure: Figure, change: np.ndarray) -> None:
    panel = figure.subplots()
    finite = change[np.isfinite(change)].astype(float)
    panel.hist(finite, 48, range=(0, finite.max(initial=0) or 1), log=True, color=BLUE)
    panel.set(xlabel="largest change of an output", ylabel="points")


def draw_transitions(figure: Figure, before: np.ndarray, after: np.ndarray, labels: Labels) -> None:
    """How many points went from each decision to each, among the decisions that changed most."""
    panel, changed = figure.subplots(), before != after
    present = np.unique([before, after])
    involved = np.bincount(np.concatenate([before[changed], after[changed]]), minlength=present[-1] + 1)
    shown = np.sort(present[np.argsort(-involved[present], kind="stable")[:SHOWN_CLASSES]])
    counts = (before == shown[:, None]).astype(int) @ (after[:, None] == shown).astype(int)
    moved = np.where(np.eye(len(shown)), np.nan, counts)
    panel.set_facecolor(SHADES[0])
    panel.imshow(moved, cmap="Blues", vmin=0, vmax=1.8 * np.nanmax(moved, initial=1), aspect="auto")
    for row, column in np.argwhere(counts):
        panel.text(column, row, str(counts[row, column]), ha="center", va="center", size=7)
    names = [labels.decision(index) for index in shown]
    panel.set_xticks(range(len(shown)), names, size=7)
    panel.set_yticks(range(len(shown)), names, size=7)
    panel.set(xlabel="decision after", ylabel="decision before")
