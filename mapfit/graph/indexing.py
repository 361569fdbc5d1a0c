"""Indexing by integers: where its axes go, and a batch of it as one operation, which PyTensor would loop over."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    indices_from_subtensor,
)

READS = (Subtensor, AdvancedSubtensor)
UPDATES = (IncSubtensor, AdvancedIncSubtensor)


class Indexing(NamedTuple):
    """The integer `keys` and the `slices` that index a tensor, each by its axis. Other axes are taken whole."""

    keys: dict[int, Variable]
    slices: dict[int, slice]

    @property
    def first(self) -> int:
        """Where the axes of the keys begin in the result. NumPy puts them in front if a slice parts the keys."""
        axes = list(self.keys)
        return axes[0] if axes and axes[-1] - axes[0] < len(axes) else 0

    @property
    def bounds(self) -> list[Variable]:
        """The starts, stops and steps of the slices."""
        return [x for part in self.slices.values() for x in (part.start, part.stop, part.step) if x is not None]

    def slice_of(self, axis: int, read: Callable[[Variable], Any]) -> slice:
        """The slice of an axis, with each of its bounds passed through `read`."""
        part = self.slices.get(axis, slice(None))
        return slice(*(x if x is None else read(x) for x in (part.start, part.stop, part.step)))


def indexing_of(op: Op, inputs: Sequence[Variable]) -> Indexing | None:
    """How an Op reads or updates its first input. None if it does neither, or does so through a mask."""
    if not isinstance(op, (*READS, *UPDATES)):
        return None
    indices = inputs[2:] if isinstance(op, UPDATES) else inputs[1:]
    if any(x.dtype == "bool" for x in indices):
        return None
    entries = dict(enumerate(indices_from_subtensor(indices, op.idx_list)))
    slices = {axis: entry for axis, entry in entries.items() if isinstance(entry, slice)}
    return Indexing({axis: entry for axis, entry in entries.items() if axis not in slices}, slices)


def indexed_at_once(step: Apply, inputs: list[Variable]) -> Variable | None:
    """The output of a Blockwise node that indexes, on these `inputs`. None unless its slices are the same for all."""
    op, batch = step.op.core_op, step.op.batch_ndim(step)
    indexing = indexing_of(op, inputs)
    if indexing is None or not all(all(x.type.broadcastable) for x in indexing.bounds):
        return None
    if isinstance(op, READS):
        return _picked(inputs[0], indexing, batch)
    base, values = inputs[:2]
    widest = [min(inputs, key=lambda x: x.type.broadcastable[axis]) for axis in range(batch)]
    shape = (*(x.shape[axis] for axis, x in enumerate(widest)), *tuple(base.shape)[batch:])
    flat = pt.broadcast_to(base, shape).ravel()
    places = _picked(pt.arange(flat.size).reshape(shape), indexing, batch)
    values = pt.broadcast_to(_padded(values, batch, places.ndim), tuple(places.shape))
    updated = pt.inc_subtensor(
        flat[places.ravel()],
        values.ravel(),
        set_instead_of_inc=op.set_instead_of_inc,
        ignore_duplicates=getattr(op, "ignore_duplicates", False),
    )
    return updated.reshape(shape)


def _padded(x: Variable, batch: int, ndim: int) -> Variable:
    """`x` with `ndim` axes. Those that it gains follow the batch's, as broadcasting within each member has it."""
    return pt.expand_dims(x, tuple(range(batch, batch + ndim - x.ndim)))


def _picked(x: Variable, indexing: Indexing, batch: int) -> Variable:
    """Each member of a batch, along the first `batch` axes of `x`, indexed by its own keys."""
    x = x[(..., *(indexing.slice_of(axis, pt.squeeze) for axis in range(x.ndim - batch)))]
    if not indexing.keys:
        return x
    ndim = max(key.ndim for key in indexing.keys.values())
    keys = [_padded(key, batch, ndim) for key in indexing.keys.values()]
    x = pt.moveaxis(x, [batch + axis for axis in indexing.keys], range(batch, batch + len(keys)))
    shared = [axis for axis in range(batch) if x.type.broadcastable[axis]]
    members = [
        pt.expand_dims(pt.arange(x.shape[axis]), [other for other in range(ndim) if other != axis])
        for axis in range(batch)
        if axis not in shared
    ]
    picked = x.squeeze(shared)[*members, *keys]
    return pt.moveaxis(picked, range(batch, ndim), range(batch + indexing.first, ndim + indexing.first))
