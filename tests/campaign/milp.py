"""The exact optimum of a piecewise-linear network over the real numbers, by mixed-integer programming."""

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from vere_spec.operators import Affine, Max, Relu

WIDTH = 160
"""The most variables. A quantity is a row of coefficients on them, in which variable 0 is the constant one."""


class TooLarge(Exception):
    pass


def is_piecewise_linear(network):
    return all(isinstance(node.operator, Affine | Relu | Max) for node in network.nodes[1:])


class Program:
    def __init__(self, network, lower, upper):
        self.lower, self.upper, self.integral = np.zeros(WIDTH), np.zeros(WIDTH), np.zeros(WIDTH)
        self.used, self.not_positive = 0, []
        self.one = self.variable(1, 1)
        values = [np.array([self.variable(low, high) for low, high in zip(lower, upper, strict=True)])]
        for node in network.nodes[1:]:
            values.append(self._apply(node.operator, [values[i] for i in node.inputs]))
        self.x, self.y = values[0], values[-1]

    def variable(self, low, high, integral=False):
        if self.used == WIDTH:
            raise TooLarge
        self.lower[self.used], self.upper[self.used], self.integral[self.used] = low, high, integral
        self.used += 1
        return np.eye(1, WIDTH, self.used - 1)[0]

    def span(self, rows):
        ends = rows * self.lower, rows * self.upper
        return np.minimum(*ends).sum(axis=-1), np.maximum(*ends).sum(axis=-1)

    def _apply(self, operator, inputs):
        if isinstance(operator, Relu):
            return np.array([self.larger(row, operator.leak * row) for row in inputs[0]])
        if isinstance(operator, Max):
            return np.array([self.largest(inputs[0][np.unique(window)]) for window in operator.index.T])
        bias = operator.forward(*(np.zeros((1, len(rows))) for rows in inputs))
        return (operator.forward(*(rows.T for rows in inputs)) - bias).T + bias.T * self.one

    def largest(self, rows):
        return rows[0] if len(rows) == 1 else self.larger(rows[0], self.largest(rows[1:]))

    def larger(self, first, second):
        low, high = self.span(first - second)
        if low >= 0 or high <= 0:
            return first if low >= 0 else second
        lows, highs = self.span(np.array([first, second]))
        result, first_wins = self.variable(lows.max(), highs.max()), self.variable(0, 1, integral=True)
        self.not_positive += [first - result, second - result]
        self.not_positive += [result - second - high * first_wins, result - first + low * (self.one - first_wins)]
        return result

    def minimise(self, rows, halfspaces):
        """The least value of the largest of `rows` where all `halfspaces` are at most zero, and the input there."""
        top = self.variable(-np.inf, np.inf)
        constraints = LinearConstraint(np.array([*self.not_positive, *(rows - top), *halfspaces]), ub=0)
        options = {"mip_rel_gap": 0, "node_limit": 500}
        bounds = Bounds(self.lower, self.upper)
        result = milp(top, constraints=constraints, integrality=self.integral, bounds=bounds, options=options)
        self.used -= 1
        self.lower[self.used] = self.upper[self.used] = 0
        if result.status == 2:
            return np.inf, self.x @ self.lower
        if result.status:
            raise TooLarge
        return result.fun, self.x @ result.x


def least_margin(network, formula):
    """The least margin of a `Formula` over its region, and an input that has it. Raises `TooLarge`."""
    found = []
    for lower, upper in formula.boxes:
        program = Program(network, lower, upper)

        def rows(atoms, program=program):
            return np.array([a.on_y @ program.y + a.on_x @ program.x + float(a.offset) * program.one for a in atoms])

        found += [program.minimise(rows(clause), rows(formula.halfspaces)) for clause in formula.clauses]
    return min(found, key=lambda pair: pair[0])
