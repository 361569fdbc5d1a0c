"""Replicates that are solved together must come out as they do one at a time."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm

import mapfit
from mapfit.optimize.batched import inverses
from mapfit.resample import experiment
from mapfit.resample.batched import BATCH_ROWS

X = np.linspace(-1, 1, 12)
ZEROS = np.zeros(12)
GAPS = np.where(np.arange(12) % 5 == 0, np.nan, 0.0)
LINE = {"a": 0.3, "b": 1.5}


def line():
    return pm.Flat("a") + pm.Flat("b") * X


def ordered_rates():
    rates = pm.Flat("a", shape=2, transform=pm.distributions.transforms.ordered, initval=[0, 1])
    pm.Poisson("y", pt.exp(rates), observed=[1, 2])


def penalty_on_the_response():
    y, a = pm.Data("values", X), pm.Flat("a")
    pm.Normal("y", a, observed=y)
    pm.Potential("pull", -((a - y[0]) ** 2))


# Each has its declaration, its truth, its keywords, and whether batches answer "all", "some" or "none" of it.
CASES = {
    "normal": (lambda: pm.Normal("y", line(), pm.HalfFlat("s"), observed=ZEROS), LINE | {"s": 2}, {}, "some"),
    "separation": (lambda: pm.Bernoulli("y", logit_p=line(), observed=ZEROS), {"a": 1, "b": 3}, {}, "some"),
    "no counts": (lambda: pm.Poisson("y", pt.exp(line()), observed=ZEROS), {"a": -2, "b": 1}, {}, "some"),
    "identity link": (lambda: pm.Poisson("y", line(), observed=ZEROS + 1), {"a": 2, "b": 1.5}, {}, "some"),
    "on a bound": (lambda: pm.Binomial("y", 20, pm.Uniform("p", 0.25, 1), observed=9), {"p": 0.3}, {}, "some"),
    "tied": (ordered_rates, {"a": [1, 1.3]}, {}, "some"),
    "missing": (lambda: pm.Normal("y", line(), observed=GAPS), LINE, {}, "all"),
    "fixed": (lambda: pm.Normal("y", line(), observed=X), {"b": 1}, {"fixed": {"a": 2}}, "all"),
    "prior": (lambda: pm.Poisson("y", pt.exp(pm.Normal("b") * X), observed=ZEROS), {"b": 1}, {}, "all"),
    "derived": (lambda: pm.Normal("y", line(), observed=X), LINE, {"derived": ["exp(b)", "log(a)"]}, "some"),
    "reads the response": (lambda: pm.Normal("y", line(), observed=X), LINE, {"derived": "a + y"}, "none"),
    "penalty": (penalty_on_the_response, {"a": 1}, {"penalties": ["pull"]}, "none"),
    "censored": (lambda: pm.Censored("y", pm.Normal.dist(line()), 0, None, observed=ZEROS), LINE, {}, "none"),
    "several maxima": (lambda: pm.Cauchy("y", pm.Flat("a"), 1, observed=X[:3]), {"a": 0}, {}, "none"),
    "end of the support": (lambda: pm.Uniform("y", -2, pm.Flat("a"), observed=X), {"a": 2}, {}, "none"),
    "collinear": (lambda: pm.Normal("y", line() + pm.Flat("c") * X / 3, observed=X), LINE | {"c": 1}, {}, "none"),
}


def replicates_of(model, truth, n, methods=("wald", "transformed"), **keywords):
    return mapfit.coverage(model, truth, n, methods, return_replicates=True, random_seed=2, **keywords)[1]


@pytest.mark.parametrize("name", CASES)
def test_coverage_against_the_full_solver(name, monkeypatch):
    declare, truth, keywords, answered = CASES[name]
    with pm.Model() as model, warnings.catch_warnings(action="ignore"):  # PyMC warns of missing values
        declare()
    n, alone = 4 if answered == "none" else 25, []
    full_solver = experiment.Experiment._alone
    monkeypatch.setattr(experiment.Experiment, "_alone", lambda self, k: alone.append(k) or full_solver(self, k))
    found = replicates_of(model, truth, n, **keywords)
    assert {"all": not alone, "some": len(alone) < n, "none": len(alone) == n}[answered]
    monkeypatch.setattr(experiment, "wald_batches", lambda *_: None)
    pd.testing.assert_frame_equal(found, replicates_of(model, truth, n, **keywords), rtol=1e-6, atol=1e-7)


def test_coverage_against_statsmodels(monkeypatch):
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(line()), observed=ZEROS)
    drawn = np.random.default_rng(0).poisson(np.exp(1 + X), (experiment.LARGEST_STACK, 12))
    monkeypatch.setattr(experiment.Simulations, "draw", lambda *_: drawn)
    found = replicates_of(model, {"a": 1, "b": 1}, 20, "wald")[["lower", "upper"]].to_numpy().reshape(2, 20, 2)
    expected = [sm.Poisson(y, sm.add_constant(X)).fit(disp=False).conf_int() for y in drawn[:20]]
    np.testing.assert_allclose(found.swapaxes(0, 1), expected, atol=1e-7)


def test_a_bootstrap_of_many_rows_against_statsmodels(monkeypatch):
    random = np.random.default_rng(0)
    design = random.normal(0, 0.3, (BATCH_ROWS // 5, 3))
    drawn = random.poisson(np.exp(design.sum(axis=1)), (3, 5, len(design)))
    drawn[1] += 1  # no zeros, so this batch has another trace
    with pm.Model():
        pm.Poisson("y", pt.exp(design @ pm.Flat("b", shape=3)), observed=drawn[0, 0])
        fit = mapfit.fit()
    batches = iter(drawn[[0, 2, 1, 0]])
    monkeypatch.setattr(experiment.Simulations, "draw", lambda *_: next(batches))
    expected = np.array([[sm.Poisson(y, design).fit(disp=False).params for y in batch] for batch in drawn])
    np.testing.assert_allclose(fit.bootstrap(20), np.concatenate(expected[[0, 2, 1, 0]]), atol=1e-7)


def test_the_data_sets_depend_on_the_seed_alone():
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(line()), observed=ZEROS)
    found = replicates_of(model, LINE, 600, "wald")
    estimates = found["estimate"].xs("b").to_numpy()
    assert np.mean(estimates[experiment.LARGEST_STACK :] == estimates[: -experiment.LARGEST_STACK]) < 0.05
    with ThreadPoolExecutor(2) as executor:
        pd.testing.assert_frame_equal(
            replicates_of(model, LINE, 600, "wald", executor=executor), found, check_exact=True
        )
    few = replicates_of(model, LINE, 3, ["wald", "profile"]).query("method == 'wald'")
    np.testing.assert_allclose(few.astype(float), found.loc[few.index].astype(float), 1e-6, 1e-7)


def test_the_inverses_of_a_batch():
    factors = np.random.default_rng(0).normal(size=(200, 4, 6))
    matrices = factors @ factors.mT - 0.5 * np.eye(4)
    definite = np.linalg.eigvalsh(matrices)[:, 0] > 0
    found = inverses(matrices)
    assert 50 < definite.sum() < 150
    assert np.isnan(found[~definite]).all()
    np.testing.assert_allclose(found[definite], np.linalg.inv(matrices[definite]), 1e-9)
