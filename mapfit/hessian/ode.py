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
import scipy
from pymc.ode import DifferentialEquation
from pytensor.graph.basic import Apply

from mapfit.graph.backends.numpy import generate
from mapfit.graph.backends.tensor_ops import first_output_alone, implementation
from mapfit.graph.equations import shared_values, slopes_of
from mapfit.graph.expression.node import data_slot, input_slot, walk
from mapfit.graph.expression.scalar_ops import has_unchecked_rule, is_step_function
from mapfit.graph.rewrite import once_per_node
from mapfit.graph.tracing.jumps import with_jumps_shown
from mapfit.graph.tracing.program import Address, OpStage
from mapfit.graph.tracing.runge_kutta import ORDER, System
from mapfit.graph.tracing.scalars import in_scalars
from mapfit.hessian.forcing import forcing_of, places_of
from mapfit.hessian.mesh import Mesh, Stops, method_of, stops_of
from mapfit.hessian.recurrence import MOST_ELEMENTS, Step, Steps, check_native
from mapfit.hessian.tape import Stage, Tape
from mapfit.hessian.tensor_op import TensorOp

# The relative error of one step, of order 4. The solution, of order 5, is then as accurate as PyMC's or more.
TOLERANCE = 1e-9
# At a jump within a step, where the states put it, the estimate of the error can be too small by this factor.
MARGIN_AT_A_JUMP = 100.0
# A system that needs more explicit steps than this, beside a few for each of its times, is taken to be stiff.
MOST_EXPLICIT_STEPS = 5000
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
        self._system = (_system if shared_values(slopes_of(stage.step)[-1]) else _lasting_system)(stage.step)
        self._n_states = len(self._system.states)
        self._explicit = method_of(self._system, stiff=False)
        self.step = self._explicit.step
        check_native(self.step)
        self._forcing = forcing_of(self._system)
        # The derivatives of a jump that moves are checked, as it may come together with another or with a given time.
        jumps = [x for x in walk(self._system.slopes) if is_step_function(x)]
        self.may_jump = any(x.varies for x in jumps)
        has_hidden_jumps = not set(self._system.states).isdisjoint(walk(jumps))
        self._tolerance = TOLERANCE / MARGIN_AT_A_JUMP if has_hidden_jumps else TOLERANCE
        self._latest: tuple[bytes, Mesh | None] | None = None
        self._latest_stops: tuple[bytes, Stops | None] | None = None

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

    def places(self) -> Iterator[tuple[int, np.ndarray]]:
        """The position of each parameter that times an event, and its values that put that between two given times."""
        theta = self.stage.inputs[1]
        if isinstance(theta, Address) and not theta.source:
            for j, (slope, offset) in places_of(self._system).items():
                yield int(theta.columns[j]), slope * np.unique(self._times[1:] + self._times[:-1]) / 2 + offset

    def _inputs(self, tape: Tape) -> np.ndarray:
        """The first states and theta."""
        given = (tape.value(x) for x in self.stage.inputs)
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

    def _stops(self, theta: np.ndarray) -> Stops | None:
        """The given times with the breaks of the forcing among them. They seldom move with the parameters."""
        key = theta[self._forcing.theta].tobytes()
        latest = self._latest_stops
        if latest is None or latest[0] != key:
            breaks = self._forcing.breaks(self._times, theta)
            latest = self._latest_stops = key, None if breaks is None else stops_of(self._times, breaks)
        return latest[1]

    def _new_mesh(self, inputs: np.ndarray) -> Mesh | None:
        n = self._n_states
        stops = self._stops(inputs[n:])
        if stops is None:  # PyMC's solver would pass over most of them
            return self._no_solution()
        most = MOST_VALUES // n if n > MOST_STIFF_STATES else MOST_EXPLICIT_STEPS
        mesh = self._explicit.mesh(inputs, stops, self._tolerance, most)
        if mesh is None and self._cannot_start(inputs):
            return self._no_solution()
        if mesh is None and n <= MOST_STIFF_STATES:
            with suppress(NotImplementedError):
                return method_of(self._system, stiff=True).mesh(inputs, stops, self._tolerance, MOST_VALUES // n)
        return mesh

    def _no_solution(self) -> Mesh:
        """Steps of length NaN, which have no values and no derivatives."""
        nothing, counts = np.full(len(self._times) - 1, np.nan), np.arange(len(self._times), dtype=np.int64)
        return Mesh(self.step, nothing, nothing, counts, counts, np.repeat(nothing, self._n_states))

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
            tape.saved[self] = steps, (mesh.reached[1:, None] * n + np.arange(n)).ravel()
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
            with warnings.catch_warnings(action="error", category=scipy.integrate.ODEintWarning):
                return super().values(tape)
        except scipy.integrate.ODEintWarning:
            return np.full(self.size, np.nan)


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
    return System(tuple(with_jumps_shown(list(slopes), moving[:n])), moving[:n], moving[n:], time, length)


# For a function that reads no shared variable, whose value could change.
_lasting_system = once_per_node(_system)
