"""A density as one native call, against NumPy's rows."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from mapfit.hessian.compiled import MOST_FAILURES, compiled
from mapfit.hessian.density import density_of
from mapfit.model.problem import problem_of

N = 51  # which leaves some lanes empty
random = np.random.default_rng(0)
X, Y, GROUPS = random.normal(size=(N, 2)), random.normal(size=N), random.integers(3, size=N)
DOSES = np.where(GROUPS == 0, 0.0, random.uniform(size=N))
THETAS = random.uniform(0.3, 0.8, (6, 5))


def three_terms(t):
    pm.StudentT("y", 3 + t[4], mu=t[0] * pt.sin(X[:, 0] * t[1]), sigma=t[2], observed=Y)
    pm.Normal("few", t, observed=np.ones(5))
    pm.Poisson("one", pt.exp(t[0] - 2 * t[3]), observed=2)


MODELS = {
    "a peak on a line": lambda t: pm.Normal(
        "y", t[0] + t[1] * X[:, 1] + t[2] * pt.exp(-((X[:, 0] - t[3]) ** 2)), t[4], observed=Y
    ),
    "predictors that share parameters": lambda t: pm.Normal(
        "y", pt.tanh(X @ t[:2]) * t[GROUPS], pt.exp(X @ t[3:0:-2] + t[4]), observed=Y
    ),
    "a mixture": lambda t: pm.NormalMixture("y", pt.stack([t[0], 1 - t[0]]), t[1:3], t[3:], observed=Y),
    "a branch": lambda t: pm.Normal("y", pt.switch(t[0] > t[1], t[2] * X[:, 0], t[3] ** 2), t[4], observed=Y),
    "a dose of zero": lambda t: pm.Normal("y", t[0] + t[1] * (DOSES * t[2]) ** t[3], t[4], observed=Y),
    "three terms": three_terms,
}


def density_for(build):
    with pm.Model() as model:
        build(pm.HalfFlat("t", shape=THETAS.shape[1]))
    return density_of(problem_of(model))


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("name", MODELS)
def test_the_sums_are_numpys(name):
    density = density_for(MODELS[name]).subsample(21 if name == "a mixture" else N)  # whose rows have weights
    native, moving = compiled(density), np.array([0, 2, 3])
    batch = native.derivatives(THETAS, moving)
    for theta, value, *derivatives in zip(THETAS, native.values(THETAS), *batch, strict=True):
        at = density.evaluate(theta, 2)
        expected = (at.value, *at, at.value, at.gradient[moving], at.hessian[np.ix_(moving, moving)])
        for actual, wanted in zip((value, *native.evaluate(theta, 2), *derivatives), expected, strict=True):
            assert_allclose(actual, wanted, rtol=1e-11, atol=1e-11)


def test_zeros_are_kept_once_single_points_have_often_needed_that():
    density = density_for(MODELS["a dose of zero"])
    native, basis = compiled(density), THETAS[:2].T
    found = [native.evaluate(THETAS[0], 2, basis) for _ in range(2 * MOST_FAILURES)]
    assert found[0] is None
    for actual, expected in zip(found[-1], density.evaluate(THETAS[0], 2, basis), strict=True):
        assert_allclose(actual, expected, rtol=1e-11)


def test_a_point_outside_the_support_is_left_to_numpy():
    native = compiled(density_for(lambda t: pm.Normal("y", pt.log(t[1] - t[2] * DOSES), observed=Y)))
    assert native.evaluate(np.array([1.0, 2, 1, 1, 1]), 0) is not None
    assert native.evaluate(np.array([1.0, 1, 2, 1, 1]), 0) is None


def test_a_density_with_stages_has_no_such_form():
    assert compiled(density_for(lambda t: pm.Normal("y", pt.sort(t * t)[GROUPS], observed=Y))) is None
