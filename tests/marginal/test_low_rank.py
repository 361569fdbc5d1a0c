"""A covariance that has a low rank but for its jitter."""

import numpy as np
import pytest

from mapfit.marginal.low_rank import low_rank_form

POINTS = np.random.default_rng(0).uniform(0, 10, (200, 1))
SMOOTH = np.exp(-((POINTS - POINTS.T) ** 2) / 4)


@pytest.mark.parametrize("unit", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize("jitter", [1e-9, 1e-6, 0.5])
def test_the_form_is_the_matrix(unit, jitter):
    matrix = unit * (SMOOTH + jitter * np.eye(200))
    form = low_rank_form(np.tril(matrix))
    assert form.columns.shape[1] < 40
    np.testing.assert_allclose(form.columns @ form.columns.T + form.jitter * np.eye(200), matrix, 0, 2e-12 * unit)


@pytest.mark.parametrize("rest", ["rough", "less jitter"])
def test_other_matrices_have_none(rest):
    matrices = {
        "rough": np.exp(-np.abs(POINTS - POINTS.T)),
        "less jitter": SMOOTH + np.diag(np.where(np.arange(200) == 1, 1e-7, 1e-6)),
    }
    assert low_rank_form(np.tril(matrices[rest])) is None
