"""What follows a fit carries the effects' uncertainty jointly, and takes new groups. The oracle is dense algebra."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import mapfit

random = np.random.default_rng(9)
FAMILY = np.arange(144) // 4
SITE, X = FAMILY // 6, random.normal(size=144)
Y = 10 + X + random.normal(0, 1.5, 6)[SITE] + random.normal(0, 1.2, 36)[FAMILY] + random.normal(size=144)


def posterior(fit, design, scales, n_fixed):
    """The mode of the coefficients and effects by Henderson's equations, and their covariance with known variances."""
    precision = design.T @ design / fit.params["s"] ** 2 + np.diag(np.r_[np.zeros(n_fixed), scales**-2.0])
    covariance = np.linalg.inv(precision)
    return covariance @ design.T @ Y / fit.params["s"] ** 2, covariance


@pytest.fixture(scope="module")
def slopes():
    with pm.Model() as model:
        u, v = pm.Normal("u", 0, pm.HalfFlat("su"), shape=6), pm.Normal("v", 0, pm.HalfFlat("sv"), shape=6)
        site = pm.Data("site", SITE)
        mean = pm.Flat("a") + u[site] + (pm.Flat("b") + v[site]) * pm.Data("x", X)
        pm.Normal("y", mean, pm.HalfFlat("s"), observed=Y)
    fit = mapfit.fit(model, fixed={"su": 1.5, "sv": 0.5, "s": 1.4})
    dummies = np.eye(6)[SITE]
    design = np.column_stack([np.ones(144), X, dummies, dummies * X[:, None]])
    return model, fit, *posterior(fit, design, np.repeat([1.5, 0.5], 6), 2)


def test_marginal_effects_have_the_errors_of_the_effects(slopes):
    _, fit, mode, covariance = slopes
    steps = np.eye(6)[1:] - np.eye(6)[0]
    weights = np.vstack([np.r_[0, 1, np.zeros(6), np.full(6, 1 / 6)], np.c_[np.zeros((5, 2)), steps, steps * X.mean()]])
    table = mapfit.marginal_effects(fit, ["x", "site"])
    np.testing.assert_allclose(table.estimate, weights @ mode, rtol=1e-5)
    np.testing.assert_allclose(table.std_error, np.sqrt(np.diag(weights @ covariance @ weights.T)), rtol=1e-5)


def test_a_joint_wald_test_of_effects_and_parameters(slopes):
    model, fit, mode, covariance = slopes
    u, unit = model["u"], np.eye(14)
    test = fit.wald_test([u[:2] - u[2], u[0] - u[1], model["b"] - 1])  # the third follows from the first two
    weights = np.array([unit[2] - unit[4], unit[3] - unit[4], unit[1]])
    gaps = weights @ mode - [0, 0, 1]
    assert test.df == 3
    assert test.statistic == pytest.approx(gaps @ np.linalg.solve(weights @ covariance @ weights.T, gaps), rel=1e-5)


def test_a_mean_with_no_formula_has_the_error_of_its_effect():
    tables = []
    for by_hand in (False, True):
        with pm.Model():
            mean = pm.Normal("u", pm.Flat("a"), pm.HalfFlat("su"), shape=6)[pm.Data("site", SITE)]
            if by_hand:
                pm.CustomDist("y", mean, logp=lambda y, m: pm.logp(pm.Normal.dist(m, 1.5), y), observed=Y)
            else:
                pm.Normal("y", mean, 1.5, observed=Y)
            tables.append(mapfit.fit().predict({"site": [0, 6]})[["estimate", "std_error"]])
    np.testing.assert_allclose(*tables, rtol=1e-4)


def test_a_vector_response_in_a_new_group_has_the_spread_of_the_groups():
    with pm.Model():
        mean = pm.Normal("u", pm.Flat("a"), pm.HalfFlat("su"), shape=36)[pm.Data("family", FAMILY[::2])]
        pm.MvNormal("y", mean[:, None] * np.ones(2), np.eye(2), observed=Y.reshape(-1, 2))
        fit = mapfit.fit()
    expected = np.sqrt(1 + fit.params["su"] ** 2 + fit.bse["a"] ** 2)
    np.testing.assert_allclose(fit.predict({"family": [36]}, kind="observation").std_error, expected, rtol=0.1)


def nested(style):
    with pm.Model() as model:
        a, su, sv = pm.Flat("a"), pm.HalfFlat("su"), pm.HalfFlat("sv")
        u = pm.Normal("u", a, su, shape=6)
        if style == "table":
            level = pm.Normal("v", u[:, None], sv, shape=(6, 6))[pm.Data("site", SITE), pm.Data("family", FAMILY % 6)]
        else:
            mean = u[pm.Data("site_of", np.arange(36) // 6)]
            v = pm.Normal("v", mean, sv) if style == "centred" else mean + sv * pm.Normal("z", shape=36)
            level = v[pm.Data("family", FAMILY)]
        pm.Normal("y", level, pm.HalfFlat("s"), observed=Y)
    return model


@pytest.mark.parametrize("style", ["table", "centred", "standardised"])
def test_new_groups_at_either_level(style):
    fit = mapfit.fit(nested(style), fixed={"su": 1.5, "sv": 1.2, "s": 1.4})
    design = np.column_stack([np.ones(144), np.eye(7)[SITE], np.eye(38)[FAMILY]])
    mode, covariance = posterior(fit, design, np.repeat([1.5, 1.2], [7, 38]), 1)
    # A known family, a new one at a known site, and one at a new site.
    weights = np.column_stack([np.ones(3), np.eye(7)[[0, 0, 6]], np.eye(38)[[0, 36, 37]]])
    if style == "table":
        table = fit.predict({"site": [0, 0, 6], "family": [0, 6, 6]})
        np.testing.assert_allclose(fit.predict({"site": [0], "family": [6]}), table[1:2], atol=1e-9)
    else:
        table = fit.predict({"family": [0, 36, 37], "site_of": np.r_[np.arange(36) // 6, 0, 6]})
        with pytest.raises(mapfit.ModelError, match="'site_of' has a value for each of the old groups"):
            fit.predict({"family": [36]})
    np.testing.assert_allclose(table.estimate, weights @ mode, rtol=1e-6)
    np.testing.assert_allclose(table.std_error, np.sqrt(np.diag(weights @ covariance @ weights.T)), rtol=1e-5)


@pytest.mark.parametrize("style", ["table", "centred", "standardised"])
@pytest.mark.parametrize("zero", ["su", "sv"])
def test_a_scale_fixed_at_zero_leaves_the_other_level(style, zero):
    fit = mapfit.fit(nested(style), fixed={"su": 1.5, "sv": 1.2, "s": 1.4} | {zero: 0.0})
    dummies, scale = (np.eye(36)[FAMILY], 1.2) if zero == "su" else (np.eye(6)[SITE], 1.5)
    design = np.column_stack([np.ones(144), dummies])
    mode, covariance = posterior(fit, design, np.full(dummies.shape[1], scale), 1)
    table = fit.predict()
    np.testing.assert_allclose(table.estimate, design @ mode, rtol=1e-6)
    np.testing.assert_allclose(table.std_error, np.sqrt(np.diag(design @ covariance @ design.T)), rtol=1e-5)


def test_a_new_group_with_a_predictor_of_its_own():
    size = np.arange(6.0)
    with pm.Model(coords={"site": range(6)}):
        mean = pm.Flat("a") + pm.Flat("b") * pm.Data("size", size, dims="site")
        u = pm.Normal("u", mean, pm.HalfFlat("su"), dims="site")
        pm.Poisson("y", pt.exp(u[pm.Data("index", SITE)]), observed=np.round(np.exp(Y / 4)))
        fit = mapfit.fit()
    table = fit.predict({"index": [6], "size": np.r_[size, 2.5, 7.0]})
    assert table.estimate.item() == pytest.approx(np.exp(fit.params["a"] + 2.5 * fit.params["b"]))
