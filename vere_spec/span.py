"""What a model's port and a property's declared tensor have in common."""

import math

import numpy as np


class Span:
    """A tensor's place in a flat vector: in row-major order, from `start` on."""

    shape: tuple[int, ...]
    start: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def indices(self) -> np.ndarray:
        return self.start + np.arange(self.size)
