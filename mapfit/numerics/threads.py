"""Runs blocks of rows on threads, without fighting BLAS's threads or a process pool's workers."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

# NumPy holds the interpreter's lock between calls, so more threads than this mostly wait for it.
MOST_THREADS = 8
# From this many columns, a factorisation or a product is long enough to gain from BLAS's own threads.
WIDE_MATRIX = 1000
# Starting threads and handing blocks to them takes a millisecond or two, so less work than this is done without.
SECONDS_WORTH_THREADS = 5e-3
# BLAS does not wake its threads for a matrix with fewer elements than this, so they need no limit.
UNTHREADED_MATRIX = 5_000
# Each NumPy call hands the interpreter's lock to another thread. With this many elements in a block, that is seldom.
BLOCK_ELEMENTS = 1_048_576


@cache
def _blas() -> tuple[list[Any], int]:
    """The BLAS libraries, and our own number of threads: whoever limited theirs meant to limit numerical work."""
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return libraries, min([MOST_THREADS, os.cpu_count() or 1, *(library.num_threads for library in libraries)])


class _OneBlasThread:
    """BLAS wakes its threads even for small products, and on a busy machine then waits milliseconds for them.

    The limit is process-wide, so the first fit to arrive sets it and the last to leave lifts it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._before: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._before = [library.num_threads for library in _blas()[0]]
                for library in _blas()[0]:
                    library.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for library, count in zip(_blas()[0], self._before, strict=True):
                    library.set_num_threads(count)


one_blas_thread = _OneBlasThread()


def blas_for(width: int) -> AbstractContextManager:
    """BLAS keeps its threads only for matrices this wide, which they do speed up."""
    return one_blas_thread if width < WIDE_MATRIX else nullcontext()


def row_sums(matrix: Any) -> Any:
    """The sums along the last axis, which BLAS finds soonest.

    Its own threads would spin for a tenth of a second afterwards, on the cores that the next pass needs.
    """
    ones = np.ones(matrix.shape[-1])
    if not isinstance(matrix, np.ndarray) or matrix.ndim < 2 or matrix.size < UNTHREADED_MATRIX:
        return matrix @ ones
    step = max(BLOCK_ELEMENTS // len(ones), 1)
    with one_blas_thread:
        return np.concatenate(map_blocks(lambda i: matrix[i : i + step] @ ones, range(0, len(matrix), step)))


def map_blocks[Block, Result](work: Callable[[Block], Result], blocks: Sequence[Block]) -> list[Result]:
    """`work` for each block, on threads if the first block shows that they will pay.

    The results are in order, so that a sum of them does not depend on whether threads were used, or on how many.
    """
    if len(blocks) == 1 or multiprocessing.parent_process() is not None:
        return [work(block) for block in blocks]

    def quietly(block: Block) -> Result:
        with np.errstate(all="ignore"):
            return work(block)

    with one_blas_thread:
        began = time.thread_time()
        first = quietly(blocks[0])
        rest = blocks[1:]
        if (time.thread_time() - began) * len(rest) < SECONDS_WORTH_THREADS:
            return [first, *map(quietly, rest)]
        with ThreadPoolExecutor(_blas()[1], thread_name_prefix="mapfit") as pool:
            return [first, *pool.map(quietly, rest)]
