"""Runs blocks of rows on threads, without fighting BLAS's threads or a process pool's workers."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

# NumPy holds the interpreter's lock between calls, so more threads than this mostly wait for it.
MOST_THREADS = 8

_lock = threading.Lock()
_limits: list[Any] = []


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def _pool() -> ThreadPoolExecutor:
    # Whoever limited BLAS's threads meant to limit numerical work, so that limit is ours too.
    allowed = min((library["num_threads"] for library in _blas().info()), default=os.cpu_count() or 1)
    return ThreadPoolExecutor(min(allowed, MOST_THREADS), thread_name_prefix="mapfit")


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The limit is process-wide, so the first fit to arrive sets it and the last to leave lifts it."""
    with _lock:
        _limits.append(None if _limits else _blas().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            if (limit := _limits.pop()) is not None:
                limit.restore_original_limits()


def map_blocks[Block, Result](work: Callable[[Block], Result], blocks: Sequence[Block]) -> list[Result]:
    """The results in order, so that sums do not depend on the number of threads."""
    if len(blocks) == 1 or multiprocessing.parent_process() is not None:
        return [work(block) for block in blocks]

    def quietly(block: Block) -> Result:
        with np.errstate(all="ignore"):
            return work(block)

    pool = _pool()
    with _one_blas_thread():
        return list(pool.map(quietly, blocks))
