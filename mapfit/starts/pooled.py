"""A cheap stand-in for a density with random effects: the same model with each effect at the centre of its prior."""

from dataclasses import replace

import numpy as np

from mapfit.graph.rewrite import copy_graph
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.density import JointDensity, Term
from mapfit.hessian.function import Function
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.protocols import LogDensity
from mapfit.hessian.transforms import ModelTransform


def pooled_objective(density: LogDensity, theta: np.ndarray, moving: np.ndarray) -> TransformedDensity:
    """The pooled density in the `moving` parameters, a mask, that its likelihood reads. The rest stay at `theta`."""
    pooled = _pooled_density(density)
    felt = np.isin(np.arange(len(theta)), np.concatenate([x.function.columns() for x in pooled.likelihood.terms]))
    fixed_values = np.where(felt & moving, np.nan, theta)
    return TransformedDensity(pooled, ModelTransform(pooled.problem, pooled.bounds, fixed_values))


def _pooled_density(density: LogDensity) -> JointDensity:
    """The likelihood with no differences between groups, and the priors, in the parameters of `density`.

    The centre of a prior is PyMC's initial point, which follows the prior's own parameters.
    """
    problem = density.problem
    folder = problem.folder()
    positive = problem.known_positive(density.bounds.lower)
    effects = problem.structure.parameters_named(problem.random)
    bound_terms, rows = problem.terms(folder)
    terms = []
    for term in bound_terms:
        if term.role != "likelihood":
            continue
        graph = term.graph
        for effect in reversed(effects):  # the centre of one may be an earlier one
            [graph] = copy_graph([graph], {effect.value: effect.start})
        weights = None if problem.weights is None else np.asarray(problem.weights[rows.terms[term.name].rows])
        terms.append(
            Term(term.name, term.role, Function(trace(folder, graph, positive, term.elements)), False, weights)
        )
    return replace(density.priors, terms=(*density.priors.terms, *terms))
