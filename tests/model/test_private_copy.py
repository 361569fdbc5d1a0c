"""Large data are shared between fits only while they are the same, and never with the user."""

import gc
import tracemalloc

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import mapfit
from mapfit.model import private_copy
from mapfit.model.private_copy import numeric_copy


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(private_copy, "SMALL_ARRAY", 16)
    monkeypatch.setattr(private_copy, "BLOCK_ELEMENTS", 16)


@pytest.mark.parametrize("dtype", [float, np.float32, np.uint8, bool])
@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda x: x[::-2, 1:], np.ravel])
def test_a_copy_is_shared_until_the_array_changes(dtype, layout):
    random = np.random.default_rng(0)
    array = layout(random.integers(2, size=(41, 5)).astype(dtype))
    copies = [(numeric_copy("x", array), array.copy())]
    for _ in range(20):
        changes = random.random() < 0.5
        if changes:
            place = tuple(random.integers(array.shape))
            array[place] = not array[place]
        copy = numeric_copy("x", array)
        assert np.shares_memory(copy, copies[-1][0]) != changes
        assert copy is not copies[-1][0]
        copies.append((copy, array.copy()))
    for copy, then in copies:
        np.testing.assert_array_equal(copy, then)
        assert not np.shares_memory(copy, array)


def test_values_are_compared_by_their_bits():
    array = np.array([np.nan, 0.0] * 20)
    first = numeric_copy("x", array)
    assert np.shares_memory(numeric_copy("x", array), first)
    array[-1] = -0.0
    assert np.signbit(numeric_copy("x", array)[-1])


def test_each_fit_keeps_the_data_that_it_saw():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(50, 2)), random.normal(size=50)
    with pm.Model() as model:  # PyTensor's constant is the user's own array
        pm.Normal("y", X @ pm.Flat("b", shape=2), observed=y)
    gc.collect()
    held = len(private_copy._copies)
    fits, expected = [], []
    for factor in (1, 1, 3):
        X[-1] *= factor
        fits.append(mapfit.fit(model))
        expected.append(X @ np.linalg.lstsq(X, y)[0])
    X[:] = 0
    np.testing.assert_allclose([fit.predict()["estimate"] for fit in fits], expected)
    del fits
    gc.collect()
    assert len(private_copy._copies) <= held


def test_a_point_and_a_hessian_need_no_copy(monkeypatch):
    monkeypatch.undo()
    random = np.random.default_rng(0)
    X, y = random.normal(size=(40_000, 25)), random.normal(size=40_000)
    X.flags.writeable = y.flags.writeable = False
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Flat("b", shape=25), observed=y)
        pm.Deterministic("first", pm.math.constant(X)[0])
    point = mapfit.find_MAP(model)
    np.testing.assert_allclose(point["b"], np.linalg.lstsq(X, y)[0])
    assert not np.shares_memory(point["first"], X)
    tracemalloc.start()
    information = mapfit.find_hessian(point, model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(information, X.T @ X)
    assert peak < X.nbytes / 2


def test_a_formula_shares_its_own_matrix_only_while_the_model_has_it():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 50))
    frame = pd.DataFrame({"x": x, "y": y}, copy=False)
    model = mapfit.regression("y ~ x", frame)
    first = mapfit.fit(model)
    assert np.shares_memory(first._estimate.target.problem.data_of("X"), model.specification.data.arrays["X"])
    again = first.refit(frame)
    expected = np.polyval(np.polyfit(x, y, 1), x)
    model["X"].get_value(borrow=True)[:, 1] *= 2
    x[:], y[:] = 0, 0
    np.testing.assert_allclose(mapfit.fit(model).params["beta[x]"], first.params["beta[x]"] / 2)
    np.testing.assert_allclose([first.predict()["estimate"], again.predict()["estimate"]], [expected] * 2)


def test_a_prediction_does_not_keep_the_new_rows():
    x = np.linspace(1, 2, 40)
    with pm.Model():
        pm.Normal("y", pm.Flat("b") * pm.Data("x", x), observed=2 * x)
        fit = mapfit.fit()
    first = fit.predict({"x": x})
    np.testing.assert_array_equal(x, np.linspace(1, 2, 40))
    x *= 3
    np.testing.assert_allclose([3 * first["estimate"], fit.predict({"x": x})["estimate"]], [2 * x] * 2)
