"""Moving a condition in front of a last Sigmoid, Tanh or Softmax, where it is linear and nothing is relaxed."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.network.rounding import Arithmetic, Rounding
from vere_spec.operators import Node, Operator, Sigmoid, Softmax, Tanh
from vere_spec.operators.classical import TwoClasses
from vere_spec.spec.region import Condition, Region


def on_logits(network: Network, region: Region, arithmetic: Arithmetic) -> tuple[Network, Region]:
    """The network without its last operator, and a region whose bad case there includes that of `region`.

    Both stay as they are unless every atom can be moved.
    """
    head, size = network.last, network.outputs
    if not (isinstance(head, Sigmoid | Tanh | Softmax) and head.keeps_order):
        return network, region
    rounding = Rounding.of(network, arithmetic)
    if not isinstance(head, Softmax):
        error = head.as_computed(rounding.unit, rounding.own).error(1.0)
        moved = _thresholds(region.condition, head, error + rounding.own, isinstance(head, TwoClasses))
    elif size == 2:  # each probability is the Sigmoid of its logit less the other
        moved = _thresholds(region.condition, Sigmoid(), head.error(size, rounding.unit) + rounding.own, True)
        moved = moved and replace(moved, on_outputs=moved.on_outputs - moved.on_outputs[:, ::-1])
    else:
        both, ties = comparing_logits(region.condition, lambda: np.zeros(size), rounding)
        left, rows = np.split(both.on_outputs, 2, axis=1)
        moved = None if left.any() else replace(both, on_outputs=rows, offset=both.offset - ties)
    return (network.head(network.nodes[-1].inputs[0]), replace(region, condition=moved)) if moved else (network, region)


def under_one_head(joined: Network) -> Network:
    """Two joined runs that end in a Sigmoid or Tanh each, with one for both, so that `on_logits` can take it off."""
    body, head = _before_heads(joined)
    if not isinstance(head, Sigmoid | Tanh):
        return joined
    return replace(body, nodes=(*body.nodes, Node(head, (len(body.nodes) - 1,), body.outputs)))


def differences_on_logits(joined: Network, region: Region, arithmetic: Arithmetic) -> tuple[Network, Region] | None:
    """Two joined runs without their heads, and a bad case there that includes that of `region`; None if there is none.

    Each clause of `region` is that one output differs between the runs by so much. Then its logit differs by at least
    that over the head's steepest slope. Under a Softmax, so does its logit's lead over one of the other classes.
    """
    (body, head), condition, size = _before_heads(joined), region.condition, joined.outputs // 2
    rounding, rows = Rounding.of(joined, arithmetic), condition.on_outputs
    if isinstance(head, Sigmoid | Tanh):
        error, slope = head.as_computed(rounding.unit, rounding.own).error(1.0), head.scale**2
    elif isinstance(head, Softmax) and head.keeps_order and size > 1:
        error, slope = head.error(size, rounding.unit), 1 / 4
        runs = rows.reshape(-1, 2, size)
        rows = np.concatenate([runs - np.roll(runs, turn, axis=2) for turn in range(1, size)]).reshape(-1, 2 * size)
    else:
        return None
    offset = np.resize((condition.offset - 2 * error) / slope * (1 - rounding.own), len(rows))
    moved = Condition(rows, None, offset, tuple(np.arange(len(rows))[:, None]))
    return (body, replace(region, condition=moved)) if (offset > 0).all() else None


def _before_heads(joined: Network) -> tuple[Network, Operator | None]:
    """Without the last operator of each of its two runs, if that is the same."""
    *nodes, last = joined.nodes
    first, second = (nodes[end] for end in last.inputs)
    if len(first.inputs) != 1 or not first.operator.equals(second.operator):
        return joined, None
    last = replace(last, inputs=first.inputs + second.inputs)
    return replace(joined, nodes=(*nodes, last)).head(len(nodes)), first.operator


def _thresholds(condition: Condition, curve: Sigmoid | Tanh, error: float, is_binary: bool) -> Condition | None:
    """On the curve's inputs, if each atom on outputs is a threshold that it crosses. `error` covers `inverse` too.

    Of two probabilities that sum to 1, the lower is at most a half. That holds of `TwoClasses` too: rounding is
    symmetric, so each value that one of its logits can take is the negative of one that the other can.
    """
    rows, offset = condition.on_outputs.copy(), condition.offset.copy()
    if is_binary:
        rows[condition.comparisons] = rows[condition.comparisons] > 0
        offset[condition.comparisons] = -0.5
    terms = np.count_nonzero(rows, axis=1)
    moved = terms == 1
    if (terms > 1).any() or (condition.on_inputs is not None and condition.on_inputs[moved].any()):
        return None
    factors = rows[moved].sum(axis=1)
    with np.errstate(over="ignore"):
        limits = curve.inverse(-offset[moved] / factors + np.sign(factors) * error)
    rows[moved], offset[moved] = np.sign(rows[moved]), -np.sign(factors) * limits
    return replace(condition, on_outputs=rows, offset=offset) if np.isfinite(limits).all() else None


def _comparisons(condition: Condition) -> dict[int, tuple[int, int]]:
    """The atoms that say `y[i] <= y[j]` and no more, with their `i` and `j`."""
    rows, plain = condition.on_outputs, condition.comparisons
    return {atom: (int(rows[atom].argmax()), int(rows[atom].argmin())) for atom in np.flatnonzero(plain).tolist()}


def comparing_logits(
    condition: Condition, least: Callable[[], np.ndarray], rounding: Rounding
) -> tuple[Condition, np.ndarray]:
    """A condition on the probabilities followed by the logits, which holds wherever `condition` does, give or take
    an error on each atom.

    If the computed `p[i] <= p[j]`, and the exact value of either is at least `q`, then the logit `z[i]` is at most
    `z[j] - log(1 - 2 * error / q)`. Where no useful `q` is known, an extra clause covers the case of a tiny `p[i]`.
    """
    size, pairs = condition.on_outputs.shape[1], _comparisons(condition)
    error = Softmax.error(size, rounding.unit) if rounding.unit else 0.0
    tiny = 2 * math.sqrt(error)
    rows, offsets = list(np.pad(condition.on_outputs, [(0, 0), (0, size)])), list(condition.offset)
    ties = [0.0] * len(rows)
    alone = {pairs[clause[0]] for clause in condition.clauses if len(clause) == 1 and clause[0] in pairs}

    def atom(ones: dict[int, float], offset: float, tie: float) -> int:
        rows.append(np.bincount(list(ones), list(ones.values()), 2 * size))
        offsets.append(offset)
        ties.append(tie)
        return len(rows) - 1

    clauses, losers = [], Counter(i for i, _ in alone)
    for clause in condition.clauses:
        winners, replaced = Counter(j for _, j in {pairs[a] for a in clause if a in pairs}), clause.copy()
        for place, (i, j) in ((k, pairs[a]) for k, a in enumerate(clause) if a in pairs):
            # Either `j` beats every class here, or `i` is the top class wherever no other clause holds.
            top = winners[j] == size - 1 or losers[i] == size - 1
            known = 1 / size - 2 * error if top or not error else max(least()[i], least()[j])
            share = 2 * error / max(known, tiny) + rounding.own
            if share < 1:
                replaced[place] = atom({size + i: 1, size + j: -1}, 0.0, -math.log1p(-share) * (1 + rounding.own))
                if known < tiny:
                    clauses.append(np.append(clause, atom({i: 1}, -tiny - 2 * error, 0.0)))
        clauses.append(replaced)

    used = np.unique(np.concatenate(clauses))
    on_inputs = condition.on_inputs
    if on_inputs is not None:
        on_inputs = np.pad(on_inputs, [(0, len(rows) - len(on_inputs)), (0, 0)])[used]
    renumbered = tuple(np.searchsorted(used, clause) for clause in clauses)
    return Condition(np.array(rows)[used], on_inputs, np.array(offsets)[used], renumbered), np.array(ties)[used]
