"""What a model's outputs are like inside the regions. It only shapes the replacements."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vere_spec.network.runtime import Runtime
from vere_spec.repairer.guard.cases import Cases
from vere_spec.search.hypotheses import value_range
from vere_spec.spec.sampling import sample_regions

SAMPLES = 256


@dataclass(frozen=True, eq=False)
class Habits:
    y: np.ndarray
    """[points, outputs]: a sample."""
    classes: np.ndarray
    """[outputs]: flags the probabilities of one distribution, or their logarithms; none if there is no such output."""
    is_logarithmic: bool = False

    @classmethod
    def of(cls, runtime: Runtime, cases: Cases) -> Habits:
        count = int(np.clip(2**20 // runtime.inputs, 16, SAMPLES))
        y = runtime(sample_regions([case.region for case in cases.cases], count, np.random.default_rng(0)))
        y = y[(np.abs(y) < value_range(y.dtype)).all(axis=1)].astype(float)
        for port in (port for port in runtime.output_ports if port.size > 1 and len(y)):
            own = y[:, port.indices]
            for is_logarithmic, p in ((False, own), (True, np.exp(np.minimum(own, 1)))):
                if (p >= 0).all() and np.allclose(p.sum(axis=1), 1, atol=1e-4):
                    return cls(y, np.isin(np.arange(runtime.outputs), port.indices), is_logarithmic)
        return cls(y if len(y) else np.zeros((1, runtime.outputs)), np.zeros(runtime.outputs, bool))

    @cached_property
    def probabilities(self) -> np.ndarray:
        """[outputs]: flags those that are probabilities themselves."""
        return self.classes & (not self.is_logarithmic)

    @cached_property
    def spread(self) -> np.ndarray:
        """[outputs]: a positive unit for each one's changes."""
        spread = np.maximum(self.y.std(axis=0), 1e-3 * np.abs(self.y).mean(axis=0))
        return np.where((spread > 0) & ~self.probabilities, spread, 1.0)

    @cached_property
    def scale(self) -> float:
        """A usual size of outputs, up to 1. The margins of replacements are at least a few roundings of it."""
        return min(1.0, float(np.abs(self.y).max(axis=1).mean())) or 1.0
