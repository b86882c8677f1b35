"""onnxruntime's outputs inside a property's own regions: the last check before a proof counts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vere_spec.network.agreement import agrees
from vere_spec.network.model import Model
from vere_spec.network.rounding import Arithmetic
from vere_spec.search.falsifier import operations
from vere_spec.search.proof import Witness
from vere_spec.spec.property import Property
from vere_spec.spec.sampling import round_inside, sample

MOST_POINTS, FEWEST_POINTS = 32, 4
WORK = 2e7
"""In multiply-adds. A model that is large gets fewer points."""


@dataclass(frozen=True, eq=False)
class Replay:
    """Inner points, faces and corners of the regions, in the model's type, and what onnxruntime gave for them."""

    x: np.ndarray
    y: np.ndarray

    @classmethod
    def of(cls, model: Model, prop: Property, seed: int) -> Replay:
        rng, kind = np.random.default_rng(seed), model.runtime.input_type
        count = int(np.clip(WORK / operations(model.function), FEWEST_POINTS, MOST_POINTS))
        regions = [prop.regions[i] for i in rng.permutation(len(prop.regions))[:count]]
        parts = [round_inside(region, sample(region, count // len(regions), rng, True), kind) for region in regions]
        x = np.concatenate(parts)
        return cls(x, model.runtime.replay(x))

    def witness(self, model: Model, prop: Property) -> Witness | None:
        with np.errstate(all="ignore"):
            suspects = np.flatnonzero(prop.margin(self.x.astype(float), self.y.astype(float)) <= 0)
        found = (i for i in suspects if prop.is_witness(self.x[i], self.y[i]))
        return next((Witness(self.x[i], model.all_outputs(self.x[i], self.y[i])) for i in found), None)

    def refutes(self, model: Model, prop: Property, arithmetic: Arithmetic) -> bool:
        """Whether these runs show that a proof about our reading of the graph is not one about the model."""
        if arithmetic == "float" and (not np.isfinite(self.y).all() or self.witness(model, prop)):
            return True
        return not agrees((model.network, *model.rewritten), self.x, self.y)
