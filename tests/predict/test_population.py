"""Predictions for a typical group, and averaged over the groups."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special

import mapfit

X = np.array([-1.0, 0.0, 2.0])


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    g, x = np.repeat(np.arange(25), 12), random.normal(size=300)
    a, b = random.normal(size=(2, 25))
    eta = 0.5 + 0.8 * a[g] + (0.3 + 0.2 * a[g] + 0.4 * b[g]) * x
    latent = eta + random.logistic(size=300)
    columns = {"y": eta + random.normal(size=300), "count": random.poisson(np.exp(eta)), "yes": 1 * (latent > 0)}
    return pd.DataFrame({"g": g, "x": x, "grade": np.digitize(latent, [0, 1.5]), **columns})


def agrees(table, fit, function):
    """The table has the values of a function of the parameters, and its errors by the delta method."""
    theta = fit.params.to_numpy()
    slopes = np.array([function(theta + step) - function(theta - step) for step in 1e-6 * np.eye(len(theta))]) / 2e-6
    np.testing.assert_allclose(table.estimate, function(theta), rtol=1e-6)
    variances = np.diag(slopes.T @ fit.cov_params().to_numpy() @ slopes)
    np.testing.assert_allclose(table.std_error, np.sqrt(variances), rtol=1e-4)


def test_counts_with_correlated_slopes_have_the_lognormal_mean(data):
    fit = mapfit.fit(mapfit.regression("count ~ x + (x | g)", data, "poisson"), quadrature=1)

    def average(t):
        return np.exp(t[0] + t[1] * X + (t[2] ** 2 + 2 * t[2] * t[3] * t[4] * X + (t[3] * X) ** 2) / 2)

    agrees(fit.predict({"x": X}, effects="zero"), fit, lambda t: np.exp(t[0] + t[1] * X))
    agrees(fit.predict({"x": X, "g": [0, 1, 99]}, effects="average"), fit, average)
    agrees(fit.predict({"x": X}, parameter="mu", effects="average"), fit, average)
    for effects in ("zero", "average"):
        agrees(fit.predict({"x": X}, parameter="link", effects=effects), fit, lambda t: t[0] + t[1] * X)
    with pytest.raises(mapfit.ModelError, match="effects"):
        fit.predict(effects="none")


@pytest.mark.parametrize("form", ["centred", "scaled", "about the intercept"])
def test_a_hand_written_logistic_model(data, form):
    with pm.Model() as model:
        a, b, sd = pm.Flat("a"), pm.Flat("b"), pm.HalfFlat("sd")
        if form == "centred":
            level = a + pm.Normal("u", 0, sd, shape=25)
        elif form == "scaled":
            level = a + sd * pm.Normal("u", shape=25)
        else:
            level = pm.Normal("u", a, sd, shape=25)
        pm.Bernoulli("yes", logit_p=level[data.g.to_numpy()] + b * data.x.to_numpy(), observed=data.yes)
    fit, x, z = mapfit.fit(model), data.x.to_numpy(), np.linspace(-9, 9, 181)
    weights = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()
    agrees(fit.predict(effects="zero"), fit, lambda t: special.expit(t[0] + t[1] * x))
    agrees(fit.predict(effects="average"), fit, lambda t: weights @ special.expit(t[0] + t[1] * x + t[2] * z[:, None]))


@pytest.mark.parametrize("effects", ["zero", "average"])
def test_under_reml_the_prediction_at_the_origin_is_the_intercept(data, effects):
    fit = mapfit.fit(mapfit.regression("y ~ x + (1 | g)", data), reml=True)
    intercept, columns = fit.derived("beta[Intercept]"), ["estimate", "std_error", "lower", "upper", "df"]
    for parameter in (None, "link"):
        table = fit.predict({"x": [0.0]}, parameter=parameter, effects=effects)
        np.testing.assert_allclose(table[columns], intercept[columns], rtol=1e-5)
    between = fit.params["sd_g[Intercept]"] ** 2 if effects == "average" else 0.0
    table = fit.predict({"x": [0.0]}, "observation", effects=effects)
    np.testing.assert_allclose(
        table.std_error**2, intercept.std_error**2 + fit.params["sigma"] ** 2 + between, rtol=1e-5
    )


def test_averaged_levels_add_up_and_give_the_mean_code(data):
    fit = mapfit.fit(mapfit.regression("grade ~ x + (1 | g)", data, "ordered"))
    levels = fit.predict({"x": X}, effects="average").estimate.unstack()
    np.testing.assert_allclose(levels.sum(axis=1), 1.0)
    np.testing.assert_allclose(fit.predict({"x": X}, "observation", effects="average").estimate, levels @ np.arange(3))


def test_without_effects_the_choice_changes_nothing(data):
    fit = mapfit.fit(mapfit.regression("count ~ x", data, "poisson"))
    pd.testing.assert_frame_equal(fit.predict(effects="average"), fit.predict())
