"""Quadratic forms and determinants of a large covariance, against SciPy and against the Cholesky factor's own rules."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.linalg import cholesky
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import mapfit
from mapfit.graph.tracing import gaussian_form
from mapfit.hessian import gaussian_form as gaussian_stage
from mapfit.hessian.blocks import in_blocks
from mapfit.hessian.concavity import ConcavityTest
from mapfit.hessian.density import density_of
from mapfit.hessian.gaussian_form import GaussianFormStage
from mapfit.hessian.objective import TransformedDensity
from mapfit.model.problem import problem_of
from mapfit.starts.first import usable_start
from mapfit.target import target_of
from tests.hessian.test_recurrence import THETA, function_of

K, N = 14, 40
random = np.random.default_rng(0)
Y, X, PLACES = random.normal(size=(N, K)), random.normal(size=(N, 1)), random.normal(size=K)


def covariance(t):
    return t[0] * np.e ** (-t[1] * np.subtract.outer(PLACES, PLACES) ** 2) + t[2] ** 2 * np.eye(K)


def normal(t, mean, y=Y):
    return pm.logp(pm.MvNormal.dist(mean, covariance(t)), y)


def solved(t):
    return pt.linalg.solve_triangular(pt.linalg.cholesky(covariance(t)), (Y * t[3]).T, lower=True)


FORMS = {
    "a shared mean": lambda t: normal(t, t[3] ** 2 * PLACES + t[0]),
    "a fixed mean": lambda t: normal(t, np.zeros(K)),
    "a mean for each row": lambda t: normal(t, pt.exp(t[3] * X) + t[1] * PLACES),
    "equations": lambda t: normal(t, pt.stack([X[:, 0] * PLACES[j] * t[j % 4] for j in range(K)], axis=1)),
    "one vector": lambda t: normal(t, t[3] * pt.ones(K), Y[0]),
    "values that move": lambda t: normal(t, t[3] * PLACES, Y * t[1]),
    "Student's": lambda t: pm.logp(pm.MvStudentT.dist(3 + t[1], mu=t[3] * PLACES, scale=covariance(t)), Y),
    "by hand": lambda t: pt.sqrt(pt.sqr(solved(t)).sum(axis=0)),
}


def is_joined(function):
    return any(isinstance(stage, GaussianFormStage) for stage in function.earlier)


@pytest.mark.parametrize("name", FORMS)
def test_the_whole_has_the_derivatives_of_its_parts(name, monkeypatch):
    ours = function_of(FORMS[name])
    monkeypatch.setattr(gaussian_form, "_stays_in_rows", lambda *_: True)
    parts = function_of(FORMS[name])
    assert is_joined(ours)
    assert not ours.has_unchecked_rules
    assert not is_joined(parts)
    random = np.random.default_rng(0)
    weights, basis = random.normal(size=ours.size), random.normal(size=(4, 3))
    assert_allclose(ours.values(THETA), parts.values(THETA), rtol=1e-11)
    assert_allclose(ours.jacobian(THETA), parts.jacobian(THETA), rtol=1e-8, atol=1e-11)
    for directions in (basis, None, np.eye(4)[:, 3:]):
        results = [function.total(THETA, 2, directions, weights) for function in (ours, parts)]
        for actual, expected in zip(*results, strict=True):
            assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("has_means", [True, False])
@pytest.mark.parametrize("freedom", [None, 5.0])
def test_the_hessian_of_many_loadings_is_summed_from_the_rows_that_each_moves(has_means, freedom, monkeypatch):
    random = np.random.default_rng(1)
    theta, weights = random.uniform(0.3, 0.8, 4 * K + 1), random.uniform(size=N)
    with pm.Model() as model:
        t = pm.Flat("t", shape=len(theta))
        first, second, noise, means = (t[i * K : (i + 1) * K] for i in range(4))
        between = t[-1] * pt.outer(first, second)
        cov = pt.outer(first, first) + pt.outer(second, second) + between + between.T + pt.diag(noise**2)
        mean = means * first if has_means else np.zeros(K)
        if freedom is None:
            pm.MvNormal("y", mean, cov, observed=Y)
        else:
            pm.MvStudentT("y", freedom, mu=mean, scale=cov, observed=Y)
    function = density_of(problem_of(model)).terms[0].function
    monkeypatch.delattr("mapfit.hessian.gaussian_form._hessian_of_forms")
    for given in (weights, None):
        expected = approx_fprime(theta, lambda x, w=given: function.total(x, 1, None, w).gradient, 1e-5, centered=True)
        assert_allclose(function.total(theta, 2, None, given).hessian, expected, rtol=1e-6, atol=1e-5)


def test_the_density_is_scipys_and_has_no_value_unless_the_covariance_is_definite():
    function = function_of(FORMS["a fixed mean"])
    assert_allclose(function.values(THETA), stats.multivariate_normal.logpdf(Y, cov=covariance(THETA)))
    with np.errstate(all="ignore"):
        assert not np.isfinite(function.total(THETA * [-9, 1, 1, 1], 2).value)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_small_covariance_is_joined_unless_each_row_has_its_own_mean(is_shared):
    def mean(t):
        return t[3] * (PLACES[:6] if is_shared else X * PLACES[:6])

    function = function_of(lambda t: pm.logp(pm.MvNormal.dist(mean(t), covariance(t)[:6, :6]), Y[:, :6]))
    assert is_joined(function) == is_shared
    expected = stats.multivariate_normal.logpdf(Y[:, :6] - mean(THETA), cov=covariance(THETA)[:6, :6])
    assert_allclose(function.values(THETA), expected)


def test_the_small_covariances_of_a_large_mixture_are_joined():
    def components(t):
        return [(t[3] * PLACES[k : k + 4], covariance(t)[k : k + 4, k : k + 4]) for k in range(3)]

    def total(t):
        return np.log(sum(stats.multivariate_normal.pdf(Y[:, :4], *x) for x in components(t))).sum()

    function = function_of(
        lambda t: pt.logsumexp([pm.logp(pm.MvNormal.dist(*x), Y[:, :4]) for x in components(t)], axis=0)
    )
    assert is_joined(function)
    value, gradient, hessian = function.total(THETA, 2)
    assert_allclose(value, total(THETA))
    assert_allclose(gradient, approx_fprime(THETA, total, centered=True), rtol=1e-6)
    assert_allclose(hessian, approx_hess(THETA, total), rtol=1e-4, atol=1e-3)


def test_a_sum_along_the_other_axis_is_no_quadratic_form():
    function = function_of(lambda t: (solved(t) ** 2).sum(axis=1))
    expected = np.linalg.solve(np.linalg.cholesky(covariance(THETA)), Y.T * THETA[3]) ** 2
    assert_allclose(function.values(THETA), expected.sum(axis=1))


def process(points, unit=1.0, fast_wave=0.0):
    random = np.random.default_rng(1)
    x = random.uniform(0, 10, (points, 1))
    y = 2 + np.sin(x[:, 0]) + fast_wave * np.sin(15 * x[:, 0]) + 0.3 * random.normal(size=points)
    with pm.Model() as model:
        kernel = pm.HalfFlat("variance") * pm.gp.cov.ExpQuad(1, pm.HalfFlat("length"))
        mean = pm.gp.mean.Constant(pm.Flat("mean"))
        pm.gp.Marginal(mean_func=mean, cov_func=kernel).marginal_likelihood("y", unit * x, y, pm.HalfFlat("sigma"))

    def log_density(theta, chosen=slice(None)):
        variance, length, mean, sigma = theta
        near = np.exp(-((unit * (x[chosen] - x[chosen].T) / length) ** 2) / 2)
        matrix = variance * near + (sigma**2 + 1e-6) * np.eye(len(near))
        return stats.multivariate_normal.logpdf(y[chosen] - mean, cov=stats.Covariance.from_cholesky(cholesky(matrix)))

    return model, x[:, 0], y, log_density


@pytest.mark.parametrize(("variance", "length", "shortcuts"), [(0.8, 1.3, 2), (1e-9, 1.3, 1), (0.8, 0.15, 2)])
def test_a_long_covariance_in_native_loops_has_the_derivatives_of_a_short_one(variance, length, shortcuts, monkeypatch):
    """An amplitude and a noise take a short cut, unless the amplitude would lose its digits in it."""
    problem, theta = problem_of(process(103)[0]), np.array([variance, length, 1.5, 0.4])
    multiples, found = gaussian_stage._multiples, []
    monkeypatch.setattr(gaussian_stage, "_multiples", lambda *args: found.append(multiples(*args)) or found[-1])
    ours = density_of(problem).terms[0].function
    assert ours.earlier[0]._is_native
    cases = [(order, basis) for order in (2, 1) for basis in (np.diag(theta), random.normal(size=(4, 2)) * theta[0])]
    results = [ours.total(theta, *case) for case in cases]
    assert sum(x is not None for x in found[:3]) == shortcuts
    monkeypatch.setattr(gaussian_stage, "LARGEST_BATCHED", 103)
    monkeypatch.setattr("mapfit.hessian.function.FEWEST_NATIVE_ENTRIES", np.inf)
    plain = type(ours)(ours.program)
    for case, result in zip(cases, results, strict=True):
        for actual, expected in zip(result[: case[0] + 1], plain.total(theta, *case), strict=False):
            assert_allclose(actual, expected, rtol=1e-9)


def test_no_parameter_of_a_covariance_passes_for_concave():
    """Far from the data a few chords show no bend, and the survey would then leave that parameter unsearched."""
    density = density_of(problem_of(process(30)[0])).likelihood
    for theta in np.random.default_rng(0).lognormal([7, 0, 0, -1], 1, (5, 4)):
        test = ConcavityTest(density.terms, theta, density.bounds.lower >= 0)
        assert [test.is_concave_as_declared(moving) for moving in np.eye(4, dtype=bool)] == [False, False, True, False]


@pytest.mark.parametrize("unit", [1e-2, 1e3])
def test_the_maximum_of_a_matern_process_is_within_the_ranges_of_the_survey(unit, monkeypatch):
    """The constant under the root of a distance must not set the range of the length, nor a unit that of the height."""
    random = np.random.default_rng(1)
    x = random.uniform(0, 10, (40, 1))
    y = (np.sin(x[:, 0]) + 0.2 * random.normal(size=40)) / np.sqrt(unit)
    with pm.Model() as model:
        kernel = pm.HalfFlat("variance") * pm.gp.cov.Matern52(1, pm.HalfFlat("length"))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", unit * x, y, pm.HalfFlat("sigma"))
    monkeypatch.delattr("mapfit.starts.survey.Survey.from_afar")
    assert 0.5 < mapfit.fit(model, progressbar=False).params["length"] / unit < 5


def test_the_stand_in_is_the_density_of_near_blocks_given_the_common_points():
    model, x, y, log_density = process(70)
    fit = mapfit.fit(model, progressbar=False)
    theta = np.array([0.8, 1.3, 1.5, 0.4])
    stand_in = in_blocks(density_of(fit._estimate.target.problem).likelihood, theta, 6)
    form = stand_in.terms[0].function.program[-2]
    points = np.argsort(y)[np.searchsorted(np.sort(y), form.inputs[1])].reshape(len(form.inputs[0].columns), -1)
    common = len(form.common.inputs[1])
    assert sorted([*points[0, :common], *points[:, common:].ravel()]) == list(range(70))
    assert np.ptp(x[points[:, common:]], axis=1).sum() < np.ptp(x)

    def expected(theta):
        alone = log_density(theta, points[0, :common])
        return alone + sum(log_density(theta, block) - alone for block in points)

    value, gradient, hessian = stand_in.evaluate(theta, 2)
    assert_allclose(value, expected(theta), rtol=1e-9)
    assert_allclose(gradient, approx_fprime(theta, expected, centered=True), rtol=1e-6)
    assert_allclose(hessian, approx_hess(theta, expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("unit", "fast_wave"), [(1.0, 0.0), (1e4, 0.0), (1e-3, 0.4)])
def test_a_large_process_is_searched_on_a_stand_in_and_has_its_own_maximum(unit, fast_wave, monkeypatch):
    """With the fast wave there is also a lower maximum, which takes that wave for noise."""
    model, _, _, log_density = process(260, unit, fast_wave)
    accumulate, orders = GaussianFormStage.accumulate, []

    def counted(stage, tape, weights, order):
        orders.extend([order] * (len(tape.saved[stage].lowers[0]) == 260))
        accumulate(stage, tape, weights, order)

    monkeypatch.setattr(GaussianFormStage, "accumulate", counted)
    fit = mapfit.fit(model, progressbar=False)
    assert fast_wave or orders.count(2) <= 2
    theta, errors = fit.params.to_numpy(), fit.bse.to_numpy()
    assert_allclose(fit.llf, log_density(theta), rtol=1e-9)
    assert fit.llf > max(log_density([0.5, length * unit, 2, 0.3]) for length in (0.1, 0.15, 1.5, 2))

    def in_errors(z):
        return log_density(theta + z * errors)

    assert_allclose(approx_fprime(np.zeros(4), in_errors, 1e-4, centered=True), 0, atol=1e-5)
    assert_allclose(np.linalg.inv(-approx_hess(np.zeros(4), in_errors, 1e-3)).diagonal(), 1, rtol=1e-3)


@pytest.mark.parametrize("name", FORMS)
def test_a_sum_over_normal_rows_needs_only_their_moments(name):
    function = function_of(FORMS[name])
    assert (function._shorter is not None) == (name in ("a shared mean", "a fixed mean"))
    for short, whole in zip(*(function.total(THETA, 2, None, w) for w in (None, np.ones(function.size))), strict=True):
        assert_allclose(short, whole, rtol=1e-10, atol=1e-10)


def test_a_matrix_of_centres_starts_at_the_clusters_and_not_with_equal_rows():
    random = np.random.default_rng(0)
    centres = np.array([[-3.0, 2.0], [0.0, -4.0], [5.0, 3.0]])
    y = centres[random.integers(3, size=150)] + 0.5 * random.normal(size=(150, 2))
    with pm.Model() as model:
        means, sigma = pm.Flat("means", shape=(3, 2)), pm.HalfFlat("sigma")
        pm.Mixture(
            "y", np.ones(3) / 3, [pm.MvNormal.dist(means[k], sigma**2 * np.eye(2)) for k in range(3)], observed=y
        )
    target = target_of(problem_of(model))
    start = usable_start(TransformedDensity(target.density, target.transform), np.zeros(7), random)
    assert_allclose(sorted(start[:6].reshape(3, 2).tolist()), centres, atol=0.3)
