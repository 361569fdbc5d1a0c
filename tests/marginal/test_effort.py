"""How many passes over the rows a fit with effects takes. Unlike its time, that is the same on any machine."""

from collections import Counter

import numpy as np
import pytest

import mapfit
from mapfit.marginal.integrands import RowIntegrand
from tests.benchmarks.effects import simulated
from tests.benchmarks.latent import local_level


@pytest.fixture
def passes(monkeypatch):
    counts = Counter()

    def count(name):
        method = getattr(RowIntegrand, name)

        def counted(*arguments):
            counts[name] += 1
            return method(*arguments)

        monkeypatch.setattr(RowIntegrand, name, counted)

    for name in ("expand", "partial_gradients", "gradient_through_mode"):
        count(name)
    return counts


def test_a_local_level_takes_about_two_passes_for_each_gradient(passes):
    model, peer = local_level(2000)
    fit = mapfit.fit(model, random=["u"])
    np.testing.assert_allclose([fit.params, fit.bse], peer(), rtol=2e-3)
    assert passes["partial_gradients"] <= 20
    assert passes["expand"] <= 32
    assert passes["gradient_through_mode"] <= passes["partial_gradients"] / 2


@pytest.mark.parametrize("rows", [10_000, 100_000])
def test_the_passes_of_a_poisson_fit_do_not_grow_with_the_groups(passes, rows):
    fit = mapfit.fit(simulated(rows, rows // 50)[2])
    np.testing.assert_allclose((fit.params - [0.3, 0.5, 0.7]) / fit.bse, 0, atol=4)
    assert passes["expand"] <= 130
