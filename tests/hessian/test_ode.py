"""PyMC's differential equations in native steps, against SciPy's solvers at a tight tolerance."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import mapfit
from mapfit.hessian import mesh, ode
from tests.hessian.test_recurrence import assert_close, function_of

THETA = np.array([0.7, 1.3, 0.4, 0.9])


def pytensor_or_numpy(x):
    return pt if isinstance(x, pt.TensorVariable) else np


def robertson(y, t, p):
    first, second, third = 0.04 * p[0] * y[0], 3e7 * p[1] * y[1] ** 2, 1e4 * p[2] * y[1] * y[2]
    return [third - first, first - second - third, second]


# The right-hand side, the first states from the fourth parameter, and the times.
SYSTEMS = {
    "an epidemic from one in a million": (
        lambda y, t, p: [-p[1] * y[0] * y[1], p[1] * y[0] * y[1] - p[2] * y[1] ** (0.3 + p[0])],
        lambda x: [1.0, 1e-6 * x],
        np.arange(1.0, 30, 2),
    ),
    "forced, in small units, through zero": (
        lambda y, t, p: [y[1], 1e-9 * pytensor_or_numpy(y).sin(p[0] * t) - p[1] * y[0] - p[2] * y[1]],
        lambda x: [1e-9 * x, 0.0],
        np.array([0.0, 0.3, 7, 7, 20]),
    ),
    "a chain of empty compartments": (
        lambda y, t, p: [-p[0] * y[0], *(p[(i - 1) % 3] * y[i - 1] - p[i % 3] * y[i] for i in range(1, 7))],
        lambda x: [x, *[0.0] * 6],
        np.array([2.0, 5, 20]),
    ),
    "an infusion that stops": (
        lambda y, t, p: [p[0] * (t < 2.5) - p[1] * y[0] / (p[2] + y[0])],
        lambda x: [x],
        np.array([1.0, 2, 3, 4]),
    ),
    "stiff": (robertson, lambda x: [x, 0.0, 0.0], np.geomspace(0.4, 4000, 5)),
}


def solved(name, theta):
    slopes, first, times = SYSTEMS[name]
    atol = 1e-24 if "small" in name else 1e-18
    options = {"rtol": 1e-12, "atol": atol, "mxstep": 100_000}
    return integrate.odeint(slopes, first(theta[3]), np.r_[0, times], (theta,), **options)[1:].ravel()


def traced(slopes, first, times):
    system = pm.ode.DifferentialEquation(slopes, times, n_states=len(first(1.0)), n_theta=3)
    return function_of(lambda t: system(first(t[3]), t[:3]))


@pytest.mark.parametrize("name", SYSTEMS)
@np.errstate(all="ignore")
def test_the_solution_and_its_derivatives_are_scipys(name, monkeypatch):
    monkeypatch.delattr(ode, "_PyMCsSolver")
    function = traced(*SYSTEMS[name])
    expected = solved(name, THETA)
    sizes = np.abs(expected) + 1e-3 * np.abs(expected).mean()
    assert_allclose((function.values(THETA) - expected) / sizes, 0, atol=1e-7)
    jacobian = approx_fprime(THETA, lambda theta: solved(name, theta), 1e-4, centered=True)
    assert_allclose((function.jacobian(THETA) - jacobian) / sizes[:, None], 0, atol=2e-5)
    weights = np.random.default_rng(0).normal(size=function.size) / sizes
    _, gradient, hessian = function.total(THETA, 2, None, weights)
    assert_allclose(gradient, weights @ function.jacobian(THETA), rtol=1e-9, atol=1e-10)
    differenced = approx_fprime(
        THETA, lambda theta: function.total(theta, 1, None, weights).gradient, 1e-4, centered=True
    )
    assert_allclose(hessian, differenced, atol=1e-4 * np.abs(hessian).max())


@pytest.mark.parametrize("name", sorted(SYSTEMS.keys() - {"stiff", "a chain of empty compartments"}))
def test_the_fused_loop_and_the_tape_agree_on_rows_that_read_several_times(name, monkeypatch):
    slopes, first, times = SYSTEMS[name]
    system = pm.ode.DifferentialEquation(slopes, times, n_states=len(first(1.0)), n_theta=3)

    def build(t):
        states = system(first(t[3] ** 2), pt.exp(t[:3] - 1))
        return ((states[2:, -1] - t[0] * states[:-2, 0]) ** 2)[::-1]

    ours, on_the_tape = function_of(build), function_of(build)
    on_the_tape._fused = None
    monkeypatch.setattr(ours, "tape", None)
    for theta in (THETA, 1.5 * THETA):
        for actual, expected in zip(ours.total(theta, 2), on_the_tape.total(theta, 2), strict=True):
            assert_close(actual, expected, 1e-10)


@np.errstate(all="ignore")
def test_a_first_solution_that_diverges_does_not_loosen_the_tolerance(monkeypatch):
    monkeypatch.delattr(ode, "_PyMCsSolver")
    monkeypatch.setattr(mesh, "ROUGH_TOLERANCE", 1e6)
    function = traced(lambda y, t, p: [-10 * p[0] * (y[0] - p[1])], lambda x: [0 * x], np.arange(1.0, 6))
    assert_allclose(function.values(THETA), 1.3 - 1.3 * np.exp(-7 * np.arange(1, 6)), rtol=1e-8)


@np.errstate(all="ignore")
def test_slopes_with_no_value_at_the_start_give_no_solution(monkeypatch):
    monkeypatch.delattr(ode, "_PyMCsSolver")
    function = traced(lambda y, t, p: [p[0] * pt.log(y[0] - 1)], lambda x: [x], np.array([1.0, 2]))
    assert np.isnan([*function.values(THETA), function.total(THETA, 2).value]).all()


def test_equations_of_one_function_keep_the_globals_of_their_own_declarations():
    times, factors = np.array([1.0, 2.0]), [1.0]

    def slopes(y, t, p):
        return factors[0] * p[0] + 0 * y

    for factors[0] in (1.0, 2.0):
        with pm.Model():
            line = pm.ode.DifferentialEquation(slopes, times, n_states=1, n_theta=1)
            pm.Normal("y", line([0.0], [pm.Flat("rate")])[:, 0], 1.0, observed=times)
            assert mapfit.fit().params["rate"] == pytest.approx(1 / factors[0])


@pytest.mark.parametrize("start", [2.05, 2.35, 3.0])
@np.errstate(all="ignore")
def test_a_short_pulse_between_two_times_is_not_passed_over(start):
    times = np.arange(1.0, 6)
    function = traced(lambda y, t, p: [(t > start) * (t - start < p[2] / 10) - p[0] * y[0]], lambda x: [x], times)
    rate, _, width, first = THETA * [1, 1, 0.1, 1]
    pulse = (times > start) * np.exp(-rate * (times - start)) * np.expm1(rate * width) / rate
    expected = first * np.exp(-rate * times) + pulse
    assert_allclose([*function.values(THETA), function.total(THETA, 0).value], [*expected, expected.sum()], rtol=1e-8)


DOSES = np.where(np.arange(500) == 27, 3.0, 0.0)
# An inflow, with `m` for NumPy or PyTensor, and the stretches outside which it is nothing.
QUARTIC = np.poly([13, 13.1, 30, 30.1])[::-1]
PULSES = {
    "every day": (lambda m, t: (t % 24 > 8) & (t % 24 < 8.01), [(8, 8.01), (32, 32.01)]),
    "after each whole day": (lambda m, t: t - 24 * (t // 24) < 0.01, [(0, 0.01), (24, 24.01), (48, 48.01)]),
    "at a rounded time": (lambda m, t: abs(m.round(10 * t) - 131) < 1, [(13.05, 13.15)]),
    "near a time": (lambda m, t: abs(t - 13) < 0.01, [(12.99, 13.01)]),
    "a parabola's roots": (lambda m, t: t * t - 26 * t + 168.99 < 0, [(12.9, 13.1)]),
    "a product's roots": (lambda m, t: (t - 13) * (t - 13.01) * (t - 30) * (t - 30.01) < 0, [(13, 13.01), (30, 30.01)]),
    "a quartic's roots": (lambda m, t: sum(c * t**k for k, c in enumerate(QUARTIC)) < 0, [(13, 13.1), (30, 30.1)]),
    "the crest of a wave": (lambda m, t: m.sin(t / 5) > np.cos(0.002), 2.5 * np.pi * np.c_[[1, 5]] + [-0.01, 0.01]),
    "a power of a wave": (lambda m, t: m.sin(t / 9) ** 10**6, 4.5 * np.pi * np.c_[[1, 3]] + [-0.1, 0.1]),
    "a bell": (lambda m, t: m.exp(-(((t - 13) / 0.001) ** 2)), [(12.99, 13.01)]),
    "a bell's slope": (lambda m, t: (t - 13) * m.exp(-(((t - 13) / 0.01) ** 2)), [(12.9, 13.1)]),
    "a tent": (lambda m, t: m.maximum(0, 1 - 100 * abs(t - 13)), [(12.99, 13), (13, 13.01)]),
    "two edges": (lambda m, t: m.tanh(1000 * (t - 13)) - m.tanh(1000 * (t - 13.02)), [(12.97, 13.05)]),
    "a fast absorption": (lambda m, t: (t > 13) * (t - 13) * m.exp(-900 * abs(t - 13)), [(13, 13.05)]),
    "a table by day": (lambda m, t: getattr(m, "as_tensor", np.array)(DOSES)[m.floor(t).astype("int64")], [(27, 28)]),
    "an interpolated table": (lambda m, t: m.interp(t, [0.0, 13, 13.01, 13.02, 99], [0.0, 0, 1, 0, 0]), [(13, 13.02)]),
}


@pytest.mark.parametrize("name", PULSES)
@np.errstate(all="ignore")
def test_a_pulse_is_not_passed_over_however_it_is_written(name, monkeypatch):
    monkeypatch.delattr(ode, "_PyMCsSolver")
    inflow, stretches = PULSES[name]
    times, rate = np.array([20.0, 49.0]), THETA[0] / 100
    function = traced(lambda y, t, p: [inflow(pt, t) - p[0] / 100 * y[0]], lambda x: [x / 1000], times)

    def arrived(time, start, end):
        left = lambda t: inflow(np, np.float64(t)) * np.exp(rate * (t - time))  # noqa: E731
        return integrate.quad(left, start, end, epsabs=1e-15)[0] if end < time else 0.0

    expected = [THETA[3] / 1000 * np.exp(-rate * time) + sum(arrived(time, *x) for x in stretches) for time in times]
    assert_allclose([*function.values(THETA), function.total(THETA, 0).value], [*expected, sum(expected)], rtol=1e-7)


@np.errstate(all="ignore")
def test_a_narrow_bell_is_followed_as_the_parameters_move_it():
    def slopes(y, t, p):
        return [pt.exp(-(((t - 10 * p[0]) / (p[1] / 1000)) ** 2)) - p[2] * y[0]]

    def exact(theta):
        centre, width, rate, _ = theta * [10, 0.001, 1, 1]
        return np.sqrt(np.pi) * width * np.exp((rate * width / 2) ** 2 - rate * (np.array([12, 15]) - centre))

    function = traced(slopes, lambda x: [0 * x], np.array([12.0, 15]))
    for theta in (THETA, 1.3 * THETA):
        assert_allclose(function.values(theta), exact(theta), rtol=1e-7)
        assert_close(function.jacobian(theta), approx_fprime(theta, exact, centered=True), 1e-4)


# When an inflow is on, and for the same parameters the stretches in which it is.
SWITCHES = {
    "an end": (lambda t, p: t < p[1], lambda p: [(0, p[1])]),
    "a period": (lambda t, p: (t - p[2]) % p[1] < p[0], lambda p: p[2] + p[1] * np.c_[-1:3] + [0, p[0]]),
    "a curve's crossing": (lambda t, p: pt.exp(p[2] * t) > 2 * p[1], lambda p: [(np.log(2 * p[1]) / p[2], 9)]),
}


@pytest.mark.parametrize("name", SWITCHES)
@np.errstate(all="ignore")
def test_a_jump_that_the_parameters_move_in_time_has_exact_derivatives(name):
    is_on, stretches = SWITCHES[name]
    times = np.array([1.0, 2, 3.3])
    function = traced(lambda y, t, p: [p[0] * is_on(t, p) - p[2] * y[0]], lambda x: [x], times)

    def exact(p):
        ends = np.exp(p[2] * (np.clip(np.array(stretches(p))[..., None], 0, times) - times))
        return p[3] * np.exp(-p[2] * times) + p[0] / p[2] * (ends[:, 1] - ends[:, 0]).sum(axis=0)

    assert_close(function.jacobian(THETA), approx_fprime(THETA, exact, centered=True), 1e-7)
    assert_close(function.total(THETA, 2).hessian, approx_hess(THETA, lambda p: exact(p).sum()), 1e-5)


@np.errstate(all="ignore")
def test_a_train_of_too_many_pulses_has_no_value(monkeypatch):
    monkeypatch.delattr(ode, "_PyMCsSolver")
    is_on, _ = SWITCHES["a period"]
    function = traced(lambda y, t, p: [p[0] * is_on(t, p) - p[2] * y[0]], lambda x: [x], np.array([1.0, 2]))
    assert np.isnan(function.values(THETA * [1e-7, 1e-7, 1, 1])).all()


def past_a_threshold(p, t):
    crossing = np.log(p[1] / p[3]) / p[0]
    return (p[1] + p[2] / p[0]) * np.exp(p[0] * (t - crossing)) - p[2] / p[0]


def past_a_kink(p, t):
    level = 2 * p[2] / p[0]
    crossing = np.log(level / (level + p[3] - p[1])) / p[0]
    return p[1] - level * np.expm1(-p[0] * (t - crossing))


# The slope, and its solution at times after the state has passed p[1].
CROSSINGS = {
    "a threshold": (lambda y, p: p[0] * y + p[2] * (y > p[1]), past_a_threshold),
    "a kink": (lambda y, p: 2 * p[2] - p[0] * abs(y - p[1]), past_a_kink),
}


@pytest.mark.parametrize("name", CROSSINGS)
@np.errstate(all="ignore")
def test_a_jump_that_a_state_passes_has_exact_derivatives(name):
    slope, solution = CROSSINGS[name]
    times = np.array([1.0, 2, 3])
    function = traced(lambda y, t, p: [slope(y[0], p)], lambda x: [x], times)
    assert_close(function.values(THETA), solution(THETA, times), 1e-9)
    assert_close(function.jacobian(THETA), approx_fprime(THETA, solution, args=(times,), centered=True), 1e-7)
    assert_close(function.total(THETA, 2).hessian, approx_hess(THETA, lambda p: solution(p, times).sum()), 1e-4)


@pytest.mark.slow
@np.errstate(all="ignore")
def test_a_solution_that_blows_up_has_no_value():
    function = traced(lambda y, t, p: [p[0] * y[0] ** 2], lambda x: [x], np.array([1.0, 2, 3]))
    assert np.isnan(function.values(THETA)[1:]).all()
    assert_allclose(function.values(THETA / 10), 1 / (1 / 0.09 - 0.07 * np.arange(1, 4)), rtol=1e-8)


def test_a_fit_is_that_of_least_squares_on_the_closed_form():
    times = np.linspace(0.5, 12, 30)

    def logistic(theta):
        rate, limit, first = theta
        return limit / (1 + (limit / first - 1) * np.exp(-rate * times))

    y = logistic([0.8, 50, 2]) + np.random.default_rng(0).normal(size=30)
    system = pm.ode.DifferentialEquation(lambda y, t, p: p[0] * y * (1 - y / p[1]), times, n_states=1, n_theta=2)
    with pm.Model() as model:
        theta = pm.HalfFlat("theta", shape=3)
        pm.Normal("y", system(theta[2:], theta[:2])[:, 0], 1.0, observed=y)
    fit = mapfit.fit(model, progressbar=False)
    best = optimize.least_squares(lambda theta: logistic(theta) - y, [1, 40, 1], xtol=1e-14, ftol=1e-14).x
    assert_allclose(fit.params, best, rtol=1e-6)
    hessian = approx_hess(best, lambda theta: np.sum((logistic(theta) - y) ** 2) / 2)
    assert_allclose(fit.bse, np.sqrt(np.linalg.inv(hessian).diagonal()), rtol=1e-4)


@pytest.mark.slow
def test_the_time_of_a_pulse_is_found_among_the_maxima_in_other_gaps():
    times = np.linspace(0.5, 30, 60)

    def slopes(y, t, p):
        return [p[0] * pt.exp(-(((t - p[1]) / 0.05) ** 2)) - p[2] * y[0]]

    system = pm.ode.DifferentialEquation(slopes, times, n_states=1, n_theta=3)
    for seed in range(6):
        random = np.random.default_rng(seed)
        centre = random.choice(times[2:-8]) + 0.25
        curve = np.exp(-0.3 * times) + 2 * (times > centre) * np.exp(-0.3 * (times - centre))
        # Within its gap, a later pulse does as well as a higher one.
        with pm.Model() as model, warnings.catch_warnings(action="ignore", category=mapfit.FitWarning):
            theta = [pm.HalfFlat("height"), pm.Uniform("centre", 0, 30), pm.HalfFlat("rate")]
            pm.Normal("y", system([1.0], theta)[:, 0], 0.05, observed=random.normal(curve, 0.05))
            assert abs(mapfit.fit(model, progressbar=False).params["centre"] - centre) < 0.3


def test_a_function_that_has_changed_since_the_declaration_is_not_used():
    rates = [1.0]
    system = pm.ode.DifferentialEquation(lambda y, t, p: -rates[0] * p[0] * y, [1.0, 2.0], n_states=1, n_theta=1)
    assert isinstance(function_of(lambda t: system(t[:1], t[1:2])).earlier[-1], ode.EquationStage)
    rates[0] = 2.0
    assert not isinstance(function_of(lambda t: system(t[:1], t[1:2])).earlier[-1], ode.EquationStage)


def test_predictions_and_draws_do_not_wait_for_pymcs_solver(monkeypatch):
    monkeypatch.delattr(pm.ode.DifferentialEquation, "_simulate")
    times = np.linspace(0.5, 8, 16)
    decay = pm.ode.DifferentialEquation(lambda y, t, p: -p[0] * y[0], times, n_states=1, n_theta=1)
    observed = np.random.default_rng(0).normal(5 * np.exp(-0.4 * times), 0.1)
    with pm.Model() as model:
        pm.Normal("y", decay([pm.Flat("first")], [pm.HalfFlat("rate")])[:, 0], 0.1, observed=observed)
    fit = mapfit.fit(model)
    curve = fit.params["first"] * np.exp(-fit.params["rate"] * times)
    assert_allclose(fit.predict().iloc[:, 0], curve, rtol=1e-7)
    assert_allclose(np.ravel(fit.residuals()), (observed - curve) / 0.1, atol=1e-5)


def test_data_in_the_right_hand_side_are_data_like_any_other(monkeypatch):
    monkeypatch.delattr(pm.ode.DifferentialEquation, "_simulate")
    times = np.linspace(0.5, 8, 16)

    def curve(inflow, rate):
        return inflow / rate * -np.expm1(-rate * times)

    observed = np.random.default_rng(0).normal(curve(6, 0.4), 0.1)
    with pm.Model() as model:
        dose, shares = pm.Data("dose", 2.0), pm.Data("shares", np.array([5, 3]))
        tank = pm.ode.DifferentialEquation(lambda y, t, p: dose * shares[1] - p[0] * y[0], times, n_states=1, n_theta=1)
        pm.Normal("y", tank([0.0], [pm.HalfFlat("rate")])[:, 0], 0.1, observed=observed)
    fit = mapfit.fit(model)
    (rate,), _ = optimize.curve_fit(lambda _, rate: curve(6, rate), times, observed, [0.4])
    assert_allclose(fit.params, [rate], rtol=1e-6)
    assert_allclose(fit.predict({"dose": 3.0}).iloc[:, 0], curve(9, rate), rtol=1e-6)
    pm.set_data({"dose": 4.0}, model)
    assert_allclose(fit.predict().iloc[:, 0], curve(6, rate), rtol=1e-6)
    assert mapfit.fit(model).params["rate"] > 1.5 * rate


def test_long_data_in_the_right_hand_side_stay_as_fitted_and_new_ones_are_refused():
    times, table = np.linspace(0.5, 8, 16), np.linspace(0, 4, 101)
    rise = -np.expm1(-times)
    with pm.Model() as model:
        inflows = pm.Data("inflows", table)
        tank = pm.ode.DifferentialEquation(lambda y, t, p: p[0] * inflows.mean() - y[0], times, n_states=1, n_theta=1)
        pm.Normal("y", tank([0.0], [pm.Flat("share")])[:, 0], 0.1, observed=rise)
    fit = mapfit.fit(model)
    pm.set_data({"inflows": 2 * table}, model)
    assert_allclose(fit.predict().iloc[:, 0], rise)
    with pytest.raises(mapfit.ModelError, match="too long to be replaced"):
        fit.predict({"inflows": 2 * table})
    assert_allclose(mapfit.fit(model, fixed=fit.params).predict().iloc[:, 0], 2 * rise)
