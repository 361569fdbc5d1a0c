"""What is to be maximised: a problem, with or without its priors, with some parameters fixed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pytensor.graph.basic import Variable

from mapfit.errors import ModelError, listing
from mapfit.hessian.constrained import ConstrainedTransform
from mapfit.hessian.density import JointDensity, density_of
from mapfit.hessian.parameters import Parameters
from mapfit.hessian.protocols import LogDensity
from mapfit.hessian.transforms import ModelTransform, Transform
from mapfit.marginal.density import marginal_density_of
from mapfit.model.problem import Problem
from mapfit.model.responses import Response
from mapfit.numerics.tolerances import FIXED_INSIDE_BOUND

# The Hessian is dense: at this size it takes 200 MB, and one factorisation takes about a second.
MOST_PARAMETERS = 5_000


@dataclass(frozen=True, eq=False)
class Target:
    """`full` has every term of the model. `fixed_values` has the value of each fixed parameter, and NaN elsewhere.

    `reml` has the positions of the coefficients that REML integrates out. It is `estimate` that does so: `full` and
    `density` are the same with or without them. `reml_leaves_mean` says that the mean has other parameters too.
    """

    full: LogDensity
    priors: bool
    fixed_values: np.ndarray
    reml: tuple[int, ...] = ()
    reml_leaves_mean: bool = False

    def __reduce__(self) -> tuple:
        return _rebuilt, (self.problem, self.priors, self.fixed_values, self.reml, self.reml_leaves_mean)

    @property
    def problem(self) -> Problem:
        """The model and its data."""
        return self.full.problem

    @property
    def free(self) -> np.ndarray:
        """A new mask of the parameters that are estimated, as opposed to fixed."""
        return np.isnan(self.fixed_values)

    @property
    def integrated(self) -> np.ndarray:
        """A new mask of the coefficients that REML integrates out. One that is fixed is an offset."""
        mask = np.zeros(len(self.fixed_values), bool)
        mask[list(self.reml)] = True
        return mask & self.free

    @property
    def row_weights(self) -> np.ndarray:
        """How many times each row counts, of shape (rows,): never, if it has no response."""
        weights = self.problem.weights
        return self.full.rows.used * (1.0 if weights is None else weights)

    def response_weights(self, response: Response) -> np.ndarray:
        """How many times each row of ``response.values`` counts: never, if it is missing."""
        rows, weights = self.full.rows, self.row_weights
        if rows.data_rows is not None:  # each row counts as its unit does
            rows, weights = rows.data_rows, weights[rows.units]
        if response.name not in rows.terms:  # it is the part that was observed of a variable that is imputed
            whole = replace(response, name=response.name.removesuffix("_observed"))
            return self.response_weights(whole)[np.nonzero(whole.present)[0]]
        term = rows.terms[response.name]
        weights = weights[term.first :][: term.length]
        if term.length == 1:  # each element of a lone vector is a row of its predictors
            weights = weights.repeat(len(np.atleast_1d(response.values)))
        return weights * ~np.isnan(response.values.reshape(len(weights), -1)).all(axis=1)

    @property
    def estimator(self) -> Literal["MLE", "REML", "MAP"]:
        """What the maximum is: a posterior mode if some prior or penalty moves it, and otherwise a likelihood's."""
        if self.prior_names:
            return "MAP"
        return "REML" if self.integrated.any() else "MLE"

    @property
    def random(self) -> tuple[str, ...]:
        """The variables that are integrated out."""
        return self.problem.random

    @cached_property
    def joint(self) -> "Target":
        """The target with its random effects as parameters. There may be too many for a dense Hessian."""
        if not self.random:
            return self
        fixed_values = np.full(self.problem.joint.layout.size, np.nan)
        for name, values in self.problem.layout.point(self.fixed_values).items():
            fixed_values[self.problem.joint.layout.columns[name]] = values
        return Target(density_of(self.problem.joint), self.priors, fixed_values)

    @cached_property
    def density(self) -> LogDensity:
        """The terms that are maximised."""
        return self.full.only("likelihood", *(("prior", "penalty") if self.priors else ()))

    @cached_property
    def prior_names(self) -> tuple[str, ...]:
        """The priors and penalties that move the maximum. With none, it is the MLE."""
        return self.density.prior_names(self.free)

    @cached_property
    def transform(self) -> ModelTransform:
        """The unconstrained coordinates of the free parameters."""
        return ModelTransform(self.problem, self.full.bounds, self.fixed_values)

    def transform_at(self, x: np.ndarray) -> tuple[Transform, np.ndarray]:
        """Coordinates in which every fixed parameter stays put, and the point nearest to `x` of `transform`."""
        tied = self.transform.tied
        if not len(tied):
            return self.transform, x
        bounds = self.full.bounds
        targets = np.clip(
            self.fixed_values[tied], bounds.lower[tied] + FIXED_INSIDE_BOUND, bounds.upper[tied] - FIXED_INSIDE_BOUND
        )
        transform = ConstrainedTransform(self.transform, Parameters(tied), targets, x, np.ones(len(x)))
        if not transform.feasible:
            names = listing(self.problem.layout.names(tied))
            raise ModelError(f"The values fixed for {names} are outside the support of their variable.")
        return transform, transform.start

    def with_fixed(self, values: Mapping[Any, Any] | None) -> "Target":
        """The target with more parameters fixed, given by variable or by label."""
        return self if values is None else self.restricted(self.checked(values, "fixed="))

    def restricted(self, values: np.ndarray) -> "Target":
        """The target with more parameters fixed: those that are not NaN in the parameter vector `values`."""
        fixed_values = np.where(np.isnan(values), self.fixed_values, values)
        return replace(self.reaching(fixed_values), fixed_values=fixed_values)

    def reaching(self, theta: np.ndarray) -> "Target":
        """The same target, traced again if `theta` has a zero where the trace took a parameter to be above it.

        A model may ask whether a parameter is zero, to give the limit of a formula there.
        """
        problem = self.problem
        at_zero = (theta == 0) & problem.known_positive(self.full.bounds.lower)
        if not at_zero.any():
            return self
        by_variable = problem.layout.columns.items()
        zeros = [(name, int(i)) for name, columns in by_variable for i in np.flatnonzero(at_zero[columns])]
        return self.on(replace(problem, zeros=(*problem.zeros, *zeros)))

    def checked(self, values: Mapping[Any, Any] | None, where: str) -> np.ndarray:
        """`Layout.assign`, refusing a value outside the support."""
        layout, bounds = self.problem.layout, self.full.bounds
        vector = layout.assign(values, where)
        lower, upper = np.where(bounds.set_by_data, self.problem.support, [bounds.lower, bounds.upper])
        outside = (vector < lower) | (vector > upper)
        if outside.any():
            position = int(outside.argmax())
            raise ModelError(
                f"In {where}, {layout.labels[position]!r} is {vector[position]:g}, outside its support, "
                f"which is {lower[position]:g} to {upper[position]:g}."
            )
        return vector

    def evaluate_at(self, graphs: Sequence[Variable], theta: np.ndarray, *, lowered: bool = False) -> list[np.ndarray]:
        """`Problem.evaluate_at`, with any random effects at their conditional modes."""
        latent = self.full.latent_values(theta)
        return self.problem.evaluate_at(graphs, theta, latent, lowered=lowered)

    def on(self, problem: Problem) -> "Target":
        """The same target on a problem that differs in its data or its weights."""
        if problem.layout.shapes != self.problem.layout.shapes:
            raise ModelError("The new data change the shape of a parameter. Declare and fit a new model instead.")
        if isinstance(self.full, JointDensity) and not _is_marginal(problem):
            target = replace(self, full=self.full.on(problem))
            if self._has_transform_of(target):
                vars(target)["transform"] = self.transform
            return target
        return replace(self, full=_density(problem))

    def _has_transform_of(self, other: "Target") -> bool:
        """Whether this one's transform is made already, and serves for the same target on other data."""
        if "transform" not in vars(self) or not all(p.elementwise for p in self.problem.parameters):
            return False
        mine, theirs = self.full.bounds, other.full.bounds
        return mine.lower.tobytes() == theirs.lower.tobytes() and mine.upper.tobytes() == theirs.upper.tobytes()


def _is_marginal(problem: Problem) -> bool:
    return bool(problem.random or problem.integrated_coefficients)


def _density(problem: Problem) -> LogDensity:
    return marginal_density_of(problem) if _is_marginal(problem) else density_of(problem)


def _rebuilt(problem: Problem, *settings: Any) -> Target:
    return Target(_density(problem), *settings)


def target_of(problem: Problem, priors: bool = True, fixed: Mapping[Any, Any] | None = None) -> Target:
    """Trace a problem's log density. `priors` and `fixed` are as for `mapfit.fit`."""
    if priors not in (True, False):
        raise ModelError(f"priors= must be True or False, not {priors!r}. Priors themselves go in the model.")
    size = problem.layout.size
    if size > MOST_PARAMETERS:
        raise ModelError(
            f"The model has {size:,} parameters, and the limit is {MOST_PARAMETERS:,}. "
            "If most of them are group effects, give them a distribution and integrate them out with random=."
        )
    return Target(_density(problem), bool(priors), np.full(size, np.nan)).with_fixed(fixed)
