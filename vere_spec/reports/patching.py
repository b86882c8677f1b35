"""The results of `patch` and `watermark` as lines for the terminal."""

from __future__ import annotations

from collections.abc import Iterator

from vere_spec.api.watermarks import MarkSet, WatermarkResult
from vere_spec.repairer.patch.result import PatchResult
from vere_spec.reports.terminal import drift_note, drift_rows
from vere_spec.reports.text import Lines, headline, line, paragraph, percent, table

NORM_NAMES = {"linf": "L-infinity", "l1": "L1"}


def patch_lines(result: PatchResult) -> Lines:
    yield headline(result.status, result.output or "no model was written")
    if result.message:
        yield line(f"  {result.message}")
    yield from table(_patch_rows(result))
    if result.layers:
        rows = [(change.layer, f"{change.weights:,}", _number(change.cost)) for change in result.layers]
        yield line()
        yield from table([("layer", "weights changed", "cost"), *rows], range(3), header=True)
    if result.drift and result.status == "patched":
        yield line()
        yield from table(drift_rows(result.drift), right=(1,))
        yield from paragraph(drift_note(result.drift))
        if missed := next((figure for figure in result.drift.figures if not figure.meets(figure.value)), None):
            value = missed.text(missed.value)
            yield line(f"  `repair` would refuse this: {missed.subject} is {value}. Try --keep-points.", "yellow")
    elif result.status == "patched":
        yield line("  What else changed is not measured; pass --data to see.", "dim")


def _patch_rows(result: PatchResult) -> Iterator[tuple[str, str]]:
    after = "; none does now, in onnxruntime" * (result.status == "patched")
    yield "Points", f"{result.failed_before:,} of {result.points:,} failed{after}"
    if result.kept_points and result.output:
        yield "Kept points", f"{result.kept_points:,}"
    if result.status == "patched":
        kind = "the minimum" if result.minimal else "an upper bound"
        yield f"Cost ({NORM_NAMES[result.norm]})", f"{_number(result.cost)}, {kind}"
        if result.written_cost != result.cost:
            yield "As written", _number(result.written_cost)
    if result.lower_bound is not None and not result.minimal:
        yield "Lower bound", _number(result.lower_bound)
    if result.grid_points:
        yield "Last layer alone", _number(result.last_layer_cost)
        yield "Grid points tried", f"{result.grid_points:,}"


def watermark_lines(result: WatermarkResult) -> Lines:
    yield line(f"Smallest change to the last layer's weights that removes a mark, in {NORM_NAMES[result.norm]}")
    yield line()
    columns = [dict(_set_rows(marks, result.accuracy is not None)) for marks in result.sets]
    rows = [(name, *(column[name] for column in columns)) for name in columns[0]]
    names = [marks.path.name for marks in result.sets]
    titles = names if len(set(names)) == len(names) else [str(marks.path) for marks in result.sets]
    yield from table([("", *titles), *rows], range(1, len(columns) + 1), header=True)
    if result.accuracy is not None:
        yield line(f"  The original's accuracy is {percent(result.accuracy)} on {result.data_points:,} points.", "dim")
    if result.timed_out:
        yield line("  Time ran out, so some joint costs or accuracies are missing. Try a longer --timeout.")


def _set_rows(marks: MarkSet, has_data: bool) -> Iterator[tuple[str, str]]:
    yield "Marks carried", f"{marks.carried:,} of {len(marks.marks):,}"
    yield "Marks that no change removes", f"{sum(mark.cost is None for mark in marks.marks):,}"
    yield "Resilient below", _number(marks.resilience)
    yield "Mean cost", _number(marks.mean_cost)
    yield "Highest cost", _number(marks.max_cost)
    if has_data:
        yield "Mean accuracy left", percent(marks.mean_accuracy)
        yield "Lowest accuracy left", percent(marks.lowest_accuracy)
    if joint := marks.together:
        yield f"The {joint.count:,} cheapest together", _number(joint.cost)
        yield f"Any {joint.count:,} cost at least", _number(joint.lower_bound)
        if has_data:
            yield "Accuracy left then", percent(joint.accuracy)


def _number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.7g}"
