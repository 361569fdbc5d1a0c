"""PyMC's differential equations, solved by Runge-Kutta steps in native loops, with those steps' exact derivatives.

At each point the mesh is refined until every step's estimate of its error is small. The solution on that mesh is then a
recurrence, and is differentiated as one: internal numerical differentiation (Bock 1981, in Modelling of Chemical
Reaction Systems, 102-125).
"""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, reduce
from typing import NamedTuple

import numpy as np
from pymc.ode import DifferentialEquation
from pytensor.graph.basic import Apply
from scipy.integrate import ODEintWarning

from mapfit.graph.backends.native import Access, Loop
from mapfit.graph.backends.numpy import generate
from mapfit.graph.backends.tensor_ops import first_output_alone, implementation
from mapfit.graph.equations import shared_values, slopes_of
from mapfit.graph.expression.node import Node, data_slot, input_slot, walk
from mapfit.graph.expression.scalar_ops import STEP_FUNCTIONS, has_unchecked_rule
from mapfit.graph.tracing.program import Address, OpStage
from mapfit.graph.tracing.runge_kutta import ORDER, System, dormand_prince, extrapolated_euler
from mapfit.graph.tracing.scalars import in_scalars
from mapfit.hessian.recurrence import MOST_ELEMENTS, VALUES, Step, Steps, loops_of
from mapfit.hessian.tape import Stage, Tape
from mapfit.hessian.tensor_op import TensorOp

# The relative error of one step, of order 4. The solution, of order 5, is then as accurate as PyMC's or more.
TOLERANCE = 1e-9
# At a jump in the right-hand side, the estimate of the error can be too small by this factor.
MARGIN_AT_A_JUMP = 100.0
# A state that passes through zero has that error relative to this share of the largest size that it has had.
LEAST_SHARE = 1e-3
# A step is cut into somewhat more pieces than its error asks for, but no more than so many, as it may be far out.
SAFETY = 1.2
MOST_PIECES = 8
# After a step with this relative error the states are not a solution, and their errors say little.
LOST = 0.1
# Each round at least halves the step that holds a jump, so after so many it is as short as rounding allows.
MOST_ROUNDS = 50
# A system that needs more explicit steps than this, and so many for each of its times, is taken to be stiff.
MOST_EXPLICIT_STEPS = 5000
STEPS_EACH_TIME = 4
# The stiff step has a matrix to eliminate, which for more states would be a wait to write out.
MOST_STIFF_STATES = 12
# A system that needs more steps than this, times its states, seldom has a solution. It is left to PyMC's solver.
MOST_VALUES = 100_000


class _Method(NamedTuple):
    """A `step`, and the `trial` loop that takes such steps and writes their estimates of error to a second array."""

    step: Step
    trial: Loop


class _Solution(NamedTuple):
    """The `stage` that solved the equation, and the `places` among its outputs of the `states` at the given times."""

    stage: Stage
    places: np.ndarray
    states: np.ndarray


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
        loops_of(_method(self._system, stiff=False).step)
        # A jump that the states or the parameters move has a derivative that no step sees.
        jumps = [x for x in walk(self._system.slopes) if _is_jump(x)]
        self.may_jump = any(x.varies for x in jumps)
        self._margin = MARGIN_AT_A_JUMP if jumps else 1.0

    @cached_property
    def _solver(self) -> "_PyMCsSolver":
        return _PyMCsSolver(self.stage)

    def _steps(self, step: Step, lengths: np.ndarray) -> Steps:
        """The memory holds the states before each step and after the last, theta, and the steps' times and lengths."""
        n, count = self._n_states, len(lengths)
        size = (count + 1) * n
        times = size + len(self._system.theta)
        starts = np.array([*range(n), *range(size, times), times, times + count, *range(n, 2 * n)], np.int64)
        steps = Steps(step, count, starts, size, times + 2 * count)
        first, theta = self.stage.inputs
        steps.copy_in(first, 0, n)
        steps.copy_in(theta, size, times - size)
        steps.copy_in(self._times[0] + np.cumsum(lengths) - lengths, times, count)
        steps.copy_in(lengths, times + count, count)
        return steps

    def _refined(self, tape: Tape, method: _Method, most: int) -> _Solution | None:
        """The solution on a mesh of accurate steps, or None if that needs over `most` of them."""
        n = self._n_states
        lengths = np.diff(self._times)
        counts = np.ones(len(lengths), int)  # of the steps from one of the equation's times to the next
        for _ in range(MOST_ROUNDS):
            steps = self._steps(method.step, lengths)
            memory = steps.memory(tape)
            errors = np.empty((len(lengths), n))
            method.trial.run(len(lengths), np.append(steps.starts, np.arange(n)), [memory, errors])
            states = memory[: steps.size].reshape(-1, n)
            reached = np.cumsum(counts)
            excess = self._margin * _excess(errors, states, reached, counts)
            if excess.max() <= 1 or (np.isnan(excess[0]) and self._cannot_start(memory[steps.starts[: -n - 1]])):
                return _Solution(steps, (reached[:, None] * n + np.arange(n)).ravel(), states[reached].ravel())
            pieces = _pieces(excess)
            if pieces.sum() > most:
                break
            lengths = np.repeat(lengths / pieces, pieces)
            counts = np.add.reduceat(pieces, reached - counts)
        return None

    def _cannot_start(self, inputs: np.ndarray) -> bool:
        """Whether the slopes have no value at the first states, theta and time, so that no step is short enough."""
        system = self._system
        return not np.isfinite(generate((*system.states, *system.theta, system.time), system.slopes)(*inputs)).all()

    def _solved(self, tape: Tape) -> _Solution:
        n_times = len(self._times)
        most = STEPS_EACH_TIME * n_times + MOST_VALUES // self._n_states
        explicit = _method(self._system, stiff=False)
        if self._n_states > MOST_STIFF_STATES:
            found = self._refined(tape, explicit, most)
        else:
            found = self._refined(tape, explicit, STEPS_EACH_TIME * n_times + MOST_EXPLICIT_STEPS)
            with suppress(NotImplementedError):
                found = found or self._refined(tape, _method(self._system, stiff=True), most)
        if found is not None:
            return found
        places = np.arange((n_times - 1) * self._n_states)
        return _Solution(self._solver, places, self._solver.values(tape)[places])

    def values(self, tape: Tape) -> np.ndarray:
        """The states at each time, and NaN for the sensitivities."""
        solution = tape.saved[self] = self._solved(tape)
        return np.append(solution.states, np.full(self.size - len(solution.states), np.nan))

    def _solution(self, tape: Tape) -> _Solution:
        """The solution, with its steps taken again on the tape, as their derivatives need."""
        solution = tape.saved[self]
        if isinstance(solution.stage, Steps) and solution.stage not in tape.saved:
            solution.stage.values(tape)
        return solution

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The outputs' tangents, of shape (size, tape.width)."""
        stage, places, _ = self._solution(tape)
        result = np.zeros((self.size, tape.width))
        result[: len(places)] = stage.jacobian(tape)[places]
        return result

    def accumulate(self, tape: Tape, weights: np.ndarray, order: int) -> None:
        """The reverse pass for the outputs times `weights`. See `Stage.accumulate`."""
        stage, places, _ = self._solution(tape)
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


def _excess(errors: np.ndarray, states: np.ndarray, reached: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each step, its greatest error as a multiple of what is allowed. `reached` are the rows of the given times."""
    sizes = np.abs(states.T)
    largest = np.repeat(np.fmax.accumulate(sizes, axis=1)[:, reached], counts, axis=1)
    allowed = TOLERANCE * (np.fmax(sizes[:, :-1], sizes[:, 1:]) + LEAST_SHARE * largest) + np.finfo(float).tiny
    return reduce(np.maximum, np.abs(errors.T) / allowed)


def _pieces(excess: np.ndarray) -> np.ndarray:
    """The number of steps that are to replace each."""
    pieces = np.where(excess <= 1, 1, np.fmin(np.ceil(SAFETY * excess ** (1 / ORDER)), MOST_PIECES)).astype(int)
    lost = ~(excess < LOST / TOLERANCE)
    if lost.any():
        later = pieces[lost.argmax() + 1 :]
        np.minimum(later, 2, out=later)
    return pieces


def _is_jump(x: Node) -> bool:
    return x.boolean or (x.op == "scalar_op" and isinstance(x.scalar_op, STEP_FUNCTIONS))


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


@lru_cache(maxsize=16)
def _method(system: System, stiff: bool) -> _Method:
    n = len(system.states)
    ends, errors = (extrapolated_euler if stiff else dormand_prince)(system)
    inputs = (*system.states, *system.theta, system.time, system.length)
    strides = (*[n] * n, *[0] * len(system.theta), 1, 1, *[n] * n)
    accesses = [Access(VALUES, place, stride, directed=False) for place, stride in enumerate(strides)]
    accesses += [Access(VALUES + 1, len(strides) + i, n, directed=False) for i in range(n)]
    trial = Loop(generate(inputs, (*ends, *errors)), accesses[: len(inputs)], accesses[len(inputs) :], backward=False)
    return _Method(Step(inputs, tuple(ends), strides), trial)
