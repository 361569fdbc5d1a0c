"""Profiles along a line where Hessians are differences, so that BFGS maximises the other coordinates."""

import numpy as np
import pytest
from scipy import optimize

from mapfit.optimize.bfgs import FEWEST_COORDINATES
from mapfit.optimize.line import Line
from mapfit.optimize.newton import Log, trust_region
from tests.optimize.plain import Plain, quietly

pytestmark = quietly
SIZE = FEWEST_COORDINATES + 1
random = np.random.default_rng(0)
X, COUNTS = random.normal(0.3, 0.5, (40, SIZE)), random.poisson(2, 40)


def log_likelihood(b):
    return COUNTS @ X @ b - np.exp(X @ b).sum()


class Differenced(Plain):
    def has_differenced_hessian(self):
        return True


def line_of(value):
    """The line along the first coefficient of a Poisson regression."""
    objective = Differenced(value, lambda b: (COUNTS - np.exp(X @ b)) @ X, lambda b: -(X.T * np.exp(X @ b)) @ X)
    end = trust_region(objective, np.zeros(SIZE))
    objective.calls.clear()
    return Line(objective, end, np.eye(SIZE)[0], np.arange(1, SIZE), Log())


def test_the_profile_is_found_with_no_further_hessian():
    line = line_of(log_likelihood)
    for t in (0.3, 1.3, -0.7):
        held = line.end.x[0] + t
        profile = optimize.minimize(lambda rest, held=held: -log_likelihood(np.append(held, rest)), np.zeros(SIZE - 1))
        assert line.loss(t) == pytest.approx(line.end.value + profile.fun, abs=1e-8)
        assert line.points[t] == pytest.approx([held, *profile.x], abs=1e-3)
    assert max(line.objective.calls) == 1


def test_the_loss_is_infinite_where_there_is_no_density():
    assert line_of(lambda b: log_likelihood(b) if b[0] < 2 else np.nan).loss(5.0) == np.inf
