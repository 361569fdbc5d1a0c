"""Models share a structure only if they differ in nothing but their data."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

import mapfit
from mapfit.hessian.density import density_of
from mapfit.model.problem import problem_of

# Each is a mean, written for the module `m`, which is NumPy or PyTensor's.
MEANS = [
    lambda m, a, b, x, z: a * x - b * z,
    lambda m, a, b, x, z: b * x - a * z,
    lambda m, a, b, x, z: a * x - b * x,
    lambda m, a, b, x, z: a * x - a * z,
    lambda m, a, b, x, z: a * x + b * z,
    lambda m, a, b, x, z: a * x - b * z + 1.5,
    lambda m, a, b, x, z: a * x - b * z + 2.5,
    lambda m, a, b, x, z: a * x[0] - b * z,
    lambda m, a, b, x, z: a * x[1] - b * z,
    lambda m, a, b, x, z: a * x - b * z[::-1],
    lambda m, a, b, x, z: m.stack([a, b, m.stack([a, b]).sum()]).prod() * x,
    lambda m, a, b, x, z: m.stack([a, m.stack([b, a, b]).sum()]).prod() * x,
]


def declared(mean, x, z, y):
    with pm.Model() as model:
        pm.Normal("y", mean(pt, pm.Flat("a"), pm.Flat("b"), pt.as_tensor(x), pt.as_tensor(z)), observed=y)
    return model


def test_each_form_has_its_own_structure_whatever_its_data():
    random = np.random.default_rng(0)
    structures = {}
    for i in random.permutation(np.arange(len(MEANS)).repeat(2)):
        theta, (x, z, y) = random.normal(size=2), random.normal(size=(3, 9))
        problem = problem_of(declared(MEANS[i], x, z, y))
        assert structures.setdefault(i, problem.structure) is problem.structure
        expected = stats.norm.logpdf(y, MEANS[i](np, *theta, x, z)).sum()
        np.testing.assert_allclose(density_of(problem).evaluate(theta, 0).value, expected)
    assert len(set(structures.values())) == len(MEANS)


def test_the_outputs_of_one_node_are_told_apart():
    x = np.arange(6.0)
    for first, second in [(0, 1), (1, 0), (1, 1)]:
        with pm.Model() as model:
            parts = pt.split(pm.Flat("b", shape=2), [1, 1], n_splits=2)
            pm.Normal("y", parts[first] + parts[second] * x, observed=x)
        theta = np.array([0.5, 2.0])
        expected = stats.norm.logpdf(x, theta[first] + theta[second] * x).sum()
        np.testing.assert_allclose(density_of(problem_of(model)).evaluate(theta, 0).value, expected)


def test_a_users_op_needs_no_hash():
    class Shifted(pt.Op):
        __props__ = ("shift",)
        itypes = otypes = (pt.dvector,)

        def __init__(self, shift):
            self.shift = shift

        def perform(self, node, inputs, outputs):
            outputs[0][0] = inputs[0] + self.shift

    for shift in ([1.0, 2.0], [0.5, -1.0]):
        with pm.Model() as model:
            pm.Potential("y", -((Shifted(np.array(shift))(pm.Flat("b", shape=2)) - 3) ** 2))
        np.testing.assert_allclose(mapfit.fit(model).params, 3 - np.array(shift))


def test_a_deterministic_follows_the_data_of_each_refit():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 12))
    with pm.Model() as model:
        mean = pm.Deterministic("mean", pm.Flat("b") * pm.Data("x", x))
        pm.Normal("y", mean, observed=y)
    first = mapfit.fit(model)
    fits = [(first, x)] + [(first.refit({"x": new}), new) for new in (random.normal(size=12), np.full(12, 2.0), x**2)]
    for fit, x in fits * 2:
        expected = np.column_stack([x * (x @ y) / (x @ x), np.abs(x) / np.sqrt(x @ x)])
        for what in ("mean", mean):
            np.testing.assert_allclose(fit.derived(what)[["estimate", "std_error"]], expected)
