"""The addresses of BLAS's and LAPACK's routines, which SciPy exports for Cython. All their integers have 32 bits."""

from scipy.linalg import cython_blas, cython_lapack

from mapfit.compat.capsules import capsule_address, capsule_name


def address_of(routine: str) -> int:
    """That of a routine such as "dpotrf", which takes a pointer for each of its arguments."""
    capsule = cython_blas.__pyx_capi__.get(routine) or cython_lapack.__pyx_capi__[routine]
    return capsule_address(capsule, capsule_name(capsule))
