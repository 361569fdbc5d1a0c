"""The terms of a model with its discrete variables summed out.

Each element of a term depends on a few elements of those variables, and is a table over their values. Elements and
rows of data that are linked through such tables form a unit, such as a site with its visits. Units are independent, and
each has one log-likelihood: the logarithm of the sum, over its variables' values, of its joint density.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph.basic import Variable
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from mapfit.errors import ModelError, listing
from mapfit.graph.backends.tensor_ops import PASS_THROUGH
from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.graph.tracing.folding import Folder, reduced_axes
from mapfit.graph.tracing.log_sum import LogSum
from mapfit.graph.tracing.settings import ShapeVaries, at_settings
from mapfit.model.dependence import Pattern, TooDense, colours_of, dependence, incidence
from mapfit.model.discrete_ranges import FIRST_REACH, Range, range_of
from mapfit.model.responses import imputed_response
from mapfit.model.rows import RowMap, TermShape, map_rows
from mapfit.model.usage import OpClass, class_of, sources
from mapfit.numerics.sum_product import Factors, SumProduct, TooManyCells, joined, padded_rows, plan_sum

if TYPE_CHECKING:
    from mapfit.model.problem import BoundTerm, Problem

# The tables have at most this many entries, and their elimination as many cells. A derivative of each in ten
# parameters then takes 800 MB.
MOST_ENTRIES = 10_000_000


class TooLarge(ModelError):
    """The sum over the discrete variables would take more than `MOST_ENTRIES`."""


@dataclass(frozen=True, eq=False)
class Summation:
    """A problem's `terms` and `rows` with its discrete variables summed out, and what their distribution comes from.

    The elements of the variables are numbered one after another, in the order of `shapes`. `plan` sums over the levels
    of each, which count from its least value in `range`, and takes the values of the graphs `tables`, which are
    laid out as `factors` says.
    """

    terms: tuple["BoundTerm", ...]
    rows: RowMap
    shapes: dict[str, tuple[int, ...]]
    range: Range
    plan: SumProduct
    tables: tuple[Variable, ...]
    factors: Factors

    def by_variable(self, elements: np.ndarray) -> dict[str, np.ndarray]:
        """An array whose last axis has the elements of all the variables, by name and in each one's shape."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        parts = zip(self.shapes.items(), np.split(elements, ends[:-1], axis=-1), strict=True)
        return {name: part.reshape((*elements.shape[:-1], *shape)) for (name, shape), part in parts}


class _Piece(NamedTuple):
    """A term under the sum. `rows` has the row of the data for each of its elements that count, if it has rows."""

    term: "BoundTerm"
    graph: Variable
    pattern: Pattern
    rows: np.ndarray | None


def summation_of(
    problem: "Problem", folder: Folder, terms: Sequence["BoundTerm"], shapes: Sequence[TermShape]
) -> Summation:
    """Sum the problem's discrete variables out of `terms`, of which those that are likelihood have these `shapes`."""
    variables = {p.name: p.value for p in problem.structure.parameters_named(problem.summed)}
    free = [p.value for p in problem.structure.parameters if p.name not in problem.discrete]
    values = list(variables.values())
    priors = {term.name: term.graph for term in terms if term.role == "prior"}
    start = _centres(problem, terms)
    ranges = [range_of(x, priors[name], start, free, problem.reach) for name, x in variables.items()]
    whole = Range(*map(np.concatenate, zip(*ranges, strict=True)))
    levels = whole.greatest - whole.least + 1

    touched = [x for x in terms if not sources([x.graph]).isdisjoint(values)]
    _check_roles(problem, touched)
    shapes = _with_imputed_rows_shared(problem, shapes, touched)
    data_rows = map_rows(shapes)
    inside = _with_those_that_share_rows(terms, touched, data_rows)
    with _refusals(list(variables)):
        pieces = _pieces(folder, inside, data_rows, values, free)
        variable_units, row_units, n_units = _units(pieces, len(levels), data_rows.total)
        tables, factors = [], []
        size = 0
        for piece in pieces:
            table, count, strides = _tabulated(folder, piece.graph, piece.pattern, values, whole, free, size)
            tables.append((table if piece.term.elements is None else table[:, piece.term.elements]).ravel())
            factors.append(_factors(piece.pattern, strides, size, _units_of(piece, variable_units, row_units)))
            size += count * piece.pattern.shape[0]
        plan = plan_sum(levels, joined(factors), size, n_units, MOST_ENTRIES)

    outside = [term for term in terms if term not in inside]
    has_data = np.zeros(n_units, bool)
    for piece, factor in zip(pieces, factors, strict=True):
        has_data[factor.units] |= piece.term.role == "likelihood"
    # The sum takes the name and the role of a response, or failing that of a Potential, or of a prior.
    potentials = {x.name for x in shapes if x.is_potential}
    first = min(inside, key=lambda x: (x.role != "likelihood", x.name in variables, x.name in potentials))
    keeps_all = has_data.all() or not has_data.any()
    summed = replace(first, graph=LogSum(plan)(*tables), elements=None if keeps_all else np.flatnonzero(has_data))
    if not has_data.any():
        rows = data_rows
    elif has_data.sum() == 1 and (row_units >= 0).sum() > 1:
        # A Potential beside a response, as for the moves of a chain, adds no observations.
        counted = [x for x in shapes if not x.is_potential or x.name in (first.name, *(t.name for t in outside))]
        rows = replace(map_rows(counted), joined_by=listing(map(repr, variables)))
    else:
        rows = _rows_of_units(first.name, has_data, row_units, data_rows, shapes, outside)
    variable_shapes = {name: folder.shapes[x] for name, x in variables.items()}
    return Summation((*outside, summed), rows, variable_shapes, whole, plan, tuple(tables), joined(factors))


def _centres(problem: "Problem", terms: Sequence["BoundTerm"]) -> dict[Variable, Any]:
    """The start, with the discrete values around which sums that have no bound are taken.

    PyMC starts a count at its mean, which a vague prior or a chain of growth puts far beyond the data. The counts are
    then limited to the size of the largest response, if that makes them more probable.
    """
    start = problem.joint.inputs_at(problem.joint.start, problem.discrete_starts)
    responses = problem.evaluate_at(list(problem.structure.responses.values()))
    largest = max((np.nanmax(np.abs(y.astype(float))) for y in responses), default=np.inf)
    variables = [p.value for p in problem.structure.parameters_named(problem.summed)]
    if not any((start[x] > largest + FIRST_REACH).any() for x in variables):
        return start
    limited = start | {x: np.minimum(start[x], math.ceil(largest)) for x in variables}
    with np.errstate(all="ignore"):
        before, after = (sum(np.nansum(x.value(term.graph)) for term in terms) for x in map(Folder, (start, limited)))
    return limited if after > before else start


def with_tables_for(problem: "Problem", folder: Folder, graph: Variable) -> tuple[SumProduct, list[Variable]]:
    """A plan for the problem's sum as one unit, with more tables after its own, and the graphs of those.

    They hold the elements of `graph` at each setting, or if it has one element, the parts that add up to it.
    """
    summation = problem.summation
    variables = [p.value for p in problem.structure.parameters_named(problem.summed)]
    free = [p.value for p in problem.structure.parameters if p.name not in problem.discrete]
    parts = _summands(graph) if math.prod(folder.shapes[graph]) == 1 else [graph]
    factors = [summation.factors._replace(units=np.zeros_like(summation.factors.units))]
    size = summation.plan.size
    tables = []
    with _refusals(list(problem.summed)):
        for part, pattern in zip(parts, dependence(folder, parts, variables, free, MOST_ENTRIES), strict=True):
            table, count, strides = _tabulated(folder, part, pattern, variables, summation.range, free, size)
            tables.append(table.ravel().astype("float64"))
            factors.append(_factors(pattern, strides, size, np.zeros(pattern.shape[0], np.intp)))
            size += count * pattern.shape[0]
        return plan_sum(summation.plan.levels, joined(factors), size, 1, MOST_ENTRIES), tables


def _check_roles(problem: "Problem", touched: Sequence["BoundTerm"]) -> None:
    """Refuse a prior or a penalty under the sum, where it could not be told from the likelihood."""
    latent = {*problem.summed, *problem.random, *problem.effects_as_parameters}
    if len(latent) == len(problem.summed) and all(term.role == "prior" for term in touched):
        return  # the whole sum is a prior, such as a spike and slab
    for term in touched:
        if term.role != "likelihood" and term.name not in latent:
            raise ModelError(
                f"The {term.role} {term.name!r} depends on a discrete variable that is summed out, so it cannot be "
                "kept apart from the likelihood. Name it in random= if it is latent too, or leave it out of penalties=."
            )


def _with_imputed_rows_shared(
    problem: "Problem", shapes: Sequence[TermShape], touched: Sequence["BoundTerm"]
) -> list[TermShape]:
    """A predictor with missing values has the same rows as a response of its length that uses them."""
    predictors = {imputed_response(name, problem.structure) for name in problem.summed}
    users = predictors | {term.name for term in touched}
    keys = {x.shape[:1]: x.dim or x.name for x in shapes if x.name in predictors}
    return [replace(x, dim=keys[x.shape[:1]]) if x.name in users and x.shape[:1] in keys else x for x in shapes]


def _with_those_that_share_rows(
    terms: Sequence["BoundTerm"], touched: Sequence["BoundTerm"], rows: RowMap
) -> list["BoundTerm"]:
    firsts = {rows.terms[x.name].first for x in touched if x.role == "likelihood"} - {None}
    return [x for x in terms if x in touched or (x.role == "likelihood" and rows.terms[x.name].first in firsts)]


def _pieces(
    folder: Folder, terms: Sequence["BoundTerm"], rows: RowMap, variables: list[Variable], free: list[Variable]
) -> list[_Piece]:
    parts: list[tuple[BoundTerm, Variable, np.ndarray | None]] = []
    for term in terms:
        if term.role == "likelihood" and rows.terms[term.name].first is not None:
            parts.append((term, term.graph, rows.terms[term.name].rows))
        else:
            parts += [(term, graph, None) for graph in _summands(term.graph)]
    patterns = dependence(folder, [graph for _, graph, _ in parts], variables, free, MOST_ENTRIES)
    pieces = [
        _Piece(term, graph, pattern if term.elements is None else pattern[term.elements], term_rows)
        for (term, graph, term_rows), pattern in zip(parts, patterns, strict=True)
    ]
    return [part for piece in pieces for part in _narrowed(folder, piece, variables, free)]


def _narrowed(folder: Folder, piece: _Piece, variables: list[Variable], free: list[Variable]) -> list[_Piece]:
    """The summands of a piece's elements if they read fewer variables, as the steps of each subject's chain do."""
    widest = np.diff(piece.pattern.indptr).max(initial=0)
    if widest < 2 or piece.term.elements is not None:
        return [piece]
    graphs = _summands_by_element(folder, piece.graph)
    patterns = dependence(folder, graphs, variables, free, MOST_ENTRIES)
    if max(np.diff(x.indptr).max(initial=0) for x in patterns) >= widest:
        return [piece]
    return [
        _Piece(piece.term, graph, x, None if piece.rows is None else piece.rows.repeat(x.shape[0] // len(piece.rows)))
        for graph, x in zip(graphs, patterns, strict=True)
    ]


def _summands_by_element(folder: Folder, graph: Variable) -> list[Variable]:
    """Tensors whose first axes are those of `graph`, and whose sums over any other axes add up to it."""
    step = graph.owner
    if step is None:
        return [graph]
    if isinstance(step.op, PASS_THROUGH) or isinstance(scalar_op_of(step.op), ps.Identity):
        return _summands_by_element(folder, step.inputs[0])
    if isinstance(step.op, pt.math.Sum):
        axes = reduced_axes(step)
        return [pt.moveaxis(step.inputs[0], axes, range(graph.ndim, graph.ndim + len(axes)))]
    if class_of(step) is OpClass.ADD:
        shape, parts = folder.shapes[graph], []
        for x in step.inputs:
            parts += _summands_by_element(folder, x) if folder.shapes[x] == shape else [x + np.zeros(shape)]
        return parts
    return [graph]


def _summands(graph: Variable) -> list[Variable]:
    """Tensors whose elements add up to those of `graph`, and each of which may depend on fewer variables."""
    step = graph.owner
    if step is None:
        return [graph]
    if isinstance(step.op, (pt.math.Sum, *PASS_THROUGH)) or isinstance(scalar_op_of(step.op), ps.Identity):
        return _summands(step.inputs[0])
    operation = class_of(step) if graph.ndim == 0 else None
    if operation is OpClass.ADD:
        return [part for x in step.inputs for part in _summands(x)]
    if operation is OpClass.SUBTRACT:
        return _summands(step.inputs[0]) + [-part for part in _summands(step.inputs[1])]
    if operation is OpClass.NEGATE:
        return [-part for part in _summands(step.inputs[0])]
    if operation is OpClass.CAST and graph.dtype == "float64":
        return _summands(step.inputs[0])
    if operation is OpClass.DIVIDE:
        return [part / step.inputs[1] for part in _summands(step.inputs[0])]
    if operation is OpClass.MULTIPLY:
        *factors, longest = sorted(step.inputs, key=lambda x: max(part.ndim for part in _summands(x)))
        return [pt.mul(part, *factors) for part in _summands(longest)]
    return [graph]


def _units(pieces: Sequence[_Piece], n_variables: int, n_rows: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The unit of each variable and of each row, or -1 for a row outside the sum, and the number of units.

    They are numbered in the order of their first rows, so that they keep the rows' order if each has one.
    """
    links = []
    inside = np.zeros(n_rows + n_variables, bool)
    inside[n_rows:] = True
    for piece in pieces:
        count = piece.pattern.shape[0]
        rows = np.zeros(0, int) if piece.rows is None else piece.rows
        inside[rows] = True
        links.append(sparse.hstack([incidence(np.arange(len(rows)), rows, (count, n_rows)), piece.pattern]))
    holds = sparse.vstack(links, "csr")
    labels = connected_components(holds.T @ holds, directed=False)[1]
    _, firsts, codes = np.unique(labels[inside], return_index=True, return_inverse=True)
    units = np.full(len(labels), -1)
    units[inside] = np.argsort(np.argsort(firsts))[codes]
    return units[n_rows:], units[:n_rows], len(firsts)


def _settings(pattern: Pattern, levels: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """K settings of all the levels, (K, variables), among which each element of a term meets all those of its own.

    Variables that no element shares can run through their levels together, so they get one colour, and the settings
    are the combinations of the colours' levels. The second result has each variable's step in the settings' number.
    """
    if (pattern @ np.log(levels)).max(initial=0.0) > math.log(most):
        raise TooDense
    colours = colours_of(pattern)
    used = np.unique(pattern.indices)
    lengths = np.ones(colours.max() + 1, np.intp)
    np.maximum.at(lengths, colours[used], levels[used])
    count = math.prod(lengths.tolist())
    if count * max(pattern.shape[0], len(used)) > most:
        raise TooDense
    strides = (np.cumprod(lengths) // lengths)[colours]
    return np.minimum(np.arange(count)[:, None] // strides % lengths[colours], levels - 1), strides


def _tabulated(
    folder: Folder,
    graph: Variable,
    pattern: Pattern,
    variables: Collection[Variable],
    span: Range,
    free: list[Variable],
    taken: int,
) -> tuple[Variable, int, np.ndarray]:
    """The graph at each of K `_settings`, (K, elements); K; and the strides. `taken` entries are in use already."""
    settings, strides = _settings(pattern, span.greatest - span.least + 1, MOST_ENTRIES - taken)
    ends = np.cumsum([math.prod(folder.shapes[x]) for x in variables])
    values = np.split(span.least + settings, ends[:-1], axis=1)
    stacks = {x: part.reshape(-1, *folder.shapes[x]) for x, part in zip(variables, values, strict=True)}
    return at_settings(folder, graph, stacks, free).reshape((len(settings), -1)), len(settings), strides


def _factors(pattern: Pattern, strides: np.ndarray, first: int, units: np.ndarray) -> Factors:
    """A table for each element of a tensor whose values, by setting and then by element, start at `first`."""
    count, scopes = pattern.shape[0], padded_rows(pattern)
    return Factors(scopes, np.where(scopes >= 0, count * strides[scopes], 0), first + np.arange(count), units)


def _units_of(piece: _Piece, variable_units: np.ndarray, row_units: np.ndarray) -> np.ndarray:
    """The unit of each element. One with neither a row nor a variable is a constant, which any unit can take."""
    if piece.rows is not None:
        return row_units[piece.rows]
    return variable_units[padded_rows(piece.pattern).max(axis=1, initial=0)]


def _rows_of_units(
    name: str,
    has_data: np.ndarray,
    row_units: np.ndarray,
    data_rows: RowMap,
    shapes: Sequence[TermShape],
    outside: Sequence["BoundTerm"],
) -> RowMap:
    """The row map in which the units are the rows of the term `name`."""
    others = [x for x in shapes if any(term.name == x.name and term.role == "likelihood" for term in outside)]
    rows = map_rows([TermShape(name, False, has_data.shape, None if has_data.all() else has_data, None), *others])
    units = row_units.copy()
    for other in others:
        old, new = data_rows.terms[other.name], rows.terms[other.name]
        if old.first is not None and new.first is not None:
            units[old.first : old.first + old.length] = new.first + np.arange(old.length)
    return replace(rows, data_rows=data_rows, units=units)


@contextmanager
def _refusals(names: list[str]) -> Iterator[None]:
    """Turns each reason why the variables with these names cannot be summed out into a ModelError."""
    variables = listing(map(repr, names))
    try:
        yield
    except (TooDense, TooManyCells):
        raise TooLarge(
            f"Summing out {variables} would take over {MOST_ENTRIES:,} terms, because too many values have to be tried "
            "together. Let each row depend on few discrete values, marginalise them by hand, hold them with "
            f"fixed={{{names[0]!r}: ...}}, or use pm.sample."
        ) from None
    except ShapeVaries:
        raise ModelError(
            f"The length of an array depends on the value of {variables}, which therefore cannot be summed out. Keep "
            "every array whole, and choose its elements with pm.math.switch."
        ) from None
