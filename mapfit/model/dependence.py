"""Which elements of a graph depend on which elements of some variables.

A pattern is a sparse boolean matrix with a row for each element of a tensor, flattened, and a column for each element
of the variables. It may show a dependence that cancels, and never lacks one: an Op with no rule here is taken to join
every element of its inputs, within each member of a batch.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import special
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.subtensor import AdvancedSubtensor
from scipy import sparse

from mapfit.graph.indexing import UPDATES
from mapfit.graph.tracing.folding import (
    ELEMENTWISE,
    JOINS,
    MOVES,
    Folder,
    blank,
    is_matmul,
    is_sparse_product,
    reduced_axes,
)
from mapfit.graph.tracing.log_sum import LogSum
from mapfit.model.usage import OpClass, class_of

type Pattern = sparse.csr_array


class TooDense(Exception):
    """A pattern would have more entries than were allowed."""


def dependence(
    folder: Folder, graphs: Sequence[Variable], variables: Sequence[Variable], free: Collection[Variable], most: int
) -> list[Pattern]:
    """The pattern of each of `graphs` in the elements of `variables`, which are numbered one after another.

    `folder` gives the shapes and the data. `free` has every variable whose value is unknown, so that no use is made of
    a value that `folder` holds for it. Raises TooDense in place of forming a pattern with over `most` entries.
    """
    folder.learn([*graphs, *variables])
    walk = _Walk(folder, variables, free, most)
    for step in toposort(graphs):
        walk.visit(step)
    return [walk.patterns.get(x, sparse.csr_array((walk.size(x), walk.width), dtype=bool)) for x in graphs]


def incidence(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Pattern:
    """The boolean matrix that is true at each pair of `rows` and `columns`, which have one shape."""
    return sparse.csr_array((np.ones(rows.size, bool), (rows.ravel(), columns.ravel())), shape)


def colours_of(pattern: Pattern) -> np.ndarray:
    """A number from 0 for each column, such that no row has two with the same. Each takes the least that is left."""
    shared = pattern[np.diff(pattern.indptr) > 1]
    conflicts = sparse.csr_array(shared.T @ shared)
    colours = np.zeros(pattern.shape[1], np.intp)
    for column in np.unique(conflicts.indices):
        others = conflicts.indices[conflicts.indptr[column] : conflicts.indptr[column + 1]]
        taken = set(colours[others[others < column]].tolist())
        colours[column] = min(set(range(len(taken) + 1)) - taken)
    return colours


class _Walk:
    """The `patterns` of the tensors visited so far. One that is absent depends on none of the variables."""

    def __init__(self, folder: Folder, variables: Sequence[Variable], free: Collection[Variable], most: int) -> None:
        self.folder = folder
        self.most = most
        self.unknown = {*free, *variables}
        self.width = sum(map(self.size, variables))
        self.patterns: dict[Variable, Pattern] = {}
        first = 0
        for x in variables:
            self.patterns[x] = sparse.eye_array(self.size(x), self.width, k=first, dtype=bool, format="csr")
            first += self.size(x)

    def size(self, x: Variable) -> int:
        return math.prod(self.folder.shapes[x])

    def visit(self, step: Apply) -> None:
        if class_of(step) is OpClass.SHAPE or self.unknown.isdisjoint(step.inputs):
            return
        self.unknown.update(step.outputs)
        for output in step.outputs:
            parts = list(self._parts(step, output))
            if parts:
                self.patterns[output] = sum(parts[1:], parts[0])

    def _parts(self, step: Apply, output: Variable) -> Iterator[Pattern]:
        """The pattern that each input gives the output."""
        for position, x in enumerate(step.inputs):
            # A check passes its first input on. One that fails is found when the term is evaluated.
            if x in self.patterns and not (position and isinstance(step.op, CheckAndRaise)):
                yield self._through(step, position, output)

    def _through(self, step: Apply, position: int, output: Variable) -> Pattern:
        op, x = step.op, step.inputs[position]
        pattern, shape = self.patterns[x], self.folder.shapes[output]
        if isinstance(op, (*ELEMENTWISE, CheckAndRaise)):
            return self._picked(pattern, np.broadcast_to(self._numbered(x), shape))
        moved = len(step.inputs) if isinstance(op, JOINS) else 1 + isinstance(op, UPDATES)
        if isinstance(op, (*MOVES, *JOINS, *UPDATES)) and self.unknown.isdisjoint(step.inputs[moved:]):
            return self._moved(step, position, output, moved)
        if isinstance(op, AdvancedSubtensor) and self._has_plain_indices(step):
            return self._looked_up(step, position)
        if isinstance(op, LogSum):
            tables = [pattern if x is y else sparse.csr_array((self.size(y), self.width)) for y in step.inputs]
            return op.plan.dependence(sparse.vstack(tables, "csr"))
        if isinstance(op, CAReduce | special.LogSumExp):
            return self._pooled(x, reduced_axes(step))[0]
        if isinstance(op, special.Softmax | special.LogSoftmax | CumOp):
            axes = (op.axis,) if isinstance(op, CumOp) else reduced_axes(step)
            pooled, groups = self._pooled(x, axes)
            return self._picked(pooled, np.broadcast_to(groups, self.folder.shapes[x]))
        other = step.inputs[1 - position] if is_matmul(op) or is_sparse_product(op) else None
        if other is not None and x.ndim == other.ndim == 2:
            return self._product(x, other, position)
        if isinstance(op, SolveBase) and position == 1:  # each column is solved by itself
            pooled, groups = self._pooled(x, (0,))
            return self._picked(pooled, np.broadcast_to(groups, shape))
        batch = op.batch_ndim(step) if isinstance(op, Blockwise) else 0
        pooled, groups = self._pooled(x, tuple(range(batch, len(self.folder.shapes[x]))))
        groups = groups.reshape(groups.shape[:batch] + (1,) * (len(shape) - batch))
        return self._picked(pooled, np.broadcast_to(groups, shape))

    def _numbered(self, x: Variable) -> np.ndarray:
        return np.arange(self.size(x)).reshape(self.folder.shapes[x])

    def _picked(self, pattern: Pattern, origins: np.ndarray) -> Pattern:
        """The pattern of a tensor whose elements are those at `origins`."""
        origins = np.ravel(origins)
        if np.diff(pattern.indptr)[origins].sum() > self.most:
            raise TooDense
        return pattern[origins]

    def _mapped(self, links: Pattern, pattern: Pattern) -> Pattern:
        """The pattern of a tensor whose element i depends on element j of another wherever ``links[i, j]``."""
        entries = np.minimum(links @ np.diff(pattern.indptr).astype(float), self.width)
        if entries.sum() > self.most:
            raise TooDense
        return links @ pattern

    def _pooled(self, x: Variable, axes: Collection[int]) -> tuple[Pattern, np.ndarray]:
        """The pattern of a reduction of `x` along `axes`, and the numbers of its elements, with those axes kept."""
        shape = self.folder.shapes[x]
        kept = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
        groups = np.arange(math.prod(kept)).reshape(kept)
        links = incidence(np.broadcast_to(groups, shape), self._numbered(x), (groups.size, self.size(x)))
        return self._mapped(links, self.patterns[x]), groups

    def _moved(self, step: Apply, position: int, output: Variable, moved: int) -> Pattern:
        """Through a rearrangement or an update, which is run on the elements' numbers to see where they go."""
        x, size = step.inputs[position], self.size(output)
        if isinstance(step.op, UPDATES) and not step.op.set_instead_of_inc:
            if position == 0:
                return self.patterns[x]
            targets = self._updated_elements(step)
            links = incidence(targets, np.broadcast_to(self._numbered(x), targets.shape), (size, self.size(x)))
            return self._mapped(links, self.patterns[x])
        numbers = [np.zeros(self.folder.shapes[part], np.intp) for part in step.inputs[:moved]]
        numbers[position] = self._numbered(x) + 1
        origins = np.ravel(self.folder.run(step, numbers)[output.index]).astype(np.intp)
        reached = np.flatnonzero(origins)
        return self._mapped(incidence(reached, origins[reached] - 1, (size, self.size(x))), self.patterns[x])

    def _updated_elements(self, step: Apply) -> np.ndarray:
        """The numbers of the elements that an increment is added to, in the shape that it is broadcast to."""
        base, _, *indices = step.inputs
        values = [self.folder.values[index] for index in indices]

        def filled(entry: int | slice | None) -> Any:
            if isinstance(entry, slice):
                return slice(filled(entry.start), filled(entry.stop), filled(entry.step))
            return None if entry is None else values[entry]

        return np.asarray(self._numbered(base)[tuple(map(filled, step.op.idx_list))])

    def _has_plain_indices(self, step: Apply) -> bool:
        """Whether each index is an array of whole numbers for one axis, and every slice is whole."""
        whole = all(entry == slice(None) for entry in step.op.idx_list if isinstance(entry, slice))
        return whole and all(index.dtype != "bool" for index in step.inputs[1:])

    def _looked_up(self, step: Apply, position: int) -> Pattern:
        """Through ``table[index]`` with an unknown index, which may pick any element along its axis."""
        table, *indices = step.inputs
        axes = {entry: axis for axis, entry in enumerate(step.op.idx_list) if isinstance(entry, int)}
        values = [blank(self.folder.shapes[i]) if i in self.unknown else self.folder.values[i] for i in indices]
        if position == 0:
            pooled, groups = self._pooled(table, [axes[k] for k, i in enumerate(indices) if i in self.unknown])
            return self._picked(pooled, self.folder.run(step, [groups, *values])[0])
        index, axis = step.inputs[position], axes[position - 1]
        values[position - 1] = self._numbered(index)
        shape = list(self.folder.shapes[table])
        shape[axis] = self.size(index)
        numbers = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
        return self._picked(self.patterns[index], self.folder.run(step, [blank(tuple(shape), numbers), *values])[0])

    def _product(self, x: Variable, other: Variable, position: int) -> Pattern:
        """Through a product of matrices, of which `x` is the left if `position` is 0. Zeros in the data count."""
        rows, columns = self.folder.shapes[x]
        if other in self.unknown:
            pooled, groups = self._pooled(x, (1 - position,))
            length = self.folder.shapes[other][1 - position]
            return self._picked(pooled, np.broadcast_to(groups, (length, columns) if position else (rows, length)))
        nonzero = self.folder.values[other] != 0
        if nonzero.sum() * (columns if position else rows) > self.most:
            raise TooDense
        nonzero = sparse.csr_array(nonzero)
        if position:
            links = sparse.kron(nonzero, sparse.eye_array(columns, dtype=bool), "csr")
        else:
            links = sparse.kron(sparse.eye_array(rows, dtype=bool), nonzero.T, "csr")
        return self._mapped(links.astype(bool), self.patterns[x])
