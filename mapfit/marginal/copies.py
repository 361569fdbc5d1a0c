"""A resample of clusters, in which a cluster that is drawn twice has two independent sets of effects.

Weights on the rows would not do: they give one set of effects twice the data.
"""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from scipy import sparse

from mapfit.errors import ModelError
from mapfit.graph.tracing.inlining import inlined
from mapfit.graph.tracing.program import Linear, Program, RowStage, as_matrix, is_reached, reaching
from mapfit.hessian.density import Bounds, JointDensity, Term
from mapfit.hessian.function import Function
from mapfit.model.structure import Parameter


def with_copies(
    joint: JointDensity, effects: np.ndarray, of_elements: np.ndarray, of_effects: np.ndarray
) -> tuple[JointDensity, np.ndarray]:
    """The terms with so many copies of each of their elements in turn, and of each effect; and the effects' positions.

    Copy k of an element reads copy k of its effects. The first keeps its place, and the others end the joint vector.
    """
    size = joint.problem.layout.size
    is_effect = np.isin(np.arange(size), effects)
    further = np.zeros(size, int)
    further[effects] = np.maximum(of_effects - 1, 0)
    originals = np.concatenate([np.arange(size), np.repeat(np.arange(size), further)])
    before_second = size + further.cumsum() - further - 1

    def reading_copies(linear: Linear, rows: np.ndarray, copies: np.ndarray) -> Linear:
        if linear.is_shared or linear.source or not is_effect[linear.columns].any():
            return linear.in_rows(rows)
        entries = sparse.coo_array(as_matrix(linear.matrix)[rows])
        columns = linear.columns[entries.col]
        copy = np.minimum(copies[entries.row], further[columns])
        used, numbers = np.unique(np.where(copy > 0, before_second[columns] + copy, columns), return_inverse=True)
        return Linear(0, used, sparse.csr_array((entries.data, (entries.row, numbers)), (len(rows), len(used))))

    def copied(term: Term, counts: np.ndarray) -> Term:
        *earlier, last = _with_effects_in_rows(term, is_effect)
        assert isinstance(last, RowStage)
        rows = np.repeat(np.arange(last.size), counts)
        copies = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        inputs = tuple(reading_copies(linear, rows, copies) for linear in last.inputs)
        last = replace(last, size=len(rows), data=tuple(column[rows] for column in last.data), inputs=inputs)
        weights = None if term.weights is None else term.weights[rows]
        return replace(term, function=Function((*earlier, last)), weights=weights, kept=None)

    by_term = joint.by_term(of_elements)
    terms = tuple(copied(term, counts) for term, counts in zip(joint.terms, by_term, strict=True) if counts.any())
    problem, bounds = joint.problem, joint.bounds
    added = Parameter("copies of the effects", pt.dvector(), pt.constant(problem.start[originals[size:]]), (), None)
    problem = replace(problem, structure=replace(problem.structure, parameters=(*problem.structure.parameters, added)))
    bounds = Bounds(bounds.lower[originals], bounds.upper[originals], bounds.set_by_data[:, originals])
    positions = np.concatenate([effects[of_effects > 0], np.arange(size, len(originals))])
    return replace(joint, problem=problem, terms=terms, bounds=bounds), positions


def _with_effects_in_rows(term: Term, is_effect: np.ndarray) -> Program:
    """The term's program, in which each row of the last stage reads its own effects. Refused if there is none."""
    program = inlined(term.function.program, is_effect)
    last, reached = program[-1], reaching(program, is_effect)
    for linear in last.inputs:
        if (linear.source or linear.is_shared) and is_reached(linear, reached, is_effect):
            raise ModelError(
                f"The cluster bootstrap gives each cluster that is drawn its own effects, and {term.name!r} reads them "
                "through a series, a matrix or a function that cannot be copied so. Use kind='parametric', or Wald "
                "limits from a fit with cluster=."
            )
    return program
