"""Settings for the whole suite."""

import os

import pytest
import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that the limit covers it)

from mapfit.numerics.threads import one_blas_thread


@pytest.fixture(autouse=True, scope="session")
def _one_blas_thread_a_worker():
    """xdist's workers fill the cores, and BLAS threads that wait for a core make the oracles three times as slow.

    OPENBLAS_NUM_THREADS=1 would also stop mapfit from running blocks of rows on threads, and leave that untested.
    """
    if "PYTEST_XDIST_WORKER" in os.environ:
        with one_blas_thread:
            yield
    else:
        yield
