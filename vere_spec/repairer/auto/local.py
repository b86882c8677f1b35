"""A correction that acts only where the original violates, built from neurons that the network can spare.

A few neurons of the last hidden layer are fitted to fire on the violations and hardly anywhere else. They push the
outputs away from the bad case. Neurons of the first layer measure how far an input lies beyond a face of the region,
and their sum switches the correction off there, wherever the real inputs may lie.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.gauge import Emphasis, Gauge, sample_gauge
from vere_spec.repairer.auto.hinge import HingeFitter
from vere_spec.repairer.auto.margins import Margins, Points
from vere_spec.repairer.auto.spare import Spare
from vere_spec.repairer.goal import Target
from vere_spec.repairer.task import Task

SPARED = 1 / 3
"""The largest share of a layer that is taken."""
RAMP = 0.01
"""How far beyond a face the correction fades out, in standard deviations of the domain."""
GAIN = 0.9
"""A further neuron must bring the damage down to this share."""
RAISES = 16


@dataclass(frozen=True, eq=False)
class _Patch:
    """One target's correction."""

    owner: int
    pushes: np.ndarray
    """[pushes, outputs]: directions away from the bad case."""
    normals: np.ndarray
    limits: np.ndarray
    """Of all the region's faces, scaled so that the domain's points spread by 1 across each."""
    centres: np.ndarray
    """[pieces, inputs]: the violations nearest to each get a neuron for each push."""
    faces: tuple[int, ...] = ()
    """Those that get a neuron."""

    def beyond(self, x: np.ndarray) -> np.ndarray:
        """[points]: whether the correction is off."""
        return np.asarray((x @ self.normals[list(self.faces)].T > self.limits[list(self.faces)]).any(axis=1))


@dataclass(frozen=True, eq=False)
class _Layout:
    """A network whose spare neurons are freed and whose distances are wired, but that corrects nothing yet."""

    patches: list[_Patch]
    network: Network
    freed: list[list[int]]
    """In each hidden layer."""
    distances: list[list[int]]
    """For each patch, the neurons in front of the last hidden layer whose sum is the distance beyond its faces."""


class LocalRepair:
    """It is fitted on a sample of its own, since a few neurons can dodge the very points that `judge` measures."""

    def __init__(
        self,
        task: Task,
        body: Network,
        chain: list[int],
        margins: Margins,
        judge: Gauge,
        share: float,
        emphasis: Emphasis,
    ) -> None:
        self._task, self._body, self._chain, self._margins, self._judge = task, body, chain, margins, judge
        self._gauge = gauge = sample_gauge(task, body, judge.tail)
        self._spreads, damage = gauge.x.std(axis=0) + 1e-30, gauge.damage(share, emphasis, task.rng)
        self._spare = Spare(body, chain, damage.thinned(task.rng), task.rng)
        self._hinges = HingeFitter(len(gauge.x), task.rng)
        patches = [self._patch(owner, target) for owner, target in enumerate(task.goal.targets) if target.violated]
        self._costs = {patch.owner: [damage.cost_along(push) for push in patch.pushes] for patch in patches}
        self._raised = {target.region: 0.0 for target in task.goal.targets}
        """What each target's correction gives beyond what its points need."""
        self._layout = self._laid_out(patches)

    @property
    def has_room(self) -> bool:
        return self._layout is not None

    def grow(self, enough: float, pieces: bool = True) -> None:
        """Add faces and pieces while each gains more than its neuron loses, or until `enough` of the limits is used."""
        assert self._layout
        network, harms = self._fitted(self._layout)
        least, start, detours = self._judge.used(network), self._layout, 0
        while least > enough and detours < 2 and not self._task.budget.spent:
            trials = []
            for patches in self._larger(start.patches, harms, pieces):
                if layout := self._laid_out(patches):
                    network, found = self._fitted(layout)
                    trials.append((self._judge.used(network), layout, found))
                    if trials[-1][0] < least / 2:
                        break
            if not trials:
                break
            used, start, harms = min(trials, key=lambda trial: trial[0])
            detours = 0 if used < GAIN * least else detours + 1
            if not detours:
                self._layout, least = start, used

    def solve(self) -> Network:
        """Fitted to the points that the targets have now."""
        assert self._layout
        return self._fitted(self._layout)[0]

    def raise_to_bound(self, targets: Sequence[Target], enough: float) -> bool:
        """Strengthen the corrections until one pass of CROWN proves each of these targets. False if it never does.

        A stronger correction reaches further, so it may need more faces.
        """
        if not self._raise(targets):
            return False
        self.grow(enough, pieces=False)
        return self._raise(targets)

    def _raise(self, targets: Sequence[Target]) -> bool:
        from vere_spec.repairer.auto.certify import bound_shortfalls

        task = self._task
        for _ in range(RAISES):
            network = task.network.with_layers_of(self.solve(), self._chain)
            gaps = {target: float(bound_shortfalls(task, network, target).max()) for target in targets}
            if not any(gaps.values()):
                return True
            if task.budget.spent or not all(target.violated and gap < np.inf for target, gap in gaps.items() if gap):
                break
            for target, gap in gaps.items():
                self._raised[target.region] = (
                    1.3 * self._raised[target.region] + gap if gap else self._raised[target.region]
                )
        return False

    def _patch(self, owner: int, target: Target) -> _Patch:
        region, unit = target.region, np.eye(self._body.inputs)
        normals = np.vstack([unit, -unit, region.normals])
        limits = np.concatenate([region.upper, -region.lower, region.limits])
        spreads = np.concatenate([self._spreads, self._spreads, (self._gauge.x @ region.normals.T).std(axis=0) + 1e-30])
        spreads = np.maximum(spreads, 1e-3 * np.abs(limits) + 1e-9)  # so that rounding does not cross a face
        normals, limits = (normals / spreads[:, None]).astype(self._gauge.x.dtype), limits / spreads + RAMP / 10
        return _Patch(owner, _pushes(region.condition.on_outputs), normals, limits, region.lower[None])

    def _larger(self, patches: list[_Patch], harms: list[np.ndarray], pieces: bool) -> Iterator[list[_Patch]]:
        """The patch that does most harm, with the face that shields most of it, and with another piece."""
        from scipy.cluster.vq import kmeans

        worst = int(np.argmax([harm.sum() for harm in harms]))
        patch, harmed = patches[worst], np.flatnonzero(harms[worst])
        shielded = harms[worst][harmed] @ (self._gauge.x[harmed] @ patch.normals.T > patch.limits)
        if len(self._chain) > 2 and shielded.any():
            faces = *patch.faces, int(shielded.argmax())
            yield [replace(each, faces=faces) if each is patch else each for each in patches]
        x = self._margins.goal.targets[patch.owner].counterexamples[:512] / self._spreads
        if pieces and len(x) > len(patch.centres):
            centres = kmeans(x, len(patch.centres) + 1, iter=2, rng=self._task.rng)[0] * self._spreads
            yield [replace(each, centres=centres) if each is patch else each for each in patches]

    def _laid_out(self, patches: list[_Patch]) -> _Layout | None:
        """None if there are no patches, or if they need too many neurons."""
        chain, body = self._chain, self._body
        faces, sums = sum(len(patch.faces) for patch in patches), sum(bool(patch.faces) for patch in patches)
        counts = [
            *[faces, *[sums] * len(chain)][: len(chain) - 2],
            sum(len(p.pushes) * len(p.centres) for p in patches),
        ]
        if not patches or any(n > SPARED * body.nodes[node].size for n, node in zip(counts, chain, strict=False)):
            return None
        parameters, freed = self._spare.free(counts)
        unused, distances = [iter(neurons) for neurons in freed], []
        images = body(np.vstack([np.zeros(body.inputs), np.eye(body.inputs)]), chain[0] - 1)
        for patch in patches:
            neurons = [next(unused[0]) for _ in patch.faces]
            if neurons:
                normals = np.linalg.lstsq(images[1:] - images[0], patch.normals[list(patch.faces)].T)[0].T
                weight, bias = parameters[chain[0]]
                weight[neurons], bias[neurons] = normals, -patch.limits[list(patch.faces)] - normals @ images[0]
                for node, spare in zip(chain[1:-2], unused[1:], strict=False):
                    carrier = next(spare)
                    parameters[node][0][carrier, neurons] = 1
                    neurons = [carrier]
            distances.append(neurons)
        return _Layout(patches, body.with_parameters(parameters), freed, distances)

    def _fitted(self, layout: _Layout) -> tuple[Network, list[np.ndarray]]:
        """The corrected network, and for each patch about how much damage it does at each of the gauge's points."""
        hidden, last = self._chain[-2:]
        weight, bias, outgoing = map(
            np.copy, (*layout.network.parameters(hidden), layout.network.weighted(last).weight)
        )
        features, unused, harms = self._gauge.values(layout.network, hidden - 1), iter(layout.freed[-1]), []
        for patch, distances in zip(layout.patches, layout.distances, strict=True):
            reached, harm = ~patch.beyond(self._gauge.x), np.zeros(len(features))
            for number, x, heights in self._demands(patch, layout.network):
                costs, loud = self._costs[patch.owner][number] * reached, layout.network(x, hidden - 1)
                offsets = (x[:, None] - patch.centres) / self._spreads
                pieces = np.square(offsets).sum(axis=2).argmin(axis=1)
                for piece in range(len(patch.centres)):
                    if (own := (pieces == piece) & (heights > 0)).any():
                        a, b = self._hinges.fit(features, costs, loud[own], heights[own], distances)
                        neuron, raised = next(unused), self._raised[self._task.goal.targets[patch.owner].region]
                        heights = heights - np.maximum(loud @ a + b, 0)
                        harm += costs * np.maximum(features @ a.astype(features.dtype) + b + raised, 0) ** 2
                        weight[neuron], bias[neuron], outgoing[:, neuron] = a, b + raised, patch.pushes[number]
                        weight[neuron, distances] = -((loud @ a).max() + b + raised) / RAMP
            harms.append(harm)
        changed = {hidden: (weight, bias), last: (outgoing, layout.network.weighted(last).bias)}
        return layout.network.with_parameters(changed), harms

    def _demands(self, patch: _Patch, network: Network) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """The number of each push, the points that need it, and how much of it."""
        x = self._margins.goal.targets[patch.owner].points.astype(network.working_type)
        points, z = Points(x, np.full(len(x), patch.owner)), network(x)
        clauses, rows = np.nonzero(self._margins.reached(points, z) < 1)
        if len(rows):
            directions, shortfalls = self._margins.linearise(points[rows], clauses, z[rows])
            slopes = directions @ patch.pushes.T
            for number in range(len(patch.pushes)):
                if (own := (slopes.argmax(axis=1) == number) & (slopes[:, number] > 0) & (shortfalls > 0)).any():
                    yield number, x[rows[own]], shortfalls[own] / slopes[own, number]


def _pushes(on_outputs: np.ndarray) -> np.ndarray:
    """One direction that makes every atom less true, if there is one. Otherwise one for each atom."""
    atoms = on_outputs[on_outputs.any(axis=1)]
    push = np.linalg.lstsq(atoms, np.ones(len(atoms)))[0]
    if (atoms @ push).min() > 0.5:
        return push[None]
    return np.unique(atoms / np.square(atoms).sum(axis=1, keepdims=True), axis=0)
