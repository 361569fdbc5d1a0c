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
from pytensor.tensor.type import TensorType

from mapfit.errors import ModelError
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.domain import comparing, keeping_domain
from mapfit.graph.expression.node import INFINITY, NAN, ONE, ZERO, Node, Sign, constant, node
from mapfit.numerics import special


def _absolute(x: Node) -> Node:
    if x.sign == Sign.UNKNOWN:
        return a.call("abs", x)
    return x if x.sign > 0 else a.negate(x)


def _sign(x: Node) -> Node:
    return constant(math.copysign(1, x.sign)) if a.is_strict(x.sign) else a.call("sign", x)


def _is_number(x: Node) -> Node:
    return a.TRUE if x.finite else a.call("equal", x, x)


def _extreme(x: Node, y: Node, *, greatest: bool) -> Node:
    """The greater or the lesser: `x` at a tie, and NaN if either is. A comparison with NaN is false."""
    low, high = (x, y) if greatest else (y, x)
    if x.finite and not y.finite:
        return a.switch(a.less(high, low, strict=False), x, y)
    return a.switch(a.connect("or", a.less(low, high), a.invert(_is_number(y))), y, x)


def in_order(x: Node, y: Node) -> tuple[Node, Node]:
    """The lesser and the greater, as a sort leaves them: unmoved at a tie, and with NaN last."""
    is_reversed = a.connect("or", a.less(y, x), a.invert(_is_number(x)))
    return a.switch(is_reversed, y, x), a.switch(is_reversed, x, y)


def _clip(x: Node, low: Node, high: Node) -> Node:
    return a.switch(a.less(x, low), low, a.switch(a.less(high, x), high, x))


def _incomplete_beta(p: Node, q: Node, x: Node) -> Node:
    value = a.exp(a.log_betainc(p, q, x))
    if ONE not in (p, q):
        return value
    # The elementary forms go on past the ends.
    return a.switch(a.connect("and", a.less(ZERO, x, strict=False), a.less(x, ONE, strict=False)), value, NAN)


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
    ps.BetaInc: _incomplete_beta,
    ps.Abs: _absolute,
    ps.Sign: _sign,
    ps.Maximum: partial(_extreme, greatest=True),
    ps.Minimum: partial(_extreme, greatest=False),
    ps.Identity: lambda x: x,
}
_COMPARISONS: dict[type, Callable[..., Node]] = {
    ps.LT: a.less,
    ps.GT: lambda x, y: a.less(y, x),
    ps.LE: partial(a.less, strict=False),
    ps.GE: lambda x, y: a.less(y, x, strict=False),
    ps.EQ: a.equal,
    ps.IsInf: lambda x: a.equal(_absolute(x), INFINITY),
}
# Each of these is the negation of a comparison, and so is true of NaN. An exclusive or is one if its result is boolean.
_NEGATIONS: dict[type, Callable[..., Node]] = {ps.NEQ: a.equal, ps.XOR: a.equal, ps.IsNan: _is_number}
# What these mean when their result is boolean.
_CONNECTIVES = {ps.AND: "and", ps.Mul: "and", ps.Minimum: "and", ps.OR: "or", ps.Add: "or", ps.Maximum: "or"}
# What is known of operations that are left to PyTensor.
_POSITIVE_FUNCTIONS = (ps.Erfcx, ps.Cosh, ps.I0)
_BITWISE = {ps.AND: np.bitwise_and, ps.OR: np.bitwise_or, ps.XOR: np.bitwise_xor, ps.Invert: np.invert}
_ROUNDING = (ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero, ps.IntDiv)
STEP_FUNCTIONS = (*_ROUNDING, *_BITWISE)


def scalar_op_of(op: Op) -> Op:
    """The scalar operation that an Elemwise or a reduction applies, or else `op` itself."""
    return getattr(op, "scalar_op", op)


def apply(op: ps.ScalarOp, dtype: str, *args: Node) -> Node:
    """The expression for a PyTensor scalar operation on `args`, whose output has the given dtype."""
    return _apply(id(op), op, dtype, *args)


@lru_cache(maxsize=8192)
def _apply(identity: int, op: ps.ScalarOp, dtype: str, *args: Node) -> Node:
    """`identity` tells apart two of a user's Ops, which are equal if their class is."""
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
    if dtype == "bool" and kind in _NEGATIONS:
        return a.invert(comparing(_NEGATIONS[kind], *args))
    if kind in _COMPARISONS:
        return comparing(_COMPARISONS[kind], *args)
    if kind is ps.Second or (kind is ps.Cast and dtype.startswith("float")):
        return args[-1]
    if kind is ps.Cast:  # to a whole number, which an expression holds as a float
        return keeping_domain(partial(_function, ps.trunc), *args)
    if kind in (ps.Mod, ps.IntDiv) and "int" in dtype:
        return _whole_division(op, *args)
    if kind is ps.Clip:
        return keeping_domain(lambda x: _clip(x, *args[1:]), args[0])
    if kind is ps.Pow and args[1] is ZERO:
        return ONE  # even of NaN
    return keeping_domain(partial(_function, op), *args)


def _whole_division(op: ps.ScalarOp, top: Node, bottom: Node) -> Node:
    """The quotient or the remainder of whole numbers, by the floor, which a native loop has.

    top / bottom is a multiple of 1 / |bottom|, so adding half of that keeps its rounding from changing the floor.
    """
    quotient = _function(ps.floor, a.add(a.divide(top, bottom), a.divide(constant(0.5), _absolute(bottom))))
    return a.subtract(top, a.multiply(bottom, quotient)) if isinstance(op, ps.Mod) else quotient


def _function(op: ps.ScalarOp, *args: Node) -> Node:
    kind = type(op)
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
        if not has_real_elements(variable):
            raise NotImplementedError(f"{variable} is not real")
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


def has_unchecked_rule(x: Node) -> bool:
    """Whether the derivative of `x` may come from a rule outside PyTensor, whose own are checked in the tests."""
    return x.op == "scalar_op" and x.varies and not type(x.scalar_op).__module__.startswith("pytensor.")


def is_one_of(x: Node, kinds: tuple[type, ...]) -> bool:
    """Whether a node is one of these operations of PyTensor's."""
    return x.op == "scalar_op" and isinstance(x.scalar_op, kinds)


def is_step_function(x: Node) -> bool:
    """Whether a node's value changes only by jumps, as that of a condition or of rounding does."""
    return x.boolean or x.op == "sign" or is_one_of(x, STEP_FUNCTIONS)


def under_absolute_values(x: Node) -> list[Node]:
    """What a node takes the absolute value of, either as such or as the root of a square. It has corners there."""
    if x.op != "mul":
        return [x.args[0]] if x.op == "abs" else []
    under_roots = (pair for base, power in a.factors_of(x) if power == 0.5 for pair in a.factors_of(base))
    return [base for base, power in under_roots if power == 2 and base.varies and base.sign == Sign.UNKNOWN]


def can_jump(x: Node) -> bool:
    """Whether a node's value can jump as its arguments move. That of an angle does, from pi to -pi."""
    wraps = is_one_of(x, (ps.Mod,)) or (is_one_of(x, (ps.ArcTan2,)) and x.args[1].sign <= 0)
    return wraps or is_step_function(x)


def has_real_elements(x: Variable) -> bool:
    """Whether `x` is a scalar or a dense tensor of real numbers, integers or truth values."""
    return type(x.type) in (TensorType, ps.ScalarType) and not x.dtype.startswith("complex")


def has_a_derivative(x: Variable) -> bool:
    """Whether `x` can move continuously, which whole numbers and the results of rounding cannot."""
    is_rounded = x.owner is not None and isinstance(scalar_op_of(x.owner.op), _ROUNDING)
    return getattr(x.type, "dtype", "").startswith("float") and not is_rounded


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
    ps.basic.Real: np.real,
    ps.basic.Imag: np.imag,
    ps.basic.Conj: np.conj,
    ps.basic.Complex: lambda real, imaginary: real + 1j * imaginary,
}


@cache
def wide(dtype: DTypeLike) -> np.dtype:
    """The type in which values of `dtype` are computed: small types would lose digits or overflow."""
    dtype = np.dtype(dtype)
    return np.dtype({"f": np.float64, "i": np.int64, "u": np.int64, "c": np.complex128}.get(dtype.kind, dtype))


def _whole(x: np.ndarray) -> np.ndarray:
    """An expression holds whole numbers as floats, which have no bits to operate on."""
    x = np.asarray(x)
    return x.astype(np.int64) if x.dtype.kind == "f" else x


def vectorised(op: ps.ScalarOp) -> Callable:
    """A function of arrays that computes a scalar operation, without starting a compiler."""
    kind = type(op)
    if kind in _VECTORISED:
        return _VECTORISED[kind]
    if kind in _BITWISE:
        return lambda *args: _BITWISE[kind](*map(_whole, args))
    if kind is ps.Cast:
        return partial(np.asarray, dtype=wide(op.o_type.dtype))
    specification = getattr(op, "nfunc_spec", None)
    if specification:
        path = specification[0]  # such as "exp" or "scipy.special.erf"
        return attrgetter(path.removeprefix("scipy."))(scipy if path.startswith("scipy.") else np)
    if kind in a.FUNCTION_OF_OP:
        return a.FUNCTIONS[a.FUNCTION_OF_OP[kind]].value
    if kind.impl is ps.ScalarOp.impl:
        raise ModelError(
            f"The operation {op} cannot run in Python, and mapfit starts no compiler. Give it an `impl` method."
        )
    if kind is ps.Composite:  # which may compute an index
        return np.vectorize(op.impl, otypes=[wide(x.dtype) for x in op.outputs])
    return np.vectorize(op.impl, otypes=[float] * op.nout)
