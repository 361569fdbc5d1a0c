"""Operations with no derivative rule, a wrong one, or values that are not real; and graphs on both sides of a size."""

import tracemalloc
import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.distributions.dist_math import check_parameters
from pytensor.compile.ops import wrap_py
from pytensor.scan.utils import until
from scipy import optimize, sparse, special, stats

import mapfit
from mapfit.graph.expression.node import ZERO
from mapfit.graph.tracing.program import Linear, RowStage
from mapfit.graph.tracing.repeats import kinds_of_row
from mapfit.hessian.density import density_of
from mapfit.model.problem import problem_of
from mapfit.numerics.differences import best_step, first_derivative
from tests.hessian.test_distributions import check
from tests.hessian.test_recurrence import THETA, function_of

X = np.linspace(0.2, 4, 20)
NOISE = 0.02 * np.random.default_rng(0).normal(size=20)


def assert_least_squares(mean, curve, rtol):
    """Fit `mean` of two positive parameters, and compare with SciPy on `curve` and with that curve's own Hessian."""
    y = curve(3.0, 0.7, np) + NOISE
    fits = []
    for build in (mean, lambda a, b: curve(a, b, pt)):
        with pm.Model():
            pm.Normal("y", build(pm.HalfFlat("a"), pm.HalfFlat("b")), 0.02, observed=y)
            fits.append(mapfit.fit())
    best = optimize.least_squares(lambda t: curve(*t, np) - y, [3, 0.7], xtol=1e-14, ftol=1e-14).x
    np.testing.assert_allclose(fits[0].params, best, rtol=rtol)
    np.testing.assert_allclose(fits[0].bse, fits[1].bse, rtol=rtol)


def test_complex_values_on_the_way():
    assert_least_squares(lambda a, b: pt.abs(a / (1 + 1j * X * b)), lambda a, b, m: a / m.sqrt(1 + (b * X) ** 2), 1e-5)
    assert_least_squares(lambda a, b: a * pt.real(pt.exp(0.3j * b * X)), lambda a, b, m: a * m.cos(0.3 * b * X), 1e-5)


def test_a_sparse_matrix_of_parameters():
    def mean(a, b):
        return pytensor.sparse.structured_dot(
            pytensor.sparse.csr_from_dense(pt.diag(a + b * X)), pt.as_tensor(X[:, None])
        )[:, 0]

    assert_least_squares(mean, lambda a, b, m: (a + b * X) * X, 1e-5)


def test_a_mask_whose_length_moves_with_the_parameters():
    def mean(a, b):
        # The count of the rows that are selected cancels, if it is not taken for a constant.
        selected = (a * pt.ones(20))[pt.gt(X, b)]
        return selected.sum() / selected.shape[0] * pt.exp(-b * X)

    assert_least_squares(mean, lambda a, b, m: a * m.exp(-b * X), 1e-5)


def test_a_scan_that_stops_when_it_has_converged():
    def heron(root, square):
        better = (root + square / root) / 2
        return better, until(pt.abs(better - root) < 1e-14 * better)

    def mean(a, b):
        roots = pytensor.scan(heron, [], [pt.ones((), "float64")], [a], n_steps=99, return_updates=False)
        return roots[-1] * pt.exp(-b * X)

    assert_least_squares(mean, lambda a, b, m: m.sqrt(a) * m.exp(-b * X), 1e-5)


def test_a_root_of_a_predictor_that_is_zero_in_some_rows():
    dose = X * (X > 1)
    assert_least_squares(
        lambda a, b: pt.sqrt(a * dose + b * dose**2), lambda a, b, m: (X > 1) * m.sqrt(a * X + b * X**2), 1e-6
    )


@pytest.mark.slow
def test_pymcs_differential_equation():
    decay = pm.ode.DifferentialEquation(lambda y, t, p: -p[0] * y[0], times=X, n_states=1, n_theta=1, t0=0)
    assert_least_squares(lambda a, b: decay(y0=[a], theta=[b])[:, 0], lambda a, b, m: a * m.exp(-b * X), 1e-4)


def test_a_black_box_of_a_column_is_not_run_for_each_row():
    calls = []

    def sine(v):
        calls.append(v)
        return np.sin(v)

    x = np.linspace(0, 1, 3000)
    with pm.Model() as model:
        eta = pt.specify_shape(pm.Flat("b") * x, [None])
        pm.Normal("y", wrap_py([pt.dvector], [pt.dvector])(sine)(eta), observed=x)
    gradient = density_of(problem_of(model)).evaluate(np.array([0.5]), 2).gradient
    assert gradient[0] == pytest.approx((x - np.sin(x / 2)) @ (x * np.cos(x / 2)))
    assert len(calls) < 300


def test_a_black_box_is_differenced_near_its_input():
    rates = []

    def decay(rate):
        rates.append(float(rate))
        return np.exp(-rate * X)

    with pm.Model() as model:
        pm.Normal("y", wrap_py([pt.dscalar], [pt.dvector])(decay)(pm.Uniform("rate", 0.1, 2)), observed=np.exp(-X))
    information = mapfit.find_hessian({"rate": 1.0}, model)
    assert information.iloc[0, 0] == pytest.approx((X**2 * np.exp(-2 * X)).sum())
    assert 0.1 < min(rates) < max(rates) < 2


class OnlyCompiled(pytensor.graph.Op):
    itypes, otypes = [pt.dscalar], [pt.dscalar]

    def perform(self, node, inputs, outputs):
        raise NotImplementedError


class OnlyCompiledScalar(ps.UnaryScalarOp):
    output_types_preference = staticmethod(ps.upgrade_to_float)


@pytest.mark.parametrize("op", [OnlyCompiled(), pt.elemwise.Elemwise(OnlyCompiledScalar())])
def test_an_op_with_no_python_code_is_refused_by_name(op):
    with pm.Model() as model:
        pm.Normal("y", op(pm.Flat("b")), observed=X)
    with pytest.raises(mapfit.ModelError, match="OnlyCompiled"):
        mapfit.fit(model)


class WrongSinh(ps.UnaryScalarOp):
    output_types_preference = staticmethod(ps.upgrade_to_float)

    def impl(self, x):
        return np.sinh(x)

    def pullback(self, inputs, outputs, cotangents):
        return [cotangents[0] * 1.05 * ps.cosh(inputs[0])]


wrong_sinh = pt.elemwise.Elemwise(WrongSinh())


def test_a_wrong_rule_of_a_scalar_op_is_mended():
    assert_least_squares(lambda a, b: a * wrong_sinh(b * X), lambda a, b, m: a * m.sinh(b * X), 1e-5)


def test_a_wrong_rule_is_mended_in_derived_quantities_and_predictions():
    with pm.Model():
        b = pm.Flat("b")
        x = pm.Data("x", X)
        pm.Normal("y", b * x + pt.switch(x > 5, wrong_sinh(b), 0.0), observed=X)
        fit = mapfit.fit()
    error = (X @ X) ** -0.5
    assert fit.derived(wrong_sinh(b))["std_error"].item() == pytest.approx(np.cosh(1) * error)
    assert fit.predict({"x": [6.0]})["std_error"].item() == pytest.approx((6 + np.cosh(1)) * error)


def test_a_wrong_rule_is_mended_under_random_effects():
    random = np.random.default_rng(0)
    group = np.arange(40) % 8
    y = np.sinh(0.5 + 0.5 * random.normal(size=8))[group] + 0.3 * random.normal(size=40)
    fits = []
    for sinh in (wrong_sinh, pt.sinh):
        with pm.Model():
            u = pm.Normal("u", 0, pm.HalfFlat("tau"), shape=8)
            pm.Normal("y", sinh(pm.Flat("a")) + u[group], 0.3, observed=y)
            fits.append(mapfit.fit())
    np.testing.assert_allclose(*([fit.params, fit.bse] for fit in fits), rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_a_median_of_curves_is_searched_as_its_minima_and_maxima_are(seed):
    random = np.random.default_rng(seed)
    x = random.uniform(0.1, 3, 300)
    y = np.median([x, 1.2 + 0 * x, 3.5 - x], axis=0) + random.normal(0, 0.1, 300)
    with pm.Model():
        t = pm.Flat("t", shape=3)
        pm.Normal("y", pt.median(pt.stack([t[0] * x, t[1] + 0 * x, t[2] - x]), axis=0), 0.1, observed=y)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", mapfit.FitWarning)  # each row beside a kink may make a maximum
            np.testing.assert_allclose(mapfit.fit().params, [1, 1.2, 3.5], atol=0.1)


@pytest.mark.parametrize("extreme", [pt.max, lambda x: -pt.min(-x), lambda x: pt.sort(x)[-1]])
def test_a_maximum_with_ties_has_the_error_of_one_of_them(extreme):
    dose = np.repeat([0.0, 1, 2, 3], 5)
    with pm.Model():
        mean = pm.Flat("a") + pm.Flat("b") * dose
        pm.Normal("y", mean, 1, observed=dose + NOISE)
        fit = mapfit.fit()
    design, top = np.column_stack([np.ones(20), dose]), np.array([1, 3])
    expected = np.sqrt(top @ np.linalg.solve(design.T @ design, top))
    assert fit.derived(extreme(mean))["std_error"].item() == pytest.approx(expected)


def peak_megabytes(model):
    tracemalloc.start()
    problem = problem_of(model)
    density_of(problem).evaluate(problem.start + 0.1, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


@pytest.mark.parametrize("centre", [lambda eta: eta.mean(axis=0), lambda eta: np.full((1, 3000), 1 / 3000) @ eta])
def test_a_mean_over_rows_takes_memory_in_proportion(centre):
    x = np.random.default_rng(0).normal(size=(3000, 2))
    with pm.Model() as model:
        eta = pt.exp(pm.Flat("t", shape=4)[:2] * x)
        pm.Normal("y", eta - centre(eta), observed=x)
    assert peak_megabytes(model) < 10  # a row of weights for each row would be 144
    check(model)


def mixture(t, count):
    spread = np.linspace(-1, 1, count)
    weights = pt.special.softmax(t[0] * spread)
    y = np.random.default_rng(0).normal(size=2000)
    pm.NormalMixture("y", weights, pt.cumsum(pt.exp(t[1] * spread)) / count + t[2], pt.exp(t[3]), observed=y)


def categories(t, count):
    random = np.random.default_rng(0)
    logits = random.normal(size=(900, 2)) @ t[random.integers(4, size=(2, count))] * np.linspace(0, 1, count)
    pm.Categorical("y", logit_p=logits, observed=np.arange(900) % count)


@pytest.mark.parametrize(("family", "count"), [(mixture, 40), (mixture, 65), (categories, 65)])
def test_many_components_are_not_written_out(family, count):
    with pm.Model() as model:
        family(pm.Flat("t", shape=4), count)
    check(model)
    function = density_of(problem_of(model)).terms[0].function
    assert sum(function.last.form.depends_on((i,)) for i in range(len(function.last.parts))) < 5


LONG_AXES = {
    "sum": lambda table, t: (table ** t[1:]).sum(axis=1),
    "product": lambda table, t: (1 + (table - 1) * t[1:] / 4).prod(axis=1),
    "product with zeros": lambda table, t: (np.where(table < 0.52, 0, table) * (1 + t[1:] / 9)).prod(axis=1),
    "basis with a parameter": lambda table, t: pt.exp(t[0] * table) @ t[1:],
    "two matrices": lambda table, t: (pt.exp(t[0] * table) @ pt.outer(t[1:], t[:2]))[:, 1],
}


@pytest.mark.parametrize("count", [17, 64, 65])
@pytest.mark.parametrize("mean", LONG_AXES.values(), ids=LONG_AXES)
def test_a_long_axis_with_a_predictor_for_each_element_is_not_written_out(mean, count):
    table = np.random.default_rng(count).uniform(0.5, 1.5, (30, count))
    with pm.Model() as model:
        t = pm.Flat("t", shape=4)[np.arange(count + 1) % 4] * np.linspace(0.5, 1, count + 1)
        pm.Normal("y", mean(table, pt.tanh(t)) / count, observed=table[:, 0])
    check(model)
    function = density_of(problem_of(model)).terms[0].function
    assert len(function.last.parts) <= 17


def test_a_check_of_each_row_is_not_written_out_when_the_rows_are_on_another_axis():
    x = np.linspace(0.1, 1, 60)
    function = function_of(lambda t: check_parameters(pt.outer(t[0] + x, pt.arange(3.0)), (t[0] ** 2 + x > 0)[None]))
    assert len(function.last.stage.checks) <= 1
    assert_allclose(function.values(THETA), np.outer(THETA[0] + x, np.arange(3.0)).ravel())


@pytest.mark.parametrize("far", [1e9, 1e20])
def test_a_difference_of_powers_keeps_the_greater_beside_a_stand_in_for_infinity(far):
    one, other = np.array([1.0, far, 2.0]), np.array([far, 1.0, 3.0])
    function = function_of(lambda t: pt.exp(-pt.exp(t[0]) * one) - pt.exp(-pt.exp(t[0]) * other))
    rate = np.exp(THETA[0])
    assert_allclose(function.values(THETA), np.exp(-rate * one) - np.exp(-rate * other), rtol=1e-13)
    slopes = rate * (other * np.exp(-rate * other) - one * np.exp(-rate * one))
    assert_allclose(function.jacobian(THETA)[:, 0], slopes, rtol=1e-12)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_rows_that_differ_only_beside_a_huge_column_are_not_merged(form):
    design = np.array([[1.7e18, 0, 0], [1.7e18, 1, 0], [1.7e18, 0, 1], [1.7e18, 1, 0], [0, 0, 0]])
    design = np.tile(design, (2, 1))
    stage = RowStage(len(design), ZERO, (), (), (Linear(0, np.arange(3), form(design)),))
    assert kinds_of_row(stage).tolist() == [0, 1, 2, 1, 3] * 2


@pytest.mark.parametrize("slope", [0.0, 1e-10, 1e-7])
@pytest.mark.parametrize("jump", [0.003, 0.02, 0.1])
def test_differences_of_a_nearly_level_function_fall_short_of_its_jump(slope, jump):
    def line(t):
        return np.array([3 + slope * t + (t > jump)])

    assert first_derivative(line, best_step(line, 1.0)) == pytest.approx(slope, abs=1e-7)


@pytest.mark.parametrize("count", [6, 20, 200])
@pytest.mark.parametrize(
    "average", [pt.mean, lambda p: (p / p.size).sum(), lambda p: p @ np.full(p.type.shape, 1 / p.type.shape[0])]
)
def test_an_average_of_likelihoods_that_underflow_has_a_logarithm(count, average):
    rates = np.where(np.arange(count) < count // 3, 3000, 3100)
    y = np.random.default_rng(count).poisson(rates, (600 // count, count))
    with pm.Model():
        early, late = (pm.logp(pm.Poisson.dist(pm.HalfFlat(name)), y).sum(0) for name in ("early", "late"))
        pm.Potential("change", pt.log(average(pt.exp(pt.cumsum(early - late) + late.sum()))))
        fit = mapfit.fit()
    early, late = (stats.poisson.logpmf(y, rate).sum(0) for rate in fit.params)
    assert fit.llf == pytest.approx(special.logsumexp(np.cumsum(early - late) + late.sum()) - np.log(count))
    np.testing.assert_allclose(fit.params, [3000, 3100], rtol=0.01)
