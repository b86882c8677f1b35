"""The results of `batch` and `acasxu` as lines for the terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean

from vere_spec.reports.text import Lines, counted, headline, line, paragraph, percent, table
from vere_spec.suites.acasxu import entries, read_table, spec
from vere_spec.suites.checkpoint import RESULTS
from vere_spec.suites.jobs import METRICS, NOT_RUN, BatchResult, Row
from vere_spec.suites.running import CERTIFICATES

SHOWN_ROWS = 50
METRIC_TITLES = ("RSR", "generalization", "drawdown", "agreement", "minority")

_WORST = (min, min, max, min, min)
_SHORT_TITLES = ("RSR", "general.", "drawdown", "agree.", "minority")
_CAVEATS = (
    "In parentheses: the property repaired. Minority is the agreement outside the commonest advisory. "
    "General. and agree. are generalization and agreement. Seconds are for one network, or one published task.",
    "Two things differ from the VeRe paper's Table 2. We read property 2 as its VNN-LIB file does (clear-of-conflict "
    "never has the highest score); the authors' code demands that it is always advised. And our drawdown is over the "
    "properties that apply to each network, all of them kept, where the paper's is over three fixed ones.",
)


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())


def batch_lines(result: BatchResult) -> Lines:
    yield from _problems([row for row in result.rows if row.verdict != "holds"])
    if figures := summaries(result.rows):
        yield from table([("", *METRIC_TITLES, "seconds"), *figures], range(1, 7), header=True)
    yield from _ending(result)


def acasxu_lines(result: BatchResult) -> Lines:
    yield from _repair_table(result.rows) if result.command == "repair" else _verdict_table(result.rows)
    yield line()
    expected = ("holds",) if result.command == "repair" else ("holds", "violated")
    yield from _problems([row for row in result.rows if row.verdict not in expected and row.status != "unproved"])
    yield from _ending(result)


def _problems(rows: list[Row]) -> Lines:
    """Errors and unknowns come first, because the user has to act on them."""
    rows = [row for row in rows if row.message != NOT_RUN]
    for row in sorted(rows, key=lambda row: row.verdict == "violated")[:SHOWN_ROWS]:
        yield from headline(row.verdict, f"{row.onnx}  {row.vnnlib}", row.message, width=8)
    if len(rows) > SHOWN_ROWS:
        yield line(f"  and {len(rows) - SHOWN_ROWS:,} more rows", "dim")
    if rows:
        yield line()


def _ending(result: BatchResult) -> Lines:
    if result.stopped:
        yield from headline("stopped", result.stopped)
    resumed = f" ({result.resumed:,} from an earlier run)" if result.resumed else ""
    yield line(f"{counted(len(result.rows), 'row')} in {result.seconds:.1f} s{resumed}: {tally(result.counts)}", "bold")
    yield line(f"Results are in {result.folder / RESULTS}", "dim")
    if certified := sum(bool(row.certificate) for row in result.rows):
        yield line(f"It names {counted(certified, 'certificate')} in {result.folder / CERTIFICATES}", "dim")


def summaries(rows: Sequence[Row]) -> list[tuple[str, ...]]:
    """Two table rows, the mean and the worst of each metric, over the models that were changed and written."""
    rows = [row for row in rows if row.repaired and row.status != "unchanged"]
    if not rows:
        return []
    columns = [[v for v in column if v is not None] for column in zip(*(row.metrics for row in rows), strict=True)]

    def summary(name: str, rules: Iterable[Callable[[list[float]], float]], seconds: float) -> tuple[str, ...]:
        figures = (percent(rule(column) if column else None) for rule, column in zip(rules, columns, strict=True))
        return name, *figures, f"{seconds:.2f}"

    times = [row.seconds for row in rows]
    return [summary(f"mean of {len(rows)}", [fmean] * len(METRICS), fmean(times)), summary("worst", _WORST, max(times))]


def _repair_table(rows: Sequence[Row]) -> Lines:
    names = {entry.file_name: entry.name for entry in entries()}
    cells: list[tuple[str, ...]] = [("network", "proved", *_SHORT_TITLES, "seconds")]
    for row in rows:
        numbers = row.vnnlib.replace("prop_", "").replace(".vnnlib", "").replace(" ", ",")
        proof = "violated" if row.verdict == "violated" and row.repaired else row.status
        proof = {"repaired": "yes", "unproved": "no"}.get(proof, proof)
        cells.append((f"{names[row.onnx]} ({numbers})", proof, *map(percent, row.metrics), f"{row.seconds:.2f}"))
    proved = f"{sum(row.verdict == 'holds' for row in rows)} of {len(rows)}"
    cells += [(name, proved * (name != "worst"), *figures) for name, *figures in summaries(rows)]
    published = read_table("published.csv")
    cells += [(title, *[""] * (len(cells[0]) - 1)) for title in ("", "published:")]
    for tool in published:
        shares = (percent(float(tool[name])) if tool[name] else "" for name in METRICS)
        cells.append((tool["tool"], tool["proved"], *shares, tool["seconds"]))
    yield from table(cells, range(2, 8), header=True)
    yield line()
    for text in (*(f"{tool['tool']}: {tool['source']}." for tool in published), *_CAVEATS):
        yield from paragraph(text)


def _verdict_table(rows: Sequence[Row]) -> Lines:
    verdicts = {(row.onnx, row.vnnlib): row.verdict for row in rows}
    cells = [("network", "property 1", "2", "3", "4", "others")]
    for entry in entries():
        found = {n: verdicts.get((entry.file_name, spec(n).name)) for n in entry.benchmarked}
        words = {n: word if n in entry.applicable else f"({word})" for n, word in found.items() if word}
        if words:
            others = ", ".join(f"{n}: {word}" for n, word in words.items() if n > 4)
            cells.append((entry.name, words[1], words[2], words[3], words[4], others))
    yield from table(cells, header=True)
    yield from paragraph(
        "In parentheses: the competition runs this pair, but the property does not apply to the network."
    )
