"""Checks a function's derivatives against differences, where a rule may be wrong or the chain rule may fail."""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from pytensor.scalar import Floor

from mapfit.graph.expression.algebra import factors_of
from mapfit.graph.expression.node import Node, Sign, walk
from mapfit.graph.expression.scalar_ops import is_one_of
from mapfit.graph.tracing.program import RowStage, with_expression
from mapfit.numerics.differences import Line, disagree_with_differences
from mapfit.numerics.tolerances import RELATIVE_ROUNDING

if TYPE_CHECKING:
    from mapfit.hessian.function import Function

# A singularity that is still there when each parameter moves by this share of its size is in the formula, and no pole.
NEARBY = 1e-3
# The second derivative of exp(x - shift) is in error by about 1e-16 x^2, which beyond this is worth checking.
HUGE_SHIFT = 1e4


def has_wrong_derivatives(function: "Function", theta: np.ndarray, basis: np.ndarray | None) -> bool:
    """Whether differences along one line contradict them. See `Function.distrust_wrong_rules`."""
    has_roots = any(_radicands(x.expression) for x in function.program if isinstance(x, RowStage))
    is_unchecked = function.has_unchecked_rules or _has_huge_shifts(function, theta)
    if not (function.met_a_singularity or has_roots or is_unchecked):
        return False
    random = np.random.default_rng(0)
    if function.met_a_singularity or has_roots:
        nearby = NEARBY * random.uniform(0.5, 1, len(theta)) * np.where(theta, np.abs(theta), 1.0)
        if _is_singular(function, theta, nearby) and _is_singular(function, theta + nearby, nearby):
            return True
    if not is_unchecked:
        return False
    if basis is None:
        columns = function.columns()
        weights = None
        _, gradient, hessian = function.total(theta, 2)
        spread = np.fmin(np.abs(hessian.diagonal()[columns]) ** -0.5, np.maximum(np.abs(theta[columns]), 1.0))
        move = np.bincount(columns, random.uniform(0.5, 1, len(columns)) * spread, len(theta))
        claimed = float(gradient @ move), float(move @ hessian @ move)
    else:
        # Each element counts in its own standard errors, and at random, as the errors of shares may add up to zero.
        jacobian = function.jacobian(theta, basis)
        errors = np.linalg.norm(jacobian, axis=1)
        errors[errors == 0] = errors[np.isfinite(errors)].max(initial=0.0)  # a zero may be the wrong rule's
        usable = np.isfinite(errors) & (errors > 0)
        scales = errors + RELATIVE_ROUNDING * np.abs(function.values(theta))
        weights = np.where(usable, random.uniform(0.5, 1, function.size) / scales, 0.0)
        mix = random.uniform(0.5, 1, basis.shape[1])
        move = basis @ mix
        hessian = function.total(theta, 2, basis, weights).hessian
        claimed = float(weights[usable] @ jacobian[usable] @ mix), float(mix @ hessian @ mix)

    return disagree_with_differences(_line(function, theta, move, weights), *claimed)


def _has_huge_shifts(function: "Function", theta: np.ndarray) -> bool:
    """Whether an exponent is a difference of huge numbers, as in a saturated softmax."""
    stages = (stage for stage in function.program if isinstance(stage, RowStage))
    sources = {x.inputs[slot].source for x in stages for slot in _shifts(x.expression)} - {0}
    values = function.tape(theta).values if sources else []
    return any(HUGE_SHIFT < np.abs(values[source]).max(initial=0.0) < np.inf for source in sources)


def _is_singular(function: "Function", theta: np.ndarray, move: np.ndarray) -> bool:
    """Whether the chain rule fails on a root or a logarithm of zero, although the function is smooth along `move`.

    So it does on ``sqrt(x.max() - x)`` in the top row, where an infinite derivative meets two that cancel.
    """
    if not (function.met_a_singularity or _has_root_of_zero(function, theta)):
        return False
    weights = np.random.default_rng(0).uniform(0.5, 1, function.size)
    value, gradient, hessian = function.total(theta, 2, move[:, None], weights)

    line = _line(function, theta, move, weights)
    if not np.isfinite([value, *line(-1), *line(1)]).all():
        return False
    claimed = float(gradient @ move), hessian.item()
    if not np.isfinite(claimed).all():
        return True
    return _has_root_of_zero(function, theta) and disagree_with_differences(line, *claimed)


def _has_root_of_zero(function: "Function", theta: np.ndarray) -> bool:
    """Whether some row takes the root of a number that is zero but for rounding."""
    for stage in (x for x in function.program if isinstance(x, RowStage)):
        for radicand in _radicands(stage.expression):
            sizes = np.abs(type(function)(with_expression(function.program, stage, radicand)).values(theta))
            if (sizes <= RELATIVE_ROUNDING * np.nanmax(sizes, initial=0.0)).any():
                return True
    return False


def _line(function: "Function", theta: np.ndarray, move: np.ndarray, weights: np.ndarray | None) -> Line:
    return lambda t: np.array([function.total(theta + t * move, 0, None, weights).value])


@lru_cache(maxsize=512)
def _radicands(expression: Node) -> tuple[Node, ...]:
    """What is raised to a fractional power, and could cancel to zero."""
    factors = (factor for x in walk([expression]) if x.op == "mul" for factor in factors_of(x))
    bases = [base for base, power in factors if not power.is_integer() and base.varies and base.op != "input"]
    return tuple(base for base in dict.fromkeys(bases) if base.sign != Sign.POSITIVE)


@lru_cache(maxsize=512)
def _shifts(expression: Node) -> tuple[int, ...]:
    """The slots of the inputs that are rounded to whole numbers in an exponent, as the shift of a long softmax is."""
    exponents = [x.args[0] for x in walk([expression]) if x.op == "exp"]
    rounded = [x.args[0] for x in walk(exponents) if is_one_of(x, (Floor,))]
    return tuple(x.slot for x in rounded if x.op == "input")
