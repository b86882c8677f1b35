"""LSTM, GRU and RNN, unrolled over the sequence.

The input's weights are applied to all steps at once, as one layer that a repair can change. The recurrent ones stay.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vere_spec.operators.arithmetic import plus, times
from vere_spec.operators.base import Operator
from vere_spec.operators.builder import Builder
from vere_spec.operators.layers import rows_times
from vere_spec.operators.relu import Relu
from vere_spec.operators.sigmoid import Sigmoid, Tanh
from vere_spec.operators.table import Call, Value, Variable, imports

KERNEL_ALLOWANCE = 32
"""onnxruntime's recurrent kernels have approximations of their own, which err about twice as much as its operators."""


class _Sigmoid(Sigmoid):
    allowance = KERNEL_ALLOWANCE


class _Tanh(Tanh):
    allowance = KERNEL_ALLOWANCE


_ACTIVATIONS = {"Relu": Relu(), "Sigmoid": _Sigmoid(), "Tanh": _Tanh()}
_USUAL = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}

State = tuple[Variable, ...]
"""The hidden values, and an LSTM's cells. Each is [batch, size]."""


@dataclass(frozen=True)
class _Cell:
    """One direction. A step takes the input's share of each gate, [batch, gates * size], and gives the next state."""

    builder: Builder
    weight: np.ndarray
    bias: np.ndarray
    activations: list[Operator]
    resets_last: bool
    """Whether a GRU applies its reset gate after the recurrent weights, as torch's does."""

    def rnn(self, given: Variable, hidden: Variable) -> State:
        return (self._activate(0, plus(self.builder, given, self._recurrent(hidden))),)

    def lstm(self, given: Variable, hidden: Variable, cells: Variable) -> State:
        builder, sums = self.builder, plus(self.builder, given, self._recurrent(hidden))
        gates, candidate = self._activate(0, self._gates(sums, 0, 3)), self._activate(1, self._gates(sums, 3, 4))
        entry, output, forget = (self._gates(gates, k, k + 1) for k in range(3))
        cells = plus(builder, times(builder, forget, cells), times(builder, entry, candidate))
        return times(builder, output, self._activate(2, cells)), cells

    def gru(self, given: Variable, hidden: Variable) -> State:
        """`(1 - update) * candidate + update * hidden` is written with one product, and as many roundings."""
        builder = self.builder
        gates = self._activate(0, plus(builder, self._gates(given, 0, 2), self._recurrent(hidden, 0, 2)))
        update, reset = self._gates(gates, 0, 1), self._gates(gates, 1, 2)
        if self.resets_last:
            memory = times(builder, reset, self._recurrent(hidden, 2, 3))
        else:
            memory = self._recurrent(times(builder, reset, hidden), 2, 3)
        candidate = self._activate(1, plus(builder, self._gates(given, 2, 3), memory))
        change = plus(builder, hidden, builder.scale(candidate, -1.0, roundings=0))
        return (plus(builder, candidate, times(builder, update, change)),)

    def _activate(self, which: int, x: Variable) -> Variable:
        return self.builder.add(self.activations[which], x)

    def _gates(self, x: Variable, start: int, stop: int) -> Variable:
        size = self.weight.shape[1]
        return self.builder.select(x.entries[:, start * size : stop * size], x)

    def _recurrent(self, hidden: Variable, start: int = 0, stop: int = 4) -> Variable:
        rows = slice(start * self.weight.shape[1], stop * self.weight.shape[1])
        return self.builder.scale(rows_times(self.builder, hidden, self.weight[rows], None), shift=self.bias[rows])


@imports("GRU", "LSTM", "RNN")
def recurrent(builder: Builder, call: Call) -> list[Value]:
    _check(call)
    kind, x, weight, recurrence = call.proto.op_type, call.variable(), call.constant(1), call.constant(2)
    (length, batch, _), (directions, gates, size), usual = x.shape, recurrence.shape, _USUAL[call.proto.op_type]
    bias = np.zeros((directions, 2 * gates)) if call.optional(3) is None else call.constant(3)
    given = rows_times(builder, x, weight.reshape(directions * gates, -1), call.slot(1))
    given = builder.scale(given, shift=bias[:, :gates].ravel()).reshaped(length, batch, directions, gates)
    starts = [
        builder.variable(np.zeros((directions, batch, size)) if value is None else value)
        for value in [*call.arguments[5:], None, None][: 1 + (kind == "LSTM")]
    ]
    names, outputs, ends = call.attribute("activations", usual * directions), [], []
    for side in range(directions):
        activations = [_activation(call, name) for name in names[side * len(usual) :][: len(usual)]]
        resets_last = bool(call.attribute("linear_before_reset", 0))
        step = getattr(_Cell(builder, recurrence[side], bias[side, gates:], activations, resets_last), kind.lower())
        state, found = tuple(builder.select(start.entries[side], start) for start in starts), {}
        for time in range(length)[:: -1 if side or call.attribute("direction") == "reverse" else 1]:
            state = step(builder.select(given.entries[time, :, side], given), *state)
            found[time] = state[0]
        outputs.append(found)
        ends.append(state)
    sequence = builder.stack(*(found[time] for time in range(length) for found in outputs))
    return [
        sequence.reshaped(length, directions, batch, size),
        *(builder.stack(*end) for end in zip(*ends, strict=True)),
    ]


def _activation(call: Call, name: str | bytes) -> Operator:
    name = name.decode() if isinstance(name, bytes) else name
    if name not in _ACTIVATIONS:
        raise call.unsupported(f"with the activation {name}")
    return _ACTIVATIONS[name]


def _check(call: Call) -> None:
    lengths, peepholes = call.optional(4), call.optional(7)
    forms = {
        "clip": call.attribute("clip") is not None,
        "input_forget": call.attribute("input_forget", 0),
        "the batch first": call.attribute("layout", 0),
        "peepholes": peepholes is not None and peepholes.any(),
        "padded sequences": lengths is not None and (lengths != call.variable().shape[0]).any(),
    }
    if found := [name for name, is_used in forms.items() if is_used]:
        raise call.unsupported(f"with {found[0]}")
