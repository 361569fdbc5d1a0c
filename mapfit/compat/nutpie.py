"""nutpie's NUTS on a density written in Python. All that rests on nutpie's internals is here:

- `compiled_pyfunc.from_pyfunc`, and that it calls the recorder once a draw, on the thread of the chain;
- the raw Arrow trace and the names of its columns;
- the text by which a divergence says that the log density failed.

nutpie is imported only when chains are run.
"""

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

type ValueAndGradient = Callable[[np.ndarray], tuple[float, np.ndarray]]

# nutpie's names for the statistics of a draw, and PyMC's.
STATISTICS = {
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
# A divergence's message names the log density, in either case, if that was not finite. One of energy does not.
_DENSITY_FAILED = "logp"
# PyGILState_LOCKED: the caller of PyGILState_Release holds the interpreter's lock, and keeps it.
_LOCK_WAS_HELD = 0

_thread = threading.local()


@dataclass(frozen=True, eq=False)
class RawChains:
    """The draws after the warm-up.

    `points` is (chains, draws, size). Each of `statistics`, under PyMC's name, is (chains, draws), and so is the mask
    `density_failed` of the divergences at which the log density was not finite. If they were asked for,
    `divergent_steps` has the two ends of the leapfrog step of each other divergence, by (chain, draw).
    """

    points: np.ndarray
    statistics: dict[str, np.ndarray]
    density_failed: np.ndarray
    divergent_steps: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]


def run_nuts(
    size: int,
    make_density: Callable[[], ValueAndGradient],
    start: Callable[[int], np.ndarray],
    *,
    draws: int,
    tune: int,
    chains: int,
    seed: int,
    target_accept: float,
    adaptation: str,
    keep_divergent_steps: bool,
    report: Callable[[int], None] | None,
) -> RawChains:
    """Run chains in `size` dimensions, one after another.

    Each chain gets its log density from `make_density`, and its first point from `start`, which takes a seed.
    `report` is called with 1 after every draw, those of the warm-up among them.
    """
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    def make_recorder(*_: int) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        draws_left = count(tune + draws - 1, -1)

        def record(z: np.ndarray) -> dict[str, np.ndarray]:
            _keep_thread_state(next(draws_left) > 0)
            if report:
                report(1)
            return {"z": z}

        return record

    model = from_pyfunc(
        size, make_density, make_recorder, [np.dtype(float)], [(size,)], ["z"], make_initial_point_fn=start
    )
    sampler = nutpie.sample(
        model,
        draws=draws,
        tune=tune,
        chains=chains,
        cores=1,  # the density holds the interpreter's lock, so a second thread would only wait for it
        seed=seed,
        target_accept=target_accept,
        adaptation=adaptation,
        return_raw_trace=True,
        store_divergences=keep_divergent_steps,
        progress_bar=False,
        blocking=False,
    )
    try:
        trace = sampler.wait()
    except KeyboardInterrupt:  # a blocking call would return unfinished chains as if they were the answer
        sampler.cancel()
        raise
    return _converted(trace, size, tune, keep_divergent_steps)


def _keep_thread_state(keep: bool) -> None:
    """Hold on to Python's state for this thread between nutpie's calls, or let it go.

    Python otherwise builds and destroys it at each gradient, which takes as long as a small model's gradient itself.
    """
    if keep == getattr(_thread, "kept", False):
        return
    _thread.kept = keep
    if keep:
        ctypes.pythonapi.PyGILState_Ensure()
    else:
        ctypes.pythonapi.PyGILState_Release(_LOCK_WAS_HELD)


def _converted(trace: Any, size: int, tune: int, keep_divergent_steps: bool) -> RawChains:
    """Read the Arrow trace. nutpie's own DataTree fails when a chain's divergences times the size equal its draws."""
    import pyarrow

    recorded, measured = ([pyarrow.record_batch(chain)[tune:] for chain in part] for part in trace.get_arrow_trace())
    points = np.array([chain["z"].flatten().to_numpy().reshape(-1, size) for chain in recorded])
    statistics = {ours: np.array([chain[theirs] for chain in measured]) for theirs, ours in STATISTICS.items()}
    for name in ("tree_depth", "n_steps"):
        statistics[name] = statistics[name].astype(int)

    density_failed = np.zeros(statistics["diverging"].shape, bool)
    divergent_steps = {}
    for chain, draw in np.argwhere(statistics["diverging"]).tolist():
        columns = measured[chain]
        message = columns["divergence_message"][draw].as_py() or ""
        if _DENSITY_FAILED in message.lower():
            density_failed[chain, draw] = True
        elif keep_divergent_steps:
            before = np.array(columns["divergence_start"][draw].as_py())
            after = np.array(columns["divergence_end"][draw].as_py())
            divergent_steps[chain, draw] = (before, after)
    return RawChains(points, statistics, density_failed, divergent_steps)
