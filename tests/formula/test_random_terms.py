"""Random terms: their meaning, the maximum that they reach, and what can be asked of the fit."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import mapfit
from tests.reference import load

SLEEP = load("sleep_correlated", "analyses.json")[1]


def grouped(seed, intercepts=1.0, slopes=0.0, groups=15, each=8):
    random = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), each)
    x, z = random.normal(size=(2, len(g)))
    a, b = random.normal(size=(2, groups))
    mean = intercepts * a[g] + (0.5 + slopes * b[g]) * x
    return pd.DataFrame({"g": g, "x": x, "z": z, "y": mean + random.normal(size=len(g))})


def highest(data, slopes):
    """The maximum of y ~ x + (slopes | g) for balanced groups, over a factor, with the rest solved for."""
    groups, n, k = data.g.nunique(), len(data), len(slopes) + 1
    both = np.column_stack([np.ones(n), data.x, data.y])
    design = np.column_stack([np.ones(n), data[slopes]]).reshape(groups, -1, k)

    def loss(entries):
        lower = np.zeros((k, k))
        lower[np.tril_indices(k)] = entries
        scaled = design @ lower
        inner, cross = scaled.mT @ scaled + np.eye(k), scaled.mT @ both.reshape(groups, -1, 3)
        squares = 1 / np.linalg.inv(both.T @ both - (cross.mT @ np.linalg.solve(inner, cross)).sum(axis=0))[-1, -1]
        return (np.linalg.slogdet(inner)[1].sum() + n * (1 + np.log(2 * np.pi * squares / n))) / 2

    starts = np.random.default_rng(0).normal(size=(2, k * (k + 1) // 2)) / 2
    return -min(optimize.minimize(loss, start).fun for start in starts)


@pytest.mark.parametrize("name", ["sleep_correlated", "sleep_independent", "owls_zero_inflated"])
def test_reference(name):
    case, data = load(name, "analyses.json")
    fit = mapfit.fit(mapfit.regression(case["formula"], data, case["family"]), quadrature=1)
    assert fit.llf == pytest.approx(case["loglik"], abs=1e-5)
    np.testing.assert_allclose(fit.params[list(case["params"])], list(case["params"].values()), rtol=2e-4)
    np.testing.assert_allclose(fit.bse[list(case["se"])], list(case["se"].values()), rtol=2e-4)


@pytest.mark.parametrize(
    ("terms", "labels"),
    [
        ("(1 | a / b)", ["sd_a[Intercept]", "sd_a:b[Intercept]"]),
        ("(1|a:b) + (0 + x | b:a)", ["sd_a:b[Intercept]", "sd_a:b[x]"]),
        ("(x||a) + ((1 | `c d`))", ["sd_a[Intercept]", "sd_a[x]", "sd_c d[Intercept]"]),
        ("(0 + b | a)", ["sd_a[b[p]]", "sd_a[b[q]]", "corr_a[b[p], b[q]]"]),
        (
            "(1|a) + (x + I((x > 0) | (x < -1)) - 1 || a)",
            ["sd_a[Intercept]", "sd_a[x]", "sd_a[I((x > 0) | (x < -1))]"],
        ),
    ],
)
def test_labels(terms, labels):
    data = grouped(0).assign(a=lambda d: d.g // 3, b=["p", "q"] * 60, **{"c d": lambda d: d.g % 4})
    model = mapfit.regression(f"y ~ x + {terms}", data)
    found = [
        f"{variable.name}[{label}]"
        for variable in model.free_RVs
        if variable.name.startswith(("sd_", "corr_"))
        for label in model.coords[model.named_vars_to_dims[variable.name][0]]
    ]
    assert found == labels
    assert model.coords["term"] == ("Intercept", "x")


def test_the_likelihood_of_nested_and_crossed_terms_is_a_multivariate_normal():
    data = grouped(1, slopes=0.5).assign(a=lambda d: d.g // 3, b=lambda d: d.g % 3, c=np.arange(120) % 7)
    point = {"beta": [0.1, 0.4], "sd_a": [0.7, 0.3, 0.4], "corr_a": [0.5, -0.2, 0.3], "sd_a:b": 0.6, "sd_c": 0.2}
    model = mapfit.regression("y ~ x + (x + z | a) + (1 | a:b) + (1 | c)", data)
    fit = mapfit.fit(model, fixed=point)

    def same(column):
        return np.equal.outer(*[data[column].to_numpy()] * 2)

    design = np.column_stack([np.ones(120), data.x, data.z]) * point["sd_a"]
    correlations = np.array([[1, 0.5, -0.2], [0.5, 1, 0.3], [-0.2, 0.3, 1]])
    covariance = same("a") * (design @ correlations @ design.T) + 0.36 * same("g") + 0.04 * same("c")
    covariance += fit.params["sigma"] ** 2 * np.eye(120)
    assert fit.llf == pytest.approx(stats.multivariate_normal.logpdf(data.y, 0.1 + 0.4 * data.x, covariance))


@pytest.mark.parametrize(
    ("seed", "intercepts", "slopes", "columns"),
    [
        (0, 1, 0, ["x"]),
        (1, 0, 0, ["x"]),
        (3, 1, 0, ["x"]),
        (7, 0, 0.15, ["x", "z"]),
        (19, 0, 0.4, ["x", "z"]),
        (59, 0.2, 0.4, ["x", "z"]),
    ],
)
def test_a_singular_covariance_is_a_boundary_that_is_found_quickly(seed, intercepts, slopes, columns):
    data = grouped(seed, intercepts, slopes).assign(x=lambda d: d.x + 2)
    with pytest.warns(mapfit.FitWarning, match="edge of the parameter space"):
        fit = mapfit.fit(mapfit.regression(f"y ~ x + ({' + '.join(columns)} | g)", data))
    assert [finding.kind for finding in fit.diagnostics] == ["boundary"]
    assert fit.llf == pytest.approx(highest(data, columns), abs=1e-6)
    assert fit.optimizer.evaluations < 150
    assert np.isfinite(fit.bse["beta[x]"])


@pytest.mark.parametrize(("unit", "origin"), [(1e4, 0), (1e-4, 0), (1, 2000)])
def test_the_units_and_origin_of_a_slope_do_not_matter(unit, origin):
    data = SLEEP.assign(Days=SLEEP.Days * unit + origin)
    fit = mapfit.fit(mapfit.regression("Reaction ~ Days + (Days | Subject)", data))
    assert fit.llf == pytest.approx(-875.9696722, abs=1e-5)
    assert fit.params["sd_Subject[Days]"] * unit == pytest.approx(5.7168, rel=1e-4)
    assert fit.bse["beta[Days]"] * unit == pytest.approx(1.502234, rel=1e-4)


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("y ~ x + 1 | g", "in parentheses"),
        ("y ~ (1 | g) + (x | g)", "cannot be told apart"),
        ("y ~ (1 | one)", "in every row"),
        ("y ~ (1 | G)", "case matters"),
        ("y ~ (1 | )", "cannot be read"),
        ("y ~ (offset(x) | g)", "cannot be read"),
    ],
)
def test_refusals(formula, words):
    with pytest.raises(mapfit.ModelError, match=words):
        mapfit.regression(formula, grouped(0).assign(one="a"))
