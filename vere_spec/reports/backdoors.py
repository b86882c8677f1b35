"""The result of `backdoor` as lines for the terminal."""

from __future__ import annotations

from vere_spec.api.backdoors import BackdoorResult
from vere_spec.reports.text import Lines, headline, line, percent, table


def backdoor_lines(result: BackdoorResult) -> Lines:
    title = headline(result.status, result.output or "no model was written")
    if result.output:
        title.stylize("green", 0, len(result.status))
    yield title
    if result.message:
        yield line(f"  {result.message}")
    accuracy = map(percent, (result.accuracy_before, result.accuracy_after))
    attack = map(percent, (result.attack_success_before, result.attack_success_after))
    recovered = map(percent, (result.triggered_accuracy_before, result.triggered_accuracy_after))
    rows = [
        ("", "before", "after", "held-out samples"),
        ("Accuracy", *accuracy, f"{result.accuracy_samples:,} clean"),
        ("Attack success", *attack, f"{result.attack_samples:,} triggered, not of class {result.target}"),
        ("Accuracy with the trigger", *recovered, "the same"),
    ]
    yield line()
    yield from table(rows, (1, 2), header=True)
    yield line()
    if result.neurons:
        seen = f"{result.clean_samples:,} clean and {result.poisoned_samples:,} triggered samples"
        yield line(f"  Neurons changed in layer {result.layer}: {len(result.neurons)}, from {seen}.")
    yield line("  Measured, not proved: these figures say nothing of other inputs or other triggers.")
