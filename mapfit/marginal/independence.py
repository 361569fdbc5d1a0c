"""Which effects and which elements of the terms belong to each of some sets of rows that share no effect."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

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


# A fit with weights and clusters, and then its bootstrap, all ask for the parts of one density.
_finest: WeakKeyDictionary[JointDensity, Parts | None] = WeakKeyDictionary()


def independent_parts(joint: JointDensity, random: Sequence[str], codes: np.ndarray) -> Parts | None:
    """The parts of an integral over the variables `random`, for `codes`, one a row. None if two share an effect."""
    if joint not in _finest:
        _finest[joint] = _finest_parts(joint, random)
    finest = _finest[joint]
    if finest is None:
        return None
    count = int(codes.max()) + 1
    given = np.concatenate(
        [codes[joint.rows_of(x)] if x.role == "likelihood" else np.full(x.function.size, -1) for x in joint.terms]
    )
    in_row = given >= 0
    part = np.full(finest.count, count)
    part[finest.elements[in_row]] = given[in_row]
    elements = part[finest.elements]
    return Parts(count, part[finest.effects], elements) if (elements == given)[in_row].all() else None


def _finest_parts(joint: JointDensity, random: Sequence[str]) -> Parts | None:
    """The components of the graph in which each element is joined to the effects that it reads."""
    try:
        reads = _effects_read(joint, random)
    except TooDense:
        return None
    size = reads.shape[1]
    links = sparse.coo_array((np.ones(reads.nnz, bool), (reads.row + size, reads.col)), (sum(reads.shape),) * 2)
    count, component = connected_components(links, directed=False)
    return Parts(count, component[:size], component[size:])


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
