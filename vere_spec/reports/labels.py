"""Names and units for pictures: a rule file's, or those of ACAS Xu and the demo, which are known by their content."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vere_spec.api.demonstration import MODEL, demo_file
from vere_spec.api.inputs import PathLike
from vere_spec.files.reading import read_bytes
from vere_spec.metrics.reading import Rule
from vere_spec.network.storage import Stored
from vere_spec.reports.text import printable
from vere_spec.spec.rules.names import Names
from vere_spec.suites.acasxu import DOMAIN, entries

LONGEST_NAME = 48


def drawable(name: str) -> str:
    """A user's name as matplotlib's plain text, in which a pair of dollar signs would start a formula."""
    name = printable(name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 3]}...")
    return name.replace("$", r"\$")


@dataclass(frozen=True)
class Quantity:
    """The model's input is `(value - mean) / span`."""

    name: str
    unit: str = ""
    mean: float = 0.0
    span: float = 1.0

    @property
    def title(self) -> str:
        return drawable(f"{self.name} ({self.unit})" if self.unit else self.name)

    def normalised(self, value: float) -> float:
        return (value - self.mean) / self.span

    def physical(self, x: np.ndarray) -> np.ndarray:
        return self.mean + self.span * np.asarray(x, float)


@dataclass(frozen=True)
class Labels:
    inputs: tuple[Quantity, ...] = ()
    decisions: tuple[str, ...] = ()
    rule: Rule | None = None
    domain: Path | None = None
    threshold: float = 0.0
    """The output at which the `sign` decision changes."""
    output: str = "Y_0"
    """The name of the first."""

    @classmethod
    def of(cls, names: Names) -> Labels:
        decisions = tuple(map(drawable, names.classes))
        return cls(tuple(map(Quantity, names.inputs)), decisions, names.decision, output=drawable(names.outputs[0]))

    def input(self, index: int) -> Quantity:
        return self.inputs[index] if self.inputs else Quantity(f"X_{index}")

    def decision(self, index: int) -> str:
        if self.rule == "sign":
            return f"{self.output} {'>' if index else '≤'} {self.threshold:g}"
        return self.decisions[index] if self.decisions else f"Y_{index}"


ACAS_XU = Labels(
    (
        Quantity("distance to the intruder", "ft", 19791.091, 60261.0),
        Quantity("bearing of the intruder", "rad", 0.0, 6.28318530718),
        Quantity("relative heading of the intruder", "rad", 0.0, 6.28318530718),
        Quantity("own speed", "ft/s", 650.0, 1100.0),
        Quantity("speed of the intruder", "ft/s", 600.0, 1200.0),
    ),
    ("clear of conflict", "weak left", "weak right", "strong left", "strong right"),
    "argmin",
    DOMAIN,
)
DEMO = Labels(
    (
        Quantity("distance ahead", "km"),
        Quantity("distance to the left", "km"),
        Quantity("relative speed ahead", "km/min"),
        Quantity("relative speed to the left", "km/min"),
    ),
    ("stay on course", "turn left", "turn right"),
    "argmax",
)


def labels_of(model: PathLike) -> Labels:
    if isinstance(model, Stored):  # a torch module's export
        return Labels()
    content = read_bytes(Path(model))
    if hashlib.sha256(content).hexdigest() in {entry.sha256 for entry in entries()}:
        return ACAS_XU
    return DEMO if content == demo_file(MODEL) else Labels()
