"""Conditions on an estimate that the optimiser cannot see: a distribution's requirements, and a regular support."""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from mapfit.distributions.base import HasRequirements
from mapfit.errors import ModelError
from mapfit.estimate.diagnosis import Diagnosis, Ray
from mapfit.hessian.density import JointDensity
from mapfit.hessian.support_ends import may_have_steep_ends, steep_ends
from mapfit.model.structure import Structure
from mapfit.target import Target


@dataclass(frozen=True)
class _Requirement:
    response: str
    holds: Variable
    words: str


_requirements: WeakKeyDictionary[Structure, list[_Requirement]] = WeakKeyDictionary()


def _requirements_of(structure: Structure) -> list[_Requirement]:
    if structure not in _requirements:
        _requirements[structure] = _declared_requirements(structure)
    return _requirements[structure]


def _declared_requirements(structure: Structure) -> list[_Requirement]:
    free = [structure.named[p.name] for p in structure.parameters]
    found = []
    for name, response in structure.responses.items():
        for node in {x.owner for x in ancestors([structure.named[name]], free) if x.owner and x not in free}:
            if isinstance(node.op, HasRequirements):
                for graph, words in node.op.requirements(node, response):
                    found.append(_Requirement(name, structure.lower([graph])[0], words))
    return found


def has_conditions(density: JointDensity) -> bool:
    """Whether `check_requirements` or `with_steep_ends` could object to some maximum of this density."""
    return bool(_requirements_of(density.problem.structure)) or may_have_steep_ends(density)


def check_requirements(target: Target, theta: np.ndarray) -> None:
    """Raise a ModelError if `theta` (p,) fails a condition that a response's Op declares by `HasRequirements`."""
    for needed in _requirements_of(target.problem.structure):
        [holds] = target.evaluate_at([needed.holds], theta, lowered=True)
        if not holds.all():
            place = f" in row {np.argmin(holds)}" if holds.any() else ""
            raise ModelError(f"At the best fit {needed.response!r} is invalid{place}. It needs {needed.words}.")


def with_steep_ends(target: Target, theta: np.ndarray, diagnosis: Diagnosis, std_errors: np.ndarray) -> Diagnosis:
    """The diagnosis, with the parameters of each term that has a `SteepEnd` at `theta` (p,) marked as not regular."""
    if diagnosis.status != "maximum":  # nothing has a standard error, for a reason that is already given
        return diagnosis
    joint, point = target.full.given_latents(theta)
    if not may_have_steep_ends(joint):
        return diagnosis
    columns = joint.problem.layout.columns
    point = point.copy()
    for name, values in target.full.latent_values(theta).items():
        point[columns[name]] = values
    positions = np.concatenate([columns[name].ravel() for name in target.problem.layout.columns])
    moved = point.copy()
    moved[positions] = _ray_through(theta, target.free, std_errors).point
    for end in steep_ends(joint, point, moved):
        mask = target.free & np.isin(positions, end.term.function.columns())
        violation = (
            f"The fit of {end.term.name!r} is not regular: the data press against an end of the support that the "
            f"parameters move. The density goes as the power {end.exponent:.2g} of the distance from it, and a regular "
            "fit needs 1 or more (an extreme value shape xi from -0.5 up, or a Weibull or gamma shape from 2 up)."
        )
        diagnosis = replace(diagnosis.with_non_regular(mask), violation=violation)
        if diagnosis.at_maximum:
            diagnosis = replace(diagnosis, rays=(*diagnosis.rays, _ray_through(theta, mask, std_errors)))
    return diagnosis


def _ray_through(theta: np.ndarray, mask: np.ndarray, std_errors: np.ndarray) -> Ray:
    """A ray that moves the masked parameters by unequal steps, so that no simple function of them is constant."""
    size = len(theta)
    own_sizes = np.where(theta == 0, 1.0, np.abs(theta))
    step = mask * np.where(std_errors > 0, std_errors, own_sizes) * np.sqrt(np.arange(2, size + 2)) / size
    return Ray(theta, theta + step)
