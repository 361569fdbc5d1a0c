"""NUTS on a whitened posterior, its settings, and the diagnostics of its chains."""

import math
import multiprocessing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Real

import numpy as np

from mapfit.compat.nutpie import run_nuts
from mapfit.errors import ModelError, checked_count, unknown_name
from mapfit.graph.backends.routines import compiled
from mapfit.posterior.mixing import Mixing, mixing_of
from mapfit.posterior.whitening import Whitened

# The limits of Vehtari et al. (2021), which PyMC and ArviZ use too.
HIGH_RHAT = 1.01
LOW_ESS = 400
# Over a standard deviation this force changes the energy by too little to cost any acceptance.
FAINT_FORCE = 0.05
# A first point outside the support is halved towards the centre. After this many halvings it is the centre.
MOST_START_HALVINGS = 60


@dataclass(frozen=True)
class Settings:
    """What the user asked of the sampler. None leaves the choice to the shape of the posterior."""

    draws: int = 1000
    tune: int | None = None
    chains: int = 4
    target_accept: float | None = None
    log_likelihood: bool = False

    def __post_init__(self) -> None:
        checked_count(self.draws, "The sampler's draws")
        checked_count(self.chains, "The sampler's chains")
        if self.tune is not None:
            checked_count(self.tune, "The sampler's tune")
        accept = self.target_accept
        if accept is not None and not (isinstance(accept, Real) and 0 < accept < 1):
            raise ModelError(f"target_accept must be between 0 and 1, such as 0.95, not {accept!r}.")


def settings_of(mcmc: object) -> Settings | None:
    """The settings that an ``mcmc=`` argument stands for, or None if it asks for no draws."""
    if mcmc is None or isinstance(mcmc, bool | np.bool_):
        return Settings() if mcmc else None
    if not isinstance(mcmc, Mapping):
        raise ModelError(f"mcmc= must be True, False or a dict such as {{'draws': 2000}}, not {mcmc!r}.")
    known = [field.name for field in fields(Settings)]
    unknown = [name for name in mcmc if name not in known]
    if unknown:
        raise unknown_name(unknown[0], known, "mcmc=")
    return Settings(**mcmc)


@dataclass(frozen=True)
class Tuning:
    """One run's warm-up: its length, the acceptance rate that sets the step size, and nutpie's kind of mass matrix.

    A draw takes up to 2 to the power `max_depth` steps.
    """

    tune: int
    target_accept: float
    adaptation: str = "diag"
    max_depth: int = 10


@dataclass(frozen=True, eq=False)
class Chains:
    """One run's draws `theta` (chains, draws, P), and its `statistics` under PyMC's names, each (chains, draws).

    `constrained` (chains, draws) marks the divergences that only met the boundary of the support.
    """

    theta: np.ndarray
    points: np.ndarray  # the same draws in the sampler's coordinates
    statistics: dict[str, np.ndarray]
    constrained: np.ndarray
    tuning: Tuning

    @property
    def divergences(self) -> int:
        """The number of divergences that the boundary of the support does not explain."""
        return int((self.statistics["diverging"] & ~self.constrained).sum())

    @cached_property
    def mixing(self) -> Mixing:
        """The diagnostics of each parameter."""
        return mixing_of(self.theta)

    def without_points(self) -> "Chains":
        """The run as a result keeps it, in half the memory."""
        kept = replace(self, points=np.empty(0))
        vars(kept)["mixing"] = self.mixing
        return kept

    @property
    def rhat(self) -> np.ndarray:
        """The rank-normalised split R-hat of each parameter, (P,)."""
        return self.mixing.rhat

    @property
    def ess(self) -> np.ndarray:
        """The effective sample size of each parameter's bulk, or of its tails if that is less, (P,)."""
        return np.fmin(self.mixing.bulk, self.mixing.tail)


@np.errstate(all="ignore")
def run_chains(
    posterior: Whitened,
    settings: Settings,
    tuning: Tuning,
    spread: float,
    random: np.random.Generator,
    report: Callable[[int], None] | None,
) -> Chains:
    """Chains that start up to `spread` standard deviations from the centre. `report` is told of finished draws."""
    size = posterior.size
    exact = posterior.log_density

    def with_force(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, gradient = exact(z)
        # nutpie takes its scales from the gradient, and aborts at a zero, as within the ends of a uniform.
        # Any force that depends on the position alone leaves the draws exact, since the value weighs them.
        force = np.where(gradient == 0, -FAINT_FORCE * z / (1 + np.abs(z)), gradient)
        return np.where(np.isfinite((0 * gradient).sum()), value, math.nan), force

    log_density = compiled(with_force, size, exact.shapes)

    def start(seed: int) -> np.ndarray:
        z = np.random.default_rng(seed).uniform(-spread, spread, size)
        for _ in range(MOST_START_HALVINGS):
            if math.isfinite(log_density(z)[0]):
                break
            z /= 2
        return z

    # A second thread would only wait for the interpreter's lock, or for a core that another worker has.
    alone = not log_density.native or multiprocessing.parent_process() is not None
    try:
        raw = run_nuts(
            size,
            log_density.loop,
            start,
            draws=int(settings.draws),
            tune=int(tuning.tune),
            chains=int(settings.chains),
            cores=1 if alone else None,
            seed=int(random.integers(2**62)),
            target_accept=float(tuning.target_accept),
            adaptation=tuning.adaptation,
            max_depth=tuning.max_depth,
            keep_divergent_steps=posterior.constrained,
            report=report,
        )
    except RuntimeError:
        log_density.raise_errors()
        raise
    theta = posterior.parameters_at(raw.points)
    constrained = raw.density_failed.copy()
    # The density falls so steeply beside a constraint that a step which stops just short of one diverges too.
    for draw, (before, after) in raw.divergent_steps.items():
        constrained[draw] = not math.isfinite(exact(2 * after - before)[0])
    return Chains(theta, raw.points, raw.statistics, constrained, tuning)
