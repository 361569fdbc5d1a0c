"""Functions of the draws: Deterministics, derived quantities and the pointwise log-likelihood."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from mapfit.errors import Finding, ModelError
from mapfit.graph.backends.tensor_ops import as_function
from mapfit.hessian.protocols import VectorFunction
from mapfit.inference.quantities import Subject
from mapfit.inference.wald import estimates_table
from mapfit.marginal.discrete_means import MeanGivenData
from mapfit.posterior.sample import PosteriorDraws
from mapfit.target import Target


@np.errstate(all="ignore")
def at_draws(sample: PosteriorDraws, function: VectorFunction) -> np.ndarray:
    """A function's values at each draw, (chains, draws, function.size)."""
    theta = sample.chains.theta
    values = np.empty((*theta.shape[:2], function.size))
    for at in np.ndindex(theta.shape[:2]):
        values[at] = function.values(theta[at])
    return values


def quantity_draws(sample: PosteriorDraws, subject: Subject) -> tuple[list[str], np.ndarray]:
    """The labels of the quantities that `subject` reads from the model, and their draws by chain, draw and label."""
    blocks = subject(sample.target)
    values = [_function_draws(sample, block.function) for block in blocks]
    return [label for block in blocks for label in block.labels], np.concatenate(values, axis=-1)


def _function_draws(sample: PosteriorDraws, function: VectorFunction) -> np.ndarray:
    """As `at_draws`, with the draws of any discrete variables in place of the mean over them."""
    if not isinstance(function, MeanGivenData):
        return at_draws(sample, function)
    values = _with_discrete_draws(sample, function.graph)
    return values.reshape(*values.shape[:2], -1)[..., function.elements].astype(float)


def tensor_draws(sample: PosteriorDraws, graph: Variable) -> np.ndarray:
    """A graph's values at each draw, (chains, draws, *its shape)."""
    folder = sample.target.problem.folder()
    folder.learn([graph])
    values = at_draws(sample, sample.target.full.function(graph))
    values = values.reshape(*values.shape[:2], *folder.shapes[graph])
    return values if graph.dtype.startswith("float") else values.astype(graph.dtype)


def variables(sample: PosteriorDraws) -> dict[str, np.ndarray]:
    """The draws of the free variables and the Deterministics by name, less those that hold a missing response."""
    problem = sample.target.problem
    theta = sample.chains.theta
    result = problem.layout.point(theta) | dict(sample.discrete)
    for name, value in problem.discrete.items():
        result[name] = np.broadcast_to(value, (*theta.shape[:2], *result[name].shape[2:]))
    missing = {p.value for p in problem.structure.parameters_named(problem.absent)}
    for name, graph in problem.structure.deterministic_graphs.items():
        if not missing.isdisjoint(ancestors([graph])):
            continue
        if problem.discrete_in(graph):
            result[name] = _with_discrete_draws(sample, graph)
        else:
            result[name] = tensor_draws(sample, graph)
    return result


def _with_discrete_draws(sample: PosteriorDraws, graph: Variable) -> np.ndarray:
    """As `tensor_draws`, for a graph that involves summed-out variables."""
    problem, theta = sample.target.problem, sample.chains.theta
    inputs = list(problem.inputs_at(theta[0, 0]).keys() & ancestors([graph]))
    function = as_function(inputs, [graph])
    values = []
    for at in np.ndindex(theta.shape[:2]):
        known = problem.inputs_at(theta[at], {name: drawn[at] for name, drawn in sample.discrete.items()})
        values.append(function(*(known[x] for x in inputs))[0])
    return np.reshape(values, (*theta.shape[:2], *np.shape(values[0])))


def check_pointwise(target: Target) -> None:
    """Refuse a log-likelihood by row where rows cannot be told apart."""
    target.full.rows.require("log_likelihood=True")
    weights = target.problem.weights
    if weights is not None and (weights % 1).any():
        raise ModelError(
            "log_likelihood=True repeats each row as often as its weight, so weights= must be whole numbers."
        )


def log_likelihood(sample: PosteriorDraws) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """By chain and draw: each response's log density in its own shape, as PyMC gives it.

    With weights or missing responses each has an entry for each row used, and the second result has those rows'
    numbers. With Potentials there is one such array for all the terms, which may be parts of one row's density.
    """
    density = sample.target.full.by_rows("log_likelihood=True")
    problem = sample.target.problem
    rows = density.rows
    leading = sample.chains.theta.shape[:2]
    values = {term.name: at_draws(sample, term.function) for term in density.terms}
    has_potentials = any(term.kind == "potential" and term.name in values for term in problem.structure.terms)
    is_complete = all(term.present is None for term in rows.terms.values())
    if is_complete and not has_potentials and problem.weights is None:
        return {name: x.reshape(*leading, *rows.terms[name].shape) for name, x in values.items()}, {}

    groups = [density.terms] if has_potentials else [(term,) for term in density.terms]
    repeats = 1 if problem.weights is None else problem.weights.astype(int)
    arrays = {}
    numbers = {}
    for terms in groups:
        totals = np.zeros((rows.total, *leading))
        used = np.zeros(rows.total, bool)
        for term in terms:
            np.add.at(totals, density.rows_of(term), np.moveaxis(values[term.name], -1, 0))
            used[density.rows_of(term)] = True
        name = "+".join(term.name for term in terms)
        numbers[name] = np.repeat(np.arange(rows.total), np.where(used, repeats, 0))
        arrays[name] = np.moveaxis(totals[numbers[name]], 0, -1)
    return arrays, numbers


def log_prior(sample: PosteriorDraws) -> dict[str, np.ndarray]:
    """By chain and draw: the log density of each free variable's prior, and of each penalty.

    It has the variable's shape if each element has its own density, and is otherwise a total. A flat prior has none.
    """
    columns = sample.target.problem.layout.columns
    result = {}
    for term in sample.target.full.priors.terms:
        own = columns.get(term.name)
        if own is not None and not sample.target.free[own].any():
            continue
        values = at_draws(sample, term.function)
        if own is not None and own.size == term.function.size:
            by_element = values.reshape(*values.shape[:2], *own.shape)
            result[term.name] = np.where(sample.target.free[own], by_element, 0.0)
        else:
            result[term.name] = values.sum(axis=-1)
    return result


@np.errstate(all="ignore")
def posterior_table(labels: Sequence[str], draws: np.ndarray, alpha: float) -> pd.DataFrame:
    """The mean, standard deviation and equal-tailed limits of `draws` (chains, draws, m), as a table of estimates."""
    flat = draws.reshape(-1, draws.shape[-1])
    centred = flat - flat[0]  # so that a constant keeps its value, and has no spread
    means = flat[0] + centred.mean(axis=0)
    spreads = centred.std(axis=0, ddof=min(len(flat) - 1, 1))
    limits = np.quantile(flat, [alpha / 2, 1 - alpha / 2], axis=0).T
    return estimates_table(labels, means, spreads, alpha, testable=False, limits=limits)


def subject_table(drawn: PosteriorDraws | Finding, subject: Subject, alpha: float) -> pd.DataFrame:
    """`posterior_table` for the quantities that `subject` reads. A posterior that was not sampled is refused."""
    if isinstance(drawn, Finding):
        raise ModelError(drawn.message)
    return posterior_table(*quantity_draws(drawn, subject), alpha)
