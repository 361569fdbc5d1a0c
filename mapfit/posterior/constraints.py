"""Whitening for a posterior that is pressed against linear constraints on several parameters.

An identity link, a relative risk or ``1 - a - b`` gives such constraints. NUTS cannot turn back at one, so its steps
shrink until it hardly moves. This module finds the polytope that they enclose, and a centre and a covariance inside
it. `maps.remove_faces` then takes its faces to infinity.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mapfit.estimate.estimate import Estimate
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import ONE, Node
from mapfit.graph.tracing.program import with_expression
from mapfit.hessian.function import Function
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.predictors import as_linear
from mapfit.hessian.transforms import ModelTransform
from mapfit.optimize.newton import trust_region
from mapfit.optimize.nonsmooth import RETREATS
from mapfit.optimize.objective import Blend
from mapfit.posterior.maps import remove_faces
from mapfit.posterior.whitening import (
    NEAR_THE_MODE,
    STEPS_TO_THE_MODE,
    Preconditioner,
    Whitened,
    diagonal_cov_factor,
    log_posterior,
    whiten,
)
from mapfit.target import Target

# A face further away than this many standard deviations turns back too few steps to matter.
NEAR_FACE = 2.5
# The Hessian at a face says little, so this many short runs find the centre and the covariance.
WARM_UP_RUNS = 3
# They have enough draws for the covariance of this many parameters.
MOST_ADAPTED = 50
# This much of the last covariance is kept, in case the chains did not move in some direction.
KEPT_COVARIANCE = 1e-3


@dataclass(frozen=True)
class _Polytope:
    """The points at which ``normals @ theta + offsets`` is positive, with shapes (m, P) and (m,)."""

    normals: np.ndarray
    offsets: np.ndarray

    def faces(self, preconditioner: Preconditioner) -> np.ndarray:
        """Rows k, nearest first, such that a face is at ``k @ z = 1``, or its tangent is if the transform bends it."""
        transform = preconditioner.transform
        slack = self.normals @ transform.backward(preconditioner.centre) + self.offsets
        rows = -self.normals @ transform.jvp(preconditioner.centre, preconditioner.cov_factor) / slack[:, None]
        return rows[np.argsort(-np.linalg.norm(rows, axis=1))]


def whiten_within_constraints(
    target: Target, mode: Estimate, preconditioner: Preconditioner, warm_up: Callable[[Whitened], np.ndarray]
) -> Whitened | None:
    """The posterior with its `faces`, or None unless it has linear constraints that are near enough to matter.

    `warm_up` makes a short run, and returns its draws as the rows of an array.
    """
    if preconditioner.transform is not target.transform or target.transform.size > MOST_ADAPTED:
        return None
    polytope = _linear_constraints(target)
    if polytope is None:
        return None
    if preconditioner.dense:
        if np.linalg.norm(polytope.faces(preconditioner)[0]) < 1 / NEAR_FACE:
            return None
    else:
        interior = _interior_preconditioner(target, mode, preconditioner)
        if interior is None:
            return None
        preconditioner = interior
    polytope, preconditioner = _on_declared_scale(target, polytope, preconditioner)

    size = preconditioner.transform.size
    for _ in range(WARM_UP_RUNS):
        in_z = replace(whiten(target, preconditioner), backward=lambda z: z, faces=polytope.faces(preconditioner))
        z = warm_up(remove_faces(in_z))
        spread = np.linalg.cholesky(np.atleast_2d(np.cov(z.T)) + KEPT_COVARIANCE * np.eye(size))
        preconditioner = replace(
            preconditioner,
            centre=preconditioner.centre + preconditioner.cov_factor @ z.mean(axis=0),
            cov_factor=preconditioner.cov_factor @ spread,
        )
    return replace(whiten(target, preconditioner), faces=polytope.faces(preconditioner))


def _linear_constraints(target: Target) -> _Polytope | None:
    """The distinct constraints that are linear in parameters with no joint transform, or None if there are none."""
    coupled = target.transform.coupled
    zero = np.zeros(len(coupled))
    found = [np.empty((0, len(zero) + 1))]
    for program, requirement in target.density.constraints:
        if len(program) > 1 or requirement.slack is None:
            continue
        slack = _linear_with_same_sign(requirement.slack)
        if slack is None:
            continue
        function = Function(with_expression(program, requirement.stage, slack))
        normals = function.jacobian(zero)
        offsets = function.values(zero)
        if normals[:, coupled].any():
            continue
        applies = requirement.on_data(requirement.mask).astype(bool)
        usable = applies & np.isfinite(offsets) & normals[:, target.free].any(axis=1)
        found.append(np.column_stack([normals, offsets])[usable])
    rows = np.concatenate(found)
    if not len(rows):
        return None
    distinct = np.unique(rows, axis=0)
    return _Polytope(distinct[:, :-1], distinct[:, -1])


def _linear_with_same_sign(slack: Node) -> Node | None:
    """A linear expression with the sign of `slack`, if `slack` is one but for positive factors or an exponential."""
    slack = a.without_cancellation(slack)
    offset, terms = a.terms_of(slack)
    if all(as_linear(term) or not term.varies for term, _ in terms):
        return slack
    if len(terms) > 1:
        return None
    term, weight = terms[0]
    if term.op == "exp" and offset * weight < 0:
        return _linear_with_same_sign(a.scale(term.args[0], weight, -weight * math.log(-offset / weight)))
    if offset:
        return None
    # expm1 has the sign of its argument, and a product that of its factors that are not surely positive.
    signed = term.args[0] if term.op == "expm1" else a.product(x for x in a.factors_of(term) if x[0].sign < 2)
    if signed in (term, ONE):
        return None
    return _linear_with_same_sign(a.scale(signed, weight))


def _interior_preconditioner(target: Target, mode: Estimate, preconditioner: Preconditioner) -> Preconditioner | None:
    """The preconditioner at the maximum of the posterior plus a log barrier, or None if that is not found."""
    density = TransformedDensity(target.density, preconditioner.transform)
    posterior = log_posterior(density)
    barrier = density.barrier()
    assert barrier is not None
    with_barrier = Blend(posterior, barrier, 1.0)
    inwards = preconditioner.transform.forward(mode.path[0]) - preconditioner.centre
    ends = [
        trust_region(with_barrier, preconditioner.centre + share * inwards, STEPS_TO_THE_MODE, NEAR_THE_MODE)
        for share in RETREATS[:2]
    ]
    best = max(ends, key=lambda end: end.value)
    if best.status != "stationary":
        return None
    cov_factor = best.model.cov_factor if best.model.concave else diagonal_cov_factor(posterior, best.x)
    return replace(preconditioner, centre=best.x, cov_factor=cov_factor)


def _on_declared_scale(
    target: Target, polytope: _Polytope, preconditioner: Preconditioner
) -> tuple[_Polytope, Preconditioner]:
    """Drop the links of the constrained parameters, which would bend the faces. Their bounds become faces too."""
    bounds = target.full.bounds
    constrained = polytope.normals.any(axis=0) & target.free
    has_lower = constrained & np.isfinite(bounds.lower)
    has_upper = constrained & np.isfinite(bounds.upper)
    identity = np.eye(len(constrained))
    with_bounds = _Polytope(
        np.vstack([polytope.normals, identity[has_lower], -identity[has_upper]]),
        np.concatenate([polytope.offsets, -bounds.lower[has_lower], bounds.upper[has_upper]]),
    )
    unbounded = replace(
        bounds, lower=np.where(constrained, -np.inf, bounds.lower), upper=np.where(constrained, np.inf, bounds.upper)
    )
    linked = preconditioner.transform
    changed = constrained[linked.owners]
    centre = preconditioner.centre.copy()
    centre[changed] = linked.backward(preconditioner.centre)[constrained]
    cov_factor = preconditioner.cov_factor.copy()
    cov_factor[changed] = linked.jvp(preconditioner.centre, preconditioner.cov_factor)[constrained]
    transform = ModelTransform(target.problem, unbounded, target.fixed_values)
    return with_bounds, Preconditioner(transform, centre, cov_factor, dense=True)
