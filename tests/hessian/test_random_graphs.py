"""A few dozen of the graphs that `random_graphs` grows."""

import pytest

from tests.hessian.random_graphs import compare


def test_random_graphs_agree_with_pymc():
    outcomes = [compare(seed) for seed in range(36)]
    assert outcomes.count("all") >= 30


@pytest.mark.parametrize("seed", [10068, 30142, 50055, 100188, 200636, 201328, 300200, 600632])
def test_a_root_or_a_logarithm_of_what_cancels_to_zero(seed):
    assert compare(seed) == "all"


@pytest.mark.parametrize(
    "seed", [300834, 200119, 201361], ids=["an angle of a signed zero", "a masked NaN", "a saturated softmax"]
)
def test_the_corners_of_floating_point(seed):
    assert compare(seed) == "all"


def test_a_fused_loop_in_which_two_sigmoids_have_one_negated_argument():
    assert compare(501908) == "all"
