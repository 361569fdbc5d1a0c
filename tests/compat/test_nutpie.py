"""What mapfit assumes of nutpie's internals. If one fails after an upgrade, mend mapfit/compat/nutpie.py."""

import threading

import numpy as np
import pytest

from mapfit.compat.nutpie import STATISTICS, run_nuts

DRAWS, TUNE, CHAINS = 200, 100, 2


def normal(z):
    return -z @ z / 2, -z


def run(log_density, keep_divergent_steps=False, report=None):
    return run_nuts(
        2,
        lambda: log_density,
        lambda seed: np.random.default_rng(seed).uniform(-0.5, 0.5, 2),
        draws=DRAWS,
        tune=TUNE,
        chains=CHAINS,
        seed=0,
        target_accept=0.8,
        adaptation="diag",
        keep_divergent_steps=keep_divergent_steps,
        report=report,
    )


def test_the_raw_trace_has_the_draws_and_their_statistics():
    raw = run(normal)
    assert raw.points.shape == (CHAINS, DRAWS, 2), "nutpie's Arrow trace is no longer the warm-up and then the draws"
    assert {name: x.shape for name, x in raw.statistics.items()} == dict.fromkeys(STATISTICS.values(), (CHAINS, DRAWS))
    expected = -(raw.points**2).sum(axis=2) / 2
    np.testing.assert_allclose(raw.statistics["lp"], expected, err_msg="nutpie's statistics are not those of its draws")


def test_the_recorder_runs_once_a_draw_on_a_thread_whose_state_is_kept():
    local, seen, recording, evaluating = threading.local(), [], set(), set()

    def log_density(z):
        evaluating.add(threading.get_ident())
        return normal(z)

    def report(_):
        local.count = getattr(local, "count", 0) + 1
        seen.append(local.count)
        recording.add(threading.get_ident())

    run(log_density, report=report)
    assert len(seen) == CHAINS * (TUNE + DRAWS), "nutpie no longer records each draw once, so a thread state would leak"
    assert recording <= evaluating, "nutpie no longer records a draw on the thread that takes the gradients"
    assert max(seen) >= TUNE + DRAWS, "Python's thread state is no longer kept between nutpie's calls"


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
