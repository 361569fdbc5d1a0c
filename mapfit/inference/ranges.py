"""The range of a quantity, from its expression and from the values that the parameters can take."""

import numpy as np

from mapfit.graph.tracing.ranges import Space
from mapfit.hessian.function import Function
from mapfit.hessian.parameters import Parameters
from mapfit.hessian.protocols import VectorFunction
from mapfit.marginal.at_modes import AtModes
from mapfit.marginal.discrete_means import MeanGivenData
from mapfit.model.problem import Problem
from mapfit.target import Target


def range_of(target: Target, function: VectorFunction) -> tuple[np.ndarray, np.ndarray]:
    """Bounds, each (size,), that a function's elements never pass. They are infinite where none is proved."""
    bounds = target.density.bounds
    if isinstance(function, Parameters):
        return bounds.lower[function.positions], bounds.upper[function.positions]
    lower, upper = (np.where(target.free, bound, target.fixed_values) for bound in (bounds.lower, bounds.upper))
    if isinstance(function, Function | MeanGivenData):
        return function.range_over(_space(target.problem, lower, upper))
    if isinstance(function, AtModes):
        joint, others = function.marginal.joint, function.marginal.others
        joint_lower = joint.bounds.lower.copy()
        joint_upper = joint.bounds.upper.copy()
        joint_lower[others], joint_upper[others] = lower, upper
        return function.function.range_over(_space(joint.problem, joint_lower, joint_upper))
    return np.full(function.size, -np.inf), np.full(function.size, np.inf)


def _space(problem: Problem, lower: np.ndarray, upper: np.ndarray) -> Space:
    """These bounds, with the vectors that a transform keeps in order or on a simplex."""
    vectors: dict[str, list[np.ndarray]] = {"ordered": [], "simplex": []}
    for parameter in problem.parameters:
        columns = problem.layout.columns.get(parameter.name)
        if parameter.transform_name in vectors and columns is not None and columns.ndim and columns.size:
            rising = getattr(parameter.transform, "ascending", True)
            vectors[parameter.transform_name] += list(columns.reshape(-1, columns.shape[-1])[:, :: 1 if rising else -1])
    return Space(lower, upper, tuple(vectors["ordered"]), tuple(vectors["simplex"]))
