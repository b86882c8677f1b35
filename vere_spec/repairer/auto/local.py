"""The stage that corrects the outputs only where the original violates, with neurons that the network can spare.

A few neurons of the last hidden layer are fitted to fire on the violations and hardly anywhere else. They move the
outputs away from the bad case. Neurons of the first layer measure how far an input lies beyond a face of the region,
and their sum switches the correction off there, wherever the real inputs may lie.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.constraints import Points
from vere_spec.repairer.auto.output_layer import OutputLayer
from vere_spec.repairer.auto.problem import Candidate, Problem
from vere_spec.repairer.auto.pruning import MAX_PRUNED, Pruner, relu_chain
from vere_spec.repairer.auto.svm import Svm

RAMP = 0.01
"""How far beyond a face the correction fades out, in standard deviations of the domain."""
GAIN, PATIENCE = 0.9, 2
"""Further neurons must bring the cost down to this share, within so many steps."""
ATTEMPTS, NEAR_MISS = 3, 2
"""The neurons that are pruned vary with the sample, so a correction that costs less than this is tried on others."""
BOOSTS, BOOST_GROWTH = 16, 1.3
"""CROWN's bound rises more slowly than the correction does, so each boost adds more than is missing."""


def correct_locally(best: Candidate) -> Iterator[Candidate]:
    """Each further attempt gives more weight to the groups that fared worst."""
    problem, weighted = best.problem, best.problem.reference
    chain = [] if problem.task.options.layer else relu_chain(problem.original)
    for attempt in range(ATTEMPTS if chain else 0):
        problem.task.budget.report("Fitting a local correction")
        correction: Correction | None
        if attempt == 0 and problem.certified and isinstance(best.solver, Correction):
            correction = best.solver
        elif correction := _Builder(replace(problem, reference=weighted), chain).start(problem):
            correction = correction.grown(problem)
        if correction and problem.certified and (correction := correction.boosted(problem)):
            correction = correction.grown(problem, clusters=False).boosted(problem)  # it now reaches more faces
        if correction is None:
            return
        yield (found := correction.solve(problem))
        if min(found.cost, best.cost) > NEAR_MISS:
            return
        weighted = weighted.reweighted(found.body)


@dataclass(frozen=True, eq=False)
class _Part:
    """One target's share of a correction."""

    owner: int
    directions: np.ndarray  # [directions, outputs]: away from the bad case
    losses: list[np.ndarray]  # [directions][sample points]: of a unit move
    normals: np.ndarray
    limits: np.ndarray
    """Of all the region's faces, scaled so that the sample spreads by 1 across each."""
    centres: np.ndarray
    """[clusters, inputs]: the violations nearest to each get a neuron for each direction."""
    faces: tuple[int, ...] = ()
    """Those that get a neuron."""
    boost: float = 0.0
    """What the neurons give beyond what the points need."""


class _Builder:
    """It draws a sample of its own, since a few neurons can dodge the very points on which they are scored."""

    def __init__(self, problem: Problem, chain: list[int]) -> None:
        self.body, self.chain, rng = problem.original, chain, problem.task.rng
        self.sample = problem.reference.redrawn(problem.task)
        self.spreads = self.sample.x.std(axis=0) + 1e-30
        self.pruner, self.svm = Pruner(self.body, chain, self.sample.loss, rng), Svm(len(self.sample.x), rng)

    def start(self, problem: Problem) -> Correction | None:
        parts, unit, x = [], np.eye(self.body.inputs), self.sample.x
        for owner, region in ((i, target.region) for i, target in enumerate(problem.goal.targets) if target.violated):
            normals = np.vstack([unit, -unit, region.normals])
            limits = np.concatenate([region.upper, -region.lower, region.limits])
            spreads = np.concatenate([self.spreads, self.spreads, (x @ region.normals.T).std(axis=0)])
            spreads = np.maximum(spreads, 1e-3 * np.abs(limits) + 1e-9)  # so that rounding does not cross a face
            normals, limits = (normals / spreads[:, None]).astype(x.dtype), limits / spreads + RAMP / 10
            moves = directions(region.condition.on_outputs)
            losses = [self.sample.full_loss.cost_along(move) for move in moves]
            parts.append(_Part(owner, moves, losses, normals, limits, region.lower[None]))
            if len(parts) > MAX_PRUNED * self.body.nodes[self.chain[-2]].size:
                return None
        return self.wire(parts) if parts else None

    def wire(self, parts: list[_Part], most: float = MAX_PRUNED) -> Correction | None:
        """Free the neurons that the parts need, and connect those for the faces. None if they are too many."""
        chain, body = self.chain, self.body
        faces, sums = sum(len(part.faces) for part in parts), sum(bool(part.faces) for part in parts)
        counts = [faces, *[sums] * len(chain)][: len(chain) - 2]
        counts.append(sum(len(part.directions) * len(part.centres) for part in parts))
        if any(count > most * body.nodes[node].size for count, node in zip(counts, chain, strict=False)):
            return None
        parameters, freed = self.pruner.free(counts)
        unused, gates = [iter(neurons) for neurons in freed], []
        images = body(np.vstack([np.zeros(body.inputs), np.eye(body.inputs)]), chain[0] - 1)  # behind the scaling
        for part in parts:
            neurons = [next(unused[0]) for _ in part.faces]
            if neurons:
                normals = np.linalg.lstsq(images[1:] - images[0], part.normals[list(part.faces)].T)[0].T
                weight, bias = parameters[chain[0]]
                weight[neurons], bias[neurons] = normals, -part.limits[list(part.faces)] - normals @ images[0]
                for node, spare in zip(chain[1:-2], unused[1:], strict=False):
                    carrier = next(spare)
                    parameters[node][0][carrier, neurons] = 1
                    neurons = [carrier]
            gates.append(neurons)
        return Correction(self, parts, body.with_parameters(parameters), freed, gates)


@dataclass(frozen=True, eq=False)
class Correction:
    builder: _Builder
    parts: list[_Part]
    network: Network
    """Pruned and with the faces connected, but correcting nothing yet."""
    freed: list[list[int]]
    """The neurons that it has taken in each hidden layer."""
    gates: list[list[int]]
    """For each part, the neurons in front of the last hidden layer whose sum is the distance beyond its faces."""

    @property
    def switches(self) -> dict[int, list[int]]:
        """In each layer, the neurons that carry the distance beyond the faces. A small change in one moves a face."""
        return dict(zip(self.builder.chain, self.freed[:-1], strict=False))

    def solve(self, problem: Problem) -> Candidate:
        """The output layer does what the correction leaves, such as mending a kept property."""
        return replace(OutputLayer(self._fit(problem)[0]).solve(problem), solver=self)

    def grown(self, problem: Problem, clusters: bool = True) -> Correction:
        """With faces and clusters added greedily, while each gains more than its neuron loses."""
        network, losses = self._fit(problem)
        best, latest, least, failures = self, self, problem.reference.cost(network), 0
        while least > problem.negligible and failures < PATIENCE and not problem.task.budget.spent:
            trials = []
            for larger in filter(None, map(self.builder.wire, latest._extended(problem, losses, clusters))):
                network, found = larger._fit(problem)
                trials.append((problem.reference.cost(network), larger, found))
                if trials[-1][0] < least / 2:
                    break
            if not trials:
                break
            cost, latest, losses = min(trials, key=lambda trial: trial[0])
            failures += 1
            if cost < GAIN * least:
                best, least, failures = latest, cost, 0
        return best

    def with_more_faces(self, problem: Problem, shares: Iterable[float]) -> Iterator[Correction]:
        """With those that shield most, whatever their neurons cost, in up to each share of the first layer in turn."""
        latest = self
        for share in shares:
            start = latest
            while not problem.task.budget.spent:
                network, losses = latest._fit(problem)
                blame = self.builder.sample.blame(network)
                parts = next(latest._extended(problem, [blame * (loss > 0) for loss in losses], clusters=False), None)
                if parts is None or (larger := self.builder.wire(parts, share)) is None:
                    break
                latest = larger
            if latest is not start:
                yield latest

    def boosted(self, problem: Problem) -> Correction | None:
        """Strong enough for one pass of CROWN to prove the certified regions, or None."""
        from vere_spec.repairer.auto.certified import bound_shortfalls  # it loads torch

        task, targets, correction = problem.task, problem.goal.targets, self
        for _ in range(BOOSTS):
            network = problem.whole(correction._fit(problem)[0])
            gaps = {t: float(bound_shortfalls(task, network, t).max()) for t in problem.certified_targets}
            if not any(gaps.values()):
                return correction
            if task.budget.spent or not all(target.violated and gap < np.inf for target, gap in gaps.items() if gap):
                break
            parts = [
                replace(part, boost=BOOST_GROWTH * part.boost + gap) if (gap := gaps.get(targets[part.owner])) else part
                for part in correction.parts
            ]
            correction = replace(correction, parts=parts)
        return None

    def _extended(self, problem: Problem, losses: list[np.ndarray], clusters: bool) -> Iterator[list[_Part]]:
        """The part with the highest loss gets the face that shields most of it, or else another cluster."""
        from scipy.cluster.vq import kmeans

        builder, worst = self.builder, int(np.argmax([loss.sum() for loss in losses]))
        part, rows = self.parts[worst], np.flatnonzero(losses[worst])
        shielded = losses[worst][rows] @ (builder.sample.x[rows] @ part.normals.T > part.limits)
        if len(builder.chain) > 2 and shielded.any():
            faces = *part.faces, int(shielded.argmax())
            yield [replace(each, faces=faces) if each is part else each for each in self.parts]
        x = problem.goal.targets[part.owner].counterexamples[:512] / builder.spreads
        if clusters and len(x) > len(part.centres):
            centres = kmeans(x, len(part.centres) + 1, iter=2, rng=problem.task.rng)[0] * builder.spreads
            yield [replace(each, centres=centres) if each is part else each for each in self.parts]

    def _fit(self, problem: Problem) -> tuple[Network, list[np.ndarray]]:
        """The network corrected at the goal's points, and for each part about its loss at each point of the sample."""
        builder, network, (hidden, last) = self.builder, self.network, self.builder.chain[-2:]
        weight, bias, outgoing, offset = map(np.copy, (*network.parameters(hidden), *network.parameters(last)))
        features, unused, losses = builder.sample.values(network, hidden - 1), iter(self.freed[-1]), []
        for part, gates in zip(self.parts, self.gates, strict=True):
            faces, loss = list(part.faces), np.zeros(len(features))
            exposed = (builder.sample.x @ part.normals[faces].T <= part.limits[faces]).all(axis=1)
            for number, x, heights in self._needs(problem, part):
                costs, high = part.losses[number] * exposed, network(x, hidden - 1)
                nearest = np.square((x[:, None] - part.centres) / builder.spreads).sum(axis=2).argmin(axis=1)
                for cluster in range(len(part.centres)):
                    if (own := (nearest == cluster) & (heights > 0)).any():
                        a, b = builder.svm.fit(features, costs, high[own], heights[own], gates)
                        heights = heights - np.maximum(high @ a + b, 0)
                        neuron, b = next(unused), b + part.boost
                        loss += costs * np.maximum(features @ a.astype(features.dtype) + b, 0) ** 2
                        weight[neuron], bias[neuron], outgoing[:, neuron] = a, b, part.directions[number]
                        weight[neuron, gates] = -((high @ a).max() + b) / RAMP
            losses.append(loss)
        return network.with_parameters({hidden: (weight, bias), last: (outgoing, offset)}), losses

    def _needs(self, problem: Problem, part: _Part) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """The number of each direction, the points that need a move in it, and how far."""
        x = problem.goal.targets[part.owner].points.astype(self.network.working_type)
        points, z = Points(x, np.full(len(x), part.owner)), self.network(x)
        clauses, rows = np.nonzero(problem.constraints.reached(points, z) < 1)
        if len(rows):
            gradients, shortfalls = problem.constraints.linearise(points[rows], clauses, z[rows])
            slopes = gradients @ part.directions.T
            for number in range(len(part.directions)):
                if (own := (slopes.argmax(axis=1) == number) & (slopes[:, number] > 0) & (shortfalls > 0)).any():
                    yield number, x[rows[own]], shortfalls[own] / slopes[own, number]


def directions(on_outputs: np.ndarray) -> np.ndarray:
    """One direction that makes every atom less true, if there is one. Otherwise one for each atom."""
    atoms = on_outputs[on_outputs.any(axis=1)]
    direction = np.linalg.lstsq(atoms, np.ones(len(atoms)))[0]
    if (atoms @ direction).min() > 0.5:
        return direction[None]
    return np.unique(atoms / np.square(atoms).sum(axis=1, keepdims=True), axis=0)
