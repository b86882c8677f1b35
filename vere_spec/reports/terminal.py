"""The results of `verify`, `falsify`, `repair` and `check` as lines for the terminal."""

from __future__ import annotations

from collections.abc import Iterator

from vere_spec.api.results import FalsifyResult, PropertyResult, RepairResult, VerifyResult
from vere_spec.metrics.drift import Drift, Share
from vere_spec.reports.text import Lines, counted, headline, line, paragraph, percent, table

SHOWN_VALUES = 12
SHOWN_NEURONS = 10


def verify_lines(result: VerifyResult) -> Lines:
    for prop in result.properties:
        yield from _property_lines(prop, result.arithmetic, f", {prop.seconds:.2f} s")
    if any(prop.counterexample and not prop.reason for prop in result.properties):
        yield line("To fix the model, run `vere-spec repair` on the same files.", "dim")


def evidence(verdict: str, arithmetic: str) -> str:
    proved = "proved over the reals" if arithmetic == "real" else "proved, rounding included"
    return {"holds": proved, "violated": "confirmed in onnxruntime", "unknown": "not proved"}[verdict]


def _property_lines(prop: PropertyResult, arithmetic: str, suffix: str = "") -> Lines:
    how = evidence(prop.verdict, arithmetic)
    yield headline(prop.verdict, f"{prop.path.name} ({'kept; ' * prop.kept}{how}{suffix})", 8)
    if prop.counterexample:
        for name, values in (("X", prop.counterexample.x), ("Y", prop.counterexample.y)):
            more = f" ... ({len(values):,} values; --json has all)" if len(values) > SHOWN_VALUES else ""
            yield line(f"  {name} = " + " ".join(f"{value:.9g}" for value in values[:SHOWN_VALUES]) + more)
    for remark in filter(None, (prop.reason, *prop.notices)):
        yield line(f"  {remark}")


def falsify_lines(result: FalsifyResult) -> Lines:
    written = f": {counted(result.found, 'counterexample')} in {result.output}" if result.output else ""
    yield headline(result.verdict, f"{result.property_file.name}{written}")
    if result.message:
        yield line(f"  {result.message}")


def repair_lines(result: RepairResult) -> Lines:
    yield headline(result.status, result.output or f"{result.model}: no model was written", 8)
    if result.message:
        yield line(f"  {result.message}")
    for prop in result.properties:
        yield from _property_lines(prop, result.arithmetic)
    if result.status == "missed" and ((result.drift and result.drift.shortfall) or result.verdict == "violated"):
        yield line("To mend the original within the limits, run `vere-spec repair` on it.", "dim")
    if result.status == "unchanged" or not result.drift:
        return
    yield line()
    yield from table(metric_rows(result), right=(1,))
    yield from paragraph(drift_note(result.drift))
    if result.changes:
        rows = [(c.layer, c.neurons, f"{c.parameters:,}", f"{c.largest:.3g}", f"{c.total:.3g}") for c in result.changes]
        yield line()
        yield from table([("layer", "neurons", "parameters", "largest change", "total"), *rows], range(5), header=True)
    if result.neurons:
        ranked = sorted(result.neurons, key=lambda neuron: -neuron.significance)
        named = [(neuron.layer, neuron.index, f"{neuron.significance:.3f}") for neuron in ranked[:SHOWN_NEURONS]]
        yield line()
        yield from table([("layer", "neuron", "significance"), *named], range(3), header=True)
        if len(ranked) > SHOWN_NEURONS:
            yield line(f"  and {len(ranked) - SHOWN_NEURONS} more neurons; --json lists them all", "dim")
    rounds = f"--method {result.method}, {counted(result.rounds, 'round')}, " if result.method else ""
    yield line()
    yield line(f"  {rounds}{result.seconds:.1f} s", "dim")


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
        yield _row("RSR", safety.rsr, "counterexamples of the repair's own")
        yield _row("Generalization", safety.generalization, "fresh counterexamples")
        yield _row("Drawdown", safety.drawdown, "safe points")
    if result.drift:
        yield from drift_rows(result.drift)


def drift_rows(drift: Drift) -> Iterator[tuple[str, str, str]]:
    points, figures = "guessed points" if drift.guessed else "points", {(f.kind, f.rule): f for f in drift.figures}
    for agreement in drift.agreements:
        yield _row(f"Agreement ({agreement.rule})", agreement.overall, points)
        if worst := figures.get(("agreement", agreement.rule)):
            part = f", in the worst part: {worst.part}" * bool(worst.part)
            yield "  where it was safe", percent(worst.value), f"of {worst.samples:,} {points}{part}"
        if worst := figures.get(("class", agreement.rule)):
            yield "  worst class", percent(worst.value), f"of {worst.samples:,} {points} of class {worst.index}"
        yield _row("  rarer decisions", agreement.minority, "outside the commonest class")
        if agreement.inside.samples:
            yield _row("  outside the region", agreement.outside, points)
            yield _row("  inside the region", agreement.inside, "points")
    if worst := figures.get(("deviation", None)):
        yield (
            "Output deviation",
            f"{worst.value:.3g}",
            f"of the spread of Y_{worst.index}, on {worst.samples:,} {points}",
        )
    if drift.accuracy_before and drift.accuracy_after:
        yield _row("Accuracy before", drift.accuracy_before, "labelled points")
        yield _row("Accuracy after", drift.accuracy_after, "labelled points")


def drift_note(drift: Drift) -> str:
    read = (
        "" if drift.decision_from == "--decision" else f" How the outputs are used is read from {drift.decision_from}."
    )
    return f"Behaviour is measured on {drift.domain}.{read}"


def _row(name: str, share: Share, unit: str) -> tuple[str, str, str]:
    return name, percent(share.percent), f"of {share.samples:,} {unit}"
