"""The observed variables of a problem: their names, their values, and where those are held."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from mapfit.compat.pymc import observed_mask
from mapfit.errors import ModelError, unknown_name
from mapfit.graph.tracing.folding import Folder
from mapfit.model.problem import Problem
from mapfit.model.pymc_compat import sources
from mapfit.predict.distribution import ResponseDistribution, distribution_for

# Operations that leave a response's values as they are.
_UNCHANGED = ("Cast", "Identity", "SpecifyShape", "TensorFromXTensor", "ViewOp", "XTensorFromTensor")


@dataclass(frozen=True, eq=False)
class Response:
    """`name` is the user's. `term` is PyMC's, which differs if it split the variable for its missing values."""

    problem: Problem
    name: str
    term: str

    @property
    def distribution(self) -> ResponseDistribution:
        return distribution_for(self.problem, self.name)

    @cached_property
    def holder(self) -> Variable | None:
        """The input that holds the response, if the response is that input as it stands."""
        x = self.problem.structure.responses[self.term]
        while x.owner is not None and type(getattr(x.owner.op, "scalar_op", x.owner.op)).__name__ in _UNCHANGED:
            x = x.owner.inputs[0]
        return x if x in self.problem.data else None

    @cached_property
    def _present(self) -> np.ndarray:
        mask = observed_mask(self.problem.structure.named[self.name])
        return np.asarray(value_of(self.problem, mask))

    @cached_property
    def values(self) -> np.ndarray:
        """With NaN where one is missing."""
        problem = self.problem
        given = value_of(problem, problem.structure.responses[self.term] if self.holder is None else self.holder)
        if self.name == self.term:
            return np.asarray(given)
        whole = np.full(self._present.shape + given.shape[1:], np.nan)
        whole[self._present] = given
        return whole

    def as_held(self, values: np.ndarray) -> np.ndarray:
        """New values in the holder's form, with the same ones missing."""
        if self.name != self.term:
            return values[self._present]
        return np.where(missing, np.nan, values) if (missing := np.isnan(self.values)).any() else values

    @cached_property
    def feeds_back(self) -> bool:
        """Whether the response's own values also set its distribution, as its lags or its censoring limits."""
        held = sources([self.problem.structure.responses[self.term]])
        return any(x in self.problem.data for x in held & sources([self.distribution.rv]))


def value_of(problem: Problem, graph: Variable) -> Any:
    """A graph of the data alone."""
    return (
        problem.data[graph]
        if graph in problem.data
        else Folder(problem.data).value(problem.structure.lower([graph])[0])
    )


def responses_of(problem: Problem, purpose: str, var_name: Any = None) -> list[Response]:
    """The observed variables in the order declared, or the one named. `purpose` is for the error."""
    if not problem.structure.responses:
        raise ModelError(
            f"{purpose} needs an observed variable, and this likelihood is written as a Potential, which does not say "
            "what the response is. Declare it with observed=, using pm.CustomDist if PyMC lacks its distribution."
        )
    whole = {f"{name}_observed": name for name in problem.imputed.values()}
    found = {whole.get(term, term): term for term in problem.structure.responses}
    if (wanted := getattr(var_name, "name", var_name)) is not None and wanted not in found:
        raise unknown_name(wanted, found, "var_name=, which names an observed variable")
    return [Response(problem, name, term) for name, term in found.items() if wanted in (None, name)]


def at_theta(problem: Problem, theta: np.ndarray, effects: dict[str, np.ndarray] | None = None) -> dict[Variable, Any]:
    """The value of every input and every parameter."""
    point = problem.layout.point(theta) | problem.discrete | (effects or {})
    return problem.data | {p.value: point[p.name] for p in problem.structure.parameters if p.name in point}
