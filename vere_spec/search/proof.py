"""What an engine is given and what it returns."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.network.rounding import Arithmetic
from vere_spec.spec.region import Region

if TYPE_CHECKING:
    from vere_spec.bounds.evidence import Evidence

Device = Literal["cpu", "cuda"]

MAX_SPLIT_INPUTS = 24
"""With more free inputs than this, no engine of ours splits inputs."""


@dataclass(frozen=True)
class Settings:
    arithmetic: Arithmetic = "float"
    device: Device = "cpu"
    seed: int = 0
    attack: bool = True
    """False switches the falsifier off, which leaves the prover alone to face a violated property."""
    last_attacks: tuple[int, ...] = (4, 16, 64)
    """The efforts of the attacks that follow a failed proof."""
    certify: bool = False
    """Whether each proof must come with its `Evidence`. Techniques that leave none are then not used."""


@dataclass(frozen=True, eq=False)
class Witness:
    """An input of the region, in the model's type, and the violating output that onnxruntime gave for it."""

    x: np.ndarray
    y: np.ndarray
    second: Witness | None = None
    """The other run, for a rule over two. For `rises` and `falls` it has the higher input."""


@dataclass(eq=False)
class Obligation:
    """One region whose bad case has to be refuted, and how far the engines that work on it have got."""

    region: Region
    settings: Settings
    budget: Budget
    find_witness: Callable[[np.ndarray], Witness | None] = lambda x: None
    """Attacks from suspicious points [points, inputs], and returns a witness if onnxruntime confirms one."""
    patience: float = math.inf
    """After this much work, a search stops as `undecided`."""
    work: float = 0.0
    branches: int = 0
    """How many subproblems were bounded."""
    share: float = 0.0
    """The largest share of the region that an engine has proved, from 0 to 1."""


Obstacle = Literal["rounding", "overflow", "undecided"]
"""Why no proof is possible.

`rounding`: somewhere the margin is smaller than the rounding error. `overflow`: a value may overflow. `undecided`: the
bounds cannot refute a point, and onnxruntime does not confirm a violation there.
"""


@dataclass(frozen=True)
class Proof:
    """An engine's outcome for one obligation. `timeout` means only that it has not finished."""

    status: Literal["proved", "violated", "timeout"] | Obstacle
    witness: Witness | None = None
    is_final: bool = True
    """False for an obstacle that another engine, or tighter bounds, may overcome."""
    point: np.ndarray | None = None
    """[inputs]: where it stopped, if a whole input should be branched on instead."""
    evidence: Evidence | None = None
    """For `proved`, with `Settings.certify`."""


Prover = Callable[[Obligation], Proof]


class Way(NamedTuple):
    """One way to prove a property's region: by refuting `region`, which may have other inputs and another bad case."""

    region: Region
    prover: Prover
    find_witness: Callable[[np.ndarray], Witness | None]
    margins: Callable[[np.ndarray], np.ndarray]
    """Of points of `region`. They only choose the whole input to branch on."""
    delay: float = 0.0
    """The work that other ways get before this one starts."""
    weight: float = 1.0
    """Its share of the work from then on."""
    is_proof: bool = True
    """False where `region` leaves out the bad cases within rounding error, so that it only finds violations."""


@dataclass(frozen=True)
class ProvedRegion:
    """A finished proof, which `decide` need not repeat. It counts only for this very network and region."""

    network: Network
    region: Region
    arithmetic: Arithmetic
    evidence: Evidence | None = field(default=None, compare=False, repr=False)
