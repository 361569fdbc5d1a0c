import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.logprob.utils import ParameterValueError
from scipy import stats
from statsmodels.duration.survfunc import SurvfuncRight

from mapfit import Survival, fit
from mapfit.distributions.empirical import kaplan_meier, turnbull
from mapfit.errors import ModelError
from tests.formula.support import PYTHON, at, draw, evaluate, log_likelihoods

POINT = {"lam": 4.0, "rho": 1.5}
WEIBULL = stats.weibull_min(1.5, scale=4.0)
TIME = np.array([2.0, 3.0, 5.0, 10.0])


def weibull(wrap=lambda name, value: value, **arguments):
    with pm.Model() as model:
        lam, rho = pm.HalfFlat("lam"), pm.HalfFlat("rho")
        Survival("T", lambda t: (t / lam) ** rho, **{k: wrap(k, v) for k, v in arguments.items()})
    return model


def as_data(name, value):
    return pm.Data(name, np.asarray(value, float))


@pytest.mark.parametrize("wrap", [lambda name, value: value, as_data])
def test_right_censoring_and_delayed_entry(wrap):
    event, entry = np.array([1, 0, 1, 0]), np.array([0, 0, 1.0, 4.0])
    model = weibull(wrap, observed=TIME, event=event, entry=entry)
    expected = np.where(event, WEIBULL.logpdf(TIME), WEIBULL.logsf(TIME)) - WEIBULL.logsf(entry)
    np.testing.assert_allclose(log_likelihoods(model, **POINT), expected, rtol=1e-11)


@pytest.mark.parametrize("wrap", [lambda name, value: value, as_data])
def test_left_and_interval_censoring(wrap):
    model = weibull(wrap, observed=[0, 1, 2, 3, 200, 0], upper=[2, 4, 2, np.inf, 201, np.inf])
    expected = [
        WEIBULL.logcdf(2),
        np.log(WEIBULL.cdf(4) - WEIBULL.cdf(1)),
        WEIBULL.logpdf(2),
        WEIBULL.logsf(3),
        np.log(WEIBULL.sf(200) - WEIBULL.sf(201)),
        0,
    ]
    np.testing.assert_allclose(log_likelihoods(model, **POINT), expected, rtol=1e-11)


@pytest.mark.parametrize(
    "arguments",
    [
        {"observed": [0, 1, 2, 3, np.nan], "upper": [2, 4, 2, np.nan, 1]},
        {"observed": [0, 1, 2, 3], "event": [0, 1, 1, 0], "entry": [0, 0, 1, 3]},
    ],
)
def test_the_gradient_that_pymc_samples_with_is_right_at_time_zero(arguments):
    model, point = weibull(**arguments), {"lam_log__": 1.0, "rho_log__": -0.3}
    with np.errstate(all="ignore"):
        logp, gradient = model.compile_logp(mode=PYTHON), model.compile_dlogp(mode=PYTHON)(point)
        steps = [logp({**point, k: v + 1e-6}) - logp({**point, k: v - 1e-6}) for k, v in point.items()]
    np.testing.assert_allclose(gradient, np.array(steps) / 2e-6, rtol=1e-6)


def test_an_event_on_a_knot_has_the_hazard_of_the_piece_that_it_ends():
    with pm.Model() as model:
        rates = pm.HalfFlat("rates", shape=2)
        pieces = lambda t: pt.clip(t[:, None] - np.array([0.0, 3.0]), 0, np.array([3.0, np.inf])) @ rates  # noqa: E731
        Survival("T", pieces, observed=[2, 3, 5])
    expected = np.log([0.5, 0.5, 2]) - [1, 1.5, 5.5]
    np.testing.assert_allclose(log_likelihoods(model, rates=[0.5, 2]), expected)


@pytest.mark.parametrize("scale", [1e-6, 4.0, 1e9])
def test_draws_follow_the_hazard_after_entry(scale):
    model = weibull(observed=np.full(3000, 2 * scale), entry=scale / 2)
    times = draw(at(model, model["T"], {"lam": scale, "rho": 1.5}))
    assert stats.kstest((times / scale) ** 1.5 - 0.5**1.5, "expon").pvalue > 0.01


def test_a_cured_fraction_never_has_the_event():
    with pm.Model() as model:
        Survival("T", lambda t: 1 - pt.exp(-t), observed=np.ones(3000))
    assert np.isinf(draw(model["T"])).mean() == pytest.approx(np.exp(-1), abs=0.03)


def test_simulated_data_are_censored_as_often_as_the_real_data():
    rng = np.random.default_rng(0)
    latent, end = WEIBULL.rvs(4000, random_state=rng), rng.uniform(0, 8, 4000)
    model = weibull(observed=np.minimum(latent, end), event=latent <= end)
    times, limits = draw(at(model, model["T"], POINT)), evaluate(model["T"].owner.inputs[1])
    assert (times == limits).mean() == pytest.approx((latent > end).mean(), abs=0.025)


def test_quantiles():
    model = weibull(observed=TIME)
    q = np.array([1e-6, 0.1, 0.5, 0.999])
    np.testing.assert_allclose(evaluate(at(model, pm.icdf(model["T"], q), POINT)), WEIBULL.ppf(q), rtol=1e-12)


def test_kaplan_meier_matches_statsmodels():
    rng = np.random.default_rng(0)
    time, event, entry = rng.integers(3, 20, 60) * 1.0, rng.random(60) < 0.7, rng.uniform(0, 2.9, 60)
    entry[time > 10] += 5
    curve, peer = kaplan_meier(time, event, entry), SurvfuncRight(time, event, entry)
    np.testing.assert_allclose(curve.at(peer.surv_times), peer.surv_prob, atol=1e-12)
    general = turnbull(time, np.where(event, time, np.inf), entry, np.ones(60))
    np.testing.assert_allclose(general.at(peer.surv_times), peer.surv_prob, atol=1e-5)


def test_flags_as_people_have_them():
    clean = log_likelihoods(weibull(observed=TIME, event=[1, 0, 1, 0]), **POINT)
    for event in (
        ["Yes", "no", "yes ", "No"],
        pd.Series([True, False, True, False], [9, 3, 1, 0], "boolean"),
    ):
        model = weibull(observed=pd.array(TIME, "Int64"), event=event)
        np.testing.assert_array_equal(log_likelihoods(model, **POINT), clean)


def test_a_decreasing_cumulative_hazard_has_no_density():
    with pm.Model() as model:
        rate = pm.HalfFlat("rate")
        Survival("T", lambda t: pt.exp(-rate * t), observed=TIME)
    with pytest.raises(ParameterValueError, match="cumulative hazard"):
        log_likelihoods(model, rate=1.0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observed": TIME, "event": [1, 2, 2, 1]}, "`event` of 'T' is 2 in row 1"),
        ({"observed": TIME, "event": [1, 0]}, "2 values for 4 times"),
        ({"observed": [1, -2]}, "-2 in row 1"),
        ({"observed": [1, 0]}, "0 in row 1"),
        ({"observed": TIME, "entry": [0, 4, 0, 0]}, "`entry` of 'T' is 4 in row 1"),
        ({"observed": TIME, "upper": [3, 2, 6, 11]}, "`upper` of 'T' is 2 in row 1"),
        ({"observed": TIME, "upper": TIME + 1, "event": [0, 1, 0, 0]}, "row 1.*exact"),
        ({"observed": ["1,5", "2"]}, "'1,5' in row 0"),
        ({"event": [1, 0]}, "no times"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ModelError, match=message):
        weibull(**arguments)


def test_the_cumulative_hazard_must_depend_on_time():
    with pm.Model(), pytest.raises(ModelError, match="does not depend on time"):
        Survival("T", lambda t: pm.HalfFlat("rate"), observed=TIME)


def test_new_times_never_lose_their_censoring():
    time, event = WEIBULL.rvs(60, random_state=1), np.arange(60) % 3 > 0
    fitted = fit(weibull(observed=time, event=event))
    for new in (time / 2, time * 2, time[:30]):
        with pytest.raises(ModelError, match=r"pm\.Data"):
            fitted.refit({"T": new})
    assert fitted.refit({"T": fitted.simulate(1, random_seed=1)["T"].values[0]}).converged
    with_data = fit(weibull(lambda name, value: pm.Data(name, value), observed=time, event=event))
    np.testing.assert_allclose(with_data.refit({"observed": time / 2}).params, fitted.params * [0.5, 1], rtol=1e-6)


@pytest.mark.parametrize("flags", [[2, 2, 1, 2, 1], [1, np.nan, 0, 1, 0]])
def test_new_times_and_flags_are_checked(flags):
    with pm.Model():
        rate, times = pm.HalfFlat("rate"), pm.Data("times", [2.0, 3, 5, 4, 6])
        Survival("time", lambda t: rate * t, event=pm.Data("event", [1.0, 1, 0, 1, 0]), observed=times)
        fitted = fit()
    assert fitted.refit({"event": np.ones(5)}).params["rate"] == pytest.approx(5 / 20)
    with pytest.raises(ModelError, match="`event` of 'time' must be 1"):
        fitted.refit({"event": np.array(flags, dtype=float)})
    with pytest.raises(ModelError, match="must not be negative"):
        fitted.refit({"times": np.array([2.0, 3, -5, 4, 6])})
