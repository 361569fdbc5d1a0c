"""Variables that are declared one by one in a loop, against the same model in vectors."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import mapfit
from mapfit.marginal import structures

SIZES = np.array([1, 4, 6, 3, 5, 7, 4, 1, 6, 5])
GROUP = np.repeat(np.arange(len(SIZES)), SIZES)
random = np.random.default_rng(0)
X, INPUT = random.normal(size=(len(GROUP), 2)), random.normal(size=len(SIZES))
Y = random.poisson(np.exp(1.5 + 0.3 * X[:, 0] + random.normal(0.5 * INPUT, 0.7)[GROUP]))


def groups(in_a_loop):
    mean, sd, b = pm.Flat("mean"), pm.HalfFlat("sd"), pm.Flat("b", shape=2)
    if not in_a_loop:
        pm.Poisson("y", pt.exp(pm.Normal("u", mean, sd, shape=len(SIZES))[GROUP] + X @ b), observed=Y)
        return
    for g in range(len(SIZES)):
        pm.Poisson(f"y{g}", pt.exp(pm.Normal(f"u{g}", mean, sd) + X[g == GROUP] @ b), observed=Y[g == GROUP])


def states(in_a_loop):
    """Each step has numbers of its own, of either sign."""
    b, sd = pm.Flat("b"), pm.HalfFlat("sd")
    memories = np.linspace(-0.4, 0.6, len(SIZES))
    if in_a_loop:
        steps = [0.0]
        for t, (memory, x) in enumerate(zip(memories, INPUT, strict=True)):
            steps.append(pm.Normal(f"u{t}", memory * steps[-1] + b * x + t / 50, sd))
        u = pt.stack(steps[1:])
    else:
        shocks = pm.Normal("u", b * INPUT + np.arange(len(SIZES)) / 50, sd)
        u = np.linalg.inv(np.eye(len(SIZES)) - np.diag(memories[1:], -1)) @ shocks
    pm.Poisson("y", pt.exp(pm.Flat("a") + u[GROUP]), observed=Y)


@pytest.mark.parametrize("declare", [groups, states])
def test_a_loop_has_the_fit_of_its_vector_and_few_terms(declare, monkeypatch):
    counts, integrand = [], structures.RowIntegrand
    monkeypatch.setattr(structures, "RowIntegrand", lambda *given: counts.append(len(given[0])) or integrand(*given))
    fits = []
    for in_a_loop in (True, False):
        with pm.Model():
            declare(in_a_loop)
            fits.append(mapfit.fit())
    np.testing.assert_allclose(fits[0].to_frame(), fits[1].to_frame(), rtol=1e-5)
    assert fits[0].llf == pytest.approx(fits[1].llf, abs=1e-7)
    assert counts[0] < len(SIZES)
