"""From LLVM's instructions to machine code for this processor. No optimisation pass runs, so it takes milliseconds."""

import ctypes
from functools import cache, lru_cache
from typing import Any

# Allocating registers well makes code faster, but for more lines than this it would be a wait.
LONGEST_OPTIMISED = 2000


@lru_cache(maxsize=256)
def machine_code(source: str, longest_optimised: int = LONGEST_OPTIMISED) -> Any:
    """The engine that owns the code of a module. Its `get_function_address` takes a function's name."""
    from llvmlite import binding as llvm  # slow to import, and most fits have no native code

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    longest = max(function.count("\n") for function in source.split("define "))
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), int(longest <= longest_optimised), jit=True
    )
    module = llvm.parse_assembly(source)
    module.verify()  # a fault then raises an error, where the compiler would end the process
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


@cache
def vector_function(name: str, n_arguments: int) -> int | None:
    """The address of a function of C's for four doubles at once, or None if this system has none.

    They are in glibc's libmvec, under the names of the vector ABI for AVX2, and err by a few units in the last place.
    """
    from llvmlite import binding as llvm

    if not llvm.get_host_cpu_features().get("avx2"):
        return None
    try:
        function = ctypes.CDLL("libmvec.so.1")[f"_ZGVdN4{'v' * n_arguments}_{name}"]
    except (OSError, AttributeError):
        return None
    return ctypes.cast(function, ctypes.c_void_p).value
