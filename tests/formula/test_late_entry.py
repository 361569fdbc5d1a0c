"""Late entry in a regression, against SciPy's conditional likelihood."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib.figure import Figure
from scipy import optimize, stats

import mapfit
from mapfit import ModelError, regression

PEERS = {
    "weibull": lambda scale, alpha: stats.weibull_min(alpha, scale=scale),
    "loglogistic": lambda scale, alpha: stats.fisk(alpha, scale=scale),
    "lognormal": lambda scale, sigma: stats.lognorm(sigma, scale=scale),
    "gamma": lambda mean, alpha: stats.gamma(alpha, scale=mean / alpha),
    "exponential": lambda mean: stats.expon(scale=mean),
}


def cohort(earliest=0.0):
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=300)
    time = 10 * np.exp(0.5 * x) * rng.weibull(2, 300)
    entry = np.maximum(rng.uniform(-2, 10, 300), earliest)
    end = entry + rng.uniform(2, 20, 300)
    return pd.DataFrame({"x": x, "entry": entry, "time": np.minimum(time, end), "died": time <= end})[time > entry]


@pytest.mark.parametrize("family", PEERS)
def test_the_fit_conditions_on_entry_and_predictions_do_not(family):
    data = cohort()
    fit = mapfit.fit(regression("time ~ x", data, family, event="died", entry="entry"))

    def peer(theta, x):
        return PEERS[family](np.exp(theta[0] + theta[1] * x), *theta[2:])

    def loss(theta):
        rows = peer(theta, data.x)
        return -(np.where(data.died, rows.logpdf(data.time), rows.logsf(data.time)) - rows.logsf(data.entry)).sum()

    theta = fit.params.to_numpy()
    assert fit.llf == pytest.approx(-loss(theta), rel=1e-10)
    np.testing.assert_allclose(optimize.approx_fprime(theta, loss, 1e-7), 0, atol=1e-3)
    curve = mapfit.survival_curve(fit, 8, data={"x": [0, 1]})
    np.testing.assert_allclose(curve["estimate"], peer(theta, np.arange(2)).sf(8), rtol=1e-9)
    if family == "weibull":
        np.testing.assert_allclose(fit.predict()["estimate"], peer(theta, data.x).mean(), rtol=1e-5)
        np.testing.assert_allclose(fit.predict({"x": [1]})["estimate"], peer(theta, 1).mean(), rtol=1e-5)
        assert (fit.simulate(3, random_seed=0)["time"].to_numpy() > data.entry.to_numpy()).all()
        assert stats.kstest(fit.residuals(), "norm").pvalue > 0.01


def test_an_interval_that_is_open_below_begins_at_entry():
    data = pd.DataFrame({"time": [np.nan, 3, 2, 6], "upper": [4, 3, 5, np.nan], "entry": [1, 1, 0, 2]})
    fit = mapfit.fit(regression("time ~ 1", data, "exponential", upper="upper", entry="entry"))
    peer = stats.expon(scale=np.exp(fit.params.item()))
    expected = np.log([peer.cdf(3), peer.pdf(2), peer.cdf(5) - peer.cdf(2), peer.sf(4)]).sum()
    assert fit.llf == pytest.approx(expected, rel=1e-10)


def test_both_curves_of_the_plot_start_at_the_first_entry():
    fit = mapfit.fit(regression("time ~ 1", cohort(earliest=6.0), "weibull", event="died", entry="entry"))
    fitted, steps, _ = mapfit.plot_survival(fit, ax=Figure().subplots()).axes[0].lines
    assert tuple(fitted.get_xydata()[0]) == tuple(steps.get_xydata()[0]) == (6, 1)
    peer = PEERS["weibull"](np.exp(fit.params.iloc[0]), fit.params["alpha"])
    np.testing.assert_allclose(fitted.get_ydata(), peer.sf(fitted.get_xdata()) / peer.sf(6), rtol=1e-9)


def test_bad_entries_and_families():
    data = {"time": [2.0, 3, 5], "entry": [0, 3, 1]}
    for family, entry, words in [
        ("weibull", "entry", "row 1"),
        ("weibull", -1, "negative"),
        ("poisson", "entry", "is for times"),
        ("weibul", None, "Did you mean 'weibull'"),
        ("tweedie", None, r"`family`\. The families are normal, .*, categorical"),
    ]:
        with pytest.raises(ModelError, match=words):
            regression("time ~ 1", data, family, entry=entry)


def _weibull_models(data):
    """Models whose parameters are a log scale and a shape, or a rate and a shape."""
    yield regression("time ~ 1", data, "weibull", event="died", entry="entry"), lambda k: [np.log(k) / k, k]
    for hazard, point in [
        (lambda t, a, k: (t / pm.math.exp(a)) ** k, lambda k: [np.log(k) / k, k]),
        (lambda t, a, k: pm.math.exp(a) * t**k, lambda k: [-np.log(k), k]),
        (lambda t, a, k: a * t**k, lambda k: [1 / k, k]),
    ]:
        with pm.Model() as model:
            of_time = partial(hazard, a=pm.Flat("a", initval=1.0), k=pm.HalfFlat("k"))
            mapfit.Survival("time", of_time, event=data.died, entry=data.entry, observed=data.time)
        yield model, point


@pytest.mark.parametrize("earliest", [0.0, 1.0])
def test_a_weibull_tends_to_a_pareto_as_its_shape_goes_to_zero(earliest):
    """With H(t) = t^k / k the hazard goes to 1 / t. A row that enters at 0 has all of H, so it is given no weight."""
    data = cohort(earliest)
    late = data[data.entry > 0]
    pareto = (np.log(late.entry / late.time) - late.died * np.log(late.time)).sum()
    for model, point in _weibull_models(data):
        fit = mapfit.fit(model, weights=(data.entry > 0).to_numpy(float))
        for shape in (1e-12, 1e-16, 1e-30):
            assert fit.loglike(point(shape)) == pytest.approx(pareto, rel=1e-9)


def test_data_that_favour_the_pareto_get_its_likelihood_and_no_higher():
    rng = np.random.default_rng(5)
    x, _ = rng.normal(size=40), rng.weibull(1.5, 40)
    entry = np.exp(rng.normal(size=40))
    exposure = rng.exponential(size=40) * (1 + np.log(entry) / 4).clip(0.2)
    data = pd.DataFrame({"time": entry * np.exp(exposure), "x": x, "entry": entry, "died": rng.random(40) < 0.8})

    def loss(beta):
        log_rate = beta[0] + beta[1] * x
        return (np.exp(log_rate) * exposure - data.died * (log_rate - np.log(data.time))).sum()

    with pytest.warns(mapfit.FitWarning):
        fit = mapfit.fit(regression("time ~ x", data, "weibull", event="died", entry="entry"))
    assert fit.llf == pytest.approx(-optimize.minimize(loss, [0, 0]).fun, abs=1e-4)
