"""What the plots draw, against closed forms, and that they draw doubtful fits too."""

import numpy as np
import pymc as pm
import pytest
from matplotlib import pyplot
from scipy import stats

import mapfit
from mapfit.__main__ import main
from tests.posterior.support import binomial, regression, sampled

pyplot.switch_backend("agg")


@pytest.fixture(autouse=True)
def _closed():
    yield
    pyplot.close("all")


def curve(axis, name):
    return next(line for line in axis.lines if line.get_label() == name).get_data()


def test_compare_draws_each_density():
    (axis,) = sampled(binomial(14, 20, (3, 2))).plot_compare().axes
    for name, exact in {
        "profile likelihood": stats.beta(15, 7),
        "normal approximation": stats.norm(0.7, np.sqrt(0.21 / 20)),
        "prior": stats.beta(3, 2),
    }.items():
        x, y = curve(axis, name)
        np.testing.assert_allclose(np.nan_to_num(y), exact.pdf(x), atol=0.01)
    heights, edges, _ = axis.patches[0].get_data()
    np.testing.assert_allclose(np.cumsum(heights * np.diff(edges)), stats.beta(17, 8).cdf(edges[1:]), atol=0.05)


def test_the_marginal_prior_of_a_simplex():
    with pm.Model() as model:
        pm.Multinomial("y", 10, pm.Dirichlet("p", np.ones(3)), observed=[2, 3, 5])
    x, y = curve(sampled(model, 300).plot_compare("p[0]").axes[0], "prior")
    np.testing.assert_allclose(np.nan_to_num(y), stats.beta(1, 2).pdf(x), atol=0.25)


def test_profile_on_the_users_axis():
    figure, axis = pyplot.subplots()
    assert mapfit.fit(binomial()).plot_profile("odds", ax=axis) is figure
    odds, y = curve(axis, "profile log-likelihood")
    np.testing.assert_allclose(
        y, stats.binom.logpmf(14, 20, odds / (1 + odds)) - stats.binom.logpmf(14, 20, 0.7), atol=0.02
    )


def test_the_contour_is_the_profile_likelihoods():
    model, X, y = regression(rows=10)
    fit = mapfit.fit(model)
    (axis,) = fit.plot_contour("beta").axes
    rss = ((y[:, None] - X @ np.array(curve(axis, "likelihood ratio, 95%"))) ** 2).sum(axis=0)
    np.testing.assert_allclose(10 * np.log(rss / 10 / fit.params["sigma"] ** 2), stats.chi2.ppf(0.95, 2), atol=1e-3)
    offsets = np.transpose(curve(axis, "Wald, 95%")) - fit.point["beta"]
    np.testing.assert_allclose(((offsets @ X.T) ** 2).sum(axis=1) / fit.params["sigma"] ** 2, stats.chi2.ppf(0.95, 2))


def test_residuals_against_the_fitted_mean():
    model, X, y = regression()
    fit = mapfit.fit(model)
    quantiles, trend = (axis.collections[-1].get_offsets() for axis in fit.plot_residuals().axes)
    mean = X @ fit.point["beta"]
    np.testing.assert_allclose(trend, np.column_stack([mean, (y - mean) / fit.params["sigma"]]))
    np.testing.assert_allclose(quantiles[:, 1], np.sort(trend[:, 1]))


def test_labels_stay_text_and_the_legend_fits():
    fit = sampled(regression(terms=("$\\bad{$", "<x>"))[0], 300, fixed={"sigma": 1})
    for figure in (fit.plot_compare(), fit.plot_profile(), fit.plot_contour()):
        figure.canvas.draw()
        assert figure.axes[0].get_xlabel() == "beta[$\\bad{$]"
        assert figure.legends[0].get_window_extent().width <= figure.bbox.width


def separated():
    with pm.Model() as model:
        eta = pm.Normal("a", 0, 2) + pm.Normal("b", 0, 2) * np.array([-3, -2, -1, 1, 2, 3])
        pm.Bernoulli("y", logit_p=eta, observed=[0, 0, 0, 1, 1, 1])
    return model


def on_an_edge():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0, 2) + pm.HalfNormal("b") * np.arange(4), 1, observed=[1.0, 0.5, 0.7, 0])
    return model


@pytest.mark.parametrize("model", [separated, on_an_edge])
def test_a_doubtful_mle_has_no_normal_approximation(model):
    with pytest.warns(mapfit.FitWarning):
        fit = sampled(model(), 400, priors=False)
    axis = fit.plot_compare().axes[1]
    assert [line.get_label() for line in axis.lines] == ["profile likelihood", "prior"]
    assert np.isfinite(curve(fit.plot_profile().axes[1], "profile log-likelihood")).all()
    assert len(curve(fit.plot_contour().axes[0], "likelihood ratio, 95%")[0]) > 20


def test_refusals():
    with pytest.raises(mapfit.ModelError, match="3 panels, and ax= has 1"):
        mapfit.fit(regression()[0]).plot_profile(ax=pyplot.subplots()[1])
    with pytest.raises(mapfit.ModelError, match="two free parameters"):
        mapfit.fit(binomial()).plot_contour()


def test_the_demo(capsys):
    main()
    output = capsys.readouterr().out
    assert "Maximum likelihood (MLE): converged." in output
    assert output.count("posterior ") >= 3


def test_long_labels_stay_within_their_panels():
    terms = [f"household_income_before_housing_costs_band_{number}" for number in range(8)]
    figure = mapfit.fit(regression(terms=terms)[0]).plot_profile()
    figure.draw_without_rendering()
    assert figure.axes[0].get_xlabel().replace("\n", "") == f"beta[{terms[0]}]"
    for axis in figure.axes:
        assert axis.xaxis.label.get_window_extent().width < axis.bbox.width


def test_an_infinite_residual_is_drawn():
    with pm.Model() as model:
        pm.Pareto("y", pm.HalfFlat("a"), pm.Uniform("m", 0, 10, initval=1), observed=[2.0, 3, 2.2, 7, 2.6])
    with pytest.warns(mapfit.FitWarning, match="support"):
        fit = mapfit.fit(model)
    assert list(curve(fit.plot_residuals().axes[1], "infinite residual")[0]) == [0]
