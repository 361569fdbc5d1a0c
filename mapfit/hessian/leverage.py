"""Each row's share of the information, as the diagonal of a regression's hat matrix is."""

import numpy as np

from mapfit.hessian.function import Function
from mapfit.hessian.kernels import Request
from mapfit.hessian.rows import Block
from mapfit.numerics.threads import map_blocks


def leverages(function: Function, theta: np.ndarray, cov_factor: np.ndarray) -> np.ndarray:
    """For each element f of a log-likelihood, about the trace of its information in whitened coordinates: (size,).

    With the covariance factor L (p, k) and the design X_j of each predictor, it is the sum over j of
    (|f_jj| + f_j^2) / 2 |X_j L|^2. Either measure alone can be zero in a row that matters.
    """
    rows, tape = function.last, function.tape(theta, cov_factor)
    kernel = rows.kernel(tape, Request(rows.form, 2))
    jacobians = {part.source: tape.jacobian(part.source) for parts in rows.parts for part in parts}

    def of_block(block: Block) -> np.ndarray:
        derivatives = dict(zip(kernel.keys, rows.run(kernel, block, tape), strict=True))
        total = np.zeros(block.count)
        for _, j in kernel.first:
            first, *others = (part.times(jacobians[part.source]) for part in block.parts[j])
            design = sum(others, first)
            information = derivatives[j,] ** 2 + np.abs(derivatives.get((j, j), 0.0))
            total += information * (np.einsum("...k,...k", design, design) / 2)
        return total

    return np.concatenate(map_blocks(of_block, rows.blocks))
