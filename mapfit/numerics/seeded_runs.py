"""Runs a random experiment many times, here or on an executor, with the same results either way."""

import math
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, runtime_checkable

import numpy as np

from mapfit.compat.pickling import pickled
from mapfit.errors import ModelError, checked_count, generator

# Enough batches to keep many workers busy, each long enough to outweigh sending the model with it.
FEWEST_BATCHES = 16
LARGEST_BATCH = 250


@runtime_checkable
class Submitter(Protocol):
    """What a `concurrent.futures` executor and a Dask client have in common."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future:
        """Start a call, and return its future."""


def run_seeded[Result](
    work: Callable[[np.random.Generator], Result],
    n: int,
    random_seed: Any = None,
    executor: Submitter | None = None,
    advance: Callable[..., None] | None = None,
) -> list[Result]:
    """The results of `n` calls of `work`, in order. Each call's generator depends only on the seed and its number.

    `advance` is told ``steps=``, the number of calls that have just finished.
    """
    n = checked_count(n)
    entropy = generator(random_seed).integers(2**63, size=2).tolist()
    advance = advance or (lambda steps: None)
    results: list[Result] = []
    if executor is None:
        for number in range(n):
            results += _run(work, entropy, range(number, number + 1))
            advance(steps=1)
        return results
    if not isinstance(executor, Submitter):
        raise ModelError(f"executor= takes a concurrent.futures executor or a Dask client, not {executor!r}.")
    copied = _PickledWork(pickled(work))
    size = min(math.ceil(n / FEWEST_BATCHES), LARGEST_BATCH)
    futures = [executor.submit(copied, entropy, start, min(start + size, n)) for start in range(0, n, size)]
    try:
        for future in futures:
            batch = future.result()
            results += batch
            advance(steps=len(batch))
    except BaseException:
        for future in futures:
            future.cancel()
        raise
    return results


class _PickledWork:
    """The work, pickled once. Each batch opens its own copy, so that threads share nothing."""

    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled

    def __call__(self, entropy: list[int], start: int, stop: int) -> list:
        return _run(pickle.loads(self.pickled), entropy, range(start, stop))


@np.errstate(all="ignore")
def _run(work: Callable, entropy: list[int], numbers: range) -> list:
    return [work(np.random.default_rng([*entropy, number])) for number in numbers]
