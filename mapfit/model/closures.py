"""Gives a Scan what its step function reads from outside: the model's variables as inputs, and copies of arrays.

PyTensor copies such a variable's distribution into the loop's body, where it would be drawn afresh at each step. The
copy is recognised by its form: the same operations on the same constants, data and random generators.
"""

from collections.abc import Hashable, Mapping, Sequence

from pymc.ode import DifferentialEquation
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType

from mapfit.compat.pymc import reads_shared_variables
from mapfit.compat.pytensor import UnsharedConstant, arrays_in_body, scan_layout, scan_with_body
from mapfit.graph.rewrite import copy_graph, copy_node, operations_under


class _Forms:
    """Numbers variables so that two have the same number if they are computed alike from the same roots."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, outputs: Sequence[Variable], given: Mapping[Variable, int]) -> dict[Variable, int]:
        """The number of each of `outputs` and their ancestors. `given` has those of a loop's constant inputs."""
        forms = dict(given)
        for x in ancestors(outputs):
            if x.owner is None and x not in forms:
                forms[x] = self._number(x.signature() if isinstance(x, Constant) else x)
        for step in toposort(outputs):
            inputs = tuple(forms[x] for x in step.inputs)
            for position, x in enumerate(step.outputs):
                forms[x] = self._number((step.op, inputs, position))
        return forms

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def may_read_from_outside(step: Apply) -> bool:
    """Whether a Scan's step or an equation's function may read variables that are not among the node's inputs."""
    return reads_shared_variables(step.op) if isinstance(step.op, DifferentialEquation) else _may_close_over(step)


def _may_close_over(step: Apply) -> bool:
    return isinstance(step.op, Scan) and any(isinstance(x.type, RandomType) for x in step.inputs)


def without_closures(outputs: Sequence[Variable], variables: Sequence[Variable]) -> list[Variable]:
    """`outputs`, in the order declared, with each of the random `variables` that a Scan reads made an input of it."""
    if not any(map(_may_close_over, toposort(outputs))):
        return list(outputs)
    numbering = _Forms()
    forms = numbering.of(outputs, {})
    new: dict[Variable, Variable] = {}
    for output in outputs:
        declared = {forms[rv]: new.get(rv, rv) for rv in variables}
        _rebuild([output], new, forms, declared, numbering)
    return [new.get(output, output) for output in outputs]


def with_own_arrays(outputs: Sequence[Variable]) -> list[Variable]:
    """`outputs`, with Scans that a later change to one of the user's arrays does not reach."""
    if not any(arrays_in_body(op) for op in operations_under(outputs) if isinstance(op, Scan)):
        return list(outputs)
    new: dict[Variable, Variable] = {}
    for step in toposort(outputs):
        op = step.op
        if isinstance(op, Scan):
            arguments = {x: x.type() for x in op.inner_inputs}
            arrays = {x: UnsharedConstant(x.type, x.data.copy()) for x in arrays_in_body(op)}
            body = with_own_arrays(copy_graph(op.inner_outputs, arguments | arrays))
            op = scan_with_body(op, list(arguments.values()), body, scan_layout(op).n_constants)
        results = [x.type(name=x.name) for x in step.outputs]
        new.update(zip(step.outputs, Apply(op, [new.get(x, x) for x in step.inputs], results).outputs, strict=True))
    return [new.get(output, output) for output in outputs]


def _rebuild(
    outputs: Sequence[Variable],
    new: dict[Variable, Variable],
    forms: Mapping[Variable, int],
    declared: Mapping[int, Variable],
    numbering: _Forms,
) -> None:
    """Extend `new` to `outputs`. `declared` has, by its form, what stands for each random variable in this graph."""
    for step in toposort(outputs, blockers=list(new)):
        inputs = [new.get(x, x) for x in step.inputs]
        if _may_close_over(step):
            copies = _opened_scan(step, inputs, forms, declared, numbering)
        else:
            copies = step.outputs if inputs == list(step.inputs) else copy_node(step, inputs)
        for old, copy in zip(step.outputs, copies, strict=True):
            new.setdefault(old, copy)


def _opened_scan(
    step: Apply,
    inputs: list[Variable],
    forms: Mapping[Variable, int],
    declared: Mapping[int, Variable],
    numbering: _Forms,
) -> list[Variable]:
    op = step.op
    count = scan_layout(op).n_constants
    inner_cut, outer_cut = len(op.inner_inputs) - count, len(inputs) - count
    given = {x: forms[outer] for x, outer in zip(op.inner_inputs[inner_cut:], step.inputs[outer_cut:], strict=True)}
    inner_forms = numbering.of(op.inner_outputs, given)

    stand_ins = {form: rv.type() for form, rv in declared.items()}
    new = {x: x.type() for x in op.inner_inputs}
    arguments = list(new.values())
    new |= {x: stand_ins[form] for x, form in inner_forms.items() if form in stand_ins and x.owner is not None}
    _rebuild(op.inner_outputs, new, inner_forms, stand_ins, numbering)
    # What reads only constants has not been rebuilt, and a new Scan cannot take the frozen nodes of the old one.
    body = copy_graph([new.get(x, x) for x in op.inner_outputs], {})

    constants = dict(zip(arguments[inner_cut:], inputs[outer_cut:], strict=True))
    constants |= {stand_ins[form]: rv for form, rv in declared.items()}
    used = set(ancestors(body))
    constants = {inner: outer for inner, outer in constants.items() if inner in used}
    opened = scan_with_body(op, [*arguments[:inner_cut], *constants], body, len(constants))
    results = [x.type(name=x.name) for x in step.outputs]
    return Apply(opened, [*inputs[:outer_cut], *constants.values()], results).outputs
