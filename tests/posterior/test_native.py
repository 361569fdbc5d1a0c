"""The sampler's density in machine code, against the same one in NumPy."""

import _thread
import ctypes
import threading
import time

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import sparse, special

import mapfit
from mapfit.compat.strided_loops import StridedLoop
from mapfit.graph.backends.recording import Call, Vector, called, times
from mapfit.graph.backends.routines import compiled, in_python
from mapfit.hessian.density import density_of
from mapfit.model.problem import problem_of
from mapfit.posterior import sample as sampling
from mapfit.posterior.nuts import Settings, Tuning, run_chains
from mapfit.posterior.whitening import Whitened, native_density
from tests.estimate.test_effort import interruptible  # noqa: F401
from tests.hessian.random_graphs import grown
from tests.posterior.support import binomial, schools


@np.errstate(all="ignore")
def assert_agrees(density, near, points):
    routine = native_density(density, near)
    for theta, value, gradient in zip(points, *routine.at_rows(points), strict=True):
        expected = density.evaluate(theta, 1)
        if not np.isfinite(expected.value):
            assert not np.isfinite(value)
        elif expected.finite:
            assert value == pytest.approx(expected.value, rel=1e-8)
            np.testing.assert_allclose(gradient, expected.gradient, 1e-7, 1e-9 * np.abs(expected.gradient).max())
    return routine


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 150), marks=pytest.mark.slow)])
def test_random_graphs(seeds):
    native = 0
    for seed in seeds:
        with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"), np.errstate(all="ignore"):
            model, point, *_ = grown(seed)
            density = density_of(problem_of(model, ())).likelihood
        points = np.vstack([point, np.random.default_rng(seed).uniform(-2, 2, (8, len(point)))])
        native += assert_agrees(density, point, points).native
    assert native > len(seeds) / 2


@pytest.mark.parametrize(("shape", "axis"), [((3, 70), 1), ((70, 3), 0), ((80, 70), 1), ((70, 80), 0)])
def test_maxima_along_a_long_axis(shape, axis):
    random = np.random.default_rng(0)
    with pm.Model() as model:
        x = pt.sin(random.normal(size=(*shape, 3)) @ pm.Flat("b", shape=3)) * pm.Flat("c")
        mean = x.max(axis) + pt.logsumexp(9 * x, axis)
        pm.Normal("y", mean, 1, observed=random.normal(size=shape[1 - axis]))
    points = random.normal(size=(4, 4))
    assert assert_agrees(density_of(problem_of(model, ())).likelihood, points[0], points).native


def garch(random):
    y = random.normal(size=80) * np.repeat([0.5, 2, 0.7, 1.5], 20)
    pm.GARCH11("y", pm.HalfNormal("omega"), pm.Uniform("alpha", 0, 1), pm.Uniform("beta", 0, 1), 1.0, observed=y)


def dose_of_zero(random):
    dose = np.repeat([0.0, 1, 2, 4, 8], 4)
    power = (dose / pm.LogNormal("half", 1, 0.3)) ** pm.LogNormal("hill", 0, 0.3)
    pm.Normal("y", power / (1 + power), 0.1, observed=random.normal(dose / (dose + 3), 0.1))


def two_modes(random):
    pm.Normal("y", pm.Normal("mu", 0.3, 2) ** 2, pm.HalfNormal("sigma"), observed=random.normal(4, 1, 12))


def ordered_mixture(random):
    mu = pm.Normal("mu", 0, 5, shape=3, transform=pm.distributions.transforms.ordered, initval=[-4, 0, 4])
    y = random.normal(np.repeat([-4, 0, 4], 20))
    pm.NormalMixture("y", pm.Dirichlet("w", np.full(3, 2.0)), mu, sigma=1, observed=y)


def long_simplex(random):
    counts = random.poisson(2, 12)
    pm.Multinomial("y", counts.sum(), pm.Dirichlet("p", np.full(12, 2.0)), observed=counts)


def identity_link(random):
    mean = pm.Flat("a", initval=3) + pm.Flat("b") * np.array([-1, 0, 1])
    pm.Poisson("y", mean, observed=[0, 2, 3 + random.poisson(2)])


def nested_effects(random):
    top = pm.Normal("top", pm.Flat("mu"), pm.HalfNormal("tau"), shape=6)
    inner = pm.Normal("inner", top[np.arange(24) // 4], pm.HalfNormal("omega"), shape=24)
    truth = np.repeat(random.normal(size=6), 20) + np.repeat(random.normal(0, 0.5, 24), 5)
    y = random.negative_binomial(5, 5 / (5 + np.exp(2 + truth)))
    pm.NegativeBinomial("y", mu=pt.exp(inner[np.arange(120) // 5]), alpha=pm.Gamma("alpha", 5, 1), observed=y)


def walk(random):
    level = pm.GaussianRandomWalk("level", sigma=pm.HalfNormal("step"), init_dist=pm.Normal.dist(), shape=300)
    pm.Normal("y", 0, pt.exp(level), observed=random.normal(0, np.exp(np.cumsum(random.normal(0, 0.2, 300)))))


@pytest.mark.filterwarnings("ignore::mapfit.FitWarning")
@pytest.mark.parametrize(
    "declare", [garch, dose_of_zero, two_modes, ordered_mixture, long_simplex, identity_link, nested_effects, walk]
)
def test_the_density_in_the_samplers_coordinates(declare, monkeypatch):
    runs = []

    def noting(posterior, *args):
        runs.append(posterior)
        return run_chains(posterior, *args)

    monkeypatch.setattr(sampling, "run_chains", noting)
    random = np.random.default_rng(0)
    with pm.Model() as model:
        declare(random)
    theta = mapfit.fit(model, mcmc={"draws": 10, "chains": 1}, random_seed=0).idata.posterior
    posterior = runs[-1]
    assert posterior.log_density.native
    for z, direction in random.normal(0, 0.7, (5, 2, posterior.size)):
        value, gradient = posterior.log_density(z)
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(np.hstack([value, gradient]), np.hstack(posterior.formula(z)), 1e-8, 1e-8)
        ahead, behind = (posterior.log_density(z + step * direction)[0] for step in (1e-5, -1e-5))
        assert gradient @ direction == pytest.approx((ahead - behind) / 2e-5, rel=1e-4, abs=1e-4)

    problem = problem_of(model, ())
    points = np.hstack([theta[name].values.reshape(10, -1) for name in problem.layout.columns])
    assert assert_agrees(density_of(problem), points[0], points).native


@pytest.mark.parametrize("size", [9, 30])
def test_a_cholesky_factor_is_recorded(size):
    random = np.random.default_rng(size)
    distances = np.abs(np.subtract.outer(*[random.uniform(0, 5, size)] * 2))
    with pm.Model() as model:
        factor = pt.linalg.cholesky(pt.exp(-distances * pm.HalfNormal("rate")) + pm.Normal("jitter") * np.eye(size))
        pm.Poisson("y", pt.exp(factor @ pm.Normal("v", shape=size)), observed=random.poisson(2, size))
    points = random.uniform(0.1, 1, (5, size + 2))
    points[-1, 1] = -2.0  # no factor exists
    assert assert_agrees(density_of(problem_of(model, ())), points[0], points).native


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8, 67])
def test_each_recorded_operation(size):
    random = np.random.default_rng(size)
    dense = random.normal(size=(size + 1, size))
    scattered = sparse.random_array((size, size), density=0.3, rng=random).tocsr()
    index = random.integers(size, size=2 * size)

    def function(x):
        y = np.zeros(size, like=x)
        before = y.copy()
        np.add.at(y, index, np.exp(x[index]))
        y[::2] = special.gammaln(3 + x[0]) * x[::2]
        y[1:] += np.where(x > 0, x, np.sqrt(np.abs(x)))[:-1]
        y += times(scattered, y) + (dense @ x) @ dense
        return y.max() + x @ y, np.concatenate([y, before, x[1:] / y.sum()])

    routine = compiled(function, size, [(), (3 * size - 1,)])
    assert routine.native
    for x in random.normal(size=(5, size)):
        np.testing.assert_allclose(np.hstack(routine(x)), np.hstack(function(x)), 1e-10, 1e-12)


def test_an_error_in_python_comes_through_the_chains():
    def log_density(z):
        if z[0] > 1:
            raise ZeroDivisionError("in the model")
        return -z @ z / 2, -z

    posterior = Whitened(2, log_density, lambda z: z)
    assert not posterior.log_density.native
    with pytest.raises(ZeroDivisionError, match="in the model"):
        run_chains(posterior, Settings(), Tuning(100, 0.8), 0.5, np.random.default_rng(0), None)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("native", [True, False])
def test_an_interrupt_stops_the_chains(native):
    def log_density(z):
        return -(z @ z if native else float(z @ z)) / 2, -z

    posterior = Whitened(2, log_density, lambda z: z)
    assert posterior.log_density.native == native
    running = threading.Event()

    def interrupt(draws):
        if draws and not running.is_set():
            running.set()
            _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt):
        run_chains(posterior, Settings(10**6), Tuning(100, 0.8), 0.5, np.random.default_rng(0), interrupt)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.03


@pytest.mark.usefixtures("interruptible")
def test_an_interrupt_in_machine_code_comes_through_a_call_back():
    ctrl_c = StridedLoop(ctypes.cast(ctypes.pythonapi.PyErr_SetInterrupt, ctypes.c_void_p).value)
    quiet = in_python(lambda x: (0.0,), 1, [()])
    routine = compiled(lambda x: quiet(Vector(called(1, Call(ctrl_c, [0])), (1,))), 1, [()])
    with pytest.raises(KeyboardInterrupt):
        routine(np.ones(1))


@pytest.mark.usefixtures("interruptible")
def test_an_interrupt_does_not_wait_for_the_end_of_a_draw():
    calls = []

    def log_density(z):
        calls.append(float(z[0]))
        if len(calls) >= 1000:
            if len(calls) == 1000:
                _thread.interrupt_main()
            time.sleep(0.02)
        return -z @ z / 2, -z

    posterior = Whitened(20, log_density, lambda z: z)
    with pytest.raises(KeyboardInterrupt):  # at such a rate of acceptance, a draw takes hundreds of steps
        run_chains(posterior, Settings(), Tuning(1000, 0.99999), 0.5, np.random.default_rng(0), None)
    assert len(calls) < 1030


@pytest.mark.filterwarnings("ignore::mapfit.FitWarning")
@pytest.mark.parametrize("model", [binomial, schools])
def test_the_draws_do_not_depend_on_the_number_of_cores(model, monkeypatch):
    fit = mapfit.fit(model())
    on_all = fit.sample(100, random_seed=1).idata.posterior
    monkeypatch.setattr("multiprocessing.parent_process", lambda: "a parent")
    assert fit.sample(100, random_seed=1).idata.posterior.equals(on_all)
