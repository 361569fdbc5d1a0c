"""`plot_fit` and `plot_estimates` draw the numbers that closed forms and the fit's own tables give."""

import numpy as np
import pymc as pm
import pytest
from matplotlib import pyplot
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


def test_an_exposure_is_drawn_alike_however_it_is_written():
    data = DATA.assign(years=DATA.n / 2)
    fits = [
        mapfit.fit(mapfit.regression("count ~ x", data, "poisson", exposure="years")),
        mapfit.fit(mapfit.regression("count ~ x + offset(np.log(years))", data, "poisson")),
    ]
    for fit in fits:
        axis = drawn(fit.plot_fit)
        x, y = axis.lines[0].get_data()
        np.testing.assert_allclose(np.log(y), fit.point["beta"] @ [np.ones_like(x), x])
        assert axis.get_ylabel() == "count per unit of exposure"


def test_any_other_offset_is_at_its_mean():
    fit = mapfit.fit(mapfit.regression("real ~ x + offset(z)", DATA))
    axis = drawn(fit.plot_fit)
    x, y = axis.lines[0].get_data()
    np.testing.assert_allclose(y, fit.point["beta"] @ [np.ones_like(x), x] + DATA.z.mean())
    assert "offset" in axis.get_title()


def test_a_hurdles_zeros_are_no_part_of_its_density():
    data = DATA.assign(y=DATA.positive * DATA.binary)
    axis = drawn(mapfit.fit(mapfit.regression("y ~ 1", data, "hurdlelognormal")).plot_fit)
    share, logs = DATA.binary.mean(), np.log(data.y[data.y > 0])
    x, y = axis.lines[0].get_data()
    np.testing.assert_allclose(y, share * stats.lognorm(logs.std(ddof=0), scale=np.exp(logs.mean())).pdf(x), rtol=1e-5)
    heights, edges, _ = axis.patches[0].get_data()
    np.testing.assert_allclose(heights @ np.diff(edges), share)
    assert axis.get_title().count(f"{1 - share:.1%}") == 2


def test_late_entry_has_no_histogram():
    fit = mapfit.fit(mapfit.regression("y ~ 1", DATA.assign(y=DATA.positive + 1), "weibull", entry=1))
    with pytest.raises(mapfit.ModelError, match="plot_survival"):
        fit.plot_fit()


def test_with_only_a_random_intercept_the_groups_are_the_predictor():
    data = DATA.assign(y=DATA.real + 3 * (DATA.group == "b"))
    fit = mapfit.fit(mapfit.regression("y ~ 1 + (1 | group)", data))
    axis = drawn(fit.plot_fit)
    assert [text.get_text() for text in axis.get_xticklabels()] == ["a", "b", "c"]
    np.testing.assert_allclose(axis.lines[0].get_ydata(), fit.params.iloc[0] + fit.random_effects["estimate"])


@pytest.mark.parametrize("name", ["curves", "levels", "forest", "survival", "return level"])
def test_long_and_odd_names_are_whole_and_inside_the_figure(name):
    column, response = "_the arm to which the patient was randomised", "days from the $first_{ visit$ " * 4 + "on"
    arms = [f"_{k} tablets of $5_{{$ <b> größe, taken twice a day with the usual care" for k in range(8)]
    data = DATA.assign(**{column: np.resize(arms, len(DATA)), response: DATA.positive})
    fit = mapfit.fit(mapfit.regression(f"`{response}` ~ x + `{column}`", data, "weibull"))
    figure = {
        "curves": lambda: fit.plot_fit(by=column),
        "levels": lambda: fit.plot_fit(column),
        "forest": fit.plot_estimates,
        "survival": lambda: mapfit.plot_survival(fit, by=column),
        "return level": lambda: mapfit.plot_return_level(fit, rows=0, method="wald"),
    }[name]()
    figure.draw_without_rendering()
    pyplot.close(figure)
    [axis] = figure.axes
    texts = [axis.xaxis.label, axis.yaxis.label, *(text for key in figure.legends for text in key.get_texts())]
    texts += {"levels": axis.get_xticklabels(), "forest": axis.get_yticklabels()}.get(name, [])
    for text in texts:
        box = text.get_window_extent()
        assert not text.get_text() or (figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max))
    assert min(axis.bbox.size) > 2 * figure.dpi
    words = "".join(text.get_text() for text in texts).replace("\n", "")
    assert all(whole in words for whole in {"return level": [response], "levels": arms[:1]}.get(name, arms[1:]))


def test_the_many_groups_of_a_random_term_get_a_line_each():
    data = DATA.assign(g=np.arange(len(DATA)) % 14)
    fit = mapfit.fit(mapfit.regression("y ~ x + (1 | g)", data.assign(y=data.real + 2 * np.cos(data.g))))
    lines = drawn(fit.plot_fit, by="g").lines[:-1]
    for line, effect in zip(lines, fit.random_effects["estimate"], strict=True):
        x, y = line.get_data()
        np.testing.assert_allclose(y, fit.point["beta"] @ [np.ones_like(x), x] + effect, atol=1e-7)
    with pytest.raises(mapfit.ModelError, match="room for 10"):
        fit.plot_fit(by="x")


@pytest.mark.filterwarnings("ignore:Data in x contains missing values")
def test_the_observed_part_of_an_imputed_predictor_can_be_plotted():
    x = np.array([0.2, np.nan, 1.1, -0.7, 2.0])
    with pm.Model():
        predictor = pm.Normal("x", pm.Flat("mu"), 1, observed=x)
        pm.Normal("y", pm.Flat("b") * predictor, 1, observed=[0.5, 1.0, 2.0, -1.0, 4.5])
        fit = mapfit.fit()
    dots = drawn(fit.plot_fit, var_name="x_observed").collections
    assert any(np.array_equal(each.get_offsets()[:, 1], x[~np.isnan(x)]) for each in dots)
