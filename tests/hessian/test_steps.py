"""Steps of a Scan that look up, count, divide, branch and loop, against the same steps taken in NumPy."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import mapfit
from mapfit.hessian import scan


def substep(x, earlier, last, b):
    return b[1] * last - b[2] * earlier * x + x


def substeps_in_numpy(xs, b):
    first = substep(xs[0], *xs, b)
    return first + substep(xs[1], xs[1], first, b)


def substeps_in_pytensor(xs, b):
    return pytensor.scan(substep, [xs], [{"initial": xs, "taps": [-2, -1]}], [b], return_updates=False).sum()


IN_NUMPY = SimpleNamespace(floor=np.floor, ifelse=lambda test, a, b: a if test else b, substeps=substeps_in_numpy)
IN_PYTENSOR = SimpleNamespace(floor=pt.floor, ifelse=pytensor.ifelse, substeps=substeps_in_pytensor)
# What each step adds, at time t, with a count k that is a state, data z and parameters b.
FORCES = {
    "data": lambda m, t, k, z, b: b[1] * z[t, 0] + b[2] * z[t - 1][t % 2],
    "parameters": lambda m, t, k, z, b: (z * b[1])[t].sum() + b[t % 3],
    "division": lambda m, t, k, z, b: b[1] * m.floor(t / 49) + b[2] * (t / 49 >= 1) + (t + 0.5) % 7.0,
    "count": lambda m, t, k, z, b: b[k % 3] + b[1] * (k // 49) + b[2] * (k % -49) / 20,
    "substeps": lambda m, t, k, z, b: m.substeps(z[t], b),
    "branch": lambda m, t, k, z, b: m.ifelse(z[t, 0] > 0, b[1] * z[t, 1], b[2] * b[1]),
}


@pytest.mark.parametrize("name", FORCES)
@pytest.mark.parametrize("steps", [12, 110])
def test_a_step_has_the_value_and_the_curvature_that_it_has_in_numpy(name, steps, monkeypatch):
    if steps > 50:
        monkeypatch.setattr(scan, "all_steps", None)  # the loop must be native
    random = np.random.default_rng(steps)
    z, y = random.normal(size=(steps, 2)), random.normal(size=steps)

    def step(m, t, k, level, z, b):
        return k + 1, b[0] * level + FORCES[name](m, t, k, z, b)

    def loglike(b):
        k, level, total = 0, 0.0, 0.0
        for t in range(steps):
            k, level = step(IN_NUMPY, t, k, level, z, b)
            total -= (y[t] - level) ** 2 / 2
        return total

    with pm.Model() as model:
        _, levels = pytensor.scan(
            lambda *arguments: step(IN_PYTENSOR, *arguments),
            [pt.arange(steps)],
            [pt.zeros((), "int64"), pt.zeros(())],
            [pm.Data("z", z), pm.Flat("b", shape=3)],
            return_updates=False,
        )
        pm.Normal("y", levels, observed=y)
    point, moves = np.array([0.5, 0.8, -0.4]), 1e-4 * np.eye(3)
    signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    expected = [[-sum(i * j * loglike(point + i * u + j * v) for i, j in signs) / 4e-8 for u in moves] for v in moves]
    np.testing.assert_allclose(mapfit.find_hessian({"b": point}, model, priors=False), expected, 1e-5, 1e-4)
