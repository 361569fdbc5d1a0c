"""The order of the parameters: the only map between names, labels and positions in the vector."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd

from mapfit.errors import ModelError, listing, name_of, unknown_name

type Coords = Mapping[str, Sequence[Any] | None]

# An index of more labels than this is not worth its memory in a cache.
MOST_KEPT_LABELS = 1000


def axis_values(shape: tuple[int, ...], dims: Sequence[str | None], coords: Coords) -> list[Sequence[Any]]:
    """The coordinate values of each axis, or 0, 1, 2, ... where they would not tell its elements apart."""
    axes: list[Sequence[Any]] = []
    for length, dim in itertools.zip_longest(shape, dims[: len(shape)]):
        values = coords.get(dim) if dim else None
        usable = values is not None and len(values) == length == len(set(map(str, values)))
        axes.append(values if values is not None and usable else range(length))
    return axes


def labels_of(name: str, shape: tuple[int, ...], dims: Sequence[str | None], coords: Coords) -> list[str]:
    """ArviZ's labels for a tensor's elements: ``sigma``, ``beta[x]``, ``B[x, full]``."""
    if not shape:
        return [name]
    return [f"{name}[{', '.join(map(str, at))}]" for at in itertools.product(*axis_values(shape, dims, coords))]


def by_name(values: Any, where: str) -> dict[str, Any]:
    """A dict by name, from a dict or a Series keyed by names or variables. `where` begins the error for any other."""
    if values is None:
        return {}
    if not hasattr(values, "items"):
        raise ModelError(f"{where} must be a dict of values by name, such as {{'sigma': 1.0}}, not {values!r}.")
    return {name_of(key): value for key, value in values.items()}


def index_of(labels: Sequence[str]) -> pd.Index:
    """A new index of these labels. pandas takes a tenth of a small fit's time to make one, so short ones are kept."""
    return _kept_index(tuple(labels)).view() if len(labels) <= MOST_KEPT_LABELS else pd.Index(labels)


_kept_index = lru_cache(maxsize=64)(pd.Index)


@dataclass(frozen=True)
class Layout:
    """The free variables in declaration order, each flattened row by row, on the scale declared."""

    shapes: Mapping[str, tuple[int, ...]]
    dims: Mapping[str, tuple[str | None, ...]]
    coords: Coords

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """For each variable, the positions of its elements, in its own shape."""
        ends = itertools.accumulate(map(math.prod, self.shapes.values()))
        pairs = zip(self.shapes.items(), ends, strict=True)
        return {name: np.arange(end - math.prod(shape), end).reshape(shape) for (name, shape), end in pairs}

    @cached_property
    def size(self) -> int:
        """The length of the parameter vector."""
        return sum(map(math.prod, self.shapes.values()))

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The label of each position, such as ``beta[x]``."""
        per_variable = (labels_of(n, s, self.dims.get(n, ()), self.coords) for n, s in self.shapes.items())
        return tuple(itertools.chain.from_iterable(per_variable))

    @cached_property
    def index(self) -> pd.Index:
        """The labels, for a Series or a DataFrame."""
        return index_of(self.labels)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {label: position for position, label in enumerate(self.labels)}

    def find(self, name: str, where: str) -> np.ndarray:
        """The positions of a variable or a label. `where` says, for the error, who asked."""
        if name in self.columns:
            return self.columns[name]
        if name in self._positions:
            return np.array(self._positions[name])
        raise unknown_name(name, dict.fromkeys([*self.shapes, *self.labels]), where)

    def assign(self, values: Mapping[Any, Any] | None, where: str) -> np.ndarray:
        """A vector with the given values, keyed by variable or by label, and NaN elsewhere."""
        vector = np.full(self.size, np.nan)
        for name, value in by_name(values, where).items():
            columns = self.find(name, where)
            try:
                vector[columns] = np.broadcast_to(np.asarray(value, float), columns.shape)
            except (TypeError, ValueError):
                raise ModelError(
                    f"In {where}, {name!r} needs numbers of shape {columns.shape}, but it was given {value!r}."
                ) from None
            if not np.isfinite(vector[columns]).all():
                raise ModelError(f"In {where}, {name!r} must be finite, but it was given {value!r}.")
        return vector

    def point(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """A vector, or an array of them along its last axis, as a dict by variable."""
        return {name: np.array(vector[..., columns]) for name, columns in self.columns.items()}

    def names(self, positions: np.ndarray | Sequence[int] | slice) -> tuple[str, ...]:
        """The labels at some positions, or where a mask of shape (size,) is true."""
        return tuple(self.labels[position] for position in np.arange(self.size)[positions])

    def mask(self, variables: Iterable[str]) -> np.ndarray:
        """The mask (size,) of the elements of these variables."""
        mask = np.zeros(self.size, bool)
        for name in variables:
            mask[self.columns[name]] = True
        return mask

    def variables(self, mask: np.ndarray) -> list[str]:
        """The variables that have an element in a mask (size,), in the order declared."""
        return [name for name, columns in self.columns.items() if mask[columns].any()]

    def describe(self, theta: np.ndarray, positions: np.ndarray | None = None) -> str:
        """A vector, or its elements at some `positions`, for a message: ``a = 1.5 and b = 2``."""
        chosen = slice(None) if positions is None else positions
        pairs = zip(self.names(chosen), theta[chosen], strict=True)
        return listing(f"{label} = {value:.6g}" for label, value in pairs)
