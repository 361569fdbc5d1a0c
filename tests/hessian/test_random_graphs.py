"""A few dozen of the graphs that `random_graphs` grows."""

from tests.hessian.random_graphs import compare


def test_random_graphs_agree_with_pymc():
    outcomes = [compare(seed) for seed in range(36)]
    assert outcomes.count("all") >= 30
