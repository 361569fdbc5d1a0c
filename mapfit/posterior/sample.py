"""From an estimate to draws of the posterior of the model as declared."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mapfit.errors import Finding, ModelError, generator
from mapfit.estimate.estimate import Estimate, SearchSettings, estimate
from mapfit.model.effects import with_effects
from mapfit.numerics.threads import one_blas_thread
from mapfit.posterior.constraints import without_walls
from mapfit.posterior.non_centred import whiten_with_effects
from mapfit.posterior.nuts import Chains, Settings, Tuning, run
from mapfit.posterior.propriety import propriety, ran_off
from mapfit.posterior.skew import straightened
from mapfit.posterior.whitening import Whitened, frame_of, whiten
from mapfit.target import Target, target_of

# For a posterior that is nearly normal once whitened, little but the step size is left to tune.
BRIEF = Tuning(150, 0.8)
ORDINARY = Tuning(300, 0.9)
# For one whose correlations the curvature could not tell.
BLIND = Tuning(800, 0.85, "low_rank")
# The second attempt, after divergences. Its steps are about a quarter as long, and nutpie's trees stop at depth 10.
CAREFUL = Tuning(500, 0.99)
DEEP_TREES = 8
# That takes three times as long as the first. A share of divergences below this is only reported.
FEW_DIVERGENCES = 0.002
# Below this departure from a normal, brief tuning and long steps have not been seen to diverge.
NEARLY_NORMAL = 0.7
# A run that only finds a centre and a covariance.
PILOT = Settings(draws=200, chains=2)
# Chains start within this many standard deviations of the centre, and further out if another mode is known.
SPREAD, WIDE_SPREAD = 2.0, 10.0

type Progress = Callable[[int], AbstractContextManager[Callable[[int], None] | None]]


@dataclass(frozen=True, eq=False)
class Sample:
    """Draws of the parameters of `target`, in which random effects are parameters too.

    Along the `remote` parameters the posterior is improper, but only beyond a valley that no chain crosses.
    """

    target: Target
    chains: Chains
    settings: Settings
    remote: tuple[str, ...]
    seconds: float


def with_priors(fitted: Estimate, priors: bool) -> Estimate:
    """The same model's maximum with its priors and penalties, or without them."""
    target = replace(fitted.target, priors=priors)
    if target.prior_names == fitted.target.prior_names:
        return fitted
    return estimate(target, np.where(fitted.has_se, fitted.theta, np.nan), SearchSettings())


@np.errstate(all="ignore")
def sample(
    fitted: Estimate, settings: Settings, seed: Any, progress: Progress = lambda _: nullcontext()
) -> Sample | Finding:
    """The draws, or the finding that the posterior is improper. `progress` is given each run's number of steps."""
    began, random, mode = time.perf_counter(), generator(seed), _mode(fitted)
    if not mode.n_params and not mode.target.random:
        raise ModelError("Every parameter is fixed, so there is no posterior to sample. Fix fewer of them.")
    tails = propriety(mode)
    if tails.finding:
        return tails.finding
    # A marginal density starts each inner solve from the last, so only a fresh one repeats a seeded run exactly.
    target = mode.target.on(mode.target.problem) if mode.target.random else mode.target
    frame = frame_of(target, mode)
    multimodal = mode.diagnosis.competitor is not None
    spread = WIDE_SPREAD if multimodal else SPREAD

    def reported(posterior: Whitened, settings: Settings, tuning: Tuning, spread: float) -> Chains:
        # Waking BLAS's threads for each gradient takes longer than its products do.
        with progress((tuning.tune + settings.draws) * settings.chains) as report, one_blas_thread:
            return run(posterior, settings, tuning, spread, random, report)

    def pilot(posterior: Whitened) -> np.ndarray:
        return reported(posterior, PILOT, BRIEF, SPREAD).theta.reshape(-1, posterior.size)

    with one_blas_thread:
        opened = None if target.random else without_walls(target, mode, frame, pilot)
        posterior = opened or (whiten_with_effects if target.random else whiten)(target, frame)
        shaped = frame.curved or opened is not None
        # Compressing the steep side would put a mode that lies beyond it further out of reach.
        if shaped and not multimodal:
            posterior = straightened(posterior)

    def attempt(tuning: Tuning) -> Chains:
        tuning = replace(
            tuning, tune=settings.tune or tuning.tune, target_accept=settings.target_accept or tuning.target_accept
        )
        return reported(posterior, settings, tuning, spread)

    first = BLIND if not shaped else BRIEF if posterior.departure < NEARLY_NORMAL else ORDINARY
    chains = attempt(first)
    if finding := ran_off(target.joint, chains.theta):
        return finding
    diverged = chains.divergences > FEW_DIVERGENCES * chains.constrained.size
    # Shorter steps cure divergences, but not in chains whose paths are already as long as they may be.
    if settings.target_accept is None and diverged and chains.statistics["tree_depth"].mean() < DEEP_TREES:
        chains = attempt(replace(CAREFUL, adaptation=first.adaptation))
    fixed = ~np.isnan(fixed_values := target.joint.fixed_values)
    chains.theta[..., fixed] = fixed_values[fixed]  # one that was solved for is only right to rounding
    return Sample(target.joint, chains, settings, tails.remote, time.perf_counter() - began)


def _mode(fitted: Estimate) -> Estimate:
    """The maximum to start from. Random effects are integrated out even if the fit kept them: their joint mode is
    the neck of a funnel, and the posterior is the same either way."""
    target = fitted.target
    if not target.random and any(p.parents or p.value.ndim for p in target.problem.parameters):
        fixed_values = ~target.free
        fixed = dict(zip(target.problem.layout.names(fixed_values), target.fixed_values[fixed_values], strict=True))
        with suppress(ModelError):  # a doubtful effect, or one that cannot be integrated out
            if (problem := with_effects(target.problem, "auto")).random:
                return estimate(target_of(problem, True, fixed))
    return with_priors(fitted, True)
