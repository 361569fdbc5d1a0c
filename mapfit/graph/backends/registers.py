"""Turns a NumPy kernel into LLVM instructions, by running it on stand-ins that record what is done to them.

So every formula is written once, for NumPy, and the native code is the same arithmetic in the same order.
"""

import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mapfit.compat.scipy import special_function_address
from mapfit.numerics.special import LONG_ARRAY

_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_COMPARISONS = {
    "less": "olt",
    "less_equal": "ole",
    "greater": "ogt",
    "greater_equal": "oge",
    "equal": "oeq",
    "not_equal": "une",
}
_CONNECTIVES = {"logical_and": "and", "bitwise_and": "and", "logical_or": "or", "bitwise_or": "or"}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "absolute": "fabs"}
_C_FUNCTIONS = {
    **{name: name for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "arctan2": "atan2",
    "power": "pow",
}
_FORMULAS: dict[str, Callable] = {
    "square": lambda x: x * x,
    "negative": lambda x: -1.0 * x,
    "isinf": lambda x: abs(x) == np.inf,
    "isfinite": lambda x: abs(x) < np.inf,
    "isnan": lambda x: x != x,
    "logical_not": lambda x: x == 0,
    "sign": lambda x: np.where(x > 0, 1.0, np.where(x < 0, -1.0, x)),
    "maximum": lambda x, y: np.where((x > y) | (x != x), x, y),
    "minimum": lambda x, y: np.where((x < y) | (x != x), x, y),
    "fmin": lambda x, y: np.where((x < y) | (y != y), x, y),
}
# The functions that need no call, and so can work on several numbers at once.
INLINE = frozenset({*_ARITHMETIC, *_COMPARISONS, *_CONNECTIVES, *_INTRINSICS, *_FORMULAS, "where"})


class Depth(IntEnum):
    """How often a value changes: never, at each step of a loop, or also for each direction within a step."""

    FIXED = 0
    STEP = 1
    DIRECTION = 2


class Listing:
    """Instructions, each written once and at the least `Depth` that its operands allow.

    A register holds `lanes` numbers. With more than one, only the `INLINE` functions apply.
    """

    def __init__(self, lanes: int = 1) -> None:
        self.lanes = lanes
        self.double, self.bit = (kind if lanes == 1 else f"<{lanes} x {kind}>" for kind in ("double", "i1"))
        self.lines: dict[Depth, list[str]] = {depth: [] for depth in Depth}
        self.declarations: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def assign(self, depth: Depth, instruction: str) -> str:
        """The name of an instruction's result."""
        if instruction not in self._names:
            self._names[instruction] = f"%r{len(self._names)}"
            self.lines[depth].append(f"{self._names[instruction]} = {instruction}")
        return self._names[instruction]

    def array(self, number: int) -> str:
        """The pointer to one of the arrays that a `StridedLoop` is given."""
        place = self.assign(Depth.FIXED, f"getelementptr ptr, ptr %data, i64 {number}")
        return self.assign(Depth.FIXED, f"load ptr, ptr {place}")

    def number(self, x: Any) -> str:
        """A register or a number, as an operand of type double."""
        if not isinstance(x, Register):
            return self._literal("double", f"0x{struct.pack('>d', float(x)).hex()}")
        return self.assign(x.depth, f"uitofp {self.bit} {x.name} to {self.double}") if x.boolean else x.name

    def truth(self, x: Any) -> str:
        """A register or a number, as an operand of type i1."""
        if not isinstance(x, Register):
            return self._literal("i1", "true" if x else "false")
        return x.name if x.boolean else (x != 0).name

    def _literal(self, kind: str, text: str) -> str:
        return text if self.lanes == 1 else f"splat ({kind} {text})"

    def apply(self, function: str, args: tuple[Any, ...]) -> "Register":
        """The result of `where`, or of the ufunc of this name. NotImplementedError if it has no native form."""
        if function in _FORMULAS:
            return _FORMULAS[function](*args)
        depth = max(x.depth for x in args if isinstance(x, Register))
        if (
            function == "divide"
            and depth is Depth.DIRECTION
            and isinstance(args[1], Register)
            and args[1].depth < depth
        ):
            return args[0] * (1.0 / args[1])  # a division is slow, and this one serves every direction
        boolean = function in _COMPARISONS or function in _CONNECTIVES
        return Register(self, self.assign(depth, self._instruction(function, args)), depth, boolean)

    def _instruction(self, function: str, args: tuple[Any, ...]) -> str:
        double = self.double
        if function in _CONNECTIVES:
            return f"{_CONNECTIVES[function]} {self.bit} {', '.join(map(self.truth, args))}"
        if function == "where":
            choices = ", ".join(f"{double} {self.number(x)}" for x in args[1:])
            return f"select {self.bit} {self.truth(args[0])}, {choices}"
        operands = list(map(self.number, args))
        if function in _ARITHMETIC:
            return f"{_ARITHMETIC[function]} {double} {', '.join(operands)}"
        if function in _COMPARISONS:
            return f"fcmp {_COMPARISONS[function]} {double} {', '.join(operands)}"
        typed = ", ".join(f"{double} {operand}" for operand in operands)
        if function in _INTRINSICS or function in _C_FUNCTIONS:
            suffix = "f64" if self.lanes == 1 else f"v{self.lanes}f64"
            name = _C_FUNCTIONS.get(function) or f"llvm.{_INTRINSICS[function]}.{suffix}"
            self.declarations[name] = f"declare {double} @{name}({', '.join(double for _ in args)})"
            return f"call {double} @{name}({typed})"
        address = special_function_address(function, len(args))
        if address is None:
            raise NotImplementedError(f"{function} has no native form")
        return f"call double inttoptr (i64 {address} to ptr)({typed}, i32 0)"


class Register(NDArrayOperatorsMixin):
    """One value of native code. To a formula it is a long array of unknown values, so no short cut is taken."""

    def __init__(self, listing: Listing, name: str, depth: Depth, boolean: bool = False) -> None:
        self.listing = listing
        self.name = name
        self.depth = depth
        self.boolean = boolean

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> "Register":
        if method != "__call__" or options:
            self._refuse()
        return self.listing.apply(ufunc.__name__, args)

    def __array_function__(self, function: Callable, types: object, args: tuple[Any, ...], options: object) -> Any:
        if function is np.where:
            return self.listing.apply("where", args)
        answers: dict[Callable, int] = {np.size: LONG_ARRAY, np.ndim: 1}
        return answers[function] if function in answers else self._refuse()

    def __getitem__(self, index: tuple[()]) -> "Register":
        return self

    def any(self) -> bool:
        """Some element may be true."""
        return True

    def all(self) -> bool:
        """Some element may be false."""
        return False

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        raise NotImplementedError("a formula needs the values of its arguments")

    __array__ = __bool__ = __float__ = _refuse
