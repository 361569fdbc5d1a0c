"""The addresses of SciPy's special functions, from the table by which Cython modules import them."""

import ctypes
import re
from functools import cache


@cache
def special_function_address(name: str, n_arguments: int) -> int | None:
    """The C function ``double name(double, ..., int)`` of `scipy.special.cython_special`, or None if there is none.

    Its last argument is Cython's own, and is given as 0.
    """
    from scipy.special import cython_special

    signature_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    wanted = f"double ({'double, ' * n_arguments}int __pyx_skip_dispatch)".encode()
    for key, capsule in vars(cython_special)["__pyx_capi__"].items():
        # A function of several types has an entry for each, under a prefix.
        if re.sub(r"^__pyx_fuse_[\d_]+", "", key) == name and signature_of(capsule) == wanted:
            return address_of(capsule, wanted)
    return None
