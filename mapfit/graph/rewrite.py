"""Copies of PyTensor graphs, with variables replaced and wrapped graphs opened."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, wraps
from weakref import WeakKeyDictionary

from pytensor.assumptions import SpecifyAssumptions
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.tensor import expand_dims, specify_broadcastable, stack
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.extra_ops import SearchsortedOp
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax, XLog1PY, XLogY

from mapfit.compat.pytensor import matrix_solve
from mapfit.graph.indexing import indexed_at_once

# These wrap a graph too, but the tracer has more accurate forms for them than the graph inside.
KEPT_WRAPPED = (LogAddExp, LogSoftmax, LogSumExp, Softmax, XLog1PY, XLogY)


def once_per_node[T](build: Callable[[Apply], T]) -> Callable[[Apply], T]:
    """A decorator for a function that derives graphs from a node, which is slow: each result is kept with its node.

    The result may refer to the node's inputs, but not to the node or its outputs, or it would never be freed.
    """
    results: WeakKeyDictionary[Apply, T] = WeakKeyDictionary()

    @wraps(build)
    def cached(step: Apply) -> T:
        if step not in results:
            results[step] = build(step)
        return results[step]

    return cached


def copy_graph(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """Copies of `outputs` that share no node with the originals. Each replacement must keep its variable's type."""
    new = dict(replacements)
    for step in toposort(outputs, blockers=list(replacements)):
        copies = copy_node(step, [new.get(x, x) for x in step.inputs])
        for old, copy in zip(step.outputs, copies, strict=True):
            new.setdefault(old, copy)
    return [new.get(output, output) for output in outputs]


def with_stacks_inside(graph: Variable) -> Variable:
    """The graph with each stack of scalars f(x_i) as f of the stack of the x_i, so that a row reads only its own."""

    @cache
    def stacked(*scalars: Variable) -> Variable:
        first = scalars[0]
        if all(x is first for x in scalars):
            return first
        steps = [x.owner for x in scalars]
        forms = {x and (x.op, len(x.inputs), len(x.outputs)) for x in steps}
        if len(forms) > 1 or first.owner is None or first.owner.nout > 1 or not isinstance(first.owner.op, Elemwise):
            return stack(scalars)
        return first.owner.op(*(stacked(*inputs) for inputs in zip(*(x.inputs for x in steps), strict=True)))

    stacks = [x for x in toposort([graph]) if isinstance(x.op, MakeVector) and any(y.owner for y in x.inputs)]
    replacements = {x.out: stacked(*x.inputs) for x in stacks}
    replacements = {x: new for x, new in replacements.items() if new.ndim and new.owner.op != x.owner.op}
    return copy_graph([graph], replacements)[0] if replacements else graph


def variable_inputs(outputs: Iterable[Variable]) -> list[Variable]:
    """The inputs of a graph that are not constants: data, parameters and random generators."""
    return [x for x in graph_inputs(outputs) if not isinstance(x, Constant)]


def operations_under(outputs: Sequence[Variable]) -> Iterator[Op]:
    """The Op of each node under `outputs`, and every Op within those: in a loop, a batch or a wrapped graph."""
    for step in toposort(outputs):
        yield from operations_within(step.op)


def operations_within(op: Op) -> Iterator[Op]:
    """An Op, and every Op within it."""
    yield op
    if isinstance(op, Elemwise | CAReduce):
        yield from operations_within(op.scalar_op)
    elif isinstance(op, Blockwise):
        yield from operations_within(op.core_op)
    elif isinstance(op, HasInnerGraph):
        yield from operations_under(op.inner_outputs)


def has_named_dims(variable: Variable) -> bool:
    """Whether `variable` is an XTensor, as those of `pymc.dims` are."""
    return type(variable.type).__name__ == "XTensorType"  # by name, as importing xtensor is slow


def plain_tensor(variable: Variable) -> Variable:
    """The ordinary tensor behind a variable of `pymc.dims`, or any other variable as it is."""
    return variable.values if has_named_dims(variable) else variable


def simplest_form(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """Copies of `outputs` in ordinary tensor operations, none of which would start a compiler for an inner graph."""
    outputs = [plain_tensor(output) for output in outputs]
    # A replacement that is computed must be opened too. With none, one copy will do.
    reached = list(ancestors(outputs, list(replacements)))
    if not any(has_named_dims(x) or (x in replacements and replacements[x].owner) for x in reached):
        return open_wrapped(outputs, replacements)
    outputs = copy_graph(outputs, replacements)
    if any(map(has_named_dims, ancestors(outputs))):
        outputs = rewrite_graph(outputs, include=("lower_xtensor",))
    return open_wrapped(outputs, {})


def open_wrapped(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """As `copy_graph`, with each OpFromGraph replaced by its inner graph, and needless Blockwise loops removed."""
    new = dict(replacements)
    for step in toposort(outputs, blockers=list(replacements)):
        opened = _open_node(step, [new.get(x, x) for x in step.inputs])
        for old, copy in zip(step.outputs, opened, strict=True):
            new.setdefault(old, copy)
    return [new.get(output, output) for output in outputs]


@once_per_node
def opened_step(scan: Apply) -> tuple[list[Variable], list[Variable]]:
    """The inputs and the outputs of a Scan's step, with wrapped graphs opened."""
    inputs = [x.type() for x in scan.op.inner_inputs]
    return inputs, open_wrapped(scan.op.inner_outputs, dict(zip(scan.op.inner_inputs, inputs, strict=True)))


def copy_node(step: Apply, inputs: list[Variable]) -> list[Variable]:
    """The outputs of a node like `step` on other inputs of the same types."""
    # A hint to PyTensor's rewrites changes no value, and would hide a Cholesky factor from the code that looks for one.
    if isinstance(step.op, SpecifyAssumptions):
        return inputs
    # Calling the type would also record the Python stack, which takes several times as long.
    outputs = [output.type.make_variable(output.name) for output in step.outputs]
    return Apply(step.op, inputs, outputs).outputs


def _open_node(step: Apply, inputs: list[Variable]) -> list[Variable]:
    op = step.op
    if isinstance(op, OpFromGraph) and not isinstance(op, KEPT_WRAPPED):
        return _inner_graph(op, inputs)
    if not isinstance(op, Blockwise):
        return copy_node(step, inputs)
    if isinstance(op.core_op, OpFromGraph):
        cores = [x.type() for x in op.core_op.inner_inputs]
        batched = [x.type() for x in inputs]
        vectorised = vectorize_graph(_inner_graph(op.core_op, cores), dict(zip(cores, batched, strict=True)))
        return open_wrapped(vectorised, dict(zip(batched, inputs, strict=True)))
    batch = tuple(range(op.batch_ndim(step)))
    is_shared = [all(x.type.broadcastable[: len(batch)]) for x in inputs]
    if all(is_shared):
        # There is nothing to loop over, and the derivatives of the bare operation are far simpler.
        cores = op.core_op(*(x.squeeze(batch) for x in inputs), return_list=True)
        return [expand_dims(core, batch) for core in cores]
    if _solves_rows_with_one_matrix(step):
        # As in a multivariate normal. One solve with many columns replaces a loop over the rows.
        matrix, rows = inputs
        return [matrix_solve(op.core_op)(matrix.squeeze(0), rows.T).T]
    if isinstance(op.core_op, SearchsortedOp) and is_shared == [True, False]:
        knots, values = inputs
        return [op.core_op(knots.squeeze(batch), values)]
    indexed = indexed_at_once(step, inputs)
    if indexed is None:
        return copy_node(step, inputs)
    return [specify_broadcastable(indexed, *(axis for axis, n in enumerate(step.out.type.shape) if n == 1))]


def _inner_graph(op: OpFromGraph, inputs: list[Variable]) -> list[Variable]:
    return open_wrapped(op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True)))


def _solves_rows_with_one_matrix(step: Apply) -> bool:
    core = step.op.core_op
    solves_vectors = isinstance(core, SolveBase) and core.b_ndim == 1
    return solves_vectors and step.inputs[1].ndim == 2 and step.inputs[0].type.broadcastable[0]
