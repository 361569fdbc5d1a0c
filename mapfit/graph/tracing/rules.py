"""The table of tracing rules, by type of Op, and the rules for elementwise Ops and checks.

A rule is a generator ``rule(tracer, x, index)`` for the element ``x[index]`` of an Op's output. It yields each
``(variable, index)`` that it needs, is sent that element's expression, and returns its own. An Op needs no rule to
work: with none, or with one that returns None, it runs on whole tensors with PyTensor's derivatives, which is slower.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor import special
from pytensor.tensor.basic import Alloc, MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import All, Dot
from pytensor.tensor.shape import Reshape
from pytensor.tensor.sort import SortOp

from mapfit.compat.pymc import is_parameter_check
from mapfit.graph.backends.tensor_ops import PASS_THROUGH
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.domain import keeping_domain
from mapfit.graph.expression.node import ZERO, Node
from mapfit.graph.expression.scalar_ops import apply, has_inner_graph, scalar_op_of
from mapfit.graph.indexing import UPDATES
from mapfit.graph.rewrite import once_per_node
from mapfit.graph.tracing import along_axes, linear_maps, log_sum, lookups, movement, small_matrices
from mapfit.graph.tracing.folding import JOINS, MOVES, is_sparse_product
from mapfit.graph.tracing.slots import (
    SHORT_AXIS,
    Asking,
    Index,
    Positions,
    Question,
)

if TYPE_CHECKING:
    from mapfit.graph.tracing.trace import RowTracer

type Rule = Callable[[RowTracer, Variable, Index], Asking[Node | None]]


def rule_for(op: Op) -> Rule | None:
    """The rule for the nearest of the classes of `op` that has one."""
    if isinstance(op, Blockwise):
        return BATCHED_RULES.get(type(op.core_op))
    for op_class in type(op).__mro__:
        if op_class in RULES:
            return RULES[op_class]
    return linear_maps.sparse_product if is_sparse_product(op) else None


def broadcast(tracer: "RowTracer", x: Variable, index: Index) -> Question:
    """The element of `x` that is at `index` once `x` is given leading axes."""
    return x, index[len(index) - len(tracer.folder.shapes[x]) :]


def _first_input(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node]:
    return (yield broadcast(tracer, x.owner.inputs[0], index))


def _checked(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node]:
    value, *conditions = x.owner.inputs
    if is_parameter_check(x.owner.op):
        for condition in conditions:
            for question in _parts_of_check(tracer, condition):
                tracer.checks.setdefault(a.truth((yield question)), x.owner.op.msg)
    return (yield value, index)


def _parts_of_check(tracer: "RowTracer", condition: Variable) -> Iterator[Question]:
    """The elements that make up a check. One over the rows is checked row by row, in the same pass."""
    condition = tracer.stages.replaced.get(condition, condition)
    step, folder = condition.owner, tracer.folder
    if not folder.varies(condition) and np.all(folder.values[condition]):
        return
    if step is not None and isinstance(step.op, MakeVector):
        for part in step.inputs:
            yield from _parts_of_check(tracer, part)
        return
    if step is not None and isinstance(step.op, (All, *PASS_THROUGH)):
        yield from _parts_of_check(tracer, step.inputs[0])
        return
    choices: list[Sequence[int | Positions]] = []
    unused = list(range(len(tracer.shape)))
    for axis, length in enumerate(folder.shapes[condition]):
        # Any axis of the output that is as long reaches every element. The one in the same place comes first.
        shared = sorted((other for other in unused if tracer.shape[other] == length), key=lambda other: other != axis)
        choices.append([tracer.index[shared[0]]] if shared else range(length))
        unused = [other for other in unused if other not in shared[:1]]
    if math.prod(map(len, choices)) <= SHORT_AXIS:
        yield from ((condition, index) for index in itertools.product(*choices))
    else:
        everywhere = _everywhere(step)[condition.index]
        folder.learn([everywhere])
        yield everywhere, ()


@once_per_node
def _everywhere(step: Apply) -> list[Variable]:
    """Whether all of each output is true. Every row that asks must meet the same graph, or each would add a stage."""
    return [pt.all(x) for x in step.outputs]


# Elementwise Ops


def _arguments(tracer: "RowTracer", x: Variable, index: Index) -> Asking[list[Node]]:
    arguments = []
    for argument in x.owner.inputs:
        arguments.append((yield broadcast(tracer, argument, index)))
    return arguments


def _elementwise(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    step = x.owner
    op = scalar_op_of(step.op)
    if len(step.outputs) > 1 or has_inner_graph(op):
        return None
    # An argument that cannot matter is not traced.
    if type(op) is ps.Second:
        return (yield broadcast(tracer, step.inputs[1], index))
    if type(op) is ps.Switch:
        condition = yield broadcast(tracer, step.inputs[0], index)
        if condition.op == "constant":
            return (yield broadcast(tracer, step.inputs[1 if condition.value else 2], index))
    arguments = yield from _arguments(tracer, x, index)
    # The sign of a zero decides between the angles pi and -pi, and an expression does not keep it.
    if type(op) is ps.ArcTan2 and arguments[1].sign <= 0 and _may_be_masked(arguments[0]):
        return (yield tracer.stages.as_written(x), index)
    return apply(op, x.dtype, *arguments)


def _branch_of_the_data(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    """An element of the branch that data choose. If parameters choose, the other branch must not be run at all."""
    condition, *branches = x.owner.inputs
    if tracer.folder.varies(condition):
        return None
    first, second = branches[x.index :: x.owner.op.n_outs]
    return (yield first if tracer.folder.value(condition) else second, index)


def _may_be_masked(x: Node) -> bool:
    """Whether `x` is zero, or has a factor that is zero on one side of a condition."""
    factors = (base for term, _ in a.terms_of(x)[1] for base, _ in a.factors_of(term))
    return x is ZERO or any(base.op == "switch" and ZERO in base.args for base in factors)


def _log_add_exp(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node]:
    arguments = yield from _arguments(tracer, x, index)
    return keeping_domain(a.logsumexp, *map(a.number, arguments))


def _weighted_log(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node]:
    """w log(y) or w log(1 + y), which is zero where the data w are."""
    arguments = yield from _arguments(tracer, x, index)
    weight, inner = map(a.number, arguments)
    shift = 1.0 if isinstance(x.owner.op, special.XLog1PY) else 0.0
    term = keeping_domain(lambda w, y: a.multiply(w, a.log(a.scale(y, 1.0, shift))), weight, inner)
    return term if weight.varies else a.switch(a.equal(weight, ZERO), ZERO, term)


# A later entry for a class replaces an earlier one.
RULES: dict[type[Op], Rule] = {
    **dict.fromkeys((*MOVES, *JOINS), movement.rearranged),
    **dict.fromkeys(UPDATES, movement.updated),
    **dict.fromkeys((Alloc, *PASS_THROUGH), _first_input),
    DimShuffle: movement.transposed,
    CheckAndRaise: _checked,
    IfElse: _branch_of_the_data,
    Elemwise: _elementwise,
    ps.ScalarOp: _elementwise,
    special.LogAddExp: _log_add_exp,
    special.XLogY: _weighted_log,
    special.XLog1PY: _weighted_log,
    CAReduce: along_axes.reduction,
    special.LogSumExp: along_axes.normalised,
    special.Softmax: along_axes.normalised,
    special.LogSoftmax: along_axes.normalised,
    SortOp: along_axes.order_statistic,
    CumOp: along_axes.cumulative,
    log_sum.LogSum: log_sum.written_out,
    Dot: linear_maps.matmul,
    Cholesky: small_matrices.cholesky,
    SolveBase: small_matrices.solution,
    Scan: lookups.looked_up_first,
}
# For the Op inside a Blockwise. These rules pass on the leading axes of the index, which are the batch's.
BATCHED_RULES: dict[type[Op], Rule] = {
    Dot: linear_maps.matmul,
    Cholesky: small_matrices.cholesky,
    SolveTriangular: small_matrices.substitution,
    Reshape: movement.rearranged,
}
