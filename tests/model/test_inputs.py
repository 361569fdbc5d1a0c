"""Models and data as users have them: the clean result, or an error that names the cause."""

import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from pymc.model.transform.optimization import freeze_dims_and_data

import mapfit
from mapfit import ModelError

X, Y = np.array([1.0, 2, 3, 4, 6, 9]), np.array([1, 0, 2, 5, 4, 11])
imputing = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning", "ignore:.*in cast")  # PyMC's


def poisson(x=X, y=Y):
    with pm.Model() as model:
        pm.Poisson("counts", pt.exp(pm.Flat("a") + pm.Flat("b") * x), observed=y)
    return model


def changed(array, row, value):
    array = np.array(array, float)
    array[row] = value
    return array


def same(fit, other, rtol=1e-7):  # a solve stops within 1e-7 standard errors
    np.testing.assert_allclose([fit.params, fit.bse], [other.params, other.bse], rtol=rtol)
    assert fit.llf == pytest.approx(other.llf, rel=rtol)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.float16, np.float32])
@pytest.mark.parametrize("hold", [pt.as_tensor, lambda x: pm.Data("x", x)])
def test_small_types_are_computed_in_double(dtype, hold):
    def fit(kind):
        with pm.Model():
            x = hold((X * 10).astype(kind))
            pm.Gamma("y", alpha=pm.HalfFlat("a") * pt.log(x), beta=pm.HalfFlat("b") / x**2, observed=Y + 1)
            return mapfit.fit()

    same(fit(dtype), fit(float))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("form", ["scalar", "matrix", "data"])
def test_a_predictor_that_is_not_a_number(value, form):
    x = changed(X, [3, 5], value)
    with pm.Model():
        b = pm.Flat("b", shape=1)
        eta = x[:, None] @ b if form == "matrix" else b[0] * (pt.as_tensor(x) if form == "scalar" else pm.Data("x", X))
        if form == "data":
            pm.modelcontext(None)["x"].set_value(x)
        pm.Bernoulli("success", logit_p=pm.Flat("a") + eta, observed=Y > 1)
        with pytest.raises(ModelError, match=r"'success'.*row 3"):
            mapfit.fit()


@pytest.mark.parametrize(
    ("declare", "y"),
    [
        (lambda t, y: pm.Poisson("y", t, observed=y), [1, 2, -1, -1]),
        (lambda t, y: pm.Poisson("y", t, observed=pm.Data("held", y)), [1, 2, 2.7, 3]),
        (lambda t, y: pm.NegativeBinomial("y", mu=t, alpha=pm.HalfFlat("a"), observed=y), [1, 2, -1, 3]),
        (lambda t, y: pm.ZeroInflatedPoisson("y", psi=pm.Uniform("p"), mu=t, observed=y), [1, 0, -1, 3]),
        (lambda t, y: pm.Bernoulli("y", logit_p=pt.log(t), observed=y), [0, 1, 2, 1]),
        (lambda t, y: pm.Binomial("y", 3, logit_p=pt.log(t), observed=y), [0, 1, 4, 1]),
        (lambda t, y: pm.Categorical("y", logit_p=pt.stack([t, 0]), observed=y), [0, 1, 2, 1]),
        (lambda t, y: pm.Gamma("y", t, 1, observed=y), [1.0, 2, -3, 4]),
        (lambda t, y: pm.Gamma("y", t, 1, observed=y), [1.0, 2, 0, 4]),
        (lambda t, y: pm.Weibull("y", t, pm.HalfFlat("b"), observed=y), [1.0, 2, 0, 4]),
        (lambda t, y: pm.LogNormal("y", t, 1, observed=y), [1.0, 2, 0, 4]),
        (lambda t, y: pm.Beta("y", t, pm.HalfFlat("b"), observed=y), [0.1, 0.4, 1, 0.3]),
        (lambda t, y: pm.Normal("y", t, 1, observed=y), [1.0, 2, np.inf, 4]),
        (lambda t, y: pm.Normal("y", t, np.array([1, 1, -1, 1]), observed=y), [1.0, 2, 3, 4]),
        (lambda t, y: pm.Censored("y", pm.Exponential.dist(t), lower=None, upper=5, observed=y), [1.0, 5, 6, 4]),
    ],
)
def test_an_impossible_row(declare, y):
    with pm.Model():
        declare(pm.HalfFlat("t"), np.array(y))
        with pytest.raises(ModelError, match=r"'y'.*row 2"):
            mapfit.fit()


@imputing
def test_rows_keep_their_numbers_when_some_are_missing():
    with pytest.raises(ModelError, match=r"'counts'.*row 4"):
        mapfit.fit(poisson(changed(X, 4, np.nan), changed(Y, 1, np.nan)))


@imputing
@pytest.mark.parametrize("wrap", [np.asarray, pd.Series, np.ma.masked_invalid])
def test_an_empty_row_is_left_out(wrap):
    fit = mapfit.fit(poisson(changed(X, 2, np.nan), wrap(changed(Y, 2, np.nan))))
    same(fit, mapfit.fit(poisson(np.delete(X, 2), np.delete(Y, 2))))
    assert fit.nobs == 5


@imputing
@pytest.mark.parametrize("family", ["censored", "multivariate", "matrix", "mixture"])
def test_missing_responses_of_other_kinds(family):
    def fit(y, x):
        with pm.Model():
            mu = pm.Flat("a") + pm.Flat("b") * x
            if family == "censored":
                pm.Censored("y", pm.Normal.dist(mu, pm.HalfFlat("s")), lower=0, upper=None, observed=y)
            elif family == "mixture":
                pm.ZeroInflatedPoisson("y", psi=0.9, mu=pt.exp(mu), observed=y)
            elif family == "matrix":
                pm.Normal("y", mu[:, None], 1, observed=np.column_stack([y, y + 1]))
            else:
                pm.MvNormal("y", pt.stack([mu, mu], 1), np.eye(2) + 1, observed=np.column_stack([y, y + 1]))
            return mapfit.fit()

    gappy = fit(changed(Y, 2, np.nan), changed(X, 2, np.nan))
    same(gappy, fit(np.delete(Y, 2), np.delete(X, 2)))
    assert gappy.nobs == 5


@pytest.mark.parametrize("flip", [False, True])
def test_a_response_that_broadcasts_by_accident(flip):
    with pm.Model(), pytest.raises(ValueError, match=r"(?i)shape|dimension"):  # noqa: PT012
        mu = pm.Flat("b") * (X[:, None] if flip else X)
        pm.Normal("y", mu, 1, observed=Y if flip else Y[:, None])
        mapfit.fit()


def test_a_discrete_variable_can_be_fixed():
    with pm.Model():
        switch = pm.DiscreteUniform("switch", 0, 5)
        pm.Poisson("y", pm.HalfFlat("rate", shape=2)[(np.arange(6) >= switch).astype(int)], observed=Y)
        with pytest.raises(ModelError, match=r"'switch'.*whole numbers"):
            mapfit.fit(fixed={"switch": 2.5})
        fit = mapfit.fit(fixed={"switch": 3})
    assert list(fit.params) == pytest.approx([3, 1, 20 / 3])
    assert fit.n_params == 2


def test_nothing_to_fit():
    with pm.Model():
        pm.Flat("a")
        with pytest.raises(ModelError, match="no data"):
            mapfit.fit()
    with pm.Model():
        pm.Normal("y", observed=X)
        with pytest.raises(ModelError, match="no free variable"):
            mapfit.fit()
    with pytest.raises(ModelError, match="no model"):
        mapfit.fit()
    with pytest.raises(ModelError, match="PyMC model"):
        mapfit.fit("y ~ x")


@pytest.mark.parametrize("keyword", ["initvals", "fixed"])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"sigam": 1}, "Did you mean 'sigma'"),
        ({"beta[z]": 1}, r"Did you mean 'beta\["),
        ({"sigma": -1}, "'sigma' is -1, outside its support, which is 0 to inf"),
        ({"beta": [1, 2, 3]}, r"shape \(2,\)"),
        ({"sigma": np.nan}, "finite"),
    ],
)
def test_bad_names_and_values(keyword, values, message):
    with pm.Model(coords={"term": ["one", "x"]}):
        beta = pm.Flat("beta", dims="term")
        pm.Normal("y", beta[0] + beta[1] * X, pm.HalfFlat("sigma"), observed=Y)
        with pytest.raises(ModelError, match=message):
            mapfit.fit(**{keyword: values})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"weights": [1, 2]}, "6 rows.* 2"),
        ({"weights": [1, 1, -2, 1, 1, 1]}, "-2 in row 2"),
        ({"method": "newtonian"}, "newtonian"),
        ({"options": {"tolerance": 1}}, "tolerance"),
        ({"penalties": ["a"]}, "Potentials"),
        ({"random": ["c"]}, "random="),
        ({"random": True}, "random="),
        ({"fixed": ["a"]}, "dict"),
        ({"priors": "no"}, "True or False"),
        ({"random_seed": "a"}, "random_seed="),
        ({"quadrature": 5}, "has none"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises(ModelError, match=message):
        mapfit.fit(poisson(), **keywords)


def test_a_scalar_potential_must_be_explained():
    with pm.Model():
        mu = pm.Flat("mu")
        pm.Normal("y", mu, 1, observed=[1.5, 2.5])
        pm.Potential("ridge", -(mu**2) / 2)
        with pytest.raises(ModelError, match=r"'ridge'.*penalties="):
            mapfit.fit()
        penalised, as_data = mapfit.fit(penalties=["ridge"]), mapfit.fit(penalties=())
        assert mapfit.fit(penalties=["ridge"], priors=False).params["mu"] == pytest.approx(2)
    assert penalised.params["mu"] == as_data.params["mu"] == pytest.approx(4 / 3)
    assert penalised.llf - as_data.llf == pytest.approx(8 / 9)
    assert (penalised.nobs, "MAP" in str(penalised), "MAP" in str(as_data)) == (2, True, False)
    assert np.isnan([as_data.nobs, as_data.bic]).all()


def test_too_many_parameters():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu", shape=5001), observed=np.zeros(5001))
        with pytest.raises(ModelError, match=r"5,001.*5,000"):
            mapfit.fit()


def test_a_fit_keeps_its_own_data_and_changes_nothing():
    x, y = X.copy(), Y.astype(float)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("b", initval=1.0) * x + pm.Data("offset", np.zeros(6)), 1, observed=y)
    before = model.str_repr(), dict(model.rvs_to_initial_values)
    fit = mapfit.fit(model)
    assert (model.str_repr(), model.rvs_to_initial_values) == before
    np.testing.assert_array_equal([x, y], [X, Y])
    x *= 2
    model.set_data("offset", np.ones(6))
    assert fit.information.loc["b", "b"] == pytest.approx(X @ X)
    assert pickle.loads(pickle.dumps(fit)).loglike(fit.point) == pytest.approx(fit.llf)
    assert mapfit.fit(model).params["b"] == pytest.approx(x @ (Y - 1) / (x @ x))
    params = fit.params
    params.iloc[0] = fit.point["b"][...] = 99
    assert fit.params["b"] == pytest.approx(X @ Y / (X @ X))
    with pytest.raises(AttributeError):
        fit.llf = 0


def test_the_caches_keep_no_data_alive():
    x = np.linspace(0, 1, 6)
    fit = mapfit.fit(poisson(x))
    held = [weakref.ref(array) for array in (x, *fit._estimate.target.problem.data.values())]
    del x, fit
    gc.collect()
    assert [ref() for ref in held] == [None] * len(held)


def test_fits_on_several_threads():
    models = [poisson(X * k, np.roll(Y, k)) for k in range(1, 13)]
    together = threading.Barrier(4)

    def fit(model):
        together.wait()
        return mapfit.fit(model, progressbar=False)

    with ThreadPoolExecutor(4) as pool:
        for found, model in zip(pool.map(fit, models), models, strict=True):
            same(found, mapfit.fit(model))


def test_frozen_nested_and_named_dims_models():
    expected = mapfit.fit(poisson())
    with pm.Model(coords={"row": range(6), "term": ["a", "b"]}) as model:
        design = pmd.Data("X", np.column_stack([X**0, X]), dims=("row", "term"))
        eta = (design * pmd.Flat("beta", dims="term")).sum("term")
        pmd.Poisson("y", pmd.math.exp(eta), observed=pmd.Data("counts", Y, dims="row"))
    for form in (model, freeze_dims_and_data(model)):
        fit = mapfit.fit(form)
        same(fit, expected)
        assert list(fit.params.index) == ["beta[a]", "beta[b]"]
    with pm.Model("outer") as named:
        pm.Poisson("y", pt.exp(pm.Flat("a") + pm.Flat("b") * X), observed=Y)
    assert list(mapfit.fit(named).params.index) == ["outer::a", "outer::b"]


@pytest.mark.parametrize("term", [lambda x: x - x.mean(), lambda x: x / x.std(), lambda x: x**2, lambda x: 2 * x])
def test_a_named_dims_predictor_may_be_an_expression_of_data(term):
    x, noise = np.random.default_rng(1).normal(size=(2, 40))
    y = term(x) + noise
    with pm.Model(coords={"row": range(40)}):
        mu = pmd.Flat("a") + pmd.Flat("b") * term(pmd.Data("x", x, dims=("row",)))
        pmd.Normal("y", mu, pmd.HalfFlat("s"), observed=pmd.as_xtensor(y, dims=("row",)), dims=("row",))
        result = mapfit.fit()
    line = np.polyfit(term(x), y, 1)
    np.testing.assert_allclose(result.params[["b", "a"]], line, rtol=1e-6)
    np.testing.assert_allclose(result.predict({"x": x[:3]})["estimate"], np.polyval(line, term(x)[:3]), rtol=1e-6)
