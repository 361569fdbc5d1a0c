"""Turns a NumPy kernel into LLVM instructions, by running it on stand-ins that record what is done to them.

So every formula is written once, for NumPy, and the native code is the same arithmetic in the same order.
"""

import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mapfit.compat.llvm import vector_function
from mapfit.compat.scipy import special_function_address
from mapfit.compat.strided_loops import loop_of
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
_INTRINSICS = {
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc")},
    "absolute": "fabs",
    "multiply_add": "fmuladd",  # one instruction where the processor has it, and otherwise two
}
_C_FUNCTIONS = {
    **{name: name for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "arctan2": "atan2",
    "power": "pow",
}
# Below this exp(x) is zero, which C's vector function would find out a lane at a time, and ten times as slowly.
_EXP_VANISHES = -746.0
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
    """How often a value changes: never, at each step of a loop, or also in a loop within the step."""

    FIXED = 0
    STEP = 1
    INNER = 2


def type_of(lanes: int, kind: str = "double") -> str:
    """LLVM's name for so many numbers."""
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


class Listing:
    """Instructions, each written once and at the least `Depth` that its operands allow.

    With `reciprocals`, any divisor after its first use becomes a factor, which is faster and rounds once more.
    """

    def __init__(self, reciprocals: bool = False) -> None:
        self._reciprocals = reciprocals
        self._dividends: dict[str, Any] = {}  # the first that each divisor has met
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

    def element(self, depth: Depth, array: str, position: int | str) -> str:
        """The pointer to an element of an array of doubles."""
        return self.assign(depth, f"getelementptr double, ptr {array}, i64 {position}")

    def load(self, depth: Depth, pointer: str, lanes: int = 1) -> "Register":
        """So many numbers from memory."""
        return Register(self, self.assign(depth, f"load {type_of(lanes)}, ptr {pointer}, align 8"), depth, lanes)

    def store(self, depth: Depth, pointer: str, x: Any, lanes: int = 1) -> None:
        """Write a register or a number to memory, in so many lanes."""
        value = self.number(x, lanes)
        self.lines[depth].append(f"store {type_of(lanes)} {value}, ptr {pointer}, align 8")

    def number(self, x: Any, lanes: int = 1) -> str:
        """A register or a number, as an operand of so many doubles."""
        if not isinstance(x, Register):
            return _literal("double", f"0x{struct.pack('>d', float(x)).hex()}", lanes)
        name = x.name
        if x.boolean:
            name = self.assign(x.depth, f"uitofp {type_of(x.lanes, 'i1')} {name} to {type_of(x.lanes)}")
        return name if x.lanes == lanes else self._in_all_lanes(x.depth, "double", name, lanes)

    def truth(self, x: Any, lanes: int = 1) -> str:
        """A register or a number, as an operand of so many bits."""
        if not isinstance(x, Register):
            return _literal("i1", "true" if x else "false", lanes)
        name = x.name if x.boolean else (x != 0).name
        return name if x.lanes == lanes else self._in_all_lanes(x.depth, "i1", name, lanes)

    def _in_all_lanes(self, depth: Depth, kind: str, name: str, lanes: int) -> str:
        vector = type_of(lanes, kind)
        first = self.assign(depth, f"insertelement {vector} poison, {kind} {name}, i32 0")
        return self.assign(depth, f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer")

    def apply(self, function: str, args: tuple[Any, ...]) -> "Register":
        """The result of `where`, or of the ufunc of this name. NotImplementedError if it has no native form."""
        if function in _FORMULAS:
            return _FORMULAS[function](*args)
        depth = max(x.depth for x in args if isinstance(x, Register))
        lanes = max(x.lanes for x in args if isinstance(x, Register))
        divisor = args[-1]
        is_shared = isinstance(divisor, Register) and (divisor.lanes < lanes or divisor.depth < depth == Depth.INNER)
        if function == "divide" and self._reciprocals and isinstance(divisor, Register):
            is_new = self._dividends.setdefault(divisor.name, args[0]) is args[0]
            is_shared = not is_new and isinstance(args[0], Register)
        if function == "divide" and is_shared:
            return args[0] * (1.0 / divisor)  # a division is slow, and this one serves every lane or every inner turn
        boolean = function in _COMPARISONS or function in _CONNECTIVES
        return Register(self, self.assign(depth, self._instruction(function, args, lanes)), depth, lanes, boolean)

    def in_lanes(self, ufunc: np.ufunc, args: tuple[Any, ...], lanes: int) -> "Register":
        """The result of a ufunc that is not `INLINE`, from C's vector function or else from its own inner loop."""
        depth = max(x.depth for x in args if isinstance(x, Register))
        name = _C_FUNCTIONS.get(ufunc.__name__)
        address = name and lanes in (4, 8) and vector_function(name, len(args))
        if address and lanes == 4:
            vanishes = args[0] < _EXP_VANISHES if name == "exp" else None
            args = args if vanishes is None else (self.apply("where", (vanishes, 0.0, *args)),)
            operands = ", ".join(f"{type_of(4)} {self.number(x, 4)}" for x in args)
            call = f"call {type_of(4)} inttoptr (i64 {address} to ptr)({operands})"
            result = Register(self, self.assign(depth, call), depth, lanes)
            return result if vanishes is None else self.apply("where", (vanishes, 0.0, result))
        if address:
            halves = ", ".join(f"{type_of(4)} {self._on_half(depth, address, args, first)}" for first in (0, 4))
            return Register(self, self.assign(depth, f"shufflevector {halves}, {_positions(0, 8)}"), depth, lanes)
        loop = loop_of(ufunc)
        call = f"%call{len(self._names)}"
        arrays = [f"{call}.{i}" for i in range(ufunc.nargs)]
        sizes = ", ".join(f"i64 {size}" for size in [lanes, *[8] * ufunc.nargs])
        fixed = self.lines[Depth.FIXED]
        fixed += [f"{call}.data = alloca [{ufunc.nargs} x ptr]", f"{call}.sizes = alloca [{ufunc.nargs + 1} x i64]"]
        fixed.append(f"store [{ufunc.nargs + 1} x i64] [{sizes}], ptr {call}.sizes")
        for i, array in enumerate(arrays):
            fixed.append(f"{array} = alloca {type_of(2 * lanes)}")  # NumPy takes arrays that touch for overlapping
            place = self.assign(Depth.FIXED, f"getelementptr ptr, ptr {call}.data, i64 {i}")
            fixed.append(f"store ptr {array}, ptr {place}")
        for array, x in zip(arrays, args, strict=False):
            self.store(depth, array, x, lanes)
        strides = self.element(Depth.FIXED, f"{call}.sizes", 1)
        code, context, auxiliary = (f"inttoptr (i64 {x} to ptr)" for x in (loop.address, loop.context, loop.auxiliary))
        arguments = ", ".join(f"ptr {x}" for x in (context, f"{call}.data", f"{call}.sizes", strides, auxiliary))
        self.assign(depth, f"call i32 {code}({arguments})")
        return self.load(depth, arrays[-1], lanes)

    def _on_half(self, depth: Depth, address: int, args: tuple[Any, ...], first: int) -> str:
        """The result of a vector function on four of eight lanes."""
        whole, half = type_of(8), type_of(4)
        operands = []
        for x in args:
            pick = f"shufflevector {whole} {self.number(x, 8)}, {whole} poison, {_positions(first, 4)}"
            operands.append(f"{half} {self.assign(x.depth if isinstance(x, Register) else Depth.FIXED, pick)}")
        return self.assign(depth, f"call {half} inttoptr (i64 {address} to ptr)({', '.join(operands)})")

    def _instruction(self, function: str, args: tuple[Any, ...], lanes: int) -> str:
        double = type_of(lanes)
        if function in _CONNECTIVES:
            return f"{_CONNECTIVES[function]} {type_of(lanes, 'i1')} {', '.join(self.truth(x, lanes) for x in args)}"
        if function == "where":
            choices = ", ".join(f"{double} {self.number(x, lanes)}" for x in args[1:])
            bits = args[0].lanes if isinstance(args[0], Register) else 1
            return f"select {type_of(bits, 'i1')} {self.truth(args[0], bits)}, {choices}"
        operands = [self.number(x, lanes) for x in args]
        if function in _ARITHMETIC:
            return f"{_ARITHMETIC[function]} {double} {', '.join(operands)}"
        if function in _COMPARISONS:
            return f"fcmp {_COMPARISONS[function]} {double} {', '.join(operands)}"
        typed = ", ".join(f"{double} {operand}" for operand in operands)
        if function in _INTRINSICS or function in _C_FUNCTIONS:
            suffix = "f64" if lanes == 1 else f"v{lanes}f64"
            name = _C_FUNCTIONS.get(function) or f"llvm.{_INTRINSICS[function]}.{suffix}"
            self.declarations[name] = f"declare {double} @{name}({', '.join(double for _ in args)})"
            return f"call {double} @{name}({typed})"
        address = special_function_address(function, len(args))
        if address is None:
            raise NotImplementedError(f"{function} has no native form")
        return f"call double inttoptr (i64 {address} to ptr)({typed}, i32 0)"


def _positions(first: int, count: int) -> str:
    return f"{type_of(count, 'i32')} <{', '.join(f'i32 {first + i}' for i in range(count))}>"


def _literal(kind: str, text: str, lanes: int) -> str:
    return text if lanes == 1 else f"splat ({kind} {text})"


class Register(NDArrayOperatorsMixin):
    """One value of native code. To a formula it is a long array of unknown values, so no short cut is taken.

    It holds a number in each of its `lanes`. One with a single lane is broadcast where it meets one with more.
    """

    def __init__(self, listing: Listing, name: str, depth: Depth, lanes: int = 1, boolean: bool = False) -> None:
        self.listing = listing
        self.name = name
        self.depth = depth
        self.lanes = lanes
        self.boolean = boolean

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> "Register":
        if method != "__call__" or options:
            self._refuse()
        lanes = max(x.lanes for x in args if isinstance(x, Register))
        if lanes > 1 and ufunc.__name__ not in INLINE:
            return self.listing.in_lanes(ufunc, args, lanes)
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
