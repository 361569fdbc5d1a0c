"""Native loops, against NumPy's back end and against differences."""

import math
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from llvmlite.binding.targets import FeatureMap
from numpy.testing import assert_allclose
from scipy import optimize, stats
from threadpoolctl import threadpool_limits

import mapfit
from mapfit.compat import llvm
from mapfit.graph.backends import interleaved, native
from mapfit.graph.backends.native import Access, Loop
from mapfit.graph.backends.numpy import generate
from mapfit.graph.backends.tensor_ops import as_function
from mapfit.graph.expression.algebra import FUNCTIONS
from mapfit.graph.expression.derivatives import placeholders
from mapfit.graph.expression.node import node
from mapfit.graph.rewrite import open_wrapped
from mapfit.graph.tracing.folding import Folder
from mapfit.graph.tracing.trace import trace
from mapfit.hessian import recurrence
from mapfit.hessian.feedback import compounds
from mapfit.hessian.function import Function
from mapfit.hessian.recurrence import Recurrence

N = 60
random = np.random.default_rng(0)
Y, PAIRS, COUNTS = random.normal(size=N), random.normal(size=(N, 2)), random.poisson(3, N)
GAPS = np.where(random.random(N) < 0.2, np.nan, Y)
THETA = np.array([0.3, 0.5, 0.7, 1.1])

POINTS = np.array([-np.inf, -800, -40, -2.5, -1, -1e-9, 0, 1e-9, 0.5, 1, 3, 60, 800, 1e9, np.inf, np.nan])
N_ARGUMENTS = dict.fromkeys(("pow", "less", "less_equal", "equal", "and", "or", "minimum", "maximum", "log_rising"), 2)
N_ARGUMENTS |= {"switch": 3, "logsumexp": 3}
NOT_NATIVE = {"dot", "all", "log_gammainc", "log_gammaincc", "log_betainc"}


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - NOT_NATIVE))
def test_both_back_ends_give_each_function_the_same_values(name):
    slots = placeholders(N_ARGUMENTS.get(name, 1))
    orders = (0, 1, 2) if name in ("log_gamma", "log_rising") else (None,)
    kernel = generate(slots, tuple(node(name, slots, order) for order in orders))
    # Long, since NumPy has other formulas for short arrays.
    arguments = np.random.default_rng(0).choice(POINTS, (len(slots), 1000))
    memory = np.vstack([arguments, np.zeros((len(orders), 1000))])
    accesses = [Access(0, place, 1, False) for place in range(len(memory))]
    loop = Loop(kernel, accesses[: len(slots)], accesses[len(slots) :], backward=False)
    loop.run(1000, 1000 * np.arange(len(memory)), [memory])
    with np.errstate(all="ignore"):
        assert_allclose(memory[len(slots) :], kernel(*arguments), rtol=1e-12, atol=1e-20)


def scan(step, sequences, initial, constants, **keywords):
    sequences = list(map(pt.as_tensor, sequences))
    return pytensor.scan(step, sequences, initial, constants, return_updates=False, **keywords)


def volatility(t):
    return scan(lambda y, s, t: pt.sqrt(t[0] + t[1] * y**2 + t[2] * s**2), [Y], [t[3]], [t])


def two_lags_and_a_moving_sequence(t):
    start = {"initial": t[1:], "taps": [-3, -1]}
    return scan(lambda x, u, v, a: pt.tanh(a * u) - a**2 * pt.sin(v) + x, [pt.exp(t[0] * Y)], [start], [t[0]])


def hidden_states(t, moves=None):
    moves = pt.special.log_softmax(pt.outer(t[:3], t[1:]), axis=1) if moves is None else moves
    emissions = -((Y[:, None] - t[:3]) ** 2) / t[3]
    start = pt.log(t[:3])
    return scan(lambda e, last, moves: e + pt.logsumexp(last[:, None] + moves, axis=0), [emissions], [start], [moves])


def forbidden_moves(t):
    return hidden_states(t, pt.log(np.triu(np.ones((3, 3)))) - t[0])


def kalman(solve, log_determinant):
    def build(t):
        moves = np.array([[1.0, 1.0], [0.0, 0.5]])

        def step(y, mean, spread, noise, error):
            total = spread + error
            gain = solve(total, spread).T
            density = log_determinant(total) + (y - mean) @ solve(total, y - mean)
            after = moves @ (spread - gain @ total @ gain.T) @ moves.T + noise
            return moves @ (mean + gain @ (y - mean)), (after + after.T) / 2, density

        error = t[2] * np.array([[1.0, 3.0], [3.0, 20.0]])  # its rows must be exchanged
        return scan(step, [PAIRS], [t[2:], pt.eye(2), None], [pt.diag(t[:2]), error])[2]

    return build


def missing_values(t):
    return scan(lambda y, s, t: pt.switch(pt.isnan(y), t[0] * s, t[1] * s + pt.exp(t[2] * y)), [GAPS], [t[3]], [t])


def a_branch_with_no_value(t):
    return scan(lambda y, s, t: pt.switch(s > 0, t[0] * pt.sqrt(s), t[1] * s) + t[2] * y, [Y], [t[3]], [t])


def densities_within_the_step(t):
    def step(y, positive, mean, t):
        logp = pm.logp(pm.NegativeBinomial.dist(mu=mean, alpha=t[3]), y) + pm.logcdf(pm.Normal.dist(t[0]), mean)
        return t[0] + t[1] * mean + t[2] * y * positive, logp

    return scan(step, [COUNTS, Y > 0], [t[0], None], [t])[1]


def a_panel(t):
    mixing = np.random.default_rng(1).normal(size=(10, 10)) / 10
    start = pt.ones(10) * t[0]
    return scan(lambda s, t: pt.sigmoid(mixing @ s + t[1]) + t[2] * (s**2).sum() / 50, [], [start], [t], n_steps=N)


def tables(t):
    def step(season, y, s, t):
        effects = pt.outer(t[:3], t[1:])
        return t[0] * s + effects[season, 1] + effects[:, -season].sum() + pt.interp(y, [-1.0, 0, 0.5, 2], t)

    return scan(step, [COUNTS % 3, Y], [t[3]], [t])


def no_state(t):
    return scan(lambda y, t: pt.erf(y * t[0]) * pt.maximum(t[1] * y, t[2]) ** t[3], [Y], [None], [t])


STEPS = {
    build.__name__: build
    for build in (
        volatility,
        two_lags_and_a_moving_sequence,
        hidden_states,
        forbidden_moves,
        missing_values,
        a_branch_with_no_value,
        densities_within_the_step,
        a_panel,
        tables,
        no_state,
    )
}
STEPS["kalman, solve"] = kalman(pt.linalg.solve, lambda m: pt.log(pt.linalg.det(m)))
STEPS["kalman, inverse"] = kalman(lambda m, b: pt.linalg.inv(m) @ b, lambda m: pt.prod(pt.linalg.slogdet(m)))
STEPS["kalman, definite"] = kalman(lambda m, b: pt.linalg.solve(m, b, assume_a="pos"), pt.trace)
STEPS["kalman, cholesky"] = kalman(lambda m, b: pt.linalg.cho_solve((pt.linalg.cholesky(m), True), b), pt.trace)


def function_of(build):
    t = pt.dvector(shape=(4,))
    (output,) = open_wrapped([build(t)], {})
    return Function(trace(Folder({}, {t: np.arange(4)}, THETA), output, np.zeros(4, bool)))


def is_native(function):
    return any(isinstance(stage, Recurrence) for stage in function.earlier)


def central_differences(function, directions, step=1e-6):
    return np.transpose([function(THETA + step * x) - function(THETA - step * x) for x in directions.T]) / (2 * step)


def assert_close(actual, expected, tolerance):
    assert np.isfinite(expected).all()
    assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("name", STEPS)
def test_both_back_ends_give_a_scan_the_same_values_and_derivatives(name, monkeypatch):
    monkeypatch.setattr(native, "INSTRUCTIONS_PER_CALL", 1000)  # so that each pass is in several stretches
    monkeypatch.setattr(recurrence, "ELEMENTS_PER_STEP", 100)
    ours = function_of(STEPS[name])
    assert is_native(ours)
    t = pt.dvector(shape=(4,))
    in_numpy = as_function([t], [STEPS[name](t).ravel()])
    random = np.random.default_rng(0)
    weights, basis = random.normal(size=ours.size), random.normal(size=(4, 3))
    with np.errstate(all="ignore"), threadpool_limits(1):
        assert_close(ours.values(THETA), in_numpy(THETA)[0], 1e-12)
        jacobian = ours.jacobian(THETA)
        assert_close(jacobian, central_differences(lambda theta: in_numpy(theta)[0], np.eye(4)), 1e-7)
        _, gradient, hessian = ours.total(THETA, 2, basis, weights)
        assert_close(gradient, weights @ jacobian, 1e-12)
        slopes = central_differences(lambda theta: ours.total(theta, 1, None, weights).gradient, basis)
        assert_close(hessian, basis.T @ slopes, 1e-7)


def residuals_of_a_regression(t):
    errors = Y - PAIRS @ t[:2]
    variances = scan(lambda e, v, t: t[2] + t[0] * e**2 + t[1] * v, [errors[:-1]], [t[2] / (1 - t[1])], [t])
    return pm.logp(pm.StudentT.dist(nu=4 * t[3], sigma=pt.sqrt(variances)), errors[1:])


def three_outputs(t):
    start = {"initial": t[:2], "taps": [-2, -1]}
    step = lambda y, u, v, w, t: (t[0] * u + pt.sin(v * w), t[1] * w + y * v / 9, u * y)  # noqa: E731
    first, second, third = scan(step, [Y], [start, t[3], None], [t])
    return pt.tanh((first + third) * second[::-1])


def from_a_missing_value(t):
    step = lambda y, u, v, c: c[0] * pt.switch(pt.isnan(u), y, u) + pt.switch(pt.isnan(c[1]), v, c[1]) / 4  # noqa: E731
    start = {"initial": pt.as_tensor([np.nan, 1.0]), "taps": [-2, -1]}
    return scan(step, [Y], [start], [pt.stack([t[0], np.float64("nan")])]) ** 2


def one_filter_after_another(t):
    errors = scan(lambda y, e, t: y - t[0] * e, [Y], [t[1]], [t])
    variances = scan(lambda e, v, t: t[2] + t[0] * e**2 + t[1] * v, [errors[2:-1]], [errors[1] ** 2], [t])
    return pm.logp(pm.Normal.dist(sigma=pt.sqrt(variances)), errors[3:])


def from_the_end_of_another(t):
    last = volatility(t)[-1]
    return pt.sin(scan(lambda y, s, c, t: t[0] * s + c * y, [Y], [last], [last, t]))


# The ways in which rows can read states.
READERS = {
    "a regression's residuals": residuals_of_a_regression,
    "backwards": lambda t: pt.log(volatility(t))[::-1] * Y,
    "some twice and others never": lambda t: pt.exp(-t[2] * volatility(t)[7 * COUNTS % N]),
    "only the last": lambda t: pt.logsumexp(hidden_states(t)[-1]),
    "differences": lambda t: pt.diff(volatility(t)[::5]) ** 2 / t[1],
    "after a first value": lambda t: pt.log(pt.concatenate([[2.0], t[:1], volatility(t)])),
    "three outputs": three_outputs,
    "one filter after another": one_filter_after_another,
    "from the end of another": from_the_end_of_another,
    "two series side by side": lambda t: volatility(t)[::-2] * missing_values(t)[: N // 2],
    "from a missing value": from_a_missing_value,
    "sums within a step": lambda t: pt.cos(hidden_states(t) @ np.array([0.1, 0.0, -0.2])) + pt.gammaln(COUNTS + t[0]),
    "from a mean and times another": lambda t: (
        pt.log(scan(lambda y, s, t: t[1] * y**2 + t[2] * s, [Y], [((Y - t[0]) ** 2).mean()], [t]))
        * pt.exp(t[3] * t[0] * Y).mean()
    ),
    "a sequence of parameters": lambda t: scan(lambda a, s: a * pt.cos(s), [t[COUNTS % 4]], [np.float64(1)], []),
}
TOO_LONG_TO_FUSE = {"a_panel"}
NEED_ZEROS_KEPT = {"forbidden_moves"}


@pytest.mark.parametrize("name", [*READERS, *(name for name in STEPS if name not in TOO_LONG_TO_FUSE)])
def test_the_fused_loop_and_the_tape_give_the_same_sums(name, monkeypatch):
    monkeypatch.setattr(interleaved, "INSTRUCTIONS_PER_CALL", 5000)  # so that each pass is in several stretches
    monkeypatch.setattr(recurrence, "ELEMENTS_PER_STEP", 100)
    build = (STEPS | READERS)[name]
    ours = function_of(build)
    on_the_tape = function_of(build)
    on_the_tape._fused = None
    if name not in NEED_ZEROS_KEPT:
        monkeypatch.setattr(ours, "tape", None)
    random = np.random.default_rng(0)
    thetas = THETA * random.uniform(0.9, 1.1, (11, 4))
    with np.errstate(all="ignore"):
        for weights, basis in ((None, None), (random.normal(size=ours.size), random.normal(size=(4, 3)))):
            for order in range(3):
                sums = (function.total(THETA, order, basis, weights)[: order + 1] for function in (ours, on_the_tape))
                for actual, expected in zip(*sums, strict=True):
                    assert_close(actual, expected, 1e-11)
            assert_close(ours.totals(thetas, weights), on_the_tape.totals(thetas, weights), 1e-11)


@pytest.mark.parametrize("count", range(1, 7))
def test_a_fused_hessian_has_every_pair_of_any_number_of_parameters(count, monkeypatch):
    random = np.random.default_rng(count)
    t, theta = pt.dvector(shape=(count,)), random.uniform(0.2, 0.6, count)
    mixes = random.uniform(0.1, 0.3, (3, count))
    first = pt.exp(Y * (mixes[0] @ t)).mean()
    states = scan(lambda y, s, gain: pt.sin(s * gain + y), [Y], [first], [mixes[1] @ t])
    (output,) = open_wrapped([pt.exp(states * (mixes[2] @ t))], {})
    ours, on_the_tape = (
        Function(trace(Folder({}, {t: np.arange(count)}, theta), output, np.zeros(count, bool))) for _ in range(2)
    )
    on_the_tape._fused = None
    monkeypatch.setattr(ours, "tape", None)
    for order, basis in ((1, None), (2, None), (2, np.eye(count)[:, -1:])):
        sums = (function.total(theta, order, basis)[: order + 1] for function in (ours, on_the_tape))
        for actual, expected in zip(*sums, strict=True):
            assert_close(actual, expected, 1e-11)


@np.errstate(all="ignore")
def test_a_factor_of_zero_absorbs_the_logarithm_of_a_state_of_zero():
    def build(t):
        return COUNTS * pt.log(scan(lambda y, t: y * t[1], [1.0 * COUNTS], [None], [t]))

    function = function_of(build)
    expected = np.sum(COUNTS * np.log(np.maximum(COUNTS, 1) / 2))
    assert_allclose([function.total(THETA, 0).value, *function.totals(THETA[None], None)], expected)


@pytest.mark.parametrize("name", ["volatility", "hidden_states"])
def test_a_processor_with_no_extensions_gives_the_same_sums(name, monkeypatch):
    def sums():
        for cached in (llvm.machine_code, llvm.vector_function, interleaved.compiled):
            cached.cache_clear()
        function = function_of(STEPS[name])
        return *function.total(THETA, 2), function.totals(THETA[None], None)

    with monkeypatch.context() as patch:
        patch.setattr("llvmlite.binding.get_host_cpu_name", lambda: "generic")
        patch.setattr("llvmlite.binding.get_host_cpu_features", FeatureMap)
        plain = sums()
    for actual, expected in zip(plain, sums(), strict=True):
        assert_close(actual, expected, 1e-12)


@np.errstate(all="ignore")
def test_a_root_of_a_negative_number_spoils_the_later_states_of_a_fused_loop():
    def build(t):
        return scan(lambda x, s, t: pt.sqrt(x + t[0] * s**2), [np.where(np.arange(N) == 9, -1.0, 1.0)], [-t[1]], [t])[
            -1
        ]

    function = function_of(build)
    assert np.isnan(function.total(THETA, 0).value)
    assert function.total(THETA + np.eye(4)[0] * 0.4, 0).value == pytest.approx(np.sqrt(1 / 0.3))


@pytest.mark.parametrize("mask", [*np.eye(4, dtype=bool), np.array([True, False, False, True])])
def test_a_recurrence_compounds_the_parameters_in_which_its_states_are_not_linear(mask):
    def step(y, mean, spread, t):
        gain = spread / (spread + 1)
        return t[1] * mean + t[0] + gain * (y - mean), gain + t[2]

    function = function_of(lambda t: scan(step, [Y], [t[3], np.float64(1)], [t])[0])
    before, here, after = (function.values(THETA + move * mask) for move in (-0.1, 0, 0.1))
    assert any(compounds(stage, mask) for stage in function.earlier) != np.allclose(before + after, 2 * here)


def test_a_long_fused_sum_keeps_its_digits():
    values = np.random.default_rng(0).uniform(1, 2, 200_000)
    function = function_of(lambda t: scan(lambda y, t: y * t[1], [values], [None], [t]))
    assert function.total(THETA, 0).value == function.totals(THETA[None], None)[0] == math.fsum(values / 2)


def test_a_mean_of_the_states_takes_memory_in_proportion_to_their_number():
    values = np.random.default_rng(0).normal(size=5000)

    def build(t):
        states = scan(lambda y, t: y * t[1], [values], [None], [t])
        return (states - states.mean()) ** 2

    function = function_of(build)
    tracemalloc.start()
    total = function.total(THETA, 0).value
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == pytest.approx(len(values) * np.var(values * THETA[1]))
    assert peak < 100 * values.nbytes


def test_a_failed_check_spoils_the_steps_from_there_on():
    def build(t):
        return scan(lambda y, s, t: s + pm.logp(pm.Normal.dist(0, t[0] + y), 0.0), [Y + 1], [t[1]], [t])

    function = function_of(build)
    assert is_native(function)
    with np.errstate(all="ignore"):
        assert np.array_equal(np.isfinite(function.values(THETA)), np.minimum.accumulate(THETA[0] + Y + 1) > 0)


def test_a_step_with_no_native_form_runs_in_numpy():
    function = function_of(lambda t: scan(lambda s, t: pt.gammainc(t[0], s) + t[1], [], [t[2]], [t], n_steps=N))
    assert not is_native(function)
    last = function.values(THETA)[-1]
    assert last == pytest.approx(stats.gamma.cdf(last, THETA[0]) + THETA[1])


def test_a_step_whose_shapes_change_runs_in_numpy():
    lengths = COUNTS % 4
    function = function_of(lambda t: scan(lambda n, s, t: s + t[:n].sum(), [lengths], [t[0]], [t]))
    expected = np.cumsum(np.arange(4) < lengths[:, None], axis=0) + np.eye(4)[0]
    assert_allclose(function.values(THETA), expected @ THETA)
    assert_allclose(function.jacobian(THETA), expected, atol=1e-8)


def test_a_garch_fit_is_the_maximum_of_a_plain_loop_and_pickles():
    random, y, variance = np.random.default_rng(0), np.zeros(400), 1.0
    for t in range(400):
        y[t] = np.sqrt(variance) * random.normal()
        variance = 0.3 + 0.3 * y[t] ** 2 + 0.45 * variance

    def loss(theta):
        variance, total = 1.0, 0.0
        for value in y:
            total += np.log(2 * np.pi * variance) + value**2 / variance
            variance = theta @ [1, value**2, variance]
        return total / 2

    with pm.Model():
        pm.GARCH11("y", *(pm.Uniform(name, 0, 1) for name in ("omega", "alpha", "beta")), 1.0, observed=y)
        fit = pickle.loads(pickle.dumps(mapfit.fit()))
    best = optimize.minimize(loss, [0.3, 0.3, 0.45], bounds=[(0.01, 1)] * 3, tol=1e-12)
    assert_allclose(fit.params, best.x, rtol=1e-4)
    assert fit.llf == pytest.approx(-best.fun)
    assert fit.llf_obs.sum() == pytest.approx(fit.llf)


@pytest.mark.slow
def test_a_model_with_no_loop_does_not_load_llvm():
    program = """
import sys, pymc as pm, mapfit
with pm.Model():
    pm.Normal("y", pm.Flat("mu"), 1, observed=[1.0, 2.0])
    before = set(sys.modules)
    mapfit.fit()
assert "llvmlite" not in set(sys.modules) - before
"""
    subprocess.run([sys.executable, "-c", program], check=True)
