"""Python's capsules, in which NumPy and SciPy hand out the addresses of C functions."""

import ctypes

# capsule_name(capsule) gives bytes, and capsule_address(capsule, name) an int.
capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
