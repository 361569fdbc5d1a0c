"""Which effects and which elements of the terms belong to each of some sets of rows that share no effect."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from mapfit.hessian.density import JointDensity
from mapfit.model.dependence import TooDense, dependence

# Rows that read more effects than this on average are not in small groups.
MOST_EFFECTS_A_ROW = 200


@dataclass(frozen=True, eq=False)
class Parts:
    """The part, from 0 to `count` - 1, of each of the q `effects` and of each of the terms' `elements` in turn.

    What no row reaches is numbered `count`.
    """

    count: int
    effects: np.ndarray
    elements: np.ndarray


def independent_parts(joint: JointDensity, random: Sequence[str], codes: np.ndarray) -> Parts | None:
    """The parts of an integral over the variables `random`, for `codes`, one a row. None if two share an effect."""
    try:
        reads = _effects_read(joint, random)
    except TooDense:
        return None
    count, size = int(codes.max()) + 1, reads.shape[1]
    given = np.concatenate(
        [codes[joint.rows_of(x)] if x.role == "likelihood" else np.full(x.function.size, -1) for x in joint.terms]
    )
    # One graph of the effects, the parts and the elements, in which each element joins its part to its effects.
    in_row = np.flatnonzero(given >= 0)
    first = np.concatenate([reads.row, in_row]) + size + count
    second = np.concatenate([reads.col, given[in_row] + size])
    links = sparse.coo_array((np.ones(len(first), bool), (first, second)), (size + count + len(given),) * 2)
    n_components, component = connected_components(links, directed=False)
    of_parts = component[size : size + count]
    if len(np.unique(of_parts)) < count:
        return None
    part = np.full(n_components, count)
    part[of_parts] = np.arange(count)
    return Parts(count, part[component[:size]], part[component[size + count :]])


def _effects_read(joint: JointDensity, random: Sequence[str]) -> sparse.coo_array:
    """Which effects each element of the terms under the integral reads, (elements, q)."""
    problem = joint.problem
    folder = problem.folder()
    bound = {term.name: term for term in problem.terms(folder)[0]}
    free = {p.name: p.value for p in problem.structure.parameters}
    graphs, effects = [bound[x.name].graph for x in joint.terms], [free[name] for name in random]
    most = MOST_EFFECTS_A_ROW * sum(term.function.size for term in joint.terms)
    patterns = []
    for term, pattern in zip(joint.terms, dependence(folder, graphs, effects, list(free.values()), most), strict=True):
        for chosen in (bound[term.name].elements, term.kept):
            if chosen is not None:
                pattern = pattern[chosen]
        patterns.append(pattern)
    return sparse.vstack(patterns, format="coo")
