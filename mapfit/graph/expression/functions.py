"""The table of scalar functions: for each, its value, its derivative, and what is known of its result.

A PyTensor operation needs no entry to work. Without one it keeps PyTensor's value and derivative, so an entry is
for a form that is more accurate in the tails, or for a derivative that PyTensor lacks. An entry such as ::

    _unary("sinh", np.sinh, lambda x, y: a.scale(a.add(a.exp(x), a.exp(a.negate(x))), 0.5), pytensor_op=ps.Sinh)

is all that tracing, constant folding, differentiation and code generation need. The value is a function of arrays.
The derivative is an expression in the nodes x and y = f(x), which have no operators, so it is built with `algebra`:
``a.scale(x, m, c)`` is m x + c, and ``a.call(name, x)`` applies another entry. Without `pytensor_op` no model reaches
the entry, unless `scalar_ops` or an identity calls it. `ScalarFunction` lists the other properties.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.special
from pymc.distributions.dist_math import I0e, I1e
from pytensor import scalar as ps

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.algebra import ScalarFunction, define
from mapfit.graph.expression.node import ONE, ZERO, Node, Sign
from mapfit.numerics import special


def _unary(name: str, value: Callable, derivative: Callable[[Node, Node], Node], **properties: Any) -> None:
    """Define y = f(x), given dy/dx as a function of x and y. `properties` are those of `ScalarFunction`."""
    define(name, ScalarFunction(value, lambda y, _: derivative(y.args[0], y), **properties))


def _plus_one(x: Node) -> Node:
    return a.scale(x, 1.0, 1.0)


def _minus_one(x: Node) -> Node:
    return a.scale(x, 1.0, -1.0)


# Elementary functions


def _power_derivative(y: Node, position: int) -> Node:
    base, exponent = y.args
    if position == 0:
        return a.multiply(exponent, a.power(base, _minus_one(exponent)))
    return a.multiply(y, a.log(base))


def _abs_derivative(x: Node, y: Node) -> Node:
    """At zero either side will do. Unlike sign(0) = 0, it leaves abs(x) ** 2 its second derivative."""
    return a.switch(a.less(x, ZERO), a.negate(ONE), ONE)


_unary("exp", np.exp, lambda x, y: a.exp(x), sign=Sign.POSITIVE, finite=True)
_unary("expm1", np.expm1, lambda x, y: a.exp(x), finite=True, pytensor_op=ps.Expm1)
_unary("log", np.log, lambda x, y: a.divide(ONE, x), domain=(1.0, 0.0))
_unary("log1p", np.log1p, lambda x, y: a.divide(ONE, _plus_one(x)), domain=(1.0, 1.0))
_unary("abs", np.abs, _abs_derivative, sign=Sign.NONNEGATIVE, finite=True)
_unary("sign", np.sign, lambda x, y: ZERO, finite=True)
define("pow", ScalarFunction(np.power, _power_derivative))


# Probabilities and their logarithms


def _sigmoid_derivative(x: Node, y: Node) -> Node:
    return a.multiply(y, a.call("sigmoid", a.negate(x)))


def _logsumexp_derivative(y: Node, position: int) -> Node:
    """The softmax, which for two terms is a sigmoid of their difference."""
    term = y.args[position]
    if len(y.args) == 2:
        return a.call("sigmoid", a.subtract(term, y.args[1 - position]))
    return a.exp(a.subtract(term, y))


def _normal_density(x: Node, y: Node) -> Node:
    return a.scale(a.exp(a.scale(a.multiply(x, x), -0.5)), 1 / math.sqrt(2 * math.pi))


def _erf_derivative(x: Node, y: Node) -> Node:
    return a.scale(a.exp(a.negate(a.multiply(x, x))), 2 / math.sqrt(math.pi))


_unary("sigmoid", special.sigmoid, _sigmoid_derivative, sign=Sign.POSITIVE, finite=True, pytensor_op=ps.Sigmoid)
_unary(
    "softplus",
    special.softplus,
    lambda x, y: a.call("sigmoid", x),
    sign=Sign.POSITIVE,
    finite=True,
    pytensor_op=ps.Softplus,
)
_unary(
    "log1mexp",
    special.log_one_minus_exp,
    lambda x, y: a.negate(a.call("odds", x)),
    sign=Sign.NONPOSITIVE,
    domain=(-1.0, 0.0),
)
_unary("odds", special.odds, lambda x, y: a.multiply(y, _plus_one(y)), sign=Sign.NONNEGATIVE)
_unary("erf", scipy.special.erf, _erf_derivative, pytensor_op=ps.Erf)
_unary("ndtr", scipy.special.ndtr, _normal_density, sign=Sign.POSITIVE, finite=True)
_unary("log_ndtr", scipy.special.log_ndtr, lambda x, y: a.call("mills", x), sign=Sign.NEGATIVE, finite=True)
_unary("mills", special.mills, lambda x, y: a.negate(a.multiply(y, a.add(x, y))), sign=Sign.POSITIVE)
define("logsumexp", ScalarFunction(special.log_sum_exp, _logsumexp_derivative, finite=True))


# The gamma function and its kin


def _log_gamma(x: Node) -> Node:
    return a.call("log_gamma", x, payload=0)


def _next_order(y: Node, position: int) -> Node | None:
    """For a function whose payload is the order of its derivative in the first argument."""
    return a.call(y.op, *y.args, payload=y.order + 1) if position == 0 else None


def _incomplete_gamma_derivative(y: Node, position: int) -> Node | None:
    """In x, the gamma density over the lower tail, or minus it over the upper. The shape has no closed form."""
    if position == 0:
        return None
    shape, x = y.args
    kernel = a.subtract(a.multiply(_minus_one(shape), a.log(x)), x)
    ratio = a.exp(a.subtract(kernel, a.add(_log_gamma(shape), y)))
    return ratio if y.op == "log_gammainc" else a.negate(ratio)


def _incomplete_beta_derivative(y: Node, position: int) -> Node | None:
    """In x, the beta density over the lower tail. The shapes have no closed form."""
    if position < 2:
        return None
    p, q, x = y.args
    kernel = a.add(a.multiply(_minus_one(p), a.log(x)), a.multiply(_minus_one(q), a.log(a.scale(x, -1.0, 1.0))))
    log_beta = a.subtract(a.add(_log_gamma(p), _log_gamma(q)), _log_gamma(a.add(p, q)))
    return a.exp(a.subtract(kernel, a.add(log_beta, y)))


define("log_gamma", ScalarFunction(special.log_gamma, _next_order))
define("log_rising", ScalarFunction(special.log_rising, _next_order))
_log_tail = partial(ScalarFunction, sign=Sign.NONPOSITIVE, iterative=True)
define("log_gammainc", _log_tail(special.log_gammainc, _incomplete_gamma_derivative))
define("log_gammaincc", _log_tail(special.log_gammaincc, _incomplete_gamma_derivative))
define("log_betainc", _log_tail(special.log_betainc, _incomplete_beta_derivative))


# Bessel functions times exp(-|x|). PyMC gives the second no derivative, and differences would be poor near zero.


def _i0e_derivative(x: Node, y: Node) -> Node:
    return a.subtract(a.call("i1e", x), a.multiply(a.call("sign", x), y))


def _i1e_derivative(x: Node, y: Node) -> Node:
    """From I1'(x) = I0(x) - I1(x) / x, where the ratio tends to 1/2 at zero."""
    ratio = a.switch(a.equal(x, ZERO), a.scale(ONE, 0.5), a.divide(y, x))
    return a.subtract(a.call("i0e", x), a.add(a.multiply(a.call("sign", x), y), ratio))


_unary("i0e", scipy.special.i0e, _i0e_derivative, sign=Sign.POSITIVE, pytensor_op=I0e)
_unary("i1e", scipy.special.i1e, _i1e_derivative, pytensor_op=I1e)


# Conditions. On scalars, Python's operators take a thirtieth of the time of NumPy's functions.
define("less", ScalarFunction(operator.lt, boolean=True))
define("less_equal", ScalarFunction(operator.le, boolean=True))
define("equal", ScalarFunction(operator.eq, boolean=True))
define("and", ScalarFunction(np.logical_and, boolean=True))
define("or", ScalarFunction(np.logical_or, boolean=True))
define("not", ScalarFunction(np.logical_not, boolean=True))
define("switch", ScalarFunction(np.where))  # `Derivative` differentiates each branch

# These appear only in expressions that are about to become code, and so are never differentiated.
define("minimum", ScalarFunction(np.minimum))
define("maximum", ScalarFunction(np.maximum))
define("bracket", ScalarFunction(lambda x: x))  # keeps a sum whole
define("dot", ScalarFunction(operator.matmul))  # this and the next reduce over the rows
define("all", ScalarFunction(np.logical_and.reduce))
