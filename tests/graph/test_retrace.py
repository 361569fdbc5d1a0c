"""A trace that is used again must give each data set the density that a trace of its own gives."""

import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor import scan

import mapfit
from mapfit.graph.tracing import retrace
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.density import _density, density_of
from mapfit.model.new_data import with_values
from mapfit.model.problem import problem_of

ROWS = 12
MODELS = {
    "normal": lambda a, b, x, w, g, y: pm.Normal("y", a + b[0] * x, pm.Flat("s"), observed=y),
    "weighted": lambda a, b, x, w, g, y: pm.Normal("y", a + b[0] * x, pm.HalfFlat("s") / w, observed=y),
    "poisson": lambda a, b, x, w, g, y: pm.Poisson("y", w * pt.exp(a + b[g] * x), observed=y),
    "rate": lambda a, b, x, w, g, y: pm.Poisson("y", a * x, observed=y),
    "matrix": lambda a, b, x, w, g, y: pm.Bernoulli("y", logit_p=pt.stack([x, w, x * w], 1) @ b, observed=y),
    "two designs": lambda a, b, x, w, g, y: pm.Normal(
        "y",
        pt.stack([x, x, w], 1) @ b,
        pt.exp((w[:, None] * np.array([0.1, 0.2, 0.3])) @ b + (x[:3] @ b) * a),
        observed=y,
    ),
    "centred": lambda a, b, x, w, g, y: pm.Gamma("y", 2, pt.exp(a * (x - x.mean()) + b[0]), observed=y),
    "support": lambda a, b, x, w, g, y: pm.Uniform("y", -5, a + 9, observed=y),
    "stages": lambda a, b, x, w, g, y: pm.Normal("y", pt.exp(a * x) / pt.exp(a * x).sum() + w, observed=y),
    "masked": lambda a, b, x, w, g, y: pm.Normal("y", a + x[w > 0].sum() * b[1] + (a * x)[w > 1].sum(), observed=y),
    "powers": lambda a, b, x, w, g, y: pm.Normal("y", a * w ** g[0] + b[0] * w ** g[1], observed=y),
    "scan": lambda a, b, x, w, g, y: pm.Normal(
        "y",
        scan(lambda e, w, s, b: b[0] * s + b[1] * e * w, [y - a * x, w], [a * w[0]], [b], return_updates=False),
        observed=y,
    ),
    "scan of series": lambda a, b, x, w, g, y: pm.Normal(
        "y", scan(lambda g, w, a: (a * w + pt.arange(g + 1)).sum(), [g, w], None, [a], return_updates=False), observed=y
    ),
    "cancelled": lambda a, b, x, w, g, y: pm.Normal("y", b[0] * ((a + w) - a).sum() + a, observed=y),
    "censored": lambda a, b, x, w, g, y: pm.Censored("y", pm.Normal.dist(a + b[0] * x), None, w + 2, observed=y),
}


def column(random):
    """Values of each kind that a trace tells apart."""
    kind = random.integers(10)
    values = random.integers(2, size=ROWS).astype(float) if kind < 5 else random.integers(1, 4, ROWS).astype(float)
    if kind in (0, 5):
        values[:] = values[0]
    if kind == 6:
        values *= random.choice([-1, 1], random.choice([1, ROWS]))
    if kind == 7:
        values[random.integers(ROWS)] = random.choice([np.nan, np.inf, 0.5, -1])
    return values


def outcome(build, problem, theta):
    try:
        density = build(problem)
    except mapfit.ModelError as refusal:
        return str(refusal)
    with np.errstate(all="ignore"):
        numbers = density.evaluate(theta, 2)
    bounds = density.bounds
    facts = [bounds.lower, bounds.upper, bounds.set_by_data, density.rows.used, len(density.constraints)]
    return np.concatenate([np.ravel(x) for x in (*numbers, *facts)])


def traced_afresh(problem):
    folder = problem.folder()
    return _density(problem, folder, partial(trace, folder))


@pytest.mark.parametrize("name", MODELS)
def test_against_a_trace_of_its_own(name, monkeypatch):
    random = np.random.default_rng(list(MODELS).index(name))
    data = {"x": np.arange(1.0, ROWS + 1), "w": np.ones(ROWS), "g": np.arange(ROWS) % 3, "values": np.ones(ROWS)}
    with pm.Model() as model:
        MODELS[name](pm.Flat("a"), pm.Flat("b", shape=3), *(pm.Data(key, value) for key, value in data.items()))
    first = problem_of(model)
    density = density_of(first)
    recorded = []
    monkeypatch.setattr(
        retrace._Recorder, "trace", lambda *a, own=retrace._Recorder.trace: recorded.append(1) or own(*a)
    )
    reused = 0
    for _ in range(120):
        key = random.choice(list(data), p=[0.15, 0.15, 0.1, 0.6])
        new = random.integers(3, size=ROWS) if key == "g" else column(random)
        problem = with_values(first, {key: random.permutation(data[key]) if random.random() < 0.4 else new})
        theta = random.uniform(0.2, 1, first.layout.size)
        recorded.clear()
        found = outcome(density.on, problem, theta)
        was_reused = not recorded
        from_template = outcome(density_of, problem, theta)
        expected = outcome(traced_afresh, problem, theta)
        if isinstance(expected, str):
            assert found == from_template == expected
        else:
            np.testing.assert_allclose([found, from_template], [expected, expected], 1e-13, 1e-13)
            reused += was_reused
            first, data[key] = problem, problem.data[first.structure.named[key]]
    assert reused > 10


def test_predictions_from_an_array_that_keeps_changing():
    random = np.random.default_rng(0)
    X, groups = random.normal(size=(ROWS, 2)), np.arange(ROWS) % 2
    with pm.Model():
        eta = pm.Data("X", X) @ pm.Flat("b", shape=2) + pm.Flat("a", shape=2)[pm.Data("g", groups)]
        pm.Poisson("y", pt.exp(eta), observed=random.poisson(5, ROWS))
        fit = mapfit.fit()
    new = {"X": X.copy(), "g": groups.copy()}
    for _ in range(40):
        new["X"][:, random.integers(2)] = np.minimum(column(random), 3)
        if random.random() < 0.3:
            new["g"][:] = random.integers(2, size=random.choice([1, ROWS]))
        design = np.column_stack([new["X"], np.eye(2)[new["g"]]])
        mean = np.exp(design @ fit.params)
        errors = mean * np.sqrt(((design @ fit.cov_params().to_numpy()) * design).sum(axis=1))
        np.testing.assert_allclose(fit.predict(new)[["estimate", "std_error"]].T, [mean, errors], 1e-10)


def regression(y):
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Flat("a") + pm.Flat("b") * np.linspace(-2, 2, len(y)), observed=y)
    return model


def test_refits_on_threads_against_new_fits():
    random = np.random.default_rng(0)
    responses = (random.random((24, 6)) < [0.1, 0.2, 0.5, 0.5, 0.8, 0.9]).astype(int)
    responses[[3, 9]] = [[0], [1]]
    fit = mapfit.fit(regression([0, 1, 0, 1, 0, 1]))
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(2) as pool:
        refits = list(pool.map(lambda y: fit.refit({"y": y}), responses))
        fits = [mapfit.fit(regression(y)) for y in responses]
    assert 4 < sum(one.converged for one in fits) < 20
    for refit, fresh in zip(refits, fits, strict=True):
        assert refit.converged == fresh.converged
        np.testing.assert_allclose(refit.bse, fresh.bse, 1e-6)
        np.testing.assert_allclose(refit.llf, fresh.llf, atol=1e-4)


def test_models_of_one_form_share_a_trace_and_no_data(monkeypatch):
    random = np.random.default_rng(0)
    traces = []
    monkeypatch.setattr(retrace, "trace", lambda *a: traces.append(1) or trace(*a))
    for _ in range(8):
        X, y = random.normal(size=(ROWS, 3)), random.normal(size=ROWS)
        with pm.Model():
            pm.Normal("shared form", X @ pm.Flat("b", shape=3), pm.HalfFlat("s"), observed=y)
            fit = mapfit.fit()
        np.testing.assert_allclose(fit.params[:3], np.linalg.lstsq(X, y)[0], 1e-8)
        copies = [weakref.ref(value) for value in fit._estimate.target.problem.data.values() if value.size >= ROWS]
        del fit
        gc.collect()
        assert [copy() for copy in copies] == [None, None]
    assert len(traces) == 2


def test_a_record_goes_with_its_fit():
    fit = mapfit.fit(regression([0, 1, 0, 1, 0, 1]))
    refit = fit.refit({"y": [1, 0, 0, 1, 0, 1]})
    record = weakref.ref(refit._estimate.target.full.for_terms._subject_and_record[1])
    del fit, refit
    gc.collect()
    assert record() is None
