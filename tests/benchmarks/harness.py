"""Times mapfit and its peers side by side, in one run, and checks that they agree."""

import gc
import time
import tracemalloc
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

# A call is repeated until it has had this long, or this many turns, and its best time counts.
SECONDS, MOST_TURNS = 2.0, 15


@dataclass(frozen=True)
class Timed:
    """An answer with a time of its own: from another process, or per effective draw."""

    answer: object
    seconds: float


@dataclass(frozen=True)
class Job:
    """`ours` and each peer return numbers that must agree to `rtol`. With no peer, `expected` checks ours."""

    name: str
    ours: Callable
    peers: Mapping[str, Callable] = field(default_factory=dict)
    rtol: float = 1e-4
    atol: float = 0.0
    target: float | None = None
    expected: object = None
    memory: bool = True  # measuring it runs `ours` once more


def _once(call):
    gc.collect()
    began = time.perf_counter()
    answer = call()
    seconds = time.perf_counter() - began
    return (answer if isinstance(answer, Timed) else Timed(answer, seconds)), seconds


def _peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def _duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


HEADER = "| job | mapfit | peak memory | fastest peer | its time | ratio | target |\n" + "| --- " * 7 + "|"


def run(job):
    """One row of the table. The contestants take turns, so that a busy spell slows them all."""
    calls = {"mapfit": job.ours, **job.peers}
    best, spent = {}, dict.fromkeys(calls, 0.0)
    for turn in range(MOST_TURNS):
        for name, call in calls.items():
            if spent[name] < SECONDS or turn < 2:  # the first turn may have filled a cache
                with warnings.catch_warnings(action="error" if name == "mapfit" else "ignore"):
                    result, seconds = _once(call)
                spent[name] += seconds
                best[name] = min(best.get(name, result), result, key=lambda timed: timed.seconds)
    ours = best.pop("mapfit")
    checks = {name: timed.answer for name, timed in best.items()}
    checks |= {} if job.expected is None else {"expected": job.expected}
    assert checks, f"{job.name}: nothing checks the answer"
    for name, answer in checks.items():
        np.testing.assert_allclose(ours.answer, answer, job.rtol, job.atol, err_msg=f"{job.name} against {name}")
    cells = [job.name, _duration(ours.seconds), f"{_peak_megabytes(job.ours):.3g} MB" if job.memory else ""]
    if not best:
        return f"| {' | '.join(cells)} | | | | |"
    peer = min(best, key=lambda name: best[name].seconds)
    ratio = best[peer].seconds / ours.seconds
    target = "" if job.target is None else f"{job.target:g}x" + ("" if ratio >= job.target else ", missed")
    digits = 0 if ratio >= 20 else 1 if ratio >= 0.95 else 2
    cells += [peer, _duration(best[peer].seconds), f"{ratio:.{digits}f}x", target]
    return f"| {' | '.join(cells)} |"
