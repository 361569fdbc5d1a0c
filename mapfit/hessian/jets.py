"""Each element's own second derivatives along a few directions, by forward mode through the stages.

A jet has a row for each element of a stage: its derivatives along the k directions, and then along m pairs of them.
"""

import numpy as np

from mapfit.hessian.function import Function
from mapfit.hessian.log_sum import LogSumStage
from mapfit.hessian.rows import Rows
from mapfit.hessian.tape import Tape, retry_keeping_zeros
from mapfit.numerics.special import multiply_keeping_zeros


def values_and_jet(function: Function, theta: np.ndarray, basis: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The elements and then their jet, (size, 1 + k + m), for `pairs` (2, m) of the columns of `basis`.

    Only stages of rows and sums over discrete variables may move along those.
    """
    start = np.pad(basis, [(0, 0), (0, pairs.shape[1])])

    def compute(keep_zeros: bool) -> np.ndarray:
        tape = Tape(function.earlier, [theta], None, keep_zeros)
        jets = {0: start}  # by source
        for source, stage in enumerate((*function.earlier, function.last), 1):
            if isinstance(stage, Rows):
                values, jets[source] = _of_rows(stage, tape, jets, pairs)
            else:
                values = stage.values(tape)
                still = np.zeros((stage.size, start.shape[1]))
                jets[source] = stage.jet(tape, jets, pairs) if isinstance(stage, LogSumStage) else still
            tape.values.append(values)
        return np.column_stack([values, jets[source]])

    return retry_keeping_zeros(compute, lambda result: np.isfinite(result).all())


def _of_rows(rows: Rows, tape: Tape, jets: dict[int, np.ndarray], pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values and the jet of f(x), by the chain rule in the predictors x."""
    times = multiply_keeping_zeros if tape.keep_zeros else np.multiply
    moving = {}
    for a, parts in enumerate(rows.parts):
        if any(jets[part.source][part.where].any() for part in parts):
            moving[a] = np.atleast_2d(sum(part.times(jets[part.source]) for part in parts))
    keys = ((), *((a,) for a in moving), *((a, b) for a in moving for b in moving if a <= b))
    derivatives = rows.per_row(tape, keys)
    jet = np.zeros((rows.size, jets[0].shape[1]))
    first, second = pairs
    for key, derivative in derivatives.items():
        if len(key) == 1:
            jet += times(derivative[:, None], moving[key[0]])
        elif len(key) == 2:
            for a, b in {key, key[::-1]}:
                jet[:, -len(first) :] += times(derivative[:, None], times(moving[a][:, first], moving[b][:, second]))
    return derivatives.get((), np.zeros(rows.size)), jet
