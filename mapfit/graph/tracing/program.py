"""A traced tensor: a short list of stages, each of which reads the parameters and earlier stages.

Source 0 is the parameter vector, and source ``k`` is the flattened output of stage ``k - 1``.
Nearly every likelihood is a single `RowStage`.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from scipy import sparse

from mapfit.graph.expression.node import Node


@dataclass(frozen=True, eq=False)
class Linear:
    """``matrix @ source[columns]``: what an input slot of an expression stands for.

    The matrix is dense or sparse, with a row for each row of the stage. A slot that is the same in
    every row has a matrix of one row, or None if it is a single element of its source.
    """

    source: int
    columns: np.ndarray
    matrix: np.ndarray | sparse.csr_array | None = None


@dataclass(frozen=True, eq=False)
class RowStage:
    """One expression, evaluated for each of `size` rows."""

    size: int
    expression: Node
    checks: tuple[tuple[Node, str], ...]  # conditions that must hold, with PyMC's words for them
    data: tuple[np.ndarray, ...]
    inputs: tuple[Linear, ...]


@dataclass(frozen=True, eq=False)
class Address:
    """Where the elements of a tensor are: `columns`, which has the tensor's shape, holds positions in `source`."""

    source: int
    columns: np.ndarray


@dataclass(frozen=True, eq=False)
class OpStage:
    """One operation that has no rows, such as a large Cholesky factor, a Scan or a user's own Op."""

    size: int
    step: Apply
    inputs: tuple[Any, ...]  # an Address for each input that varies, and a value for each other
    shapes: tuple[tuple[int, ...], ...]  # of its outputs


type Program = tuple[RowStage | OpStage, ...]


def with_expression(program: Program, stage: RowStage, expression: Node) -> Program:
    """The program for another expression of one stage's rows, data and inputs, with no checks."""
    return (*program[: program.index(stage)], replace(stage, expression=expression, checks=()))
