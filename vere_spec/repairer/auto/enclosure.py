"""CROWN's relaxation of a network over one region, kept so that many linear forms of its outputs can be bounded."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from vere_spec.bounds.batched.circuit import Assembly
from vere_spec.bounds.batched.crown import Crown, Objective, Relaxed, crown, propagate
from vere_spec.bounds.batched.threads import torch_threads
from vere_spec.network.graph import Network
from vere_spec.network.rounding import Rounding
from vere_spec.repairer.task import Task
from vere_spec.spec.region import Region


@dataclass(frozen=True, eq=False)
class Enclosure:
    """It only guides a method. The proof is made afresh, from the file."""

    task: Task
    network: Network
    region: Region
    relaxed: Relaxed
    sizes: np.ndarray
    """[outputs]: the largest magnitudes."""

    @classmethod
    def of(cls, task: Task, network: Network, region: Region, front: Enclosure | None = None) -> Enclosure:
        """`front` encloses a head of the same network, whose bounds are taken over. Raises TimeoutError."""

        def meter(effort: int) -> None:
            if task.budget.spent:
                raise TimeoutError

        assembly = Assembly(network, Rounding.of(network, task.arithmetic), task.device)
        lower, upper = (assembly.tensor(end)[None, None] for end in assembly.rounding.box(region.lower, region.upper))
        known, start = (front.relaxed.spans, front.relaxed.circuit.last) if front else ({0: (lower, upper)}, 0)
        with torch_threads(task.budget.threads):
            relaxed, (low, high), _ = propagate(assembly.circuit(), known, Crown(meter), start)
        return cls(task, network, region, relaxed, torch.maximum(-low, high).numpy(force=True).ravel())

    def extended(self, network: Network) -> Enclosure:
        """For a network that starts with this one."""
        return Enclosure.of(self.task, network, self.region, self)

    @property
    def centre(self) -> np.ndarray:
        """[1, outputs]: at the middle of the region's box."""
        return self.network((self.region.lower / 2 + self.region.upper / 2)[None])

    def rounding_error(self, network: Network) -> np.ndarray:
        """[its outputs]: of the one further layer that `network` has."""
        magnitudes = network.weighted(len(network.nodes) - 1).absolute(0).forward(self.sizes[None])[0]
        return self.relaxed.circuit.rounding.relative(network.roundings[-1]) * magnitudes

    def lowest(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Lower bounds on `rows @ y`, and [rows, outputs]: the relaxed network's outputs that attain them.

        A bound is homogeneous in its row, so those outputs are its gradient.
        """
        terms = self.relaxed.lower.new_tensor(rows[None]).requires_grad_()
        with torch_threads(self.task.budget.threads):
            bounds = crown(self.relaxed, Objective({self.relaxed.circuit.last: terms}))[0]
            return bounds.numpy(force=True), torch.autograd.grad(bounds.sum(), terms)[0][0].numpy(force=True)
