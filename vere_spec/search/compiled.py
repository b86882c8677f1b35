"""Branch and bound over the inputs or the neurons of a dense ReLU chain, with the compiled engine on every core."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from vere_spec.bounds.compiled.boxes import Boxes
from vere_spec.bounds.compiled.chain import is_chain, is_plain_chain
from vere_spec.bounds.compiled.lemmas import deep_layers, lemmas_for
from vere_spec.bounds.compiled.log import CASES, SPLIT
from vere_spec.bounds.compiled.native import RECORDED
from vere_spec.bounds.compiled.pool import pool_for
from vere_spec.bounds.compiled.searcher import MAX_QUOTA, MOST_COLUMNS, Branch, Lemma, Result
from vere_spec.bounds.compiled.state import OVERFLOW, TOO_LARGE, UNVISITED
from vere_spec.bounds.evidence import Evidence
from vere_spec.network.graph import Network
from vere_spec.network.rounding import Rounding
from vere_spec.operators import Dense, Relu
from vere_spec.search.branch_and_bound import BranchAndBound, Round
from vere_spec.search.proof import MAX_SPLIT_INPUTS, Obligation, ProvedRegion
from vere_spec.search.scheduler import pause, turn_deadline
from vere_spec.spec.region import Region

INSTRUCTIONS_PER_SECOND = 4e9
"""Turns the kernel's count of vector instructions into the scheduler's work."""
BATCH = 64
"""Boxes handed to the threads in one round. It is fixed, so that no result depends on the number of threads."""
MIN_QUOTA = 16
"""How many boxes a thread visits below one that it is handed, at first. The quota grows with the search."""
MAX_STUCK = 4096
"""How many boxes that rounding or overflow keeps from a proof are split further."""
STORED_BOUNDS = 2**23
"""How many bounds on neurons the open boxes store in all. The oldest boxes lose theirs."""
HUGE = 2**20
"""With more weights than this, the first box alone takes about a second."""
NEURON_BATCH, ROUND_SHARE = 4, 0.125
"""Neuron splitting's least batch. A batch grows to take this share of the work so far, and no subproblem gets more."""
FIRST_REVIEW, REVIEW_SHARE = 0.25, 0.2
"""Neuron splitting first looks at its pace after this much work, and after a new start with this share more."""
TIGHTENING = 2.0
"""The work for lemmas, as a multiple of all work before them."""
MOST_ATOMS = 256
"""Of a clause whose neurons are split, with the input constraints. `Rounding.own` covers a sum of that many."""


def applies(network: Network, region: Region) -> bool:
    return _suits(network, region) and len(region.free) <= MAX_SPLIT_INPUTS


def is_huge(network: Network) -> bool:
    return sum(node.operator.weight.size for node in network.nodes if isinstance(node.operator, Dense)) > HUGE


def _suits(network: Network, region: Region) -> bool:
    """A huge chain is left to the batched engine's intervals if the signs of its last layer settle the matter."""
    if is_huge(network) and network.ends_behind_relu:
        (weight, bias), condition = network.parameters(len(network.nodes) - 1), region.condition
        false = (condition.on_outputs @ weight >= 0).all(axis=1) & (condition.on_outputs @ bias + condition.offset > 0)
        if condition.on_inputs is None and all(false[clause].any() for clause in condition.clauses):
            return False
    return is_chain(network)


def splits_neurons(network: Network, region: Region) -> bool:
    """Whether `CompiledNeuronSplitting` is worth a try. It gives up at once if too many neurons are unstable."""
    atoms = max(map(len, region.condition.clauses)) + len(region.limits)
    return len(region.free) < MOST_COLUMNS and atoms <= MOST_ATOMS and _suits(network, region)


def always_splits_neurons(network: Network, region: Region) -> bool:
    """Whether it has room even if every neuron is unstable."""
    neurons = sum(node.size for node in network.nodes[1:] if isinstance(node.operator, Relu))
    return splits_neurons(network, region) and len(region.free) + neurons < MOST_COLUMNS


class CompiledSplitting(BranchAndBound):
    """The kernel searches depth first below each box of a batch, and hands back what it leaves open or is stuck on.

    It is stuck on a box that may overflow, or that holds a point whose margin is below `margin` or the rounding error.
    """

    margin = 0.0
    _kind = "inputs"

    def __init__(self, network: Network, obligation: Obligation) -> None:
        super().__init__(obligation)
        region, rounding = obligation.region, Rounding.of(network, obligation.settings.arithmetic)
        records = obligation.settings.certify and is_plain_chain(network)
        self._evidence = Evidence() if records else None
        self._pool = pool_for(network, region, rounding, RECORDED * records + self._kind)
        self._corner, upper = rounding.box(region.lower, region.upper)
        self._free = self._pool.problem.chain.free
        self.open = Boxes.one(self._corner[self._free], upper[self._free])
        self._widths = np.maximum(self.open.upper[0] - self.open.lower[0], 1e-300)
        self._visited = self._stuck = 0

    def __len__(self) -> int:
        return len(self.open)

    @property
    def share(self) -> float:
        return 1 - self._volume(self.open)

    def evidence(self) -> Evidence | None:
        return self._evidence

    @np.errstate(invalid="ignore")  # a box may be too wide for the model's type
    def _volume(self, boxes: Boxes) -> float:
        """As a share of the region's."""
        return min(1.0, float(((boxes.upper - boxes.lower) / self._widths).prod(axis=1).sum()))

    def inputs(self, free: np.ndarray) -> np.ndarray:
        """Whole inputs, from values of the free ones."""
        x = np.tile(self._corner, (len(free), 1))
        x[:, self._free] = free
        return x

    def _take_batch(self, count: int) -> Boxes:
        """The boxes with the lowest margins among the newest, which keeps the number of open boxes small."""
        recent = self.open[-16 * count :]
        order = np.argsort(recent.margins, kind="stable")
        self.open = self.open[: -len(recent)] + recent[order[: count - 1 : -1]]
        return recent[order[:count]]

    def _run(self, batch: Boxes, quota: int) -> dict[int, Result]:
        """A result for each box, by its place, unless time runs out."""
        results, budget = dict[int, Result](), self.obligation.budget
        while len(results) < len(batch) and not budget.spent:
            pause()
            results |= self._pool.run(batch, results.keys(), quota, self.margin, budget, turn_deadline())
        self._charge(sum(result.work for result in results.values()) / INSTRUCTIONS_PER_SECOND)
        if self._evidence:
            for i in sorted(results):
                self._record(self._evidence, results[i], batch.nodes[i])
        return results

    def _record(self, evidence: Evidence, result: Result, node: int) -> None:
        """Hang what a search recorded below `node`, and give the boxes that it returned their nodes there."""
        nodes = np.arange(-1, result.nodes - 1) + evidence.new_nodes(result.nodes - 1)
        nodes[0] = node
        evidence.add(result.tables, nodes)
        result.returned.nodes[:] = nodes[result.returned.nodes]

    def _bound_and_branch(self) -> Round:
        return self._search_below(self._take_batch(BATCH), min(MAX_QUOTA, max(MIN_QUOTA, self._visited // 2)))

    def _search_below(self, batch: Boxes, quota: int) -> Round:
        results = self._run(batch, quota)
        done = [results[i] for i in sorted(results)]
        returned = Boxes.joined([batch[:0], *(result.returned for result in done)])
        skipped = batch[np.array([i not in results for i in range(len(batch))])]
        self.open = Boxes.joined([self.open, skipped, returned[returned.reasons == UNVISITED]])
        self._save_memory()
        visited = sum(result.visited for result in done)
        self._visited += visited
        if len(stuck := returned[returned.reasons != UNVISITED]):
            self._handle_stuck(stuck)
            return Round(visited, self.inputs(stuck.points[np.argsort(stuck.margins)[:MAX_QUOTA]]), True)
        worst = [result.worst[2:] for result in done if np.isfinite(result.worst[0])]
        return Round(visited, self.inputs(np.array(worst).reshape(-1, len(self._free))), False)

    def _save_memory(self) -> None:
        self.open.bounds[: -max(BATCH, STORED_BOUNDS // (2 * self._pool.problem.start[-1]))] = None

    @np.errstate(invalid="ignore", over="ignore")
    def _handle_stuck(self, boxes: Boxes) -> None:
        """Halve each across its widest input: halves have smaller rounding errors, and may show a hidden witness."""
        widths = (boxes.upper - boxes.lower) / self._widths
        wide = widths.max(axis=1) > 1e-9
        left, right, at = boxes[wide], boxes[wide], (np.arange(wide.sum()), widths.argmax(axis=1)[wide])
        left.upper[at] = right.lower[at] = 0.5 * (left.lower[at] + left.upper[at])
        if evidence := self._evidence:
            halves = evidence.new_nodes(2 * len(left)) + np.arange(2 * len(left)).reshape(2, -1)
            for node, row, cut in zip(
                left.nodes, np.column_stack([self._free[at[1]], *halves]), left.upper[at], strict=True
            ):
                evidence.step(node, SPLIT, 1, splits=row[None], cuts=cut[None])
            left.nodes[:], right.nodes[:] = halves
        self.open += left + right
        self._stuck += len(boxes)
        if not wide.all() or self._stuck > MAX_STUCK:
            self._give_up("overflow" if (boxes.reasons == OVERFLOW).any() else "rounding", self._stuck > MAX_STUCK)


class CompiledNeuronSplitting(CompiledSplitting):
    """The kernel splits neurons and whole inputs, over a linear program. Each clause has a tree of its own.

    Where that is slow, it proves lemmas: tighter bounds on the deep neurons, each by a tree of its own. Then it starts
    again with those.
    """

    _kind = "neurons"
    splits_whole_inputs = True

    def __init__(self, network: Network, obligation: Obligation) -> None:
        super().__init__(network, obligation)
        self._root, self._clauses = self.open, len(self._pool.problem.chain.clauses)
        self._bounds = np.outer([-np.inf, np.inf], np.ones(self._pool.problem.start[-1]))
        """[2, neurons], which hold throughout the region."""
        self._tightening: Iterator[Round] = iter(())
        self._batch = NEURON_BATCH
        self._cases: dict[int, int] = {}
        """For the record: the node of each clause's latest tree."""
        self._start(range(self._clauses))

    def evidence(self) -> Evidence | None:
        """The clauses' trees come last, since no lemma can harm a proof that was found without it."""
        if self._evidence and self._cases:
            self._evidence.step(0, CASES, len(self._cases), cases=np.array(list(self._cases.items())))
            self._cases = {}
        return self._evidence

    def _start(self, clauses: Sequence[int]) -> None:
        self.open = self._root[np.zeros(len(clauses), int)]
        self.open.bounds[:] = [Branch(clause, 1 / self._clauses, self._bounds) for clause in clauses]
        if self._evidence:
            self.open.nodes[:] = self._evidence.new_nodes(len(clauses)) + np.arange(len(clauses))
            self._cases |= zip(clauses, self.open.nodes.tolist(), strict=True)
        self._started, self._reviewed = self.work, (self.work, self._volume(self.open))
        self._next_review = max(FIRST_REVIEW, (1 + REVIEW_SHARE) * self.work)

    def _bound_and_branch(self) -> Round:
        if self.work >= self._next_review:
            self._review()
        if found := next(self._tightening, None):
            return found
        batch, before, work = self._take_batch(self._batch), self.work, ROUND_SHARE * max(self.work, FIRST_REVIEW)
        found = self._search_below(batch, int(work * INSTRUCTIONS_PER_SECOND))
        fitting = work * len(batch) / max(self.work - before, 1e-9)
        self._batch = int(np.clip(fitting, NEURON_BATCH, min(BATCH, 2 * self._batch)))
        return found

    def _review(self) -> None:
        """Tighten, if at its latest pace the search would take longer than that."""
        (work, before), left, price = self._reviewed, self._volume(self.open), TIGHTENING * self.work
        self._reviewed, self._next_review = (self.work, left), 2 * self.work - self._started
        is_slow = left * (self.work - work) > price * (before - left)
        if is_slow and not self.obstacle and deep_layers(self._pool.problem):
            self._tightening, self._next_review = self._tighten(price), math.inf

    def _tighten(self, work: float) -> Iterator[Round]:
        """Tighten each deep layer's bounds in turn by searches of their own, and start the open clauses again."""
        problem, end = self._pool.problem, self.work + work
        layers = deep_layers(problem)
        yield self._prove_lemmas([Lemma(1, problem.start[1], 0, self._bounds)])  # for CROWN's bounds
        for place, layer in enumerate(layers):
            share = max(end - self.work, 0.0) / (len(layers) - place)
            lemmas = lemmas_for(problem, layer, self._bounds, share * INSTRUCTIONS_PER_SECOND)
            for first in range(0, len(lemmas), BATCH // 4):
                yield self._prove_lemmas(lemmas[first : first + BATCH // 4])
        self._start(sorted({branch.clause for branch in self.open.bounds}))

    def _prove_lemmas(self, lemmas: list[Lemma]) -> Round:
        batch = self._root[np.zeros(len(lemmas), int)]
        batch.bounds[:] = lemmas
        if evidence := self._evidence:  # each is the lower half of a cut beyond the box, so that they run side by side
            batch.nodes[:], beyond = evidence.new_nodes(2 * len(batch)) + np.arange(2 * len(batch)).reshape(2, -1)
            splits, cuts = np.column_stack([0 * beyond, batch.nodes, beyond]), np.full(len(batch), np.finfo(float).max)
            evidence.step(0, SPLIT, len(batch), splits=splits, cuts=cuts)
        for result in self._run(batch, MIN_QUOTA).values():
            for lower, upper in result.returned.bounds:
                self._bounds = np.array([np.maximum(self._bounds[0], lower), np.minimum(self._bounds[1], upper)])
        return Round(len(lemmas), self.inputs(batch.points[:0]), False)

    def _volume(self, boxes: Boxes) -> float:
        return min(1.0, sum(branch.share for branch in boxes.bounds))

    def _save_memory(self) -> None:
        """The bounds hold the splits, so they stay."""

    def _handle_stuck(self, boxes: Boxes) -> None:
        """Another engine may do better: smaller boxes have smaller values and rounding errors."""
        self.obstacle_is_final = False
        if (boxes.reasons == OVERFLOW).any() or (boxes.reasons == TOO_LARGE).any():
            self._give_up("overflow" if (boxes.reasons == OVERFLOW).any() else "undecided", at_once=True)
        else:
            self._give_up("rounding")


class MarginSearch(CompiledSplitting):
    """For a repair: it sets aside the boxes that it is stuck on, to show where a candidate falls short of a margin.

    Given the search of an `earlier` candidate, it looks only at what that one did not prove. That proves nothing.
    """

    def __init__(
        self, network: Network, obligation: Obligation, margin: float = 0.0, earlier: MarginSearch | None = None
    ) -> None:
        super().__init__(network, obligation)
        self.margin, self.failed = margin, self.open[:0]
        self._network, self._is_whole = network, earlier is None
        if earlier is not None:  # bounds on the layers in front of the first changed one still hold
            left, shared = earlier.open + earlier.failed, self._pool.problem.shared_neurons(earlier._pool.problem)
            bounds = (known if known is None else known[:, :shared] for known in left.bounds)
            self.open = replace(left, bounds=np.fromiter(bounds, object))

    @property
    def share(self) -> float:
        return 1 - self._volume(self.open + self.failed)

    @property
    def root_work(self) -> float:
        """About the work of a box in which every neuron is unstable."""
        return self._pool.problem.root_work / INSTRUCTIONS_PER_SECOND

    @property
    def proved_region(self) -> ProvedRegion | None:
        if not self._is_whole or self.proof.status != "proved":
            return None
        settings = self.obligation.settings
        evidence = self.evidence() if settings.certify else None
        return ProvedRegion(self._network, self.obligation.region, settings.arithmetic, evidence)

    def _handle_stuck(self, boxes: Boxes) -> None:
        self.failed += boxes
        self._give_up("rounding")


class NeuronMarginSearch(MarginSearch, CompiledNeuronSplitting):
    """The same by splitting neurons. Its bounds depend on every layer, so it starts afresh for each candidate."""

    def __init__(
        self, network: Network, obligation: Obligation, margin: float = 0.0, earlier: MarginSearch | None = None
    ) -> None:
        super().__init__(network, obligation, margin)
