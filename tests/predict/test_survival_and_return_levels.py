"""Return levels, survival curves and quantiles, and the checks that go with them."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from matplotlib.figure import Figure
from scipy import stats

import mapfit
from tests.formula.support import simulated
from tests.formula.test_fits import accelerated, exceedances, maxima, weibull
from tests.reference import load

DATA = simulated()


def assert_derived(case, name, row):
    expected = case["derived"][name]
    np.testing.assert_allclose([row.estimate, row.std_error], [expected["estimate"], expected["se"]], rtol=case["rtol"])
    np.testing.assert_allclose([row.lower, row.upper], expected["profile_ci"], rtol=case["rtol_profile"])


def test_return_levels_of_maxima():
    case, data = load("portpirie_gev")
    for model in (maxima(data.sea_level), mapfit.regression("sea_level ~ 1", data, "gev")):
        table = mapfit.return_level(mapfit.fit(model), [10, 100])
        assert_derived(case, "return_level_10", table.loc[10])
        assert_derived(case, "return_level_100", table.loc[100])


def test_return_level_of_exceedances():
    case, data = load("rain_gpd")
    table = mapfit.return_level(mapfit.fit(exceedances(data.rain, 30.0)), 100, rate=365 * 152 / 17531)
    assert_derived(case, "return_level_100", table.loc[100])


def test_return_levels_with_covariates():
    fit = mapfit.fit(mapfit.regression("maximum ~ x", DATA, "gev", sigma="~ z"))
    table = mapfit.return_level(fit, [5, 50], data=DATA.loc[[7, 3]], method="wald")
    beta, x, z = fit.params.to_numpy(), DATA.x[3], DATA.z[3]
    peer = stats.genextreme(-beta[4], beta[0] + beta[1] * x, np.exp(beta[2] + beta[3] * z))
    assert table.estimate[3, 50] == pytest.approx(peer.isf(1 / 50))
    pd.testing.assert_frame_equal(mapfit.return_level(fit, [5, 50], rows=[7, 3], method="wald"), table)
    with pytest.raises(mapfit.ModelError, match=r"data=.*rows="):
        mapfit.return_level(fit, 50)
    with pytest.raises(mapfit.ModelError, match="above 1"):
        mapfit.return_level(fit, 1, rows=0)


@pytest.mark.parametrize(
    ("build", "peer"), [(maxima, stats.genextreme(0.7)), (lambda y: exceedances(y, 0.0), stats.genpareto(-0.7))]
)
def test_a_short_tail_is_not_regular(build, peer):
    with pytest.warns(mapfit.FitWarning, match="-0.5"):
        fit = mapfit.fit(build(peer.rvs(500, random_state=0)))
    [finding] = fit.diagnostics
    assert (finding.kind, fit.converged) == ("non_regular", True)
    assert "xi" in finding.parameters
    assert fit.params["xi"] == pytest.approx(-0.7, abs=0.1)
    assert fit.bse.isna().all()
    assert mapfit.return_level(fit, 10, method="wald").std_error.isna().all()


def test_the_return_level_plot_has_the_data_inside_its_band():
    y = stats.genextreme(-0.1, 10, 2).ppf(np.arange(1, 41) / 41)
    [ax] = mapfit.plot_return_level(mapfit.fit(maxima(y)), ax=Figure().subplots()).axes
    band, _, points = ax.collections
    np.testing.assert_allclose(points.get_offsets(), np.column_stack([41 / np.arange(1, 41), y[::-1]]))
    assert band.get_paths()[0].contains_points(points.get_offsets()[:-1]).all()


@pytest.mark.parametrize("family", ["weibull", "lognormal", "loglogistic", "exponential"])
def test_the_return_level_plot_moves_the_data_to_the_chosen_row(family):
    fit = mapfit.fit(mapfit.regression("positive ~ x", DATA, family))
    [ax] = mapfit.plot_return_level(fit, data={"x": [2.0]}, method="wald", ax=Figure().subplots()).axes
    moved = DATA.positive * np.exp(fit.params["beta[x]"] * (2 - DATA.x))
    np.testing.assert_allclose(ax.collections[-1].get_offsets()[:, 1], np.sort(moved)[::-1], rtol=1e-6)


def censored_weibull(time, event):
    with pm.Model() as model:
        latent = pm.Weibull.dist(pm.HalfFlat("rho"), pm.HalfFlat("lam"))
        pm.Censored("time", latent, upper=np.where(event, np.inf, time), observed=time)
    return model


def formula_weibull(time, event):
    return mapfit.regression("time ~ 1", {"time": time}, "weibull", event=event)


@pytest.mark.parametrize("build", [weibull, censored_weibull, formula_weibull])
def test_survival_curve_and_median(build):
    case, data = load("lung_weibull")
    fit = mapfit.fit(build(data.time, data.event))
    curve = mapfit.survival_curve(fit, [0, 365], method="profile")
    assert curve.loc[0, ["estimate", "std_error", "lower", "upper"]].tolist() == [1, 0, 1, 1]
    assert_derived(case, "survival_365", curve.loc[365])
    assert_derived(case, "median", mapfit.survival_quantile(fit, method="profile").loc[0.5])
    assert mapfit.survival_curve(fit, 365).std_error.item() == pytest.approx(case["derived"]["survival_365"]["se"])


def test_a_quantile_that_has_no_closed_form_inverts_the_curve_and_its_limits():
    with pm.Model() as model:
        a, b = pm.HalfFlat("a"), pm.HalfFlat("b")
        mapfit.Survival("T", lambda t: a * t + b * t**2, event=DATA.binary, observed=DATA.positive)
    fit = mapfit.fit(model)
    row = mapfit.survival_quantile(fit, 0.3, method="profile").iloc[0]
    curve = mapfit.survival_curve(fit, [row.estimate, row.lower, row.upper], method="profile")
    np.testing.assert_allclose(np.diag(curve[["estimate", "lower", "upper"]]), 0.7, rtol=1e-5)


def test_a_quantile_beyond_a_cured_fraction_is_infinite():
    rng = np.random.default_rng(0)
    time = np.where(rng.random(200) < 0.6, np.inf, rng.exponential(size=200))
    with pm.Model() as model:
        total, rate = pm.HalfFlat("total"), pm.HalfFlat("rate")
        mapfit.Survival("T", lambda t: -total * pt.expm1(-rate * t), event=time < 8, observed=np.minimum(time, 8))
    table = mapfit.survival_quantile(mapfit.fit(model), [0.2, 0.9])
    assert table.lower[0.2] < np.quantile(np.minimum(time, 8), 0.2) < table.upper[0.2]
    assert table.estimate[0.9] == np.inf


def test_curves_with_covariates_agree_however_the_model_is_written():
    formula = mapfit.fit(mapfit.regression("positive ~ x", DATA, "weibull", event="binary"))
    expected = mapfit.survival_curve(formula, [1, 2], data={"x": DATA.x[:2].to_numpy()})
    constants = mapfit.fit(accelerated(DATA.x, observed=DATA.positive, event=DATA.binary))
    pd.testing.assert_frame_equal(mapfit.survival_curve(constants, [1, 2], rows=[0, 1]), expected)
    with pm.Model() as model:
        scale = pt.exp(pm.Flat("a") + pm.Flat("b") * pm.Data("x", DATA.x))
        rho = pm.HalfFlat("rho")
        mapfit.Survival("T", lambda t: (t / scale) ** rho, event=DATA.binary, observed=DATA.positive)
    pd.testing.assert_frame_equal(mapfit.survival_curve(mapfit.fit(model), [1, 2], data={"x": DATA.x[:2]}), expected)


@pytest.mark.parametrize(
    ("censoring", "estimator"), [({"event": "binary"}, "Kaplan-Meier"), ({"upper": "end"}, "Turnbull")]
)
def test_the_survival_plot_follows_the_nonparametric_curve(censoring, estimator):
    data = simulated(1500).assign(end=lambda d: d.positive + 0.2, side=lambda d: np.where(d.x > 0, "$a$", "b"))
    fit = mapfit.fit(mapfit.regression("positive ~ x", data, "weibull", **censoring))
    [ax] = mapfit.plot_survival(fit, by="side", ax=Figure().subplots()).axes
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["side = $a$", "side = b", "fitted", "95% limits", estimator]
    for curve, steps in (ax.lines[:2], ax.lines[2:4]):
        assert np.abs(np.interp(steps.get_xdata(), *curve.get_data()) - steps.get_ydata()).mean() < 0.04


@pytest.mark.parametrize(
    "cumulative_hazard",
    [
        lambda t, b: pt.exp(-pt.exp(b) * t),
        lambda t, b: pt.exp(b * t),
        lambda t, b: -pt.exp(b) * t,
        lambda t, b: pt.exp(b) * (t + 2 * pt.sin(t)),
    ],
)
def test_a_cumulative_hazard_must_rise_from_zero(cumulative_hazard):
    with pm.Model():
        b = pm.Flat("b")
        mapfit.Survival("T", lambda t: cumulative_hazard(t, b), observed=[0.5, 1, 5.5, 6, 7])
        with pytest.raises(mapfit.ModelError, match=r"'T'.*cumulative hazard.*decrease"):
            mapfit.fit()


@pytest.mark.parametrize("build", [weibull, formula_weibull])
def test_the_parametric_bootstrap_repeats_the_censoring(build):
    rng = np.random.default_rng(0)
    latent, end = rng.weibull(1.5, 300), rng.uniform(0, 1.5, 300)
    fit = mapfit.fit(build(np.minimum(latent, end), latent <= end))
    replicates = fit.bootstrap(300, kind="parametric", random_seed=0)
    np.testing.assert_allclose(replicates.std(), fit.bse, rtol=0.15)
    assert (np.abs(replicates.mean() - fit.params) < 0.3 * fit.bse).all()


def test_a_missing_maximum_is_left_out_of_the_return_level():
    with pytest.warns(pm.exceptions.ImputationWarning):
        gappy = maxima(np.append(np.nan, DATA.maximum))
    levels = [mapfit.return_level(mapfit.fit(model), 10) for model in (gappy, maxima(DATA.maximum))]
    pd.testing.assert_frame_equal(*levels)


@pytest.mark.parametrize(
    ("formula", "family", "arguments"),
    [
        ("successes ~ center(x) + group", "binomial", {"trials": "n"}),
        ("count ~ center(x) + group", "poisson", {"exposure": "n"}),
        ("positive ~ center(x) + group", "weibull", {"event": "binary"}),
    ],
)
def test_predict_and_refit_take_a_frame(formula, family, arguments):
    fit = mapfit.fit(mapfit.regression(formula, DATA, family, **arguments))
    new = DATA.loc[[9, 4], ["x", "group", "n"]]
    pd.testing.assert_frame_equal(fit.predict(new), fit.predict().loc[[9, 4]])
    with pytest.raises(mapfit.ModelError, match="'group' is 'd'"):
        fit.predict(new.assign(group="d"))
    again, fresh = fit.refit(DATA[:200]), mapfit.fit(mapfit.regression(formula, DATA[:200], family, **arguments))
    shift = (DATA.x.mean() - DATA.x[:200].mean()) * fresh.params.iloc[1]
    np.testing.assert_allclose(again.params.iloc[:2], fresh.params.iloc[:2] + np.array([shift, 0]), rtol=1e-6)
    np.testing.assert_allclose(again.statistics, fresh.statistics, rtol=1e-6)
    assert dict(fit.simulate(2).sizes)["row"] == len(DATA)


def test_a_quantile_that_is_never_reached_has_a_lower_limit():
    draws = np.random.default_rng(0).exponential(size=150)
    time = np.where(0.8 * draws < 1, np.log1p(-np.minimum(0.8 * draws, 1 - 1e-12)) / -0.08, np.inf)
    with pm.Model() as model:
        b, a = pm.Flat("b"), pm.HalfFlat("a")
        mapfit.Survival("t", lambda u: a * pt.expm1(b * u) / b, event=time < 60, observed=np.minimum(time, 60))
    fit = mapfit.fit(model)
    profile = mapfit.survival_quantile(fit, 0.7, method="profile").iloc[0]
    assert profile.estimate == profile.upper == np.inf
    assert profile.lower == pytest.approx(27.35537, 1e-5)  # by SciPy, with `a` solved for from the quantile
    lower = mapfit.survival_quantile(fit, [0.7, 0.99]).lower
    assert mapfit.survival_curve(fit, lower[0.7]).lower.iloc[0] == pytest.approx(0.3)
    assert lower[0.99] == np.inf


def test_any_distribution_with_quantiles_has_return_levels():
    y = np.round(stats.gumbel_r(40, 15).rvs(30, random_state=3))
    with pm.Model() as model:
        pm.Gumbel("y", pm.Flat("mu"), pm.HalfFlat("b"), observed=y)
    fit = mapfit.fit(model)
    gev = mapfit.fit(mapfit.regression("y ~ 1", {"y": y}, "gev"), fixed={"xi": 0})
    table = mapfit.return_level(fit, [10, 100])
    np.testing.assert_allclose(table.estimate, stats.gumbel_r.ppf([0.9, 0.99], *stats.gumbel_r.fit(y)), 1e-6)
    np.testing.assert_allclose(table, mapfit.return_level(gev, [10, 100]), 1e-5)
    figure = mapfit.plot_return_level(fit, method="wald", ax=Figure().subplots())
    heights = [line.get_ydata() for line in figure.axes[0].lines] + [
        x.get_offsets()[:, 1] for x in figure.axes[0].collections
    ]
    assert any(len(points) == 30 and np.allclose(np.sort(points), np.sort(y)) for points in heights)
