"""The bootstrap: its replicates, its failures, and its executors."""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import mapfit
from mapfit import FitWarning, ModelError
from tests import reference_models

RANDOM = np.random.default_rng(4)
GROUPS = np.arange(120) // 6
Y = RANDOM.normal(size=20)[GROUPS] + RANDOM.normal(size=120)


def mean_of(y, sigma=3, **keywords):
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), sigma, observed=y)
        return mapfit.fit(progressbar=False, **keywords)


@pytest.mark.parametrize(
    ("kind", "keywords", "spread"),
    [
        ("parametric", {}, 3 / np.sqrt(120)),
        ("rows", {"cov_type": "robust"}, Y.std() / np.sqrt(120)),
        ("cluster", {"cluster": GROUPS}, Y.reshape(20, 6).mean(axis=1).std() / np.sqrt(20)),
    ],
)
def test_each_kind_has_its_own_spread_and_is_the_default_for_its_errors(kind, keywords, spread):
    fit = mean_of(Y, **keywords)
    replicates = fit.bootstrap(600, random_seed=1)
    assert replicates["mu"].std() == pytest.approx(spread, rel=0.1)
    assert replicates["mu"].mean() == pytest.approx(Y.mean(), abs=0.15 * spread)
    assert replicates.attrs["failures"] == {}
    other = mean_of(Y).bootstrap(5, kind, random_seed=1, cluster=keywords.get("cluster"))
    np.testing.assert_allclose(other, replicates[:5])


@pytest.mark.parametrize("kind", ["parametric", "rows"])
def test_a_weight_is_that_many_independent_rows(kind):
    y, weights = np.array([0, 1, 2, 5]), np.array([12, 9, 6, 3])
    with pm.Model():
        pm.Poisson("y", pm.HalfFlat("mu"), observed=y)
        replicates = mapfit.fit(weights=weights, progressbar=False).bootstrap(200, kind, random_seed=2)["mu"]
    variance = 1.2 if kind == "parametric" else np.repeat(y, weights).var()
    assert replicates.std() == pytest.approx(np.sqrt(variance / 30), rel=0.15)
    np.testing.assert_allclose(replicates * 30, (replicates * 30).round(), atol=1e-5)


def test_separate_samples_keep_their_sizes():
    with pm.Model():
        pm.Normal("few", pm.Flat("a"), 1, observed=[0.0, 1.0])
        pm.Normal("many", pm.Flat("b"), 1, observed=Y)
        replicates = mapfit.fit().bootstrap(60, "rows", random_seed=1, progressbar=False)
    assert set(replicates["a"].round(6)) == {0, 0.5, 1}


def test_a_row_that_is_left_out_takes_its_bound_with_it():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.HalfFlat("theta"), observed=[0.8, 2.5, 3.1])
    with pytest.warns(FitWarning):
        fit = mapfit.fit(model, progressbar=False)
    assert set(fit.bootstrap(20, "rows", random_seed=1)["theta"].round(6)) >= {2.5, 3.1}
    assert (fit.bootstrap(5, "parametric", random_seed=1)["theta"] < 3.1).all()


def test_limits_are_percentiles_of_the_replicates():
    with pm.Model():
        mu = pm.Flat("mu")
        pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=Y)
        fit = mapfit.fit(progressbar=False)
    options = {"n": 200, "kind": "rows", "random_seed": 3}
    replicates = fit.bootstrap(**options)
    np.testing.assert_allclose(fit.conf_int(0.1, "bootstrap", **options), replicates.quantile([0.05, 0.95]).T)
    row, values = fit.derived(pt.exp(mu), method="bootstrap", **options).iloc[0], np.exp(replicates["mu"])
    np.testing.assert_allclose(row[["std_error", "lower", "upper"]], [values.std(), *values.quantile([0.025, 0.975])])


def test_failures_are_counted_and_a_runaway_counts_as_extreme():
    with pm.Model():
        pm.Binomial("y", 8, logit_p=pm.Flat("b"), observed=7)
        fit = mapfit.fit(progressbar=False)
    with pytest.warns(FitWarning, match=r"\d+ of the 60 bootstrap replicates failed: \d+ no_finite_optimum"):
        replicates = fit.bootstrap(60, random_seed=1)
    failed = replicates["b"].isna().sum()
    assert replicates.attrs["failures"] == {"no_finite_optimum": failed}
    assert stats.binomtest(failed, 60, (7 / 8) ** 8).pvalue > 0.01
    with pytest.warns(FitWarning, match="beyond all the others"):
        assert fit.conf_int(method="bootstrap", n=60, random_seed=1).loc["b", "upper"] == np.inf


def test_a_level_that_a_resample_lacks_is_missing_and_the_rest_are_kept():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu", shape=2)[(np.arange(20) == 0) * 1], 1, observed=Y[:20])
        fit = mapfit.fit(progressbar=False)
    with pytest.warns(FitWarning, match="not_identified"):
        replicates = fit.bootstrap(20, "rows", random_seed=1)
    assert replicates["mu[0]"].notna().all()
    np.testing.assert_allclose(replicates["mu[1]"].dropna(), Y[0])
    assert replicates["mu[1]"].isna().sum() == replicates.attrs["failures"]["not_identified"] > 0


@pytest.mark.parametrize("kind", ["parametric", "rows"])
@pytest.mark.parametrize(
    "name", ["ucla_logit", "longley_linear", "quine_negbin", "affairs_tobit", "wine_ordered_logit"]
)
def test_replicates_that_are_solved_together_are_those_solved_alone(name, kind, monkeypatch):
    fit = mapfit.fit(reference_models.build(name)[2], progressbar=False)
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # some of the smallest resamples are singular
        together = fit.bootstrap(6, kind, random_seed=1)
        monkeypatch.setattr("mapfit.optimize.batched.MOST_STEPS", 0)
        alone = fit.bootstrap(6, kind, random_seed=1)
    assert together.notna().any(axis=None)
    np.testing.assert_allclose(together / fit.bse, alone / fit.bse, atol=1e-5)


def custom():
    with pm.Model():
        pm.CustomDist(
            "y",
            pm.Flat("mu"),
            logp=lambda y, mu: -((y - mu) ** 2) / 2,
            random=lambda mu, rng, size: rng.normal(mu, 1, size),
            observed=Y,
        )
        return mapfit.fit(progressbar=False)


def dask_client():
    from distributed import Client

    return Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [lambda: ThreadPoolExecutor(3), lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")), dask_client],
    ids=["threads", "processes", "dask"],
)
def test_one_seed_gives_the_same_replicates_on_any_executor(start):
    fit = custom()
    with pm.Model() as model:
        pm.CustomDist("y", pm.Flat("mu"), dist=lambda mu, size: pm.Normal.dist(mu, size=size), observed=Y)
        symbolic = mapfit.fit()
    with start() as executor:
        for kind in ("parametric", "rows"):
            assert fit.bootstrap(150, kind, executor, random_seed=5).equals(fit.bootstrap(150, kind, random_seed=5))
        assert executor.submit(mapfit.Fit.residuals, symbolic).result().equals(symbolic.residuals())
        study = partial(mapfit.coverage, model, {"mu": 1}, 600, "wald", return_replicates=True, random_seed=5)
        assert study(executor=executor)[1].equals(study()[1])
    assert not fit.bootstrap(2, random_seed=5).equals(fit.bootstrap(2, random_seed=6))


def test_bad_requests_are_refused():
    fit = mean_of(Y)
    with pm.Model():
        y = pm.Data("y_data", Y)
        pm.Normal("y", pm.Flat("rho") * y[:-1], 1, observed=y[1:])
        lagged = mapfit.fit()
    for call, words in [
        (lambda: fit.bootstrap(0), "from 1 up"),
        (lambda: fit.bootstrap(9, "wild"), "choices are"),
        (lambda: fit.bootstrap(9, "cluster"), "needs the groups"),
        (lambda: fit.bootstrap(9, executor=4), "executor="),
        (lambda: fit.bootstrap(9, random_seed=-1), "random_seed="),
        (lambda: mean_of([1.0]).bootstrap(9, "rows"), "the data again"),
        (lambda: lagged.bootstrap(9, "parametric"), "cannot be put in place"),
    ]:
        with pytest.raises(ModelError, match=words):
            call()
