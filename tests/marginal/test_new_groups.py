"""Prediction for known and new groups in the balanced one-way layout, whose errors have closed forms."""

import numpy as np
import pymc as pm
import pytest

import mapfit

random = np.random.default_rng(8)
GROUPS = np.arange(60) // 5
Y = 2 + random.normal(size=12)[GROUPS] + random.normal(size=60)
MEANS = Y.reshape(12, 5).mean(axis=1)


@pytest.mark.parametrize("size", [{"shape": 12}, {"dims": "school"}])
@pytest.mark.parametrize("centred", [True, False])
def test_a_number_past_the_last_group_is_a_new_group(size, centred):
    with pm.Model(coords={"school": list("abcdefghijkl")}):
        mu, tau = pm.Flat("mu"), pm.HalfFlat("tau")
        u = pm.Normal("u", mu, tau, **size) if centred else mu + tau * pm.Normal("z", **size)
        pm.Normal("y", u[pm.Data("group", GROUPS)], 1, observed=Y)
        fit = mapfit.fit()
    between = MEANS.var() - 0.2
    table = fit.predict({"group": [3, 12, 13]})
    np.testing.assert_allclose(table.estimate, Y.mean() + np.array([MEANS[3] - Y.mean(), 0, 0]) * between / MEANS.var())
    np.testing.assert_allclose(table.std_error[1:], np.sqrt(between + MEANS.var() / 12), rtol=1e-6)
    new_row = fit.predict({"group": [12]}, kind="observation")
    assert new_row.std_error.item() == pytest.approx(np.sqrt(1 + between + MEANS.var() / 12), rel=1e-6)
    assert fit.simulate(500, {"group": [12, 13]}, 1)["y"].std().item() == pytest.approx(np.sqrt(1 + between), rel=0.1)
    assert len(fit.random_effects) == 12


def test_a_survival_curve_is_for_a_new_group_as_a_prediction_is():
    with pm.Model():
        u = pm.Normal("u", pm.Flat("mu"), pm.HalfFlat("tau"), shape=12)
        pm.Normal("y", u[pm.Data("group", GROUPS)], 1, observed=Y)
        fit = mapfit.fit()
    median = mapfit.survival_quantile(fit, data={"group": [12]}, method="wald")
    assert median.estimate.item() == pytest.approx(Y.mean())
    assert median.std_error.item() == pytest.approx(np.sqrt(MEANS.var() - 0.2 + MEANS.var() / 12), rel=1e-6)
    assert mapfit.survival_curve(fit, Y.mean(), data={"group": [12]}).estimate.item() == pytest.approx(0.5)
    with pytest.raises(mapfit.ModelError, match="no draws for a group"):
        mapfit.survival_curve(fit, 1, data={"group": [12]}, method="posterior")
