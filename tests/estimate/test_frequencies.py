"""A frequency that nothing bounds is found with no start value, however it is written."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize

import mapfit

# Each gives the angular frequency from the variable "w".
FREQUENCIES = {
    "flat": lambda: pm.Flat("w"),
    "positive": lambda: pm.HalfFlat("w"),
    "period": lambda: 2 * np.pi / pm.HalfFlat("w"),
    "logarithm": lambda: pt.exp(pm.Flat("w")),
    "pendulum": lambda: pt.sqrt(9.81 / pm.HalfFlat("w")),
}


def times(even, rows=120, span=50.0):
    return np.linspace(0, span, rows) if even else np.sort(np.random.default_rng(0).uniform(0, span, rows))


def noise(t, size=1.0):
    return np.random.default_rng(1).normal(0, size, len(t))


def least_squares(t, y, near, columns=lambda angle: [np.sin(angle), np.cos(angle)]):
    """The best frequency within a fifth of a cycle of the true one."""

    def squares(w):
        return np.linalg.lstsq(np.column_stack([np.ones(len(t)), *columns(w * t)]), y)[1][0]

    bounds = near + np.array([-1.2, 1.2]) / np.ptp(t)
    return optimize.minimize_scalar(squares, bounds=bounds, options={"xatol": 1e-10 * near}).x


def fitted_frequency(t, y, frequency, curve=None, **keywords):
    with pm.Model():
        w = pm.Deterministic("frequency", frequency())
        mean = curve(w * t) if curve else pm.Flat("a") * pt.sin(w * t) + pm.Flat("b") * pt.cos(w * t)
        pm.Normal("y", pm.Flat("level") + mean, pm.HalfFlat("sigma"), observed=y)
        return mapfit.fit(**keywords).derived("frequency")["estimate"].item()


@pytest.mark.parametrize("even", [True, False])
@pytest.mark.parametrize("form", FREQUENCIES)
def test_any_way_of_writing_it(form, even):
    t = times(even)
    y = 3 + 1.5 * np.sin(4.7 * t + 1) + noise(t)
    assert fitted_frequency(t, y, FREQUENCIES[form]) == pytest.approx(least_squares(t, y, 4.7), rel=1e-6)


@pytest.mark.parametrize(("unit", "origin"), [(1e-6, 0), (86_400, 0), (1, 1990)])
def test_an_amplitude_and_a_phase_in_any_units(unit, origin):
    t = times(False) * unit + origin
    y = 1.5 * np.sin(4.7 * t / unit + 1) + noise(t)
    found = fitted_frequency(t, y, FREQUENCIES["period"], lambda angle: pm.Flat("a") * pt.sin(angle + pm.Flat("phase")))
    assert found == pytest.approx(least_squares(t, y, 4.7 / unit), rel=1e-6)


def test_a_squared_wave_and_a_stronger_harmonic():
    t = times(False)
    y = 4 * np.sin(2.3 * t) ** 2 + noise(t)
    found = fitted_frequency(t, y, FREQUENCIES["positive"], lambda angle: pm.Flat("a") * pt.sin(angle) ** 2)
    assert found == pytest.approx(least_squares(t, y, 2.3, lambda angle: [np.sin(angle) ** 2]), rel=1e-6)
    y = np.sin(2.3 * t) + 3 * np.sin(4.6 * t) + noise(t)
    found = fitted_frequency(
        t, y, FREQUENCIES["positive"], lambda angle: pm.Flat("a") * pt.sin(angle) + pm.Flat("b") * pt.sin(2 * angle)
    )
    assert found == pytest.approx(least_squares(t, y, 2.3, lambda angle: np.sin([angle, 2 * angle])), rel=1e-6)


def test_bounds_and_start_values_choose_among_aliases():
    t = np.arange(60.0)
    y = 2 * np.sin(0.9 * t) + 3 * np.sin(2.5 * t) + noise(t)
    weaker, stronger = least_squares(t, y, 0.9), least_squares(t, y, 2.5)
    assert fitted_frequency(t, y, lambda: pm.Uniform("w", 6.4, 8)) == pytest.approx(weaker + 2 * np.pi, rel=1e-6)
    found = fitted_frequency(t, y, FREQUENCIES["flat"], initvals={"w": 2.5 + 2 * np.pi})
    assert found == pytest.approx(stronger + 2 * np.pi, rel=1e-6)
    assert fitted_frequency(t, y, FREQUENCIES["flat"], initvals={"w": 0.9}) == pytest.approx(stronger, rel=1e-6)


def test_two_waves_in_counts():
    t = times(True, 400)
    y = np.random.default_rng(0).poisson(np.exp(1 + 0.7 * np.sin(7.3 * t) + 0.4 * np.cos(1.9 * t)))
    with pm.Model():
        angles = pm.HalfFlat("w", shape=2) * t[:, None] + pm.Flat("phase", shape=2)
        pm.Poisson("y", pt.exp(pm.Flat("level") + pt.sin(angles) @ pm.Flat("a", shape=2)), observed=y)
        fit = mapfit.fit()
    np.testing.assert_allclose(np.sort(fit.point["w"]), [1.9, 7.3], atol=0.02)


def test_a_quick_wave_in_more_rows_than_a_pilot_fit_has():
    t = np.arange(60_000.0)
    y = 0.3 * np.sin(2.9 * t) + noise(t)
    assert fitted_frequency(t, y, FREQUENCIES["positive"]) == pytest.approx(least_squares(t, y, 2.9), abs=1e-7)


def test_two_peaks_of_one_height_are_reported():
    t = times(True)
    with pytest.warns(mapfit.FitWarning, match="another maximum"):
        fitted_frequency(t, np.sin(1.5 * t) + np.sin(4.5 * t), FREQUENCIES["positive"])


@pytest.mark.parametrize(
    ("period", "initvals"),
    [
        (lambda: pm.Uniform("w", 1, 100), None),
        (lambda: pm.HalfFlat("w"), None),
        (lambda: pm.HalfFlat("w"), {"w": 1.37}),
    ],
)
def test_a_period_much_shorter_than_the_gaps(period, initvals):
    t, true = times(False, 80, 1000.0), 2 * np.pi / 1.37
    y = np.sin(true * t + 1) + noise(t, 0.3)
    found = fitted_frequency(t, y, lambda: 2 * np.pi / period(), initvals=initvals)
    assert found == pytest.approx(least_squares(t, y, true), rel=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_calendar_months_give_the_year_and_not_its_alias(seed):
    t = (np.arange("2000-01", "2010-01", dtype="datetime64[M]") - np.datetime64("2000-01-01")).astype(float)
    y = np.sin(2 * np.pi * t / 365.25 + 1) + np.random.default_rng(seed).normal(0, 0.5, len(t))
    assert 2 * np.pi / fitted_frequency(t, y, FREQUENCIES["period"]) == pytest.approx(365.25, abs=5)


def test_with_random_effects():
    t, group = np.tile(np.arange(80.0), 6), np.repeat(np.arange(6), 80)
    y = np.sin(0.3 * t) + np.linspace(-2, 2, 6)[group] + noise(t, 0.5)

    def curve(angle):
        return pm.Flat("a") * pt.sin(angle + pm.Flat("phase")) + pm.Normal("u", 0, pm.HalfFlat("tau"), shape=6)[group]

    assert fitted_frequency(t, y, FREQUENCIES["positive"], curve) == pytest.approx(least_squares(t, y, 0.3), rel=1e-5)


def test_ordered_frequencies():
    t = times(False, 200)
    with pm.Model():
        w = pm.Flat("w", shape=2, transform=pm.distributions.transforms.ordered, initval=[0.1, 0.2])
        mean = pt.sin(w * t[:, None]) @ pm.Flat("a", shape=2) + pt.cos(w * t[:, None]) @ pm.Flat("b", shape=2)
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=2 * np.sin(0.5 * t) + np.cos(1.3 * t) + noise(t, 0.5))
        np.testing.assert_allclose(mapfit.fit().point["w"], [0.5, 1.3], atol=0.02)


def test_ten_series_with_a_frequency_each():
    t, series, true = np.tile(np.arange(50.0), 10), np.repeat(np.arange(10), 50), np.linspace(0.3, 2.8, 10)
    with pm.Model():
        angle = pm.HalfFlat("w", shape=10)[series] * t
        mean = pm.Flat("a", shape=10)[series] * pt.sin(angle) + pm.Flat("b", shape=10)[series] * pt.cos(angle)
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=np.sin(true[series] * t + 1) + noise(t, 0.3))
        np.testing.assert_allclose(mapfit.fit().point["w"], true, atol=0.02)
