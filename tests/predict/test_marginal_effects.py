"""Marginal effects of columns that belong together, and at values of an exposure."""

import re

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import mapfit

RANDOM = np.random.default_rng(0)
GROUP, OTHER = RANDOM.integers(3, size=(2, 400))
Y = RANDOM.random(400) < np.array([0.1, 0.5, 0.9])[GROUP]
SHARES = pd.Series(Y).groupby(GROUP).mean().to_numpy()


def logit(*columns):
    with pm.Model():
        matrix = pm.Data("X", np.column_stack(columns).astype(float))
        pm.Bernoulli("y", logit_p=matrix @ pm.Flat("b", shape=len(columns)), observed=Y)
        return mapfit.fit()


@pytest.mark.parametrize(
    ("first", "labels"), [(np.ones(400), ["X[1]", "X[2]"]), (GROUP == 0, ["X[1 - 0]", "X[2 - 0]"])]
)
def test_exclusive_dummies_are_one_factor(first, labels):
    effects = mapfit.marginal_effects(logit(first, GROUP == 1, GROUP == 2))
    assert list(effects.index) == labels
    np.testing.assert_allclose(effects.estimate, SHARES[1:] - SHARES[0])


def test_two_factors_in_a_matrix_are_those_of_the_formula():
    fit = logit(np.ones(400), GROUP == 1, OTHER == 1, GROUP == 2, OTHER == 2)
    peer = mapfit.fit(mapfit.regression("y ~ C(g) + C(h)", {"y": Y, "g": GROUP, "h": OTHER}, "bernoulli"))
    np.testing.assert_allclose(
        mapfit.marginal_effects(fit).iloc[[0, 2, 1, 3]], mapfit.marginal_effects(peer), atol=1e-7
    )
    held = mapfit.marginal_effects(fit, ["X[2]", "X[4]"], at={"X[1]": 1})
    np.testing.assert_allclose(held, mapfit.marginal_effects(peer, "h", at={"g": 1}), atol=1e-7)


def test_an_effect_at_unit_exposure_is_a_difference_of_rates():
    data = pd.DataFrame({"d": [0, 0, 1, 1], "t": [1.0, 3, 2, 3], "y": [3, 5, 9, 16]})
    fit = mapfit.fit(mapfit.regression("y ~ d", data, "poisson", exposure="t"))
    effects = mapfit.marginal_effects(fit, at={"t": [1, 2]})
    np.testing.assert_allclose(effects.estimate, np.array([1, 2]) * (25 / 5 - 8 / 4))


AGE, SIZE = RANDOM.uniform(20, 60, 400), RANDOM.lognormal(size=400)
TREATED, OLD = OTHER == 1, RANDOM.random(400) < 0.5
FRAME = pd.DataFrame({"y": Y, "age": AGE, "size": SIZE, "d": TREATED, "e": OLD})


def standardised(x):
    return (x - x.mean()) / x.std()


@pytest.mark.parametrize(
    ("formula", "columns", "free"),
    [
        ("age + I(age**2) + I(age**3)", [AGE, AGE**2, AGE**3], [1]),
        ("age + I(age**2)", [standardised((AGE - 35) ** 2), AGE], [2]),
        ("age * size + log(size)", [AGE, SIZE, (AGE - 40) * (SIZE - 1), np.log(SIZE)], [1, 2]),
        ("age * d + d * e", [AGE, TREATED, OLD, AGE * TREATED, TREATED & OLD], [1, 2, 3]),
        ("age + size + d", [AGE, SIZE, TREATED], [1, 2, 3]),
    ],
)
@pytest.mark.parametrize("at", [None, "mean"])
def test_a_computed_column_moves_with_its_sources(formula, columns, free, at):
    effects = mapfit.marginal_effects(logit(np.ones(400), *columns), at=at)
    peer = mapfit.fit(mapfit.regression("y ~ " + formula, FRAME, "bernoulli"))
    names = [name for name in ("age", "size", "d", "e") if name in re.findall(r"\w+", formula)]
    assert list(effects.index) == [f"X[{k}]" for k in free]
    np.testing.assert_allclose(effects, mapfit.marginal_effects(peer, names, at=at), rtol=1e-4)


def test_a_square_in_a_frame_moves_too_unless_it_is_named():
    fit = mapfit.fit(mapfit.regression("size ~ age + square", FRAME.assign(square=AGE**2)))
    _, linear, square = fit.params[:3]
    np.testing.assert_allclose(mapfit.marginal_effects(fit).estimate, [linear + 2 * square * AGE.mean()], rtol=1e-6)
    np.testing.assert_allclose(mapfit.marginal_effects(fit, "age", at={"square": 900}).estimate, linear, rtol=1e-6)
    with pytest.warns(mapfit.FitWarning, match="exact function of 'age'"):
        np.testing.assert_allclose(mapfit.marginal_effects(fit, "square").estimate, square, rtol=1e-6)


def test_columns_with_three_values_are_not_taken_for_a_parabola():
    fit = logit(np.ones(400), np.array([1, 2, 5])[GROUP], np.array([7, 3, 4])[GROUP])
    assert list(mapfit.marginal_effects(fit).index) == ["X[1]", "X[2]"]


def test_the_mean_of_a_predictor_leaves_out_an_incomplete_row():
    x, y = np.array([0, 1, 2, 3, 5, np.nan]), np.array([1, 0, 4, 8, 27, np.nan])
    with pm.Model():
        column = pm.Data("x", np.zeros(6))
        pm.Normal("y", pm.Flat("b") * column**2, 1, observed=pm.Data("given", np.zeros(6)))
        pm.set_data({"x": x, "given": y})
        fit = mapfit.fit()
    slope = mapfit.marginal_effects(fit, at="mean").loc["x", "estimate"]
    assert slope == pytest.approx(2 * fit.params["b"] * np.nanmean(x))
