"""Expressions that are given as text."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import mapfit


@pytest.fixture(scope="module")
def both():
    random = np.random.default_rng(1)
    X = random.normal(size=(60, 3))
    with pm.Model(coords={"term": ["x", "g[T.b c]", "a`b"], "year": [1, 2]}) as model:
        beta, shift = pm.Flat("beta", dims="term"), pm.Flat("lambda", dims="year")
        sigma = pm.HalfFlat("noise (sd)")
        pm.Deterministic("twice", 2 * beta, dims="term")
        pm.Normal("y", X @ beta + shift[np.arange(60) % 2], sigma, observed=X @ [1, 2, -1] + random.normal(size=60))
    return model, mapfit.fit(model)


@pytest.mark.parametrize(
    ("text", "expression"),
    [
        ("exp(`beta[x]`)", lambda beta, shift, sigma: pt.exp(beta[0])),
        ("beta[g[T.b c]] / beta[a`b]^2", lambda beta, shift, sigma: beta[1] / beta[2] ** 2),
        ("lambda[2] - lambda[1]", lambda beta, shift, sigma: shift[1] - shift[0]),
        (" -log(`noise (sd)`) * 1e-1\n + pi", lambda beta, shift, sigma: np.pi - pt.log(sigma) / 10),
        ("invlogit(twice[x]) + sum(beta)", lambda beta, shift, sigma: pt.sigmoid(2 * beta[0]) + beta.sum()),
        ("exp(beta)", lambda beta, shift, sigma: pt.exp(beta)),
        ("maximum(diff(beta), 1 / 3)", lambda beta, shift, sigma: pt.maximum(beta[1:] - beta[:-1], 1 / 3)),
    ],
)
def test_text_means_what_the_tensor_does(both, text, expression):
    model, fit = both
    np.testing.assert_allclose(fit.derived(text), fit.derived(expression(*model.free_RVs)), rtol=1e-10)


@pytest.mark.parametrize("quote", ["", "`"])
def test_every_label_can_be_pasted_into_text(quote):
    random = np.random.default_rng(0)
    data = pd.DataFrame({"dose %": random.uniform(1, 9, 120), "site id": np.arange(120) // 12})
    data["band"], data["arm"] = pd.cut(data["dose %"], [0, 3, 6, 9]), np.resize(["$5", "[0, 5)", "a]b", "`c` #"], 120)
    data["y"] = random.normal(size=120) + data["site id"]
    fit = mapfit.fit(mapfit.regression("y ~ band + arm + np.log(`dose %`) + (1 | `site id`)", data))
    multiples = np.arange(len(fit.params)) + 1
    text = "+".join(f"{k}*{quote}{label}{quote}" for k, label in zip(multiples, fit.params.index, strict=True))
    expected = [multiples @ fit.params, np.sqrt(multiples @ fit.cov_params() @ multiples)]
    np.testing.assert_allclose(fit.derived(text).iloc[0, :2], expected)


def test_text_in_every_call_that_takes_an_expression(both):
    model, fit = both
    beta = model["beta"]
    assert list(fit.derived("exp(lambda)").index) == ["exp(lambda)[1]", "exp(lambda)[2]"]
    limits = fit.derived({"ratio": "exp(beta[x])"}, method="profile").loc[["ratio"], ["lower", "upper"]]
    np.testing.assert_allclose(limits, np.exp(fit.conf_int(method="profile", params="beta[x]")), rtol=1e-6)
    np.testing.assert_allclose(fit.profile("2 * beta[x]", [2]), fit.profile("twice[x]", [2]), rtol=1e-8)
    expected = fit.wald_test([beta[0] - 1, beta[0] - beta[2] - 2])
    np.testing.assert_allclose(fit.wald_test(["beta[x] - 1", "beta[x] - beta[a`b] - 2"]), expected)
    np.testing.assert_allclose(fit.wald_test({"beta[x]": 1, "beta[x] - beta[a`b]": 2}), expected)
    with pytest.raises(mapfit.ModelError, match="'a - b'"):
        fit.wald_test({"beta[x]": "lambda[1]"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("exp(beta[z])", r"Did you mean 'beta\[x\]'"),
        ("exp(x)", r"Did you mean 'beta\[x\]'"),
        ("lambda[0]", "Unknown name"),
        ("np.exp(beta)", "Did you mean 'exp'"),
        ("print(1)", "Unknown name 'print'"),
        ("(beta).shape", "can be read"),
        ("beta[x] = 1", "write 'a - b'"),
        ("beta[x] # 1", "can be read"),
        ("exp(beta", "can be read"),
        ("'beta'", "can be read"),
        ("", "can be read"),
        ("log(beta, 2)", "takes 1"),
        ("beta + lambda", "fit together"),
        ("-" * 5000 + "1", "too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_anything_else_is_refused(both, text, message):
    with pytest.raises(mapfit.ModelError, match=message):
        both[1].derived(text)
