"""The summary's standard deviations and correlations of a hand-written LKJCholeskyCov."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import mapfit


@pytest.mark.parametrize("compute_corr", [True, False])
def test_they_are_those_of_the_sample_and_are_stored(compute_corr):
    y = np.random.default_rng(0).normal(size=(80, 3)) @ [[1, 0.5, 0], [0, 2, -1], [0, 0, 3]]
    with pm.Model() as model:
        declared = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Exponential.dist(1), compute_corr=compute_corr)
        chol = declared[0] if compute_corr else pm.math.expand_packed_triangular(3, declared)
        pm.MvNormal("y", pm.Flat("mu", shape=3), chol=chol, observed=y)
    fit = mapfit.fit(model, priors=False)
    table, sds, correlations = fit.summary().table, y.std(axis=0), np.corrcoef(y.T)[np.triu_indices(3, 1)]
    assert list(table.index[[-6, -1]]) == ["chol_stds[0]", "chol_corr[1, 2]"]
    np.testing.assert_allclose(table.estimate[-6:], [*sds, *correlations], rtol=1e-5)
    np.testing.assert_allclose(table.std_error[-6:], [*sds / 160**0.5, *(1 - correlations**2) / 80**0.5], rtol=1e-4)
    pd.testing.assert_frame_equal(mapfit.load(fit.idata).summary().table, table)
    assert "chol_corr[0, 1]" in fit.summary().to_html()
