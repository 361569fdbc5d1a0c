"""The evidence p(y), which is the integral of p(y | theta) p(theta), and Bayes factors.

It is found by `importance` sampling if there are few parameters, and otherwise, or if that is in doubt, by `bridge`
sampling. Both work in the sampler's coordinates z, where the posterior is nearly normal. The sampler's density drops
the constants of priors and Jacobians. They are recovered all at once, by comparing it at a point with the model's
whole density times the determinant of the map from z. A second point checks that the gap is a constant.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mapfit.errors import ModelError, generator, listing, warn
from mapfit.estimate.estimate import Estimate, SearchSettings
from mapfit.estimate.reestimate import reestimate
from mapfit.hessian.objective import TransformedDensity
from mapfit.inference.hypotheses import null_values
from mapfit.inference.same_data import same_data
from mapfit.inference.unrestricted import unrestricted
from mapfit.marginal.density import MarginalDensity
from mapfit.numerics.threads import one_blas_thread
from mapfit.numerics.tolerances import FIXED_INSIDE_BOUND
from mapfit.posterior.angles import for_angles
from mapfit.posterior.bridge import bridge
from mapfit.posterior.importance import AtPoints, LogIntegral, Proposal, importance
from mapfit.posterior.last_digits import TINY, limits_reached, lost_shares
from mapfit.posterior.modes import (
    MOST_IMAGES,
    MOST_LABELLED_MODES,
    Mode,
    labelled_modes_of,
    lost_effect_mode,
    lost_modes,
)
from mapfit.posterior.normalised import log_orderings, unnormalised, without_fixed_priors
from mapfit.posterior.nuts import Settings, Tuning, run_chains
from mapfit.posterior.product_map import product_map
from mapfit.posterior.propriety import propriety
from mapfit.posterior.sample import (
    CAREFUL,
    NEARLY_NORMAL,
    ORDINARY,
    SPREAD,
    WARM_UP_RUN,
    allowing_for_jumps,
    along_its_ridge,
    maxima_met,
    needs_shorter_steps,
    posterior_mode,
    prepared,
)
from mapfit.posterior.superposition import superposed
from mapfit.posterior.whitening import Preconditioner, Whitened, log_posterior, preconditioner_for, whiten
from mapfit.target import Target

# In more dimensions than this, the weights of importance sampling are seldom even enough to be worth trying.
MOST_WEIGHED = 30
# Up to so many dimensions its mixture follows any skew unaided.
FEW_AXES = 3
# Its first round has so many draws where the density is machine code, and where it needs Python.
FIRST_ROUND, FIRST_ROUND_IN_PYTHON = 4000, 400
# The first run of the chains, and the most draws in each chain of a later one.
FIRST_RUN = Settings(draws=600, chains=2)
MOST_DRAWS = 30_000
# The runs for a small model take about so many steps at most, in all. One that needs Python costs a hundred times as
# much, and so its trees are also no deeper than this.
MOST_STEPS, MOST_STEPS_IN_PYTHON, DEEPEST_IN_PYTHON = 5_000_000, 60_000, 5
# A later run is this much longer than the error of the last one calls for, so that it is usually the last.
SPARE_DRAWS = 1.5
# If the run would have to be this many times as long, the posterior is first made more nearly normal.
WORTH_STRAIGHTENING = 2.5
# Above this R-hat the chains have not seen the same posterior, and no error can be estimated from them.
MOST_RHAT = 1.05
# The determinant of the sampler's map is dense, and takes about a second at this size.
MOST_COORDINATES = 3_000
# The map is differenced with at least this step in z, at points with this spread. Of this many, two are within any
# constraints.
LEAST_STEP = 1e-4
NEAR_THE_CENTRE = 0.05
CANDIDATES = 100
# So many of them give each coordinate's spread to a factor of two, which is enough to choose the step by.
POINTS_FOR_SPREADS = 5
# The constants found at two points agree to this, which is far below any Monte Carlo error.
SAME_CONSTANT = 1e-3
# A scale of zero is moved just inside its bound, which leaves its effects less spread than this.
NO_SPREAD = 100 * FIXED_INSIDE_BOUND


@np.errstate(all="ignore")
def evidence(fitted: Estimate, mc_error: float, seed: Any) -> pd.Series:
    """``log_evidence`` and its ``mc_error``, which is brought below the one given."""
    _check_error(mc_error)
    _refuse(unnormalised(fitted.target), "The model has no evidence")
    value, error = _log_evidence(fitted, mc_error, generator(seed))
    return _result("log_evidence", value, error, mc_error)


@np.errstate(all="ignore")
def bayes_factor(fitted: Estimate, null: Estimate | Mapping[Any, Any], mc_error: float, seed: Any) -> pd.Series:
    """``log_bayes_factor`` of the fit over another estimate, or over values for some parameters, and ``mc_error``."""
    _check_error(mc_error)
    random = generator(seed)
    if isinstance(null, Estimate):
        if not same_data(fitted, null):
            raise ModelError("The two fits have different responses or rows. Fit both to the same complete rows.")
        _refuse(unnormalised(fitted.target), "There is no Bayes factor against another fit")
        _refuse(unnormalised(null.target), "The null has no evidence")
    else:
        values = null_values(fitted.target, null)
        _refuse(_not_cancelling(fitted.target, ~np.isnan(values)), "There is no Bayes factor against this null")
        null = _with_fixed(fitted, values)
    below = _log_evidence(null, mc_error / math.sqrt(2), random)
    above = _log_evidence(fitted, mc_error / math.sqrt(2), random)
    return _result("log_bayes_factor", above.value - below.value, math.hypot(above.mc_error, below.mc_error), mc_error)


def _check_error(mc_error: object) -> None:
    if not (isinstance(mc_error, int | float | np.floating) and mc_error > 0):
        raise ModelError(f"mc_error must be a number above zero, such as 0.02, not {mc_error!r}.")


def _result(name: str, value: float, error: float, wanted: float) -> pd.Series:
    if error > wanted:
        warn(f"The Monte Carlo error is still {error:.2g} after the longest run. Average the results of several seeds.")
    return pd.Series({name: value, "mc_error": error}, dtype=float)


def _refuse(reasons: Mapping[str, str], verdict: str) -> None:
    if reasons:
        causes = listing(f"{name!r} {reason}" for name, reason in reasons.items())
        raise ModelError(
            f"{verdict}: {causes}. Declare a proper distribution for each. An unknown constant cancels only in "
            "bayes_factor, against a null that is a dict and leaves that parameter free."
        )


def _not_cancelling(target: Target, held: np.ndarray) -> dict[str, str]:
    """Those of `unnormalised` whose constant may change when the parameters in the mask `held` are fixed."""
    problem = target.joint.problem
    changed = set(target.problem.layout.variables(held))
    for p in problem.parameters:
        if changed.intersection(p.parents):
            changed.add(p.name)
    changed |= set(target.joint.full.priors.only("penalty").prior_names(problem.layout.mask(changed)))
    return {name: reason for name, reason in unnormalised(target).items() if name in changed}


def _with_fixed(fitted: Estimate, values: np.ndarray) -> Estimate:
    """The posterior mode with the parameters that are not NaN in `values` (P,) fixed there."""
    target = without_fixed_priors(replace(fitted.target.restricted(values), priors=True, reml=()))
    start = np.where(np.isnan(values), np.where(fitted.has_se, fitted.theta, np.nan), values)
    return reestimate(target, start, SearchSettings())


def _log_evidence(fitted: Estimate, mc_error: float, random: np.random.Generator) -> LogIntegral:
    """The log of the integral over the free parameters and the random effects, with each prior as it is written."""
    fitted.target.problem.refuse_sampling_weights("The evidence")
    fitted = unrestricted(fitted)
    mode = posterior_mode(fitted)
    target = without_fixed_priors(replace(mode.target, full=mode.target.full.without_history()))
    joint = without_fixed_priors(target.joint)
    if not joint.free.any():
        return LogIntegral(joint.full.evaluate(joint.fixed_values, 0).value, 0.0)
    mode = replace(mode, target=target)
    _require_integrable(mode, joint)
    if not target.free.any() and _has_no_spread(target, preconditioner_for(target, mode)):
        return LogIntegral(target.full.evaluate(target.fixed_values, 0).value, 0.0)
    with one_blas_thread:
        modes = labelled_modes_of(target, preconditioner_for(target, mode), maxima_met(mode, fitted))
        lost = _lost_share(target, modes[0].shape, mc_error)
        # Effects with no spread stay integrated out: Laplace's approximation of an integral over one point is exact.
        is_closed = not target.random or _has_no_spread(target, modes[0].shape)
        whole = target if is_closed else joint
        # Weights would miss the far ends of a hierarchy's funnel, and understate their error.
        result = _by_importance(target, modes, lost > 0, mc_error, random) if is_closed else None
        value, error = result or _by_chains(mode, whole, modes, mc_error, random)
    return LogIntegral(value + log_orderings(joint) + lost, error)


def _require_integrable(mode: Estimate, joint: Target) -> None:
    layout = joint.problem.layout
    transform = joint.transform
    if len(transform.tied):
        raise ModelError(
            f"Holding {listing(layout.names(transform.tied))} changes the prior of the parameters that are tied to it. "
            "Declare the smaller model, and compare the two fits."
        )
    if transform.size > MOST_COORDINATES:
        raise ModelError(
            f"The evidence is an integral over {transform.size:,} parameters and effects, and the limit is "
            f"{MOST_COORDINATES:,}. Compare such models by az.loo."
        )
    tails = propriety(mode)
    if tails.finding:
        raise ModelError(f"There is no evidence. {tails.finding.message}")
    if tails.remote:
        raise ModelError(f"The integral over {listing(tails.remote)} is infinite. Give it a proper prior.")


def _lost_share(target: Target, shape: Preconditioner, mc_error: float) -> float:
    """The share of the mass that underflows. It is known only roughly, so over half of `mc_error` is refused."""
    posterior = log_posterior(TransformedDensity(target.density, shape.transform))
    lost = lost_shares(posterior, shape.transform, target.full.bounds, shape.centre)
    if lost.sum() > mc_error / 2:
        raise ModelError(
            f"Part of the posterior of {listing(target.problem.layout.names(lost > lost.max() / 10))} lies below the "
            "smallest floating-point number, so its integral cannot be taken. Give the prior a larger concentration, "
            "or integrate the weights out, as DirichletMultinomial does."
        )
    return float(lost.sum())


def _by_importance(
    target: Target, modes: list[Mode], underflows: bool, mc_error: float, random: np.random.Generator
) -> LogIntegral | None:
    """The integral over the target's free parameters, in the coordinates z of its first mode. None if in doubt."""
    shape, bounds = modes[0].shape, target.full.bounds
    if len(shape.centre) > MOST_WEIGHED or len(modes) > MOST_IMAGES:
        return None
    posterior, to_z = whiten(target, shape), np.linalg.inv(shape.cov_factor)
    proposal = Proposal(
        special.softmax([mode.log_mass for mode in modes]),
        np.array([to_z @ (mode.shape.centre - shape.centre) for mode in modes]),
        np.array([to_z @ mode.shape.cov_factor for mode in modes]),
    )
    in_x = log_posterior(TransformedDensity(target.density, shape.transform))
    is_native = posterior.log_density.native
    by_values = not (is_native or limits_reached(in_x.value, shape.transform, bounds, shape.centre))

    def log_density(points: np.ndarray) -> np.ndarray:
        if by_values:  # which in Python saves the time of the gradient
            return np.array([in_x.value(x) for x in shape.centre + points @ shape.cov_factor.T])
        if not underflows:
            return posterior.log_density.at_rows(points)[0]
        # At a weight of zero the machine code would call on Python, only to find no density.
        weights = posterior.parameters_at(points)[:, shape.transform.coupled & (bounds.lower == 0)]
        kept = (weights > TINY).all(axis=1)
        values = np.full(len(points), -np.inf)
        values[kept] = posterior.log_density.at_rows(points[kept])[0]
        return values

    integrand: AtPoints = log_density
    # A mixture would need a component for each corner of a posterior that is skewed or split along many axes.
    has_corners = posterior.size > FEW_AXES and (len(modes) > 1 or posterior.non_normality > NEARLY_NORMAL)
    product = product_map(posterior, log_density, proposal.centres) if has_corners else None
    if product:
        integrand = partial(product.applied, log_density)
        proposal = Proposal(np.ones(1), np.zeros((1, posterior.size)), np.eye(posterior.size)[None])
    elif len(modes) > MOST_LABELLED_MODES:
        return None
    constant = _constant(posterior, target, random)
    result = importance(integrand, proposal, FIRST_ROUND if is_native else FIRST_ROUND_IN_PYTHON, mc_error, random)
    return result and LogIntegral(result.value + constant, result.mc_error)


def _by_chains(
    mode: Estimate, whole: Target, modes: list[Mode], mc_error: float, random: np.random.Generator
) -> LogIntegral:
    """By bridge sampling, the integral over the free parameters of `whole`, which may include the mode's effects."""
    target, shape = mode.target, modes[0].shape
    if len(modes) > MOST_LABELLED_MODES or (target.random and lost_modes(target, modes, 1)):
        raise ModelError(
            "The posterior has more modes than the evidence can be added up over. Keep to one with bounds, or give "
            "a mixture's components an ordered transform."
        )

    def warm_up(posterior: Whitened) -> np.ndarray:
        return run_chains(posterior, WARM_UP_RUN, ORDINARY, SPREAD, random, None).theta.reshape(-1, posterior.size)

    if whole.random:
        posterior, tuning = whiten(target, shape), ORDINARY
        constant = _constant(posterior, whole, random)
    elif len(modes) > 1 and not target.random:
        posterior, tuning = superposed(target, modes, random), ORDINARY
        # `superposed` has the integral of the density of x itself.
        constant = _constant(whiten(target, shape), whole, random) - modes[0].log_volume
    else:
        posterior, tuning = prepared(target, mode, shape, False, warm_up)
        lost = lost_effect_mode(target, posterior.backward(np.zeros(posterior.size)))
        if lost:
            raise ModelError(f"The evidence cannot be added up over the modes of random effects. {lost.message}")
        constant = _constant(posterior, whole, random)
    value, error = _integral(posterior, allowing_for_jumps(target, posterior, tuning), mc_error, random)
    return LogIntegral(value + constant, error)


def _has_no_spread(target: Target, shape: Preconditioner) -> bool:
    """Whether there are random effects, and the scale of every one is held at zero."""
    if not isinstance(target.full, MarginalDensity) or not (target.fixed_values == 0).any():
        return False
    effects = target.full.marginal.mode(shape.backward(np.zeros(len(shape.centre))))
    return effects is not None and bool((effects.factor.pivots**-0.5 < NO_SPREAD).all())


def _constant(posterior: Whitened, joint: Target, random: np.random.Generator) -> float:
    """log p(y, theta(z)) + log |det d theta / dz| - `posterior.log_density`, which is the same at every z."""
    transform = for_angles(joint, posterior.backward(np.zeros(posterior.size)))

    def coordinates(z: np.ndarray) -> np.ndarray:
        return transform.forward(posterior.backward(z))

    def gap(z: np.ndarray, step: float) -> float:
        jacobian = [(coordinates(z + move) - coordinates(z - move)) / (2 * step) for move in step * np.eye(len(z))]
        log_volume = transform.log_jac_det(coordinates(z), 0).value + transform.log_jac_constant
        whole = joint.full.evaluate(posterior.backward(z), 0).value + log_volume + np.linalg.slogdet(jacobian).logabsdet
        return whole - posterior.log_density(z)[0]

    candidates = random.normal(scale=NEAR_THE_CENTRE, size=(CANDIDATES, posterior.size))
    points = list(islice((z for z in candidates if math.isfinite(posterior.log_density(z)[0])), POINTS_FOR_SPREADS))
    if posterior.size == transform.size and len(points) > 1:
        # A parameter that is known to many digits, as a date may be, moves in jumps of a share r of its spread.
        # A difference is then wrong by r / step through rounding, and by step ** 2 through curvature.
        x = np.array([coordinates(z) for z in points])
        share = (transform.resolution(x[0]) * NEAR_THE_CENTRE / x.std(axis=0)).max()
        step = float(np.clip(np.cbrt(share), LEAST_STEP, 1.0))
        first, second = gap(points[0], step), gap(points[1], step)
        if abs(first - second) < SAME_CONSTANT:
            return first
    raise ModelError(
        "The posterior has no ordinary density near its centre, as when the scale of some effects is held at zero, so "
        "its integral cannot be taken. Declare the model without what is degenerate, and compare the two fits."
    )


def _integral(posterior: Whitened, tuning: Tuning, mc_error: float, random: np.random.Generator) -> LogIntegral:
    """The log of the integral over z, from longer and longer runs until its error is below `mc_error`."""
    in_z = replace(posterior, backward=lambda z: z)
    settings = FIRST_RUN
    may_straighten = True
    is_small, is_native = posterior.size <= MOST_WEIGHED, posterior.log_density.native
    steps_left = math.inf
    if is_small:
        steps_left = MOST_STEPS if is_native else MOST_STEPS_IN_PYTHON
    while True:
        if is_small and not is_native:
            tuning = replace(tuning, max_depth=min(tuning.max_depth, DEEPEST_IN_PYTHON))
        chains = run_chains(in_z, settings, tuning, SPREAD, random, None)
        steps_a_draw = settings.chains * chains.statistics["n_steps"].mean()
        steps_left -= steps_a_draw * (settings.draws + tuning.tune)
        affordable = min(steps_left / steps_a_draw - tuning.tune, MOST_DRAWS)
        may_repeat = affordable >= settings.draws
        if may_repeat and needs_shorter_steps(chains) and tuning.target_accept < CAREFUL.target_accept:
            tuning = replace(CAREFUL, adaptation=tuning.adaptation)
            continue
        result = LogIntegral(math.nan, math.inf)
        if (chains.rhat < MOST_RHAT).all():
            result = bridge(in_z.log_density, chains.theta, random)
        if result.mc_error <= mc_error or affordable <= settings.draws:
            break
        shortfall = (result.mc_error / mc_error) ** 2 if math.isfinite(result.mc_error) else 2.0
        if may_straighten and shortfall > WORTH_STRAIGHTENING:
            in_z = replace(along_its_ridge(in_z, chains), backward=lambda z: z)
            may_straighten = False
            continue
        settings = replace(settings, draws=int(min(SPARE_DRAWS * shortfall * settings.draws, affordable)))
    if not math.isfinite(result.mc_error):
        raise ModelError(
            "The chains do not agree on the posterior, so its integral is unknown. See what fit.sample() reports, and "
            "give tighter priors to the parameters that it names."
        )
    return result
