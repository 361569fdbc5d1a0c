"""The row evaluator: its requests against closed forms, and the seams around it."""

import ast
from pathlib import Path

import numpy as np
import pymc as pm
import pytest

import mapfit
from mapfit.graph.backends.numpy import NUMPY
from mapfit.hessian import rows
from mapfit.hessian.recorded import native_total
from mapfit.hessian.rows import Rows
from mapfit.numerics import threads
from mapfit.numerics.differences import first_derivative

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(90, 2))
GROUP = np.arange(90) % 9
COUNTS = RANDOM.poisson(np.exp(0.5 + RANDOM.normal(0, 0.7, 9)[GROUP]))
THETA = np.array([0.3, -0.2])


def poisson_term():
    with pm.Model():
        pm.Poisson("y", pm.math.exp(X @ pm.Flat("b", shape=2)), observed=COUNTS)
        (term,) = mapfit.fit(progressbar=False)._estimate.target.density.terms
    return term.function


def in_blocks_on_threads(monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_ROWS", 16)
    monkeypatch.setattr(threads, "SECONDS_WORTH_THREADS", 0.0)


@pytest.mark.parametrize("blocks", [False, True])
def test_every_request_has_the_closed_form_of_a_poisson_regression(blocks, monkeypatch):
    if blocks:
        in_blocks_on_threads(monkeypatch)
    function = poisson_term()
    mean = np.exp(X @ THETA)
    weights = np.linspace(0.5, 2, 90)
    factors = np.cos(np.arange(90.0))

    per_row = function.per_row(THETA, ((0,), (0, 0), (0, 0, 0)))
    np.testing.assert_allclose(list(per_row.values()), [COUNTS - mean, -mean, -mean])
    total = function.total(THETA, 2, weights=weights)
    np.testing.assert_allclose(total.gradient, X.T @ (weights * (COUNTS - mean)))
    np.testing.assert_allclose(total.hessian, -(X.T * weights * mean) @ X)
    contracted = function.contracted_gradient(THETA, {(): 2.0, (0, 0): factors}, weights)
    np.testing.assert_allclose(contracted, X.T @ (weights * (2 * (COUNTS - mean) - factors * mean)))
    second = np.concatenate([block for _, block in function.jacobian_blocks(THETA, of=(0,))])
    np.testing.assert_allclose(second, -mean[:, None] * X)
    np.testing.assert_allclose(np.hstack(native_total([(function, weights)], THETA)(THETA)), np.hstack(total[:2]))


def test_a_back_end_is_asked_for_every_kernel():
    class Doubling:
        def compile(self, inputs, outputs, keep_zeros=None):
            compiled = NUMPY.compile(inputs, outputs, keep_zeros)
            return lambda *values: tuple(2 * output for output in compiled(*values))

    function = poisson_term()
    doubled = Rows(function.program[-1], Doubling())
    np.testing.assert_allclose(doubled.values(function.tape(THETA)), 2 * function.values(THETA))


def mixed_fit(form, **options):
    with pm.Model():
        centre, scale = pm.Flat("centre"), pm.HalfFlat("scale")
        if form == "centred":
            effects = pm.Normal("u", centre, scale, shape=9)
        elif form == "standardised":
            effects = centre + scale * pm.Normal("u", shape=9)
        else:
            effects = centre + pm.MvNormal("u", np.zeros(9), scale**2 * (np.eye(9) + 0.3))
        pm.Poisson("y", pm.math.exp(effects[GROUP] + pm.Flat("b") * X[:, 0]), observed=COUNTS)
        return mapfit.fit(random="u", progressbar=False, **options)


@pytest.mark.parametrize("quadrature", [1, 5])
def test_an_integral_over_blocks_is_the_integral_over_all_rows(quadrature, monkeypatch):
    whole = mixed_fit("standardised", quadrature=quadrature)
    in_blocks_on_threads(monkeypatch)
    split = mixed_fit("standardised", quadrature=quadrature)
    np.testing.assert_allclose([split.params, split.bse], [whole.params, whole.bse], rtol=1e-7)


@pytest.mark.parametrize("form", ["centred", "standardised", "correlated"])
def test_the_modes_move_as_their_implicit_derivative_says(form, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_ROWS", 16)
    estimate = mixed_fit(form, weights=1 + np.arange(90) % 2)._estimate
    modes, theta = estimate.target.density.latents["u"], estimate.theta
    # The modes are found to 1e-10, so the step must be long, and the differences of high order.
    changes = [first_derivative(lambda t, axis=axis: modes.values(theta + t * axis), 3e-3) for axis in np.eye(3)]
    np.testing.assert_allclose(modes.jacobian(theta), np.transpose(changes), atol=1e-7)


@pytest.mark.filterwarnings("ignore::mapfit.FitWarning")
def test_a_level_of_effects_with_no_variance_leaves_predictions_as_they_are_without_it():
    random = np.random.default_rng(1)
    offsets = np.array([2.0, -2.0, 1.0, -1.1, -1.5, 1.6])  # the pairs have nearly one mean
    group = np.arange(60) % 6
    y = offsets[group] + random.normal(size=60)
    fits = []
    for effects in (["u"], ["v", "u"]):
        with pm.Model():
            centre = pm.Flat("centre")
            if "v" in effects:
                centre = pm.Normal("v", centre, pm.HalfFlat("outer"), shape=3)[np.arange(6) // 2]
            pm.Normal("y", pm.Normal("u", centre, pm.HalfFlat("inner"), shape=6)[group], 1.0, observed=y)
            fits.append(mapfit.fit(random=effects, progressbar=False))
    assert fits[1].params["outer"] == 0
    np.testing.assert_allclose(fits[1].predict()["std_error"], fits[0].predict()["std_error"], rtol=1e-6)


def test_only_the_engine_reads_the_stages_of_a_function():
    package = Path(mapfit.__file__).parent
    reads = [
        f"{path.relative_to(package)}:{node.lineno} reads .{node.attr}"
        for path in package.rglob("*.py")
        if path.relative_to(package).parts[0] not in ("hessian", "marginal")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and node.attr in ("last", "earlier", "program")
    ]
    assert not reads, "Give Function a member for what these need, or use another name."
