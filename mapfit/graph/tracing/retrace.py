"""Traces a graph once for many data sets, and gives each the program that a trace of its own would have given.

A trace depends on data in two ways. Most values are handed to an Op unread, or only fill a slot, of which the
expression knows little: of a column that it is one number, or its sign, or that it is finite, and of a design matrix
its shape. Any other value that is read at all, as an index is, is *pinned*. The program serves for new data if every
shape and every pinned value is as it was, and the same is known of every slot.

A `Retracer` serves the refits and predictions of one fit. A `Template` serves all the models of one form.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.shape import Shape, Shape_i

from mapfit.compat.pytensor import scan_layout
from mapfit.graph.expression.node import Node
from mapfit.graph.tracing.folding import Folder
from mapfit.graph.tracing.program import Address, OpStage, Program, RowStage
from mapfit.graph.tracing.slots import Asking, Index, as_column, as_design, is_finite_design, leaf_for, take
from mapfit.graph.tracing.trace import EarlierStages, RowTracer, trace

# A record keeps all that was folded. With more elements than this, that memory is worth more than the time saved.
LARGEST_RECORD = 2_000_000
# A pinned value of up to this many elements is a shape or a setting, and no column of data.
MOST_PINNED = 4
# Indices and masks that place the parameters, as in a triangle or a pattern of loadings, have up to this many.
MOST_PINNED_INDICES = 4_096


class Trace(Protocol):
    """`trace` with its folder given."""

    def __call__(
        self, output: Variable, positive: np.ndarray, elements: np.ndarray | None, joined: bool = False
    ) -> Program:
        """The program."""


class Template:
    """Keeps a record with its data taken out, which may therefore last as long as the graphs do.

    Recording slows a trace, and is wasted on a form that is fitted once or never on like data. So it is done at the
    2nd, 4th, 8th, ... trace since the record last served.
    """

    def __init__(self) -> None:
        self._record: _Record | None = None
        self._traces = 0

    def run[Result](self, folder: Folder, work: Callable[[Folder, Trace], Result]) -> Result:
        """``work(folder, partial(trace, folder))``, for a new `folder` of this template's graphs."""
        known = self._record
        record = known and known.on(folder)
        if record:
            self._traces = 0
            return work(record.folder, record.trace)
        self._traces += 1
        if self._traces == 1 or self._traces.bit_count() > 1:
            return work(folder, partial(trace, folder))
        result, record = _recorded(folder, work)
        if record:
            self._record = record.without_data()
        return result


class Retracer:
    """Keeps the record of the last data set that had to be traced. Threads may share it, as a record never changes."""

    def __init__(self) -> None:
        self._subject_and_record: tuple[object, _Record | None] = (None, None)

    def run[Result](self, subject: object, folder: Folder, work: Callable[[Folder, Trace], Result]) -> Result:
        """``work(folder, partial(trace, folder))``, for a new `folder` whose arrays will never change.

        `subject` is the graph, or the owner of the graphs, that the work traces.
        """
        recorded_for, known = self._subject_and_record
        record = known.on(folder) if known and recorded_for is subject else None
        if record:
            return work(record.folder, record.trace)
        result, record = _recorded(folder, work)
        if record:
            self._subject_and_record = subject, record
        return result


def _recorded[Result](folder: Folder, work: Callable[[Folder, Trace], Result]) -> tuple[Result, "_Record | None"]:
    """The result of some work, and its record if that is small enough to keep."""
    recorder = _Recorder(folder)
    result = work(recorder, recorder.trace)
    is_small = sum(math.prod(recorder.shapes[x]) for x in recorder.values) <= LARGEST_RECORD
    return result, recorder.record() if is_small else None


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
    """A stage has `leaf` for the elements of `x` at `index`."""

    x: Variable
    index: Index  # type: ignore[assignment]
    leaf: Node

    def filled(self, value: Any) -> np.ndarray | None:
        """What its slot holds for a new value, or None if that needs another leaf."""
        column = take(value, self.index)
        if self.leaf.op != "data":
            return column if leaf_for(column, 0) is self.leaf else None
        return as_column(column) if leaf_for(column, self.leaf.slot) is self.leaf else None


class _Design(NamedTuple):
    """The input `leaf` has for its matrix what `line` picks from `x`, which has this `shape`."""

    x: Variable
    line: Callable[[Any], np.ndarray]
    leaf: Node
    shape: tuple[int, ...]

    def filled(self, value: Any) -> np.ndarray | None:
        """As for a `_Column`."""
        matrix = as_design(self.line(value))
        return np.atleast_2d(matrix) if matrix.shape == self.shape and is_finite_design(matrix) else None


type _Filling = _Column | _Design


@dataclass(frozen=True)
class _Traced:
    stages: Program
    fillings: list[list[_Filling]]  # for each stage


class _ListingTracer(RowTracer):
    """Lists the values that only fill its slots, and does not pin them."""

    def __init__(self, fillings: list[_Filling], stages: EarlierStages, output: Variable, elements: Any) -> None:
        super().__init__(stages, output, elements)
        self._fillings = fillings

    def design(self, x: Variable, line: Callable[[Any], np.ndarray], source: int, columns: np.ndarray) -> Node:
        weights = line(dict.__getitem__(self.folder.values, x))
        leaf = self.slots.weighted_sum(source, columns, weights)
        if columns.ndim > 1 or leaf.op != "input":  # the weights were scattered, or some are not finite
            return super().design(x, line, source, columns)
        self._fillings.append(_Design(x, line, leaf, weights.shape))
        return leaf

    def _element(self, x: Variable, index: Index) -> Asking[Node]:
        if self.folder.varies(x):
            return (yield from super()._element(x, index))
        leaf = self.slots.column(dict.__getitem__(self.folder.values, x), index)
        self._fillings.append(_Column(x, index, leaf))
        return leaf


class _ListingStages(EarlierStages):
    """Keeps the `fillings` of each row stage."""

    def __init__(self, fillings: dict[object, list[_Filling]], folder: Folder, positive: np.ndarray) -> None:
        super().__init__(folder, positive)
        self._fillings = fillings

    def row_stage(self, x: Variable, elements: np.ndarray | None = None) -> RowStage:
        mine: list[_Filling] = []
        stage = _ListingTracer(mine, self, x, elements).stage()
        self._fillings[stage] = mine
        return stage

    def operand(self, x: Variable) -> Any:
        return dict.__getitem__(self.folder.values, x)

    def constant_value(self, address: Address) -> np.ndarray | None:
        value = super().constant_value(address)
        if value is not None:
            for filling in self._fillings[self.done[address.source - 1]]:
                self.folder.values.get(filling.x)  # which pins it
        return value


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
        if type(step.op) not in (Shape, Shape_i):  # no shape may change
            self._folded.append(step)
        with self.values.noting(None):
            super().fold(step)

    def _learn_varying(self, step: Apply) -> None:
        with self.values.noting(self._pinned):
            super()._learn_varying(step)

    def _scan_shapes(self, step: Apply) -> list[tuple[int, ...]]:
        """If all its series are of single numbers, only the counts among a Scan's inputs decide its shapes."""
        layout = scan_layout(step.op)
        n_states = len(layout.reads)
        lengths = step.inputs[1 + layout.n_sequences + n_states :][: layout.n_series]
        if any(x.ndim > 1 for x in step.outputs[n_states:]) or layout.n_carried or any(map(self.varies, lengths)):
            return super()._scan_shapes(step)
        self._pinned.update(lengths)
        samples = self._samples.copy()  # new ones would hold the data, and spare a later reader from pinning them
        with self.values.noting(None):
            shapes = super()._scan_shapes(step)
        self._samples = samples
        return shapes

    def trace(
        self, output: Variable, positive: np.ndarray, elements: np.ndarray | None, joined: bool = False
    ) -> Program:
        fillings: dict[object, list[_Filling]] = {}
        with self.values.noting(self._pinned):
            program = trace(self, output, positive, elements, joined, partial(_ListingStages, fillings))
        self._traced[_key(output, positive, elements, joined)] = _Traced(
            program, [fillings.get(stage, []) for stage in program]
        )
        # Arrays that share memory share a slot, so a rule may have made its own leaf of one that it had pinned.
        pinned = [value for value in map(self.values.get, self._pinned) if isinstance(value, np.ndarray)]
        for x, _, leaf, *_ in chain(*fillings.values()):
            if leaf.op != "constant" and any(np.may_share_memory(self.values[x], value) for value in pinned):
                self._pinned.add(x)
        return program

    def record(self) -> "_Record":
        """What has been folded and traced so far."""
        return _Record(self.copy(), self._given, tuple(self._folded), frozenset(self._pinned), dict(self._traced))


@dataclass(frozen=True, eq=False)
class _Record:
    """`folder` began as `given`, and then folded the nodes `folded`. The programs `traced` read the values `pinned`."""

    folder: Folder
    given: Folder
    folded: tuple[Apply, ...]
    pinned: frozenset[Variable]
    traced: Mapping[Hashable, _Traced]

    def trace(
        self, output: Variable, positive: np.ndarray, elements: np.ndarray | None, joined: bool = False
    ) -> Program:
        traced = self.traced.get(_key(output, positive, elements, joined))
        return trace(self.folder, output, positive, elements, joined) if traced is None else traced.stages

    def on(self, given: Folder) -> "_Record | None":
        """The record for the data of a new folder, or None if its programs would not be the same."""
        refolded = self._refolded(given) if self._has_layout_of(given) else None
        if refolded is None:
            return None
        folder, changed = refolded
        if not all(_are_equal(self.folder.values[x], folder.values[x]) for x in changed & self.pinned):
            return None
        programs = {}
        for key, traced in self.traced.items():
            program = _refilled(traced, folder.values, changed)
            if program is None:
                return None
            programs[key] = _Traced(program, traced.fillings)
        return _Record(folder, given, self.folded, self.pinned, programs)

    def without_data(self) -> "_Record | None":
        """A record in which all the data count as changed, or None if a program has pinned more than a few."""
        of_data = set(self.given.values)
        for step in self.folded:
            if not of_data.isdisjoint(step.inputs):
                of_data.update(step.outputs)
        for value in (np.asarray(self.folder.values[x]) for x in of_data & self.pinned):
            if value.size > (MOST_PINNED_INDICES if value.dtype.kind in "biu" else MOST_PINNED):
                return None
        folder, given = self.folder.copy(), self.given.copy()
        folder.values.update({x: deepcopy(folder.values[x]) if x in self.pinned else None for x in of_data})
        given.values = dict.fromkeys(given.values)
        programs = {}
        for key, traced in self.traced.items():
            stages: list[RowStage | OpStage] = []
            for stage, fillings in zip(traced.stages, traced.fillings, strict=True):
                if isinstance(stage, OpStage):
                    stages.append(_with_operands(stage, folder.values))
                else:
                    stages.append(_with_arrays(stage, {x.leaf: None for x in fillings if x.x in of_data}))
            programs[key] = _Traced(tuple(stages), traced.fillings)
        return replace(self, folder=folder, given=given, traced=programs)

    def _has_layout_of(self, folder: Folder) -> bool:
        """Whether `folder` begins as this one did, but for the values of its data."""
        given = self.given
        if folder.shapes != given.shapes or folder.columns.keys() != given.columns.keys():
            return False
        if not _are_equal(folder.sample, given.sample):
            return False
        return all(_are_equal(columns, given.columns[x]) for x, columns in folder.columns.items())

    def _refolded(self, given: Folder) -> tuple[Folder, set[Variable]] | None:
        """A copy of `folder` with the data of `given`, and the variables that those change. None if a shape changes."""
        new = self.folder.copy()
        changed = {x for x, value in given.values.items() if value is not self.given.values[x]}
        new.values.update(given.values)
        with np.errstate(all="ignore"):
            for step in self.folded:
                if changed.isdisjoint(step.inputs):
                    continue
                try:
                    new.fold(step)
                except (ValueError, IndexError, AssertionError):  # a new trace will meet it too, and explain it
                    return None
                if any(new.shapes[x] != self.folder.shapes[x] for x in step.outputs):
                    return None
                changed.update(step.outputs)
        return new, changed


def _key(output: Variable, positive: np.ndarray, elements: np.ndarray | None, joined: bool) -> Hashable:
    return output, positive.tobytes(), None if elements is None else elements.tobytes(), joined


def _are_equal(old: Any, new: Any) -> bool:
    """Whether two values are known to be the same, to the bit."""
    if old is new:
        return True
    if not isinstance(old, np.ndarray | np.generic) or not isinstance(new, np.ndarray | np.generic):
        return False
    return old.dtype == new.dtype and old.shape == new.shape and old.tobytes() == new.tobytes()


def _refilled(traced: _Traced, values: Mapping[Variable, Any], changed: set[Variable]) -> Program | None:
    """The program with the new values, or None if they do not fit its slots."""
    stages = []
    new: RowStage | OpStage | None
    for stage, fillings in zip(traced.stages, traced.fillings, strict=True):
        if isinstance(stage, OpStage):
            new = stage if changed.isdisjoint(stage.step.inputs) else _with_operands(stage, values)
        else:
            new = _refilled_rows(stage, fillings, values, changed)
        if new is None:
            return None
        stages.append(new)
    return tuple(stages)


def _refilled_rows(
    stage: RowStage, fillings: list[_Filling], values: Mapping[Variable, Any], changed: set[Variable]
) -> RowStage | None:
    if changed.isdisjoint(filling.x for filling in fillings):
        return stage
    arrays: dict[Node, Any] = {}
    for filling in fillings:
        leaf = filling.leaf
        if filling.x in changed:
            array = filling.filled(values[filling.x])
            if array is None:
                return None
        elif leaf.op != "constant":
            array = stage.data[leaf.slot] if leaf.op == "data" else stage.inputs[leaf.slot].matrix
        # Values that shared a slot must still be the same.
        if leaf.op != "constant" and not _are_equal(arrays.setdefault(leaf, array), array):
            return None
    return _with_arrays(stage, arrays)


def _with_operands(stage: OpStage, values: Mapping[Variable, Any]) -> OpStage:
    pairs = zip(stage.inputs, stage.step.inputs, strict=True)
    return replace(stage, inputs=tuple(old if isinstance(old, Address) else values[x] for old, x in pairs))


def _with_arrays(stage: RowStage, arrays: Mapping[Node, Any]) -> RowStage:
    """The stage with these columns and matrices in its slots."""
    data, inputs = list(stage.data), list(stage.inputs)
    for leaf, array in arrays.items():
        if leaf.op == "data":
            data[leaf.slot] = array
        elif leaf.op == "input" and array is not inputs[leaf.slot].matrix:
            inputs[leaf.slot] = replace(inputs[leaf.slot], matrix=array)
    return replace(stage, data=tuple(data), inputs=tuple(inputs))
