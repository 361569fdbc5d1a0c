"""Restricted maximum likelihood (REML): the likelihood with the coefficients of the mean integrated out.

With l the joint log density of the coefficients b, the effects u and the other parameters v, mostly variances,

    restricted log-likelihood(v) = log of the integral of exp(l(b, u, v)) db du

(Harville 1974, Biometrika 61, 383-385). It is found as any marginal likelihood is, and is exact for a linear model
with a Normal response. The coefficients are then put back, at their joint mode with the effects.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg

from mapfit.compat.pymc import family_name
from mapfit.errors import ModelError, listing
from mapfit.estimate.diagnosis import Ray
from mapfit.estimate.reach import reaching_estimate
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.laplace import Marginal
from mapfit.model.identity import NORMAL_FAMILIES
from mapfit.numerics.threads import blas_for
from mapfit.numerics.tolerances import SAME_MAXIMUM
from mapfit.target import Target

if TYPE_CHECKING:
    from mapfit.estimate.estimate import Estimate

# A coefficient whose variance the others inflate by more than this may be aliased with them.
NEARLY_ALIASED = 1e11
# In standard errors. Variances are differenced over the shortest step, which leaves degrees of freedom six digits,
# or over more where near aliasing, among the coefficients or with the effects, has left them fewer.
SHORTEST_STEP = 2e-3
LONGEST_STEP = 0.5
# What rounding does to a covariance, as a share of it, for each unit of a coefficient's variance inflation.
COVARIANCE_ROUNDING = 1e-13
# A variance that changes by less than this share along an irregular direction is constant along it.
CONSTANT_VARIANCE = 1e-3
# A parameter is tried at these multiples of its start, which may be too small to matter.
PROBED_MULTIPLES = np.array([0.5, *30.0 ** np.arange(1, 9)])
# A log-likelihood that then changes by this much plainly depends on it.
PLAIN_CHANGE = 1e-3
# A standard error of this many times its estimate may belong to a parameter that does not matter.
VAST_ERROR = 10.0

# Maximises a target from start values (p,), which are NaN where there is none.
type Maximiser = Callable[[Target, np.ndarray], "Estimate"]


@dataclass(frozen=True, eq=False)
class Restricted:
    """What a REML estimate of c coefficients has beyond any other.

    Its covariance factor is [L, M]. L L' is the coefficients' covariance given the rest, and the r columns of M are
    those of `variances`: the maximum of the restricted likelihood itself, in which the coefficients count as fixed.
    The coefficients' rows of M are `following`.
    """

    variances: "Estimate"

    @property
    def positions(self) -> np.ndarray:
        """The coefficients' places in the parameter vector, (c,)."""
        return np.array(self.variances.target.problem.integrated_coefficients)

    @cached_property
    def is_normal(self) -> bool:
        """Whether the response is Normal, as declared or as the density's form shows. Its tests are then t and F."""
        target = self.variances.target
        structure = target.problem.structure
        families = {family_name(structure.named[name]) for name in structure.responses}
        is_declared = bool(families) and families <= set(NORMAL_FAMILIES)
        return is_declared or _marginal(target).integrand.is_gaussian

    @cached_property
    def cov_factor(self) -> np.ndarray:
        """The coefficients' rows of L, a lower triangle (c, c)."""
        return _cholesky(_covariance(self.variances.target, self.variances.theta))

    @cached_property
    def inflation(self) -> float:
        """The greatest ratio of a coefficient's variance to that which is left given those before it."""
        return float(np.max((self.cov_factor**2).sum(axis=1) / self.cov_factor.diagonal() ** 2))

    def whitened_covariance(self, theta: np.ndarray) -> np.ndarray:
        """L^-1 C L^-T, (c, c), where C is the coefficients' covariance at another value of the variances."""
        whiten = partial(linalg.solve_triangular, self.cov_factor, lower=True, check_finite=False)
        return whiten(whiten(_covariance(self.variances.target, theta)).T)

    def undetermined_axes(self) -> np.ndarray:
        """The combinations (c, m) of the columns of L whose variance changes along an irregular direction."""
        identity = np.eye(len(self.positions))
        axes = [identity[:, :0]]
        for ray in self.variances.diagnosis.rays:
            change = self.whitened_covariance(ray.point) - identity
            if not np.isfinite(change).all():
                return identity
            sizes, directions = np.linalg.eigh(change)
            axes.append(directions[:, np.abs(sizes) > CONSTANT_VARIANCE])
        return np.hstack(axes)

    def slopes_of(self, function: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
        """The derivative of a function of the parameter vector along each of the r columns of M."""
        mode = _marginal(self.variances.target).mode(self.variances.theta)
        inflation = np.nan if mode is None else mode.factor.inflation.max(initial=self.inflation)
        length = np.clip(np.cbrt(COVARIANCE_ROUNDING * inflation), SHORTEST_STEP, LONGEST_STEP)
        with blas_for(len(self.positions)):
            return self.variances.slopes_of(function, length)

    @cached_property
    def covariance_slopes(self) -> list[np.ndarray]:
        """The derivative (c, c) of `whitened_covariance` along each column of M."""
        return self.slopes_of(self.whitened_covariance)

    def following(self) -> np.ndarray:
        """The derivative (c, r) of the coefficients' mode along each column of M (Kass and Steffey 1989, JASA 84).

        It is left out, as in lme4, where the rest only set a Normal's covariance: they are then orthogonal to the
        coefficients. A cutpoint, a share of zeros or another parameter of the mean is not.
        """
        target = self.variances.target
        shape = len(self.positions), self.variances.cov_factor.shape[1]
        if self.is_normal and not target.reml_leaves_mean:
            return np.zeros(shape)
        slopes = self.slopes_of(lambda theta: _at_mode(target, theta)[self.positions])
        return np.reshape(slopes, shape[::-1]).T


def _marginal(target: Target) -> Marginal:
    assert isinstance(target.full, MarginalDensity)
    return target.full.marginal


def _at_mode(target: Target, theta: np.ndarray) -> np.ndarray:
    """`theta` (p,), with the coefficients at their joint mode with the effects. They are NaN if there is none."""
    marginal, positions = _marginal(target), list(target.problem.integrated_coefficients)
    mode, theta = marginal.mode(theta), theta.copy()
    theta[positions] = np.nan if mode is None else mode.point[marginal.others][positions]
    return theta


def _covariance(target: Target, theta: np.ndarray) -> np.ndarray:
    """The coefficients' block (c, c) of H^-1, which for a linear model is (X' V^-1 X)^-1. NaN if there is no mode."""
    count = len(target.problem.integrated_coefficients)
    mode = _marginal(target).mode(theta)
    if mode is None:
        return np.full((count, count), np.nan)
    size = mode.factor.pattern.size
    return mode.factor.solve(np.eye(size, count, count - size))[-count:]


def _cholesky(covariance: np.ndarray) -> np.ndarray:
    try:
        return linalg.cholesky(covariance, lower=True)
    except ValueError:
        return np.full(covariance.shape, np.nan)


def restricted_estimate(target: Target, initvals: np.ndarray, maximise: Maximiser) -> "Estimate":
    """The REML estimate of a target that has `integrated` coefficients. `initvals` (p,) is NaN where none is given."""
    integrated, problem = target.integrated, target.problem
    plain = replace(target, reml=())
    positions = tuple(np.flatnonzero(integrated).tolist())
    inner = plain.on(replace(problem, integrated_coefficients=positions, chooses_nodes=False))
    start = np.where(np.isnan(initvals), problem.start, initvals)
    if not _marginal(inner).integrand.is_gaussian and np.isnan(initvals[integrated]).any():
        # The inner solve has no restarts, and a mean that is not linear may need them.
        mle = maximise(plain, initvals)
        _require_coefficients(mle, integrated)
        start = mle.theta
        initvals = np.where(mle.has_se, mle.theta, initvals)
    inner = replace(inner, fixed_values=np.where(integrated, start, target.fixed_values))
    try:
        variances = maximise(inner, np.where(integrated, np.nan, initvals))
    except ModelError:
        _require_coefficients(maximise(plain, initvals), integrated)
        raise
    with blas_for(len(positions)):
        fitted = _with_coefficients(target, variances)
    assert fitted.restricted is not None
    if not fitted.converged or fitted.diagnosis.unidentified.any() or not fitted.restricted.inflation < NEARLY_ALIASED:
        _require_coefficients(maximise(plain, initvals), integrated)
    # Rounding can give a level likelihood a maximum that passes for regular, with a vast error.
    if not variances.diagnosis.is_regular or (variances.std_errors > VAST_ERROR * np.abs(variances.theta)).any():
        _refuse_absorbed(variances, plain)
    _refuse_unbounded(variances)
    return fitted


def _refuse_absorbed(variances: "Estimate", plain: Target) -> None:
    """Refuse a parameter that the full likelihood of `plain` depends on, and the restricted one does not.

    A search along it follows rounding and may end anywhere, so it is probed at the start, and not at the estimate.
    """
    marginal = _marginal(variances.target)
    mode = marginal.mode(variances.path[0])
    if mode is None:
        return
    start = mode.point[marginal.others]

    def changes(target: Target, position: int) -> np.ndarray:
        points = np.tile(start, (len(PROBED_MULTIPLES), 1))
        points[:, position] = PROBED_MULTIPLES * (start[position] or 1)
        level = target.density.evaluate(start, 0).value
        return np.array([abs(target.density.evaluate(point, 0).value - level) for point in points])

    absorbed = []
    for position in np.flatnonzero(variances.target.free).tolist():
        is_level = changes(variances.target, position) < SAME_MAXIMUM
        if is_level[0] and (changes(plain, position)[is_level] > PLAIN_CHANGE).any():
            absorbed.append(position)
    if absorbed:
        raise ModelError(
            f"The restricted likelihood (REML) does not depend on {listing(plain.problem.layout.names(absorbed))}: "
            "the coefficients absorb all that it describes, as when a factor is both a fixed and a random term. Drop "
            "one of the two."
        )


def _refuse_unbounded(fitted: "Estimate") -> None:
    """Refuse a likelihood, full or restricted, that grows without limit. Rounding may hide that in one of the two."""
    if fitted.diagnosis.status == "unbounded":
        raise ModelError(f"REML has no residual variation to work with. {fitted.findings[0].message}")


def _require_coefficients(mle: "Estimate", integrated: np.ndarray) -> None:
    """Refuse to integrate over coefficients that have no estimate by maximum likelihood."""
    diagnosis, layout = mle.diagnosis, mle.target.problem.layout
    _refuse_unbounded(mle)
    if diagnosis.at_maximum and (diagnosis.diverging & integrated).any():
        raise ModelError(
            f"REML integrates over {listing(layout.names(diagnosis.diverging & integrated))}, which has no finite "
            "estimate, so there is no restricted likelihood. Fit by maximum likelihood to see the cause."
        )
    aliased = np.flatnonzero(diagnosis.unidentified & integrated)[::-1]
    if not len(aliased):
        return
    steps = np.array([ray.step[aliased] for ray in diagnosis.rays])
    steps = steps / np.abs(steps).max(axis=0, initial=np.finfo(float).tiny)
    pivots = linalg.qr(steps, mode="r", pivoting=True)[1][: max(diagnosis.n_null_directions, 1)]
    remedy = dict.fromkeys(layout.names(np.sort(aliased[pivots])), 0)
    raise ModelError(
        f"The data do not determine {listing(layout.names(aliased[::-1]))}, as when predictors are collinear, so REML "
        f"cannot integrate over them. Drop the redundant terms, or pass fixed={remedy!r}."
    )


def _with_coefficients(target: Target, variances: "Estimate") -> "Estimate":
    """The estimate of all the parameters of `target`, from the maximum of its restricted likelihood."""
    integrated, theta = target.integrated, _at_mode(variances.target, variances.theta)
    theta = np.where(np.isnan(theta), variances.theta, theta)
    fixed_values = np.where(integrated, theta, variances.target.fixed_values)
    restricted = Restricted(
        replace(variances, theta=theta, target=replace(variances.target, fixed_values=fixed_values))
    )
    count = int(integrated.sum())
    own_columns, other_columns = np.zeros((len(theta), count)), variances.cov_factor.copy()
    has_se = variances.has_se.copy()
    unmeasured = None
    if variances.at_maximum and np.isfinite(restricted.cov_factor).all():
        own_columns[integrated], other_columns[integrated] = restricted.cov_factor, restricted.following()
        changing = own_columns @ restricted.undetermined_axes()
        has_se |= integrated & ((changing**2).sum(axis=1) <= CONSTANT_VARIANCE * (own_columns**2).sum(axis=1))
        unmeasured = changing if changing.size else None

    def at_modes(point: np.ndarray) -> np.ndarray:
        return np.where(integrated, theta, point)

    diagnosis = variances.diagnosis
    rays = tuple(Ray(at_modes(ray.origin), at_modes(ray.point)) for ray in diagnosis.rays)
    # A coefficient has no transform, so it is its own coordinate.
    unconstrained = theta[target.transform.owners]
    unconstrained[~integrated[target.transform.owners]] = variances.unconstrained
    owners = target.transform_at(unconstrained)[0].owners
    gradient = np.zeros(len(owners))
    gradient[~integrated[owners]] = variances.gradient
    return replace(
        variances,
        target=reaching_estimate(target, theta),
        theta=theta,
        unconstrained=unconstrained,
        cov_factor=np.hstack([own_columns, other_columns]),
        diagnosis=replace(diagnosis, has_se=has_se, rays=rays),
        n_params=variances.n_params + count,
        gradient=gradient,
        path=at_modes(variances.path),
        unmeasured=unmeasured,
        other_maxima=(),
        restricted=restricted,
    )
