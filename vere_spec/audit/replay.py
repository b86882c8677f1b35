"""Replaying a proof's tree, many nodes at a time.

A node's *domain* has bounds on every variable, and a set of open clauses. If an execution obeys the splits above the
node and makes a clause of its case true, it lies within those bounds, and that clause is open. Every step keeps that
so. Hence if the root's domain ends empty, no execution makes a clause true.

A domain is one row of lower bounds: on the variables, on their negatives, and on a flag for each clause that is 1 once
it is closed. So narrowing takes a maximum, and the hull of several domains is their minimum. Beside it lies a row of
bounds on the variables' rounding errors. In a batch of a table's rows, `owners` gives each row's domain.
"""

import numpy as np
from numpy import ndarray

from vere_spec.audit.certificate import CASES, INTERVALS, NO_TARGET, PASS, SPLIT, Proof, ragged
from vere_spec.audit.files import require
from vere_spec.audit.model import Model
from vere_spec.audit.network import NEGLIGIBLE, Rounding

DEEPEST, DOMAIN_BATCH, PASS_BATCH = 300, 2**19, 2**16  # the batches count numbers


def batches(size: int, *columns: ndarray) -> list[list[ndarray]]:
    return [[column[first : first + size] for column in columns] for first in range(0, len(columns[0]), size)]


class Replay:
    def __init__(self, model: Model, proof: Proof, arithmetic: str) -> None:
        self.model, self.proof, self.size, self.flags = model, proof, model.variables, 2 * model.variables
        numbers = sum(node.size for node in model.nodes) + len(proof.atoms)
        self.rounding = Rounding(None if arithmetic == "real" else model.kind, numbers)
        self.spans = list(map(slice, model.start, model.start[1:]))
        self.floor = np.repeat([-np.inf, 0, -np.inf], np.diff([0, model.inputs, model.start[-2], self.size]))
        self.order, kind = np.argsort(proof.steps[:, 0], kind="stable"), proof.steps[:, 1]
        self.nodes, self.top = proof.steps[self.order, 0], proof.last_layers(model.start)
        self.turn = np.select([kind == CASES, kind == SPLIT], [2**40, 2**41], 2 * self.top + kind)

    @np.errstate(all="ignore")
    def failure(self) -> str | None:
        """Why the proof does not stand; None if it does."""
        if not self.proof.fits(self.model.start):
            return "it is for a model of another shape"
        np.empty(4 * 10**6)  # once it has freed this, glibc keeps the batches' memory instead of mapping it each time
        bounds, errors = np.full((1, self.flags + len(self.proof.clauses)), -np.inf), np.zeros((1, self.size))
        # The box's ends are the float64 nearest to exact numbers, and the model gets its inputs cast to its own type.
        lower, upper = np.nextafter(self.proof.box, [[-np.inf], [np.inf]]).astype(self.rounding.type)
        bounds[0, : len(lower)], bounds[0, self.size :][: len(lower)], bounds[0, self.flags :] = lower, -upper, 0
        for layer in self.model.layers:
            self._intervals(bounds, errors, np.zeros(1, int), layer)
        if not (np.isfinite(bounds).all() and np.isfinite(errors).all()):
            return "intervals do not rule out an overflow"
        self._run(bounds, errors, np.zeros(1, int), 0)
        return None if bounds[0, self.flags :].all() else f"clause {bounds[0, self.flags :].argmin()} is not refuted"

    def _run(self, bounds: ndarray, errors: ndarray, nodes: ndarray, depth: int) -> None:
        """Narrow each node's domain by its steps, the lowest turn first. An empty one ends with infinite bounds."""
        require(depth <= DEEPEST, f"the certificate's tree is deeper than the limit of {DEEPEST}")
        at, end = np.searchsorted(self.nodes, nodes), np.searchsorted(self.nodes, nodes, "right")
        children, stated = 1 + DOMAIN_BATCH // bounds.shape[1] // (2 + depth // 16), sum(self.proof.clauses.shape)
        while len(live := np.flatnonzero((at < end) & ~bounds[:, self.flags :].all(axis=1))):
            turns = self.turn[self.order[at[live]]]
            steps = self.order[at[live := live[turns == turns.min()]]]
            kind, top, at[live] = self.proof.steps[steps[0], 1], self.top[steps[0]], at[live] + 1
            which, place = ragged(self.proof.steps[steps, 2] * (kind != INTERVALS))
            owners, rows = live[which], self.proof.first_row[steps][which] + place
            if kind == INTERVALS:
                self._intervals(bounds, errors, live, top)
            elif kind == PASS:
                for batch in batches(16 + PASS_BATCH // (self.spans[top].stop + stated), owners, steps[which], rows):
                    self._passes(bounds, errors, top, *batch)
            elif kind == SPLIT:
                for batch in batches(children, owners, rows):
                    self._splits(bounds, errors, depth, *batch)
            else:
                self._cases(bounds, errors, depth, batches(children, owners, *self.proof.cases[rows].T))
        is_crossed = (bounds[:, : self.size] > -bounds[:, self.size : self.flags]).any(axis=1)
        bounds[is_crossed | bounds[:, self.flags :].all(axis=1)] = np.inf

    def _splits(self, bounds: ndarray, errors: ndarray, depth: int, owners: ndarray, rows: ndarray) -> None:
        (variables, below, above), cuts, parents = self.proof.splits[rows].T, self.proof.cuts[rows], np.tile(owners, 2)
        halves, at = bounds[parents], (np.arange(len(parents)), np.append(self.size + variables, variables))
        halves[at] = np.maximum(halves[at], np.append(-cuts, cuts))
        self._run(halves, errors[parents], np.append(below, above), depth + 1)
        for owner, first, second in zip(owners, *np.split(halves, 2), strict=True):
            bounds[owner] = np.maximum(bounds[owner], np.minimum(first, second))

    def _cases(self, bounds: ndarray, errors: ndarray, depth: int, work: list[list[ndarray]]) -> None:
        before = bounds.copy()
        for owners, clauses, _ in work:  # each hull starts from what is left to the clauses that have no case
            bounds[owners, self.flags + clauses] = 1
        bounds[bounds[:, self.flags :].all(axis=1)] = np.inf
        for owners, clauses, nodes in work:
            cases = before[owners]
            cases[:, self.flags :][np.arange(len(self.proof.clauses)) != clauses[:, None]] = 1
            self._run(cases, errors[owners], nodes, depth + 1)
            for owner, case in zip(owners, cases, strict=True):
                bounds[owner] = np.minimum(bounds[owner], case)

    def _intervals(self, bounds: ndarray, errors: ndarray, owners: ndarray, number: int) -> None:
        layer, span, negated = self.model.layers[number], self.spans[number], bounds[:, self.size :]
        lower = {k: np.maximum(bounds[owners, self.spans[k]], self.floor[self.spans[k]]) for k in layer.sources}
        upper = {k: np.maximum(-negated[owners, self.spans[k]], self.floor[self.spans[k]]) for k in layer.sources}
        centre, radius, errors[owners, span] = layer.interval(lower, upper, self.rounding)
        bounds[owners, span] = np.fmax(bounds[owners, span], centre - radius)
        negated[owners, span] = np.fmax(negated[owners, span], -centre - radius)

    def _passes(
        self, bounds: ndarray, errors: ndarray, top: int, owners: ndarray, steps: ndarray, rows: ndarray
    ) -> None:
        """Lagrangian bounds (Dvijotham et al., UAI 2018), of which CROWN's and beta-CROWN's are special cases.

        The model computes each layer as `z = affine(h) + e`, so `c @ (affine(h) + e - z)` is zero whatever `c` is. Add
        that for each layer to the target, and add the weighted atoms, which are at most zero. Sorted by variable, each
        term is `a * max(z, floor) - c * z`, which is least at an end of its bounds or at zero.
        """
        proof, spans, own, inputs, end = self.proof, self.spans, self.rounding.own, self.spans[0], self.spans[top].stop
        lower, upper, floor = bounds[owners, :end], -bounds[owners, self.size : self.size + end], self.floor[:end]
        below, above, multipliers, weights = proof.hints(steps, rows, (lower > -upper) | (floor < 0), self.size)
        target, stop, aiming = *proof.passes[rows, :2].T, np.flatnonzero(proof.passes[rows, 0] != NO_TARGET)
        aimed, sign = (aiming, target[aiming] % self.size), np.where(target[aiming] < self.size, 1, -1)
        multipliers[aimed] += sign
        (a, c), (total, slack) = np.zeros((2, len(rows), end)), np.zeros((2, len(rows)))
        if weights.any():
            weights *= ~((bounds[owners, self.flags :] == 0) @ ~proof.clauses)  # unless an open clause lacks the atom
            both, reach = np.r_[inputs, spans[-1]], weights @ np.abs(proof.atoms)
            a[:, both], total = weights @ proof.atoms[:, :-1], weights @ proof.atoms[:, -1]
            sizes = np.maximum(-lower[:, both], upper[:, both])
            slack = own * (np.vecdot(reach[:, :-1], sizes) + reach[:, -1]) + NEGLIGIBLE * weights.sum(axis=1)
            # An atom may mean an input's real value, which the cast has moved.
            slack += np.vecdot(reach[:, inputs], self.rounding.unit * sizes[:, inputs] + self.rounding.tiny)
        for k in range(top, 0, -1):
            on, span = a[:, spans[k]].copy(), spans[k]
            found = np.maximum(on, 0) * below[:, span] + np.minimum(on, 0) * above[:, span] + multipliers[:, span]
            found[k <= stop] = 0
            (parts, constant), c[:, span] = self.model.layers[k].backward(found), found
            total += constant
            for source, part in parts.items():
                a[:, spans[source]] += part
        slack += np.vecdot(np.abs(c), errors[owners, :end]) + NEGLIGIBLE
        slack[aiming] += own * np.maximum(-lower[aimed], upper[aimed])
        c[aimed] -= sign
        least = np.minimum(a * np.maximum(lower, floor) - c * lower, a * np.maximum(upper, floor) - c * upper)
        least = np.minimum(least, 1e300 * ((lower >= 0) | (upper <= 0)))  # at most zero, where z may be zero
        total += least[:, inputs.stop :].sum(axis=1) - slack
        bound = total + least[:, inputs].sum(axis=1)
        is_sound = (slack < 1e200) & (np.abs(bound) < 1e299)  # then no term has overflowed, or been cut to 1e300
        narrows, clips = is_sound & (target != NO_TARGET), is_sound & (target == NO_TARGET)
        np.maximum.at(bounds, (owners[narrows], target[narrows]), bound[narrows])
        self._clip(bounds, owners[clips], a[clips, inputs], total[clips])

    def _clip(self, bounds: ndarray, owners: ndarray, planes: ndarray, constants: ndarray) -> None:
        """Shrink each box to where `plane @ x + constant <= 0`. The planes of one domain take turns."""
        lower, negated = bounds[:, self.spans[0]], bounds[:, self.size :][:, self.spans[0]]
        turns = np.arange(len(owners)) - np.searchsorted(owners, owners)
        for turn in range(turns.max(initial=-1) + 1):
            at, plane = owners[turns == turn], planes[turns == turn]
            corner = np.where(plane > 0, lower[at], -negated[at])
            least = np.vecdot(plane, corner) + constants[turns == turn]
            bounds[at[least > 0], self.flags :] = 1
            at, plane, corner, least = (part[least <= 0] for part in (at, plane, corner, least))
            reach = np.nextafter(-least[:, None] / np.abs(plane), np.inf)
            lower[at] = np.fmax(lower[at], np.where(plane < 0, np.nextafter(corner - reach, -np.inf), -np.inf))
            negated[at] = np.fmax(negated[at], np.where(plane > 0, np.nextafter(-corner - reach, -np.inf), -np.inf))
