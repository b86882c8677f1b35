"""The contract between the loop and the methods, and what the methods for regions are given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from vere_spec.budget import Budget
from vere_spec.metrics.baseline import COMMON_CLASS, Baseline
from vere_spec.metrics.behaviour import Behaviour
from vere_spec.metrics.drift import domain_samples
from vere_spec.network.graph import Network
from vere_spec.network.model import evaluate
from vere_spec.network.rounding import Arithmetic
from vere_spec.repairer.goal import Goal
from vere_spec.repairer.standing import Standing
from vere_spec.search.falsifier import affordable
from vere_spec.spec.region import Region


@dataclass(frozen=True)
class Options:
    method: str = "auto"
    norm: Literal["linf", "l1"] = "linf"
    layer: int | None = None
    """The only layer to change, counted from 1 along `Network.layers`."""
    samples: int | None = None
    proof: bool = True
    rewrite_region: bool = False


@dataclass(frozen=True)
class Task:
    network: Network
    """The original. Its last activation is left off where the conditions can be stated in front of it."""
    goal: Goal
    """As it stood when the method was made. `Method.propose` gets the current one."""
    behaviour: Behaviour
    options: Options
    samples: int
    """How many counterexamples were asked for, and how many safe points a method may use beside them."""
    rng: np.random.Generator
    budget: Budget
    device: str = "cpu"
    arithmetic: Arithmetic = "float"
    standing: Standing = field(default_factory=Standing)

    def sample_domain(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """At most `count` points that a method may fit, and the number of each one's part."""
        parts = [part.x for part in self.behaviour.domain.for_repair(count, self.rng)]
        return np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))

    def sample_classes(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """As `sample_domain`, where the original is safe, and with more than their share of the rarer classes."""
        drawn = 2 * domain_samples(self.behaviour.domain.is_guess)
        x, parts = self.sample_domain(affordable(self.network, drawn, least=count))
        y = evaluate(self.network, x)
        parts = np.where(self.was_safe(x, y), parts, -1)
        chosen = (self.rng.random(len(x)) * len(x) < count) & (parts >= 0)
        for group in Baseline(self.behaviour, y, parts, 1).groups:
            chosen[self.rng.permutation(group.points)[:COMMON_CLASS]] = True
        return x[chosen], parts[chosen]

    def offer(self, network: Network, proved: float | None = None) -> None:
        """Show a candidate, of whose regions this percentage is `proved`, if it is the best so far."""
        self.standing.offer(self, network, proved)

    def was_safe(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """[points]: whether the original's outputs `y` are finite, and need not change."""
        safe = np.isfinite(y).all(axis=1)
        for region in (target.region for target in self.goal.targets if target.violated):
            inside = np.flatnonzero(region.contains(x))
            safe[inside] &= region.condition.margin(x[inside], y[inside]) > 0
        return safe


@dataclass(frozen=True)
class Neuron:
    layer: int
    """Counted from 1 along `Network.layers`."""
    index: int
    significance: float
    """Its normalised repair significance, averaged over the counterexamples: from 0 to 1."""


@dataclass(frozen=True)
class Proposal:
    network: Network
    neurons: tuple[Neuron, ...] = ()
    """The hidden neurons that fault localisation chose."""
    doubtful: bool = False
    """Whether the method expects it to miss a limit on behaviour, so that it is measured before any proof."""
    margins: Mapping[Region, float] = field(default_factory=dict)
    """The margins that the method aimed for in place of the goal's. The loop adopts them."""
    proof_seconds: float = np.inf
    """For the rules over two runs, where the method has another proposal to fall back on."""
    bounding_seconds: float = 0.0
    """What it took to compute the bounds that it was made for. A proof has to compute them again."""

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(part).all() for node in self.network.layers for part in self.network.parameters(node))


class Method(Protocol):
    def propose(self, goal: Goal) -> Proposal | None:
        """The next candidate, for the goal as it is now. None when the method has nothing more to offer."""
