"""Runs a random experiment many times, here or on an executor, with the same results either way."""

import math
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from mapfit.compat.pickling import pickled
from mapfit.errors import ModelError, generator

# Enough batches to keep many workers busy, each long enough to outweigh sending the model with it.
FEWEST_BATCHES = 16
LARGEST_BATCH = 250


@runtime_checkable
class Submitter(Protocol):
    """What a `concurrent.futures` executor and a Dask client have in common."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future:
        """Start a call, and return its future."""


@dataclass(frozen=True)
class Streams:
    """Independent generators, each of which depends only on a seed and on its own numbers."""

    entropy: tuple[int, ...]

    @classmethod
    def seeded(cls, random_seed: Any) -> "Streams":
        """The streams of a user's ``random_seed=``."""
        return cls(tuple(generator(random_seed).integers(2**63, size=2).tolist()))

    def __call__(self, *numbers: int) -> np.random.Generator:
        """The generator with these numbers, at its beginning."""
        return np.random.default_rng([*self.entropy, *numbers])


def run_numbered[Result](
    work: Callable[[int], list[Result]],
    n: int,
    size: int = 1,
    executor: Submitter | None = None,
    advance: Callable[..., None] | None = None,
) -> list[Result]:
    """`n` results from ``work(0)``, ``work(1)`` and so on, each of which gives `size`, or at least as many as are left.

    `advance` is told ``steps=``, the number of results that have just come.
    """
    calls = math.ceil(n / size)
    advance = advance or (lambda steps: None)
    results: list[Result] = []
    if executor is None:
        for number in range(calls):
            batch = _run(work, range(number, number + 1))[: n - len(results)]
            results += batch
            advance(steps=len(batch))
        return results
    if not isinstance(executor, Submitter):
        raise ModelError(f"executor= takes a concurrent.futures executor or a Dask client, not {executor!r}.")
    copied = _PickledWork(pickled(work))
    each = min(math.ceil(calls / FEWEST_BATCHES), LARGEST_BATCH)
    futures = [executor.submit(copied, start, min(start + each, calls)) for start in range(0, calls, each)]
    try:
        for future in futures:
            batch = future.result()[: n - len(results)]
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

    def __call__(self, start: int, stop: int) -> list:
        return _run(pickle.loads(self.pickled), range(start, stop))


@np.errstate(all="ignore")
def _run(work: Callable, numbers: range) -> list:
    return [result for number in numbers for result in work(number)]
