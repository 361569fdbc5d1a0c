"""Chooses the integrand that follows the structure of the effects, and refuses what would be too large."""

from dataclasses import replace

import numpy as np

from mapfit.errors import ModelError, listing
from mapfit.graph.tracing.inlining import inlined
from mapfit.graph.tracing.summands import Summand, apart, summands
from mapfit.hessian.density import JointDensity
from mapfit.hessian.design import NotRowwise
from mapfit.hessian.function import Function
from mapfit.marginal.alike import with_alike_joined
from mapfit.marginal.covariance import CovarianceIntegrand
from mapfit.marginal.factored import FactoredIntegrand
from mapfit.marginal.integrands import CoupledIntegrand, Integrand, RowIntegrand, Weights
from mapfit.marginal.squares import shortened
from mapfit.marginal.staged import StagedTerm
from mapfit.marginal.sums import with_sums_apart
from mapfit.marginal.terms import EffectTerm
from mapfit.marginal.weighted import SurveyIntegrand, group_weights
from mapfit.marginal.whitened import dense_covariances
from mapfit.model.problem import Problem
from mapfit.numerics.elimination import LARGEST_CORNER, TooDense

# A dense covariance keeps about ten full matrices, which at this size take 2 GB. A fit then takes ten minutes or so.
MOST_DENSE_EFFECTS = 5_000
# With no structure to follow, each effect costs a pass through the graph, and a number for each element of each stage.
MOST_COUPLED_EFFECTS = 2_000
MOST_TANGENTS = 50_000_000


def integrand_of(joint: JointDensity, effects: np.ndarray, problem: Problem) -> Integrand:
    """The terms of `joint` as a function of the effects at those positions, or a ModelError if none will serve."""
    integrand: Integrand
    weights = group_weights(joint, problem) if problem.has_sampling_weights else None
    try:
        inner, covariances = dense_covariances(joint, effects)
        if covariances and len(effects) > MOST_DENSE_EFFECTS:
            raise _too_many(len(effects), MOST_DENSE_EFFECTS, problem)
        integrand = rows = _row_integrand(inner, effects, weights)
        if covariances and rows.pattern.n_sums:
            raise NotRowwise
        if covariances:
            integrand = CovarianceIntegrand(inner, rows, covariances)
        terms = list(rows.terms)
        if isinstance(integrand, CovarianceIntegrand) and not all(x.is_standard for x in covariances):
            own = tuple(term for term in joint.terms if term.name not in {x.name for x in inner.terms})
            priors = _row_integrand(replace(joint, terms=own), effects, None)
            if priors.pattern.n_sums:
                raise NotRowwise
            integrand, terms = FactoredIntegrand(joint, integrand, priors), [*terms, *priors.terms]
        if any(term.is_nonsmooth for term in terms):
            raise not_smooth(problem)
    except TooDense as dense:
        raise _too_many(dense.count, LARGEST_CORNER, problem) from None
    except NotRowwise:
        elements = sum(stage.size for term in joint.terms for stage in term.function.earlier)
        limit = min(MOST_COUPLED_EFFECTS, MOST_TANGENTS // max(elements, 1))
        if len(effects) > limit:
            raise _too_many(len(effects), limit, problem) from None
        integrand = CoupledIntegrand(joint, effects)
    if problem.quadrature > 1 and integrand.stars is None:
        raise ModelError(
            "quadrature= needs effects that are independent, in independent pairs, or nested in two levels. For any "
            'others leave it at "auto", which is then Laplace\'s approximation, or sample with mcmc=True.'
        )
    if problem.has_sampling_weights and (integrand.weights is None or integrand.pattern.n_sums):
        raise ModelError(
            f"With the random effects {listing(problem.random)}, sampling_weights= must be those of independent "
            "groups, and so the same in all the rows that share an effect. For weights that differ by row, leave the "
            "effects out of the model, and pass their groups as cluster=."
        )
    return integrand


def not_smooth(problem: Problem) -> ModelError:
    """The error for a density that has a corner or a jump in the effects."""
    return ModelError(
        f"The density has a corner or a jump in the random effects {listing(problem.random)}, as a Laplace "
        "distribution, a switch or rounding gives it, so its curvature cannot be used to integrate them out. Use a "
        "smooth model, or pm.sample."
    )


def _too_many(count: int, limit: int, problem: Problem) -> ModelError:
    return ModelError(
        f"{count:,} of the random effects {listing(problem.random)} are all tied together, and the limit for that in "
        f"this model is {limit:,}. Use fewer of them, as pm.gp.HSGP does for a Gaussian process, let each row pick "
        "its own by indexing, as in u[group], or use pm.sample."
    )


def _row_integrand(joint: JointDensity, effects: np.ndarray, of_groups: Weights | None) -> RowIntegrand:
    """The terms as weighted rows that each read few effects or linear predictors. Raises NotRowwise if they do not."""
    is_effect = np.isin(np.arange(joint.problem.layout.size), effects)
    by_role: dict[bool, list[Summand]] = {}
    for term in joint.terms:
        for program, weights in summands(term.function.program, term.weights):
            own = apart(shortened(Summand(inlined(program, is_effect), weights), is_effect), is_effect)
            by_role.setdefault(term.role != "likelihood", []).extend(own)
    pieces = [(piece, is_prior) for is_prior, own in by_role.items() for piece in with_alike_joined(own)]
    programs, sums = with_sums_apart([piece.stages for piece, _ in pieces], is_effect)
    known = {term.function.program: term.function for term in joint.terms}
    terms = []
    for program, (piece, is_prior) in zip(programs, pieces, strict=True):
        function = known.get(program) or Function(program)
        try:
            terms.append(EffectTerm(function, piece.weights, effects, sums, is_prior))
        except NotRowwise:
            terms.append(StagedTerm(function, piece.weights, effects, sums, is_prior, joint.problem.layout))
    return RowIntegrand(terms, effects, sums) if of_groups is None else SurveyIntegrand(terms, effects, sums, of_groups)
