"""The coefficients of a model's mean, which REML integrates out, and the design matrix that they multiply."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from mapfit.errors import ModelError, listing
from mapfit.graph.rewrite import copy_graph
from mapfit.hessian.function import Function
from mapfit.model.problem import Problem, explained
from mapfit.model.responses import Response, responses_of
from mapfit.model.usage import sources
from mapfit.numerics.threads import blas_for
from mapfit.predict.distribution import distribution_of
from mapfit.target import Target

# The mean is differentiated this far from the origin, where a product of two parameters has no slope in either.
NEAR_ORIGIN = 1e-8
# A slope below this share of the mean is what rounding leaves where a dispersion cancels.
CANCELLED = 1e-13
# Designs whose `design_moments` differ by less than this give restricted likelihoods that differ by less too.
SAME_DESIGN = 1e-5


class _Mean(NamedTuple):
    """A response's mean in a typical group, and the graphs of its distribution's arguments there."""

    response: Response
    function: Function
    arguments: list[Variable]


def with_reml(target: Target, reml: bool, listed: Collection[str]) -> Target:
    """The target with the Flat variables `listed` in random= integrated out, and with `reml` those of the mean too."""
    problem = target.problem
    if problem.quadrature > 1:
        raise ModelError("quadrature= cannot go with REML, whose coefficients tie all the effects together. Drop one.")
    is_open = target.full.bounds.unbounded
    is_open &= problem.layout.mask([p.name for p in problem.parameters if p.transform is None])
    chosen = problem.layout.mask(listed)
    if (chosen & ~is_open).any():
        names = listing(problem.layout.names(chosen & ~is_open))
        raise ModelError(f"{names} is Flat but has a bound, so it cannot be integrated out. Leave it out of random=.")
    if not listed:
        chosen = _flat_coefficients(target, is_open)
    elif reml:
        with suppress(ModelError):  # listing them is the remedy that its messages give
            chosen |= _flat_coefficients(target, is_open)
    return replace(target, reml=tuple(np.flatnonzero(chosen).tolist()), reml_leaves_mean=_leaves_mean(target, chosen))


def _leaves_mean(target: Target, chosen: np.ndarray) -> bool:
    """Whether a parameter that is not `chosen` moves the mean, through the same argument as one that is."""
    problem = target.problem
    if problem.specification is not None:
        return False
    try:
        means = _means(target)
    except ModelError:
        return False
    for mean in means:
        moving = _moves(target, mean.function)
        for names in _by_argument(problem, mean, moving):
            together = moving & problem.layout.mask(names)
            if (together & chosen).any() and (together & target.free & ~chosen).any():
                return True
    return False


def _flat_coefficients(target: Target, is_open: np.ndarray) -> np.ndarray:
    """The mask of the parameters among `is_open` that move the mean, and on which no prior is in force."""
    problem = target.problem
    if problem.specification is None:
        coefficients = _moving_the_mean(target, is_open)
    else:
        coefficients = is_open & problem.layout.mask(problem.layout.columns.keys() & {"beta"})
    if not coefficients.any():
        raise ModelError(
            "reml=True integrates out the Flat coefficients of the mean, and this model's mean has none. Declare them "
            "with pm.Flat, or fit without reml=True."
        )
    flat = coefficients.copy()
    for term in target.density.priors.terms:
        flat[term.function.columns()] = False
    if not flat.any():
        raise ModelError(
            f"reml=True integrates out Flat coefficients, but there is a prior on "
            f"{listing(problem.layout.names(coefficients))}. Pass priors=False as well."
        )
    return flat


def _moving_the_mean(target: Target, is_open: np.ndarray) -> np.ndarray:
    """The mask of those among `is_open` that move a typical group's mean, which the effects' scales do not."""
    problem, found = target.problem, np.zeros(len(is_open), bool)
    for mean in _means(target):
        moving = is_open & _moves(target, mean.function)
        groups = _by_argument(problem, mean, moving)
        if len(groups) > 1:
            largest_first = sorted(groups, key=lambda names: (-problem.layout.mask(names).sum(), names))
            options = [f"random={[*names, *problem.random]!r}" for names in largest_first]
            raise ModelError(
                "Several parameters of the response's distribution move its mean, so it is not plain which are the "
                f"coefficients for REML. List them beside any effects: {' or '.join(options)}."
            )
        found |= moving
    return found


def _moves(target: Target, function: Function) -> np.ndarray:
    """The mask of the parameters that move a function."""
    theta = _probe(target)
    weights = np.random.default_rng(0).uniform(1, 2, function.size)
    slopes = function.total(theta, 1, None, weights).gradient
    return np.abs(slopes) > CANCELLED * weights @ np.abs(function.values(theta))


def _by_argument(problem: Problem, mean: _Mean, mask: np.ndarray) -> set[tuple[str, ...]]:
    """For each argument of the distribution that reads some of the variables in a mask, their names."""
    masked = [p for p in problem.parameters if mask[problem.layout.columns[p.name]].any()]
    return {tuple(p.name for p in masked if p.value in sources([x])) for x in mean.arguments} - {()}


def _probe(target: Target) -> np.ndarray:
    """A parameter vector that owes nothing to the data, with each free coefficient close to zero."""
    moves = np.random.default_rng(0).uniform(1, 2, target.transform.size)
    return target.transform.backward(NEAR_ORIGIN * moves)


def _means(target: Target) -> list[_Mean]:
    """Each response's mean before any censoring, with each effect at the centre of its own distribution."""
    problem = target.problem
    advice = "Name the coefficients in random=, beside any effects, which gives the same fit."
    if not problem.structure.responses:
        raise ModelError(f"reml=True cannot tell which are the mean's coefficients in a Potential. {advice}")
    means = []
    for response in responses_of(problem, "REML"):
        distribution = distribution_of(response).innermost
        if distribution.mean is None:
            raise ModelError(f"reml=True knows no formula for the mean of {response.name!r}. {advice}")
        graphs = [distribution.mean, *distribution.detached.owner.inputs]
        for p in reversed(problem.structure.parameters):
            if p.name in problem.random:
                graphs = copy_graph(graphs, {p.value: p.start})
        data = problem.data | distribution.size_for(response.values.shape)
        with explained(response.name):
            means.append(_Mean(response, target.full.priors.function(graphs[0], data), graphs[1:]))
    return means


@np.errstate(all="ignore")
def design_moments(target: Target) -> np.ndarray | None:
    """Three numbers that two restricted likelihoods of the same data must share. None without REML, NaN if unknown.

    With X the mean's Jacobian in the integrated coefficients, they are its number of columns, log det X'X, and the log
    of the residual sum of squares of the response on X. The last tells the space that X spans, and the second its
    units, which add a constant to the restricted likelihood. None depends on the order of the rows or the columns.
    """
    integrated = target.integrated
    if not integrated.any():
        return None
    try:
        designs, responses = _designs(target)
    except ModelError:
        return np.full(3, np.nan)
    columns = np.column_stack([np.vstack(designs), np.concatenate(responses)])
    if target.problem.weights is not None:
        weights = target.problem.weights * (target.row_weights > 0)
        if len(columns) % len(weights):
            return np.full(3, np.nan)
        columns = columns * np.repeat(np.sqrt(weights), len(columns) // len(weights))[:, None]
    with blas_for(columns.shape[1]):
        triangle = np.linalg.qr(columns[np.isfinite(columns).all(axis=1)], mode="r")
    pivots = 2 * np.log(np.abs(triangle.diagonal()))
    return np.array([integrated.sum(), pivots[:-1].sum(), pivots[-1]])


def _designs(target: Target) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each response, its design (n, c) and its values (n,). A formula has its own matrix, whatever the family."""
    problem, integrated = target.problem, target.integrated
    if problem.specification is not None and integrated.sum() == integrated[problem.layout.columns["beta"]].sum():
        [response] = responses_of(problem, "REML")
        matrix = problem.data_of("X")
        used = integrated[problem.layout.columns["beta"]].reshape(matrix.shape[1], -1).any(axis=1)
        return [matrix[:, used]], [response.values]
    means, basis = _means(target), np.eye(len(integrated))[:, integrated]
    designs = [mean.function.jacobian(_probe(target), basis) for mean in means]
    return designs, [np.ravel(mean.response.values) for mean in means]


def same_design(one: np.ndarray | None, other: np.ndarray | None) -> bool:
    """Whether the likelihoods of two fits to the same data can be compared, given their `design_moments`."""
    if one is None or other is None:
        return one is None and other is None
    return bool(np.allclose(one, other, rtol=0, atol=SAME_DESIGN))
