"""A posterior whose density jumps, against the exact sum over the places of a change point."""

import numpy as np
import pytest

import mapfit
from mapfit.posterior.whitening import Whitened
from tests.posterior.evidences import change_point

pytestmark = pytest.mark.filterwarnings("ignore::mapfit.FitWarning")  # the estimate is at a step


@pytest.mark.parametrize(("count", "jump"), [(12, 1.5), (12, 6), (100, 1.5)])
def test_a_change_point(count, jump):
    model, log_evidence, shares = change_point(count, jump)
    fit = mapfit.fit(model, mcmc=True, random_seed=0)
    gaps = fit.idata.posterior["c"].values.astype(int).ravel()
    np.testing.assert_allclose(np.bincount(gaps, minlength=count - 1) / len(gaps), shares, atol=0.06)
    value, error = fit.evidence()
    assert error < 0.02
    assert value == pytest.approx(log_evidence, abs=4 * error)


@pytest.mark.parametrize(
    ("log_density", "expected"),
    [
        (lambda z: (-z @ z / 2 + np.where(z[0] > 0.5, 1.0, 0.0), -z), True),
        (lambda z: (-z @ z / 2 + np.where(z[0] > 0.5, 0.01, 0.0), -z), False),
        (lambda z: (-30 * np.abs(z - 0.1).sum(), -30 * np.sign(z - 0.1)), False),
        (lambda z: (np.where(z[0] > 0.5, -np.inf, -z @ z / 2), -z), False),
        (lambda z: ((5 * z - np.exp(5 * z)).sum(), 5 - 5 * np.exp(5 * z)), False),
    ],
)
def test_a_kink_an_edge_or_a_steep_side_is_no_jump(log_density, expected):
    assert Whitened(3, log_density, lambda z: z).has_jumps == expected
