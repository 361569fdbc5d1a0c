"""Conditions that a response's distribution sets on the estimate, beyond a finite density.

Its Op declares them by the protocols `HasRequirements` and `HasRegularity` of `mapfit.distributions.base`.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from mapfit.distributions.base import HasRegularity, HasRequirements
from mapfit.errors import Finding, ModelError, listing
from mapfit.estimate.diagnosis import Verdict
from mapfit.model.structure import Structure
from mapfit.target import Target


@dataclass(frozen=True)
class _Condition:
    response: str
    required: bool
    holds: Variable
    words: str
    parameters: frozenset[str]  # the free variables that the response depends on


_conditions: WeakKeyDictionary[Structure, list[_Condition]] = WeakKeyDictionary()


def _conditions_of(structure: Structure) -> list[_Condition]:
    free = [structure.named[p.name] for p in structure.parameters]
    found = []
    for name, response in structure.responses.items():
        upstream = list(ancestors([structure.named[name]], free))
        parameters = frozenset(x.name for x in upstream if x in free)
        for node in {x.owner for x in upstream if x.owner and x not in free}:
            op = node.op
            required = op.requirements(node, response) if isinstance(op, HasRequirements) else []
            regular = op.regularity(node) if isinstance(op, HasRegularity) else []
            for is_required, pairs in ((True, required), (False, regular)):
                for graph, words in pairs:
                    found.append(_Condition(name, is_required, structure.lower([graph])[0], words, parameters))
    return found


def review(target: Target, verdict: Verdict, std_errors: np.ndarray) -> None:
    """Refuse an estimate that fails a requirement, and add a finding to one that is not regular."""
    problem, layout = target.problem, target.problem.layout
    if problem.structure not in _conditions:
        _conditions[problem.structure] = _conditions_of(problem.structure)
    for condition in _conditions[problem.structure]:
        [holds] = target.evaluate_at([condition.holds], verdict.theta, lowered=True)
        if holds.all():
            continue
        place = f" in row {np.argmin(holds)}" if holds.any() else ""
        if condition.required:
            raise ModelError(f"At the best fit {condition.response!r} is invalid{place}. It needs {condition.words}.")
        if any(finding.kind == "not_converged" for finding in verdict.findings):
            continue
        named = np.zeros(layout.size, bool)
        for name in condition.parameters & set(layout.columns):
            named[layout.columns[name]] = True
        named &= target.free
        message = (
            f"The fit of {condition.response!r} is not regular{place}: {condition.words}. The estimates of "
            f"{listing(layout.names(named))} are not approximately normal there, so they have no standard errors. "
            "Use the bootstrap or the posterior."
        )
        verdict.findings[:] = [finding for finding in verdict.findings if finding.kind != "non_regular"]
        verdict.findings.append(Finding("non_regular", layout.names(named), message))
        verdict.has_se &= ~named
        if verdict.rays or not any(finding.kind == "no_finite_optimum" for finding in verdict.findings):
            # Unequal steps, so that no ordinary function of these parameters is constant along them.
            step = (
                named * np.where(std_errors > 0, std_errors, 1.0) * np.sqrt(np.arange(2, layout.size + 2)) / layout.size
            )
            verdict.rays.append((verdict.theta, verdict.theta + step))
