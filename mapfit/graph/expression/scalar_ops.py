"""What each of PyTensor's scalar operations means, as an expression and as a NumPy function."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial, reduce
from operator import attrgetter
from typing import Any

import numpy as np
import scipy.special
from pytensor.graph.traversal import toposort

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import INFINITY, ONE, ZERO, Node, Sign, constant, node
from mapfit.numerics import special


def _absolute(x: Node) -> Node:
    return x if x.sign > 0 else a.negate(x) if x.sign < 0 else a.call("abs", x)


def _sign(x: Node) -> Node:
    return constant(x.sign / 2) if abs(x.sign) == 2 else a.call("sign", x)


def _maximum(x: Node, y: Node) -> Node:
    return a.switch(a.less(x, y), y, x)


def _minimum(x: Node, y: Node) -> Node:
    return a.switch(a.less(y, x), y, x)


def _polygamma(order: Node, x: Node) -> Node | None:
    return a.call("log_gamma", x, payload=int(order.payload) + 1) if order.op == "constant" else None


# Keyed by class name. An operation that is not listed keeps PyTensor's own value and derivative.
_MEANINGS: dict[str, Callable[..., Node | None]] = {
    "Add": a.add,
    "Sub": a.subtract,
    "Neg": a.negate,
    "Mul": a.multiply,
    "TrueDiv": a.divide,
    "Pow": a.power,
    "Reciprocal": partial(a.divide, ONE),
    "Sqr": lambda x: a.product([(x, 2.0)]),
    "Sqrt": lambda x: a.product([(x, 0.5)]),
    "Exp": a.exp,
    "Exp2": partial(a.power, constant(2)),
    "Expm1": partial(a.call, "expm1"),
    "Log": a.log,
    "Log2": lambda x: a.scale(a.log(x), 1 / math.log(2)),
    "Log10": lambda x: a.scale(a.log(x), 1 / math.log(10)),
    "Log1p": lambda x: a.log(a.scale(x, 1.0, 1.0)) if not a.terms_of(x)[0] else a.call("log1p", x),
    "Log1mexp": a.log1mexp,
    "Sigmoid": partial(a.call, "sigmoid"),
    "Softplus": partial(a.call, "softplus"),
    "Erf": partial(a.call, "erf"),
    "Erfc": lambda x: a.scale(a.call("ndtr", a.scale(x, -math.sqrt(2))), 2.0),
    "Gamma": lambda x: a.exp(a.call("log_gamma", x, payload=0)) if x.sign > 0 else None,
    "GammaLn": partial(a.call, "log_gamma", payload=0),
    "Psi": partial(a.call, "log_gamma", payload=1),
    "TriGamma": partial(a.call, "log_gamma", payload=2),
    "PolyGamma": _polygamma,
    "GammaInc": lambda k, x: a.exp(a.call("log_gammainc", k, x)),
    "GammaIncC": lambda k, x: a.exp(a.call("log_gammaincc", k, x)),
    "BetaInc": lambda p, q, x: a.exp(a.log_betainc(p, q, x)),
    "Abs": _absolute,
    "Sign": _sign,
    "Maximum": _maximum,
    "Minimum": _minimum,
    "Clip": lambda x, low, high: a.switch(a.less(x, low), low, _minimum(x, high)),
    "Identity": lambda x: x,
    "Second": lambda _, x: x,
    "LT": a.less,
    "GT": lambda x, y: a.less(y, x),
    "LE": partial(a.less, strict=False),
    "GE": lambda x, y: a.less(y, x, strict=False),
    "EQ": a.equal,
    "NEQ": lambda x, y: a.invert(a.equal(x, y)),
    "IsInf": lambda x: a.equal(_absolute(x), INFINITY),
    "IsNan": lambda x: ZERO if x.finite else a.invert(a.call("equal", x, x)),
}
_CONNECTIVES = {"AND": "and", "Mul": "and", "Minimum": "and", "OR": "or", "Add": "or", "Maximum": "or"}
_POSITIVE = ("Erfcx", "Cosh", "I0", "I0e")
STEPS = ("Floor", "Ceil", "Trunc", "RoundHalfToEven", "RoundHalfAwayFromZero", "IntDiv", "Cast")


@lru_cache(maxsize=8192)
def apply(op: Any, dtype: str, *args: Node) -> Node:
    """The expression for a PyTensor scalar operation whose output has the given dtype."""
    name = type(op).__name__ if type(op).__module__.startswith("pytensor") else ""
    if name == "Switch":
        return a.switch(*args)
    if dtype == "bool":
        if name in _CONNECTIVES:
            return a.connect(_CONNECTIVES[name], *args)
        if name in ("Invert", "Cast"):
            return a.invert(a.truth(args[0])) if name == "Invert" else a.truth(args[0])
    args = tuple(map(a.number, args))
    if name == "Cast" and dtype.startswith("float"):
        return args[0]
    if name in _MEANINGS and (meaning := _MEANINGS[name](*args)) is not None:
        return meaning
    if all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return constant(float(vectorised(op)(*(np.float64(arg.payload) for arg in args))))
    sign = Sign.POSITIVE if type(op).__name__ in _POSITIVE else Sign.UNKNOWN
    return node("scalar_op", args, op, sign=sign)


def translate(output: Any, known: dict[Any, Node]) -> Node:
    """The expression for a graph of scalar operations, given those of its inputs."""
    known = dict(known)

    def lookup(variable: Any) -> Node:
        return known[variable] if variable in known else constant(float(variable.data))

    for step in toposort([output], blockers=list(known)):
        op = getattr(step.op, "scalar_op", step.op)
        if hasattr(op, "impl") and len(step.outputs) == 1 and not hasattr(op, "fgraph"):
            known[step.out] = apply(op, step.out.dtype, *map(lookup, step.inputs))
        elif type(op).__name__ in ("TensorFromScalar", "ScalarFromTensor"):
            known[step.out] = lookup(step.inputs[0])
        else:
            raise NotImplementedError(f"{op} is not a scalar formula")
    return lookup(output)


# PyTensor runs these one element at a time when it has no compiler.
_VECTORISED: dict[str, Callable] = {
    "Add": lambda *terms: reduce(np.add, terms),
    "Mul": lambda *factors: reduce(np.multiply, factors),
    "Identity": lambda x: x,
    "Second": lambda like, x: np.broadcast_to(x, np.broadcast_shapes(np.shape(like), np.shape(x))),
    "Clip": lambda x, low, high: np.where(x < low, low, np.minimum(x, high)),  # PyMC censors below by clip(x, low, x)
    "Softplus": special.softplus,
    "Log1mexp": special.log1mexp,
    "TriGamma": partial(special.log_gamma, 2),
}


@cache
def wide(dtype: Any) -> np.dtype:
    """The type in which values of `dtype` are computed: small types would lose digits or overflow."""
    dtype = np.dtype(dtype)
    return np.dtype({"f": np.float64, "i": np.int64, "u": np.int64}.get(dtype.kind, dtype))


def vectorised(op: Any) -> Callable:
    """A NumPy function for a scalar operation."""
    name = type(op).__name__
    if name in _VECTORISED:
        return _VECTORISED[name]
    if name == "Cast":
        return partial(np.asarray, dtype=wide(op.o_type.dtype))
    if spec := getattr(op, "nfunc_spec", None):
        return attrgetter(spec[0].removeprefix("scipy."))(scipy if spec[0].startswith("scipy.") else np)
    return np.vectorize(op.impl, otypes=[float] * op.nout)
