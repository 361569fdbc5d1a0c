"""The values that the parameters can take, and the range of a traced tensor over them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from scipy import sparse

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import Node
from mapfit.graph.expression.ranges import Range, Ranges
from mapfit.graph.tracing.program import Linear, Program, RowStage, as_matrix
from mapfit.numerics.threads import row_sums


@dataclass(frozen=True, eq=False)
class Space:
    """Bounds on each of p numbers, with the positions of each vector that increases, and of each that adds up to 1."""

    lower: np.ndarray
    upper: np.ndarray
    ordered: tuple[np.ndarray, ...] = ()
    simplexes: tuple[np.ndarray, ...] = ()
    mixtures: tuple["_Mixture", ...] = ()


@dataclass(frozen=True, eq=False)
class _Mixture:
    """Elements that are each a weight times a number in `rest`. The weights are the sum of S @ v over simplexes v.

    `weights` has each S, of shape (elements, length of v), with no negative entry.
    """

    weights: list[sparse.csr_array]
    rest: Range

    def of_linear(self, x: Linear) -> Range:
        """The range of sums of the elements. Each is c'v for some c, so it lies between the least and greatest of c."""
        matrix = sparse.csr_array(as_matrix(x.matrix))
        rising, falling = matrix.maximum(0), matrix.minimum(0)
        lower, upper = np.zeros((2, matrix.shape[0]))
        ends = self.rest.lower, self.rest.upper
        for weights in self.weights:
            low, high = (weights.multiply(np.reshape(end, (-1, 1))).tocsr()[x.columns] for end in ends)
            lower += (rising @ low + falling @ high).min(axis=1).toarray()
            upper += (rising @ high + falling @ low).max(axis=1).toarray()
        return Range(lower, upper)


@np.errstate(all="ignore")
def program_range(program: Program, space: Space) -> tuple[np.ndarray, np.ndarray]:
    """Bounds, each (size,), on a program's elements wherever its checks hold. An operation with no rows has none."""
    sources = [space]
    for stage in program:
        found, mixtures = Range(), tuple[_Mixture, ...]()
        if isinstance(stage, RowStage):
            ranges = _ranges_in(stage, sources)
            found = _stage_range(stage, ranges)
            if stage is not program[-1]:
                mixtures = tuple(_mixtures(stage, ranges, sources))
        lower, upper = np.broadcast_to(found.lower, stage.size), np.broadcast_to(found.upper, stage.size)
        sources.append(Space(lower, upper, mixtures=mixtures))
    return sources[-1].lower, sources[-1].upper


def _ranges_in(stage: RowStage, sources: Sequence[Space]) -> Ranges:
    @cache
    def of_input(slot: int) -> Range:
        x = stage.inputs[slot]
        return _of_linear(x, sources[x.source])

    def of_sum(terms: Sequence[tuple[Node, float]]) -> Range:
        total = sum((of_input(term.slot).scaled(weight) for term, weight in terms), Range(0.0, 0.0))
        inputs = [(stage.inputs[term.slot], weight) for term, weight in terms]
        if len(inputs) < 2 or len({x.source for x, _ in inputs}) > 1:
            return total
        source = sources[inputs[0][0].source]
        read = np.concatenate([x.columns for x, _ in inputs])
        columns = np.unique(read)
        may_cancel = len(columns) < len(read) or source.ordered or source.simplexes
        return total & _of_linear(_added(inputs, columns), source) if may_cancel else total

    return Ranges(stage.data, of_sum, {x: Range(lower, upper) for x, lower, upper in stage.ranges})


def _stage_range(stage: RowStage, ranges: Ranges) -> Range:
    found = ranges.of(stage.expression)
    for condition, _ in stage.checks:
        found &= ranges.given(stage.expression, condition)
    return found


def _mixtures(stage: RowStage, ranges: Ranges, sources: Sequence[Space]) -> Iterator[_Mixture]:
    """Each way to read a stage's elements as a weight from a simplex times the rest."""
    offset, terms = a.terms_of(stage.expression)
    if offset or len(terms) != 1:
        return
    [(term, multiple)] = terms
    for base, power in a.factors_of(term):
        if base.op != "input" or power != 1:
            continue
        x = stage.inputs[base.slot]
        simplexes = sources[x.source].simplexes
        if not simplexes or as_matrix(x.matrix).shape[0] != stage.size or as_matrix(x.matrix).min() < 0:
            continue
        if not np.isin(x.columns, np.concatenate(simplexes)).all():
            continue
        matrix = sparse.csr_array(as_matrix(x.matrix))
        weights = [matrix @ sparse.csr_array(x.columns[:, None] == vector, dtype=float) for vector in simplexes]
        rest = ranges.of(a.product(pair for pair in a.factors_of(term) if pair[0] is not base))
        yield _Mixture(weights, rest.scaled(multiple))


def _over_box(matrix: np.ndarray | sparse.csr_array, lower: np.ndarray, upper: np.ndarray) -> Range:
    """The range of each row of ``matrix @ x``, for x between `lower` and `upper`."""
    if np.isinf(lower).all() and np.isinf(upper).all():
        if row_sums(matrix).all():  # then no row is zero, and a product shows that soonest
            return Range()
        reach = np.where((matrix != 0).sum(axis=1), np.inf, 0.0)
        return Range(-reach, reach).compact()
    rising, falling = matrix * (matrix > 0), -matrix * (matrix < 0)

    def greatest(high: np.ndarray, low: np.ndarray) -> np.ndarray:
        finite = partial(np.nan_to_num, posinf=0.0, neginf=0.0)
        unbounded = rising @ np.isinf(high) + falling @ np.isinf(low) > 0
        return np.where(unbounded, np.inf, rising @ finite(high) - falling @ finite(low))

    return Range(-greatest(-lower, -upper), greatest(upper, lower)).compact()


def _added(inputs: Sequence[tuple[Linear, float]], columns: np.ndarray) -> Linear:
    """A weighted sum of inputs from one source, as one input that reads the sorted `columns`."""
    size = max(as_matrix(x.matrix).shape[0] for x, _ in inputs)
    total = sparse.csr_array((size, len(columns)))
    for x, weight in inputs:
        own = sparse.csr_array(as_matrix(x.matrix))
        places = np.searchsorted(columns, x.columns)[own.indices]
        placed = sparse.csr_array((weight * own.data, places, own.indptr), (own.shape[0], len(columns)))
        total += placed if own.shape[0] == size else placed[np.zeros(size, int)]
    return Linear(inputs[0][0].source, columns, total)


def _of_linear(x: Linear, space: Space) -> Range:
    """The range of an input. It is narrower if it reads only one simplex, or only one ordered vector.

    On a simplex, c'v lies between the least and the greatest of c. For an ordered v it is a sum over the first element
    and the steps v[i] - v[i - 1] >= 0, each times the sum of c from there on.
    """
    found = _over_box(as_matrix(x.matrix), space.lower[x.columns], space.upper[x.columns])

    def coefficients(vectors: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for vector in vectors:
            if len(x.columns) <= len(vector) and np.isin(x.columns, vector).all():
                yield vector, as_matrix(x.matrix) @ (x.columns[:, None] == vector).astype(float)

    for mixture in space.mixtures:
        found &= mixture.of_linear(x)
    for _, weights in coefficients(space.simplexes):
        found &= Range(weights.min(axis=1), weights.max(axis=1))
    for vector, weights in coefficients(space.ordered):
        lower, upper = np.zeros(len(vector)), np.full(len(vector), np.inf)
        lower[0], upper[0] = space.lower[vector[0]], space.upper[vector[0]]
        found &= _over_box(np.cumsum(weights[:, ::-1], axis=1)[:, ::-1], lower, upper)
    return found.compact()
