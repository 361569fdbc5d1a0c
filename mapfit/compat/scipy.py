"""The addresses of SciPy's special functions, from the table by which Cython modules import them."""

import re
from functools import cache

from mapfit.compat.capsules import capsule_address, capsule_name


@cache
def special_function_address(name: str, n_arguments: int) -> int | None:
    """The C function ``double name(double, ..., int)`` of `scipy.special.cython_special`, or None if there is none.

    Its last argument is Cython's own, and is given as 0.
    """
    from scipy.special import cython_special

    wanted = f"double ({'double, ' * n_arguments}int __pyx_skip_dispatch)".encode()
    for key, capsule in vars(cython_special)["__pyx_capi__"].items():
        # A function of several types has an entry for each, under a prefix.
        if re.sub(r"^__pyx_fuse_[\d_]+", "", key) == name and capsule_name(capsule) == wanted:
            return capsule_address(capsule, wanted)
    return None
