"""Unconstrained coordinates x for the free parameters theta, with the exact chain rule.

The words are PyMC's: `forward` goes from theta to x, and `backward` from x to theta. With J = d theta / dx, a
function with gradient g and Hessian H in theta has, in x,

    gradient = J' g                          (`vjp`)
    Hessian  = J' H J + sum_k g_k d2 theta_k / dx dx'     (the sum is `hessian_term`)
"""

from enum import IntEnum
from typing import Protocol

import numpy as np
from pytensor.graph.traversal import ancestors
from scipy import special

from mapfit.hessian.density import Bounds
from mapfit.hessian.design import as_slice
from mapfit.hessian.joint_transform import JointTransform
from mapfit.hessian.recorded import Pullback
from mapfit.model.problem import Problem
from mapfit.optimize.objective import Evaluation

# A size beyond this, or a distance from a bound below its inverse, is taken as the limit: its square is near overflow.
EXTREME = 1e100
# A parameter within this many units in the last place of its bound has too few digits left to come any closer.
LAST_DIGITS = 64


class Kind(IntEnum):
    """How a coordinate stands for its parameter."""

    IDENTITY = 0  # the parameter itself
    LOG = 1  # the logarithm of the distance from its one bound
    LOGIT = 2  # the log odds of its place between two bounds
    JOINT = 3  # one of several that move several parameters together, as for a simplex


class Transform(Protocol):
    """A smooth map from `size` unconstrained coordinates x to the whole parameter vector theta, of length P."""

    size: int
    # (size,): each coordinate's `Kind`.
    kinds: np.ndarray
    # (size,): the position in theta of the parameter that each coordinate most directly moves.
    owners: np.ndarray
    # (size,): a mask of the logarithms. They are those of kind LOG, and joint ones such as a Cholesky diagonal.
    scales: np.ndarray
    # (P,): a mask of the parameters that the coordinates of kind JOINT move.
    coupled: np.ndarray
    # The positions of the fixed parameters that the coordinates move all the same, being coupled to free ones.
    tied: np.ndarray

    def forward(self, theta: np.ndarray) -> np.ndarray:
        """x (size,) from theta (P,). It is NaN outside the support, and infinite on a bound."""

    def backward(self, x: np.ndarray) -> np.ndarray:
        """theta (P,) from x (size,)."""

    def jvp(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """J @ directions, where J is the Jacobian of `backward`: (size,) to (P,), or (size, k) to (P, k)."""

    def vjp(self, x: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """J' @ gradients: (P,) to (size,), or (P, k) to (size, k)."""

    def hessian_term(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The Hessian (size, size) of ``gradient @ backward(x)``, for a constant `gradient` (P,)."""

    def pulled_back(self, x: np.ndarray, at: Evaluation) -> Evaluation:
        """An evaluation of order 2 in theta, as one in x: J'g, and J'HJ + `hessian_term`."""
        hessian = self.vjp(x, self.vjp(x, at.hessian).T) + self.hessian_term(x, at.gradient)
        return Evaluation(at.value, self.vjp(x, at.gradient), hessian)

    def log_jac_det(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        """What a log density of theta gains as a density of x, up to a constant, with derivatives up to `order`.

        With a `basis` B (size, k), the Hessian is B'HB.
        """

    def linearised(self, x: np.ndarray) -> tuple[np.ndarray, float, Pullback]:
        """For a sampler: theta, `log_jac_det`, and the map from a density's gradient in theta to its gradient in x."""

    def lift(self, x: np.ndarray) -> np.ndarray:
        """The same point in the coordinates of the transform that this one restricts, or x if it restricts none."""

    def resolution(self, x: np.ndarray) -> np.ndarray:
        """The smallest change of each coordinate that survives rounding, in x and in theta, (size,)."""

    def exhausted(self, x: np.ndarray) -> np.ndarray:
        """A mask (size,) of the coordinates that have gone about as far as floating point lets them."""


class ElementwiseTransform:
    """A link for each of n numbers with the bounds `lower` and `upper`, (n,), which may be infinite.

    IDENTITY  theta = x
    LOG       theta = lower + exp(x), or upper - exp(x), which is not `increasing`
    LOGIT     theta = lower + (upper - lower) * expit(x)
    """

    def __init__(self, lower: np.ndarray, upper: np.ndarray) -> None:
        has_lower = np.isfinite(lower)
        has_upper = np.isfinite(upper)
        self.lower = lower
        self.upper = upper
        self.kinds = np.add(has_lower, has_upper, dtype=int)  # a `Kind` is its number of bounds
        self.increasing = has_lower | ~has_upper

        is_log = has_lower ^ has_upper
        logs = is_log.nonzero()[0]
        self._logs = as_slice(logs)
        self._has_logs = len(logs) > 0
        self._bound = np.where(has_lower, lower, upper)[logs]
        self._sign = np.where(has_lower, 1.0, -1.0)[logs]

        logits = (has_lower & has_upper).nonzero()[0]
        self._logits = as_slice(logits)
        self._has_logits = len(logits) > 0
        self._low = lower[logits]
        self._high = upper[logits]
        self._half_width = (self._high - self._low) / 2

        self._ones = np.ones(len(lower))
        self._is_log = is_log.astype(float)
        # The usual bounds need no shift and no scaling, which are most of the work.
        self._only_positive = not lower[logs].any()
        self._only_unit = self._has_logits and not self._low.any() and bool((self._high == 1).all())

    def _offsets(self, logs: np.ndarray) -> np.ndarray:
        return np.exp(logs) if self._only_positive else self._sign * np.exp(logs)

    def backward(self, x: np.ndarray) -> np.ndarray:
        """theta from x, both (..., n)."""
        theta = x.copy()
        if self._has_logs:
            offsets = self._offsets(x[..., self._logs])
            theta[..., self._logs] = offsets if self._only_positive else self._bound + offsets
        if self._only_unit:
            theta[..., self._logits] = special.expit(x[..., self._logits])
        elif self._has_logits:
            # Measured from the nearest of the bounds and the middle, so that wide bounds cost no digits.
            logits = x[..., self._logits]
            width = self._high - self._low
            nearest_bound = np.where(logits < 0, self._low, self._high)
            from_bound = nearest_bound - np.sign(logits) * width * special.expit(-np.abs(logits))
            from_middle = (self._low + self._high + width * np.tanh(logits / 2)) / 2
            theta[..., self._logits] = np.where(np.abs(logits) < 1, from_middle, from_bound)
        return theta

    def forward(self, theta: np.ndarray) -> np.ndarray:
        """x from theta, both (n,)."""
        x = theta.copy()
        if self._has_logs:
            x[self._logs] = np.log(self._sign * (theta[self._logs] - self._bound))
        between = theta[self._logits]
        if self._only_unit:
            x[self._logits] = np.log(between / (1 - between))
        elif self._has_logits:
            offset = (2 * between - (self._low + self._high)) / (self._high - self._low)
            from_bounds = np.log(between - self._low) - np.log(self._high - between)
            x[self._logits] = np.where(np.abs(offset) < 0.5, 2 * np.arctanh(offset), from_bounds)
        return x

    def derivative(self, x: np.ndarray) -> np.ndarray:
        """d theta / dx for each element, (..., n)."""
        derivative = np.array(self._ones, like=x) if x.ndim == 1 else np.ones(x.shape)
        if self._has_logs:
            derivative[..., self._logs] = self._offsets(x[..., self._logs])
        if self._has_logits:
            derivative[..., self._logits] = self._half_width / (1.0 + np.cosh(x[..., self._logits]))
        return derivative

    def pulled_back(self, x: np.ndarray, at: Evaluation) -> Evaluation:
        """As `Transform.pulled_back`. Here J is diagonal, and so is the second derivative of theta."""
        if not (self._has_logs or self._has_logits):
            return at
        derivative = self.derivative(x)
        gradient = at.gradient * derivative
        hessian = np.multiply(at.hessian * derivative, derivative[:, None], order="C")
        hessian.ravel()[:: len(x) + 1] += gradient * (self.log_jac_gradient(x) if self._has_logits else self._is_log)
        return Evaluation(at.value, gradient, hessian)

    def log_jac(self, x: np.ndarray) -> float:
        """The sum of log |d theta / dx| up to a constant: x for a LOG, and -2 log(2 cosh(x / 2)) for a LOGIT."""
        value = self._is_log @ x
        if self._has_logits:
            half = x[self._logits] / 2
            value -= 2 * np.logaddexp(half, -half).sum()
        return value

    def log_jac_gradient(self, x: np.ndarray) -> np.ndarray:
        """The gradient of `log_jac`, (n,). It is also the second derivative of theta over the first."""
        gradient = np.array(self._is_log, like=x)
        if self._has_logits:
            gradient[self._logits] = np.tanh(-0.5 * x[self._logits])
        return gradient

    def log_jac_curvature(self, x: np.ndarray) -> np.ndarray:
        """The diagonal of the Hessian of `log_jac`, (n,)."""
        curvature = np.zeros(len(x))
        curvature[self._logits] = (np.tanh(x[self._logits] / 2) ** 2 - 1) / 2
        return curvature


class ModelTransform(Transform):
    """The `Transform` of a model: elementwise links to its `bounds` first, then the joint coordinates.

    `fixed_values` (P,) is NaN for a free parameter. A fixed one has no coordinate unless it is `tied`.
    The links follow the bounds and not PyMC's choice, so a Flat scale gets a logarithm too.
    """

    def __init__(self, problem: Problem, bounds: Bounds, fixed_values: np.ndarray) -> None:
        free = np.isnan(fixed_values)
        self._fixed_values = fixed_values
        self._joint = _joint_block(problem, free)
        self.coupled = np.zeros(len(free), bool)
        if self._joint:
            self.coupled[self._joint.columns] = True
        self.tied = (self.coupled & ~free).nonzero()[0]

        self._columns = (free & ~self.coupled).nonzero()[0]
        self._link_bounds = bounds.of(self._columns)
        self._links = ElementwiseTransform(self._link_bounds.lower, self._link_bounds.upper)
        self._n_links = len(self._columns)
        self._only_links = self._n_links == len(free)
        self._positive = bounds.lower == 0

        self.owners = self._columns
        self.kinds = self._links.kinds
        self.scales = self.kinds == Kind.LOG
        if self._joint:
            self.owners = np.concatenate([self.owners, self._joint.owners])
            self.kinds = np.concatenate([self.kinds, np.full(self._joint.size, Kind.JOINT)])
            self.scales = np.concatenate([self.scales, self._joint.logarithms()])
        self.size = len(self.owners)

    def forward(self, theta: np.ndarray) -> np.ndarray:
        """See `Transform.forward`."""
        x = self._links.forward(theta[self._columns])
        return np.concatenate([x, self._joint.forward(theta)]) if self._joint else x

    def backward(self, x: np.ndarray) -> np.ndarray:
        """See `Transform.backward`."""
        if self._only_links:
            return self._links.backward(x)
        theta = self._fixed_values.copy()
        theta[self._columns] = self._links.backward(x[: self._n_links])
        if self._joint:
            theta[self._joint.columns] = self._joint.backward(x[self._n_links :])
        return theta

    def at_points(self, xs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """theta (m, P) at the points (m, size), and the Jacobians (m, P, size), or their diagonals if that is all."""
        if self._only_links:
            return self._links.backward(xs), self._links.derivative(xs)
        return np.array([self.backward(x) for x in xs]), np.array([self.jvp(x, np.eye(self.size)) for x in xs])

    def jvp(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """See `Transform.jvp`."""
        if self._only_links:
            return np.ascontiguousarray(self.vjp(x, directions))  # J is diagonal
        n = self._n_links
        result = np.zeros((len(self._fixed_values), *directions.shape[1:]))
        result[self._columns] = (directions[:n].T * self._links.derivative(x[:n])).T
        if self._joint:
            result[self._joint.columns] = self._joint.jacobian(x[n:]) @ directions[n:]
        return result

    def vjp(self, x: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """See `Transform.vjp`."""
        if self._only_links:
            return (gradients.T * self._links.derivative(x)).T
        n = self._n_links
        result = (gradients[self._columns].T * self._links.derivative(x[:n])).T
        if self._joint:
            return np.concatenate([result, self._joint.jacobian(x[n:]).T @ gradients[self._joint.columns]])
        return result

    def hessian_term(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """See `Transform.hessian_term`."""
        n = self._n_links
        result = np.zeros((self.size, self.size))
        diagonal = gradient[self._columns] * self._links.derivative(x[:n]) * self._links.log_jac_gradient(x[:n])
        np.fill_diagonal(result[:n, :n], diagonal)
        if self._joint:
            result[n:, n:] = self._joint.hessian_term(x[n:], gradient[self._joint.columns])
        return result

    def pulled_back(self, x: np.ndarray, at: Evaluation) -> Evaluation:
        """See `Transform.pulled_back`."""
        return self._links.pulled_back(x, at) if self._only_links else super().pulled_back(x, at)

    def log_jac_det(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        """See `Transform.log_jac_det`. The Jacobian is block diagonal, so the links' and the joint block's add."""
        n = self._n_links
        linked = x[:n] if self._joint else x
        value = self._links.log_jac(linked)
        gradient = self._links.log_jac_gradient(linked)
        parts = []
        if self._joint:
            parts = [term.total(x[n:], max(order, 1)) for term in self._joint.log_jac_terms]
            gradient = np.concatenate([gradient, np.zeros(self._joint.size)])
            for part in parts:
                value += part.value
                gradient[n:] += part.gradient
        if order < 2:
            return Evaluation(value, gradient if order else None)
        hessian = np.zeros((self.size, self.size))
        np.fill_diagonal(hessian[:n, :n], self._links.log_jac_curvature(linked))
        for part in parts:
            hessian[n:, n:] += part.hessian
        return Evaluation(value, gradient, hessian if basis is None else basis.T @ hessian @ basis)

    def linearised(self, x: np.ndarray) -> tuple[np.ndarray, float, Pullback]:
        """See `Transform.linearised`. It can be recorded."""
        linked = x[: self._n_links]
        theta = np.array(self._fixed_values, like=x)
        theta[self._columns] = self._links.backward(linked)
        log_jac = self._links.log_jac(linked)

        def by_links(gradient: np.ndarray) -> np.ndarray:
            return gradient[self._columns] * self._links.derivative(linked) + self._links.log_jac_gradient(linked)

        if not self._joint:
            return theta, log_jac, by_links
        columns = self._joint.columns
        theta[columns], joint_log_jac, by_joint = self._joint.linearised(x[self._n_links :])
        return theta, log_jac + joint_log_jac, lambda g: np.concatenate([by_links(g), by_joint(g[columns])])

    @property
    def log_jac_constant(self) -> float:
        """What `log_jac_det` leaves out: the log width of each range that has two bounds."""
        return float(np.log(self._links.upper - self._links.lower)[self._links.kinds == Kind.LOGIT].sum())

    def lift(self, x: np.ndarray) -> np.ndarray:
        """x itself, since this transform restricts no other."""
        return x

    def resolution(self, x: np.ndarray) -> np.ndarray:
        """See `Transform.resolution`."""
        n = self._n_links
        result = np.spacing(np.abs(x))
        through_theta = np.spacing(np.abs(self._links.backward(x[:n]))) / np.abs(self._links.derivative(x[:n]))
        result[:n] = np.maximum(result[:n], np.minimum(through_theta, 1.0))
        return result

    def exhausted(self, x: np.ndarray) -> np.ndarray:
        """See `Transform.exhausted`."""
        n = self._n_links
        theta = self._links.backward(x[:n])
        room = self._link_bounds.room(theta)
        least_room = np.maximum(1 / EXTREME, LAST_DIGITS * np.spacing(np.abs(theta)))
        links_exhausted = (room < least_room) | (np.abs(theta) > EXTREME)
        if not self._joint:
            return links_exhausted
        columns = self._joint.columns
        vanished = columns[self._positive[columns] & (self._joint.backward(x[n:]) < 1 / EXTREME)]
        to_blame = np.isin(self._joint.owners, vanished)
        if len(vanished) and not to_blame.any():
            to_blame[:] = True  # the last element of a simplex has no coordinate of its own
        return np.concatenate([links_exhausted, to_blame | (np.abs(x[n:]) > EXTREME)])


def _joint_block(problem: Problem, free: np.ndarray) -> JointTransform | None:
    """The transform of the joint variables that have a free element, and of those that their transforms read."""
    moving = [p for p in problem.parameters if not p.elementwise and free[problem.layout.columns[p.name]].any()]
    if not moving:
        return None
    needed = set(ancestors([p.maps[1] for p in moving if p.maps]))
    together = [p for p in problem.parameters if p in moving or p.value in needed]
    return JointTransform(problem, together)


def undefined_evaluation(size: int, order: int, basis: np.ndarray | None) -> Evaluation:
    """NaN in the shapes of an evaluation in `size` coordinates, for a point at which a transform has no value."""
    if order == 0:
        return Evaluation(np.nan)
    if order == 1:
        return Evaluation(np.nan, np.full(size, np.nan))
    width = size if basis is None else basis.shape[1]
    return Evaluation(np.nan, np.full(size, np.nan), np.full((width, width), np.nan))
