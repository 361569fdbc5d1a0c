"""`plot_fit` and `plot_estimates` draw the numbers that closed forms and the fit's own tables give."""

import numpy as np
import pymc as pm
import pytest
from matplotlib.figure import Figure
from scipy import special, stats

import mapfit
from tests.formula.support import simulated

DATA = simulated()


def drawn(plot, *arguments, **options):
    figure = plot(*arguments, ax=Figure().subplots(), **options)
    figure.draw_without_rendering()
    return figure.axes[0]


def test_curves_by_group_are_rates_with_other_predictors_at_their_mean():
    fit = mapfit.fit(mapfit.regression("successes ~ group + x + z", DATA, "binomial", trials="n"))
    axis = drawn(fit.plot_fit, by="group")
    assert (axis.get_xlabel(), axis.get_ylabel()) == ("x", "successes per trial")
    beta, rows = fit.point["beta"], DATA[DATA.group == "b"]
    x, y = axis.lines[1].get_data()
    assert (x[0], x[-1]) == (rows.x.min(), rows.x.max())
    np.testing.assert_allclose(y, special.expit(beta[0] + beta[1] + beta[3] * x + beta[4] * rows.z.mean()))


def test_a_plain_array_is_the_predictor():
    x, y = np.array([2.0, -2, 0, 1, -1]), [44.0, 36.5, 40.5, 41.5, 37.5]
    with pm.Model():
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * x, pm.HalfFlat("sigma"), observed=y)
        fit = mapfit.fit()
    np.testing.assert_allclose(drawn(fit.plot_fit).lines[0].get_xydata().T, [np.sort(x), 40 + 1.9 * np.sort(x)])
    with pytest.raises(mapfit.ModelError, match="each of the 5 rows"):
        fit.plot_fit([1, 2])


def test_levels_of_the_predictor_and_of_the_response():
    data = DATA.assign(group=DATA.group.map({"a": "$a_{", "b": "b$ & $", "c": "c"}))
    axis = drawn(mapfit.fit(mapfit.regression("count ~ group", data, "poisson")).plot_fit)
    np.testing.assert_allclose(axis.lines[0].get_ydata(), data.groupby("group")["count"].mean())
    axis = drawn(mapfit.fit(mapfit.regression("group ~ x", data, "categorical")).plot_fit)
    np.testing.assert_allclose(sum(line.get_ydata() for line in axis.lines), 1)


def test_with_no_predictor_it_is_a_histogram():
    x, y = drawn(mapfit.fit(mapfit.regression("real ~ 1", DATA)).plot_fit).lines[0].get_data()
    np.testing.assert_allclose(y, stats.norm(DATA.real.mean(), DATA.real.std(ddof=0)).pdf(x), rtol=1e-6)
    with pm.Model():
        pm.Poisson("y", pm.HalfFlat("rate"), observed=[0, 1, 1, 4])
        x, y = drawn(mapfit.fit().plot_fit).lines[0].get_data()
    np.testing.assert_allclose([x, y], [range(5), stats.poisson(1.5).pmf(range(5))], rtol=1e-6)
    with pytest.raises(mapfit.ModelError, match="plot_survival"):
        mapfit.fit(mapfit.regression("positive ~ 1", DATA, "weibull", event="binary")).plot_fit()


def test_a_mixed_model_shows_a_typical_group_and_its_effects_in_order():
    data = DATA.assign(g=np.arange(len(DATA)) % 8)
    fit = mapfit.fit(mapfit.regression("y ~ x + (1 | g)", data.assign(y=data.real + np.cos(data.g))))
    x, y = drawn(fit.plot_fit).lines[0].get_data()
    np.testing.assert_allclose(y, fit.point["beta"] @ [np.ones_like(x), x], atol=1e-9)
    effects = fit.random_effects["estimate"]
    x, y = drawn(fit.plot_fit, by="g").lines[3].get_data()
    np.testing.assert_allclose(y, fit.point["beta"] @ [np.ones_like(x), x] + effects.iloc[3], atol=1e-7)
    np.testing.assert_allclose(drawn(fit.plot_estimates, "u_g").lines[0].get_xdata(), np.sort(effects)[::-1])


def test_a_forest_of_methods_leaves_out_what_is_fixed():
    fit = mapfit.fit(mapfit.regression("count ~ group + x", DATA, "negativebinomial"), fixed={"beta[x]": 0.5})
    axis = drawn(fit.plot_estimates, method=["wald", "profile"])
    assert [text.get_text() for text in axis.get_yticklabels()] == ["Intercept", "group: b", "group: c", "alpha"]
    for bars, method in zip(axis.collections, ["wald", "profile"], strict=True):
        np.testing.assert_allclose(np.array(bars.get_segments())[..., 0], fit.conf_int(method=method).drop("beta[x]"))


def test_a_forest_gives_its_options_to_the_bootstrap_alone():
    fit = mapfit.fit(mapfit.regression("count ~ x", DATA, "poisson"))
    bars = drawn(fit.plot_estimates, method=["wald", "bootstrap"], n=100, random_seed=1).collections[1]
    expected = fit.conf_int(method="bootstrap", n=100, random_seed=1)
    np.testing.assert_allclose(np.array(bars.get_segments())[..., 0], expected)
    with pytest.raises(mapfit.ModelError, match="random_seed"):
        fit.plot_estimates(random_seed=1)
