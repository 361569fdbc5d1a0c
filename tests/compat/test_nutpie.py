"""What mapfit assumes of nutpie's internals. If one fails after an upgrade, mend mapfit/compat/nutpie.py."""

import numpy as np
import pytest

from mapfit.compat.nutpie import STATISTICS, run_nuts
from mapfit.graph.backends.routines import compiled

DRAWS, TUNE, CHAINS = 200, 100, 2


def normal(z):
    return -z @ z / 2, -z


def run(log_density, keep_divergent_steps=False, report=None):
    return run_nuts(
        2,
        compiled(log_density, 2, [(), (2,)]).loop,
        lambda seed: np.random.default_rng(seed).uniform(-0.5, 0.5, 2),
        draws=DRAWS,
        tune=TUNE,
        chains=CHAINS,
        cores=2,
        seed=0,
        target_accept=0.8,
        adaptation="diag",
        max_depth=10,
        keep_divergent_steps=keep_divergent_steps,
        report=report,
    )


def test_the_raw_trace_has_the_draws_and_their_statistics():
    raw = run(normal)
    assert raw.points.shape == (CHAINS, DRAWS, 2), "nutpie's Arrow trace is no longer the warm-up and then the draws"
    assert {name: x.shape for name, x in raw.statistics.items()} == dict.fromkeys(STATISTICS.values(), (CHAINS, DRAWS))
    expected = -(raw.points**2).sum(axis=2) / 2
    np.testing.assert_allclose(raw.statistics["lp"], expected, err_msg="nutpie's statistics are not those of its draws")


def test_every_draw_is_reported():
    reports = []
    run(normal, report=reports.append)
    assert sum(reports) == CHAINS * (TUNE + DRAWS), "nutpie no longer reports its progress at the end of a run"


@pytest.mark.parametrize("outside", [-np.inf, np.nan])
def test_a_divergence_says_that_the_density_failed(outside):
    raw = run(lambda z: normal(z) if z[0] < 1 else (outside, -z), keep_divergent_steps=True)
    assert raw.statistics["diverging"].any()
    assert (raw.density_failed == raw.statistics["diverging"]).all(), "nutpie's message for a bad density has changed"


def test_a_divergence_of_energy_gives_the_ends_of_its_step():
    raw = run(lambda z: normal(z) if z[0] < 1 else (-1e9, -z), keep_divergent_steps=True)
    assert not raw.density_failed.any(), "nutpie's message for an error in energy now names the density"
    assert len(raw.divergent_steps) == raw.statistics["diverging"].sum() > 0
    for before, after in raw.divergent_steps.values():
        assert before[0] < 1 <= after[0], "nutpie no longer stores the two ends of a divergent step"
