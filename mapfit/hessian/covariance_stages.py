"""What the search for maxima asks about the quadratic forms among a function's stages."""

from collections import defaultdict

import numpy as np

from mapfit.graph.tracing.kronecker_form import KroneckerForm
from mapfit.graph.tracing.program import Address, OpStage, RowStage, reads
from mapfit.hessian.function import Function
from mapfit.hessian.gaussian_form import covariance_order


def is_a_covariance(function: Function, stage: RowStage) -> bool:
    """Whether the rows of a stage are the entries of a `GaussianForm`'s matrix, or of a `KroneckerForm`'s factor."""
    sources = [reads(form)[0].source for form in function.program if covariance_order(form)]
    for form in function.program:
        if isinstance(form, OpStage) and isinstance(form.step.op, KroneckerForm):
            sources += [x.source for x in form.inputs[2:] if isinstance(x, Address)]
    return any(source and function.program[source - 1] is stage for source in sources)


def centred_vectors(function: Function) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each array of vectors (n, k) that has c > 1 centres which are parameters, with the positions (c, k) of those."""
    vectors, positions = {}, defaultdict(list)
    for stage in function.program:
        if isinstance(stage, OpStage) and covariance_order(stage):
            _, values, means = stage.inputs
            if isinstance(values, Address) or not isinstance(means, Address):
                continue
            if not means.source and means.columns.shape == (len(values), 1):
                key = values.tobytes()
                vectors[key] = values.T
                positions[key].append(means.columns[:, 0])
    distinct = {key: np.unique(columns, axis=0) for key, columns in positions.items()}
    return [(vectors[key], columns) for key, columns in distinct.items() if len(columns) > 1]
