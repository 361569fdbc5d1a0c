"""nutpie's NUTS on a density in machine code. All that rests on nutpie's internals is here:

- the classes of `_lib` that take C functions, their signatures, and how a `CompiledModel` hands them over;
- the raw Arrow trace, the names of its columns, and the memory that it reserves;
- the text by which a divergence says that the log density failed.

nutpie is imported only when chains are run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from mapfit.compat.llvm import machine_code
from mapfit.compat.strided_loops import StridedLoop
from mapfit.errors import ModelError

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
# Progress is reported after this many milliseconds.
_REPORT_EVERY = 100
# A chain reserves about this many arrays at its start, each with a row for every draw. The statistics widen them.
_RESERVED_ARRAYS, _WIDER_BY = 11, 3

# To nutpie a status of 1 is a divergence. A negative one would make it panic, so a failure is noted after the three
# fields of the loop, and every later step diverges at once. A draw is recorded as it is.
_ENTRY_POINTS = """
declare ptr @memcpy(ptr, ptr, i64)
define i64 @log_density(i64 %size, ptr %point, ptr %gradient, ptr %value, ptr %loop) {
entry:
%data = alloca [3 x ptr]
%note = getelementptr i64, ptr %loop, i64 3
%noted = load volatile i64, ptr %note
%has_failed = icmp ne i64 %noted, 0
br i1 %has_failed, label %failure, label %evaluate
failure:
store volatile i64 1, ptr %note
ret i64 1
evaluate:
%fields = load [3 x ptr], ptr %loop
%function = extractvalue [3 x ptr] %fields, 0
%context = extractvalue [3 x ptr] %fields, 1
%auxiliary = extractvalue [3 x ptr] %fields, 2
%one = insertvalue [3 x ptr] poison, ptr %point, 0
%two = insertvalue [3 x ptr] %one, ptr %value, 1
%three = insertvalue [3 x ptr] %two, ptr %gradient, 2
store [3 x ptr] %three, ptr %data
%status = call i32 %function(ptr %context, ptr %data, ptr null, ptr null, ptr %auxiliary)
%failed = icmp slt i32 %status, 0
br i1 %failed, label %failure, label %check
check:
%number = load double, ptr %value
%zero = fsub double %number, %number
%not_finite = fcmp uno double %zero, %zero
%diverges = zext i1 %not_finite to i64
ret i64 %diverges
}
define i32 @record(i64 %size, i64 %recorded_size, ptr %point, ptr %recorded, ptr %unused) {
%bytes = mul i64 %size, 8
call ptr @memcpy(ptr %recorded, ptr %point, i64 %bytes)
ret i32 0
}
"""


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
    log_density: StridedLoop,
    start: Callable[[int], np.ndarray],
    *,
    draws: int,
    tune: int,
    chains: int,
    cores: int | None,
    seed: int,
    target_accept: float,
    adaptation: str,
    max_depth: int,
    keep_divergent_steps: bool,
    report: Callable[[int], None] | None,
) -> RawChains:
    """Run chains in `size` dimensions, on so many `cores`, or on all. Raises RuntimeError if `log_density` fails.

    Its data are the point, the value and the gradient. The value must not be finite where the gradient is not.
    Each chain gets its first point from `start`, which takes a seed. `report` is told how many more draws are
    finished, those of the warm-up among them.
    """
    import nutpie
    from nutpie import _lib

    _require_memory(size, tune + draws, chains)
    engine = machine_code(_ENTRY_POINTS)
    loop = np.array([log_density.address, log_density.context, log_density.auxiliary, 0], np.uintp)
    kept = (engine, loop, log_density)
    density = _lib.LogpFunc(engine.get_function_address("log_density"), loop.ctypes.data, kept)
    recorder = _lib.ExpandFunc(size, size, engine.get_function_address("record"), 0, kept)
    sizes: dict[str, int] = {}
    variables = _lib.PyVariable.new_variables(["z"], ["float64"], [(size,)], sizes, {})

    def first_point(seed: int) -> np.ndarray:
        # After a failure, each chain that has not begun asks for hundreds of points before it gives up.
        return np.zeros(size) if loop[-1] else start(seed)

    native = _lib.PyMcModel(density, recorder, variables, size, sizes, {}, first_point, None)

    def make_sampler(settings: object, _: object, cores: int, *others: object) -> object:
        return _lib.PySampler.from_pymc(settings, cores, native, *others)

    reported = 0

    def on_progress(progress: list[Any]) -> None:
        nonlocal reported
        finished = sum(chain.finished_draws for chain in progress)
        if report:
            report(finished - reported)
        reported = finished

    sampler = nutpie.sample(
        SimpleNamespace(n_dim=size, _make_sampler=make_sampler),
        draws=draws,
        tune=tune,
        chains=chains,
        cores=cores,
        seed=seed,
        target_accept=target_accept,
        adaptation=adaptation,
        maxdepth=max_depth,
        return_raw_trace=True,
        store_divergences=keep_divergent_steps,
        progress_bar=False,
        progress_callback=on_progress,
        progress_rate=_REPORT_EVERY,
        blocking=False,
    )
    try:
        trace = sampler.wait()
    except BaseException:  # after Ctrl-C, a blocking call would return unfinished chains as if they were the answer
        loop[-1] = 1  # or else each chain would finish its draw, which may take a thousand gradients
        sampler.cancel()
        raise
    if loop[-1]:
        raise RuntimeError("The log density could not be evaluated.")
    return _converted(trace, size, tune, keep_divergent_steps)


def _require_memory(size: int, length: int, chains: int) -> None:
    """Reserve what nutpie will, and let it go unused. If nutpie itself is refused, it ends the whole process."""
    try:
        _ = [np.empty((chains, length, size + _WIDER_BY)) for _ in range(_RESERVED_ARRAYS)]
    except (MemoryError, ValueError):
        raise ModelError(
            f"There is no memory for {chains:,} chains of {length:,} draws, with the warm-up, of {size:,} parameters. "
            "Ask for fewer draws or chains."
        ) from None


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
