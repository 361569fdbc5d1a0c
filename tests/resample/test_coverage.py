"""Coverage against exact enumeration and known theory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import mapfit
from tests.posterior.support import binomial, regression, schools

QUIET = {"random_seed": 1, "progressbar": False}


def near(share, exact, n):
    return abs(share - exact) <= 3.5 * np.sqrt(exact * (1 - exact) / n)


def test_a_binomial_against_enumeration():
    n, trials, p, z = 200, 20, 0.1, stats.norm.ppf(0.975)
    table, replicates = mapfit.coverage(binomial(), {"p": p}, n, derived="odds", return_replicates=True, **QUIET)
    k = np.arange(trials + 1)
    chance, share = stats.binom.pmf(k, trials, p), k / trials
    wald = np.abs(share - p) <= z * np.sqrt(share * (1 - share) / trials)
    profile = 2 * trials * (special.rel_entr(share, p) + special.rel_entr(1 - share, 1 - p)) <= z**2
    seen = np.rint(replicates["estimate"].xs(("p", "wald"), level=[0, 1]) * trials).astype(int)
    for method, covers in (("wald", wald), ("profile", profile)):
        row = table.loc["p", method]
        assert row["coverage"] == covers[seen].mean()
        assert near(row["coverage"], chance @ covers, n)
        assert row["mc_error"] == pytest.approx(np.sqrt(row["coverage"] * (1 - row["coverage"]) / n))
        assert row[["too_low", "too_high", "undefined"]].sum() == (~covers[seen]).sum()
        assert row["doubtful"] == (seen == 0).sum() > 0
    assert table.loc[("p", "wald"), "undefined"] == (seen == 0).sum()
    assert table.loc[("p", "profile"), "too_high"] == (~profile[seen] & (seen > 2)).sum()
    assert table.loc[("odds", "profile"), "coverage"] == table.loc[("p", "profile"), "coverage"]
    widths = 2 * z * np.sqrt(share * (1 - share) / trials)[seen[seen > 0]]
    assert table.loc[("p", "wald"), "mean_width"] == pytest.approx(widths.mean())


def test_a_small_regression_against_students_t():
    model, *_ = regression(rows=6)
    table = mapfit.coverage(model, {"beta": [1, 2], "sigma": 3}, 300, "wald", params="beta[x]", alpha=0.1, **QUIET)
    assert near(table["coverage"].item(), 2 * stats.t(4).cdf(stats.norm.ppf(0.95) * np.sqrt(4 / 6)) - 1, 300)


def test_posterior_intervals_with_truths_from_the_prior():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 10, 1), 1, observed=[0.0])
    keywords = {"priors": False, "alpha": 0.5, "mcmc": {"draws": 300, "chains": 1}, "return_replicates": True}
    table, replicates = mapfit.coverage(model, "prior", 40, ["wald", "posterior"], **keywords, **QUIET)
    by_method = replicates.droplevel("label").unstack("method")
    assert stats.kstest(by_method["truth", "wald"], stats.norm(10, 1).cdf).pvalue > 0.01
    assert np.abs(by_method["estimate", "posterior"] - (by_method["estimate", "wald"] + 10) / 2).mean() < 0.1
    assert table.loc[("mu", "posterior"), "mean_width"] == pytest.approx(2 * stats.norm.ppf(0.75) / 2**0.5, rel=0.05)


def test_an_improper_posterior_is_a_miss():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=[1.0, 2.0])
    table = mapfit.coverage(model, {"mu": 0, "sigma": 1}, 3, "posterior", **QUIET)
    assert (table[["coverage", "undefined", "doubtful"]] == [0, 3, 3]).all(axis=None)


def test_the_other_methods_and_an_executor():
    model, *_ = regression(rows=200)
    arguments = model, {"beta": 1, "sigma": 1}, 2, ["wald", "transformed", "robust", "bootstrap"]
    keywords = {"derived": {"cv": model["sigma"] / model["beta"][1]}, **QUIET}
    table = mapfit.coverage(*arguments, **keywords)
    widths = table["mean_width"].unstack()
    np.testing.assert_allclose(widths.div(widths["wald"], axis=0), 1, atol=0.2)
    with ThreadPoolExecutor(2) as executor:
        pd.testing.assert_frame_equal(mapfit.coverage(*arguments, executor=executor, **keywords), table)


def test_random_effects_are_drawn_anew():
    model = schools(y=np.zeros(30), errors=np.ones(30))
    keywords = {"priors": False, "return_replicates": True, **QUIET}
    _, replicates = mapfit.coverage(model, {"mu": 1, "tau": 3}, 20, "wald", **keywords)
    estimates = replicates["estimate"].xs("mu")
    assert 0.001 < stats.chi2(20).cdf(((estimates - 1) ** 2).sum() / (10 / 30)) < 0.999


@pytest.mark.parametrize(
    ("truth", "keywords", "words"),
    [
        ({"beta": 1}, {}, "no value for sigma"),
        ({"beta": 1, "sigma": -1}, {}, "outside its support"),
        ({"beta": 1, "sgima": 1}, {}, "Did you mean 'sigma'"),
        ("prior", {}, "improper"),
        ([1, 1, 1], {}, "must be a dict"),
        ({"beta": 1, "sigma": 1}, {"methods": ["wold"]}, "choices"),
        ({"beta": 1, "sigma": 1}, {"n": 0}, "whole number"),
    ],
)
def test_bad_arguments(truth, keywords, words):
    with pytest.raises(mapfit.ModelError, match=words):
        mapfit.coverage(regression()[0], truth, **keywords)


def test_a_truth_off_the_simplex():
    with pm.Model() as model:
        pm.Multinomial("y", 10, pm.Dirichlet("p", np.ones(3)), observed=[1, 2, 7])
    with pytest.raises(mapfit.ModelError, match="sum to one"):
        mapfit.coverage(model, {"p": [0.5, 0.5, 0.5]})


def test_truths_keep_an_ordering():
    with pm.Model() as model:
        means = pm.Normal("m", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
        pm.Normal("y", means, 0.01, observed=[1, 2.0])
    _, found = mapfit.coverage(model, "prior", 40, "wald", return_replicates=True, random_seed=1)
    assert (found.loc["m[0]", "truth"].to_numpy() < found.loc["m[1]", "truth"].to_numpy()).all()
    with pytest.raises(mapfit.ModelError, match="ordering"):
        mapfit.coverage(model, {"m": [1, 0]}, 2)
    assert len(mapfit.coverage(model, {"m": [1, 1]}, 2, "wald")) == 2
