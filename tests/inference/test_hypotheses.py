"""Likelihood-ratio, Wald and score tests, and the table of several fits."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from scipy import stats

import mapfit
from mapfit import FitWarning, ModelError, table

RANDOM = np.random.default_rng(3)
X = np.column_stack([np.ones(80), RANDOM.normal(size=(80, 2))])
Y = RANDOM.negative_binomial(3, 3 / (3 + np.exp(X @ [1, 0.3, 0])))


def counts(X=X, y=Y, dispersed=False, names=None, **keywords):
    with pm.Model(coords={"term": names or list("abc")[: X.shape[1]]}) as model:
        mu = pt.exp(X @ pm.Flat("b", dims="term"))
        if dispersed:
            pm.NegativeBinomial("y", mu=mu, alpha=pm.HalfFlat("alpha"), observed=y)
        else:
            pm.Poisson("y", mu, observed=y)
    return model, mapfit.fit(model, **keywords)


def test_the_three_tests_match_statsmodels():
    (model, fit), null = counts(), {"b[b]": 0, "b[c]": 0}
    full, small = (sm.GLM(Y, x, sm.families.Poisson()).fit(tol=1e-13) for x in (X, X[:, :1]))
    ratio = 2 * (full.llf - small.llf)
    for form in (null, counts(X[:, :1])[1], mapfit.fit(model, fixed=null)):
        np.testing.assert_allclose(fit.lr_test(form), [ratio, 2, stats.chi2.sf(ratio, 2)], rtol=1e-6)
    wald, b = full.wald_test(np.eye(3)[1:], scalar=True), model["b"]
    for form in (null, b[1:], [b[1], b[2], b[1] + b[2]]):
        np.testing.assert_allclose(fit.wald_test(form), [wald.statistic, 2, wald.pvalue], rtol=1e-6)
    score = small.score_test(X[:, 1:])
    np.testing.assert_allclose(fit.score_test(null)[["statistic", "p_value"]], np.ravel(score[:2]), rtol=1e-6)


def test_a_robust_score_test_is_the_sum_of_efficient_scores_over_their_spread():
    efficient = (Y - Y.mean()) * (X[:, 1] - X[:, 1].mean())
    result = counts(X[:, :2], cov_type="robust")[1].score_test({"b[b]": 0})
    assert result.statistic == pytest.approx(efficient.sum() ** 2 / (efficient @ efficient))


def test_one_parameter_on_its_edge_has_the_mixture():
    with pm.Model():
        pm.Normal("y", pt.stack([pm.HalfFlat("a"), pm.Flat("b")]), 1, observed=[1.5, 1.0])
        fit = mapfit.fit()
    np.testing.assert_allclose(fit.lr_test({"a": 0}), [2.25, 1, stats.norm.sf(1.5)])
    np.testing.assert_allclose(fit.lr_test({"a": 0, "b": 0}), [3.25, 2, stats.chi2.sf(3.25, [1, 2]).mean()])
    with pytest.raises(ModelError, match="edge"):
        fit.wald_test({"a": 0})


def test_a_nested_fit_on_an_edge_has_the_mixture_and_one_inside_does_not():
    result = counts(dispersed=True)[1].lr_test(counts()[1])
    assert result.p_value == pytest.approx(stats.chi2.sf(result.statistic, 1) / 2)
    times = RANDOM.weibull(1.3, 30)
    with pm.Model():
        pm.Weibull("t", pm.HalfFlat("shape"), pm.HalfFlat("scale"), observed=times)
        weibull = mapfit.fit()
    with pm.Model():
        pm.Exponential("t", pm.HalfFlat("rate"), observed=times)
        np.testing.assert_allclose(weibull.lr_test(mapfit.fit()), weibull.lr_test({"shape": 1}), rtol=1e-6)


def test_a_redundant_predictor_adds_no_degree_of_freedom():
    with pytest.warns(FitWarning):
        _, fit = counts(np.column_stack([X[:, :2], 2 * X[:, 1]]))
    expected = counts(X[:, :2])[1].lr_test({"b[b]": 0})
    np.testing.assert_allclose(fit.lr_test({"b[b]": 0, "b[c]": 0}), expected, rtol=1e-6)


def test_a_null_that_removes_a_parameters_meaning_has_no_p_value():
    x = np.linspace(0, 3, 20)
    with pm.Model():
        mu = pm.Flat("a") * pt.exp(-pm.HalfFlat("k") * x)
        pm.Normal("y", mu, 0.1, observed=np.exp(-x) + 0.1 * np.cos(9 * x))
        fit = mapfit.fit()
    with pytest.warns(FitWarning, match="say nothing of k"):
        assert np.isnan(fit.lr_test({"a": 0}).p_value)


def test_a_whole_simplex_loses_two_dimensions():
    with pm.Model():
        pm.Multinomial("y", 100, pm.Dirichlet("p", np.ones(3)), observed=[25, 35, 40])
        fit = mapfit.fit()
    null, y = {"p": np.full(3, 1 / 3)}, np.array([25, 35, 40])
    np.testing.assert_allclose(fit.lr_test(null)[:2], [stats.power_divergence(y, lambda_=0).statistic, 2])
    np.testing.assert_allclose(fit.wald_test(null)[:2], [((y - 100 / 3) ** 2 / y).sum(), 2], rtol=1e-6)
    assert fit.score_test(null).df == 2


def test_tests_that_mean_nothing_are_refused():
    (model, fit), small = counts(), counts(X[:, :1])[1]
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), 1, observed=[1.0])
        shrunk = mapfit.fit()
    for call, words in [
        (lambda: shrunk.lr_test({"mu": 0}), "priors=False"),
        (lambda: small.lr_test(fit), "larger model"),
        (lambda: fit.lr_test(counts(X[1:, :1], Y[1:])[1]), "different responses"),
        (lambda: fit.lr_test({}), "values"),
        (lambda: fit.score_test({"b[z]": 0}), "Unknown name"),
        (lambda: fit.wald_test([model["b"][1], model["b"][1] - 1]), "contradict"),
        (lambda: mapfit.fit(model, fixed={"b[c]": 0}).lr_test({"b[c]": 1}), "not nested"),
    ]:
        with pytest.raises(ModelError, match=words):
            call()


def test_the_table_lines_up_fits_and_keeps_labels_as_text():
    names = ["a", "$x_1$", "<b>&"]
    fits = {"small": counts(X[:, :1], names=names[:1])[1], "50%": counts(X * [1, 1, 1e4], names=names)[1]}
    result, large = table(fits), fits["50%"]
    assert result.loc["b[$x_1$]"].to_numpy().tolist() == [
        ["", f"{large.params.iloc[1]:.3f}"],
        ["", f"({large.bse.iloc[1]:.3f})"],
    ]
    assert float(result.loc[("b[<b>&]", "std_error"), "50%"].strip("()")) == pytest.approx(large.bse.iloc[2], rel=0.05)
    assert result.loc[("aic", ""), "small"] == f"{fits['small'].aic:.2f}"
    assert r"b[\$x\_1\$]" in result.to_latex()
    assert r"50\%" in result.to_latex()
    assert "b[&lt;b&gt;&amp;]" in result.to_html()


def test_the_table_warns_if_the_data_differ_and_not_for_their_order():
    table([counts()[1], counts(X[::-1], Y[::-1])[1]])
    for other in (counts(X[1:], Y[1:]), counts(X, Y + 1), counts(weights=np.full(80, 2))):
        with pytest.warns(FitWarning, match="differ"):
            table([counts()[1], other[1]])


@pytest.mark.parametrize("clusters", [2, 3])
@pytest.mark.parametrize("seed", range(4))
def test_a_wald_test_needs_more_clusters_than_restrictions(clusters, seed):
    _, fit = counts(cluster=np.random.default_rng(seed).integers(clusters, size=80))
    labels = fit.params.index[:clusters]
    assert fit.wald_test(dict.fromkeys(labels[:-1], 0))["df"] == clusters - 1
    with pytest.raises(ModelError, match="too few clusters"):
        fit.wald_test(dict.fromkeys(labels, 0))


@pytest.mark.filterwarnings("ignore::mapfit.FitWarning")
@pytest.mark.parametrize("count", [1, 2, 3])
def test_parameters_at_a_kink_count_in_the_degrees_of_freedom(count):
    random = np.random.default_rng(count)
    design = random.normal(size=(80, 4))
    with pm.Model() as model:
        pm.Laplace("y", design @ pm.Flat("b", shape=4), pm.HalfFlat("s"), observed=random.laplace(size=80))
    test = mapfit.fit(model).lr_test({f"b[{i}]": 0 for i in range(count)})
    assert test["df"] == count
    assert test["p_value"] == pytest.approx(stats.chi2.sf(test["statistic"], count))
