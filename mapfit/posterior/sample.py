"""From an estimate to draws of the posterior of the model as declared."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from mapfit.errors import Finding, ModelError, generator, listing, warn
from mapfit.estimate.estimate import Estimate, SearchSettings, estimate
from mapfit.estimate.reestimate import reestimate
from mapfit.inference.unrestricted import unrestricted
from mapfit.marginal.discrete import DiscreteGivenData
from mapfit.model.effects import with_effects
from mapfit.numerics.threads import one_blas_thread
from mapfit.posterior.constraints import whiten_within_constraints
from mapfit.posterior.maps import Reparameterisation, remove_faces, remove_funnels, remove_skew
from mapfit.posterior.modes import MOST_MODES, lost_effect_mode, lost_modes, modes_of
from mapfit.posterior.non_centred import whiten_with_effects
from mapfit.posterior.nuts import Chains, Settings, Tuning, run_chains
from mapfit.posterior.propriety import drifted_to_infinity, propriety
from mapfit.posterior.ridges import straightened
from mapfit.posterior.superposition import superposed
from mapfit.posterior.whitening import Preconditioner, Whitened, preconditioner_for, whiten
from mapfit.target import Target, target_of

# For a posterior that is nearly normal once whitened, little but the step size is left to tune.
BRIEF = Tuning(150, 0.8)
ORDINARY = Tuning(300, 0.9)
# A ridge that has been straightened still bends at its ends, which few of the draws that it was learned from reached.
ALONG_A_RIDGE = Tuning(300, 0.95)
# For a posterior whose correlations the Hessian could not tell.
UNKNOWN_CORRELATIONS = Tuning(800, 0.85, "low_rank")
# No step is short enough for a jump in the density, and its gradient says nothing of the spread. An ordinary warm-up
# would shrink the steps until 1,023 of them went nowhere.
ACROSS_JUMPS = Tuning(500, 0.55, "draw_diag", max_depth=5)
# The second attempt, after divergences. Its steps are about a quarter as long, and nutpie's trees stop at depth 10.
CAREFUL = Tuning(500, 0.99)
DEEP_TREES = 8
# Where the mode is a kink, the error in energy falls with the step and not with its square. So this is as careful.
CAREFUL_AT_KINKS = Tuning(500, 0.95)
# That takes three times as long as the first. A share of divergences below this is only reported.
FEW_DIVERGENCES = 0.002
# Below this non-normality, brief tuning and long steps have not been seen to diverge.
NEARLY_NORMAL = 0.7
# Below this share of effective draws, the posterior is straightened and sampled again, up to so many times.
SLOW_MIXING = 0.15
# A ridge that was learned from so few is rough, and is worth learning again unless its run reaches this share.
GOOD_MIXING = 0.3
MOST_RIDGES = 3
# Fewer draws than this say too little of its shape.
FEWEST_FOR_A_RIDGE = 1000
# Nor do chains of which this share diverged even with shorter steps.
MANY_DIVERGENCES = 0.1
# A run that only finds a centre and a covariance.
WARM_UP_RUN = Settings(draws=200, chains=2)
# Chains start within this many standard deviations of the centre, and further out if another mode is known.
SPREAD = 2.0
WIDE_SPREAD = 10.0

# Takes a run's number of steps, and gives a context in which a function, if any, is told of finished ones.
type RunProgress = Callable[[int], AbstractContextManager[Callable[[int], None] | None]]


@dataclass(frozen=True, eq=False)
class PosteriorDraws:
    """Draws of the parameters of `target`, in which random effects are parameters too, and the time that they took.

    Along the `remote` parameters the posterior is improper, but only beyond a valley that no chain crosses. The draws
    cover this number of `modes`, and there is a `finding` if others were left out.
    """

    target: Target
    chains: Chains
    settings: Settings
    remote: tuple[str, ...]
    seconds: float
    modes: int = 1
    finding: Finding | None = None
    discrete: Mapping[str, np.ndarray] = field(default_factory=dict)  # draws of the variables that were summed out


def with_priors(fitted: Estimate, priors: bool) -> Estimate:
    """The same model's maximum with its priors and penalties, or without them. It is `fitted` if that is the same."""
    target = replace(fitted.target, priors=priors)
    if target.prior_names == fitted.target.prior_names:
        return fitted
    if priors:
        target = replace(target, reml=())  # REML would ignore the priors of its coefficients
    return reestimate(target, np.where(fitted.has_se, fitted.theta, np.nan), SearchSettings())


@np.errstate(all="ignore")
def sample(
    fitted: Estimate, settings: Settings, seed: object, progress: RunProgress = lambda _: nullcontext()
) -> PosteriorDraws | Finding:
    """Draws from the posterior of the model of `fitted`, with every prior, or the finding that it is improper.

    The steps are: find the mode, check the tails, look for other modes, whiten, apply the optional maps, and run NUTS.
    After divergences it is run once more with shorter steps, and after slow mixing with the ridge straightened.
    """
    fitted.target.problem.refuse_sampling_weights("The posterior")
    began = time.perf_counter()
    random = generator(seed)
    fitted = unrestricted(fitted)
    mode = posterior_mode(fitted)
    if not mode.n_params and not mode.target.random:
        raise ModelError("Every parameter is fixed, so there is no posterior to sample. Fix fewer of them.")
    tails = propriety(mode)
    if tails.finding:
        return tails.finding
    # A marginal density starts each inner solve from the last, so only a fresh one repeats a seeded run exactly.
    fresh = mode.target.full.without_history()
    target = mode.target if fresh is mode.target.full else replace(mode.target, full=fresh)

    def run(posterior: Whitened, settings: Settings, tuning: Tuning, spread: float) -> Chains:
        # Waking BLAS's threads for each gradient takes longer than its products do.
        with progress((tuning.tune + settings.draws) * settings.chains) as report, one_blas_thread:
            return run_chains(posterior, settings, tuning, spread, random, report)

    def warm_up(posterior: Whitened) -> np.ndarray:
        return run(posterior, WARM_UP_RUN, BRIEF, SPREAD).theta.reshape(-1, posterior.size)

    modes = modes_of(target, preconditioner_for(target, mode), maxima_met(mode, fitted))
    # The effects' coordinates are made for one mode of the parameters.
    kept = modes[: 1 if target.random else MOST_MODES]
    multimodal = len(kept) == 1 and mode.diagnosis.competitor is not None
    if len(kept) > 1:
        posterior = superposed(target, kept, random)
        first = ORDINARY if all(each.shape.dense for each in kept) else UNKNOWN_CORRELATIONS
    else:
        posterior, first = prepared(target, mode, kept[0].shape, multimodal, warm_up)
    first = allowing_for_jumps(target, posterior, first)

    def attempt(posterior: Whitened, tuning: Tuning, spread: float) -> Chains:
        chains = run(posterior, settings, _as_asked(tuning, settings), spread)
        may_retry = settings.target_accept is None and not drifted_to_infinity(target.joint, chains.theta)
        if may_retry and needs_shorter_steps(chains):
            is_kinked = target.joint.density.is_nonsmooth and not kept[0].shape.dense
            careful = replace(CAREFUL_AT_KINKS if is_kinked else CAREFUL, adaptation=tuning.adaptation)
            chains = run(posterior, settings, _as_asked(careful, settings), spread)
        fixed = ~target.joint.free
        chains.theta[..., fixed] = target.joint.fixed_values[fixed]  # one that was solved for is only right to rounding
        return chains

    chains = attempt(posterior, first, WIDE_SPREAD if multimodal else SPREAD)
    finding = drifted_to_infinity(target.joint, chains.theta)
    if finding:
        return finding
    for ridges in range(MOST_RIDGES):
        if not mixes_slowly(chains, GOOD_MIXING if ridges else SLOW_MIXING):
            break
        straight = along_its_ridge(posterior, chains)
        if len(kept) == 1 and not (multimodal or target.random):
            straight = remove_skew(straight)  # the density knows the ridge's ends, which the slow draws hardly reached
        again = attempt(straight, ALONG_A_RIDGE if first in (BRIEF, ORDINARY) else first, SPREAD)
        if not is_better(again, chains):
            break
        posterior, chains = straight, again
    chains = chains.without_points()
    lost = lost_modes(target, modes, len(kept))
    if target.random and not lost:
        lost = lost_effect_mode(target, posterior.backward(np.zeros(posterior.size)))
    discrete = _discrete_draws(target, chains.theta, random)
    seconds = time.perf_counter() - began
    return PosteriorDraws(target.joint, chains, settings, tails.remote, seconds, len(kept), lost, discrete)


def _discrete_draws(target: Target, thetas: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
    """The summed-out variables, drawn from their distribution given the data and each draw of the parameters."""
    if not target.problem.summed:
        return {}
    given = DiscreteGivenData(target.problem)
    drawn = given.draws(thetas, random)
    if given.is_at_a_cut(drawn):
        warn(
            f"The posterior of {listing(map(repr, drawn))} reaches the last of the values that were summed over, so "
            "its tail is cut short. Give the mean a more informative prior, or the variable an upper bound."
        )
    return drawn


def maxima_met(mode: Estimate, fitted: Estimate) -> list[np.ndarray]:
    """The other maxima of the search for the posterior's `mode`, and the fit's if it had the same parameters."""
    if fitted is mode or fitted.target.random != mode.target.random:
        return list(mode.other_maxima)
    return [*mode.other_maxima, fitted.theta, *fitted.other_maxima]


def prepared(
    target: Target,
    mode: Estimate,
    preconditioner: Preconditioner,
    multimodal: bool,
    warm_up: Callable[[Whitened], np.ndarray],
) -> tuple[Whitened, Tuning]:
    """The posterior in the sampler's coordinates, and the warm-up that its shape calls for."""
    with one_blas_thread:
        if target.random:
            posterior = whiten_with_effects(target, preconditioner)
        else:
            within = whiten_within_constraints(target, mode, preconditioner, warm_up)
            posterior = within or whiten(target, preconditioner)
        if not preconditioner.dense and posterior.faces is None:
            return posterior, UNKNOWN_CORRELATIONS
        maps: list[Reparameterisation] = [remove_faces]
        # Compressing the steep side would put a mode that lies beyond it further out of reach.
        if not multimodal:
            if not target.random and posterior.faces is None:
                log_scales = preconditioner.cov_factor[preconditioner.transform.scales]
                maps.append(partial(remove_funnels, log_scales=log_scales))
            maps.append(remove_skew)
        for reparameterise in maps:
            posterior = reparameterise(posterior)
    return posterior, BRIEF if posterior.non_normality < NEARLY_NORMAL else ORDINARY


def allowing_for_jumps(target: Target, posterior: Whitened, tuning: Tuning) -> Tuning:
    """The warm-up for a density with jumps, if this is one, and else `tuning`."""
    with one_blas_thread:
        return ACROSS_JUMPS if target.joint.density.is_nonsmooth and posterior.has_jumps else tuning


def _as_asked(tuning: Tuning, settings: Settings) -> Tuning:
    return replace(
        tuning, tune=settings.tune or tuning.tune, target_accept=settings.target_accept or tuning.target_accept
    )


def mixes_slowly(chains: Chains, share: float) -> bool:
    """Whether under this share of the draws are effective, and there are enough to learn the posterior's shape from."""
    count = chains.constrained.size
    is_telling = count >= FEWEST_FOR_A_RIDGE and chains.divergences < MANY_DIVERGENCES * count
    return is_telling and bool((chains.ess < share * count).any())


def is_better(new: Chains, old: Chains) -> bool:
    """Whether a run has more effective draws than another, and not at the price of divergences."""
    allowed = max(old.divergences, FEW_DIVERGENCES * old.constrained.size)
    return bool(np.nanmin(new.ess) > np.nanmin(old.ess) and new.divergences <= allowed)


def along_its_ridge(posterior: Whitened, chains: Chains) -> Whitened:
    """The posterior, `straightened` by the draws of these chains."""
    slowest = np.argsort(chains.ess)[: np.isfinite(chains.ess).sum()]
    count = chains.constrained.size
    points = chains.points.reshape(count, -1)
    if posterior.unbent:  # a ridge follows some parameter, which is a straight line only there
        points = replace(posterior, backward=posterior.unbent.to).parameters_at(points)
        posterior = posterior.unbent.posterior
    with one_blas_thread:
        return straightened(posterior, points, chains.theta.reshape(count, -1)[:, slowest])


def meets_jumps(chains: Chains) -> bool:
    """Whether the run was one for a density with jumps."""
    return chains.tuning.adaptation == ACROSS_JUMPS.adaptation


def needs_shorter_steps(chains: Chains) -> bool:
    """Shorter steps cure divergences, but not at jumps, nor where the paths are already as long as they may be."""
    diverged = chains.divergences > FEW_DIVERGENCES * chains.constrained.size
    return bool(diverged and not meets_jumps(chains) and chains.statistics["tree_depth"].mean() < DEEP_TREES)


def posterior_mode(fitted: Estimate) -> Estimate:
    """The maximum to start from.

    Random effects are integrated out even if the fit kept them: their joint mode is the neck of a funnel, and the
    posterior is the same either way.
    """
    target = fitted.target
    if not target.random and any(p.parents or p.value.ndim for p in target.problem.parameters):
        fixed = dict(zip(target.problem.layout.names(~target.free), target.fixed_values[~target.free], strict=True))
        with suppress(ModelError):  # a doubtful effect, or one that cannot be integrated out
            problem = with_effects(target.problem, "auto")
            if problem.random:
                return estimate(target_of(problem, True, fixed))
    return with_priors(fitted, True)
