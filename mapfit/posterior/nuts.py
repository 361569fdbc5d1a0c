"""nutpie's NUTS on a whitened posterior, and the diagnostics of its chains."""

import ctypes
import math
import threading
from collections.abc import Callable, Mapping
from contextvars import copy_context
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import count
from numbers import Integral, Real
from typing import Any

import numpy as np

from mapfit.errors import ModelError, unknown_name
from mapfit.posterior.whitening import Whitened

# The limits of Vehtari et al. (2021), which PyMC and ArviZ use too.
HIGH_RHAT, LOW_ESS = 1.01, 400
# Over a standard deviation this force changes the energy by too little to cost any acceptance.
FAINT = 0.05
_thread = threading.local()
# nutpie's names, and PyMC's.
_STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "energy_error": "energy_error",
    "logp": "lp",
    "depth": "tree_depth",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "mean_tree_accept": "acceptance_rate",
    "maxdepth_reached": "reached_max_treedepth",
}


@dataclass(frozen=True)
class Settings:
    """What the user asked of the sampler. None leaves the choice to the shape of the posterior."""

    draws: int = 1000
    tune: int | None = None
    chains: int = 4
    target_accept: float | None = None
    log_likelihood: bool = False

    def __post_init__(self) -> None:
        for name in ("draws", "tune", "chains"):
            value = getattr(self, name)
            if not (isinstance(value, Integral) and int(value) > 0) and (name, value) != ("tune", None):
                raise ModelError(f"The sampler's {name} must be a whole number above zero, not {value!r}.")
        accept = self.target_accept
        if accept is not None and not (isinstance(accept, Real) and 0 < accept < 1):
            raise ModelError(f"target_accept must be between 0 and 1, such as 0.95, not {accept!r}.")


def settings_of(mcmc: Any) -> Settings | None:
    """The meaning of an ``mcmc=`` argument."""
    if mcmc is None or isinstance(mcmc, bool | np.bool_):
        return Settings() if mcmc else None
    known = [field.name for field in fields(Settings)]
    if not isinstance(mcmc, Mapping):
        raise ModelError(f"mcmc= must be True, False or a dict such as {{'draws': 2000}}, not {mcmc!r}.")
    for name in mcmc.keys() - known:
        raise unknown_name(name, known, "mcmc=")
    return Settings(**mcmc)


@dataclass(frozen=True)
class Tuning:
    """One run's warm-up."""

    tune: int
    target_accept: float
    adaptation: str = "diag"


@dataclass(frozen=True, eq=False)
class Chains:
    """`theta` is by chain, draw and parameter. `constrained` marks the divergences that only met the support's edge."""

    theta: np.ndarray
    statistics: dict[str, np.ndarray]
    constrained: np.ndarray
    tuning: Tuning

    @property
    def divergences(self) -> int:
        return int((self.statistics["diverging"] & ~self.constrained).sum())

    @cached_property
    def rhat(self) -> np.ndarray:
        # Splitting a lone chain in two still shows a drift.
        half = self.theta.shape[1] // 2
        return diagnostic("rhat", self.theta if len(self.theta) > 1 else self.theta[0, : 2 * half].reshape(2, half, -1))

    @cached_property
    def ess(self) -> np.ndarray:
        return diagnostic("ess", self.theta, method="bulk")

    @property
    def mixed(self) -> bool:
        return not ((self.rhat > HIGH_RHAT) | (self.ess < LOW_ESS)).any()


def diagnostic(name: str, draws: np.ndarray, **options: Any) -> np.ndarray:
    """One of ArviZ's diagnostics for each quantity along the last axis, in units of the quantity's range.

    It is NaN for a constant, or with too few draws.
    """
    from arviz_stats.base import array_stats

    result = np.full(draws.shape[-1], np.nan)
    if draws.shape[1] >= 4 and (usable := np.isfinite(draws).all((0, 1)) & (np.ptp(draws, (0, 1)) > 0)).any():
        # ArviZ takes a range below 1e-15 for a constant, whatever the units.
        scaled = (draws[..., usable] - draws[0, 0, usable]) / np.ptp(draws[..., usable], (0, 1))
        with np.errstate(all="ignore"):
            result[usable] = getattr(array_stats, name)(scaled, chain_axis=0, draw_axis=1, **options)
    return result


def _keep_thread_state(keep: bool) -> None:
    """Between the calls from one of nutpie's threads. Python otherwise builds and destroys it at each gradient,
    which takes as long as a small model's gradient itself."""
    if keep != getattr(_thread, "kept", False):
        _thread.kept = keep
        if keep:
            ctypes.pythonapi.PyGILState_Ensure()
        else:
            ctypes.pythonapi.PyGILState_Release(0)  # PyGILState_LOCKED: the caller holds the lock, and keeps it


@np.errstate(all="ignore")
def run(
    posterior: Whitened,
    settings: Settings,
    tuning: Tuning,
    spread: float,
    random: np.random.Generator,
    report: Callable[[int], None] | None,
) -> Chains:
    """Chains that start up to `spread` standard deviations from the centre. `report` is told of finished draws."""
    import nutpie
    import pyarrow
    from nutpie.compiled_pyfunc import from_pyfunc

    size, exact = posterior.size, posterior.log_density
    quiet = copy_context()

    def log_density(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = exact(z)
        if np.count_nonzero(gradient) == size:
            return value, gradient
        # nutpie takes its scales from the gradient, and aborts at a zero, as within the ends of a uniform.
        # Any force that depends on the position alone leaves the draws exact, since the value weighs them.
        return value, np.where(gradient == 0, -FAINT * np.tanh(z), gradient)

    def for_a_chain() -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        # Entering errstate at each gradient would take a twentieth of a small model's time. A context keeps it.
        context = quiet.copy()
        return lambda z: context.run(log_density, z)

    @np.errstate(all="ignore")
    def start(seed: int) -> np.ndarray:
        z = np.random.default_rng(seed).uniform(-spread, spread, size)
        for _ in range(60):
            value, gradient = log_density(z)
            if math.isfinite(value + gradient.sum()):
                break
            z /= 2
        return z

    def recorder(*_: int) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        left = count(tuning.tune + settings.draws - 1, -1)

        def record(z: np.ndarray) -> dict[str, np.ndarray]:
            _keep_thread_state(next(left) > 0)
            if report:
                report(1)
            return {"z": z}

        return record

    model = from_pyfunc(
        size,
        for_a_chain,
        recorder,
        [np.dtype(float)],
        [(size,)],
        ["z"],
        make_initial_point_fn=start,
    )
    # The density holds the interpreter's lock, so a second thread would only wait for it.
    sampler = nutpie.sample(
        model,
        draws=int(settings.draws),
        tune=int(tuning.tune),
        chains=int(settings.chains),
        cores=1,
        seed=int(random.integers(2**62)),
        target_accept=float(tuning.target_accept),
        adaptation=tuning.adaptation,
        return_raw_trace=True,
        store_divergences=posterior.constrained,
        progress_bar=False,
        blocking=False,
    )
    try:
        trace = sampler.wait()
    except KeyboardInterrupt:  # nutpie would return unfinished chains as if they were the answer
        sampler.cancel()
        raise
    # nutpie's own DataTree fails when a chain's divergences times the size happen to equal its draws.
    draws, raw = ([pyarrow.record_batch(chain)[tuning.tune :] for chain in part] for part in trace.get_arrow_trace())
    theta = np.array(
        [list(map(posterior.backward, chain["z"].flatten().to_numpy().reshape(-1, size))) for chain in draws]
    )
    statistics = {ours: np.array([chain[theirs] for chain in raw]) for theirs, ours in _STATISTICS.items()}
    statistics |= {name: statistics[name].astype(int) for name in ("tree_depth", "n_steps")}
    constrained = np.char.find(np.array([chain["divergence_message"] for chain in raw], str), "ogp") >= 0
    # The density falls so steeply beside a wall that a step which stops just short of one diverges too.
    for chain, draw in np.argwhere(statistics["diverging"] & ~constrained & posterior.constrained):
        before, after = (np.array(raw[chain][f"divergence_{end}"][draw].as_py()) for end in ("start", "end"))
        constrained[chain, draw] = not math.isfinite(log_density(2 * after - before)[0])
    return Chains(theta, statistics, constrained & statistics["diverging"], tuning)
