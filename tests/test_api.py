"""The entry points, and what a Fit shows."""

import os
import subprocess
import sys

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from pytensor.compile.ops import wrap_py

import mapfit
from mapfit.report import progress

random = np.random.default_rng(1)
X = 10 + 2 * random.normal(size=10_000)
Y = 5 + X + random.normal(size=10_000)


def regression(rows=10_000, scale_prior=pm.HalfFlat, terms=("Intercept", "x")):
    with pm.Model(coords={"term": terms}) as model:
        beta, sigma = pm.Flat("beta", dims="term"), scale_prior("sigma")
        pm.Deterministic("variance", sigma**2)
        pm.Normal("y", sm.add_constant(X[:rows]) @ beta, sigma, observed=Y[:rows])
    return model


@pytest.mark.parametrize("scale_prior", [pm.HalfFlat, pm.Flat])
def test_normal_regression_against_the_closed_form(scale_prior):
    fit, design = mapfit.fit(regression(scale_prior=scale_prior)), sm.add_constant(X)
    beta, (squares,) = np.linalg.lstsq(design, Y)[:2]
    sigma, covariance = np.sqrt(squares / len(Y)), np.zeros((3, 3))
    covariance[:2, :2], covariance[2, 2] = sigma**2 * np.linalg.inv(design.T @ design), sigma**2 / (2 * len(Y))
    assert list(fit.params.index) == ["beta[Intercept]", "beta[x]", "sigma"]
    np.testing.assert_allclose(fit.params, [*beta, sigma], rtol=1e-9)
    np.testing.assert_allclose(fit.cov_params(), covariance, rtol=1e-6, atol=1e-12)
    assert fit.llf == pytest.approx(sm.OLS(Y, design).fit().llf)
    assert list(fit.pvalues.isna()) == [False, False, True]


def test_many_rows_in_blocks_against_statsmodels():
    design = random.normal(size=(120_000, 4))
    y = random.poisson(np.exp(design @ [0.3, -0.2, 0.1, 0]))
    with pm.Model():
        pm.Poisson("y", pt.exp(design @ pm.Flat("b", shape=4)), observed=y)
        fit = mapfit.fit(progressbar=False)
    expected = sm.Poisson(y, design).fit(disp=False, tol=1e-12)
    np.testing.assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-6)


@pytest.mark.parametrize("method", ["powell", "Nelder-Mead", "BFGS", "trust-exact", "basinhopping"])
def test_scipy_methods_run_through_pymc_and_are_polished(method, monkeypatch):
    asked, original = [], pm.find_MAP
    monkeypatch.setattr(pm, "find_MAP", lambda name, **keywords: asked.append(name) or original(name, **keywords))
    model, options = regression(50), {"niter": 2} if method == "basinhopping" else None
    fit = mapfit.fit(model, method=method, options=options, fixed={"beta[x]": 1})
    assert asked == [fit.optimizer.method] == [method]
    np.testing.assert_allclose(fit.params, [(Y - X)[:50].mean(), 1, (Y - X)[:50].std()], rtol=1e-8)
    np.testing.assert_allclose(fit.optimizer.path.iloc[-1], fit.params, rtol=1e-6)


def test_find_map_and_find_hessian():
    model = regression(50)
    point, fit = mapfit.find_MAP(model), mapfit.fit(model)
    assert point["variance"] == pytest.approx(fit.params["sigma"] ** 2)
    as_pymc_gives_it = {"beta": point["beta"], "sigma_log__": np.log(point["sigma"])}
    for given in (point, as_pymc_gives_it, point | as_pymc_gives_it, dict(fit.params)):
        np.testing.assert_allclose(mapfit.find_hessian(given, model), np.linalg.inv(fit.cov_params()), 1e-6, 1e-5)
    away = mapfit.find_hessian({"beta": [5, 1], "sigma": 2}, model)
    assert away.loc["sigma", "sigma"] == pytest.approx(3 * ((Y - 5 - X)[:50] ** 2).sum() / 16 - 50 / 4)
    with pytest.raises(mapfit.ModelError, match="no value for sigma"):
        mapfit.find_hessian({"beta": [5, 1]}, model)


def test_a_likelihood_that_is_a_black_box():
    @wrap_py([pt.dscalar, pt.dscalar], [pt.dvector])
    def log_density(mu, sigma):
        return -(((Y[:50] - mu) / sigma) ** 2) / 2 - np.log(sigma)

    with pm.Model():
        pm.Potential("y", log_density(pm.Flat("mu"), pm.HalfFlat("sigma")))
        fit = mapfit.fit(progressbar=False)
    spread = Y[:50].std()
    np.testing.assert_allclose([fit.params, fit.bse], [[Y[:50].mean(), spread], spread / np.sqrt([50, 100])], 1e-6)
    assert "differenced" in str(fit)


def test_the_verdict_comes_first_and_labels_stay_text():
    fit = mapfit.fit(regression(50, terms=["<b>one</b>", "$x$ & co"]))
    assert str(fit).startswith("Maximum likelihood (MLE): converged.")
    html = fit._repr_html_()
    assert html.index("converged") < html.index("beta[&lt;b&gt;one&lt;/b&gt;]")
    assert "<b>one" not in html
    assert list(fit.summary(["variance", "beta[$x$ & co]"]).table.index) == ["variance", "beta[$x$ & co]"]


def test_only_slow_fits_show_progress(capsys, monkeypatch):
    with pm.Model() as model:
        pm.Gamma("y", pm.HalfFlat("shape"), pm.HalfFlat("rate"), observed=Y[:50])
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr(progress, "SECONDS_BEFORE_SHOWING", 60)
    mapfit.fit(model)
    monkeypatch.setattr(progress, "SECONDS_BEFORE_SHOWING", 0)
    mapfit.fit(model, progressbar=False)
    assert capsys.readouterr() == ("", "")
    mapfit.fit(model)
    out, err = capsys.readouterr()
    assert not out
    assert "Maximising" in err
    monkeypatch.setattr("sys.stderr.isatty", lambda: False)
    mapfit.fit(model)
    assert capsys.readouterr() == ("", "")


COLD = """
import sys, numpy as np, pymc as pm
before = set(sys.modules)
import mapfit
assert not {name.partition(".")[0] for name in set(sys.modules) - before} & {"matplotlib", "formulaic", "nutpie"}
unneeded = "inference.hypotheses posterior.sample predict.prediction report.figures resample.bootstrap".split()
assert not {f"mapfit.{name}" for name in unneeded} & set(sys.modules)
with pm.Model():
    pm.Poisson("y", pm.math.exp(pm.Flat("a") + pm.Flat("b") * np.arange(4.0)), observed=[2, 3, 6, 7])
    fit = mapfit.fit()
str(fit.summary()), fit.conf_int(), fit.predict(), fit.derived("a / b")
slow_to_import = {f"scipy.{name}" for name in "cluster integrate ndimage optimize stats".split()}
assert not slow_to_import & (set(sys.modules) - before)
from pytensor.link.basic import Linker
def refuse(*args, **keywords):
    raise AssertionError("a graph was handed to a linker")
def every(kind):
    return [kind, *(deeper for child in kind.__subclasses__() for deeper in every(child))]
y = np.random.default_rng(0).normal(size=(40, 5))
models = []
for declare in (
    lambda t: pm.NormalMixture("y", [0.5, 0.5], pm.math.stack([t, -t]), 0.5, observed=y[:, 0]),
    lambda t: pm.MvNormal("y", np.zeros(5), t * np.eye(5), observed=y),
    lambda t: pm.GARCH11("y", t, 0.1, 0.5, 1.0, observed=y[:, 0]),
):
    with pm.Model() as model:
        declare(pm.HalfFlat("t"))
    models.append(model)
for kind in every(Linker):
    kind.accept = refuse
assert all(mapfit.fit(model).converged for model in models)
"""


def test_no_compiler_runs_even_with_a_cold_cache(tmp_path):
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    subprocess.run([sys.executable, "-c", COLD], env=environment, check=True)
    assert not [file for file in tmp_path.rglob("*") if file.suffix in (".so", ".cpp", ".nbc")]
