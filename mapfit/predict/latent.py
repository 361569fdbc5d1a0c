"""A fitted response's distribution before any censoring, for chosen rows of old or new data."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable

from mapfit.distributions.censoring import WindowedRV
from mapfit.distributions.hazard import HazardRV
from mapfit.errors import ModelError, listing
from mapfit.estimate.estimate import Estimate
from mapfit.graph.rewrite import copy_graph
from mapfit.model.new_data import bind, with_fitted_statistics
from mapfit.model.problem import explained
from mapfit.model.responses import Response, responses_of
from mapfit.predict.distribution import distribution_of


@dataclass(frozen=True, eq=False)
class Latent:
    """A distribution whose `parameters` are graphs of the model's variables.

    Those marked `by_row` have one entry for each of `labels`. `labels` is None if all rows are alike.
    """

    name: str
    op: Any
    parameters: tuple[Variable, ...]
    by_row: tuple[bool, ...]
    labels: pd.Index | None

    def at(self, rows: np.ndarray) -> list[Variable]:
        """The parameters of these rows, which may repeat."""
        return [p[rows] if varies else p for p, varies in zip(self.parameters, self.by_row, strict=True)]

    def variable(self, rows: np.ndarray) -> Variable:
        """The distribution of these rows, for one of PyMC's own."""
        if isinstance(self.op, RandomVariable):
            return self.op(*self.at(rows), rng=pt.random.shared_rng(seed=0), return_next_rng=True)[1]
        return self.op.rebuild_rv(*self.at(rows))

    def log_survival(self, rows: np.ndarray, times: np.ndarray) -> Variable:
        """The log probability that each row outlasts its time, counted from time 0 and not from entry."""
        if isinstance(self.op, HazardRV):
            return -self.op.hazard.since(None, times, self.at(rows))
        return pm.logccdf(self.variable(rows), pt.as_tensor(times))

    def crossed(self, rows: np.ndarray, values: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray, pd.Index]:
        """Every pair of a row and a value, with the index of their table."""
        index = pd.Index(values, name=name)
        if self.labels is not None:
            index = pd.MultiIndex.from_product([self.labels[rows].to_flat_index(), values], names=["row", name])
        return np.repeat(rows, len(values)), np.tile(values, len(rows)), index


@np.errstate(all="ignore")
def evaluate(estimate: Estimate, *graphs: Any) -> list[np.ndarray]:
    """Graphs of the model's variables, at the estimate."""
    return estimate.target.evaluate_at([pt.as_tensor(x) for x in graphs], estimate.theta)


def response_of(estimate: Estimate, var_name: str | None, purpose: str) -> Response:
    responses = responses_of(estimate.target.problem, purpose, var_name)
    if len(responses) > 1:
        names = listing(repr(response.name) for response in responses)
        raise ModelError(f"{purpose} is for one observed variable, and the model has {names}. Choose with var_name=.")
    return responses[0]


def weights_of(estimate: Estimate, response: Response) -> np.ndarray:
    """How many times each of a response's rows counts: not at all if it is missing."""
    weights, term = estimate.target.problem.weights, estimate.target.full.rows.terms[response.name]
    return ~np.isnan(response.values) * (1.0 if weights is None else weights[term.first :][: term.length])


def uncensored(variable: Variable) -> Variable:
    return uncensored(variable.owner.inputs[0]) if isinstance(variable.owner.op, WindowedRV | CensoredRV) else variable


def latent_of(estimate: Estimate, observed: Response, data: Any = None) -> Latent:
    """The distribution of an observed variable in the fitted rows, or in those of `data`."""
    problem, name, response = estimate.target.problem, observed.name, observed.values
    node = uncensored(distribution_of(observed).declared).owner
    if isinstance(node.op, HazardRV):
        parameters = list(node.op.split(node.inputs)[1])
    elif isinstance(node.op, RandomVariable) or getattr(node.op, "extended_signature", None):
        parameters = list(node.op.dist_params(node))
    else:
        raise ModelError(f"The distribution of {name!r} does not have plain parameters for each row.")
    values = evaluate(estimate, *parameters)
    if response.ndim != 1:
        raise ModelError(f"{name!r} has shape {response.shape}, but this needs one value a row.")
    by_row = tuple(value.shape[:1] == response.shape for value in values)
    specification = problem.specification
    labels: pd.Index | None = pd.RangeIndex(len(response))
    if data is None:
        if all((value == value[0]).all() for value, varies in zip(values, by_row, strict=True) if varies):
            labels = None
        elif specification is not None and len(specification.data.rows) == len(response):
            labels = specification.data.frame.index[specification.data.rows]
        return Latent(name, node.op, tuple(parameters), by_row, labels)

    new = bind(problem, data, response=False)
    if new.complete is not None:
        row = np.setdiff1d(np.arange(len(new.index)), new.complete)[0]
        raise ModelError(f"Row {row} of `data` lacks a value that the model needs.")
    labels = new.index if new.from_frame else None
    changed = {x: pt.as_tensor(new.problem.data[x]) for x in new.changed}
    parameters = [with_fitted_statistics(problem, x, len(response)) for x in parameters]
    parameters = copy_graph(parameters, changed | {x: x for x in problem.structure.values})
    with explained(name):
        lengths = set(map(len, evaluate(estimate, *compress(parameters, by_row))))
    if len(lengths) > 1:
        raise ModelError(f"The new data give the parameters of {name!r} {listing(sorted(lengths))} rows.")
    labels = pd.RangeIndex(max(lengths, default=1)) if labels is None else labels
    return Latent(name, node.op, tuple(parameters), by_row, labels)


def chosen_rows(latent: Latent, data: Any, rows: Any) -> np.ndarray:
    """The positions of the rows that a table is for."""
    if latent.labels is None:
        return np.zeros(1, int)
    if rows is None and data is None:
        raise ModelError(
            f"The distribution of {latent.name!r} differs from row to row. Give the covariates of interest as "
            "data=, or choose among the fitted rows with rows=, such as rows=-1 for the last."
        )
    try:
        return np.atleast_1d(np.arange(len(latent.labels))[slice(None) if rows is None else rows])
    except IndexError:
        raise ModelError(f"rows= must be positions among the {len(latent.labels)} rows, not {rows!r}.") from None


def numbers(values: Any, name: str, above: float, below: float = np.inf) -> np.ndarray:
    """An argument as a vector of numbers that lie strictly between two limits."""
    try:
        array = np.array(values, float, ndmin=1)
    except (TypeError, ValueError):
        raise ModelError(f"`{name}` must be numbers, not {values!r}.") from None
    if array.ndim != 1 or not len(array) or not ((array > above) & (array < below)).all():
        limits = [f" {word} {limit:g}" for word, limit in (("above", above), ("below", below)) if np.isfinite(limit)]
        raise ModelError(f"`{name}` must be one or more finite numbers{' and'.join(limits)}, not {values!r}.")
    return array
