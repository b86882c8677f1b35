"""Replaying a proof's tree, many nodes at a time.

A *domain* has bounds on every variable, and a set of open clauses. It holds each execution that reaches its node and
makes a clause true, and that clause is open. Every step narrows a domain and keeps that so. If the root's domain ends
empty, no execution makes a clause true.

A domain is one row of lower bounds: on the variables, on their negatives, and on a flag for each clause that is 1 once
it is closed. So narrowing takes a maximum, and the hull of several domains is their minimum. Beside it lies a row of
bounds on the variables' rounding errors.
"""

import numpy as np

from vere_spec.audit.certificate import CASES, INTERVALS, NO_TARGET, PASS, SPLIT, Proof
from vere_spec.audit.files import require
from vere_spec.audit.model import Model
from vere_spec.audit.network import NEGLIGIBLE, Rounding

DEEPEST = 300
DOMAIN_BATCH, PASS_BATCH = 2**19, 2**16
"""About how many numbers the arrays of one batch hold."""


def ragged(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For lists of these lengths, laid end to end: each item's list, and its place there."""
    return np.repeat(np.arange(len(counts)), counts), np.arange(counts.sum()) - np.repeat(
        counts.cumsum() - counts, counts
    )


def batches(count: int, size: int) -> list[slice]:
    return [slice(first, first + max(1, size)) for first in range(0, count, max(1, size))]


class Replay:
    def __init__(self, model: Model, proof: Proof, arithmetic: str) -> None:
        self.model, self.proof, self.size, self.last = model, proof, model.variables, len(model.layers)
        numbers = sum(node.size for node in model.nodes) + len(proof.atoms)
        self.rounding = Rounding(None if arithmetic == "real" else model.kind, numbers)
        self.spans = [slice(*model.start[k : k + 2]) for k in range(self.last + 1)]
        self.floor = np.zeros(self.size)
        """A variable's activated value is the greater of itself and this."""
        self.floor[self.spans[0]] = self.floor[self.spans[-1]] = -np.inf
        self.order = np.argsort(proof.steps[:, 0], kind="stable")
        self.nodes = proof.steps[self.order, 0]

    @np.errstate(all="ignore")
    def failure(self) -> str | None:
        """Why the proof does not stand; None if it does."""
        proof, size, (_, kind, count, *_) = self.proof, self.size, self.proof.steps.T
        limits = (proof.columns, size), (proof.splits[:, 0], size), (proof.passes[:, 0], 2 * size)
        limits += (proof.entries, size + len(proof.atoms)), (count[kind == INTERVALS], self.last + 1)  # type: ignore[assignment]
        if any((index >= limit).any() for index, limit in limits) or not count[kind == INTERVALS].all():
            return "it is for a model of another shape"
        self._schedule()
        bounds, errors, root = (
            np.full((1, 2 * size + len(proof.clauses)), -np.inf),
            np.zeros((1, size)),
            np.zeros(1, int),
        )
        lower, upper = self.rounding.cast(proof.box)
        bounds[0, : len(lower)], bounds[0, size : size + len(lower)], bounds[0, 2 * size :] = lower, -upper, 0
        for layer in self.model.layers:
            self._intervals(bounds, errors, root, layer)
        if not (np.isfinite(bounds).all() and np.isfinite(errors).all()):
            return "intervals do not rule out an overflow"
        self._run(bounds, errors, root, 0)
        return None if bounds[0, -1] > 1 else f"its clause {bounds[0, 2 * size :].argmin()} is not refuted"

    def _schedule(self) -> None:
        """Find the last layer that each step needs, and an order that brings the steps of many nodes together."""
        proof, (_, kind, count, *_), (target, _, _, entries) = self.proof, self.proof.steps.T, self.proof.passes.T
        highest, variables = np.where(target == NO_TARGET, 0, target % self.size), np.zeros(len(kind), int)
        np.maximum.at(highest, ragged(entries)[0], proof.entries.astype(int))
        np.maximum.at(variables, np.repeat(np.flatnonzero(kind == PASS), count[kind == PASS]), highest)
        self.top = np.where(kind == INTERVALS, count, np.searchsorted(self.model.start[1:-1], variables, "right"))
        self.turn = np.select([kind == CASES, kind == SPLIT], [2**40, 2**41], 2 * self.top + kind)

    def _run(self, bounds: np.ndarray, errors: np.ndarray, nodes: np.ndarray, depth: int) -> None:
        """Narrow each node's domain by its steps. An empty one ends with all its bounds infinite."""
        require(depth <= DEEPEST, f"the certificate's tree is deeper than the limit of {DEEPEST}")
        proof, size = self.proof, self.size
        at, end = np.searchsorted(self.nodes, nodes), np.searchsorted(self.nodes, nodes, "right")
        while len(live := np.flatnonzero((at < end) & (bounds[:, 2 * size :] == 0).any(axis=1))):
            steps = self.order[at[live]]
            is_next = self.turn[steps] == self.turn[steps].min()
            live, steps, kind = live[is_next], steps[is_next], proof.steps[steps[is_next][0], 1]
            at[live] += 1
            if kind == INTERVALS:
                self._intervals(bounds, errors, live, self.top[steps[0]])
                continue
            which, place = ragged(proof.steps[steps, 2])
            owners, steps, rows = live[which], steps[which], proof.first_row[steps][which] + place
            if kind == PASS:
                for part in batches(len(rows), max(16, PASS_BATCH // size)):
                    self._passes(bounds, errors, owners[part], steps[part], rows[part])
            else:
                (self._splits if kind == SPLIT else self._cases)(bounds, errors, owners, rows, depth + 1)
        is_crossed = (bounds[:, :size] > -bounds[:, size : 2 * size]).any(axis=1)
        bounds[is_crossed | (bounds[:, 2 * size :] > 0).all(axis=1)] = np.inf

    def _splits(self, bounds: np.ndarray, errors: np.ndarray, owners: np.ndarray, rows: np.ndarray, depth: int) -> None:
        for part in batches(len(rows), DOMAIN_BATCH // bounds.shape[1] // (2 + depth // 16)):
            (variables, below, above), cuts = self.proof.splits[rows[part]].T, self.proof.cuts[rows[part]]
            parents = np.tile(owners[part], 2)
            halves, at = bounds[parents], (np.arange(len(parents)), np.append(self.size + variables, variables))
            halves[at] = np.maximum(halves[at], np.append(-cuts, cuts))
            self._run(halves, errors[parents], np.append(below, above), depth)
            for owner, hull in zip(owners[part], np.minimum(*np.split(halves, 2)), strict=True):
                np.maximum(bounds[owner], hull, out=bounds[owner])

    def _cases(self, bounds: np.ndarray, errors: np.ndarray, owners: np.ndarray, rows: np.ndarray, depth: int) -> None:
        (clauses, nodes), flags = self.proof.cases[rows].T, 2 * self.size
        hulls = bounds.copy()  # at first, what is left to the clauses that have no case
        hulls[owners, flags + clauses] = 1
        hulls[(hulls[:, flags:] > 0).all(axis=1)] = np.inf
        for part in batches(len(rows), DOMAIN_BATCH // bounds.shape[1] // (1 + depth // 16)):
            cases = bounds[owners[part]]
            cases[:, flags:][np.arange(len(self.proof.clauses)) != clauses[part, None]] = 1
            self._run(cases, errors[owners[part]], nodes[part], depth)
            for owner, case in zip(owners[part], cases, strict=True):
                np.minimum(hulls[owner], case, out=hulls[owner])
        bounds[:] = hulls

    def _intervals(self, bounds: np.ndarray, errors: np.ndarray, owners: np.ndarray, number: int) -> None:
        layer, span, lower, negated = self.model.layers[number], self.spans[number], bounds, bounds[:, self.size :]
        lows = {k: np.maximum(lower[owners, self.spans[k]], self.floor[self.spans[k]]) for k in layer.sources}
        highs = {k: np.maximum(-negated[owners, self.spans[k]], self.floor[self.spans[k]]) for k in layer.sources}
        centre, radius, errors[owners, span] = layer.interval(lows, highs, self.rounding)
        lower[owners, span] = np.fmax(lower[owners, span], centre - radius)
        negated[owners, span] = np.fmax(negated[owners, span], -centre - radius)

    def _hints(self, is_on: np.ndarray, steps: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each row: its slopes where a coefficient is positive and where not, multipliers, and atoms' weights."""
        proof, (count, end), (first, width, upper) = self.proof, is_on.shape, self.proof.steps[steps, 3:].T
        below, above, multipliers = np.zeros((3, count, end + 1))  # the last column takes what is out of reach
        below[:, :end] = above[:, :end] = is_on
        row, place = ragged(width)
        at = row * (end + 1) + np.minimum(proof.columns[first[row] + place].astype(int), end)
        below.ravel()[at] = proof.slopes_at(proof.passes[rows, 2][row], place)
        above.ravel()[at] = proof.slopes_at(upper[row], place)
        row, place = ragged(proof.passes[rows, 3])
        entries = proof.first_entry[rows][row] + place
        named, (slope, multiplier) = proof.entries[entries].astype(int), proof.values[entries].T
        at, weights, is_atom = (
            row * (end + 1) + np.minimum(named, end),
            np.zeros((count, len(proof.atoms))),
            named >= self.size,
        )
        below.ravel()[at], above.ravel()[at], multipliers.ravel()[at] = slope, slope, multiplier
        weights[row[is_atom], named[is_atom] - self.size] = np.maximum(multiplier[is_atom], 0)
        return below, above, multipliers, weights

    def _passes(
        self, bounds: np.ndarray, errors: np.ndarray, owners: np.ndarray, steps: np.ndarray, rows: np.ndarray
    ) -> None:
        """Lagrangian bounds (Dvijotham et al., UAI 2018), of which CROWN's and beta-CROWN's are special cases.

        The model computes each layer as `z = affine(h) + e`, so `c @ (affine(h) + e - z)` is zero whatever `c` is. Add
        that for each layer to the target, and add the weighted atoms, which are at most zero. Sorted by variable, each
        term is `a * activated(z) - c * z`, which is least at an end of its bounds or at zero.
        """
        proof, size, spans, own, top = self.proof, self.size, self.spans, self.rounding.own, self.top[steps[0]]
        (target, stop, _, _), end, inputs = proof.passes[rows].T, spans[top].stop, spans[0]
        lower, upper, floor = bounds[owners, :end], -bounds[owners, size : size + end], self.floor[:end]
        below, above, multipliers, weights = self._hints((lower + upper > 0) | (floor < 0), steps, rows)
        aimed, sign = (np.flatnonzero(target >= 0), target[target >= 0] % size), 1 - 2 * (target[target >= 0] // size)
        multipliers[aimed] += sign
        a, c = np.zeros((2, len(rows), end))
        total, slack = np.zeros((2, len(rows)))
        if weights.any():
            weights *= (bounds[owners, 2 * size :] == 0) @ ~proof.clauses == 0  # an open clause may lack an atom
            both = np.r_[inputs, spans[-1]]
            a[:, both], total = weights @ proof.atoms[:, :-1], weights @ proof.atoms[:, -1]
            reach, sizes = weights @ np.abs(proof.atoms), np.maximum(-lower[:, both], upper[:, both])
            slack = own * (np.vecdot(reach[:, :-1], sizes) + reach[:, -1]) + NEGLIGIBLE * weights.sum(axis=1)
            # An atom may mean an input's real value, which the cast has moved.
            slack += np.vecdot(reach[:, inputs], self.rounding.unit * sizes[:, inputs] + self.rounding.tiny)
        for k in range(top, 0, -1):
            span = spans[k]
            slopes = np.where(a[:, span] < 0, above[:, span], below[:, span])
            c[:, span] = (slopes * a[:, span] + multipliers[:, span]) * (k > stop)[:, None]
            parts, constant = self.model.layers[k].backward(c[:, span])
            total += constant
            for source, part in parts.items():
                a[:, spans[source]] += part
        slack += np.vecdot(np.abs(c), errors[owners, :end]) + NEGLIGIBLE
        slack[aimed[0]] += own * np.maximum(-lower[aimed], upper[aimed])
        c[aimed] -= sign
        least = np.minimum(a * np.maximum(lower, floor) - c * lower, a * np.maximum(upper, floor) - c * upper)
        least = np.where((lower < 0) & (upper > 0), np.minimum(least, 0), least)
        total += least[:, inputs.stop :].sum(axis=1) - slack
        bound = total + least[:, inputs].sum(axis=1)
        is_sound = (slack < 1e200) & np.isfinite(bound)  # the slack grows with every term, so none has overflowed
        chosen = is_sound & (target >= 0)
        np.maximum.at(bounds, (owners[chosen], target[chosen]), bound[chosen])
        chosen = is_sound & (target == NO_TARGET)
        self._clip(bounds, owners[chosen], a[chosen, inputs], total[chosen])

    def _clip(self, bounds: np.ndarray, owners: np.ndarray, planes: np.ndarray, constants: np.ndarray) -> None:
        """Shrink each box to where `plane @ x + constant <= 0`. The planes of one domain take turns."""
        lower, negated = bounds[:, self.spans[0]], bounds[:, self.size :][:, self.spans[0]]
        turns = np.arange(len(owners)) - np.searchsorted(owners, owners)
        for turn in range(turns.max(initial=-1) + 1):
            at, plane = owners[turns == turn], planes[turns == turn]
            corner = np.where(plane > 0, lower[at], -negated[at])
            least = np.vecdot(plane, corner) + constants[turns == turn]
            bounds[at[least > 0], 2 * self.size :] = 1
            reach = np.nextafter(np.maximum(-least, 0)[:, None] / np.abs(plane), np.inf)
            lower[at] = np.fmax(lower[at], np.where(plane < 0, np.nextafter(corner - reach, -np.inf), -np.inf))
            negated[at] = np.fmax(negated[at], np.where(plane > 0, np.nextafter(-corner - reach, -np.inf), -np.inf))
