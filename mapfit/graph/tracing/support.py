"""Where a traced expression is defined: the inequalities it needs, and the rows that no value can save."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from mapfit.graph.backends.numpy import evaluate_on_data
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.domain import conjuncts, is_guard, nonnegative_arguments
from mapfit.graph.expression.node import INFINITY, MINUS_INFINITY, ZERO, Node, walk
from mapfit.graph.expression.scalar_ops import can_jump, under_absolute_values
from mapfit.graph.tracing.log_sum import LogSum
from mapfit.graph.tracing.program import Program, RowStage, as_matrix, inputs_in

# Nested switches on data multiply the cases. Those beyond this depth are left unexamined.
DEEPEST_CASE = 4

type Origin = Literal["check", "support", "argument", "number"]


@dataclass(frozen=True)
class Requirement:
    """`condition` must hold in the rows where `mask` does.

    It comes from a parameter ``"check"``, from a ``"support"`` outside which the value is minus infinity,
    from the ``"argument"`` of a logarithm or a root, or from a data column that must be a ``"number"``.
    """

    stage: RowStage
    mask: Node
    condition: Node
    origin: Origin
    words: str = ""

    @property
    def slack(self) -> Node | None:
        """An expression that is positive where the condition holds, if it is an inequality."""
        return _slack(self.condition)

    def on_data(self, x: Node) -> np.ndarray:
        """The value in each of the stage's rows, of shape (size,), of an expression of the data alone."""
        return np.broadcast_to(evaluate_on_data(x, self.stage.data), self.stage.size)

    def failing_rows(self) -> np.ndarray:
        """The rows that break a condition on the data alone."""
        return np.flatnonzero(self.on_data(a.connect("and", self.mask, a.invert(self.condition))))

    def bounds(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """If the condition limits single parameters: their columns, the limits, and which are lower ones."""
        form = _linear_form(self.condition)
        if form is None or self.stage.inputs[form.x.slot].source:
            return None
        linear = self.stage.inputs[form.x.slot]
        is_shared = linear.matrix is None and not self.condition.rows and not self.mask.rows
        size = 1 if is_shared else self.stage.size
        parts = (form.rate, form.level, self.mask)
        rate, level, mask = (np.full(size, evaluate_on_data(x, self.stage.data)) for x in parts)
        columns = linear.columns[:1].repeat(size)
        if linear.matrix is not None:
            if not form.x.rows or ((linear.matrix != 0).sum(axis=1) != 1).any():
                return None
            columns = linear.columns[linear.matrix.nonzero()[1]]
            rate = rate * linear.matrix.sum(axis=1)
        used = mask.astype(bool) & (rate != 0) & np.isfinite(level)
        return columns[used], -level[used] / rate[used] + 0.0, rate[used] > 0


def _slack(condition: Node) -> Node | None:
    negated = condition.op == "not"
    inner = condition.args[0] if negated else condition
    if inner.op not in ("less", "less_equal"):
        return None
    return a.subtract(*(inner.args if negated else inner.args[::-1]))


class _LinearForm(NamedTuple):
    """The condition ``rate * x + level > 0``, in which only the input `x` moves."""

    x: Node
    rate: Node
    level: Node


@lru_cache(maxsize=512)
def _linear_form(condition: Node) -> _LinearForm | None:
    slack = _slack(condition)
    inputs = [] if slack is None else inputs_in(slack)
    if slack is None or len(inputs) != 1:
        return None
    moving = a.combination((term, weight) for term, weight in a.terms_of(slack)[1] if term.varies)
    rate = a.divide(moving, inputs[0])
    return None if rate.varies else _LinearForm(inputs[0], rate, a.subtract(slack, moving))


def requirements(program: Program, position: int = -1, additive: bool = True) -> Iterator[Requirement]:
    """What must hold for the output of the stage at `position` to be a number above minus infinity.

    `additive` says that the output is added to a log density, so that minus infinity there is minus infinity in all.
    """
    stage = program[position]
    if not isinstance(stage, RowStage):
        return
    for check, words in stage.checks:
        yield from (Requirement(stage, a.TRUE, part, "check", words) for part in conjuncts(check))
    is_all_read: dict[int, bool] = {}  # by source
    for found in _needs_and_reads(stage.expression, additive):
        if isinstance(found, _Need):
            yield Requirement(stage, *found)
        elif stage.inputs[found.slot].source:
            source = stage.inputs[found.slot].source
            for earlier in requirements(program, source - 1, found.additive):
                # A row that nothing reads, as one of weight zero, may be outside the support.
                has_rows = earlier.condition.rows or earlier.mask.rows
                if has_rows and source not in is_all_read:
                    is_all_read[source] = _reads_every_row(program, stage, source)
                if not has_rows or is_all_read[source]:
                    yield earlier


def _reads_every_row(program: Program, stage: RowStage, source: int) -> bool:
    """Whether each element of a source has a weight in some input of the stage."""
    is_read = np.zeros(program[source - 1].size, bool)
    for x in stage.inputs:
        if x.source == source:
            is_read[x.columns[(as_matrix(x.matrix) != 0).sum(axis=0) > 0]] = True
    return bool(is_read.all())


class _Need(NamedTuple):
    """A `Requirement` of any stage that has this expression."""

    mask: Node
    condition: Node
    origin: Origin


class _Read(NamedTuple):
    """An input that every row reads, so that whatever its own stage requires is required."""

    slot: int
    additive: bool


@lru_cache(maxsize=512)
def _needs_and_reads(expression: Node, additive: bool) -> tuple[_Need | _Read, ...]:
    found: list[_Need | _Read] = []
    # A case is a node, the rows that use it, whether it is added to the output, and how many switches lead to it.
    pending = [(expression, a.TRUE, additive, 0)]
    seen = set()
    while pending:
        case = pending.pop()
        x, mask, summed, depth = case
        if case in seen or mask is a.FALSE:
            continue
        seen.add(case)
        for condition, origin in _needs(x, summed):
            found += [_Need(mask, part, origin) for part in conjuncts(condition)]
        if x.op == "input" and mask is a.TRUE:
            found.append(_Read(x.slot, summed))
        elif x.op == "add":
            pending += [(term, mask, summed and weight > 0, depth) for term, weight in a.terms_of(x)[1]]
        elif x.op != "switch":
            pending += [(arg, mask, False, depth) for arg in x.args]
        elif is_guard(x):
            pending.append((x.args[1], mask, summed, depth))
            continue
        elif summed and MINUS_INFINITY in x.args[1:]:
            pending += [(arg, mask, True, depth) for arg in x.args[1:] if arg is not MINUS_INFINITY]
        elif not x.args[0].varies and depth < DEEPEST_CASE:
            for branch, case_mask in zip(x.args[1:], (x.args[0], a.invert(x.args[0])), strict=True):
                pending.append((branch, a.connect("and", mask, case_mask), summed, depth + 1))
        if summed:
            products = x.args[1:] if x.op == "switch" and x.args[0].varies else (x,)
            for product in products:
                found += [_Need(mask, need, "support") for need in _finite_data(product)]
    return tuple(found)


def _finite_data(x: Node) -> Iterator[Node]:
    """``(shape - 1) * log(y)`` at y = 0 is infinite one way or the other, so such a row has no density."""
    if x.op != "mul" or not x.varies:
        return
    moving = [base for base in x.args if base.varies]
    unused = [a.equal(base, ZERO) for base in x.args if not base.varies]
    for base, power in a.factors_of(x):
        fixed = a.combination(pair for pair in a.terms_of(base)[1] if not pair[0].varies)
        if power > 0 and not fixed.finite and moving != [base]:
            yield a.connect("or", a.invert(a.call("equal", a.call("abs", fixed), INFINITY)), *unused)


def _needs(x: Node, summed: bool) -> Iterator[tuple[Node, Origin]]:
    if summed and x is MINUS_INFINITY:
        yield a.FALSE, "support"
    elif summed and x.op == "switch" and MINUS_INFINITY in x.args[1:]:
        yield (x.args[0] if x.args[2] is MINUS_INFINITY else a.invert(x.args[0])), "support"
    elif is_guard(x):
        yield x.args[0], "argument"
    elif x.op in ("log", "log1p") and x.varies:
        yield a.less(ZERO, *nonnegative_arguments(x), strict=False), "argument"
    elif x.op in ("data", "constant") and not x.finite:
        yield a.call("equal", x, x), "number"
    elif x.op == "mul":
        for base, power in a.factors_of(x):
            if base.varies and not power.is_integer():
                yield a.less(ZERO, base, strict=False), "argument"
            elif base.op == "data" and not base.finite and power > 0 and x.varies:
                yield a.call("less", a.call("abs", base), INFINITY), "number"


@lru_cache(maxsize=512)
def hidden_checks(expression: Node) -> tuple[tuple[Node, str], ...]:
    """The checks that simplifying an expression would lose, each with its words.

    ``y * log(m)`` is taken as 0 where y and m are both 0, but as in PyMC it must have no value where m is negative.
    A logarithm or a root of one shared input needs no check, since it gives that parameter a bound.
    """

    def taken(roots: Iterable[Node]) -> Iterator[Node]:
        return walk(roots, stop=lambda x: x.op == "switch")

    weighted = (
        x
        for x in taken([expression])
        if x.op == "mul" and any(not b.varies and not a.is_strict(b.sign) for b in x.args)
    )
    checks = []
    for x in taken(weighted):
        for argument in nonnegative_arguments(x):
            inputs = [leaf for leaf in walk([argument]) if leaf.op == "input"]
            if len(inputs) > 1 or any(leaf.rows for leaf in inputs):
                checks.append(a.invert(a.less(argument, ZERO)))
    return tuple((check, "no logarithm or root of a negative number") for check in checks)


def is_nonsmooth(program: Program) -> bool:
    """Whether the output or its derivative may jump at a point where the output is finite."""
    if not all(isinstance(stage, RowStage) or isinstance(stage.step.op, LogSum) for stage in program):
        return True  # nothing is known of an opaque Op
    return any(map(_may_jump, walk(stage.expression for stage in program if isinstance(stage, RowStage))))


def _may_jump(x: Node) -> bool:
    if x.op == "switch":
        return x.args[0].varies and MINUS_INFINITY not in x.args and not is_guard(x)
    return x.varies and not x.boolean and (can_jump(x) or bool(under_absolute_values(x)))
