"""A response's distribution at the estimate, in the fitted rows or in new ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from pymc.distributions.censored import CensoredRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from mapfit.errors import ModelError, warn
from mapfit.estimate.estimate import Estimate
from mapfit.graph.rewrite import copy_graph
from mapfit.marginal.at_modes import AtModes
from mapfit.model.layout import axis_values
from mapfit.model.new_data import NewData, bind
from mapfit.model.problem import Problem, explained
from mapfit.model.pymc_compat import has_custom
from mapfit.model.responses import Response, responses_of
from mapfit.predict.distribution import (
    CannotDraw,
    ResponseDistribution,
    distribution_for_new_rows,
    distribution_of,
    runner,
    traced,
)

# Results that use random numbers only as a device are the same each time. No user is likely to share this seed.
FIXED_SEED = 0x6D6170666974
# A density that needs more whole numbers than this to add up to 1 can as well be integrated.
MOST_COUNTS = 2000


@dataclass(frozen=True, eq=False)
class Predictive:
    """`problem` holds the data, and `shape` is the response's there. Random effects are at their modes."""

    fitted: Estimate
    response: Response
    distribution: ResponseDistribution
    problem: Problem
    shape: tuple[int, ...]
    index: pd.Index | None = None  # of the user's rows, if they have labels of their own
    complete: np.ndarray | None = None  # the positions of the rows in `index`, if some were left out

    def known_at(self, theta: np.ndarray) -> dict[Variable, Any]:
        density: Any = self.fitted.target.density
        effects = density.modes(theta) if self.problem.random else None
        return self.problem.inputs_at(theta, effects) | self.distribution.size_for(self.shape)

    @cached_property
    def known(self) -> dict[Variable, Any]:
        return self.known_at(self.fitted.theta)

    @cached_property
    def discrete(self) -> bool:
        """A CustomDist for counts is often left with the default dtype, which is float."""
        y = self.response.values
        if (
            self.distribution.discrete
            or self.distribution.ndim_supp
            or not has_custom(self.distribution.rv)
            or (y % 1 > 0).any()
        ):
            return self.distribution.discrete
        try:
            return not (self.draws(15, np.random.default_rng(FIXED_SEED)) % 1 > 0).any()
        except CannotDraw:
            counts = np.arange(min(np.nanmin(y), 0), min(3 * np.nanmax(y) + 100, MOST_COUNTS))
            total = sum(np.nan_to_num(np.exp(self.evaluate("logp", np.full((1, *self.shape), k)))) for k in counts)
            return bool(np.abs(np.median(total) - 1) < 1e-4)

    def evaluate(self, method: str, values: np.ndarray) -> np.ndarray:
        """PyMC's ``logp``, ``logcdf`` and so on, at a stack of values."""
        return self.distribution.evaluate(method, self.known, values)

    def draws(self, count: int, random: np.random.Generator) -> np.ndarray:
        return self.distribution.draws(self.known, count, random)

    def function(self, graph: Variable, extra: Mapping[Variable, Any] | None = None) -> Any:
        """A graph of the law as a function of the parameter vector, given values for its other inputs."""
        density: Any = self.fitted.target.density
        data = self.problem.data | self.distribution.size_for(self.shape) | dict(extra or {})
        with explained(self.distribution.name):
            if not self.problem.random:
                return traced(density, graph, data)
            return AtModes(
                traced(density.marginal.joint, copy_graph([graph], density.natural)[0], data), density.marginal
            )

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
        axes = [*self.axes, *([] if levels is None else [levels])] or [pd.RangeIndex(1)]
        if self.complete is not None and self.index is not None:
            axes[0], width = self.index, len(table) // len(self.complete)
            positions = (self.complete[:, None] * width + np.arange(width)).ravel()
            table = table.set_axis(positions).reindex(range(len(self.index) * width))
        if len(axes) == 1:
            return table.set_axis(axes[0])
        return table.set_axis(pd.MultiIndex.from_product([axis.to_flat_index() for axis in axes]))


def fitted_index(problem: Problem, length: int) -> pd.Index | None:
    """The labels that a regression's rows have in the user's frame."""
    data = problem.specification.data if problem.specification is not None else None
    return data.frame.index[data.rows] if data is not None and len(data.rows) == length else None


def as_observed(fitted: Estimate, purpose: str, var_name: Any = None) -> list[Predictive]:
    """Each response in the fitted rows, with its censoring."""
    problem = fitted.target.problem
    if not fitted.at_maximum:
        raise ModelError(f"{purpose} needs an estimate. {fitted.findings[0].message}")
    return [
        Predictive(
            fitted, x, distribution_of(x), problem, x.values.shape, fitted_index(problem, len(np.atleast_1d(x.values)))
        )
        for x in responses_of(problem, purpose, var_name)
    ]


def on_data(fitted: Estimate, data: Any, purpose: str, var_name: Any = None) -> list[Predictive]:
    """Each response as it would be in new rows, or in the fitted ones if `data` is None."""
    old = fitted.target.problem
    new = NewData(old, old) if data is None else bind(old, data, response=False)
    if new.fitted is not old:
        fitted = replace(fitted, target=fitted.target.on(new.fitted))
    found = []
    for base in as_observed(fitted, purpose, var_name):
        problem, shape = new.sized_for(base.response, base.distribution.rv)
        distribution = distribution_for_new_rows(base.response) if new.changed else base.distribution
        distribution = _for_new_rows(base, distribution, new.changed, shape)
        index = base.index if data is None else None
        if new.complete is not None or _fits(new.index, shape):
            index = new.index
        found.append(Predictive(fitted, base.response, distribution, problem, shape, index, new.complete))
    return found


def _fits(index: pd.Index | None, shape: tuple[int, ...]) -> bool:
    return index is not None and shape[:1] == (len(index),)


def _for_new_rows(
    base: Predictive, distribution: ResponseDistribution, changed: set[Variable], shape: tuple[int, ...]
) -> ResponseDistribution:
    """Without censoring that records how long each row was followed, which is no part of a prediction.

    Such a limit is infinite wherever the event was seen. Any other, as in a Tobit model, belongs to the response.
    """
    step, inner = distribution.declared.owner, distribution.uncensored or distribution.untruncated
    if inner is None:
        return distribution
    if not isinstance(step.op, CensoredRV | TruncatedRV):
        return _for_new_rows(base, inner, changed, shape)
    for position, limit in enumerate(step.inputs[-2:] if base.problem.specification is None else ()):
        values = np.atleast_1d(
            distribution.once(("limit", position), partial(_runner_of, distribution, limit))(base.known)
        )
        if (values == values[:1]).all() or changed & set(ancestors([limit])):
            continue
        if distribution.uncensored and np.isinf(values).any():
            return _for_new_rows(base, inner, changed, shape)
        if shape != base.shape:
            warn(
                f"Each fitted row of {distribution.name!r} has its own censoring or truncation limit, "
                "and the new rows are "
                "taken to have none. To give them limits, declare those with pm.Data and put them in the new data."
            )
            return _for_new_rows(base, inner, changed, shape)
    return distribution


def _runner_of(distribution: ResponseDistribution, graph: Variable) -> Callable:
    return runner(distribution.lower(graph))
