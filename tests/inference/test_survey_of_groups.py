"""Sampling weights and strata with random effects, against each group's own marginal likelihood."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import mapfit

N_GROUPS = 48


def survey(seed):
    """Two groups in each sampling unit, and six units in each stratum."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(N_GROUPS), rng.integers(3, 9, N_GROUPS))
    data = pd.DataFrame({"g": g, "unit": g // 2, "stratum": g // 12, "x": rng.normal(size=len(g))})
    data["h"] = rng.integers(2, size=len(g))
    data["w"] = rng.uniform(10, 90, N_GROUPS)[g]
    data["copies"] = rng.integers(0, 4, N_GROUPS)[g]
    eta = 0.5 + 0.4 * data.x + rng.normal(0, 0.9, N_GROUPS)[g]
    varied = eta + rng.normal(0, 0.5, N_GROUPS)[g] * data.x + rng.normal(0, 0.6, 2 * N_GROUPS)[2 * g + data.h]
    return data.assign(
        y=rng.normal(eta), event=rng.random(len(g)) < special.expit(2 * eta), count=rng.poisson(np.exp(varied + 1))
    )


def normal_groups(theta, data):
    a, b, sd, sigma = theta
    return np.array(
        [
            stats.multivariate_normal(a + b * x.x, sd**2 + sigma**2 * np.eye(len(x))).logpdf(x.y)
            for _, x in data.groupby("g")
        ]
    )


def binary_groups(theta, data):
    a, b, sd = theta
    z = np.linspace(-8, 8, 801)
    eta = (a + b * data.x.to_numpy())[:, None] + sd * z
    by_group = pd.DataFrame(special.log_expit(np.where(data.event, 1, -1)[:, None] * eta)).groupby(data.g).sum()
    return special.logsumexp(by_group + stats.norm.logpdf(z), axis=1) + np.log(z[1] - z[0])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("response", "family", "nodes", "by_group"),
    [("y", "normal", "auto", normal_groups), ("event", "bernoulli", 41, binary_groups)],
)
def test_the_estimate_and_the_designs_errors(seed, response, family, nodes, by_group):
    data = survey(seed)
    model = mapfit.regression(f"{response} ~ x + (1 | g)", data, family)
    fit = mapfit.fit(model, sampling_weights="w", strata="stratum", cluster="unit", quadrature=nodes)

    theta, weights = fit.params.to_numpy(), data.groupby("g").w.first().to_numpy() / data.w.mean()
    scores = weights[:, None] * approx_fprime(theta, by_group, args=(data,), centered=True)
    bread = np.linalg.inv(approx_hess(theta, lambda x: weights @ by_group(x, data)))
    totals = scores.reshape(4, 6, 2, -1).sum(axis=2)
    centred = (totals - totals.mean(axis=1, keepdims=True)).reshape(24, -1)
    errors = np.sqrt(np.diag(bread @ centred.T @ centred @ bread) * 6 / 5)
    assert fit.llf == pytest.approx(weights @ by_group(theta, data), abs=1e-5)
    assert_allclose(bread @ scores.sum(axis=0) / errors, 0, atol=1e-4)
    assert_allclose(fit.bse, errors, rtol=1e-4)


@pytest.mark.parametrize("nodes", [1, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.parametrize("term", ["(x | g)", "(1 | g / h)"])
def test_whole_weights_give_the_estimate_from_copies_of_the_groups(term, nodes):
    data = survey(2)
    copies = pd.concat([data[data.copies > k].assign(g=lambda x, k=k: x.g + k * N_GROUPS) for k in range(3)])
    formula = f"count ~ x + {term}"
    model = mapfit.regression(formula, data, "poisson")
    weighted = mapfit.fit(model, sampling_weights="copies", cluster="g", quadrature=nodes)
    repeated = mapfit.fit(mapfit.regression(formula, copies, "poisson"), quadrature=nodes)
    assert_allclose(weighted.params, repeated.params, atol=1e-5)
    label = weighted.random_effects.index[weighted.random_effects.index.isin(repeated.random_effects.index)]
    assert_allclose(
        weighted.random_effects.loc[label].iloc[:, :2], repeated.random_effects.loc[label].iloc[:, :2], atol=1e-4
    )


@pytest.mark.slow
def test_the_bootstrap_follows_the_design():
    model = mapfit.regression("y ~ x + (1 | g)", survey(0))
    fit = mapfit.fit(model, sampling_weights="w", strata="stratum", cluster="unit")
    assert_allclose(fit.bootstrap(100, random_seed=1).std(), fit.bse, rtol=0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampling_weights": "by_row", "cluster": "g"}, "same in all the rows that share an effect"),
        ({"sampling_weights": "w"}, "needs cluster= too"),
        ({"sampling_weights": "w", "cluster": "h"}, "Pass the outermost groups"),
        ({"strata": "h", "cluster": "g"}, "Pass the outermost groups"),
    ],
)
def test_a_design_that_splits_a_group_is_refused(options, message):
    data = survey(0).assign(by_row=lambda x: np.exp(x.x))
    with pytest.raises(mapfit.ModelError, match=message):
        mapfit.fit(mapfit.regression("y ~ x + (1 | g)", data), **options)
