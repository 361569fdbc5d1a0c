"""PyMC's differential equations, solved by Runge-Kutta steps in native loops, with those steps' exact derivatives.

At each point a mesh is chosen on which every step's estimate of its error is small. The solution on that mesh is then a
recurrence, and is differentiated as one: internal numerical differentiation (Bock 1981, in Modelling of Chemical
Reaction Systems, 102-125).
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
from pymc.ode import DifferentialEquation
from pytensor.graph.basic import Apply
from scipy.integrate import ODEintWarning

from mapfit.graph.backends.numpy import generate
from mapfit.graph.backends.tensor_ops import first_output_alone, implementation
from mapfit.graph.equations import shared_values, slopes_of
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import Node, data_slot, input_slot, walk
from mapfit.graph.expression.scalar_ops import STEP_FUNCTIONS, has_unchecked_rule
from mapfit.graph.tracing.program import Address, OpStage
from mapfit.graph.tracing.runge_kutta import ORDER, System
from mapfit.graph.tracing.scalars import in_scalars
from mapfit.hessian.mesh import Mesh, method_of
from mapfit.hessian.recurrence import MOST_ELEMENTS, Step, Steps, check_native
from mapfit.hessian.tape import Stage, Tape
from mapfit.hessian.tensor_op import TensorOp

# The relative error of one step, of order 4. The solution, of order 5, is then as accurate as PyMC's or more.
TOLERANCE = 1e-9
# At a jump in the right-hand side, the estimate of the error can be too small by this factor.
MARGIN_AT_A_JUMP = 100.0
# A system that needs more explicit steps than this, and so many for each of its times, is taken to be stiff.
MOST_EXPLICIT_STEPS = 5000
STEPS_EACH_TIME = 4
# The stiff step has a matrix to eliminate, which for more states would be a wait to write out.
MOST_STIFF_STATES = 12
# A system that needs more steps than this, times its states, seldom has a solution. It is left to PyMC's solver.
MOST_VALUES = 100_000


class EquationStage:
    """The `Stage` of a `DifferentialEquation`, whose sensitivities, its second output, must not be read.

    Raises NotImplementedError if the right-hand side has no native form.
    """

    def __init__(self, stage: OpStage) -> None:
        self.stage = stage
        self.size = stage.size
        self._times = np.array([stage.step.op.t0, *stage.step.op.times], float)
        self._system = _system(stage.step)
        self._n_states = len(self._system.states)
        self.step = method_of(self._system, stiff=False).step
        check_native(self.step)
        # A jump that the states or the parameters move has a derivative that no step sees.
        jumps = [x for x in walk(self._system.slopes) if _is_jump(x)]
        self.may_jump = any(x.varies for x in jumps)
        self._switching_times = generate(self._system.theta, tuple(_switching_times(self._system, jumps)))
        self._latest: tuple[bytes, Mesh | None] | None = None
        self._tolerance = TOLERANCE / MARGIN_AT_A_JUMP if jumps else TOLERANCE

    @cached_property
    def _solver(self) -> "_PyMCsSolver":
        return _PyMCsSolver(self.stage)

    def steps(self, step: Step, starts: np.ndarray, lengths: np.ndarray) -> Steps:
        """The memory holds the states before each step and after the last, theta, and the steps' times and lengths."""
        n, count = self._n_states, len(lengths)
        size = (count + 1) * n
        times = size + len(self._system.theta)
        places = np.array([*range(n), *range(size, times), times, times + count, *range(n, 2 * n)], np.int64)
        steps = Steps(step, count, places, size, times + 2 * count)
        first, theta = self.stage.inputs
        steps.copy_in(first, 0, n)
        steps.copy_in(theta, size, times - size)
        steps.copy_in(starts, times, count)
        steps.copy_in(lengths, times + count, count)
        return steps

    def _inputs(self, tape: Tape) -> np.ndarray:
        """The first states and theta."""
        given = (tape.values[x.source][x.columns] if isinstance(x, Address) else x for x in self.stage.inputs)
        return np.concatenate(list(given), axis=None, dtype=float)

    def _cannot_start(self, inputs: np.ndarray) -> bool:
        """Whether the slopes have no value at the first states, theta and time, so that no step is short enough."""
        system = self._system
        slopes = generate((*system.states, *system.theta, system.time), system.slopes)
        return not np.isfinite(slopes(*inputs, self._times[0])).all()

    def mesh(self, tape: Tape) -> Mesh | None:
        """The mesh of accurate steps, if there is one. The last is kept, as a point is often asked for again."""
        inputs = self._inputs(tape)
        latest = self._latest
        if latest is None or latest[0] != inputs.tobytes():
            latest = self._latest = inputs.tobytes(), self._new_mesh(inputs)
        return latest[1]

    def _new_mesh(self, inputs: np.ndarray) -> Mesh | None:
        """Its steps also end where the time switches the slopes, or one could pass over a short pulse unawares."""
        times, n = self._times, self._n_states
        switches = [x for x in self._switching_times(*inputs[n:]) if times.min() < x < times.max()]
        if not switches:
            return self._mesh_through(times, inputs)
        merged = np.concatenate([times, switches])
        order = np.argsort(merged if times[0] < times[-1] else -merged, kind="stable")
        mesh = self._mesh_through(merged[order], inputs)
        given = order[1:] < len(times)
        return mesh and mesh._replace(reached=mesh.reached[given], states=mesh.states[np.repeat(given, n)])

    def _mesh_through(self, times: np.ndarray, inputs: np.ndarray) -> Mesh | None:
        def mesh_of(stiff: bool, most: int) -> Mesh | None:
            method = method_of(self._system, stiff)
            return method.mesh(inputs, times, self._tolerance, STEPS_EACH_TIME * len(times) + most)

        n, count = self._n_states, len(times) - 1
        mesh = mesh_of(False, MOST_VALUES // n if n > MOST_STIFF_STATES else MOST_EXPLICIT_STEPS)
        if mesh is None and self._cannot_start(inputs):  # steps of length NaN have no values and no derivatives
            nothing = np.full(count, np.nan)
            return Mesh(self.step, nothing, nothing, np.arange(1, count + 1), np.repeat(nothing, n))
        if mesh is None and n <= MOST_STIFF_STATES:
            with suppress(NotImplementedError):
                return mesh_of(True, MOST_VALUES // n)
        return mesh

    def values(self, tape: Tape) -> np.ndarray:
        """The states at each time, and NaN for the sensitivities."""
        mesh = self.mesh(tape)
        size = math.prod(self.stage.shapes[0])
        values = np.full(self.size, np.nan)
        values[:size] = self._solver.values(tape)[:size] if mesh is None else mesh.states
        return values

    def _on_the_tape(self, tape: Tape) -> tuple[Stage, np.ndarray]:
        """The stage that gives the solution's derivatives, and the places of the states among its outputs."""
        if self not in tape.saved:
            mesh, n = self.mesh(tape), self._n_states
            if mesh is None:
                return self._solver, np.arange(math.prod(self.stage.shapes[0]))
            steps = self.steps(mesh.step, mesh.times, mesh.lengths)
            steps.values(tape)
            tape.saved[self] = steps, (mesh.reached[:, None] * n + np.arange(n)).ravel()
        return tape.saved[self]

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The outputs' tangents, of shape (size, tape.width)."""
        stage, places = self._on_the_tape(tape)
        result = np.zeros((self.size, tape.width))
        result[: len(places)] = stage.jacobian(tape)[places]
        return result

    def accumulate(self, tape: Tape, weights: np.ndarray, order: int) -> None:
        """The reverse pass for the outputs times `weights`. See `Stage.accumulate`."""
        stage, places = self._on_the_tape(tape)
        stage.accumulate(tape, np.bincount(places, weights[: len(places)], stage.size), order)


@first_output_alone.register(DifferentialEquation)
def _states_alone(op: DifferentialEquation, step: Apply) -> Callable:
    """Predictions and draws take the steps that the fit took. PyMC's solver would first wait for its compiler."""
    shapes = tuple(op.infer_shape(step, [None, None]))
    inputs = Address(0, np.arange(op.n_states)), Address(0, np.arange(op.n_states, op.n_p))
    stage = OpStage(sum(map(math.prod, shapes)), step, inputs, shapes)

    def solve(first: np.ndarray, theta: np.ndarray) -> list:
        try:
            equation = EquationStage(stage)  # anew, as it holds the values of any shared variables
        except NotImplementedError:
            return implementation(step)(first, theta)
        with np.errstate(all="ignore"):
            values = equation.values(Tape((), [np.concatenate([first, theta], dtype=float)], None, False))
        return [values[: math.prod(shapes[0])].reshape(shapes[0]), None]

    return solve


class _PyMCsSolver(TensorOp):
    """SciPy's LSODA, as PyMC calls it. Where it fails it only warns, and what it returns is no solution."""

    def values(self, tape: Tape) -> np.ndarray:
        try:
            with warnings.catch_warnings(action="error", category=ODEintWarning):
                return super().values(tape)
        except ODEintWarning:
            return np.full(self.size, np.nan)


def _is_jump(x: Node) -> bool:
    return x.boolean or (x.op == "scalar_op" and isinstance(x.scalar_op, STEP_FUNCTIONS))


def _switching_times(system: System, jumps: list[Node]) -> Iterator[Node]:
    """For each comparison that is linear in the time and reads no state, the time at which it changes."""
    for gap in (a.subtract(*x.args) for x in jumps if x.op in ("less", "less_equal")):
        weight = dict(a.terms_of(gap)[1]).get(system.time)
        if weight:
            root = a.scale(a.combination([(gap, 1.0), (system.time, -weight)]), -1 / weight)
            if {system.time, *system.states}.isdisjoint(walk([root])):
                yield root


def _system(step: Apply) -> System:
    """The right-hand side in scalars."""
    n = step.op.n_states
    y, t, theta, graph = slopes_of(step)
    moving = tuple(input_slot(i, rows=False, finite=False) for i in range(n + step.op.n_theta))
    time, length = data_slot(len(moving)), data_slot(len(moving) + 1)
    leaves = {y: np.array(moving[:n], object), t: np.array(time, object), theta: np.array(moving[n:], object)}
    (slopes,) = in_scalars([graph], leaves, shared_values(graph), MOST_ELEMENTS // ORDER)
    if slopes.shape != (n,) or any(map(has_unchecked_rule, walk(slopes))):
        raise NotImplementedError
    return System(tuple(slopes), moving[:n], moving[n:], time, length)
