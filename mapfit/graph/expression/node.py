"""The scalar expression of one row.

Equal expressions are one object, so they compare by identity and common parts are computed once.
A node holds no data: its leaves are numbered slots, which lets data sets of one form share code.
"""

import math
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import Any
from weakref import WeakValueDictionary


class Sign(IntEnum):
    """What is known about a value's sign. Negating the number negates the claim."""

    NEGATIVE = -2
    NONPOSITIVE = -1
    UNKNOWN = 0
    NONNEGATIVE = 1
    POSITIVE = 2


class Node:
    """An operation on other nodes. Build these with `algebra`, which keeps them in normal form.

    ``sign`` and ``finite`` describe the exact value: ``exp(x)`` is positive although it can underflow.
    """

    __slots__ = (
        "__weakref__",
        "args",
        "boolean",
        "finite",
        "op",
        "payload",
        "rank",
        "rows",
        "sign",
        "varies",
    )
    op: str
    args: tuple["Node", ...]
    payload: Any
    rank: int  # orders terms alike in every process, so that rounding is reproducible
    varies: bool  # with the parameters
    rows: bool  # differs from row to row
    sign: int
    finite: bool
    boolean: bool

    def __repr__(self) -> str:
        parts = [*map(repr, self.args), *([repr(self.payload)] if self.payload is not None else [])]
        return f"{self.op}({', '.join(parts)})"


_nodes: WeakValueDictionary[tuple, Node] = WeakValueDictionary()
_lock = threading.Lock()


def node(
    op: str,
    args: tuple[Node, ...] = (),
    payload: Any = None,
    *,
    sign: int = Sign.UNKNOWN,
    finite: bool = False,
    boolean: bool = False,
    rows: bool = False,
) -> Node:
    """The one node with this operation, these arguments and these properties."""
    key = (op, args, payload, sign, finite, boolean, rows)
    with _lock:
        found = _nodes.get(key)
        if found is None:
            found = _nodes[key] = Node()
            found.op, found.args, found.payload = op, args, payload
            found.sign, found.finite, found.boolean = sign, finite, boolean
            found.varies = op == "input" or any(arg.varies for arg in args)
            found.rows = op not in ("dot", "all") and (rows or any(arg.rows for arg in args))
            found.rank = hash((zlib.crc32(f"{op}{payload}".encode()), *(arg.rank for arg in args)))
    return found


def sign_of_range(low: float, high: float) -> int:
    if low >= 0:
        return Sign.POSITIVE if low > 0 else Sign.NONNEGATIVE
    if high <= 0:
        return Sign.NEGATIVE if high < 0 else Sign.NONPOSITIVE
    return Sign.UNKNOWN


def constant(value: float) -> Node:
    value = math.nan if math.isnan(value) else float(value) + 0.0  # one NaN object, and no negative zero
    return node("constant", (), value, sign=sign_of_range(value, value), finite=math.isfinite(value))


def data_slot(number: int, *, sign: int = Sign.UNKNOWN, finite: bool = False, boolean: bool = False) -> Node:
    """A column of data."""
    return node("data", (), number, sign=sign, finite=finite, boolean=boolean, rows=True)


def input_slot(number: Any, *, rows: bool, sign: int = Sign.UNKNOWN, finite: bool = True) -> Node:
    """A quantity that moves with the parameters."""
    return node("input", (), number, sign=sign, finite=finite, rows=rows)


ZERO, ONE, NAN = constant(0), constant(1), constant(math.nan)
INFINITY, MINUS_INFINITY = constant(math.inf), constant(-math.inf)


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """Each node once, after its arguments. The arguments of a node that meets `stop` are not entered."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, ready = stack.pop()
        if ready:
            yield current
        elif current not in seen:
            seen.add(current)
            stack.append((current, True))
            if not stop(current):
                stack.extend((arg, False) for arg in reversed(current.args))
