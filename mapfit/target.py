"""What is to be maximised: a problem, with or without its priors, with some parameters held."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mapfit.errors import ModelError, listing
from mapfit.hessian.constrained import ConstrainedChart, Selection
from mapfit.hessian.density import Density, density_of
from mapfit.hessian.transforms import Chart, DeclaredChart
from mapfit.marginal.density import marginal_density_of
from mapfit.model.problem import Problem

# The Hessian is dense: at this size it takes 200 MB, and one factorisation takes about a second.
MOST_PARAMETERS = 5_000
# No coordinate of a joint transform reaches an edge, so a value fixed there is held this far inside.
NEARLY_ON_EDGE = 1e-12


@dataclass(frozen=True, eq=False)
class Target:
    """`full` has every term of the model. `held` has the value of each fixed parameter, and NaN elsewhere."""

    full: Density
    priors: bool
    held: np.ndarray

    def __reduce__(self) -> tuple:
        return _rebuilt, (self.problem, self.priors, self.held)

    @property
    def problem(self) -> Problem:
        return self.full.problem

    @property
    def random(self) -> tuple[str, ...]:
        """The variables that are integrated out."""
        return self.problem.random

    @cached_property
    def joint(self) -> "Target":
        """The target with its random effects as parameters. There may be too many for a dense Hessian."""
        if not self.random:
            return self
        held = np.full(self.problem.joint.layout.size, np.nan)
        for name, values in self.problem.layout.point(self.held).items():
            held[self.problem.joint.layout.columns[name]] = values
        return Target(density_of(self.problem.joint), self.priors, held)

    @cached_property
    def density(self) -> Density:
        """The terms that are maximised."""
        return self.full.only("likelihood", *(("prior", "penalty") if self.priors else ()))

    @cached_property
    def prior_names(self) -> tuple[str, ...]:
        """The priors and penalties that move the maximum. With none, it is the MLE."""
        free = np.isnan(self.held)
        return tuple(x.name for x in self.density.addends if x.role != "likelihood" and x.function.involves(free))

    @cached_property
    def declared(self) -> DeclaredChart:
        return DeclaredChart(self.problem, self.full.bounds, self.held)

    def chart_at(self, x: np.ndarray) -> tuple[Chart, np.ndarray]:
        """Coordinates in which every held parameter stays put, and the point nearest to `x` of `declared`."""
        if not len(tied := self.declared.tied):
            return self.declared, x
        bounds = self.full.bounds
        targets = np.clip(self.held[tied], bounds.lower[tied] + NEARLY_ON_EDGE, bounds.upper[tied] - NEARLY_ON_EDGE)
        chart = ConstrainedChart(self.declared, Selection(tied), targets, x, np.ones(len(x)))
        if not np.isfinite(chart.anchor).all():
            names = listing(self.problem.layout.names(tied))
            raise ModelError(f"The values fixed for {names} are outside the support of their variable.")
        return chart, chart.anchor[chart.kept]

    def holding(self, values: Mapping[Any, Any] | None, where: str = "fixed=") -> "Target":
        """The target with more parameters held, given by variable or by label."""
        held = self.checked(values, where)
        return replace(self, held=np.where(np.isnan(held), self.held, held))

    def checked(self, values: Mapping[Any, Any] | None, where: str) -> np.ndarray:
        """`Layout.assign`, refusing a value outside the support."""
        layout, bounds = self.problem.layout, self.full.bounds
        vector = layout.assign(values, where)
        lower, upper = np.where(bounds.set_by_data, self.problem.support, [bounds.lower, bounds.upper])
        for position in np.flatnonzero((vector < lower) | (vector > upper)):
            raise ModelError(
                f"In {where}, {layout.labels[position]!r} is {vector[position]:g}, outside its support, "
                f"which is {lower[position]:g} to {upper[position]:g}."
            )
        return vector

    def with_data(self, values: Mapping[str, Any]) -> "Target":
        """The same target on new values of `pm.Data` and observed variables."""
        return self.on(self.problem.with_data(values))

    def on(self, problem: Problem) -> "Target":
        """The same target on a problem that differs in its data or its weights."""
        if problem.layout.shapes != self.problem.layout.shapes:
            raise ModelError("The new data change the shape of a parameter. Declare and fit a new model instead.")
        return replace(self, full=_density(problem))


def _density(problem: Problem) -> Density:
    return marginal_density_of(problem) if problem.random else density_of(problem)


def _rebuilt(problem: Problem, priors: bool, held: np.ndarray) -> Target:
    return Target(_density(problem), priors, held)


def target_of(problem: Problem, priors: bool = True, fixed: Mapping[Any, Any] | None = None) -> Target:
    if priors not in (True, False):
        raise ModelError(f"priors= must be True or False, not {priors!r}. Priors themselves go in the model.")
    if (size := problem.layout.size) > MOST_PARAMETERS:
        raise ModelError(
            f"The model has {size:,} parameters, and the limit is {MOST_PARAMETERS:,}. "
            "If most of them are group effects, give them a distribution and integrate them out with random=."
        )
    return Target(_density(problem), bool(priors), np.full(size, np.nan)).holding(fixed)
