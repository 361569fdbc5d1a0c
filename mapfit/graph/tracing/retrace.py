"""Traces a graph once for many data sets, and gives each the program that a trace of its own would have given.

A trace depends on data in two ways. Most values only become columns of the last stage, of which the expression knows
no more than a leaf says: that they are one number, or their sign, or that they are finite. Any other value that is read
at all, as a design matrix or an index is, is *pinned*. The program serves for new data if every shape and every pinned
value is as it was, and every column has the leaf that it had.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Apply, Variable

from mapfit.graph.expression.node import Node
from mapfit.graph.tracing.folding import Folder
from mapfit.graph.tracing.program import Program, RowStage
from mapfit.graph.tracing.slots import Asking, Index, as_column, leaf_for, take
from mapfit.graph.tracing.trace import EarlierStages, RowTracer, trace

# A record keeps all that was folded. With more elements than this, that memory is worth more than the time saved.
LARGEST_RECORD = 2_000_000

# `trace` with its folder given: from an output, the mask of positive parameters, and the elements wanted.
type Trace = Callable[[Variable, np.ndarray, np.ndarray | None], Program]


class Retracer:
    """Keeps the record of the last data set that had to be traced. Threads may share it, as a record never changes."""

    def __init__(self) -> None:
        self._record: _Recorder | None = None

    def run[Result](self, folder: Folder, work: Callable[[Folder, Trace], Result]) -> Result:
        """``work(folder, partial(trace, folder))``, for a `folder` that has learnt nothing yet."""
        record = self._record
        replayed = None if record is None else record.replayed(folder)
        if replayed is not None:
            return work(*replayed)
        record = _Recorder(folder)
        result = work(record, record.trace)
        if sum(map(np.size, record.values.values())) <= LARGEST_RECORD:
            self._record = record
        return result


class _WatchedValues(dict[Variable, Any]):
    """Values that note who is read, while `reads` is a set."""

    reads: set[Variable] | None = None

    def __getitem__(self, x: Variable) -> Any:
        if self.reads is not None:
            self.reads.add(x)
        return super().__getitem__(x)

    def get(self, x: Variable, default: Any = None) -> Any:
        if self.reads is not None:
            self.reads.add(x)
        return super().get(x, default)

    @contextmanager
    def noting(self, reads: set[Variable] | None) -> Iterator[None]:
        before, self.reads = self.reads, reads
        try:
            yield
        finally:
            self.reads = before


class _Column(NamedTuple):
    """The last stage has `leaf` for the elements of `x` at `index`."""

    x: Variable
    index: Index
    leaf: Node


@dataclass(frozen=True)
class _Traced:
    program: Program
    columns: list[_Column]


class _ColumnTracer(RowTracer):
    """Lists the values that become its columns, and does not pin them."""

    def __init__(self, columns: list[_Column], stages: EarlierStages, output: Variable, elements: Any) -> None:
        super().__init__(stages, output, elements)
        self._columns = columns

    def _element(self, x: Variable, index: Index) -> Asking[Node]:
        if self.folder.varies(x):
            return (yield from super()._element(x, index))
        leaf = self.slots.column(dict.__getitem__(self.folder.values, x), index)
        self._columns.append(_Column(x, index, leaf))
        return leaf


class _Recorder(Folder):
    """A folder that lists the nodes that it folds, the values that it pins, and the programs that are traced on it."""

    values: _WatchedValues

    def __init__(self, folder: Folder) -> None:
        vars(self).update(vars(folder.copy()))
        self.values = _WatchedValues(folder.values)
        self._given = folder
        self._folded: list[Apply] = []
        self._pinned: set[Variable] = set()
        self._traced: dict[Hashable, _Traced] = {}

    def fold(self, step: Apply) -> None:
        self._folded.append(step)
        with self.values.noting(None):
            super().fold(step)

    def _learn_varying(self, step: Apply) -> None:
        with self.values.noting(self._pinned):
            super()._learn_varying(step)

    def trace(self, output: Variable, positive: np.ndarray, elements: np.ndarray | None) -> Program:
        columns: list[_Column] = []
        with self.values.noting(self._pinned):
            program = trace(self, output, positive, elements, partial(_ColumnTracer, columns))
        self._traced[_key(output, positive, elements)] = _Traced(program, columns)
        # Arrays that share memory share a slot, so a rule may have made its own column of one that it had pinned.
        pinned = [value for value in map(self.values.get, self._pinned) if isinstance(value, np.ndarray)]
        for x, _, leaf in columns:
            if leaf.op == "data" and any(np.may_share_memory(self.values[x], value) for value in pinned):
                self._pinned.add(x)
        return program

    def replayed(self, folder: Folder) -> tuple[Folder, Trace] | None:
        """This folder and its programs with the data of a new `folder`, or None if they would not be the same."""
        refolded = self._refolded(folder) if self._has_layout_of(folder) else None
        if refolded is None:
            return None
        new, changed = refolded
        if not all(_are_equal(self.values[x], new.values[x]) for x in changed & self._pinned):
            return None
        programs = {}
        for key, traced in self._traced.items():
            programs[key] = _with_columns(traced, new.values, changed)
            if programs[key] is None:
                return None

        def look_up(output: Variable, positive: np.ndarray, elements: np.ndarray | None) -> Program:
            return programs.get(_key(output, positive, elements)) or trace(new, output, positive, elements)

        return new, look_up

    def _has_layout_of(self, folder: Folder) -> bool:
        """Whether `folder` begins as this one did, but for the values of its data."""
        given = self._given
        if folder.shapes != given.shapes or folder.columns.keys() != given.columns.keys():
            return False
        if not _are_equal(folder.sample, given.sample):
            return False
        return all(_are_equal(columns, given.columns[x]) for x, columns in folder.columns.items())

    def _refolded(self, folder: Folder) -> tuple[Folder, set[Variable]] | None:
        """A copy with the data of `folder`, and the variables that those change. None if a shape changes."""
        new = self.copy()
        changed = {x for x, value in folder.values.items() if value is not self._given.values[x]}
        new.values.update(folder.values)
        with np.errstate(all="ignore"):
            for step in self._folded:
                if changed.isdisjoint(step.inputs):
                    continue
                try:
                    new.fold(step)
                except (ValueError, IndexError, AssertionError):  # a new trace will meet it too, and explain it
                    return None
                if any(new.shapes[x] != self.shapes[x] for x in step.outputs):
                    return None
                changed.update(step.outputs)
        return new, changed


def _key(output: Variable, positive: np.ndarray, elements: np.ndarray | None) -> Hashable:
    return output, positive.tobytes(), None if elements is None else elements.tobytes()


def _are_equal(old: Any, new: Any) -> bool:
    """Whether two values are known to be the same, to the bit."""
    if old is new:
        return True
    if not isinstance(old, np.ndarray | np.generic) or not isinstance(new, np.ndarray | np.generic):
        return False
    return old.dtype == new.dtype and old.shape == new.shape and old.tobytes() == new.tobytes()


def _with_columns(traced: _Traced, values: Mapping[Variable, Any], changed: set[Variable]) -> Program | None:
    """The program with the new values in its last stage, or None if one of them needs another leaf."""
    if changed.isdisjoint(column.x for column in traced.columns):
        return traced.program
    *earlier, last = traced.program
    assert isinstance(last, RowStage)
    data: dict[int, np.ndarray] = {}
    for x, index, leaf in traced.columns:
        if x not in changed:
            if leaf.op == "data" and not _fills(data, leaf.slot, last.data[leaf.slot]):
                return None
            continue
        column = take(values[x], index)
        if leaf_for(column, leaf.slot if leaf.op == "data" else 0) is not leaf:
            return None
        if leaf.op == "data" and not _fills(data, leaf.slot, as_column(column)):
            return None
    return (*earlier, replace(last, data=tuple(data.get(slot, old) for slot, old in enumerate(last.data))))


def _fills(data: dict[int, np.ndarray], slot: int, column: np.ndarray) -> bool:
    """Put a column in its slot. The result is False if another that shared the slot is no longer the same."""
    return _are_equal(data.setdefault(slot, column), column)
