"""Adam (Kingma and Ba, ICLR 2015), for code that does not load torch."""

import numpy as np

SHORT_MEMORY = 0.8, 0.95
"""The decays of the mean and of the square for a short run with exact gradients."""
LONG_MEMORY = 0.9, 0.99
"""For a longer run on random batches."""


class Adam:
    def __init__(self, parameters: np.ndarray, decays: tuple[float, float] = SHORT_MEMORY) -> None:
        self._mean_decay, self._square_decay = decays
        self.mean, self._square, self.steps = np.zeros_like(parameters), np.zeros_like(parameters), 0

    def step(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        """The next move, in the direction of the gradient."""
        self.steps += 1
        self.mean += (1 - self._mean_decay) * (gradient - self.mean)
        self._square += (1 - self._square_decay) * (gradient**2 - self._square)
        spread = np.sqrt(self._square / (1 - self._square_decay**self.steps)) + 1e-12
        return rate / (1 - self._mean_decay**self.steps) * self.mean / spread
