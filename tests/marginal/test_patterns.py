"""Groups with the same data are integrated once, and only those."""

import numpy as np
import pymc as pm
import pytest

from mapfit.marginal.density import marginal_density_of
from mapfit.marginal.quadrature import Quadrature
from mapfit.model.effects import with_effects
from mapfit.model.problem import problem_of

GROUPS, ROWS = 60, 4
PAIRED = ("slopes", "nested")
GROUP = np.repeat(np.arange(GROUPS), ROWS)
ITEM = np.tile(np.arange(ROWS), GROUPS)


def model_of(kind: str) -> pm.Model:
    random = np.random.default_rng(0)
    y = random.binomial(1, 0.3, GROUPS * ROWS)
    order = random.permutation(len(y))
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("s"), shape=GROUPS)[GROUP]
        if kind == "items":
            eta = pm.Normal("loading", 1, shape=ROWS)[ITEM] * u
        elif kind == "slopes":
            eta = u + (ITEM - 1.0) * pm.Normal("v", 0, pm.HalfNormal("t"), shape=GROUPS)[GROUP]
        elif kind == "nested":
            eta = u + pm.Normal("v", 0, pm.HalfNormal("t"), shape=2 * GROUPS)[2 * GROUP + ITEM // 2]
        elif kind == "one apart":
            eta = u * np.where(GROUP == 7, 1 + 1e-3, 1.0) + 0.5 * (GROUP == 9)
        else:
            eta = u + random.normal(size=len(y))
        pm.Bernoulli("y", logit_p=(pm.Flat("a") + eta)[order], observed=y[order])
    return model


def n_patterns(kind: str) -> int:
    y = np.random.default_rng(0).binomial(1, 0.3, (GROUPS, ROWS))
    marks = np.isin(np.arange(GROUPS), [7, 9]) * np.arange(GROUPS)
    patterns = {
        "items": y,
        "slopes": y,
        "nested": np.sort(y.reshape(GROUPS, 2, 2).sum(axis=2)),
        "one apart": np.column_stack([y.sum(axis=1), marks]),
        "covariate": np.arange(GROUPS),
    }
    return len(np.unique(patterns[kind], axis=0))


@pytest.mark.parametrize("kind", ["items", "slopes", "nested", "one apart", "covariate"])
@np.errstate(all="ignore")
def test_each_pattern_stands_for_its_groups(kind):
    marginal = marginal_density_of(
        with_effects(problem_of(model_of(kind)), ["u", "v"][: 1 + (kind in PAIRED)], 5)
    ).marginal
    theta = np.random.default_rng(1).uniform(0.5, 1.5, len(marginal.others))
    integrand, mode = marginal.integrand, marginal.mode(theta)
    distinct = integrand.stars.distinct
    assert len(distinct.effects) - len(distinct.inner) == n_patterns(kind)

    of_all = Quadrature(integrand.stars, mode.point, mode.factor, integrand.expand(mode.point)[2], 5)
    found = marginal.first_order(theta, 1, 5)
    assert found.value == pytest.approx(of_all.value, rel=1e-12)
    moves = 1e-5 * np.eye(len(theta))
    ahead, behind = ([marginal.first_order(theta + side * x, 0, 5).value for x in moves] for side in (1, -1))
    assert found.gradient == pytest.approx(np.subtract(ahead, behind) / 2e-5, abs=1e-6)
