"""Records what NumPy code does to a vector, as a graph of `Value`s that `routines` turns into machine code.

The code must not branch on the vector's elements. It writes ``times(matrix, x)`` or ``@`` for a product, and makes an
array that it will fill or add to with ``like=``. Anything that cannot be recorded raises NotImplementedError.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import sparse
from scipy.sparse.linalg import spsolve_triangular

from mapfit.compat.llvm import machine_code
from mapfit.compat.strided_loops import StridedLoop, loop_of
from mapfit.graph.backends.registers import INLINE

DOUBLE = 8  # bytes
# BLAS takes about this many elements of a dense matrix in the time that one entry of a sparse one takes.
DENSE_PER_ENTRY = 8

# For each entry k in turn, target[rows[k]] += weights[k] * source[columns[k]].
_ADD_ENTRIES = """
define i32 @add_entries(ptr %context, ptr %data, ptr %dimensions, ptr %strides, ptr %auxiliary) {
entry:
%count = load i64, ptr %dimensions
%arrays = load [4 x ptr], ptr %data
%entries = extractvalue [4 x ptr] %arrays, 0
%weights = extractvalue [4 x ptr] %arrays, 1
%source = extractvalue [4 x ptr] %arrays, 2
%target = extractvalue [4 x ptr] %arrays, 3
br label %body
body:
%k = phi i64 [0, %entry], [%next, %body]
%place = getelementptr [2 x i32], ptr %entries, i64 %k
%fields = load [2 x i32], ptr %place
%row = extractvalue [2 x i32] %fields, 0
%column = extractvalue [2 x i32] %fields, 1
%weight_place = getelementptr double, ptr %weights, i64 %k
%weight = load double, ptr %weight_place
%from = getelementptr double, ptr %source, i32 %column
%to = getelementptr double, ptr %target, i32 %row
%element = load double, ptr %from
%old = load double, ptr %to
%product = fmul double %weight, %element
%new = fadd double %old, %product
store double %new, ptr %to
%next = add i64 %k, 1
%more = icmp slt i64 %next, %count
br i1 %more, label %body, label %done
done:
ret i32 0
}
"""


@dataclass(frozen=True, eq=False)
class Value:
    """`size` doubles, computed from `args`. The `number` of a value is above those of its arguments."""

    size: int
    args: tuple["Value", ...]
    number: int = field(default_factory=itertools.count().__next__, init=False)


@dataclass(frozen=True, eq=False)
class Constant(Value):
    """An array that is known now."""

    array: np.ndarray


@dataclass(frozen=True, eq=False)
class View(Value):
    """Consecutive elements of the one argument, which is not itself a view."""

    start: int


@dataclass(frozen=True, eq=False)
class Elementwise(Value):
    """One of the `INLINE` functions. An argument of one element is broadcast."""

    function: str


class Call(NamedTuple):
    """One call of a loop. An integer among the `operands` is that position in the value that is being computed."""

    loop: StridedLoop
    operands: Sequence[Value | int]
    dimensions: Sequence[int] = ()
    strides: Sequence[int] | np.ndarray = ()


@dataclass(frozen=True, eq=False)
class Called(Value):
    """What `calls` leave in a new array."""

    calls: tuple[Call, ...]


def called(size: int, *calls: Call) -> Called:
    """The value of this size that these calls compute."""
    return Called(size, tuple(x for call in calls for x in call.operands if isinstance(x, Value)), calls)


def view(value: Value, start: int, size: int) -> Value:
    """So many elements of a value, from the position `start`."""
    if isinstance(value, View):
        return View(size, value.args, value.start + start)
    return value if size == value.size else View(size, (value,), start)


def value_of(x: Any) -> Value:
    """The value of a `Vector`, a number or an array."""
    if isinstance(x, Vector):
        return x.value
    if np.ndim(x) > 1:
        _refuse()
    return _constant(np.asarray(x, float))


def copying(source: Value, target: Value | int, size: int) -> Call:
    """The call that copies `size` elements, or repeats a single one."""
    return Call(loop_of(np.positive), (source, target), [size], [_stride(source), DOUBLE])


def times(matrix: Any, x: Any) -> Any:
    """``matrix @ x`` for a dense or a sparse matrix. SciPy would not leave the product to a `Vector`."""
    if not isinstance(x, Vector):
        return matrix @ x
    height = matrix.shape[0]
    if not sparse.issparse(matrix) and np.count_nonzero(matrix) * DENSE_PER_ENTRY > matrix.size:
        matrix = np.asarray(matrix, float, None if matrix.flags.forc else "C")
        return Vector(_product(_constant(matrix), matrix.strides, x.value, height), (height,))
    entries = sparse.coo_array(matrix)
    used = entries.data != 0
    result = _zeros(height)
    result.add_entries(x, entries.row[used], entries.col[used], entries.data[used])
    return result


def of_square(function: np.ufunc, matrix: "Vector") -> "Vector":
    """A generalised ufunc from one square matrix to another. Both are flattened by rows."""
    order = math.isqrt(matrix.size)
    call = Call(loop_of(function), (matrix.value, 0), [1, order], [0, 0, *[DOUBLE * order, DOUBLE] * 2])
    return Vector(called(matrix.size, call), matrix.shape)


def square_product(left: "Vector", right: "Vector", transposed: bool = False) -> "Vector":
    """The product of two flattened square matrices, of which the `left` may be `transposed`."""
    order = math.isqrt(left.size)
    by_rows = [DOUBLE * order, DOUBLE]
    strides = [0, 0, 0, *(by_rows[::-1] if transposed else by_rows), *by_rows, *by_rows]
    call = Call(loop_of(np.matmul), (left.value, right.value, 0), [1, order, order, order], strides)
    return Vector(called(left.size, call), left.shape)


def substituted(rows: np.ndarray, columns: np.ndarray, entries: Any, x: Any) -> Any:
    """The solution of ``(I + T) y = x``, where T has these `entries`, all below its diagonal or all above."""
    lower = bool((rows > columns).all())
    if not isinstance(x, Vector):
        triangle = sparse.csr_array((entries, (rows, columns)), (len(x), len(x))) + sparse.eye_array(len(x))
        return spsolve_triangular(triangle, x, lower, unit_diagonal=True)
    order = np.argsort(columns if lower else -columns, kind="stable")
    steps = _adding_entries(0, rows[order], columns[order], -entries[order])
    return Vector(called(x.size, copying(x.value, 0, x.size), *steps), x.shape)


class Vector(NDArrayOperatorsMixin):
    """Stands for a number or a one-dimensional array. Unlike an array's, its slices are copies."""

    def __init__(self, value: Value, shape: tuple[int, ...]) -> None:
        self.value = value
        self.shape = shape
        self.size = value.size
        self.ndim = len(shape)

    def __len__(self) -> int:
        return self.size

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, out: tuple = (), **options: Any) -> Any:
        if options or not all(isinstance(x, Vector) for x in out):
            _refuse()
        if method == "at" and ufunc is np.add and isinstance(args[0], Vector):
            return args[0].add_at(*args[1:])
        if method == "reduce" and ufunc is np.logical_and:
            return np.logical_not(self).sum() == 0
        if method != "__call__":
            _refuse()
        result = _matmul(*args) if ufunc is np.matmul else _elementwise(ufunc, args)
        if out and out[0].ndim:
            out[0].value = result.value
            return out[0]
        return result

    def __array_function__(self, function: Callable, types: object, args: tuple[Any, ...], options: dict) -> Any:
        if function is np.where:
            return _elementwise(function, args)
        if function in (np.zeros, np.empty):
            return _zeros(args[0])
        if function is np.array:
            return Vector(value_of(args[0]), np.shape(args[0]))
        if function in (np.concatenate, np.hstack):
            return _joined(args[0])
        answers: dict[Callable, object] = {np.size: self.size, np.ndim: self.ndim, np.shape: self.shape}
        return answers[function] if function in answers else _refuse()

    def __getitem__(self, index: Any) -> "Vector":
        if isinstance(index, tuple) and not index:
            return self
        positions = np.arange(self.size)[index]
        flat = positions.ravel()
        if len(flat) and (np.diff(flat) == 1).all():
            return Vector(view(self.value, int(flat[0]), len(flat)), positions.shape)
        result = _zeros(len(flat))
        result.add_entries(self, np.arange(len(flat)), flat, 1.0)
        return result

    def __iter__(self) -> Iterator["Vector"]:
        return (self[i] for i in range(self.size))

    def __setitem__(self, index: Any, values: Any) -> None:
        positions = np.arange(self.size)[index].ravel()
        if len(positions) and (np.diff(positions) == 1).all():
            self._extend(copying(value_of(values), int(positions[0]), len(positions)))
        else:
            self.value = _elementwise(np.where, (np.isin(np.arange(self.size), positions), 0.0, self)).value
            self.add_at(positions, values)

    def add_at(self, index: Any, values: Any) -> None:
        """``np.add.at(self, index, values)``."""
        rows = np.arange(self.size)[index].ravel()
        self.add_entries(values, rows, np.arange(len(rows)) * (np.size(values) > 1), 1.0)

    def add_entries(self, source: Any, rows: np.ndarray, columns: np.ndarray, weights: Any) -> None:
        """Add the product of `source` with the sparse matrix that has these entries."""
        # An entry must wait for the last one in its row, so the rows take turns.
        by_row = np.argsort(rows, kind="stable")
        turns = np.arange(len(rows)) - np.searchsorted(rows[by_row], rows[by_row])
        order = by_row[np.argsort(turns, kind="stable")]
        weights = np.broadcast_to(weights, len(rows))
        self._extend(*_adding_entries(value_of(source), rows[order], columns[order], weights[order]))

    def update(self, loop: StridedLoop, arrays: Sequence[Any], dimensions: Sequence[int], strides: np.ndarray) -> None:
        """Call a loop that changes this one of its `arrays`."""
        operands = [0 if x is self else value_of(x) for x in arrays]
        self._extend(Call(loop, operands, dimensions, strides))

    def _extend(self, *calls: Call) -> None:
        """Make further calls on a copy. `routines` leaves the copy out if nothing else needs the original."""
        self.value = called(self.size, copying(self.value, 0, self.size), *calls)

    def copy(self) -> "Vector":
        """As an array's."""
        return Vector(self.value, self.shape)

    def sum(self) -> "Vector":
        """As an array's."""
        return self @ np.ones(self.size)

    def max(self) -> "Vector":
        """As an array's."""
        folding = Call(loop_of(np.maximum), (0, self.value, 0), [self.size], [0, DOUBLE, 0])
        return Vector(called(1, copying(self.value, 0, 1), folding), ())

    def any(self) -> bool:
        """Some element may be true, so a formula takes no short cut."""
        return True

    def all(self) -> bool:
        """Some element may be false."""
        return False

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        _refuse()

    def __array__(self, *args: object, **options: object) -> NoReturn:
        _refuse()

    __bool__ = __float__ = __index__ = __array__


def _refuse() -> NoReturn:
    raise NotImplementedError("this cannot be recorded")


def _constant(array: np.ndarray) -> Constant:
    return Constant(array.size, (), array)


def _zeros(size: int) -> Vector:
    return Vector(called(size, copying(value_of(0.0), 0, size)), (size,))


def _stride(value: Value) -> int:
    return DOUBLE if value.size > 1 else 0


def _elementwise(function: Any, args: Sequence[Any]) -> Vector:
    values = tuple(map(value_of, args))
    shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in args))
    size = shape[0] if shape else 1
    if function.__name__ in INLINE:
        return Vector(Elementwise(size, values, function.__name__), shape)
    return Vector(called(size, Call(loop_of(function), (*values, 0), [size], [*map(_stride, values), DOUBLE])), shape)


def _product(matrix: Value, strides: Sequence[int], x: Value, height: int) -> Value:
    """NumPy's `matmul` of a (height, x.size) matrix with these strides, and x as a column."""
    all_strides = [0, 0, 0, *strides, *[DOUBLE] * 4]
    return called(height, Call(loop_of(np.matmul), (matrix, x, 0), [1, height, x.size, 1], all_strides))


def _matmul(left: Any, right: Any) -> Vector:
    if np.ndim(left) == 2:
        return times(left, right)
    if np.ndim(right) == 2:
        return times(right.T, left)
    return Vector(_product(value_of(left), [DOUBLE * len(left), DOUBLE], value_of(right), 1), ())


def _joined(pieces: Sequence[Any]) -> Vector:
    values = list(map(value_of, pieces))
    *starts, size = itertools.accumulate((value.size for value in values), initial=0)
    return Vector(called(size, *(copying(x, start, x.size) for x, start in zip(values, starts, strict=True))), (size,))


def _adding_entries(source: Value | int, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> list[Call]:
    if not len(rows):
        return []
    entries = _constant(np.column_stack([rows, columns]).astype(np.int32))
    return [Call(_add_entries(), (entries, value_of(weights), source, 0), [len(rows)])]


@cache
def _add_entries() -> StridedLoop:
    engine = machine_code(_ADD_ENTRIES)
    return StridedLoop(engine.get_function_address("add_entries"), owner=engine)
