"""A Python function that machine code can call on any thread, and whose exceptions are all kept.

A callback of ctypes will not do. Python raises a pending Ctrl-C as it enters a function, before any `try`, and ctypes
then drops the exception and returns an undefined status.
"""

from collections.abc import Callable

import numpy as np

from mapfit.compat.llvm import machine_code
from mapfit.compat.strided_loops import StridedLoop

# The context holds the function and the list for its exceptions.
_CALL_BACK = """
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyLong_FromVoidPtr(ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare ptr @PyErr_GetRaisedException()
declare i32 @PyList_Append(ptr, ptr)
declare void @Py_DecRef(ptr)
define i32 @call_back(ptr %context, ptr %data, ptr %dimensions, ptr %strides, ptr %auxiliary) {
entry:
%objects = load [2 x ptr], ptr %context
%function = extractvalue [2 x ptr] %objects, 0
%errors = extractvalue [2 x ptr] %objects, 1
%state = call i32 @PyGILState_Ensure()
%address = call ptr @PyLong_FromVoidPtr(ptr %data)
%no_memory = icmp eq ptr %address, null
br i1 %no_memory, label %failed, label %call
call:
%result = call ptr @PyObject_CallOneArg(ptr %function, ptr %address)
call void @Py_DecRef(ptr %address)
%raised = icmp eq ptr %result, null
br i1 %raised, label %failed, label %done
failed:
%error = call ptr @PyErr_GetRaisedException()
call i32 @PyList_Append(ptr %errors, ptr %error)
br label %done
done:
%status = phi i32 [0, %call], [-1, %failed]
%object = phi ptr [%result, %call], [%error, %failed]
call void @Py_DecRef(ptr %object)
call void @PyGILState_Release(i32 %state)
ret i32 %status
}
"""


def calling_back(function: Callable[[int], None], errors: list[BaseException]) -> StridedLoop:
    """The loop that calls `function` with the address of its data. It fails by adding the exception to `errors`."""
    engine = machine_code(_CALL_BACK)
    context = np.array([id(function), id(errors)], np.uintp)
    kept = (engine, context, function, errors)
    return StridedLoop(engine.get_function_address("call_back"), context.ctypes.data, owner=kept)
