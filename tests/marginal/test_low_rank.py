"""A covariance that has a low rank but for its jitter, against the full matrices."""

import numpy as np
import pymc as pm
import pytest
from scipy import special

import mapfit
from mapfit.marginal import covariance
from mapfit.marginal.low_rank import LowRankFactor, low_rank_form

POINTS = np.random.default_rng(0).uniform(0, 10, (200, 1))
SMOOTH = np.exp(-((POINTS - POINTS.T) ** 2) / 4)


@pytest.mark.parametrize("unit", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize("jitter", [1e-9, 1e-6, 0.5])
def test_the_form_is_the_matrix(unit, jitter):
    matrix = unit * (SMOOTH + jitter * np.eye(200))
    form = low_rank_form(np.tril(matrix))
    assert form.columns.shape[1] < 40
    np.testing.assert_allclose(form.columns @ form.columns.T + form.jitter * np.eye(200), matrix, 0, 2e-12 * unit)


@pytest.mark.parametrize("rest", ["rough", "less jitter", "none left"])
def test_other_matrices_have_none(rest):
    matrices = {
        "rough": np.exp(-np.abs(POINTS - POINTS.T)),
        "less jitter": SMOOTH + np.diag(np.where(np.arange(200) == 1, 1e-7, 1e-6)),
        "none left": np.eye(200),
    }
    assert low_rank_form(np.tril(matrices[rest])) is None


@pytest.mark.parametrize("family", ["binary", "counts with noise", "normal"])
def test_a_fit_is_that_of_the_full_matrices(family, monkeypatch):
    rng, signal = np.random.default_rng(1), 1.5 * np.sin(POINTS[:, 0])
    with pm.Model() as model:
        kernel = pm.HalfFlat("eta") ** 2 * pm.gp.cov.ExpQuad(1, pm.HalfFlat("ell"))
        if family == "counts with noise":
            kernel += pm.gp.cov.WhiteNoise(pm.HalfFlat("noise"))
        f = pm.Flat("level") + pm.gp.Latent(cov_func=kernel).prior("f", X=POINTS)
        if family == "binary":
            pm.Bernoulli("y", logit_p=f, observed=rng.binomial(1, special.expit(signal)))
        elif family == "normal":
            pm.Normal("y", f, pm.HalfFlat("sigma"), observed=rng.normal(signal))
        else:
            pm.Poisson("y", pm.math.exp(f), observed=rng.poisson(np.exp(rng.normal(1 + signal, 0.3))))
    fit = mapfit.fit(model)
    assert isinstance(fit._estimate.target.full.marginal.mode(fit._estimate.theta).factor, LowRankFactor)
    tables = fit.to_frame(), fit.derived("f")
    monkeypatch.setattr(covariance, "low_rank_form", lambda matrix: None)
    full = mapfit.fit(model)
    assert fit.llf == pytest.approx(full.llf, abs=1e-8)
    for table, exact in zip(tables, (full.to_frame(), full.derived("f")), strict=True):
        np.testing.assert_allclose(table.iloc[:, :2], exact.iloc[:, :2], 1e-5, 1e-6)
