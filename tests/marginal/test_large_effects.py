"""Effects that dwarf the residuals, against the analysis of variance of balanced designs."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import mapfit


def balanced(design, ratio, levels=(6, 4), seed=0):
    """Two factors, nested or crossed, with four rows in a cell. x varies within the cells, and w between the a's."""
    rng = np.random.default_rng(seed)
    a, b, x = np.indices((*levels, 4)).reshape(3, -1)
    if design == "nested":
        b = b + levels[1] * a
    effects = 2 * rng.normal(size=levels[0])[a] + rng.normal(size=b.max() + 1)[b]
    frame = pd.DataFrame({"a": a, "b": b, "x": x - 1.5, "w": a % 2 - 0.5})
    return frame.assign(y=2 + frame.x / 2 + ratio * (frame.w + effects) + rng.normal(size=len(a)))


def anova(frame, design, reml=True):
    """The estimates and errors of the intercept, x, w, the two standard deviations and sigma; and the coefficients' df.

    Each stratum's mean square is a multiple of a chi-squared. Without REML that needs a nested design.
    """
    y, n = frame.y.to_numpy(), len(frame)
    x, w = frame.x.to_numpy(), frame.w.to_numpy()
    counts = frame.a.nunique(), frame.b.nunique()
    by_a = frame.groupby("a").y.transform("mean").to_numpy()
    by_b = frame.groupby("b").y.transform("mean").to_numpy() - (by_a if design == "nested" else y.mean())
    within = y - by_a - by_b
    beta = np.array([y.mean(), x @ within / (x @ x), w @ y / (w @ w)])
    df_b = counts[1] - (counts[0] if design == "nested" else 1)
    df = np.array([counts[0] - 2 * reml, df_b, n - counts[0] - df_b - reml])
    squares = np.square([by_a - beta[0] - beta[2] * w, by_b, within - beta[1] * x]).sum(axis=1) / df
    nested = design == "nested"
    to_variances = np.array([[1, -nested, nested - 1], [0, 1, -1], [0, 0, 1]]) * np.c_[[*counts, n]] / n
    sds = np.sqrt(to_variances @ squares)
    sd_errors = np.sqrt(to_variances**2 @ (2 * squares**2 / df)) / (2 * sds)
    of_mean = squares[0] if nested else squares[0] + squares[1] - squares[2]
    errors = np.sqrt([of_mean / n, squares[2] / (x @ x), squares[0] / (w @ w)])
    return np.append(beta, sds), np.append(errors, sd_errors), df[[2, 0]]


def model_of(frame, way):
    if way == "formula":
        return mapfit.regression("y ~ x + w + (1 | a) + (1 | b)", frame)
    with pm.Model() as model:
        mean = np.c_[np.ones(len(frame)), frame.x, frame.w] @ pm.Flat("beta", shape=3)
        for name in "ab":
            standard = pm.Normal(f"z_{name}", 0, 1, shape=frame[name].nunique())
            mean += pm.HalfFlat(f"sd_{name}") * standard[frame[name].to_numpy()]
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=frame.y.to_numpy())
    return model


@pytest.mark.parametrize("way", ["formula", "non-centred"])
@pytest.mark.parametrize(("design", "reml"), [("nested", False), ("nested", True), ("crossed", True)])
@pytest.mark.parametrize(("ratio", "tolerance"), [(1e4, 1e-5), (1e7, 1e-4), (1e9, 1e-3)])
def test_estimates_and_errors_keep_their_digits(way, design, reml, ratio, tolerance):
    frame = balanced(design, ratio)
    estimates, errors, df = anova(frame, design, reml)
    fit = mapfit.fit(model_of(frame, way), reml=reml)
    assert not fit.diagnostics
    np.testing.assert_allclose((fit.params - estimates) / errors, 0, atol=tolerance)
    np.testing.assert_allclose(fit.bse, errors, rtol=tolerance)
    if reml:
        np.testing.assert_allclose(fit.to_frame()["df"].iloc[1:3], df, rtol=10 * tolerance)


@pytest.mark.parametrize("seed", [3, 5, 7])
def test_errors_keep_five_digits_whatever_the_rounding(seed):
    frame = balanced("crossed", 1e7, seed=seed)
    fit = mapfit.fit(model_of(frame, "non-centred"), reml=True)
    np.testing.assert_allclose(fit.bse, anova(frame, "crossed")[1], rtol=3e-5)


@pytest.mark.parametrize("reml", [False, True])
def test_a_known_cell_is_predicted_as_well_as_its_own_rows_allow(reml):
    frame = balanced("nested", 1e8)
    fit = mapfit.fit(model_of(frame, "formula"), reml=reml)
    expected = np.hypot(fit.params["sigma"] / 2, fit.bse["beta[x]"] * frame.x)
    np.testing.assert_allclose(fit.predict()["std_error"], expected, rtol=1e-4)


@pytest.mark.parametrize(("ratio", "levels"), [(1e11, (6, 4)), (1e6, (100, 2))])
def test_a_fit_that_has_run_out_of_digits_says_so(ratio, levels):
    with warnings.catch_warnings(action="ignore"):
        fit = mapfit.fit(model_of(balanced("nested", ratio, levels), "formula"))
    assert "lost in rounding" in fit.diagnostics[0].message


@pytest.mark.parametrize("way", ["formula", "non-centred"])
@pytest.mark.parametrize("design", ["nested", "crossed"])
def test_data_with_no_noise_are_unbounded_at_once(way, design):
    frame = balanced(design, 1.0)
    model = model_of(frame.assign(y=np.sin(frame.a) + np.cos(frame.b) + 2 * frame.x), way)
    with pytest.warns(mapfit.FitWarning, match="fitted exactly"):
        fit = mapfit.fit(model)
    assert [(finding.kind, finding.parameters) for finding in fit.diagnostics] == [("no_finite_optimum", ("sigma",))]
    assert fit.optimizer.iterations < 50
    with pytest.raises(mapfit.ModelError, match="no residual variation"):
        mapfit.fit(model, reml=True)
