"""Branch and bound on the derivative in one input, over the ReLUs' signs and the inputs."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.alpha_beta import Duals, by_step, certify, joined, optimise
from vere_spec.bounds.batched.branching import input_scores
from vere_spec.bounds.batched.changes import derivatives, moving_entries
from vere_spec.bounds.batched.circuit import Assembly, Step
from vere_spec.bounds.batched.cones import Cone, ProductRule
from vere_spec.bounds.batched.crown import Objective, Propagated, Relaxed, finite_or_lowest, propagate
from vere_spec.bounds.batched.linear import Matrix
from vere_spec.network.graph import Network
from vere_spec.network.rounding import Rounding
from vere_spec.operators import Relu
from vere_spec.search.batched.domains import Domains, Stack, end_to_end
from vere_spec.search.batched.input_splitting import FEW_NEURONS, NARROWEST
from vere_spec.search.batched.leaves import solve_leaf
from vere_spec.search.batched.meter import Meter
from vere_spec.search.batched.splitting import ATTACKED, STEPS
from vere_spec.search.branch_and_bound import BranchAndBound, Round
from vere_spec.search.proof import MAX_SPLIT_INPUTS, Obligation, Proof
from vere_spec.search.scheduler import Task, take_turns
from vere_spec.spec.region import Region
from vere_spec.spec.sampling import pull_inside

EVEN_INPUTS = 6
"""With this many free inputs, splitting them and splitting neurons get the same time."""
FLAG_WEIGHT = 4
"""On the score of an input with two values. Its split leaves no width, where another input's leaves half."""
MET = 1e-9
"""A constraint that stays below this in a whole box is not used to show that the box is empty."""
SLIVER_SHARE = 1 / 64
"""Of the fall that is still allowed: what each domain that is too thin to matter may use."""


def prove_slopes(network: Network, varied: int, obligation: Obligation) -> Proof:
    """Refute the region's condition for the exact outputs' change along any line on which only `varied` rises.

    Each atom `on_outputs @ change + offset <= 0` is a clause of its own, and has a positive offset.
    """
    assembly, region = Assembly(network, Rounding.of(network, "real"), obligation.settings.device), obligation.region
    root, _, in_range = propagate(assembly.circuit(), {0: assembly.box(region.lower, region.upper)}, Meter().crown)
    if not in_range:
        return Proof("overflow")
    search, free = partial(SlopeSplitting, network, varied, _with_constraints(assembly, root, region)), len(region.free)
    tasks = [Task(search(obligation, False).run)]
    if free <= MAX_SPLIT_INPUTS and any(isinstance(each, Relu) for each in root.circuit.activations.values()):
        tasks.append(Task(search(obligation, True).run, weight=(EVEN_INPUTS / free) ** 2))
    return take_turns(tasks)


def _with_constraints(assembly: Assembly, root: Relaxed, region: Region) -> Relaxed:
    """With these outputs: the atoms without their offsets, the region's constraints, and each neuron and its negative.

    The neurons are scaled to a range of one.
    """
    rows, limits = region.condition.on_outputs, len(region.limits)
    blocks = np.pad(rows, [(0, limits), (0, 0)]), np.pad(region.normals, [(len(rows), 0), (0, 0)])
    bias = assembly.tensor(np.pad(-region.limits, (len(rows), 0)))
    layer = Matrix(weights=tuple(map(assembly.tensor, blocks)), bias=bias)
    parts = [assembly.add(Step(layer, (assembly.output, 0), len(bias)))]
    if sources := [root.circuit.steps[i].inputs[0] for i in root.relaxations]:
        widths = joined(root, lambda part: part.upper - part.lower).clamp(min=1e-100).ravel().numpy(force=True)
        twice = assembly.gather(np.tile(np.arange(len(widths)), 2), *sources)
        parts.append(assembly.diagonal(np.concatenate([1 / widths, -1 / widths]), np.zeros(2 * len(widths)), twice))
    assembly.settle(assembly.gather(np.arange(sum(map(assembly.size, parts))), *parts), 0, shared=False)
    return propagate(assembly.circuit(), root.spans, None).relaxed


class SlopeSplitting(BranchAndBound):
    """A domain is closed if its derivatives are high enough, or if no input has its neurons' signs.

    Half of each atom's offset is spread over the input's range. The other half is for slivers: where kinks coincide,
    a pattern of signs holds at a single point of a line, and its slope means nothing.
    """

    splits_whole_inputs = True

    def __init__(self, network: Network, varied: int, root: Relaxed, obligation: Obligation, by_inputs: bool) -> None:
        super().__init__(obligation)
        region, self._circuit = obligation.region, root.circuit
        self._network, self._varied, self._by_inputs, self._root = network, varied, by_inputs, root
        self._steps, self._moving = [0, *root.relaxations], moving_entries(root, (varied,))
        self._atoms, self._free = len(region.condition.offset), (root.radius > 0).ravel().nonzero()[:, 0]
        self._spare = float(region.condition.offset.min()) / 2
        self._least = -self._spare / max((region.upper - region.lower)[varied], 1e-300)
        relus = [isinstance(each, Relu) for each in root.circuit.activations.values()]
        flags = iter(relus)
        self._is_kinked = joined(root, lambda part: (part.gap > 0) & next(flags)).bool()
        """[1, 1, neurons]: the ReLUs that are unstable at the root."""
        self._has_convex_leaves = relus == sorted(relus, reverse=True)
        lower, upper = end_to_end(root.spans, self._steps)
        one, weights = lower.new_ones(1), lower.new_zeros(1, 1, root.circuit.steps[-1].size)
        whole = one.long()
        roots = Domains(whole, one, -one, one, lower, upper, lower[..., :0], weights, -whole, 0 * one, whole)
        self._stack = Stack(roots, torch.ones_like(lower.ravel(), dtype=torch.bool))

    def __len__(self) -> int:
        return len(self._stack)

    @property
    def share(self) -> float:
        return 0.0 if self.obstacle else 1 - self._stack.share

    def _bound_and_branch(self) -> Round:
        meter, circuit = Meter(self._charge), self._circuit
        domains = self._stack.pop(min(256, max(2, circuit.capacity(circuit.last) // 16)))
        count = domains.size
        relaxed, outputs, _ = propagate(circuit, domains.spans(circuit, self._steps), meter.crown)
        lower, upper = end_to_end(relaxed.spans, self._steps)
        slopes = derivatives(relaxed, self._moving, meter.crown)
        bound, losses = self._least_slopes(slopes, meter)
        domains = domains._replace(lower=lower, upper=upper, bound=bound)
        left = (~(bound > self._least) & ~(lower > upper).any(-1)[:, 0]).nonzero()[:, 0]
        left = left[~self._are_empty(domains, relaxed, outputs[1] > MET, left, meter)]
        left = left[bound[left].argsort(descending=True, stable=True)]

        unstable = (self._is_kinked & (joined(relaxed, lambda part: part.gap) > 0)).expand(count, 1, -1)
        points = torch.lerp(relaxed.lower, relaxed.upper, math.sqrt(2) - 1)[:, 0]  # unlike the centre, on no kink
        is_done = torch.zeros_like(bound, dtype=torch.bool)
        for leaf in left[~unstable[left, 0].any(-1), None].flip(0):
            is_done[leaf], points[leaf] = self._solve(domains.take(leaf), slopes.outputs[0][leaf], meter)
        if not len(left := left[~is_done[left]]):
            return Round(count, np.zeros((0, points.shape[1])), False)
        x = pull_inside(self.obligation.region, points[left].numpy(force=True))
        found = self._slopes_at(x)
        if (found <= self._least).any() or not slopes.in_range[left].all():
            self._give_up("undecided", at_once=True)
        else:
            self._branch(domains.take(left), relaxed.boxes(left), losses[left], unstable[left], points[left])
        return Round(count, x[np.argsort(found)[:ATTACKED]], bool(self.obstacle))

    def _least_slopes(self, slopes: Propagated, meter: Meter) -> tuple[Tensor, Tensor]:
        """The least derivative of any atom, [boxes], and what each neuron's range of slopes costs that bound.

        The lower bound takes a neuron that raises the derivative to be off, and so ignores all that feeds it. The upper
        bound's coefficients show what those could add.
        """
        tangent, last = slopes.relaxed, self._circuit.last
        meter(self._circuit.effort(last, 8 * self._atoms * len(tangent.lower)))
        trace = tangent.backward(tangent.neurons(last, torch.arange(self._atoms, device=tangent.lower.device)))
        bounds = torch.maximum(trace.bound[:, : self._atoms], finite_or_lowest(slopes.outputs[0][:, 0, : self._atoms]))
        is_open = (bounds <= self._least).repeat(1, 2)[..., None]
        losses = [tangent.lower[..., :0]]
        for i, part in tangent.relaxations.items():
            layer, size = tangent.circuit.activations[i], torch.maximum(-part.lower, part.upper)
            rows = (trace.coefficients[i].abs() * is_open).sum(1, keepdim=True)
            if isinstance(layer, ProductRule):
                losses.append(layer.radius * layer.gradient(rows, size))
            elif isinstance(layer, Cone):
                losses.append(rows * size * (layer.most - layer.least))
        return torch.where(slopes.in_range, bounds.amin(1), -math.inf), torch.cat(losses, -1).nan_to_num(0)

    def _allowed(self, domains: Domains) -> Tensor:
        """[domains, 1, outputs]: one for each output that is at most zero, by the region or by a split."""
        inputs, allowed = self._root.lower.shape[-1], torch.ones_like(domains.weights)
        sides = [self._is_kinked & (end[..., inputs:] == 0) for end in (domains.upper, domains.lower)]
        allowed[..., : self._atoms] = 0
        allowed[..., allowed.shape[-1] - 2 * sides[0].shape[-1] :] = torch.cat(sides, -1)
        return allowed

    def _are_empty(self, domains: Domains, relaxed: Relaxed, may_fail: Tensor, chosen: Tensor, meter: Meter) -> Tensor:
        """[chosen]: whether a mixture of the domain's constraints is positive. Its weights are kept for the halves."""
        allowed, is_empty = (self._allowed(domains) * may_fail)[chosen], torch.zeros_like(chosen, dtype=torch.bool)
        if len(tried := allowed.any(-1)[:, 0].nonzero()[:, 0]):
            chosen, allowed = chosen[tried], allowed[tried]
            exact, weights = relaxed.boxes(chosen), (domains.weights[chosen] + 0.5 / allowed.sum(-1, True)) * allowed
            start = Duals(joined(exact, lambda part: part.start), weights / weights.sum(-1, True))
            found = optimise(exact, Objective({}), start, STEPS, meter, allowed)
            assert found.best.weights is not None
            domains.weights[chosen] = weights = found.best.weights.nan_to_num(0) * allowed
            is_empty[tried] = certify(exact, Objective({}), Duals(found.best.neurons, weights)).bound[:, 0] > 0
        return is_empty

    def _solve(self, leaf: Domains, slopes: Tensor, meter: Meter) -> tuple[bool, Tensor]:
        """Whether a domain with no unstable ReLU is empty or a sliver, and its innermost point.

        `slopes` are lower bounds on the derivatives of the outputs. In a sliver, no line runs far enough to fall by
        its share: wherever the constraints hold, one of them fails that much further on.
        """
        spans, allowed = leaf.spans(self._circuit, self._steps), self._allowed(leaf)
        lower, upper = spans[0]
        if not allowed.any():
            return False, torch.lerp(lower, upper, math.sqrt(2) - 1)[0]
        meter(100 * self._circuit.effort(self._circuit.last, 1))
        solve = partial(solve_leaf, allowed=allowed, meter=meter, seconds=self.obligation.budget.seconds_left)
        is_empty, point = solve(propagate(self._circuit, spans, None).relaxed)
        if is_empty or not self._has_convex_leaves:
            return is_empty, point
        length = SLIVER_SHARE * self._spare / -float(leaf.bound)
        spans[0] = lower, torch.maximum(lower, upper - length * self._moving[0])
        shorter = propagate(self._circuit, spans, None).relaxed
        errors = {self._circuit.last: shorter.errors[self._circuit.last] - length * slopes.clamp(min=0)}
        if is_sliver := solve(replace(shorter, errors=shorter.errors | errors))[0]:
            self._spare *= 1 - SLIVER_SHARE
        return is_sliver, point

    def _slopes_at(self, x: np.ndarray) -> np.ndarray:
        """[points]: the least derivative of an atom; infinite outside the region."""
        region, values = self.obligation.region, self._network.trace(x)
        rows = (np.tile(row, (len(x), 1)) for row in region.condition.on_outputs)
        found = np.min([self._network.gradients(values, at_end)[0][:, self._varied] for at_end in rows], axis=0)
        return np.where(region.contains(x), found, np.inf)

    def _branch(self, domains: Domains, relaxed: Relaxed, losses: Tensor, unstable: Tensor, points: Tensor) -> None:
        """Split the ReLU that costs most at zero, or the input that costs most in the middle.

        Where nothing costs anything, the domain's point may lie between whole numbers, and such an input is split.
        """
        inputs, rows = points.shape[-1], torch.arange(domains.size, device=points.device)
        is_whole = points.new_tensor(np.isin(np.arange(inputs), self.obligation.region.whole)) > 0
        between, index = ((points - points.round()).abs() * is_whole / (1 + relaxed.radius[:, 0])).max(-1)
        by_cost = (between <= 0) | losses[:, 0].any(-1)
        is_flag = (is_whole & (relaxed.radius[:, 0] <= 0.5))[:, self._free]
        scores = input_scores(relaxed, by_step(relaxed, losses), self._free).nan_to_num(0)
        index = torch.where(by_cost, self._free[torch.where(is_flag, FLAG_WEIGHT * scores, scores).argmax(-1)], index)
        count = (unstable & (losses > 0))[:, 0].sum(-1)
        by_neuron = unstable[:, 0].any(-1) & (count <= FEW_NEURONS if self._by_inputs else True)
        lower, upper = relaxed.lower[rows, 0, index], relaxed.upper[rows, 0, index]
        if ((upper - lower <= NARROWEST * self._root.radius[0, 0, index]) & ~by_neuron).any():
            self._give_up("undecided", at_once=True)
        is_whole, middle = is_whole[index] & ~by_neuron, torch.where(by_neuron, 0, (lower + upper) / 2)
        if by_neuron.any():
            index = torch.where(by_neuron, inputs + torch.where(unstable, losses, -1).argmax(-1)[:, 0], index)
        halves = domains.halves(index, torch.where(is_whole, middle.floor(), middle))
        halves.lower[2 * rows + 1, 0, index] += is_whole
        self._stack.push(halves)
