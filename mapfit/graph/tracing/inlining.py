"""Makes rows read some parameters directly, where they read them through a stage that is linear in them.

``W @ (scale * z - mean)`` is traced as a stage e = scale * z - mean, and rows that read W e. If a stage is

    e = e0 + sum_k c_k(theta) diag(d_k) Y_k z,

with scalars c_k, data d_k and matrices Y_k, then W e = W e0 + sum_k c_k(theta) (W diag(d_k) Y_k) z. Each product in
brackets is a matrix of data, so z now sits in linear predictors, and the sparsity of its derivatives can be seen.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mapfit.graph.backends.numpy import evaluate_on_data
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import ONE, ZERO, Node, constant, data_slot, input_slot
from mapfit.graph.tracing.program import (
    Linear,
    Program,
    RowStage,
    as_matrix,
    inputs_in,
    is_reached,
    pruned,
    reaching,
    reads,
    renumbered,
    substituted,
    without_unused_inputs,
)
from mapfit.graph.tracing.summands import slope

# Each scalar c_k adds a predictor, and third derivatives grow with the cube of their number.
MOST_SCALARS = 16

# A sum of products, each of a factor that all rows share and a factor of the data alone.
type Separated = list[tuple[Node, Node]]


class _AffineStage(NamedTuple):
    """A stage as `rest`, which does not read the marked parameters, plus each scalar times its linear input."""

    rest: RowStage
    parts: list[tuple[Node, Linear]]


def inlined(program: Program, marked: np.ndarray) -> Program:
    """An equal program, in which no stage that is linear in the parameters of the mask `marked` still reads them."""
    if len(program) == 1:
        return program
    stages = list(program)
    for source in range(1, len(stages)):
        stage = stages[source - 1]
        readers = [i for i, x in enumerate(stages) if any(y.source == source for y in reads(x))]
        if not isinstance(stage, RowStage) or not all(isinstance(stages[i], RowStage) for i in readers):
            continue
        affine = _as_affine(stage, reaching(tuple(stages), marked), marked)
        if affine is None:
            continue
        for i in readers:
            reader = stages[i]
            assert isinstance(reader, RowStage)
            stages[i] = _reading_directly(reader, source, affine)
        stages[source - 1] = without_unused_inputs(affine.rest)
    return pruned(tuple(stages))


def _as_affine(stage: RowStage, reached: list[bool], marked: np.ndarray) -> _AffineStage | None:
    """The stage in the form of the module's docstring, or None if it has no such form or reads nothing marked."""

    def is_marked(slot: Node) -> bool:
        return is_reached(stage.inputs[slot.slot], reached, marked)

    slots = list(filter(is_marked, inputs_in(stage.expression)))
    if not slots or any(map(is_marked, inputs_in(*(check for check, _ in stage.checks)))):
        return None
    stage = _with_narrow_inputs_shared(stage, set(inputs_in(stage.expression)) - set(slots))
    parts = []
    for slot in slots:
        derivative = slope(stage.expression, slot)
        separated = None if derivative is None else separated_form(derivative)
        if separated is None or any(is_marked(x) for scalar, _ in separated for x in inputs_in(scalar)):
            return None
        linear = stage.inputs[slot.slot]
        for scalar, data in separated:
            column = np.broadcast_to(evaluate_on_data(data, stage.data), stage.size).astype(float)
            scaled = sparse.diags_array(column) @ _matrix_of(linear, stage.size)
            parts.append((scalar, Linear(linear.source, linear.columns, sparse.csr_array(scaled))))
    if len(parts) > MOST_SCALARS:
        return None
    return _AffineStage(substituted(stage, dict.fromkeys(slots, ZERO)), parts)


def _with_narrow_inputs_shared(stage: RowStage, slots: set[Node]) -> RowStage:
    """The stage with each of these inputs that picks from a few elements, as ``sd[kind]`` does, as a sum over them."""
    data = list(stage.data)
    inputs = list(stage.inputs)
    replacements = {}
    for slot in sorted(slots, key=lambda x: x.slot):
        linear = stage.inputs[slot.slot]
        if not slot.rows or len(linear.columns) > MOST_SCALARS:
            continue
        terms = []
        for position, column in zip(linear.columns, _matrix_of(linear, stage.size).toarray().T, strict=True):
            terms.append(a.multiply(input_slot(len(inputs), rows=False), data_slot(len(data), finite=True)))
            inputs.append(Linear(linear.source, np.array([position])))
            data.append(np.ascontiguousarray(column))
        replacements[slot] = a.add(*terms)
    return substituted(replace(stage, data=tuple(data), inputs=tuple(inputs)), replacements)


def separated_form(x: Node) -> Separated | None:
    """`x` as a sum of shared factors times data, or None if it is not a short one."""
    if not x.rows:
        return [(x, ONE)]
    if not x.varies:
        return [(ONE, x)]
    if x.op == "switch" and not x.args[0].varies:
        condition, chosen, other = x.args
        picks = a.switch(condition, ONE, ZERO)
        return _sum_of_products([[chosen, picks], [other, a.subtract(ONE, picks)]])
    if x.op == "add":
        return _sum_of_products([[constant(x.offset)], *([t, constant(w)] for t, w in a.terms_of(x)[1])])
    factors = [a.product([factor]) for factor in a.factors_of(x)]
    return _sum_of_products([factors]) if len(factors) > 1 else None


def _sum_of_products(products: list[list[Node]]) -> Separated | None:
    by_scalar: dict[Node, Node] = {}
    for factors in products:
        choices = [separated for separated in map(separated_form, factors) if separated is not None]
        if len(choices) < len(factors):
            return None
        for choice in itertools.product(*choices):
            scalars, data = zip(*choice, strict=True)
            scalar = a.multiply(*scalars)
            by_scalar[scalar] = a.add(by_scalar.get(scalar, ZERO), a.multiply(*data))
    separated = [(scalar, data) for scalar, data in by_scalar.items() if ZERO not in (scalar, data)]
    return separated if len(separated) <= MOST_SCALARS else None


def _reading_directly(reader: RowStage, source: int, affine: _AffineStage) -> RowStage:
    """The stage with each input that reads `source` written in terms of that stage's own inputs."""
    rest = affine.rest
    inputs = list(reader.inputs)
    shared = inputs_in(*(scalar for scalar, _ in affine.parts))
    moved = {x: renumbered(x, number) for number, x in enumerate(shared, start=len(inputs))}
    inputs += [rest.inputs[x.slot] for x in shared]
    replacements = {}
    for slot in inputs_in(reader.expression, *(check for check, _ in reader.checks)):
        outer = reader.inputs[slot.slot]
        if outer.source != source:
            continue
        terms = [] if rest.expression is ZERO and not rest.checks else [slot]
        for scalar, inner in affine.parts:
            matrix = _matrix_of(outer, reader.size if slot.rows else 1) @ sparse.csr_array(inner.matrix)[outer.columns]
            used = np.unique(matrix.indices)
            if len(used):
                leaf = input_slot(len(inputs), rows=slot.rows, finite=not inner.source)
                terms.append(a.multiply(a.substitute([scalar], moved)[0], leaf))
                matrix = matrix[:, used]
                inputs.append(Linear(inner.source, inner.columns[used], matrix if slot.rows else matrix.toarray()))
        replacements[slot] = a.add(*terms)
    return without_unused_inputs(substituted(replace(reader, inputs=tuple(inputs)), replacements))


def _matrix_of(linear: Linear, size: int) -> sparse.csr_array:
    """The input's matrix, with `size` rows."""
    matrix = sparse.csr_array(as_matrix(linear.matrix))
    return matrix if matrix.shape[0] == size else matrix[np.zeros(size, int)]
