"""Copies of PyTensor graphs, with variables replaced and wrapped graphs opened."""

from collections.abc import Mapping, Sequence
from typing import Any

from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import expand_dims
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax, XLog1PY, XLogY

# These wrap a graph too, but mean more whole than opened.
KEPT_WHOLE = (LogAddExp, LogSoftmax, LogSumExp, Softmax, XLog1PY, XLogY)


def _copy_node(step: Apply, inputs: list[Variable]) -> list[Variable]:
    outputs = [output.type(name=output.name) for output in step.outputs]
    return Apply(step.op, inputs, outputs).outputs


def copy_graph(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """A copy that shares no operation with the original. Replacements must keep their types."""
    new = dict(replacements)
    for step in toposort(outputs, blockers=list(replacements)):
        copies = _copy_node(step, [new.get(x, x) for x in step.inputs])
        new.update((old, copy) for old, copy in zip(step.outputs, copies, strict=True) if old not in new)
    return [new.get(output, output) for output in outputs]


def has_named_dims(variable: Variable) -> bool:
    return type(variable.type).__name__ == "XTensorType"  # by name, as importing xtensor is slow


def plain(variable: Any) -> Variable:
    """The ordinary tensor behind a variable of `pymc.dims`."""
    return variable.values if has_named_dims(variable) else variable


def simplest_form(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """A copy in ordinary tensor operations, none of which would start a compiler for an inner graph."""
    outputs = copy_graph([plain(output) for output in outputs], replacements)
    if any(map(has_named_dims, ancestors(outputs))):
        outputs = rewrite_graph(outputs, include=("lower_xtensor",))
    return open_wrapped(outputs, {})


def _solves_rows_with_one_matrix(step: Apply) -> bool:
    core = getattr(step.op, "core_op", None)
    solves_vectors = isinstance(core, SolveBase) and core.b_ndim == 1
    return solves_vectors and step.inputs[1].ndim == 2 and step.inputs[0].type.broadcastable[0]


def open_wrapped(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    new = dict(replacements)
    for step in toposort(outputs, blockers=list(replacements)):
        inputs, op = [new.get(x, x) for x in step.inputs], step.op
        if isinstance(op, OpFromGraph) and not isinstance(op, KEPT_WHOLE):
            opened = open_wrapped(op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True)))
        elif isinstance(op, Blockwise) and isinstance(op.core_op, OpFromGraph):
            cores = [x.type() for x in op.core_op.inner_inputs]
            inner = open_wrapped(op.core_op.inner_outputs, dict(zip(op.core_op.inner_inputs, cores, strict=True)))
            batched = [x.type() for x in inputs]
            vectorised = vectorize_graph(inner, dict(zip(cores, batched, strict=True)))
            opened = open_wrapped(vectorised, dict(zip(batched, inputs, strict=True)))
        elif isinstance(op, Blockwise) and all(all(x.type.broadcastable[: op.batch_ndim(step)]) for x in inputs):
            # There is nothing to loop over, and the derivatives of the bare operation are far simpler.
            batch = tuple(range(op.batch_ndim(step)))
            cores = op.core_op(*(x.squeeze(batch) for x in inputs), return_list=True)
            opened = [expand_dims(core, batch) for core in cores]
        elif _solves_rows_with_one_matrix(step):
            # As in a multivariate normal. One solve with many columns replaces a loop over the rows.
            core = type(op.core_op)(**(op.core_op._props_dict() | {"b_ndim": 2}))
            opened = [core(inputs[0].squeeze(0), inputs[1].T).T]
        else:
            opened = _copy_node(step, inputs)
        new.update(zip(step.outputs, opened, strict=True))
    return [new.get(output, output) for output in outputs]
