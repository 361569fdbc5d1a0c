"""Finds the groups that have the same integral, as people do who gave the same answers to a test."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from mapfit.graph.tracing.program import Linear, RowStage
from mapfit.graph.tracing.repeats import kinds_of_row
from mapfit.marginal.terms import EffectTerm


def pattern_counts(effects: np.ndarray, outer: np.ndarray, owners: Mapping[EffectTerm, np.ndarray]) -> np.ndarray:
    """For each of the q effects, how many equal stars its own is the first of, or 0 if it is not the first.

    `outer` (q,) has each effect's outer one, which may be itself, and the rest is as in `Stars`. Two stars are equal if
    their rows are, in any order. So each kind of row gets a random number, and those are added up modulo 2^64.
    """
    count = len(effects)
    random = np.random.default_rng(0)

    def labels(kinds: np.ndarray) -> np.ndarray:
        return random.integers(2**64, size=kinds.max(initial=0) + 1, dtype=np.uint64)[kinds]

    places, parents = np.append(effects, -1), np.append(effects[outer], -1)
    sums = np.zeros(count + 1, np.uint64)
    for term, own in owners.items():
        if term.designs:
            np.add.at(sums, own, labels(_kinds(term, effects, places[own], parents[own])))
    is_outer = outer == np.arange(count)
    np.add.at(sums, outer[~is_outer], labels(pd.factorize(sums[:count][~is_outer])[0]))
    _, firsts, repeats = np.unique(sums[:count][is_outer], return_index=True, return_counts=True)
    counts = np.zeros(count)
    counts[np.flatnonzero(is_outer)[firsts]] = repeats
    return counts[outer]


def _kinds(term: EffectTerm, effects: np.ndarray, own: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """A number for each row, which is the same for two only if they are one function of their own and outer effects.

    `own` and `parents` (size,) are the places of those in the joint vector. Any other effect that a row reads
    is multiplied by zero there, so it does not matter which it is.
    """
    stage = term.function.program[-1]
    assert isinstance(stage, RowStage)

    def by_role(x: Linear) -> Linear:
        if x.source or x.is_shared:
            return x
        is_effect = np.isin(x.columns, effects)
        if not is_effect.any():
            return x
        matrix, width = sparse.csr_array(x.matrix), len(x.columns)
        rows, read = np.repeat(np.arange(term.size), np.diff(matrix.indptr)), x.columns[matrix.indices]
        roles = [read == own[rows], read == parents[rows], is_effect[matrix.indices]]
        columns = np.select(roles, [width, width + 1, width + 2], matrix.indices)
        return replace(x, matrix=sparse.csr_array((matrix.data, columns, matrix.indptr), (term.size, width + 3)))

    data = stage.data if term.weights is None else (*stage.data, term.weights)
    kinds = kinds_of_row(replace(stage, data=data, inputs=tuple(map(by_role, stage.inputs))))
    return np.arange(term.size) if kinds is None else kinds
