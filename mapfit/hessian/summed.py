"""Kernels with many predictors that all rows share, whose derivatives in those are added up in a native loop.

Such are the kernels of a mixture or of a small covariance, with hundreds of second derivatives. Only their sums matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mapfit.graph.backends.row_loop import RowLoop, row_loop
from mapfit.hessian.kernels import Kernel
from mapfit.hessian.predictors import Form

# Compiling takes as long as some tens of passes in NumPy. A row with so many predictors, and so many of them shared, is
# seldom concave, so a search follows with hundreds of passes.
FEWEST_PREDICTORS = 8
FEWEST_SHARED = 6
# With fewer rows a pass is mostly the time of calls, and with more predictors the compiler would be a wait.
FEWEST_ROWS = 256
MOST_PREDICTORS = 48


def is_worth_summing(form: Form, rows: int) -> bool:
    """Whether the second derivatives of so many rows are to go through `summed`."""
    shared = sum(not x.rows for x in form.nodes)
    return rows >= FEWEST_ROWS and shared >= FEWEST_SHARED and FEWEST_PREDICTORS <= len(form.nodes) <= MOST_PREDICTORS


class Sums(NamedTuple):
    """For m points and s predictors, the summed derivatives: `first` (m, s), and `second` (m, s, s), an upper triangle.

    They are zero for a predictor that differs by row. `rest` has the other outputs in each row, with no weights.
    """

    first: np.ndarray
    second: np.ndarray
    rest: np.ndarray


@dataclass(frozen=True, eq=False)
class Summed:
    """A "rows" kernel as a `loop`. `rest` has the keys that it does not sum, and the value is the first of those."""

    loop: RowLoop
    rest: Kernel
    size: int  # the number of predictors
    places: tuple[np.ndarray, np.ndarray]  # of each sum, in a matrix with the first derivatives as an added last row

    def __call__(self, inputs: Sequence[Any], weights: np.ndarray | None, shape: tuple[int, int]) -> Sums:
        """The results for m points and n rows, from arguments as `RowLoop` takes them."""
        sums, rest = self.loop(inputs, weights, shape)
        matrix = np.zeros((shape[0], self.size + 1, self.size))
        matrix[:, *self.places] = sums
        return Sums(matrix[:, -1], matrix[:, :-1], rest)


@lru_cache(maxsize=64)
def summed(form: Form, kernel: Kernel) -> Summed | None:
    """A "rows" kernel of the form as a native loop, or None if it has no native form."""
    by_row = tuple(x.rows for x in (*form.nodes, *kernel.columns))
    is_summed = {key: bool(key) and not any(by_row[i] for i in key) for key in kernel.keys}
    loop = row_loop(kernel.function, by_row, tuple(is_summed.values()))
    if loop is None:
        return None
    rest = replace(kernel, keys=tuple(key for key in kernel.keys if not is_summed[key]))
    rows, columns = np.array([(-1, *key)[-2:] for key in kernel.keys if is_summed[key]], int).reshape(-1, 2).T
    return Summed(loop, rest, len(form.nodes), (rows, columns))


def unsummed(form: Form, kernel: Kernel) -> RowLoop | None:
    """A "rows" kernel of the form as a native loop that keeps every output by row, or None if it has no native form."""
    return row_loop(kernel.function, tuple(x.rows for x in (*form.nodes, *kernel.columns)), (False,) * len(kernel.keys))
