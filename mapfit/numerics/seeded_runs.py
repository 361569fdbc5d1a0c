"""Runs a random experiment many times, here or on an executor, with the same results either way."""

import math
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from mapfit.errors import ModelError, checked_count, generator

# Enough batches to keep many workers busy, each long enough to outweigh sending the model with it.
FEWEST_BATCHES, LARGEST_BATCH = 16, 250


def run_seeded[Result](
    work: Callable[[np.random.Generator], Result],
    n: int,
    random_seed: Any = None,
    executor: Any = None,
    advance: Callable[..., None] | None = None,
) -> list[Result]:
    """The results of `n` calls of `work`, in order. Each call has a generator of its own.

    `executor` is anything with ``submit``, such as a `concurrent.futures` executor or a Dask client.
    `advance` is told ``steps=``, the number of calls that have just finished.
    """
    n, entropy = checked_count(n), generator(random_seed).integers(2**63, size=2).tolist()
    advance, results = advance or (lambda steps: None), []
    if executor is None:
        for number in range(n):
            results += _run(work, entropy, range(number, number + 1))
            advance(steps=1)
        return results
    if not hasattr(executor, "submit"):
        raise ModelError(f"executor= takes a concurrent.futures executor or a Dask client, not {executor!r}.")
    import cloudpickle  # a model may hold lambdas, and classes that PyMC made on the spot

    parcel, size = _Parcel(cloudpickle.dumps(work)), min(math.ceil(n / FEWEST_BATCHES), LARGEST_BATCH)
    futures = [executor.submit(parcel, entropy, start, min(start + size, n)) for start in range(0, n, size)]
    try:
        for future in futures:
            results += (batch := future.result())
            advance(steps=len(batch))
    except BaseException:
        for future in futures:
            future.cancel()
        raise
    return results


class _Parcel:
    """The work, pickled once. Each batch opens its own copy, so that threads share nothing."""

    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled

    def __call__(self, entropy: list[int], start: int, stop: int) -> list:
        return _run(pickle.loads(self.pickled), entropy, range(start, stop))


@np.errstate(all="ignore")
def _run(work: Callable, entropy: list[int], numbers: range) -> list:
    return [work(np.random.default_rng([*entropy, number])) for number in numbers]
