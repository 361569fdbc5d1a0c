"""A response's distribution at the estimate, in the fitted rows or in new ones."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from mapfit.errors import ModelError, listing, warn
from mapfit.estimate.estimate import Estimate
from mapfit.graph.rewrite import copy_graph
from mapfit.hessian.protocols import VectorFunction
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.discrete import DiscreteGivenData, is_cut_short, reach_for
from mapfit.marginal.discrete_means import function_of
from mapfit.marginal.unseen import beyond
from mapfit.model.layout import axis_values
from mapfit.model.new_data import NewData, bind, new_rows
from mapfit.model.new_points import covariance_inputs, effects_by_row, moved_points, with_points_appended
from mapfit.model.new_units import before_data, with_new_units
from mapfit.model.problem import Problem, explained
from mapfit.model.responses import Response, responses_of
from mapfit.model.usage import sources
from mapfit.predict.distribution import (
    CannotDraw,
    Inputs,
    ResponseDistribution,
    distribution_for_new_rows,
    distribution_of,
)

# Results that use random numbers only as a device are the same each time. No user is likely to share this seed.
FIXED_SEED = 0x6D6170666974
# This many draws of each element show where its values lie, and whether they are whole.
TRIAL_DRAWS = 15
# A density that needs more whole numbers than this to add up to 1 can as well be integrated.
MOST_COUNTS = 2000
# Probabilities that add up to 1 this closely are all of a distribution.
TOTAL_PROBABILITY_ERROR = 1e-4
# Effects with no response change the log-likelihood by less than this, even through a nearly singular covariance.
SAME_MODEL = 1e-5


@dataclass(frozen=True, eq=False)
class Predictive:
    """A response's `distribution` at the estimate `fitted`, with random effects at their conditional modes.

    `problem` holds the data of the rows to predict, and `shape` is the response's shape there. `response` has
    the values that were fitted.
    """

    fitted: Estimate
    response: Response
    distribution: ResponseDistribution
    problem: Problem
    shape: tuple[int, ...]
    index: pd.Index | None = None  # of the user's rows, if they have labels of their own
    complete: np.ndarray | None = None  # the positions of the rows in `index`, if some were left out
    has_new_units: bool = False  # whether discrete variables have their own distribution, and not that given the data
    drawn: Mapping[str, np.ndarray] = field(default_factory=dict)  # values at which those are held instead
    as_fitted: Problem | None = None  # before `fitted` got any effects for new groups

    @property
    def size(self) -> int:
        """The number of the response's elements."""
        return math.prod(self.shape)

    @property
    def positions(self) -> np.ndarray:
        """Each element's position in the flat response, in the response's shape."""
        return np.arange(self.size).reshape(self.shape)

    @cached_property
    def is_mixture(self) -> bool:
        """Whether the distribution depends on discrete variables that were summed out."""
        return bool(self.problem.summed and not self.drawn and self.problem.discrete_in(self.distribution.rv))

    @cached_property
    def _discrete_problem(self) -> Problem:
        """The problem whose sum gives the distribution of the discrete variables."""
        if not self.has_new_units:
            return self.fitted.target.problem
        problem = before_data(self.problem)
        if not is_cut_short(problem):
            return problem
        point = problem.joint_vector(self.fitted.theta)
        return replace(problem, reach=reach_for(problem, point, (), np.inf))

    @cached_property
    def _discrete(self) -> DiscreteGivenData:
        return DiscreteGivenData(self._discrete_problem)

    def given_discrete(self, random: np.random.Generator) -> "Predictive":
        """The distribution at one draw of any discrete variables, as if they had been fixed there."""
        if not self.is_mixture:
            return self
        inputs = self.inputs_at(self.fitted.theta, random, draws_effects=False)
        drawn = {p.name: inputs[p.value] for p in self.problem.structure.parameters_named(self.problem.summed)}
        return replace(self, drawn=drawn)

    def inputs_at(
        self, theta: np.ndarray, random: np.random.Generator | None = None, draws_effects: bool = True
    ) -> Inputs:
        """The inputs of the distribution's graphs at a parameter vector. With `random`, latent variables are drawn."""
        latent = self.fitted.target.density.latent_values(theta, random if draws_effects else None)
        if self.drawn:
            latent = {**latent, **self.drawn}
        elif random is None or not self.is_mixture:
            self.problem.refuse_summed(self.distribution.rv, f"The distribution of {self.response.name!r}")
        else:
            latent = latent | self._discrete.draws(self.problem.joint_vector(theta, latent), random)
        return self.problem.inputs_at(theta, latent) | self.distribution.size_for(self.shape)

    @cached_property
    def some_inputs(self) -> Inputs:
        """`inputs`, for what is the same at any values of discrete variables, as a shape is."""
        return self.given_discrete(np.random.default_rng(FIXED_SEED)).inputs

    @cached_property
    def inputs(self) -> Inputs:
        """The inputs of the distribution's graphs at the estimate."""
        return self.inputs_at(self.fitted.theta)

    @cached_property
    def logp(self) -> Callable[[np.ndarray], np.ndarray]:
        """The log density, as a function of a stack of values of shape (count, *shape)."""
        return self.distribution.bound(self.distribution.logp, self.inputs)

    @cached_property
    def logcdf(self) -> Callable[[np.ndarray], np.ndarray]:
        """log P(Y <= value), as a function of a stack of values, for a distribution that has a CDF."""
        return self.distribution.bound(self.distribution.logcdf, self.inputs)

    def draws(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Independent responses, of shape (count, *shape)."""
        if not self.is_mixture:
            return self.distribution.draws(self.inputs, count, random)
        each = (self.inputs_at(self.fitted.theta, random, draws_effects=False) for _ in range(count))
        return np.stack([self.distribution.draw(inputs, random) for inputs in each])

    def function(self, graph: Variable, extra: Inputs | None = None) -> VectorFunction:
        """A graph of the distribution as a function of the parameter vector, with `extra` for its other inputs."""
        data = self.problem.data | self.distribution.size_for(self.shape) | dict(extra or {})
        with explained(self.distribution.name):
            problem = self._discrete_problem if self.problem.discrete_in(graph) else None
            return function_of(self.fitted.target.density, graph, data, problem)

    def with_distribution(
        self, distribution: ResponseDistribution, extra: Inputs | None = None, shape: tuple[int, ...] | None = None
    ) -> "Predictive":
        """Another distribution of the response, or of a part with this `shape`. `extra` holds its further inputs."""
        problem = self.problem if extra is None else self.problem.with_inputs(self.problem.data | dict(extra))
        return replace(self, distribution=distribution, problem=problem, shape=self.shape if shape is None else shape)

    @cached_property
    def discrete(self) -> bool:
        """Whether the response is a count. A CustomDist for counts is often left with the default dtype, float."""
        distribution, y = self.distribution, self.response.values
        if distribution.discrete:
            return True
        if distribution.ndim_supp or not distribution.is_custom or (y % 1 > 0).any():
            return False
        try:
            return not (self.draws(TRIAL_DRAWS, np.random.default_rng(FIXED_SEED)) % 1 > 0).any()
        except CannotDraw:
            counts = np.arange(min(np.nanmin(y), 0), min(3 * np.nanmax(y) + 100, MOST_COUNTS))
            total = sum(np.nan_to_num(np.exp(self.logp(np.full((1, *self.shape), k)))) for k in counts)
            return bool(np.abs(np.median(total) - 1) < TOTAL_PROBABILITY_ERROR)

    def just_below(self, values: np.ndarray) -> np.ndarray:
        """The previous count or float, at which the CDF is P(Y < value)."""
        return values - 1 if self.discrete else np.nextafter(values, -np.inf)

    # Graphs for `Fit.derived`, which knows the model's variables and the fitted data only

    @cached_property
    def parameters(self) -> list[Variable]:
        """The distribution's parameters as graphs of the model's variables, with any new data as constants."""
        old = self.fitted.target.problem
        new_values = {x: pt.as_tensor(value) for x, value in self.problem.data.items() if value is not old.data[x]}
        if not new_values:
            return self.distribution.parameters
        return copy_graph(self.distribution.parameters, new_values | {rv: rv for rv in old.structure.values})

    @cached_property
    def has_rows(self) -> list[bool]:
        """Which of `parameters` have an entry for each row."""
        shape = self.response.values.shape
        if len(shape) != 1:
            raise ModelError(f"{self.response.name!r} has shape {shape}, but this needs one value a row.")
        return [value.shape[:1] == shape for value in self.at_estimate(*self.distribution.parameters)]

    def parameters_in(self, rows: np.ndarray) -> list[Variable]:
        """The `parameters` of the rows at these positions, which may repeat."""
        index = pt.as_tensor(rows)  # PyTensor would look through an array's elements one by one
        return [x[index] if has_rows else x for x, has_rows in zip(self.parameters, self.has_rows, strict=True)]

    def at_estimate(self, *graphs: Variable) -> list[np.ndarray]:
        """The values of graphs of the model's variables."""
        with explained(self.distribution.name):
            return self.fitted.target.evaluate_at(graphs, self.fitted.theta)

    # Labels

    @cached_property
    def axes(self) -> list[pd.Index]:
        """The labels along each axis, for the complete rows."""
        dims = self.problem.dims.get(self.response.name, ())
        values = axis_values(self.shape, dims, self.problem.coords)
        names = [*dims, *[None] * len(values)]
        axes = [pd.Index(axis, name=name, tupleize_cols=False) for axis, name in zip(values, names, strict=False)]
        if self.index is not None:
            axes[0] = self.index if self.complete is None else self.index[self.complete]
        return axes

    def labelled(self, table: pd.DataFrame, levels: pd.Index | None = None) -> pd.DataFrame:
        """A table of the flattened elements, indexed by them. Incomplete rows of the user's frame are NaN."""
        axes = list(self.axes) if levels is None else [*self.axes, levels]
        if not axes:
            axes = [pd.RangeIndex(1)]
        if self.complete is not None and self.index is not None:
            axes[0] = self.index
            width = len(table) // len(self.complete)
            positions = (self.complete[:, None] * width + np.arange(width)).ravel()
            table = table.set_axis(positions).reindex(range(len(self.index) * width))
        return table.set_axis(product_index(axes))


def product_index(axes: list[pd.Index]) -> pd.Index:
    """The labels of the flattened elements of an array with these axes."""
    return axes[0] if len(axes) == 1 else pd.MultiIndex.from_product([axis.to_flat_index() for axis in axes])


def parameters_near(fitted: Estimate, moves: np.ndarray) -> list[np.ndarray]:
    """A parameter vector for each of `moves` (count, k), in units of the k columns of the covariance factor.

    They are made on the unconstrained scale, and so stay inside the bounds.
    """
    if not fitted.converged:
        raise ModelError(f"These limits need a covariance of the estimates. {fitted.findings[0].message}")
    return fitted.points_near(moves)


def fitted_index(problem: Problem, length: int) -> pd.Index | None:
    """The labels that a regression's `length` rows have in the user's frame, or None if it has no such frame."""
    if problem.specification is None:
        return None
    data = problem.specification.data
    return data.frame.index[data.rows] if len(data.rows) == length else None


def in_fitted_rows(fitted: Estimate, response: Response) -> Predictive:
    """One response in the fitted rows, with its censoring."""
    problem = fitted.target.problem
    index = fitted_index(problem, len(np.atleast_1d(response.values)))
    return Predictive(fitted, response, distribution_of(response), problem, response.values.shape, index)


def as_observed(fitted: Estimate, purpose: str, var_name: Any = None) -> list[Predictive]:
    """Each response, or the one named, in the fitted rows and with its censoring. `purpose` begins any error."""
    fitted.require_maximum(purpose)
    return [in_fitted_rows(fitted, response) for response in responses_of(fitted.target.problem, purpose, var_name)]


def on_data(fitted: Estimate, data: Any, purpose: str, var_name: Any = None, groups: bool = True) -> list[Predictive]:
    """Each response, or the one named, as it would be in the rows of `data`, or in the fitted ones if that is None.

    Without `groups`, a frame needs no columns for a formula's grouping factors.
    """
    fitted, new = _bound(fitted, data, groups)
    found = []
    for old in as_observed(fitted, purpose, var_name):
        predictive = old if data is None else _in_new_rows(old, new)
        distribution = _without_follow_up(old, predictive.distribution, new.changed, predictive.shape)
        found.append(replace(predictive, distribution=distribution))
    return found


def uncensored_on_data(fitted: Estimate, response: Response, data: Any = None) -> Predictive:
    """One response before any censoring or late entry, in the rows of `data`, or else in the fitted ones."""
    fitted, new = _bound(fitted, data)
    predictive = in_fitted_rows(fitted, replace(response, problem=new.fitted))
    if data is not None:
        predictive = _in_new_rows(predictive, new)
    distribution = predictive.distribution.uncensored
    if distribution.wrapper is not None and distribution.wrapper.kind == "entry":
        distribution = distribution.inner
    return replace(predictive, distribution=distribution)


def _bound(fitted: Estimate, data: Any, groups: bool = True) -> tuple[Estimate, NewData]:
    """The data bound for prediction, and the same estimate with a random effect for each new group in them."""
    problem = fitted.target.problem
    new = NewData(problem, problem) if data is None else bind(problem, data, response=False, groups=groups)
    if new.fitted is not problem:
        grown = replace(fitted, target=fitted.target.on(new.fitted))
        if abs(_old_rows(grown, problem) - _old_rows(fitted, problem)) > SAME_MODEL:
            raise ModelError(
                f"The new data have a new group, which would change the others' {listing(problem.random)}, as it does "
                "if they are tied to a total or to their mean. Declare independent effects to predict for new groups."
            )
        fitted = grown
    return fitted, new


def _old_rows(fitted: Estimate, old: Problem) -> float:
    """The log-likelihood given the effects: those that `old` has at their modes, and any further ones beside theirs."""
    density, problem = fitted.target.full, fitted.target.problem
    if not isinstance(density, MarginalDensity) or problem.summed:
        return math.nan
    latent = {name: x + beyond(old, name, x.shape) for name, x in density.latent_values(fitted.theta).items()}
    terms = [x.graph for x in problem.structure.terms if x.kind == "observed"]
    return sum(np.nansum(rows) for rows in problem.evaluate_at(terms, fitted.theta, latent, lowered=True))


def with_rows_appended(fitted: Estimate, data: Any) -> Estimate | None:
    """The estimate with the rows of `data` after its own, if each of those is a new point with its own effects."""
    target = fitted.target
    if data is None or not target.random or not (covariance_inputs(target.problem) or effects_by_row(target.problem)):
        return None
    problem = with_points_appended(new_rows(target.problem, data))
    if problem is None:
        return None
    extended = replace(fitted, target=target.on(problem))
    # A summary of the rows, such as their mean, would make it another model.
    return extended if abs(_rows_at_modes(extended) - _rows_at_modes(fitted)) < SAME_MODEL else None


def _rows_at_modes(fitted: Estimate) -> float:
    """The log-likelihood given the random effects, at their modes. It is NaN if they have none."""
    density = fitted.target.full
    assert isinstance(density, MarginalDensity)
    mode = density.marginal.mode(fitted.theta)
    return math.nan if mode is None else density.marginal.joint.only("likelihood").evaluate(mode.point, 0).value


def _in_new_rows(old: Predictive, new: NewData) -> Predictive:
    problem, shape = new.sized_for(old.response, old.distribution.rv)
    index = new.index
    if index is not None and new.complete is None and shape[:1] != (len(index),):
        index = None
    if not new.changed:
        return Predictive(old.fitted, old.response, old.distribution, problem, shape, index, new.complete)
    if moved_points(new):
        raise ModelError(
            f"{listing(repr(x.name) for x in moved_points(new))} sets the covariance of the random effects, whose "
            "values are known at the fitted points only. predict takes new points if each row of one response has one. "
            "If the rows pick their points by number, pass the new points after the old ones."
        )
    own = effects_by_row(new.fitted) if shape[:1] != old.shape[:1] else []
    if not sources([old.distribution.rv]).isdisjoint(new.fitted.structure.named[name] for name in own):
        raise ModelError(
            f"Each fitted row has its own element of {listing(own)}, and the new rows have none. predict and simulate "
            "add them if there is one response, all that it reads by row is a pm.Data, and a series has dims=."
        )
    distribution, kept = distribution_for_new_rows(old.response)
    problem, has_new_units = with_new_units(new.fitted, problem)
    predictive = Predictive(old.fitted, old.response, distribution, problem, shape, index, new.complete, has_new_units)
    if kept.opaque or kept.by_block:
        with explained(distribution.name):
            kept.check(old.some_inputs, predictive.some_inputs)
    return predictive


def _without_follow_up(
    old: Predictive, distribution: ResponseDistribution, changed: set[Variable], shape: tuple[int, ...]
) -> ResponseDistribution:
    """Without late entry, or censoring that records how long each row was followed: no part of a prediction.

    Such a limit is infinite wherever the event was seen. Any other, as in a Tobit model, belongs to the response.
    """
    wrapper = distribution.wrapper
    if wrapper is None:
        return distribution
    if wrapper.kind in ("interval", "entry"):
        return _without_follow_up(old, distribution.inner, changed, shape)
    if old.problem.specification is not None:  # a formula reads its limits from the new rows
        return distribution
    for limit in (wrapper.lower, wrapper.upper):
        values = np.atleast_1d(distribution.evaluate(limit, old.some_inputs))
        if (values == values[:1]).all() or changed & set(ancestors([limit])):
            continue
        if wrapper.censors and np.isinf(values).any():
            return _without_follow_up(old, distribution.inner, changed, shape)
        if shape != old.shape:
            warn(
                f"Each fitted row of {distribution.name!r} has its own censoring or truncation limit, and the new "
                "rows are taken to have none. To give them limits, declare those with pm.Data and put them in the "
                "new data."
            )
            return _without_follow_up(old, distribution.inner, changed, shape)
    return distribution
