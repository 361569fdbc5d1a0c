"""Coordinates without walls, for a posterior that is pressed against linear constraints on several parameters.

An identity link, a relative risk or ``1 - a - b`` gives such walls. NUTS cannot turn back at one, so its steps shrink
until it hardly moves. But the walls enclose a convex region, which is the image of all of space under

    z = u * tanh(g) / g

where g is the length of u over the distance from the centre to the wall in its direction.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from mapfit.estimate.estimate import Estimate
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import ONE, Node
from mapfit.graph.tracing.program import with_expression
from mapfit.hessian.function import Function
from mapfit.hessian.kernels import as_linear
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.transforms import EXTREME, ModelTransform
from mapfit.optimize.newton import trust_region
from mapfit.optimize.nonsmooth import RETREATS
from mapfit.optimize.objective import Blend
from mapfit.posterior.whitening import NEAR_THE_MODE, Frame, LogJacobian, Whitened, whiten, widths
from mapfit.target import Target

# A wall further away than this many standard deviations turns back too few steps to matter.
NEAR = 2.5
# Only the nearest walls are mapped away. The others stay walls, which costs time and not accuracy.
MOST_WALLS = 1000
# The curvature at a wall says little, so short runs find the centre and the covariance. They can for this many.
PILOT_RUNS, MOST_PARAMETERS = 3, 50


@dataclass(frozen=True)
class _Planes:
    """``slopes @ theta + levels`` is positive."""

    slopes: np.ndarray
    levels: np.ndarray

    def gauges(self, frame: Frame) -> np.ndarray:
        """Rows k, nearest first, such that a wall is at ``k @ z = 1``, or its tangent is if the transform bends it."""
        room = self.slopes @ frame.transform.backward(frame.centre) + self.levels
        rows = -self.slopes @ frame.transform.jvp(frame.centre, frame.cov_factor) / room[:, None]
        return rows[np.argsort(-np.linalg.norm(rows, axis=1))]


def without_walls(
    target: Target, mode: Estimate, frame: Frame, pilot: Callable[[Whitened], np.ndarray]
) -> Whitened | None:
    """None unless there are such walls, and near. `pilot` takes a few draws."""
    declared, bounds = target.transform, target.full.bounds
    if frame.transform is not declared or declared.size > MOST_PARAMETERS or not (found := list(_planes(target))):
        return None
    distinct = np.unique(np.concatenate(found), axis=0)
    slopes, levels = distinct[:, :-1], distinct[:, -1]
    if not len(slopes) or (inner := frame if frame.curved else _off_the_walls(target, mode, frame)) is None:
        return None
    if frame.curved and np.linalg.norm(_Planes(slopes, levels).gauges(frame)[0]) < 1 / NEAR:
        return None
    # Walls are flat on the declared scale, so their parameters are moved on it, and their bounds are walls too.
    constrained, units = slopes.any(axis=0) & target.free, np.eye(len(target.fixed_values))
    below, above = constrained & np.isfinite(bounds.lower), constrained & np.isfinite(bounds.upper)
    planes = _Planes(
        np.vstack([slopes, units[below], -units[above]]),
        np.concatenate([levels, -bounds.lower[below], bounds.upper[above]]),
    )
    opened = replace(
        bounds, lower=np.where(constrained, -np.inf, bounds.lower), upper=np.where(constrained, np.inf, bounds.upper)
    )
    transform, mine = (
        ModelTransform(target.problem, opened, target.fixed_values),
        np.flatnonzero(constrained[declared.owners]),
    )
    centre, cov_factor = inner.centre.copy(), inner.cov_factor.copy()
    centre[mine] = declared.backward(inner.centre)[constrained]
    cov_factor[mine] = declared.jvp(inner.centre, inner.cov_factor)[constrained]
    frame = Frame(transform, LogJacobian(transform), centre, cov_factor, True)
    for _ in range(PILOT_RUNS):
        z = pilot(_opened_out(replace(whiten(target, frame), backward=lambda z: z), planes.gauges(frame)))
        # A little of the last shape is kept, in case the chains did not move in some direction.
        spread = np.linalg.cholesky(np.atleast_2d(np.cov(z.T)) + 1e-3 * np.eye(transform.size))
        frame = replace(
            frame, centre=frame.centre + frame.cov_factor @ z.mean(axis=0), cov_factor=frame.cov_factor @ spread
        )
    return _opened_out(whiten(target, frame), planes.gauges(frame))


def _planes(target: Target) -> Iterator[np.ndarray]:
    """Rows of slopes and a level, for each requirement that is linear in parameters with no joint transform."""
    declared, zero = target.transform, np.zeros(len(target.fixed_values))
    for program, wall in target.density.constraints:
        if len(program) == 1 and wall.slack is not None and (slack := _linear(wall.slack)) is not None:
            function = Function(with_expression(program, wall.stage, slack))
            slopes, levels = function.jacobian(zero), function.values(zero)
            usable = (
                wall.on_data(wall.mask).astype(bool)
                & np.isfinite(levels)
                & slopes[:, target.free & ~declared.coupled].any(axis=1)
            )
            if not slopes[:, declared.coupled].any():
                yield np.column_stack([slopes, levels])[usable]


def _linear(slack: Node) -> Node | None:
    """A linear expression with the sign of `slack`, if it is one but for positive factors or an exponential."""
    offset, terms = a.terms_of(slack := a.without_cancellation(slack))
    if all(as_linear(term) or not term.varies for term, _ in terms):
        return slack
    term, weight = terms[0]
    if len(terms) > 1:
        return None
    if term.op == "exp" and offset * weight < 0:
        return _linear(a.scale(term.args[0], weight, -weight * math.log(-offset / weight)))
    signed = term.args[0] if term.op == "expm1" else a.product(x for x in a.factors_of(term) if x[0].sign < 2)
    return None if offset or signed in (term, ONE) else _linear(a.scale(signed, weight))


def _off_the_walls(target: Target, mode: Estimate, frame: Frame) -> Frame | None:
    """The frame at the maximum of the posterior times the distance from the walls."""
    density = TransformedDensity(target.density, frame.transform)
    posterior, barrier = Blend(density, frame.jacobian, 1.0), density.barrier()
    assert barrier is not None
    pushed, start = Blend(posterior, barrier, 1.0), frame.transform.forward(mode.path[0])
    end = max(
        (
            trust_region(pushed, frame.centre + share * (start - frame.centre), 100, NEAR_THE_MODE)
            for share in RETREATS[:2]
        ),
        key=lambda end: end.value,
    )
    if end.status != "stationary":
        return None
    return replace(
        frame, centre=end.x, cov_factor=end.model.cov_factor if end.model.concave else widths(posterior, end.x)
    )


def _opened_out(posterior: Whitened, gauges: np.ndarray) -> Whitened:
    inner, size = posterior.log_density, posterior.size
    gauges = np.ascontiguousarray(gauges[:MOST_WALLS])

    def nearest(u: np.ndarray) -> tuple[np.ndarray, float]:
        lengths = gauges.dot(u)
        # With no wall ahead the map is the identity, as it is to rounding at the least g. The most keeps it finite.
        return gauges[row := lengths.argmax()], min(max(1e-8, float(lengths[row])), EXTREME)

    def backward(u: np.ndarray) -> np.ndarray:
        g = nearest(u)[1]
        return posterior.backward(u * (math.tanh(g) / g))

    def log_density(u: np.ndarray) -> tuple[float, np.ndarray]:
        row, g = nearest(u)
        reached = math.tanh(g)
        value, gradient = inner(u * (shrink := reached / g))
        # The volume is shrink^(size - 1) * sech(g)^2.
        volume = (size - 1) * math.log(shrink) - 2 * (g + math.log1p(math.exp(-2 * g)))
        change = (1 - reached * reached) / reached - 1 / g if g > 1e-4 else -2 * g / 3  # of log(shrink)
        by_g = change * (shrink * gradient.dot(u) + size - 1) - 2 * reached
        return value + volume, shrink * gradient + by_g * row

    return Whitened(size, log_density, backward, True)
