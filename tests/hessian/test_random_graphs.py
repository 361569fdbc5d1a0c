"""A few dozen of the graphs that `random_graphs` grows."""

import pytest

from tests.hessian.random_graphs import compare


def test_random_graphs_agree_with_pymc():
    outcomes = [compare(seed) for seed in range(36)]
    assert outcomes.count("all") >= 30


# This graph branches on whether such a root is NaN, and the BLAS kernel decides whether its Hessian is found.
BRANCHES_ON_ROUNDING = pytest.param(100188, marks=pytest.mark.xfail(reason="NaN Hessian under some BLAS kernels"))


@pytest.mark.parametrize("seed", [10068, 30142, 50055, BRANCHES_ON_ROUNDING, 200636, 201328])
def test_a_root_or_a_logarithm_of_what_cancels_to_zero(seed):
    assert compare(seed) == "all"
