"""Adam (Kingma and Ba, ICLR 2015), for code that does not load torch."""

import numpy as np

MEAN_DECAY, SQUARE_DECAY = 0.8, 0.95
"""Shorter memories than usual, because our gradients are exact and our runs are short."""


class Adam:
    def __init__(self, parameters: np.ndarray) -> None:
        self.mean, self._square, self._steps = np.zeros_like(parameters), np.zeros_like(parameters), 0

    def step(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        """The next move, in the direction of the gradient."""
        self._steps += 1
        self.mean += (1 - MEAN_DECAY) * (gradient - self.mean)
        self._square += (1 - SQUARE_DECAY) * (gradient**2 - self._square)
        spread = np.sqrt(self._square / (1 - SQUARE_DECAY**self._steps)) + 1e-12
        return rate / (1 - MEAN_DECAY**self._steps) * self.mean / spread
