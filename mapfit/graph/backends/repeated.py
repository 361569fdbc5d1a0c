"""A NumPy function that turns into machine code once it has been called often enough to repay the compiling."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mapfit.graph.backends.routines import Routine, compiled

# Compiling takes about as long as this many calls on short arrays. A call is then five to eight times as fast.
CALLS_BEFORE_COMPILING = 150


class Repeated:
    """`function`, from vectors of fixed lengths to a tuple of vectors and numbers.

    It must accept what `recording` passes for a vector, or raise NotImplementedError. A native result that is not
    finite is computed again in NumPy, which has the rules for that.
    """

    def __init__(self, function: Callable[..., Sequence[Any]]) -> None:
        self._function = function
        self._calls_left = CALLS_BEFORE_COMPILING
        self._routine: Routine | None = None
        self._places: list[slice | int] = []  # of the results, in the routine's one

    def __call__(self, *vectors: np.ndarray) -> Sequence[Any]:
        if self._routine is not None:
            joined = self._routine.at(np.concatenate(vectors))
            if math.isfinite(np.add.reduce(joined)):
                return [joined[place] for place in self._places]
        results = self._function(*vectors)
        self._calls_left -= 1
        if self._calls_left == 0:
            self._compile(_places_of(vectors), sum(map(len, vectors)), results)
        return results

    def _compile(self, arguments: list[slice | int], size: int, results: Sequence[Any]) -> None:
        def joined(x: Any) -> tuple[Any]:
            found = self._function(*(x[place] for place in arguments))
            return (np.concatenate([x[:0], *found]),)

        routine = compiled(joined, size, [(sum(map(np.size, results)),)])
        self._places = _places_of(results)
        self._routine = routine if routine.native else None


def _places_of(arrays: Sequence[Any]) -> list[slice | int]:
    starts = itertools.accumulate(map(np.size, arrays), initial=0)
    return [slice(start, start + len(x)) if np.ndim(x) else start for start, x in zip(starts, arrays, strict=False)]
