import bambi
import numpy as np
import pandas as pd
import pytest

import mapfit
from mapfit.formula.bambi import from_bambi, is_bambi
from tests.formula.support import PYTHON, simulated
from tests.reference import assert_matches, load

DATA = simulated().assign(x=lambda d: d.x + 5, level=lambda d: d.rating.astype(str))
DATA = DATA.astype({"group": "category", "level": "category"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "family"), [("real ~ x + group", "gaussian"), ("level ~ x + group", "categorical")]
)
def test_the_posterior_is_bambis_with_the_intercept_uncentred(formula, family):
    original = bambi.Model(formula, DATA, family=family)
    model, penalties = from_bambi(original)
    assert is_bambi(original)
    assert not original.built
    assert original.center_predictors
    assert penalties == ("Intercept_prior",)

    original.build()
    rng, theirs = np.random.default_rng(0), original.backend.model
    shapes = {name: np.shape(value) for name, value in theirs.initial_point().items()}
    point = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
    shares = DATA.group.value_counts(normalize=True)[["b", "c"]].to_numpy()
    centred = point | {"Intercept": point["Intercept"] + DATA.x.mean() * point["x"] + shares @ point["group"]}
    np.testing.assert_allclose(model.compile_logp(mode=PYTHON)(point), theirs.compile_logp(mode=PYTHON)(centred))


@pytest.mark.parametrize(
    ("formula", "family", "ours"),
    [
        ("real ~ x + group", "gaussian", "normal"),
        ("binary ~ x + group", "bernoulli", "bernoulli"),
        ("count ~ x + offset(z)", "negativebinomial", "negativebinomial"),
        ("level ~ x", "categorical", "categorical"),
        ("rating ~ x", "cumulative", "ordered"),
    ],
)
def test_the_mle_has_the_declared_names_and_intercept(formula, family, ours):
    data = DATA.assign(rating=pd.Categorical(DATA.rating, ordered=True))
    fit = mapfit.fit(bambi.Model(formula.replace("rating ~", "rating ~ 0 +"), data, family=family), priors=False)
    peer = mapfit.fit(mapfit.regression(formula, data, ours))
    assert "x" in fit.point
    assert fit.llf == pytest.approx(peer.llf)
    np.testing.assert_allclose(np.sort(fit.params), np.sort(peer.params), rtol=1e-6)
    np.testing.assert_allclose(np.sort(fit.bse), np.sort(peer.bse), rtol=1e-6)


def test_group_effects_are_integrated_out():
    case, data = load("cbpp_glmm_laplace")
    formula = "p(incidence, size) ~ period_2 + period_3 + period_4 + (1|herd)"
    fit = mapfit.fit(bambi.Model(formula, data, family="binomial"), priors=False)
    assert list(fit.params.index) == ["Intercept", "period_2", "period_3", "period_4", "1|herd_sigma"]
    assert_matches(case, fit.params, fit.bse, fit.llf)


def test_separation_is_not_hidden_by_bambis_clipped_link():
    data = pd.DataFrame({"x": [-3, -2, -1, 1, 2, 3], "y": [0, 0, 0, 1, 1, 1]})
    with pytest.warns(mapfit.FitWarning, match="separation"):
        assert not mapfit.fit(bambi.Model("y ~ x", data, family="bernoulli"), priors=False).converged


def test_potentials_see_the_centred_intercept():
    flat = {"Intercept": bambi.Prior("Flat"), "x": bambi.Prior("Flat"), "sigma": 1.0}
    potentials = [("Intercept", lambda a: -0.5 * (a / 0.05) ** 2), (("Intercept", "x"), lambda a, b: 0 * a * b)]
    fit = mapfit.fit(bambi.Model("real ~ x", DATA, priors=flat, potentials=potentials))
    slope = np.polyfit(DATA.x, DATA.real, 1)[0]
    centred = DATA.real.sum() / (len(DATA) + 0.05**-2)
    np.testing.assert_allclose(fit.params[["Intercept", "x"]], [centred - slope * DATA.x.mean(), slope])


def test_weights_and_clusters_follow_the_rows_that_dropna_keeps():
    data = DATA.assign(x=DATA.x.mask(DATA.index % 50 == 3), z=np.nan).set_axis([0] * len(DATA))
    peer = mapfit.fit(mapfit.regression("real ~ x", data), weights="n", cluster="rating")
    for weights in ("n", data.n.to_numpy(), data.n[data.x.notna()]):
        fit = mapfit.fit(bambi.Model("real ~ x", data, dropna=True), priors=False, weights=weights, cluster="rating")
        np.testing.assert_allclose(fit.bse[["Intercept", "x"]], peer.bse.iloc[:2], rtol=1e-6)


@pytest.mark.parametrize("version", ["0.20.0", "0.9.3", "0.17.1.dev4+g1a2b3c"])
def test_an_old_bambi_is_told_to_upgrade(monkeypatch, version):
    model = bambi.Model("real ~ x", DATA)
    monkeypatch.setattr(bambi, "__version__", version)
    with pytest.raises(mapfit.ModelError, match=r"needs Bambi 0\.21 or later.*Upgrade"):
        mapfit.fit(model)


def test_bambis_internals_are_as_the_conversion_assumes():
    changed = "Bambi's internals have changed: update mapfit/formula/bambi.py"
    model = bambi.Model("real ~ x", DATA)
    used = {
        model: ["_components", "conditional_parameters", "center_predictors", "data"],
        bambi.backend: ["PyMCModel"],
        bambi.backend.utils: ["get_distribution_from_prior"],
    }
    for owner, names in used.items():
        assert [name for name in names if not hasattr(owner, name)] == [], changed
    [component] = model.conditional_parameters.values()
    assert component is model._components["mu"], changed
    assert component.terms == {"Intercept": component.intercept_term, **component.common_terms}, changed
    assert all(hasattr(component.common_terms["x"], name) for name in ("alias", "name", "prior", "data")), changed
    assert {"identity", "log", "logit", "probit", "cloglog"} <= set(bambi.backend.PyMCModel.INVLINKS), changed
