"""What each of PyTensor's scalar operations means, as an expression and as a NumPy function."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial, reduce
from operator import attrgetter

import numpy as np
import scipy.special
from numpy.typing import DTypeLike
from pytensor import scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import ScalarFromTensor, TensorFromScalar

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import INFINITY, ONE, ZERO, Node, Sign, constant, node
from mapfit.numerics import special


def _absolute(x: Node) -> Node:
    if x.sign == Sign.UNKNOWN:
        return a.call("abs", x)
    return x if x.sign > 0 else a.negate(x)


def _sign(x: Node) -> Node:
    return constant(math.copysign(1, x.sign)) if a.is_strict(x.sign) else a.call("sign", x)


def _maximum(x: Node, y: Node) -> Node:
    return a.switch(a.less(x, y), y, x)


def _minimum(x: Node, y: Node) -> Node:
    return a.switch(a.less(y, x), y, x)


def _polygamma(order: Node, x: Node) -> Node | None:
    return a.call("log_gamma", x, payload=int(order.value) + 1) if order.op == "constant" else None


# Operations that are written in terms of others. One that is neither here nor in the table of `functions`, or for
# which its entry here gives None, keeps PyTensor's own value and derivative.
_MEANINGS: dict[type, Callable[..., Node | None]] = {
    ps.Add: a.add,
    ps.Sub: a.subtract,
    ps.Neg: a.negate,
    ps.Mul: a.multiply,
    ps.TrueDiv: a.divide,
    ps.Pow: a.power,
    ps.Reciprocal: partial(a.divide, ONE),
    ps.Sqr: lambda x: a.product([(x, 2.0)]),
    ps.Sqrt: lambda x: a.product([(x, 0.5)]),
    ps.Exp: a.exp,
    ps.Exp2: partial(a.power, constant(2)),
    ps.Log: a.log,
    ps.Log2: lambda x: a.scale(a.log(x), 1 / math.log(2)),
    ps.Log10: lambda x: a.scale(a.log(x), 1 / math.log(10)),
    ps.Log1p: lambda x: a.log(a.scale(x, 1.0, 1.0)) if not a.terms_of(x)[0] else a.call("log1p", x),
    ps.Log1mexp: a.log1mexp,
    ps.Erfc: lambda x: a.scale(a.call("ndtr", a.scale(x, -math.sqrt(2))), 2.0),
    ps.Gamma: lambda x: a.exp(a.call("log_gamma", x, payload=0)) if x.sign > 0 else None,
    ps.GammaLn: partial(a.call, "log_gamma", payload=0),
    ps.Psi: partial(a.call, "log_gamma", payload=1),
    ps.TriGamma: partial(a.call, "log_gamma", payload=2),
    ps.PolyGamma: _polygamma,
    ps.GammaInc: lambda k, x: a.exp(a.call("log_gammainc", k, x)),
    ps.GammaIncC: lambda k, x: a.exp(a.call("log_gammaincc", k, x)),
    ps.BetaInc: lambda p, q, x: a.exp(a.log_betainc(p, q, x)),
    ps.Abs: _absolute,
    ps.Sign: _sign,
    ps.Maximum: _maximum,
    ps.Minimum: _minimum,
    ps.Clip: lambda x, low, high: a.switch(a.less(x, low), low, _minimum(x, high)),
    ps.Identity: lambda x: x,
    ps.Second: lambda _, x: x,
    ps.LT: a.less,
    ps.GT: lambda x, y: a.less(y, x),
    ps.LE: partial(a.less, strict=False),
    ps.GE: lambda x, y: a.less(y, x, strict=False),
    ps.EQ: a.equal,
    ps.NEQ: lambda x, y: a.invert(a.equal(x, y)),
    ps.IsInf: lambda x: a.equal(_absolute(x), INFINITY),
    ps.IsNan: lambda x: ZERO if x.finite else a.invert(a.call("equal", x, x)),
}
# What these mean when their result is boolean.
_CONNECTIVES = {ps.AND: "and", ps.Mul: "and", ps.Minimum: "and", ps.OR: "or", ps.Add: "or", ps.Maximum: "or"}
# What is known of operations that are left to PyTensor.
_POSITIVE_FUNCTIONS = (ps.Erfcx, ps.Cosh, ps.I0)
STEP_FUNCTIONS = (ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero, ps.IntDiv, ps.Cast)


def scalar_op_of(op: Op) -> Op:
    """The scalar operation that an Elemwise or a reduction applies, or else `op` itself."""
    return getattr(op, "scalar_op", op)


@lru_cache(maxsize=8192)
def apply(op: ps.ScalarOp, dtype: str, *args: Node) -> Node:
    """The expression for a PyTensor scalar operation on `args`, whose output has the given dtype."""
    kind = type(op)
    if kind is ps.Switch:
        return a.switch(*args)
    if dtype == "bool":
        if kind in _CONNECTIVES:
            return a.connect(_CONNECTIVES[kind], *args)
        if kind is ps.Invert:
            return a.invert(a.truth(args[0]))
        if kind is ps.Cast:
            return a.truth(args[0])
    args = tuple(map(a.number, args))
    if kind is ps.Cast and dtype.startswith("float"):
        return args[0]
    if kind in a.FUNCTION_OF_OP:
        return a.call(a.FUNCTION_OF_OP[kind], *args)
    meaning = _MEANINGS[kind](*args) if kind in _MEANINGS else None
    if meaning is not None:
        return meaning
    if all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return constant(float(vectorised(op)(*(np.float64(arg.value) for arg in args))))
    return node("scalar_op", args, op, sign=Sign.POSITIVE if kind in _POSITIVE_FUNCTIONS else Sign.UNKNOWN)


def translate(output: Variable, known: dict[Variable, Node]) -> Node:
    """The expression for a graph of scalar operations, given those of its inputs. Others raise NotImplementedError."""
    known = dict(known)

    def lookup(variable: Variable) -> Node:
        return known[variable] if variable in known else constant(float(variable.data))

    for step in toposort([output], blockers=list(known)):
        op = scalar_op_of(step.op)
        if isinstance(op, ps.ScalarOp) and len(step.outputs) == 1 and not has_inner_graph(op):
            known[step.out] = apply(op, step.out.dtype, *map(lookup, step.inputs))
        elif isinstance(op, TensorFromScalar | ScalarFromTensor):
            known[step.out] = lookup(step.inputs[0])
        else:
            raise NotImplementedError(f"{op} is not a scalar formula")
    return lookup(output)


def has_inner_graph(op: Op) -> bool:
    """Whether `op` is a scalar loop or a fusion of scalar operations, which is not a formula of its own."""
    return isinstance(op, ps.basic.ScalarInnerGraphOp)


# PyTensor runs these one element at a time when it has no compiler.
_VECTORISED: dict[type, Callable] = {
    ps.Add: lambda *terms: reduce(np.add, terms),
    ps.Mul: lambda *factors: reduce(np.multiply, factors),
    ps.Identity: lambda x: x,
    ps.Second: lambda like, x: np.broadcast_to(x, np.broadcast_shapes(np.shape(like), np.shape(x))),
    ps.Clip: lambda x, low, high: np.where(x < low, low, np.minimum(x, high)),  # PyMC censors below by clip(x, low, x)
    ps.Log1mexp: special.log_one_minus_exp,
    ps.TriGamma: partial(special.log_gamma, 2),
}


@cache
def wide(dtype: DTypeLike) -> np.dtype:
    """The type in which values of `dtype` are computed: small types would lose digits or overflow."""
    dtype = np.dtype(dtype)
    return np.dtype({"f": np.float64, "i": np.int64, "u": np.int64}.get(dtype.kind, dtype))


def vectorised(op: ps.ScalarOp) -> Callable:
    """A function of arrays that computes a scalar operation, without starting a compiler."""
    kind = type(op)
    if kind in _VECTORISED:
        return _VECTORISED[kind]
    if kind is ps.Cast:
        return partial(np.asarray, dtype=wide(op.o_type.dtype))
    specification = getattr(op, "nfunc_spec", None)
    if specification:
        path = specification[0]  # such as "exp" or "scipy.special.erf"
        return attrgetter(path.removeprefix("scipy."))(scipy if path.startswith("scipy.") else np)
    if kind in a.FUNCTION_OF_OP:
        return a.FUNCTIONS[a.FUNCTION_OF_OP[kind]].value
    return np.vectorize(op.impl, otypes=[float] * op.nout)
