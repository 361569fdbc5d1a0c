"""A traced tensor: a short list of stages, each of which reads the parameters and earlier stages.

Source 0 is the parameter vector, and source ``k`` is the flattened output of stage ``k - 1``.
Nearly every likelihood is a single `RowStage`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from pytensor.graph.basic import Apply
from scipy import sparse

from mapfit.graph.expression.algebra import substitute
from mapfit.graph.expression.node import Node, input_slot, walk


@dataclass(frozen=True, eq=False)
class Linear:
    """``matrix @ source[columns]``: what an input slot of an expression stands for.

    The matrix is dense or sparse, with a row for each row of the stage. A slot that is the same in
    every row has a matrix of one row, or None if it is a single element of its source.
    """

    source: int
    columns: np.ndarray
    matrix: np.ndarray | sparse.csr_array | None = None

    @property
    def is_shared(self) -> bool:
        """Whether it is the same in every row."""
        return self.matrix is None or self.matrix.shape[0] == 1

    def in_rows(self, rows: np.ndarray) -> "Linear":
        """The input of a stage that has only the rows at these positions."""
        return self if self.is_shared else replace(self, matrix=as_matrix(self.matrix)[rows])


def as_matrix(matrix: np.ndarray | sparse.csr_array | None) -> np.ndarray | sparse.csr_array:
    """The matrix of an input, with that of a single element written out."""
    return np.ones((1, 1)) if matrix is None else matrix


@dataclass(frozen=True, eq=False)
class RowStage:
    """One expression, evaluated for each of `size` rows."""

    size: int
    expression: Node
    checks: tuple[tuple[Node, str], ...]  # conditions that must hold, with PyMC's words for them
    data: tuple[np.ndarray, ...]
    inputs: tuple[Linear, ...]
    ranges: tuple[tuple[Node, float, float], ...] = ()  # bounds on nodes that the expression alone does not show


@dataclass(frozen=True, eq=False)
class Address:
    """Where the elements of a tensor are: `columns`, which has the tensor's shape, holds positions in `source`."""

    source: int
    columns: np.ndarray


def input_shape(given: Address | np.ndarray) -> tuple[int, ...]:
    """The shape of a stage's input, which is an address if it varies and otherwise a constant."""
    return np.shape(given.columns if isinstance(given, Address) else given)


@dataclass(frozen=True, eq=False)
class OpStage:
    """One operation that has no rows, such as a large Cholesky factor, a Scan or a user's own Op."""

    size: int
    step: Apply
    inputs: tuple[Any, ...]  # an Address for each input that varies, and a value for each other
    shapes: tuple[tuple[int, ...], ...]  # of its outputs
    is_often_run: bool = field(default=False, kw_only=True)  # thousands of times, as under an integral


type Program = tuple[RowStage | OpStage, ...]


def with_expression(program: Program, stage: RowStage, expression: Node) -> Program:
    """The program for another expression of one stage's rows, data and inputs, with no checks."""
    return (*program[: program.index(stage)], replace(stage, expression=expression, checks=()))


def in_rows(stage: RowStage, rows: np.ndarray) -> RowStage:
    """The stage that has only the rows at these positions."""
    inputs = tuple(x.in_rows(rows) for x in stage.inputs)
    return replace(stage, size=len(rows), data=tuple(column[rows] for column in stage.data), inputs=inputs)


def inputs_in(*roots: Node) -> list[Node]:
    """The input slots that these expressions read."""
    return [x for x in walk(roots) if x.op == "input"]


def renumbered(slot: Node, number: int) -> Node:
    """The leaf for the same input, at another position among a stage's inputs."""
    return input_slot(number, rows=slot.rows, sign=slot.sign, finite=slot.finite)


def substituted(stage: RowStage, replacements: Mapping[Node, Node]) -> RowStage:
    """The stage with some nodes replaced, in its expression and in its checks."""
    expression, *conditions = substitute([stage.expression, *(check for check, _ in stage.checks)], replacements)
    checks = tuple(zip(conditions, (words for _, words in stage.checks), strict=True))
    return replace(stage, expression=expression, checks=checks, ranges=())


def pruned(program: Program) -> Program:
    """The same program, without the inputs and the stages that its last stage does not depend on."""
    program = tuple(without_unused_inputs(x) if isinstance(x, RowStage) else x for x in program)
    kept = {len(program): program[-1]}  # by source
    for source in range(len(program) - 1, 0, -1):
        if any(x.source == source for stage in kept.values() for x in reads(stage)):
            kept[source] = program[source - 1]
    sources = [0, *sorted(kept)]

    def moved(x: Any) -> Any:
        return replace(x, source=sources.index(x.source)) if isinstance(x, Linear | Address) else x

    return tuple(replace(kept[source], inputs=tuple(map(moved, kept[source].inputs))) for source in sources[1:])


def reaching(program: Program, marked: np.ndarray) -> list[bool]:
    """For each source, whether a stage computes it from a parameter in the mask `marked`. That of source 0 is False."""
    reached = [False]
    for stage in program:
        reached.append(any(is_reached(x, reached, marked) for x in reads(stage)))
    return reached


class _Input(Protocol):
    @property
    def source(self) -> int: ...

    @property
    def columns(self) -> np.ndarray: ...


def is_reached(x: _Input, reached: list[bool], marked: np.ndarray) -> bool:
    """Whether an input reads a parameter in the mask `marked`, directly or through the sources that are `reached`."""
    return reached[x.source] if x.source else bool(marked[x.columns].any())


def reads(stage: RowStage | OpStage) -> list[Linear | Address]:
    """The inputs of a stage that move with the parameters."""
    return [x for x in stage.inputs if isinstance(x, Linear | Address)]


def without_unused_inputs(stage: RowStage) -> RowStage:
    """The same stage, with only the inputs that its expression and its checks read."""
    used = sorted(inputs_in(stage.expression, *(check for check, _ in stage.checks)), key=lambda x: x.slot)
    compact = substituted(stage, {x: renumbered(x, number) for number, x in enumerate(used)})
    return replace(compact, inputs=tuple(stage.inputs[x.slot] for x in used))
