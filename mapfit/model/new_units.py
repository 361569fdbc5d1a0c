"""Summed-out discrete variables in new rows, of which the fitted data say nothing."""

from dataclasses import fields, replace

import numpy as np
from pytensor.graph.traversal import ancestors, toposort

from mapfit.errors import ModelError, listing
from mapfit.graph.tracing.folding import Folder
from mapfit.model.problem import BoundTerm, Problem
from mapfit.model.responses import imputed_response
from mapfit.model.rows import TermShape
from mapfit.model.usage import indexings


class BeforeData(Problem):
    """A problem whose only terms are the distributions of its summed variables."""

    def _declared_terms(self, folder: Folder) -> tuple[tuple[BoundTerm, ...], list[TermShape]]:
        terms = tuple(BoundTerm(x.name, "prior", x.graph) for x in self.structure.terms if x.name in self.summed)
        folder.learn([term.graph for term in terms])
        return terms, []


def before_data(problem: Problem) -> BeforeData:
    """The problem without its likelihood. Refused if a Potential is part of its discrete variables' distribution."""
    for term in problem.structure.terms:
        if term.kind == "potential" and problem.discrete_in(term.graph):
            raise ModelError(
                f"The Potential {term.name!r} depends on {listing(map(repr, problem.discrete_in(term.graph)))}, whose "
                "distribution is therefore known in the fitted rows only. Predict those, or use mcmc=True."
            )
    return BeforeData(**{field.name: getattr(problem, field.name) for field in fields(Problem)})


def with_new_units(old: Problem, new: Problem) -> tuple[Problem, bool]:
    """`new` with discrete variables as long as its rows, and whether those are new too.

    They are if they run along data that have changed, as each row's class does, or a site's state along its predictors.
    A change point stays as the data left it, and so does a site that the new rows pick by its number.
    """
    changed = [x for x, value in old.data.items() if x.name and not np.array_equal(value, new.data[x])]
    if not changed or not old.summed:
        return new, False
    structure, data = old.structure, dict(new.data)
    steps = toposort([term.graph for term in structure.terms])
    picked = set(ancestors([x.indexed for x in indexings(steps) if not old.discrete_in(x.positions)]))
    renewed = []
    for p in structure.parameters_named(old.summed):
        rv, length = structure.named[p.name], old.shape_of(p.name)[:1]
        along = [x for x in changed if length and np.shape(old.data[x])[:1] == length]
        if p.value in picked:
            along = [x for x in ancestors([rv]) if x in along]
        if along and not imputed_response(p.name, structure):
            renewed.append(p.name)
            for size in structure.sizes_of(p.name):
                if tuple(data[size][:1]) == length:
                    data[size] = np.array([len(new.data[along[0]]), *data[size][1:]])
    if 0 < len(renewed) < len(old.summed):
        kept = listing(repr(name) for name in old.summed if name not in renewed)
        raise ModelError(
            f"The new rows have new values of {listing(map(repr, renewed))}, and share {kept} with the fitted ones. "
            "Discrete variables must be all new or all shared, so hold the shared ones with fixed=."
        )
    return (replace(new, data=data), True) if renewed else (new, False)
