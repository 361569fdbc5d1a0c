"""What a fit costs, counted in evaluations rather than seconds, and stopping one."""

import _thread
import signal
import threading
from collections import Counter

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from mapfit.hessian.objective import TransformedDensity
from tests.estimate.support import design, fitted


@pytest.fixture
def passes(monkeypatch):
    """Counts evaluations by their number of rows and their order."""
    counts, evaluate = Counter(), TransformedDensity.evaluate

    def counted(self, x, order, basis=None):
        counts[self.density.terms[-1].function.size, order] += 1
        return evaluate(self, x, order, basis)

    monkeypatch.setattr(TransformedDensity, "evaluate", counted)
    return counts


def long_regression(random, family, rows):
    X = design(random, rows, 5)
    eta, mu = X @ random.normal(0, 0.3, 5), X @ pm.Flat("b", shape=5)
    if family == "poisson":
        pm.Poisson("y", pt.exp(mu), observed=random.poisson(np.exp(eta)))
    else:
        pm.StudentT("y", mu=mu, sigma=pm.HalfFlat("s"), nu=pm.HalfFlat("nu"), observed=eta + random.standard_t(4, rows))


@pytest.mark.parametrize("family", ["poisson", "student"])
def test_a_long_fit_reads_its_data_four_times(random, passes, family):
    with pm.Model():
        long_regression(random, family, 300_000)
        fitted()
    assert {order: count for (rows, order), count in passes.items() if rows == 300_000} == {2: 3, 1: 1}


def test_a_step_is_doubled_only_far_from_the_maximum(passes):
    def value_passes(start):
        passes.clear()
        with pm.Model():
            pm.Poisson("y", pt.exp(pm.Flat("a")), observed=np.arange(20) % 3)
            fit = fitted(initvals={"a": start})
        assert fit.params["a"] == pytest.approx(np.log(0.95))
        return passes[20, 0], passes[20, 2]

    assert value_passes(1.5)[0] == 0
    assert value_passes(30.0)[1] < 15  # where Newton's own steps are each one unit long


def test_a_wide_fit_needs_no_eigenvalues(random, monkeypatch):
    sizes, eigh = [0], np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: sizes.append(len(matrix)) or eigh(matrix))
    group = np.arange(9000) % 300
    y = random.poisson(np.exp(random.normal(3, 1, 300))[group] * random.gamma(2, 0.5, 9000))
    with pm.Model():
        pm.NegativeBinomial("y", mu=pt.exp(pm.Flat("a", shape=300)[group]), alpha=pm.HalfFlat("alpha"), observed=y)
        fitted()
    assert max(sizes) < 50


@pytest.fixture
def interruptible():
    """A process that a shell starts in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("after", [1, 10, 20])
def test_an_interrupt_stops_the_fit_and_leaves_it_repeatable(random, monkeypatch, after):
    with pm.Model():
        long_regression(random, "student", 100_000)
        expected, threads = fitted(), set(threading.enumerate())
        calls, evaluate = [], TransformedDensity.evaluate

        def interrupted(self, x, order, basis=None):
            calls.append(order)
            if len(calls) == after:
                _thread.interrupt_main()
            return evaluate(self, x, order, basis)

        monkeypatch.setattr(TransformedDensity, "evaluate", interrupted)
        with pytest.raises(KeyboardInterrupt):
            fitted()
        assert len(calls) == after
        assert set(threading.enumerate()) <= threads
        assert fitted().params.equals(expected.params)
