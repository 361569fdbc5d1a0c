"""Conditions that a response's distribution sets on the estimate, beyond a finite density.

Its Op declares them by the protocols `HasRequirements` and `HasRegularity` of `mapfit.distributions.base`.
"""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from mapfit.distributions.base import HasRegularity, HasRequirements
from mapfit.errors import ModelError
from mapfit.estimate.diagnosis import Diagnosis, Ray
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


def check_conditions(target: Target, theta: np.ndarray, diagnosis: Diagnosis, std_errors: np.ndarray) -> Diagnosis:
    """The diagnosis, with any regularity condition that fails at `theta`. A failed requirement is a ModelError."""
    structure = target.problem.structure
    if structure not in _conditions:
        _conditions[structure] = _conditions_of(structure)
    for condition in _conditions[structure]:
        [holds] = target.evaluate_at([condition.holds], theta, lowered=True)
        if holds.all():
            continue
        place = f" in row {np.argmin(holds)}" if holds.any() else ""
        if condition.required:
            raise ModelError(f"At the best fit {condition.response!r} is invalid{place}. It needs {condition.words}.")
        if diagnosis.status == "not_converged":
            continue
        mask = _free_parameters(target, condition)
        violation = f"The fit of {condition.response!r} is not regular{place}: {condition.words}."
        diagnosis = replace(diagnosis.with_non_regular(mask), violation=violation)
        if diagnosis.at_maximum:
            diagnosis = replace(diagnosis, rays=(*diagnosis.rays, _ray_through(theta, mask, std_errors)))
    return diagnosis


def _free_parameters(target: Target, condition: _Condition) -> np.ndarray:
    """A mask of the free parameters that a condition's response depends on."""
    layout = target.problem.layout
    mask = np.zeros(layout.size, bool)
    for name in condition.parameters & set(layout.columns):
        mask[layout.columns[name]] = True
    return mask & target.free


def _ray_through(theta: np.ndarray, mask: np.ndarray, std_errors: np.ndarray) -> Ray:
    """A ray that moves the masked parameters by unequal steps, so that no simple function of them is constant."""
    size = len(theta)
    step = mask * np.where(std_errors > 0, std_errors, 1.0) * np.sqrt(np.arange(2, size + 2)) / size
    return Ray(theta, theta + step)
