"""The standard deviations and correlations behind a packed Cholesky factor, whose own entries tell a reader little."""

import math

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from mapfit.estimate.estimate import Estimate
from mapfit.inference.quantities import quantities
from mapfit.numerics.tolerances import ON_BOUND
from mapfit.report.frames import ParameterEstimates

# PyMC's names for the transform of an LKJCholeskyCov begin with this.
PACKED_FACTOR = "cholesky-cov"


@np.errstate(all="ignore")
def spreads_of_factors(fitted: Estimate) -> ParameterEstimates | None:
    """Their rows, labelled as PyMC's own Deterministics are: ``chol_stds[0]`` and ``chol_corr[0, 1]``. None if none."""
    problem = fitted.target.problem
    labels, variables, graphs, is_correlation = [], [], [], []
    for p in problem.parameters:
        shape = problem.layout.shapes[p.name]
        if not p.transform_name.startswith(PACKED_FACTOR) or len(shape) != 1:
            continue
        packed = problem.structure.named[p.name]
        size = math.isqrt(2 * shape[0])
        rows = [packed[i * (i + 1) // 2 :][: i + 1] for i in range(size)]
        sds = [pt.sqrt((row**2).sum()) for row in rows]
        pairs = list(zip(*np.triu_indices(size, 1), strict=True))
        graphs += [*sds, *((rows[i] * rows[j][: i + 1]).sum() / sds[i] / sds[j] for i, j in pairs)]
        labels += [f"{p.name}_stds[{i}]" for i in range(size)] + [f"{p.name}_corr[{i}, {j}]" for i, j in pairs]
        variables += [f"{p.name}_stds"] * size + [f"{p.name}_corr"] * len(pairs)
        is_correlation += [False] * size + [True] * len(pairs)
    if not graphs:
        return None
    [block] = quantities(fitted.target, pt.stack(graphs))
    found, is_pair = block.at(fitted), np.array(is_correlation)
    on_bound = np.where(is_pair, 1 - np.abs(found.values) < ON_BOUND, found.values == 0)
    return ParameterEstimates(
        pd.Index(labels),
        np.array(variables),
        found.values,
        np.where(on_bound, np.nan, found.std_errors),
        is_pair & (fitted.target.estimator != "MAP"),
        np.zeros(len(labels), bool),
        found.df,
    )
