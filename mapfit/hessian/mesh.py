"""The lengths of the Runge-Kutta steps that solve a system to a tolerance, chosen in a native loop.

The control is the usual one (Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I, section II.4),
except that a step is a whole fraction of what remains to the next given time. So the mesh stays exactly as it is under
most small changes of the parameters, and the solution is as smooth in them as its derivatives say.
"""

from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from mapfit.graph.backends.native import WhileLoop
from mapfit.graph.backends.numpy import generate
from mapfit.graph.tracing.jumps import across_jumps, with_moving_steps
from mapfit.graph.tracing.runge_kutta import ORDER, System, dormand_prince, extrapolated_euler
from mapfit.hessian.recurrence import Step

# A state near zero has its error relative to this share of the largest size that it has had.
LEAST_SHARE = 1e-3
# One that leaves zero has had none, so its size by the next given time is foreseen by a first solution, to this
# tolerance. No step may meet even that, so one is also taken if it is below this share of the way between two times.
ROUGH_TOLERANCE = 1e-4
NEGLIGIBLE_STEP = 1e-12
# If it has overestimated a size by this factor, the tolerance was too loose, and the system is solved again.
OVERESTIMATE = 2.0
MOST_SOLUTIONS = 4
# The next step is this share of the longest that the last one's error allows, and within this factor of that step.
SAFETY = 0.85
LARGEST_CHANGE = 8.0
# Each stop adds this many to the tries that a solution may take.
TRIES_EACH_STOP = 4


class Stops(NamedTuple):
    """The `times` at which steps must end, from the first. The states are wanted at the positions `given`."""

    times: np.ndarray
    given: np.ndarray


def stops_of(times: np.ndarray, breaks: np.ndarray) -> Stops:
    """The given `times`, with some `breaks` among them."""
    merged = np.concatenate([times, breaks])
    order = (
        np.argsort(merged if times[0] < times[-1] else -merged, kind="stable") if len(breaks) else np.arange(len(times))
    )
    return Stops(merged[order], np.flatnonzero(order < len(times)))


class Mesh(NamedTuple):
    """A `step` is taken from each of the `times`, over its `lengths`.

    The `states` (m n,) are those at the m given times after the first. `reached` (m + 1,) has the number of steps by
    each given time, and `clock` has for each number of steps the given time that the last of them leads to.
    """

    step: Step
    times: np.ndarray
    lengths: np.ndarray
    reached: np.ndarray
    clock: np.ndarray
    states: np.ndarray


class _Progress(NamedTuple):
    """The numbers at the head of the loop's memory. The states and theta follow, and then the states' largest sizes."""

    tolerance: Any
    negligible: Any
    n_intervals: Any
    tries_left: Any
    wanted: Any = np.inf  # the length of the next step
    interval: Any = 0.0
    elapsed: Any = 0.0  # within that interval
    taken: Any = 0.0


class Method:
    """One kind of `step` for a system: explicit, or for a stiff one."""

    def __init__(self, system: System, stiff: bool) -> None:
        n = self._n_states = len(system.states)
        take_a_step = extrapolated_euler if stiff else dormand_prince
        ends, errors = across_jumps(system, *take_a_step(system))
        moving = with_moving_steps(system)
        outputs = ends if moving is system else across_jumps(system, *take_a_step(moving))[0]
        inputs = (*system.states, *system.theta, system.time, system.length)
        self.step = Step(inputs, tuple(outputs), (*[n] * n, *[0] * len(system.theta), 1, 1, *[n] * n))
        self._trial = generate(inputs, (*ends, *errors))
        self._n_inputs = n + len(system.theta)

    @cached_property
    def _loop(self) -> WhileLoop:
        return WhileLoop(self._try_a_step, 5)

    def mesh(self, inputs: np.ndarray, stops: Stops, tolerance: float, tries: int) -> Mesh | None:
        """The mesh for `inputs`, the first states and theta. None if it needs too many `tries`."""
        times = stops.times
        n, count = self._n_states, len(times) - 1
        most = tries + TRIES_EACH_STOP * len(times)
        ends = np.zeros((count + 1, 1 + 2 * n))
        starts, lengths = np.empty(most), np.empty(most)
        numbers = inputs.tolist()

        def solve(tolerance: float, negligible: float = 0.0) -> _Progress:
            memory = np.array([*_Progress(tolerance, negligible, count, most), *numbers, *map(abs, numbers[:n])])
            self._loop.run(memory, times, ends[1:], starts, lengths)
            return _Progress(*memory[: len(_Progress._fields)].tolist())

        def solve_with_foresight() -> _Progress | None:
            sizes = ends[:, 1 + n :]
            if not solve(ROUGH_TOLERANCE, NEGLIGIBLE_STEP).tries_left:
                return None
            for _ in range(MOST_SOLUTIONS):
                foreseen = sizes.copy()
                end = solve(tolerance)
                if not (foreseen > OVERESTIMATE * sizes).any():
                    return end
            return None

        end = solve(tolerance) if all(numbers[:n]) else None
        if end is None or (end.interval < count and end.tries_left):
            end = solve_with_foresight()
        if end is None or end.interval < count:
            return None
        ends, taken = ends.take(stops.given, axis=0), int(end.taken)
        reached = ends[:, 0].astype(np.int64)
        clock = reached.searchsorted(np.arange(taken + 1)).astype(np.int64, copy=False)
        return Mesh(self.step, starts[:taken], lengths[:taken], reached, clock, ends[1:, 1 : 1 + n].ravel())

    def _try_a_step(self, memory: Any, times: Any, ends: Any, starts: Any, lengths: Any) -> Any:
        """One turn of the loop, which says whether it goes on.

        Each interval has a row in `ends`: the number of steps by its end, the states, and their largest sizes so far,
        which the next solution reads. Each step has its place in `starts` and in `lengths`.
        """
        n, head = self._n_states, len(_Progress._fields)
        at = _Progress(*(memory[i] for i in range(head)))
        inputs = [memory[head + i] for i in range(self._n_inputs)]
        sizes = [memory[head + self._n_inputs + j] for j in range(n)]
        row = at.interval * (1 + 2 * n)
        foreseen = [ends[row + (1 + n + j)] for j in range(n)]
        start = times[at.interval]
        span = times[at.interval + 1] - start
        pieces = np.maximum(np.ceil(abs(span - at.elapsed) / at.wanted), 1.0)
        length = (span - at.elapsed) / pieces
        results = self._trial(*inputs, start + at.elapsed, length)

        excesses = []
        for old, new, error, size, later in zip(inputs, results, results[n:], sizes, foreseen, strict=False):
            allowed = at.tolerance * (np.maximum(abs(old), abs(new)) + LEAST_SHARE * np.maximum(size, later))
            excesses.append(np.where(np.isfinite(new), abs(error) / (allowed + np.finfo(float).tiny), np.nan))
        excess = reduce(np.maximum, excesses)
        is_negligible = (abs(length) < at.negligible * abs(span)) & np.isfinite(excess)
        accepted = (excess <= 1) | is_negligible
        arrived = accepted & (pieces == 1)
        factor = np.minimum(SAFETY * excess ** (-1 / ORDER), LARGEST_CHANGE)
        factor = np.where(factor > 1 / LARGEST_CHANGE, factor, 1 / LARGEST_CHANGE)  # and so if it is NaN
        wanted = abs(length) * np.where(is_negligible, np.maximum(factor, 1.0), factor)
        after = at._replace(
            tries_left=at.tries_left - 1,
            wanted=np.where(accepted & (factor == LARGEST_CHANGE), np.maximum(wanted, at.wanted), wanted),
            interval=at.interval + arrived,
            elapsed=np.where(arrived, 0.0, np.where(accepted, at.elapsed + length, at.elapsed)),
            taken=at.taken + accepted,
        )

        for i, value in enumerate(after):
            memory[i] = value
        starts[at.taken], lengths[at.taken] = start + at.elapsed, length
        ends[row] = after.taken
        for j in range(n):
            state = memory[head + j] = ends[row + (1 + j)] = np.where(accepted, results[j], inputs[j])
            size = memory[head + self._n_inputs + j] = np.maximum(sizes[j], abs(state))
            ends[row + (1 + n + j)] = np.where(arrived, size, foreseen[j])
        can_advance = abs(after.elapsed) + after.wanted > abs(after.elapsed)
        return (after.interval < at.n_intervals) & (after.tries_left > 0) & can_advance


@lru_cache(maxsize=16)
def method_of(system: System, stiff: bool) -> Method:
    """The method, which keeps its machine code."""
    return Method(system, stiff)
