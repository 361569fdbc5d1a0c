"""Linear algebra on a stack of matrices, against PyTensor's loop over them."""

from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from mapfit.graph.backends.tensor_ops import as_function

OF_A_MATRIX = [pt.linalg.det, pt.linalg.inv, *(partial(pt.linalg.cholesky, lower=lower) for lower in (True, False))]
SOLVERS = [pt.linalg.solve, *(partial(pt.linalg.solve_triangular, lower=lower) for lower in (True, False))]


@pytest.mark.parametrize("order", [1, 3, 30])
def test_a_stack_gives_what_each_matrix_gives(order):
    random = np.random.default_rng(order)
    matrices, right = pt.tensor3(), pt.tensor(shape=(None, 1, None, None))
    graphs = [function(matrices) for function in OF_A_MATRIX]
    graphs += [solve(matrices, right, b_ndim=2) for solve in SOLVERS]
    graphs += [solve(matrices, right[..., 0], b_ndim=1) for solve in SOLVERS]
    # The two triangles differ, so that reading the wrong one shows.
    values = random.normal(size=(5, order, order)) + 4 * order * np.eye(order), random.normal(size=(2, 1, order, 4))
    expected = pytensor.function([matrices, right], graphs, mode=pytensor.Mode("py", None))(*values)
    for result, reference in zip(as_function([matrices, right], graphs)(*values), expected, strict=True):
        np.testing.assert_allclose(result, reference, 1e-10, 1e-14)


def test_a_singular_matrix_spoils_only_its_own_result():
    matrices = pt.tensor3()
    (inverses,) = as_function([matrices], [pt.linalg.inv(matrices)])(np.stack([np.zeros((2, 2)), 2 * np.eye(2)]))
    assert np.isnan(inverses[0]).all()
    np.testing.assert_array_equal(inverses[1], np.eye(2) / 2)
