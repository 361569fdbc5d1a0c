"""The observed variables of a problem: their values, the checks on them, and the rows in which they are missing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from mapfit.compat.pymc import is_series, observed_mask, partly_observed_parts
from mapfit.errors import ModelError, name_of, unknown_name
from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.graph.tracing.folding import Folder
from mapfit.model.dependence import TooDense, dependence
from mapfit.model.gaps import has_latent_gaps, has_normal_gaps
from mapfit.model.structure import DeclaredTerm, Structure

if TYPE_CHECKING:
    from mapfit.model.problem import Problem

# Independent values read nothing but themselves, so a pattern with this many entries shows that they are not.
MOST_READS = 100_000_000
# Operations that leave a response's values as they are.
_UNCHANGED = ("Cast", "Identity", "SpecifyShape", "TensorFromXTensor", "ViewOp", "XTensorFromTensor")


@dataclass(frozen=True, eq=False)
class Response:
    """An observed variable. `name` is the user's. `term` is PyMC's, which differs if it split off missing values."""

    problem: "Problem"
    name: str
    term: str

    @property
    def is_split(self) -> bool:
        """Whether PyMC holds only the values that are present."""
        return self.name != self.term

    @cached_property
    def holder(self) -> Variable | None:
        """The input that holds the response, if the response is that input as it stands."""
        x = self.problem.structure.responses[self.term]
        while x.owner is not None and type(scalar_op_of(x.owner.op)).__name__ in _UNCHANGED:
            x = x.owner.inputs[0]
        return x if x in self.problem.data else None

    @cached_property
    def present(self) -> np.ndarray:
        """For a response that `is_split`, the mask of the values that PyMC holds."""
        return self.problem.evaluate_at([observed_mask(self.problem.structure.named[self.name])])[0]

    @cached_property
    def values(self) -> np.ndarray:
        """The observed values in the shape declared, with NaN where one is missing."""
        if self.holder is None:
            [given] = self.problem.evaluate_at([self.problem.structure.responses[self.term]])
        else:
            given = np.asarray(self.problem.data[self.holder])
        if not self.is_split:
            return given
        whole = np.full(self.present.shape + given.shape[1:], np.nan)
        whole[self.present] = given
        return whole

    def for_holder(self, values: np.ndarray) -> np.ndarray:
        """New values of the response's shape as `holder` takes them, with the same ones missing."""
        if self.is_split:
            return values[self.present]
        missing = np.isnan(self.values)
        return np.where(missing, np.nan, values) if missing.any() else values


def responses_of(problem: "Problem", purpose: str, var_name: str | Variable | None = None) -> list[Response]:
    """The observed variables in the order declared, or the one named. `purpose` begins the error if there is none."""
    if not problem.structure.responses:
        raise ModelError(
            f"{purpose} needs an observed variable, and this likelihood is written as a Potential, which does not say "
            "what the response is. Declare it with observed=, using pm.CustomDist if PyMC lacks its distribution."
        )
    whole = {f"{name}_observed": name for name in split_responses(problem)}
    terms = {whole.get(term, term): term for term in problem.structure.responses}
    wanted = name_of(var_name)
    if wanted is not None and wanted not in terms:
        raise unknown_name(wanted, terms, "var_name=, which names an observed variable")
    return [Response(problem, name, term) for name, term in terms.items() if wanted in (None, name)]


def split_responses(problem: "Problem") -> set[str]:
    """The responses that PyMC split for their missing values, and that are taken whole again.

    The observed part of an imputed predictor is a response by itself, unless it has no distribution without the rest.
    """
    structure = problem.structure
    tied = (_base_name(name, structure) for name in structure.responses if partly_observed_parts(structure.named[name]))
    return {*problem.imputed.values(), *filter(None, tied)}


def _base_name(name: str, structure: Structure) -> str | None:
    """PyMC splits a `y` with missing values into `y_observed` and `y_unobserved`, and joins them as `y`."""
    base = name.rpartition("_")[0]
    split = base in structure.deterministics and f"{base}_observed" in structure.responses
    return base if split and f"{base}_unobserved" in structure.named else None


def imputed_response(name: str, structure: Structure) -> str | None:
    """The response for whose missing values PyMC made the free variable `name`, if it did."""
    return _base_name(name, structure) if name.endswith("_unobserved") else None


def imputed_variables(structure: Structure) -> dict[str, str]:
    """For each `y_unobserved` that no other term uses, and that therefore integrates to one, the name `y`."""
    imputed = {}
    for parameter in structure.parameters:
        base = _base_name(parameter.name, structure)
        if base is not None and not has_latent_gaps(structure.named[parameter.name]):
            own = (parameter.name, f"{base}_observed")
            if parameter.value not in ancestors([d.graph for d in structure.terms if d.name not in own]):
                imputed[parameter.name] = base
    return imputed


def reads_own_gaps(name: str, structure: Structure, inputs: Mapping[Variable, Any]) -> bool:
    """Whether the density of a response's observed values reads the missing ones, which have this name.

    PyMC takes a series that a Scan draws for univariate, and splits its density as if the values were independent.
    """
    rv = structure.named[name]
    if partly_observed_parts(rv) is None or rv.owner.op.ndim_supp:
        return False
    (missing,) = structure.parameters_named([name])
    graphs = [term.graph for term in structure.terms if term.name == f"{_base_name(name, structure)}_observed"]
    free = [p.value for p in structure.parameters]
    try:
        return dependence(Folder(inputs), graphs, [missing.value], free, MOST_READS)[0].nnz > 0
    except TooDense:
        return True


def _given_values(term: DeclaredTerm, folder: Folder) -> np.ndarray:
    """The response as the user gave it, before PyMC casts it to the distribution's type."""
    response = term.response
    assert response is not None
    while (
        response.owner is not None
        and len(response.owner.inputs) == 1
        and response.owner.inputs[0].ndim == response.ndim
    ):
        response = response.owner.inputs[0]
    return np.asarray(folder.value(response))


def check_response(term: DeclaredTerm, structure: Structure, folder: Folder) -> None:
    """Refuse an observed term that has no values, counts any twice, or has one that its type cannot hold."""
    values, shape = _given_values(term, folder), folder.shapes[term.graph]
    if not values.size:
        raise ModelError(f"The model has no data: {term.name!r} has no observed value.")
    if math.prod(shape) > values.size and not has_normal_gaps(structure.named[term.name]):
        raise ModelError(
            f"The response {term.name!r} has shape {values.shape}, but it broadcasts against its parameters to "
            f"{shape}, so each value would count many times. Give both the same shape, with .ravel() for example."
        )
    if values.dtype.kind == "f":
        wrong = np.isinf(values)
        if term.response is not None and not term.response.dtype.startswith("float"):
            wrong |= np.floor(values) < values
        if wrong.any():
            first = tuple(np.argwhere(np.atleast_1d(wrong))[0])
            raise ModelError(
                f"The response {term.name!r} is {np.atleast_1d(values)[first]} in row {first[0]}, which its "
                "distribution cannot produce. Correct that value, or set it to NaN to leave the row out."
            )


def observations_in_a_row(term: DeclaredTerm, structure: Structure, folder: Folder) -> int | np.ndarray:
    """The sample size of one row: the length of each of several series, the size of a lone vector, and otherwise 1."""
    rv = structure.named[term.name]
    shape = folder.shapes[term.graph]
    values = _given_values(term, folder)
    if is_series(rv):  # PyMC parses a signature to tell its ndim_supp
        return 1 if values.ndim == 1 else math.prod(values.shape[1 : values.ndim - rv.owner.op.ndim_supp + 1])
    if has_latent_gaps(rv):
        mask = observed_mask(structure.named[term.name.rpartition("_")[0]])
        return np.reshape(folder.value(structure.lower([mask])[0]), (*(shape[:1] or (1,)), -1)).sum(axis=1)
    return values.size if math.prod(shape) == 1 else 1


def present_elements(
    term: DeclaredTerm, structure: Structure, folder: Folder
) -> tuple[str, tuple[int, ...], np.ndarray | None, np.ndarray | None]:
    """An observed term's name and shape as declared, which elements are present, and which to evaluate."""
    name, shape = term.name, folder.shapes[term.graph]
    base = _base_name(name, structure)
    if base is not None:
        if has_latent_gaps(structure.named[name]):
            return base, shape, None, None
        mask = observed_mask(structure.named[base])
        present = np.asarray(folder.value(structure.lower([mask])[0]))
        if has_normal_gaps(structure.named[name]):
            rows = present.any(axis=-1)
            if rows.all() or base not in imputed_variables(structure).values():
                return base, rows.shape, None, None
            return base, rows.shape, rows.ravel(), np.flatnonzero(rows)
        if (present.sum(),) != shape[:1]:
            raise _partly_missing(base)
        return base, (*present.shape, *shape[1:]), np.repeat(present, math.prod(shape[1:])), None
    values = _given_values(term, folder)
    if values.dtype.kind != "f" or not np.isnan(values).any():
        return name, shape, None, None
    if is_series(structure.named[name]):
        raise _gap_in_series(name)
    missing = np.isnan(values).reshape(math.prod(shape), -1)
    if (missing.any(axis=1) != missing.all(axis=1)).any() or missing.all():
        raise _partly_missing(name)
    return name, shape, ~missing[:, 0], np.flatnonzero(~missing[:, 0])


def _gap_in_series(name: str) -> ModelError:
    return ModelError(
        f"The series {name!r} has missing values, and later ones depend on them, so they cannot simply be left out. "
        "Declare it with NaN in the array given to observed=, and not in a pm.Data, to have them integrated out."
    )


def _partly_missing(name: str) -> ModelError:
    return ModelError(
        f"{name!r} is missing altogether, or in part of a multivariate row, so rows cannot simply be left out. "
        "Remove the incomplete rows, or give their observed parts a marginal distribution of their own. A vector of "
        "reals with no constraint may have gaps if it is declared with them, as NaN in the array given to observed=."
    )


def split_values(structure: Structure, data: dict, name: str, values: np.ndarray) -> tuple[dict, np.ndarray]:
    """New values for a response that PyMC split: the inputs that say which are missing, and the rest."""
    joined = structure.named[name]
    mask = observed_mask(joined)
    before = np.asarray(Folder(data).value(structure.lower([mask])[0]))
    if values.shape[: before.ndim] != before.shape:
        raise ModelError(
            f"{name!r} was declared with missing values, so PyMC fixed its shape at {before.shape}, and the new one is "
            f"{values.shape}. Declare it from the complete rows, or as a pm.Data, to refit it to any length."
        )
    present = ~np.isnan(values.reshape(*before.shape, -1)).all(axis=-1)
    inputs = [x for x in ancestors([joined]) if x in data and x.dtype == "bool" and x.name is None]
    masks = {x: present for x in inputs if np.array_equal(data[x], before)}
    masks |= {x: ~present for x in inputs if np.array_equal(data[x], ~before)}
    for size in structure.sizes_of(f"{name}_unobserved"):
        if data[size].tolist() == [(~before).sum()]:
            masks[size] = np.array([(~present).sum()])
    return masks, values[present]
