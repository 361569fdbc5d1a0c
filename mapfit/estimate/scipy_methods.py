"""SciPy's optimisers, run by `pm.find_MAP` on the very objective that Newton's method would get."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import scipy
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from mapfit.errors import ModelError
from mapfit.optimize.newton import Log
from mapfit.optimize.objective import Objective

# What SciPy is told where the density is not finite. Its line searches fail on infinity.
IMPOSSIBLE = -1e100
# Options that say where the answer may lie, each with what to do instead. SciPy sees only unconstrained coordinates,
# and Newton's method goes on from where it stops, so none of them would hold.
_DECLARE_BOUNDS = "Declare the range in the model, as in pm.Uniform('slope', 0, 1), which leaves the MLE an MLE."
_DECLARE_CONSTRAINTS = (
    "Reparameterise, or add pm.Potential('limit', pm.math.switch(condition, 0, -np.inf)) with penalties=['limit']."
)
_RESTRICTIONS = {
    "bounds": _DECLARE_BOUNDS,
    "constraints": _DECLARE_CONSTRAINTS,
    "accept_test": _DECLARE_CONSTRAINTS,
    "vars": "Hold the other parameters with fixed=.",
}


class _Derivative(Op):
    """The objective's value, gradient or Hessian. `path` collects each point that is the best so far."""

    def __init__(self, objective: Objective, order: int, path: list, log: Log) -> None:
        self.objective = objective
        self.order = order
        self.path = path
        self.log = log

    def make_node(self, x: pt.TensorVariable) -> Apply:
        return Apply(self, [x], [pt.tensor(dtype="float64", shape=x.type.shape * self.order)])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        x = np.array(inputs[0], float)
        result = self.objective.evaluate(x, self.order)
        self.log.evaluations += 1
        if math.isfinite(result.value) and result.value > self.path[-1][0]:
            self.path.append((result.value, x))
            self.log.iterations += 1
            if self.log.report:
                self.log.report(result.value)
        fallback = np.full(np.shape(result[self.order]), 0.0 if self.order else IMPOSSIBLE)
        outputs[0][0] = np.asarray(result[self.order], float) if result.finite else fallback

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        higher = _Derivative(self.objective, self.order + 1, self.path, self.log)(inputs[0])
        return [pt.dot(higher, cotangents[0])]


def _refuse_restrictions(options: Mapping[str, Any]) -> None:
    """Raise a ModelError for any of `_RESTRICTIONS`, also among the options that basin hopping passes on."""
    for name, value in options.items():
        is_empty = value is None or (isinstance(value, list | tuple) and not value)
        if name in _RESTRICTIONS and not is_empty:
            raise ModelError(
                f"options[{name!r}] cannot be honoured, since the estimate, its errors and its intervals all come from "
                f"the model as declared. {_RESTRICTIONS[name]}"
            )
        if isinstance(value, Mapping):
            _refuse_restrictions(value)


def run_method(
    objective: Objective, start: np.ndarray, method: str, options: Mapping[str, Any], seed: int, log: Log
) -> list[np.ndarray]:
    """The points, from `start` on, at which the named method improved on all before."""
    _refuse_restrictions(options)
    path = [(objective.value(start), start)]
    with pm.Model(model=None) as model:
        x = pm.Flat("x", shape=start.shape, dtype="float64")
        pm.Potential("objective", _Derivative(objective, 0, path, log)(x))
    # Whether the method converged is judged afterwards, so its own opinion is not wanted.
    with warnings.catch_warnings(action="ignore"), pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        warnings.filterwarnings("error", "Unknown solver options", scipy.optimize.OptimizeWarning)
        try:
            pm.find_MAP(
                method,
                model=model,
                initvals={"x": start},
                jitter=False,
                random_seed=seed,
                progressbar=False,
                compile_kwargs={"mode": "FAST_COMPILE"},
                **options,
            )
        except (ValueError, TypeError, KeyError, scipy.optimize.OptimizeWarning) as error:
            if len(path) == 1:
                raise ModelError(f"pm.find_MAP could not run method={method!r} with these options: {error}") from error
    return [x for _, x in path]
