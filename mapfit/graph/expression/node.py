"""The scalar expression of one row.

Equal expressions are one object, so they compare by identity and common parts are computed once.
A node holds no data: its leaves are numbered slots, which lets data sets of one form share code.
"""

import math
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from typing import cast
from weakref import WeakValueDictionary

from pytensor.scalar import ScalarOp

# A finite difference: a formula of `derivatives.placeholders`, the argument that is moved, and the order.
type Difference = tuple[Node, int, int]
# An input is numbered, or else named by a tuple if no stage holds it.
type SlotName = int | tuple[object, ...]
type Payload = float | SlotName | tuple[float, tuple[float, ...]] | tuple[float, ...] | Difference | ScalarOp | None


class Sign(IntEnum):
    """What is known about a value's sign. Negating the number negates the claim."""

    NEGATIVE = -2
    NONPOSITIVE = -1
    UNKNOWN = 0
    NONNEGATIVE = 1
    POSITIVE = 2


class Node:
    """An operation on other nodes. Build these with `algebra`, which keeps them in normal form.

    =============  =====================================  ============================================
    `op`           meaning                                `payload`, and the property that reads it
    =============  =====================================  ============================================
    "constant"     a number                               `value`
    "data"         a column of data                       its `slot` among the stage's data
    "input"        a linear function of earlier results   its `slot` among the stage's inputs
    "add"          offset + sum of weight * argument      `offset` and `weights`
    "mul"          product of argument ** exponent        `exponents`
    "scalar_op"    an operation left to PyTensor          `scalar_op`
    "difference"   a derivative by finite differences     `difference`
    any other      an entry of the table in `functions`   None, or the `order` of a derivative
    =============  =====================================  ============================================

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
    payload: Payload
    rank: int  # orders terms alike in every process, so that rounding is reproducible
    varies: bool  # with the parameters
    rows: bool  # differs from row to row
    sign: int
    finite: bool
    boolean: bool

    @property
    def value(self) -> float:
        """A constant's value."""
        return cast("float", self.payload)

    @property
    def slot(self) -> int:
        """The position of a data column or an input in its stage."""
        return cast("int", self.payload)

    @property
    def offset(self) -> float:
        """The number in a sum."""
        return cast("tuple", self.payload)[0]

    @property
    def weights(self) -> tuple[float, ...]:
        """The weight of each argument of a sum."""
        return cast("tuple", self.payload)[1]

    @property
    def exponents(self) -> tuple[float, ...]:
        """The exponent of each argument of a product."""
        return cast("tuple", self.payload)

    @property
    def order(self) -> int:
        """Which derivative of log-gamma, or of a difference of two, this is."""
        return cast("int", self.payload)

    @property
    def scalar_op(self) -> ScalarOp:
        """PyTensor's operation."""
        return self.payload

    @property
    def difference(self) -> Difference:
        """What a finite difference differences."""
        return cast("Difference", self.payload)

    def __repr__(self) -> str:
        parts = list(self.args) if self.payload is None else [*self.args, self.payload]
        return f"{self.op}({', '.join(map(repr, parts))})"


_nodes: WeakValueDictionary[tuple, Node] = WeakValueDictionary()
_lock = threading.Lock()


def node(
    op: str,
    args: tuple[Node, ...] = (),
    payload: Payload = None,
    *,
    sign: int = Sign.UNKNOWN,
    finite: bool = False,
    boolean: bool = False,
    rows: bool = False,
) -> Node:
    """The one node with this operation, these arguments and these properties."""
    # Two of a user's Ops are equal if their class is, whatever they hold.
    meaning = id(payload) if op == "scalar_op" else payload
    key = (op, args, meaning, sign, finite, boolean, rows)
    with _lock:
        found = _nodes.get(key)
        if found is None:
            found = _nodes[key] = Node()
            found.op = op
            found.args = args
            found.payload = payload
            found.sign = sign
            found.finite = finite
            found.boolean = boolean
            found.varies = op == "input" or any(arg.varies for arg in args)
            found.rows = op not in ("dot", "all") and (rows or any(arg.rows for arg in args))
            found.rank = hash((zlib.crc32(f"{op}{payload}".encode()), *(arg.rank for arg in args)))
    return found


def with_arguments(x: Node, new: Mapping[Node, Node]) -> Node:
    """`x` on the `new` form of each of its arguments, with all that was known of it."""
    if not x.args:
        return x
    return node(x.op, tuple(new[arg] for arg in x.args), x.payload, sign=x.sign, finite=x.finite, boolean=x.boolean)


def sign_of_range(low: float, high: float) -> int:
    """The `Sign` of every number from `low` to `high`."""
    if low >= 0:
        return Sign.POSITIVE if low > 0 else Sign.NONNEGATIVE
    if high <= 0:
        return Sign.NEGATIVE if high < 0 else Sign.NONPOSITIVE
    return Sign.UNKNOWN


def constant(value: float) -> Node:
    """The node for a number."""
    value = math.nan if math.isnan(value) else float(value) + 0.0  # one NaN object, and no negative zero
    return node("constant", (), value, sign=sign_of_range(value, value), finite=math.isfinite(value))


def data_slot(number: int, *, sign: int = Sign.UNKNOWN, finite: bool = False, boolean: bool = False) -> Node:
    """The leaf for a stage's data column of this `number`, with what is known of its values."""
    return node("data", (), number, sign=sign, finite=finite, boolean=boolean, rows=True)


def input_slot(number: SlotName, *, rows: bool, sign: int = Sign.UNKNOWN, finite: bool = True) -> Node:
    """The leaf for a quantity that moves with the parameters. `rows` says whether it differs from row to row."""
    return node("input", (), number, sign=sign, finite=finite, rows=rows)


ZERO = constant(0)
ONE = constant(1)
NAN = constant(math.nan)
INFINITY = constant(math.inf)
MINUS_INFINITY = constant(-math.inf)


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
                stack += [(arg, False) for arg in reversed(current.args) if arg not in seen]
