"""Results as lines for the terminal: `NAME_lines` renders the command NAME. Batches are in `suite`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from vere_spec.api.results import FalsifyResult, PropertyResult, RepairResult, VerifyResult
from vere_spec.metrics.confidence import Share
from vere_spec.reports.text import Lines, counted, headline, line, paragraph, percent, table
from vere_spec.reports.witnesses import counterexample_lines
from vere_spec.search.verification import ALWAYS_BROKEN, ALWAYS_VIOLATED

if TYPE_CHECKING:
    from vere_spec.metrics.drift import Drift

if TYPE_CHECKING:
    from vere_spec.api.backdoors import BackdoorResult
    from vere_spec.api.exporting import ExportResult
    from vere_spec.api.heads import LogitsResult
    from vere_spec.api.watermarks import MarkSet, WatermarkResult
    from vere_spec.repairer.patch.result import PatchResult

SHOWN_NEURONS = 10
NORM_NAMES = {"linf": "L-infinity", "l1": "L1"}
UNPROVED = "Measured, not proved: this says nothing of other inputs or other triggers."


def verify_lines(result: VerifyResult) -> Lines:
    for prop in result.properties:
        yield from _property_lines(prop, result.arithmetic, f", {prop.seconds:.2f} s")
    if any(prop.counterexample and prop.reason not in (ALWAYS_VIOLATED, ALWAYS_BROKEN) for prop in result.properties):
        yield line("To fix the model, run `vere-spec repair` on the same files.", "dim")
    yield from _certificate_lines(result)


def _certificate_lines(result: VerifyResult | RepairResult) -> Lines:
    if result.certificate:
        command = "vere-spec-audit" + " --arithmetic real" * (result.arithmetic == "real")
        yield line(f"The certificate is in {result.certificate}, for `{command}` to check.", "dim")
        if any(prop.rule for prop in result.properties):
            yield line("That reads VNN-LIB, which `vere-spec export` writes from a rule file.", "dim")


def evidence(verdict: str, arithmetic: str) -> str:
    proved = "proved over the reals" if arithmetic == "real" else "proved, rounding included"
    return {"holds": proved, "violated": "confirmed in onnxruntime", "unknown": "not proved"}[verdict]


def _property_lines(prop: PropertyResult, arithmetic: str, suffix: str = "") -> Lines:
    how = evidence(prop.verdict, arithmetic)
    yield from headline(prop.verdict, f"{prop.title} ({'kept; ' * prop.kept}{how}{suffix})", width=8)
    if prop.rule and prop.verdict != "holds":
        yield line(f"  {prop.rule}", "dim")
    if prop.counterexample:
        yield from counterexample_lines(prop.counterexample)
    for remark in prop.remarks:
        yield line(f"  {remark}")


def falsify_lines(result: FalsifyResult) -> Lines:
    written = f": {counted(result.found, 'counterexample')} in {result.output}" if result.output else ""
    yield from headline(result.verdict, f"{result.property_file.name}{written}", result.message)
    yield from table([(name, f"{found:,}") for name, found in result.rules.items()], right=(1,))


def export_lines(result: ExportResult) -> Lines:
    for rule in result.rules:
        files = f": {rule.files[0]}" + f" to {rule.files[-1].name}" * (len(rule.files) > 1) if rule.files else ""
        word = "written" if rule.exact else "relaxed" if rule.files else "skipped"
        yield from headline(word, f"{rule.name}{files}" + f" (VNN-LIB {rule.version})" * bool(files), width=8)
        yield from (line(f"  {remark}") for remark in rule.remarks)


def logits_lines(result: LogitsResult) -> Lines:
    yield from headline("written", f"{result.output}, without the last {result.operator}", result.message)


def repair_lines(result: RepairResult) -> Lines:
    yield from headline(
        result.status, result.output or f"{result.model}: no model was written", result.message, width=8
    )
    for prop in result.properties:
        yield from _property_lines(prop, result.arithmetic)
    yield from _certificate_lines(result)
    yield from (line(f"  {rows.message}", "yellow") for rows in result.rows_in_regions if rows.message)
    if result.status == "missed" and ((result.drift and result.drift.shortfall) or result.verdict == "violated"):
        yield line("To mend the original within the limits, run `vere-spec repair` on it.", "dim")
    if result.status == "unchanged" or not result.drift:
        return
    yield from _metric_table(metric_rows(result), result.drift)
    if result.changes:
        rows = [(c.layer, c.neurons, f"{c.parameters:,}", f"{c.largest:.3g}", f"{c.total:.3g}") for c in result.changes]
        yield from _layer_table(("neurons", "parameters", "largest change", "total"), rows)
    if result.neurons:
        ranked = sorted(result.neurons, key=lambda neuron: -neuron.significance)
        named = [(neuron.layer, neuron.index, f"{neuron.significance:.3f}") for neuron in ranked[:SHOWN_NEURONS]]
        yield from _layer_table(("neuron", "significance"), named)
        if len(ranked) > SHOWN_NEURONS:
            yield line(f"  and {len(ranked) - SHOWN_NEURONS} more neurons; --json lists them all", "dim")
    rounds = f"--method {result.method}, {counted(result.rounds, 'round')}, " if result.method else ""
    yield line()
    yield line(f"  {rounds}{result.seconds:.1f} s", "dim")


check_lines = repair_lines


def demo_lines(result: RepairResult) -> Lines:
    yield line("A small network advises an aircraft to stay on course (Y_0), turn left (Y_1) or")
    yield line("turn right (Y_2). It must never stay on course for a close, head-on intruder.")
    yield line()
    for prop in result.before:
        yield from _property_lines(prop, result.arithmetic)
    yield line()
    yield from repair_lines(result)
    yield line(f"  The demo's files are in {result.model.parent}", "dim")


def metric_rows(result: RepairResult) -> Iterator[tuple[str, str, str]]:
    """Each metric's name, value and sample."""
    if safety := result.safety:
        if result.method != "guard":
            yield _row("RSR", safety.rsr, "counterexamples of the repair's own")
        yield _row("Generalization", safety.generalization, "fresh counterexamples")
        yield _row("Drawdown", safety.drawdown, "safe points")
    if result.drift:
        yield from _drift_rows(result.drift)


def _drift_rows(drift: Drift) -> Iterator[tuple[str, str, str]]:
    points = "guessed points" if drift.guessed else "points"
    figures = {(figure.kind, figure.rule): figure for figure in drift.figures if not figure.output}
    for agreement in drift.agreements:
        yield _row(f"Agreement ({agreement.rule})", agreement.overall, points)
        if worst := figures.get(("agreement", agreement.rule)):
            part = f", in the worst part: {worst.part}" * bool(worst.part)
            yield "  where it was safe", percent(worst.value), f"of {worst.samples:,} {points}{part}"
        if worst := figures.get(("class", agreement.rule)):
            yield "  worst class", percent(worst.value), f"of {worst.samples:,} {points} of class {worst.called}"
        yield _row("  rarer decisions", agreement.minority, "outside the commonest class")
        if agreement.inside.samples:
            yield _row("  outside the region", agreement.outside, points)
            yield _row("  inside the region", agreement.inside, "points")
    if worst := figures.get(("deviation", None)):
        sample = f"of the spread of {worst.called}, on {worst.samples:,} {points}"
        yield "Output deviation", f"{worst.value:.3g}", sample
    if drift.accuracy_before and drift.accuracy_after:
        yield _row("Accuracy before", drift.accuracy_before, "labelled points")
        yield _row("Accuracy after", drift.accuracy_after, "labelled points")
    for name in dict.fromkeys(figure.output for figure in drift.figures if figure.output):
        worst = max((figure for figure in drift.figures if figure.output == name), key=lambda figure: figure.used)
        yield (
            f"Output {name!r}",
            worst.text(worst.value),
            f"{replace(worst, output='').subject}, on {worst.samples:,} {points}",
        )


def _metric_table(rows: Iterator[tuple[str, str, str]], drift: Drift) -> Lines:
    note = f"Behaviour is measured on {drift.domain}."
    if drift.decision_from != "--decision":
        note += f" How the outputs are used is read from {drift.decision_from}."
    yield line()
    yield from table(rows, right=(1,))
    yield from paragraph(note)


def _layer_table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> Lines:
    yield line()
    yield from table([("layer", *titles), *rows], range(1 + len(titles)), header=True)


def _row(name: str, share: Share, unit: str) -> tuple[str, str, str]:
    return name, percent(share.percent), f"of {share.samples:,} {unit}"


def patch_lines(result: PatchResult) -> Lines:
    yield from headline(result.status, result.output or "no model was written", result.message)
    yield from table(_patch_rows(result))
    if result.layers:
        rows = [(change.layer, f"{change.weights:,}", _number(change.cost)) for change in result.layers]
        yield from _layer_table(("weights changed", "cost"), rows)
    if result.drift and result.status == "patched":
        yield from _metric_table(_drift_rows(result.drift), result.drift)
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


def backdoor_lines(result: BackdoorResult) -> Lines:
    yield from headline(result.status, result.output or "no model was written", result.message)
    yield line()
    yield from table(backdoor_rows(result), (1, 2), header=True)
    yield line()
    if result.neurons:
        seen = f"{result.clean_samples:,} clean and {result.poisoned_samples:,} triggered samples"
        yield line(f"  Neurons changed in layer {result.layer}: {len(result.neurons)}, from {seen}.")
    yield line(f"  {UNPROVED}")


def backdoor_rows(result: BackdoorResult) -> list[tuple[str, ...]]:
    accuracy = map(percent, (result.accuracy_before, result.accuracy_after))
    attack = map(percent, (result.attack_success_before, result.attack_success_after))
    recovered = map(percent, (result.triggered_accuracy_before, result.triggered_accuracy_after))
    classes = [figure for figure in result.drift.figures if figure.kind == "class"] if result.drift else []
    return [
        ("", "before", "after", "held-out samples"),
        ("Accuracy", *accuracy, f"{result.accuracy_samples:,} clean"),
        *(
            ("  worst class", "100.00%", percent(f.value), f"{f.samples:,} of class {f.index} that were right")
            for f in classes
        ),
        ("Attack success", *attack, f"{result.attack_samples:,} triggered, not class {result.target}"),
        ("Accuracy with the trigger", *recovered, "the same"),
    ]
