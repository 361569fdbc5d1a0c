"""Pickles a model, with the lambdas, local classes and wrapped functions that plain pickle refuses."""

import io
import pickle
from typing import Any

import cloudpickle
from pytensor.compile.ops import FromFunctionOp

from mapfit.errors import ModelError


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """The Op from `pytensor.wrap_py` pickles itself by name, which a function defined in another has not."""
        if type(obj) is FromFunctionOp:
            private = vars(obj)
            function, infer_shape = private["_FromFunctionOp__fn"], private["_FromFunctionOp__infer_shape"]
            return FromFunctionOp, (function, obj.itypes, obj.otypes, infer_shape)
        return super().reducer_override(obj)


def pickled(work: object) -> bytes:
    """Bytes for `pickle.loads`, in a process that runs the same versions."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(work)
    except (pickle.PicklingError, TypeError) as error:
        raise ModelError(
            f"The model cannot be copied to a worker: {error}. Leave out executor=, or have its functions open such "
            "things when they are called."
        ) from error
    return file.getvalue()
