"""`predict(parameter=)`, against the delta method written out."""

import numpy as np
import pymc as pm
import pytest
from scipy import special

import mapfit
from tests.formula.support import simulated

DATA = simulated()
NEW = {"x": [-1.0, 2.0], "z": [0.5, -1.0]}


def linear(fit, variable, column):
    labels = [label for label in fit.params.index if label.startswith(f"{variable}[")]
    design = np.column_stack([np.ones(2), NEW[column]])
    return design @ fit.params[labels], np.sqrt(np.diag(design @ fit.cov_params().loc[labels, labels] @ design.T))


@pytest.mark.parametrize("family", ["zeroinflatednegativebinomial", "hurdlenegativebinomial"])
def test_each_parameter_of_a_formula(family):
    fit = mapfit.fit(mapfit.regression("some_count ~ x", DATA, family, psi="~ z"))
    for name, inverse, (eta, error) in [
        ("link", lambda x: x, linear(fit, "beta", "x")),
        ("mu", np.exp, linear(fit, "beta", "x")),
        ("psi", special.expit, linear(fit, "beta_psi", "z")),
    ]:
        expected = inverse(eta[:, None] + special.ndtri([0.5, 0.025, 0.975]) * error[:, None])
        np.testing.assert_allclose(fit.predict(NEW, parameter=name)[["estimate", "lower", "upper"]], expected, 1e-8)
    alpha = fit.predict(parameter="alpha")
    np.testing.assert_allclose(alpha[["estimate", "std_error"]], [[fit.params["alpha"], fit.bse["alpha"]]] * len(DATA))
    with pytest.raises(mapfit.ModelError, match="Did you mean 'psi'"):
        fit.predict(parameter="pis")


def test_a_link_for_each_level_and_a_censored_response():
    fit = mapfit.fit(mapfit.regression("group ~ x", DATA, "categorical"))
    link = fit.predict(NEW, parameter="link")["estimate"].unstack()
    assert list(link.columns) == ["b", "c"]
    np.testing.assert_allclose(link, np.column_stack([np.ones(2), NEW["x"]]) @ fit.point["beta"])
    fit = mapfit.fit(mapfit.regression("positive ~ x", DATA, "weibull", event="binary"))
    np.testing.assert_allclose(fit.predict(NEW, parameter="beta")["estimate"], np.exp(linear(fit, "beta", "x")[0]))


def test_a_hand_written_model_has_pymcs_names():
    with pm.Model():
        x, z = pm.Data("x", DATA.x), pm.Data("z", DATA.z)
        b, c = pm.Flat("b", shape=2), pm.Flat("c", shape=2)
        psi, mu = pm.math.sigmoid(c[0] + c[1] * z), pm.math.exp(b[0] + b[1] * x)
        pm.ZeroInflatedNegativeBinomial("y", psi=psi, mu=mu, alpha=pm.HalfFlat("a"), observed=DATA.some_count)
        fit = mapfit.fit()
    eta, error = linear(fit, "c", "z")
    p = special.expit(eta)
    np.testing.assert_allclose(fit.predict(NEW, parameter="psi").iloc[:, :2].T, [p, p * (1 - p) * error], 1e-8)
    np.testing.assert_allclose(fit.predict(NEW, parameter="mu")["estimate"], np.exp(linear(fit, "b", "x")[0]))
    np.testing.assert_allclose(fit.predict(NEW, parameter="alpha")["std_error"], fit.bse["a"])
