"""One step of dy / dt = f(t, y) in scalars, by an explicit method or by one for stiff systems. Both are of order 5.

Each gives the states after the step, and the error of a step of order 4. See Hairer and Wanner, Solving Ordinary
Differential Equations, volume I section II.5 and volume II section IV.9.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import scipy

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import ONE, ZERO, Node
from mapfit.graph.tracing.elimination import solved_without_exchanges

ORDER = 5
# The slopes at the ends of a step are taken this share of the time inside it, so that one which ends at a jump sees
# only its own side. That is a few times the rounding error of a time.
INSIDE_A_STEP = 4e-15

type Vector = list[Node]


@dataclass(frozen=True)
class System:
    """The `slopes`, as expressions of the leaves for the `states`, the parameters `theta` and the `time`.

    `length` is the leaf for the length of a step. The `shifts` of its start and its end are zero but for rounding, and
    have the derivatives of those times, where they are at one of the `jumps`.
    """

    slopes: tuple[Node, ...]
    states: tuple[Node, ...]
    theta: tuple[Node, ...]
    time: Node
    length: Node
    jumps: tuple[Node, ...] = ()
    shifts: tuple[Node, Node] = (ZERO, ZERO)

    @property
    def span(self) -> Node:
        """The length of a step, with its derivatives."""
        return a.add(self.length, a.subtract(self.shifts[1], self.shifts[0]))

    def at(self, states: Sequence[Node], share: float) -> Vector:
        """The slopes at other states, after this share of the step."""
        time = a.add(self.time, a.scale(self.length, share))
        if share in (0, 1):
            length = a.call("abs", self.length)
            rounding = a.scale(a.add(a.call("abs", self.time), length), INSIDE_A_STEP)
            inside = a.multiply(a.call("sign", self.length), a.call("minimum", rounding, a.scale(length, 0.5)))
            time = a.add(time, a.scale(inside, 1 - 2 * share))
        moved = dict(zip(self.states, states, strict=True))
        moved.update(zip(self.jumps, a.substitute(self.jumps, {self.time: time}), strict=True))
        moved[self.time] = a.combination([(time, 1.0), (self.shifts[0], 1 - share), (self.shifts[1], share)])
        return a.substitute(self.slopes, moved)


def dormand_prince(system: System) -> tuple[Vector, Vector]:
    """The explicit step, from SciPy's tableau."""
    stages = [system.at(system.states, 0.0)]

    def increments(weights: list[float]) -> Vector:
        sums = (a.combination(zip(slopes, weights, strict=False)) for slopes in zip(*stages, strict=True))
        return [a.multiply(system.span, total) for total in sums]

    tableau = scipy.integrate.RK45
    for weights, share in zip([*tableau.A[1:], tableau.B], [*tableau.C[1:], 1.0], strict=True):
        states = list(map(a.add, system.states, increments(weights.tolist())))
        stages.append(system.at(states, float(share)))
    return states, increments(tableau.E.tolist())


def extrapolated_euler(system: System) -> tuple[Vector, Vector]:
    """The stiff step: 1 to 5 linearly implicit Euler steps, (I - h J) dy = h f, extrapolated to h = 0."""
    derivatives = [Derivative(state) for state in system.states]
    jacobian = [[derivative(slope) for derivative in derivatives] for slope in system.at(system.states, 0.0)]
    row: list[Vector] = []
    for count in range(1, ORDER + 1):
        length = a.scale(system.span, 1 / count)
        matrix = [
            [a.subtract(ONE if i == j else ZERO, a.multiply(length, x)) for j, x in enumerate(entries)]
            for i, entries in enumerate(jacobian)
        ]
        # Increments are extrapolated, and not states, whose rounding would be magnified.
        moves = [ZERO] * len(matrix)
        for taken in range(1, count + 1):
            slopes = system.at(list(map(a.add, system.states, moves)), taken / count)
            step = solved_without_exchanges(matrix, [a.multiply(length, slope) for slope in slopes])
            moves = list(map(a.add, moves, step))
        above, row = row, [moves]
        for k, rougher in enumerate(above, 1):  # Aitken and Neville's table
            weight = (count - k) / k
            row.append([a.combination([(x, 1 + weight), (y, -weight)]) for x, y in zip(row[-1], rougher, strict=True)])
    return list(map(a.add, system.states, row[-1])), list(map(a.subtract, row[-1], row[-2]))
