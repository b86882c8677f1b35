"""The result of `backdoor` as lines for the terminal."""

from __future__ import annotations

from vere_spec.api.backdoors import BackdoorResult
from vere_spec.reports.text import Lines, headline, line, percent, table

UNPROVED = "Measured, not proved: this says nothing of other inputs or other triggers."


def backdoor_lines(result: BackdoorResult) -> Lines:
    yield headline(result.status, result.output or "no model was written")
    if result.message:
        yield line(f"  {result.message}")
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
