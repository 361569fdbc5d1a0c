"""A cheap stand-in for a density with a large covariance, in which blocks of points are independent given a few others.

Each block has points that are strongly correlated, and so shows the short lengths. The common points are spread over
all blocks, and show the long ones. This is the partially independent conditional approximation (Snelson and Ghahramani
2007, AISTATS 11, 524-531). It is a density, of all the data, and its cost grows in proportion to them.
"""

from dataclasses import replace

import numpy as np

from mapfit.graph.tracing.program import Address, OpStage, Program, RowStage, in_rows, reads
from mapfit.hessian.density import JointDensity, traced_terms
from mapfit.hessian.function import Function
from mapfit.hessian.gaussian_form import ConditionalBlocks, covariance_order
from mapfit.hessian.protocols import LogDensity
from mapfit.numerics.dense_cholesky import packed_position

# With fewer blocks than this, the stand-in costs a good share of what the whole does.
FEWEST_BLOCKS = 10
# There are about this many common points for each point of a block.
COMMON_SHARE = 0.6


def largest_covariance(density: LogDensity) -> int:
    """The order of the largest covariance that a term factorises whole, or 0."""
    terms = traced_terms(density)
    return max((covariance_order(stage) for term in terms for stage in term.function.program), default=0)


def in_blocks(density: JointDensity, theta: np.ndarray, size: int) -> JointDensity:
    """The stand-in with blocks of `size` points or a few more, which are near one another at `theta`."""
    terms = []
    for term in density.terms:
        program = term.function.program
        for position, stage in enumerate(program):
            if covariance_order(stage) >= FEWEST_BLOCKS * size:
                program = _divided(program, position, _entries(term.function, position, theta), size)
        terms.append(term if program is term.function.program else replace(term, function=Function(program)))
    return replace(density, terms=tuple(terms))


def _entries(function: Function, position: int, theta: np.ndarray) -> np.ndarray:
    """The packed covariance at `theta` of the `GaussianForm` at `position`."""
    entries = reads(function.program[position])[0]
    return function.tape(theta, last_source=entries.source).values[entries.source][entries.columns]


def _divided(program: Program, position: int, covariance: np.ndarray, size: int) -> Program:
    """The program with the `GaussianForm` at `position` in blocks, and with no entry computed that they do not read."""
    form = program[position]
    assert isinstance(form, OpStage)
    entries, *sides = form.inputs
    source = entries.source
    order = covariance_order(form)
    points, common = _partition(covariance, order, size)
    stages = list(program)
    columns = entries.columns[_entries_among(points, order)]
    readers = [stage for stage in program if any(x.source == source for x in reads(stage))]
    before = program[source - 1] if source else None
    if isinstance(before, RowStage) and readers == [form]:
        needed, columns = np.unique(columns, return_inverse=True)
        stages[source - 1] = in_rows(before, needed)

    def inputs(columns: np.ndarray, points: np.ndarray) -> tuple:
        return Address(source, columns), *(_at_points(side, points.ravel()) for side in sides)

    among_common = columns[0, _entries_among(np.arange(common), points.shape[1])]
    alone = replace(form, inputs=inputs(among_common, points[0, :common]))
    stages[position] = ConditionalBlocks(form.size, form.step, inputs(columns, points), form.shapes, alone)
    return tuple(stages)


def _at_points(side: Address | np.ndarray, points: np.ndarray) -> Address | np.ndarray:
    """These rows of a form's values or means, which may have one row for all points."""
    if isinstance(side, Address):
        return Address(side.source, side.columns[points % len(side.columns)])
    return side[points % len(side)]


def _partition(entries: np.ndarray, order: int, size: int) -> tuple[np.ndarray, int]:
    """The points of each block, (blocks, k), and the number of common ones with which each of those rows begins."""
    least = round(COMMON_SHARE * size)
    # The blocks are equal, so what is left over joins the common points.
    size = min(range(size, size + size // 3), key=lambda length: (order - least) % length)
    common = least + (order - least) % size
    points = np.random.default_rng(0).permutation(order)
    blocks = _halved(entries, order, np.sort(points[common:]), size)
    return np.array([np.concatenate([points[:common], block]) for block in blocks]), common


def _halved(entries: np.ndarray, order: int, points: np.ndarray, size: int) -> list[np.ndarray]:
    """Blocks of `size`, by halving the points again and again, as they are nearer to one end or to the other.

    Points whose correlations cannot be told apart keep the order of the data.
    """
    if len(points) == size:
        return [points]
    variances = entries[packed_position(points, points, order)]

    def nearness(point: int) -> np.ndarray:
        return np.log(
            np.abs(entries[packed_position(points, point, order)]) / np.sqrt(variances) + np.finfo(float).tiny
        )

    from_one_end = nearness(points[nearness(points[0]).argmin()])
    from_the_other = nearness(points[from_one_end.argmin()])
    ranked = points[np.argsort(from_one_end - from_the_other, kind="stable")]
    halves = np.split(ranked, [len(points) // size // 2 * size])
    return [block for half in halves for block in _halved(entries, order, np.sort(half), size)]


def _entries_among(points: np.ndarray, order: int) -> np.ndarray:
    """The positions of the packed triangle of the submatrix for the points on the last axis."""
    columns, rows = np.triu_indices(points.shape[-1])
    return packed_position(points[..., rows], points[..., columns], order)
