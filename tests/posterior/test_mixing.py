"""R-hat and effective sample sizes, against ArviZ's."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import signal

from mapfit.posterior.mixing import ess_of_mean, mixing_of


@pytest.mark.parametrize(("chains", "length"), [(4, 1000), (2, 200), (3, 64)])
def test_against_arviz(chains, length):
    random = np.random.default_rng(length)
    noise = random.standard_t(3, (6, chains, length))
    rhos = (-0.6, 0, 0.3, 0.9, 0.99, 0.5)
    draws = np.stack([signal.lfilter([1], [1, -rho], x) for rho, x in zip(rhos, noise, strict=True)], axis=-1)
    draws[..., -1] = draws[..., -1].round()  # ties
    draws[0, :, 2] *= 3
    axes = {"chain_axis": 0, "draw_axis": 1}
    found = mixing_of(draws * 2.0**-70)
    np.testing.assert_allclose(found.rhat[:-1], array_stats.rhat(draws, **axes)[:-1], 1e-4)
    np.testing.assert_allclose(found.bulk, array_stats.ess(draws, method="bulk", **axes), 1e-4)
    np.testing.assert_allclose(found.tail, array_stats.ess(draws, method="tail", prob=0.05, **axes), 1e-4)
    assert ess_of_mean(draws[..., 3]) == pytest.approx(array_stats.ess(draws[..., 3], method="mean"), rel=1e-4)


def test_a_lone_chain_shows_its_drift_and_a_constant_has_no_diagnostics():
    drift = np.random.default_rng(0).normal(size=200) + np.linspace(0, 4, 200)
    found = mixing_of(np.stack([drift, np.ones(200)], axis=-1)[None])
    assert found.rhat[0] > 1.2
    assert np.isnan(np.array(found)[:, 1]).all()
