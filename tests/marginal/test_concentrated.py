"""Gamma, beta and Dirichlet effects, against the closed forms that conjugacy gives."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import mapfit

COUNTS = np.array([8, 9, 7, 8, 10, 6, 8, 9, 7, 8, 11, 7])  # less spread than any of the families allows
TABLE = np.column_stack([COUNTS, COUNTS[::-1], 30 - COUNTS - COUNTS[::-1]])


def declared(family, concentration):
    """The log-likelihood of the model that this declares, as a function of the mean and the concentration."""
    if family == "gamma":
        pm.Poisson("y", pm.Gamma("t", concentration, concentration / pm.HalfFlat("m"), shape=12), observed=COUNTS)
        return lambda m, k: stats.nbinom.logpmf(COUNTS, k, k / (k + m)).sum()
    if family == "inverse gamma":
        rate = 1 / pm.InverseGamma("t", concentration, concentration / pm.HalfFlat("m"), shape=12)
        pm.Poisson("y", rate, observed=COUNTS)
        return lambda m, k: stats.nbinom.logpmf(COUNTS, k, k / (k + m)).sum()
    if family == "beta":
        mean = pm.Uniform("m", 0, 1)
        pm.Binomial("y", 30, pm.Beta("t", mean * concentration, (1 - mean) * concentration, shape=12), observed=COUNTS)
        return lambda m, k: stats.betabinom.logpmf(COUNTS, 30, m * k, (1 - m) * k).sum()
    shares = pm.Dirichlet("t", pm.Dirichlet("m", np.ones(3)) * concentration, shape=(12, 3))
    pm.Multinomial("y", 30, shares, observed=TABLE)
    return lambda m, k: stats.dirichlet_multinomial.logpmf(TABLE, m * k, 30).sum()


FAMILIES = ["gamma", "inverse gamma", "beta", pytest.param("dirichlet", marks=pytest.mark.slow)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("concentration", [0.5, 300.0])
def test_the_integral_is_the_conjugate_one(family, concentration):
    with pm.Model():
        exact = declared(family, pm.HalfFlat("k"))
        fit = mapfit.fit(fixed={"k": concentration}, quadrature=15)
    assert fit.llf == pytest.approx(exact(fit.point["m"], concentration), abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_effects_with_no_spread_leave_the_pooled_fit(family):
    with pm.Model() as model:
        exact = declared(family, pm.HalfFlat("k"))
    with pytest.warns(mapfit.FitWarning, match=r"keeps rising as k goes to \+infinity, so"):
        fit = mapfit.fit(model)
    assert fit.llf == pytest.approx(exact(fit.point["m"], 1e7), abs=1e-4)
    share = COUNTS.mean() / 30
    variance = COUNTS.mean() / 12 if "gamma" in family else share * (1 - share) / 360
    assert fit.bse.iloc[1] == pytest.approx(variance**0.5, rel=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_integral_is_the_conjugate_one(family):
    """Laplace's approximation is 0.1 to 0.3 too low here, which for normal effects would pass."""
    with pm.Model():
        exact = declared(family, pm.HalfFlat("k"))
        fit = mapfit.fit(fixed={"k": 2.0})
    assert fit.llf == pytest.approx(exact(fit.point["m"], 2.0), abs=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("size", [5, 10, 18])
def test_counts_leave_the_shares_of_a_dirichlet_vector_independent(size):
    rng, mean = np.random.default_rng(size), np.arange(1, size + 1) / size
    table = np.array([rng.multinomial(30, shares) for shares in rng.dirichlet(3 * mean, 8)])
    with pm.Model():
        pm.Multinomial("y", 30, pm.Dirichlet("t", mean * pm.HalfFlat("k"), shape=(8, size)), observed=table)
        fit = mapfit.fit()
    exact = stats.dirichlet_multinomial.logpmf(table, mean * fit.params["k"], 30).sum()
    assert fit.llf == pytest.approx(exact, abs=0.02)
