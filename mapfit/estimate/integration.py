"""Checks the integral over the random effects at an estimate, and refines it or reports that it is poor.

Only an estimate that a user asked for is checked. Profiles, tests and resamples keep the integral that it settled on.
"""

import math
import time
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from mapfit.errors import Finding, listing
from mapfit.estimate.diagnosis import Diagnosis
from mapfit.estimate.estimate import Estimate, SearchSettings, estimate
from mapfit.estimate.reestimate import reestimate, warm_start
from mapfit.marginal.accuracy import finer_nodes, integral_error
from mapfit.marginal.breaks import refuse_breaks
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.integrands import moved
from mapfit.marginal.laplace import Marginal
from mapfit.marginal.quadrature import MOST_HERMITE_NODES
from mapfit.numerics.threads import blas_for
from mapfit.target import Target

# A shift of this many standard errors takes a 95% interval's coverage down to 94%.
NOTICEABLE_SHIFT = 0.3
# For each effect. Sound fits of counts, proportions and volatilities are off by up to 0.012 in the log-likelihood.
NOTICEABLE_GAP = 0.05
# In all. It is what AIC charges for a parameter. Many effects add up to this, though each has a good integral.
NOTICEABLE_TOTAL_GAP = 1.0
# A standard error that is short by this share does about the same harm as that shift.
NOTICEABLE_CHANGE = 0.05
# A maximum is a ripple of its rule if a finer one changes the curvature by this share.
RIPPLE = 0.5
# Once quadrature is needed, nodes are added until these are all that is left.
SETTLED_SHIFT = 0.01
SETTLED_GAP = 1e-4
# An estimate at which the integral is off by more than this for each effect may be its artefact, and is no start.
MISLEADING_GAP = 0.2
# A first look at the correction takes enough draws to have seen this many effects, but no more than `QUICK_DRAWS`.
# If it finds over `WORTH_A_SECOND_LOOK` of what is noticeable, more decide: the fewer of `THOROUGH_DRAWS`, if their
# mean is `CLEAR_MARGIN` of its standard errors from the threshold. By chance, one mean of four in 200 is off that far.
QUICK_EFFECTS = 50
QUICK_DRAWS = 2
WORTH_A_SECOND_LOOK = 1 / 3
THOROUGH_DRAWS = (4, 24)
CLEAR_MARGIN = 6.0
# So do they if that margin is under this share of the threshold, which is itself no finer.
FINE_MARGIN = 0.2
# A parameter on a bound is moved inwards until the density has dropped by this, within a factor of two.
PROBED_DROP = 0.1
# The search for that distance takes at most so many steps, each by at most this factor.
MOST_PROBES = 12
LARGEST_RESCALING = 100.0
# While a better integral has the density rise there, the distance is doubled, to this many points in all.
PROBED_DOUBLINGS = 3
# A gradient with this much rounding, in standard errors, leaves those about three digits.
NOTICEABLE_ROUNDING = 3e-5
# Effects that are this many times their modes outweigh any predictor.
MAGNIFICATION = 1e6


@dataclass(frozen=True, eq=False)
class _Error:
    """What a better integral would change: each estimate, in standard errors (p,), and the log-likelihood.

    The shift of a parameter that would leave its bound is infinite. It `is_clear` if more draws would not change
    whether it is noticeable.
    """

    shifts: np.ndarray
    gap: float
    n_effects: int
    is_clear: bool

    def exceeds(self, shift: float, gap: float) -> bool:
        return bool((self.shifts > shift).any() or abs(self.gap) > gap * self.n_effects)

    @property
    def is_noticeable(self) -> bool:
        return self.exceeds(NOTICEABLE_SHIFT, NOTICEABLE_GAP)


@np.errstate(all="ignore")
def with_checked_integral(
    fitted: Estimate, initvals: np.ndarray | None = None, search: SearchSettings | None = None
) -> Estimate:
    """The estimate itself if its integral is good enough; else one with more nodes, or one with a finding.

    `initvals` and `search` are those that gave it.
    """
    if fitted.restricted is not None:  # its integral is over the coefficients too, and takes no nodes
        return replace(fitted, findings=with_checked_integral(fitted.restricted.variances).findings)
    marginal = _inexact_integral(fitted.target)
    if marginal is None:
        return _with_checked_rounding(fitted)
    began = time.perf_counter() - fitted.seconds
    refuse_breaks(fitted.target.full, fitted.theta)
    error = _error_of(fitted, marginal)
    before = fitted
    unsettled = error.is_noticeable or _has_several_peaks(fitted, marginal)
    # Laplace's numbers are the usual ones for normal effects. Others are compared with closed forms, which are exact.
    stars = marginal.integrand.stars
    if stars is not None and not stars.are_normal and fitted.target.problem.chooses_nodes:
        unsettled |= error.exceeds(SETTLED_SHIFT, SETTLED_GAP)
    while unsettled:
        nodes = _next_nodes(fitted, marginal)
        if nodes is None:
            break
        before = fitted
        target = with_nodes(fitted.target, nodes)
        if fitted.converged and abs(error.gap) < MISLEADING_GAP * error.n_effects:
            # Beside a bound that still holds, the search goes on from where it stopped.
            stays = fitted.has_se | (fitted.diagnosis.on_boundary & ~np.isinf(error.shifts))
            start = np.where(stays, fitted.target.transform.backward(fitted.unconstrained), np.nan)
            fitted = estimate(target, start, replace(search or SearchSettings(), restarts=False))
        else:
            fitted = estimate(target, initvals, search)
        marginal = _inexact_integral(fitted.target)
        assert marginal is not None
        error = _error_of(fitted, marginal)
        # Two rules can agree where a search has got lost, which says nothing of where the maximum is. And with no
        # standard error there is no shift to measure.
        is_lost = not (fitted.at_maximum and fitted.has_se.any())
        unsettled = is_lost or error.exceeds(SETTLED_SHIFT, SETTLED_GAP)
        if not (fitted.converged and fitted.has_se.any()):
            break  # where quadrature too pins nothing down, more nodes only make the search longer
    if not fitted.at_maximum:
        refuse_breaks(fitted.target.full, fitted.theta, has_failed=True)
    findings = fitted.findings
    if unsettled and _is_separated(fitted, marginal):
        fitted = _without_a_maximum(fitted)
        findings = fitted.findings
    elif _has_several_peaks(fitted, marginal):
        findings += (_several_peaks(fitted.target),)
    elif error.is_noticeable or (unsettled and _errors_differ(before, fitted)) or _is_ripple(fitted, marginal, error):
        findings += (_poor_integral(fitted.target, marginal, error),)
    elif fitted.at_maximum and abs(error.gap) > NOTICEABLE_TOTAL_GAP:
        fitted = replace(fitted, llf_gap=error.gap)
    return _with_checked_rounding(replace(fitted, findings=findings, seconds=time.perf_counter() - began))


def _with_checked_rounding(fitted: Estimate) -> Estimate:
    """The estimate, with a finding if its integral has too few digits. One on a bound or at a spike has its own."""
    density, diagnosis = fitted.target.full, fitted.diagnosis
    if not isinstance(density, MarginalDensity) or diagnosis.on_boundary.any() or diagnosis.diverging.any():
        return fitted
    if (density.bounds.room(fitted.theta) == 0).any():  # a scale that is fixed at zero pins its effects on purpose
        return fitted
    mode = density.marginal.mode(fitted.theta)
    if mode is None or not mode.rounding(density.marginal.integrand.effects) > NOTICEABLE_ROUNDING:
        return fitted
    message = (
        f"The data fix {listing(fitted.target.random) or 'the coefficients'} so precisely, beside their size, that the "
        "integral over them is partly lost in rounding, and the estimates and standard errors are unreliable. That is "
        "so when the residuals are millions of times smaller. Fit the means of the smallest groups instead, without "
        "those groups' effects, and take any large constant out of the response."
    )
    finding = Finding("approximation", fitted.target.problem.layout.names(fitted.target.free), message)
    return replace(fitted, findings=(finding, *fitted.findings))


def with_nodes(target: Target, nodes: int) -> Target:
    """The target with its effects integrated on so many nodes."""
    assert isinstance(target.full, MarginalDensity)
    return replace(target, full=target.full.with_nodes(nodes))


def on_one_integral(first: Estimate, second: Estimate) -> tuple[Estimate, Estimate]:
    """Two estimates whose likelihoods are to be compared, on the same nodes: the more, if both can take them.

    An integral's error may be small beside the estimates' and yet large beside a test's statistic. A number of nodes
    that the user gave stays, and so does an integral that is exact or has no quadrature.
    """

    def most_nodes(fitted: Estimate) -> int | None:
        marginal = _inexact_integral(fitted.target)
        stars = marginal.integrand.stars if marginal and fitted.target.problem.chooses_nodes else None
        return None if stars is None else stars.most_nodes

    wanted = max(first.target.problem.quadrature, second.target.problem.quadrature)
    nodes = min(wanted, most_nodes(first) or wanted, most_nodes(second) or wanted)

    def on_nodes(fitted: Estimate) -> Estimate:
        if most_nodes(fitted) is None or fitted.target.problem.quadrature == nodes:
            return fitted
        return reestimate(with_nodes(fitted.target, nodes), warm_start(fitted), SearchSettings(restarts=False))

    return on_nodes(first), on_nodes(second)


def _inexact_integral(target: Target) -> Marginal | None:
    density = target.full
    if isinstance(density, MarginalDensity) and not density.marginal.integrand.is_gaussian:
        return density.marginal
    return None


def _has_several_peaks(fitted: Estimate, marginal: Marginal) -> bool:
    """Whether the search failed, and the likely cause is that the effects have several modes."""
    return not fitted.at_maximum and marginal.found_nonconcave


def _is_separated(fitted: Estimate, marginal: Marginal) -> bool:
    """Whether the effects alone tell every response, and no prior holds their scale back.

    Each response then has a probability of over a half at their mode, and keeps it as they are magnified. That alone
    does not rule out a maximum, since an offset or a fixed value can set the scale, so the finest rule must fail too.
    """
    target, mode = fitted.target, marginal.mode(fitted.theta)
    if mode is None or marginal.integrand.stars is None or not target.problem.chooses_nodes:
        return False
    scales, priors = target.transform.owners[target.transform.scales], target.density.priors
    if not len(scales) or (priors.terms and priors.evaluate(fitted.theta, 1).gradient[scales].any()):
        return False
    effects, likelihood = marginal.integrand.effects, marginal.joint.only("likelihood")
    magnified = moved(mode.point, effects, MAGNIFICATION * mode.point[effects])
    rows = np.array([likelihood.by_element(point) for point in (mode.point, magnified)])
    return bool(((rows > -math.log(2)) & (rows <= 0)).all())


def _without_a_maximum(fitted: Estimate) -> Estimate:
    """The estimate for separated responses. Its own diagnosis is only of the ripples of an unsettled rule."""
    target = fitted.target
    none = np.zeros_like(target.free)
    diagnosis = Diagnosis("not_converged", none, none, np.zeros(len(none)), none, none, none, none)
    effects = listing(target.random)
    message = (
        f"The effects {effects} tell every response exactly, as when the rows of each group all agree. Nothing then "
        "limits their spread: it grows as the integral is refined, so the values shown are not estimates. Fit one row "
        f"for each group without {effects}, or give their scale an informative prior."
    )
    finding = Finding("no_finite_optimum", target.problem.layout.names(target.free), message)
    return replace(fitted, diagnosis=diagnosis, findings=(finding,), cov_factor=fitted.cov_factor[:, :0])


def _errors_differ(before: Estimate, after: Estimate) -> bool:
    """Whether the last nodes changed a standard error. Ripples of a rule can make a maximum where there is none."""
    changed = np.abs(after.std_errors / before.std_errors - 1) > NOTICEABLE_CHANGE
    return bool(changed.any() or (before.has_se.any() and not after.has_se.any()))


def _is_ripple(fitted: Estimate, marginal: Marginal, error: _Error) -> bool:
    """Whether the maximum of a rule that the user chose owes its curvature to that rule."""
    nodes = finer_nodes(marginal)
    if fitted.target.problem.chooses_nodes or marginal.nodes == 1 or nodes is None:
        return False
    if not (error.shifts > SETTLED_SHIFT).any():
        return False
    own, better = (x.evaluate(fitted.theta, 2, fitted.cov_factor).hessian for x in (marginal, marginal.on(nodes)))
    return bool(np.abs(better - own).max() > RIPPLE)


def _next_nodes(fitted: Estimate, marginal: Marginal) -> int | None:
    """The number of nodes to fit with next, or None if the integral is not to be refined further."""
    stars = marginal.integrand.stars
    if stars is None or not fitted.target.problem.chooses_nodes:
        return None
    # Where a mode splits in two, nodes that stay near it are no better than Laplace's one.
    nodes = stars.finer(
        max(marginal.nodes, MOST_HERMITE_NODES) if _has_several_peaks(fitted, marginal) else marginal.nodes
    )
    if nodes is None or nodes > stars.most_nodes:
        return None
    # A rule is tried for the price of two gradients, so the fits with those that would not be enough are passed over.
    enough: int | None = nodes if fitted.converged and fitted.has_se.all() else None
    while enough is not None and enough <= stars.most_nodes and stars.finer(enough) is not None:
        with blas_for(len(fitted.theta)):
            error = _error_from(fitted, marginal.on(enough), 1)
        if not error.exceeds(SETTLED_SHIFT, SETTLED_GAP):
            return enough
        enough = stars.finer(enough)
    return nodes


def _error_of(fitted: Estimate, marginal: Marginal) -> _Error:
    n_effects = len(marginal.integrand.effects)
    with blas_for(len(fitted.theta)):
        error = _error_from(fitted, marginal, min(math.ceil(QUICK_EFFECTS / n_effects), QUICK_DRAWS))
        suspect = error.exceeds(WORTH_A_SECOND_LOOK * NOTICEABLE_SHIFT, WORTH_A_SECOND_LOOK * NOTICEABLE_GAP)
        if suspect and finer_nodes(marginal) is None:
            for draws in THOROUGH_DRAWS:
                error = _error_from(fitted, marginal, draws)
                if error.is_clear:
                    break
        for position in np.flatnonzero(fitted.diagnosis.on_boundary & fitted.converged).tolist():
            error.shifts[position] = math.inf if _rises_inside(fitted, marginal, position) else 0.0
    return error


def _error_from(fitted: Estimate, marginal: Marginal, draws: int) -> _Error:
    """The shifts are one Newton step, L L' d, where L L' is the covariance and d the change in the gradient."""
    cov_factor = fitted.cov_factor if fitted.has_se.any() else fitted.cov_factor[:, :0]
    errors = integral_error(marginal, fitted.theta, cov_factor, draws)
    shifts = np.nan_to_num(cov_factor @ errors[1:] / fitted.std_errors[:, None])
    n_effects = len(marginal.integrand.effects)
    shares = np.vstack([shifts / NOTICEABLE_SHIFT, errors[0] / (NOTICEABLE_GAP * n_effects)])
    sizes, margins = np.abs(shares.mean(axis=1)), _margins(shares)
    is_clear = bool((sizes - margins > 1).any() or ((sizes + margins < 1) | (margins < FINE_MARGIN)).all())
    return _Error(np.abs(shifts.mean(axis=1)), float(errors[0].mean()), n_effects, is_clear)


def _margins(estimates: np.ndarray) -> np.ndarray:
    """How far the mean along the last axis may be from the truth. A single estimate is a quadrature's, and has none."""
    return CLEAR_MARGIN * estimates.std(axis=-1) / math.sqrt(max(estimates.shape[-1] - 1, 1))


def _rises_inside(fitted: Estimate, marginal: Marginal, position: int) -> bool:
    """Whether, with a better integral, the density rises noticeably as one parameter leaves its bound.

    At a scale of zero the gradient vanishes with any integral, so the values are compared instead.
    """
    theta, density = fitted.theta, fitted.target.density
    lower, upper = density.bounds.lower[position], density.bounds.upper[position]
    if theta[position] not in (lower, upper):
        return False
    inwards = np.where(np.arange(len(theta)) == position, 1.0 if theta[position] == lower else -1.0, 0.0)
    furthest = (upper - lower) / 2

    def drop(distance: float) -> float:
        return fitted.value - density.evaluate(theta + distance * inwards, 0).value

    @cache
    def gaps(distance: float, draws: int) -> np.ndarray:
        return integral_error(marginal, theta + distance * inwards, np.zeros((len(theta), 0)), draws)[0]

    def gain_at(distance: float) -> float:
        for draws in THOROUGH_DRAWS:
            gains = gaps(distance, draws) - gaps(0.0, draws) - drop(distance)
            if len(gains) == 1 or gains.mean() + _margins(gains) < 0:
                break
        return float(gains.mean())

    distance = min(1 / LARGEST_RESCALING, furthest)
    for _ in range(MOST_PROBES):
        share = np.nan_to_num(drop(distance) / PROBED_DROP, nan=np.inf)
        if 1 / 2 < share < 2 or (share < 1 and distance == furthest):
            break
        rescaling = np.clip(np.maximum(share, 0.0) ** -0.5, 1 / LARGEST_RESCALING, LARGEST_RESCALING)
        distance = min(distance * rescaling, furthest)
    for _ in range(PROBED_DOUBLINGS):
        gain = gain_at(distance)
        if gain > NOTICEABLE_SHIFT**2 / 2:  # what a move of that many standard errors to a maximum gains
            return True
        if not gain > 0:
            break
        distance = min(2 * distance, furthest)
    return False


def _poor_integral(target: Target, marginal: Marginal, error: _Error) -> Finding:
    layout = target.problem.layout
    names = layout.names(error.shifts > NOTICEABLE_SHIFT)
    changes = []
    freed = np.isinf(error.shifts)
    shifted = (error.shifts > NOTICEABLE_SHIFT) & ~freed
    if freed.any():
        changes.append(f"take {listing(layout.names(freed))} off the edge of the parameter space")
    if shifted.any():
        changes.append(
            f"move {listing(layout.names(shifted))} by about {error.shifts[shifted].max():.1f} standard errors"
        )
    if abs(error.gap) > NOTICEABLE_GAP * error.n_effects:
        changes.append(f"change the log-likelihood, and so AIC and tests, by about {error.gap:+.2g}")
    if not changes:
        changes.append("change the standard errors. The likelihood may rise for ever as the effects' scale grows")
    remedy = "Sample the model with mcmc=True, which needs no such approximation."
    if target.problem.integrated_coefficients:
        remedy = f"REML takes no quadrature, so try without it. {remedy}"
    elif marginal.integrand.stars is None:
        remedy = f"These effects are too closely tied for quadrature. {remedy}"
    elif not target.problem.chooses_nodes:
        remedy = 'Fit again with quadrature="auto", which adds nodes until they are enough.'
    way = "Laplace's approximation" if marginal.nodes == 1 else f"Quadrature with {marginal.nodes} nodes"
    message = (
        f"{way} is poor here, as it is when the data say little about each effect: a better integral would "
        f"{' and '.join(changes)}. {remedy}"
    )
    return Finding("approximation", names or layout.names(target.free), message)


def _several_peaks(target: Target) -> Finding:
    message = (
        f"Given the data, {listing(target.random)} can have several peaks, as with a heavy-tailed response in small "
        "groups, and an integral around one of them is then unreliable. Sample the model with pm.sample instead."
    )
    return Finding("approximation", target.problem.layout.names(target.free), message)
