"""New responses at any parameter vector, and the target that they give."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

import numpy as np
from pytensor.graph.traversal import ancestors

from mapfit.compat.pymc import partly_observed_parts
from mapfit.errors import ModelError, checked_count, generator
from mapfit.estimate.estimate import Estimate
from mapfit.hessian.density import Bounds, JointDensity
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.unseen import sampler_of
from mapfit.model.problem import Problem
from mapfit.model.responses import Response, responses_of
from mapfit.model.usage import sources
from mapfit.predict.distribution import CannotDraw, Inputs, ResponseDistribution, distribution_for, distribution_of
from mapfit.predict.predictive import as_observed, on_data, with_rows_appended
from mapfit.target import Target

if TYPE_CHECKING:
    import xarray as xr

# The distribution and the shape of each response.
type Distributions = Mapping[Response, tuple[ResponseDistribution, tuple[int, ...]]]


# For each density, the parameters at which new effects were last drawn through it, and its `sampler_of` there.
_samplers: WeakKeyDictionary[MarginalDensity, tuple[np.ndarray, MarginalDensity | None]] = WeakKeyDictionary()


def _draw_latents(problem: Problem, inputs: dict, random: np.random.Generator, after: str | None = None) -> None:
    """Put new latent variables in `inputs`: all, or those that depend on the observed variable `after`."""
    named = problem.structure.named
    for p in problem.structure.parameters_named([*problem.random, *problem.summed]):
        is_with_response = partly_observed_parts(named[p.name]) is not None
        if not is_with_response and (after is None or named[after] in ancestors([named[p.name]])):
            distribution = distribution_for(problem, p.name)
            size = distribution.size_for(problem.shape_of(p.name))
            inputs[p.value] = distribution.draw(inputs | size, random)


def _with_new_latents(target: Target, problem: Problem, theta: np.ndarray, random: np.random.Generator) -> dict:
    """The inputs of `problem` with new latent variables. Effects that PyMC cannot draw come from their density."""
    inputs = problem.inputs_at(theta)
    try:
        _draw_latents(problem, inputs, random)
    except CannotDraw:
        density = target.full
        read = sources([term.graph for term in problem.structure.terms if term.name in problem.random])
        is_as_fitted = all(np.array_equal(problem.data[x], old) for x, old in target.problem.data.items() if x in read)
        if not isinstance(density, MarginalDensity) or problem.summed or not is_as_fitted:
            raise
        known = _samplers.get(density)
        if known is None or not np.array_equal(known[0], theta):
            known = _samplers[density] = theta.copy(), sampler_of(density, theta)
        if known[1] is None:
            raise
        return problem.inputs_at(theta, known[1].latent_values(theta, random))
    return inputs


def draw_responses(
    target: Target, problem: Problem, distributions: Distributions, theta: np.ndarray, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """One value of each response by name in the rows of `problem`, after new latent variables.

    What depends on a response, whether observed or latent, follows its new value.
    """
    inputs = _with_new_latents(target, problem, theta, random)
    drawn = {}
    for response, (distribution, shape) in distributions.items():
        drawn[response.name] = distribution.draw(inputs | distribution.size_for(shape), random)
        if response.holder is None or len(distributions) == 1:
            continue
        values = inputs[response.holder] = drawn[response.name]
        if response.is_split and shape == response.values.shape:
            (missing,) = problem.structure.parameters_named([f"{response.name}_unobserved"])
            inputs[response.holder], inputs[missing.value] = values[response.present], values[~response.present]
        _draw_latents(problem, inputs, random, response.term)
    return drawn


def _many_responses(
    fitted: Estimate, problem: Problem, distributions: Distributions, count: int, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """`count` values of each response by name, along a first axis."""
    theta = fitted.theta
    if len(distributions) > 1 or problem.random or problem.summed:
        draws = [draw_responses(fitted.target, problem, distributions, theta, random) for _ in range(count)]
        return {name: np.stack([draw[name] for draw in draws]) for name in draws[0]}
    # No draw waits for another, so a series takes one loop over its steps for all of them.
    [(response, (distribution, shape))] = distributions.items()
    return {response.name: distribution.draws(problem.inputs_at(theta) | distribution.size_for(shape), count, random)}


@np.errstate(all="ignore")
def simulate(fitted: Estimate, n: int, data: Any, random_seed: Any) -> "xr.Dataset":
    """`n` new values of each response, along a first dimension ``draw``. See `Fit.simulate`."""
    import xarray as xr

    count, random = checked_count(n), generator(random_seed)
    extended = with_rows_appended(fitted, data)
    if extended is not None:
        [old], drawn = as_observed(fitted, "simulate"), simulate(extended, count, None, random)
        rows = drawn[old.response.name].dims[1]
        drawn = drawn.isel({rows: slice(old.shape[0], None)})
        return drawn.assign_coords({rows: getattr(data, "index", np.arange(drawn.sizes[rows]))})
    found = as_observed(fitted, "simulate") if data is None else on_data(fitted, data, "simulate")
    problem = found[0].problem
    distributions = {x.response: (x.distribution, x.shape) for x in found}
    draws = _many_responses(found[0].fitted, problem, distributions, count, random)
    draw_dim = "draw_" if "draw" in {*problem.structure.named, *problem.coords} else "draw"
    arrays = {}
    for predictive in found:
        name = predictive.response.name
        coords = {draw_dim: np.arange(count)}
        dims = [*problem.dims.get(name, ()), *[None] * len(predictive.shape)]
        for k, axis in enumerate(predictive.axes):
            coords[dims[k] or f"{name}_dim_{k}"] = np.asarray(axis.to_flat_index())
        arrays[name] = xr.DataArray(draws[name], coords, list(coords))
    return xr.Dataset(arrays)


def _feeds_back(response: Response) -> bool:
    """Whether the response's own values also set its distribution, as its lags or its censoring limits."""
    own = sources([response.problem.structure.responses[response.term]])
    return any(x in response.problem.data for x in own & sources([distribution_of(response).rv]))


@dataclass(frozen=True, eq=False)
class Simulator:
    """Draws data sets from a target's model. It pickles, so it can be part of the work for an executor."""

    target: Target

    def __reduce__(self) -> tuple:
        return Simulator, (self.target,)

    @cached_property
    def responses(self) -> list[Response]:
        """The observed variables."""
        return responses_of(self.target.problem, "Simulation")

    def draw(self, theta: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
        """One value of each observed variable."""
        distributions = {response: (distribution_of(response), response.values.shape) for response in self.responses}
        return draw_responses(self.target, self.target.problem, distributions, theta, random)

    def check(self, theta: np.ndarray) -> None:
        """Raise a ModelError if `simulated` would not give a data set from the model."""
        problem, responses = self.target.problem, self.responses
        for term in problem.structure.terms:
            if term.kind == "potential" and term.name not in problem.penalties:
                raise ModelError(
                    f"The Potential {term.name!r} is part of the likelihood and cannot be simulated. Declare it "
                    "as an observed variable, or resample the rows instead."
                )
        for response in responses:
            if response.holder is None or _feeds_back(response):
                raise ModelError(
                    f"A simulated {response.name!r} cannot be put in place of the real one, which is computed from a "
                    "pm.Data or also sets its own distribution. Pass observed= an array, or resample the rows instead."
                )
        has_latents = problem.random or problem.summed or self.target.integrated.any()
        if problem.weights is not None and (len(responses) > 1 or has_latents or (problem.weights % 1).any()):
            raise ModelError(
                "With weights, each copy of a row needs a response of its own. That takes whole weights, one observed "
                "variable, no latent ones and no REML. Repeat the rows in the data, or resample the rows instead."
            )
        with np.errstate(all="ignore"):
            self.draw(theta, np.random.default_rng(0))

    def simulated(self, theta: np.ndarray, random: np.random.Generator) -> Target:
        """The target on a new data set, with the same rows missing."""
        if self.target.problem.weights is not None:
            return self._with_copies(theta, random)
        return self.on(self.draw(theta, random))

    def inputs_for(self, theta: np.ndarray, response: Response) -> Inputs:
        """What a response that depends on no other draw is drawn from."""
        return self.target.problem.inputs_at(theta) | distribution_of(response).size_for(response.values.shape)

    def on(self, drawn: Mapping[str, np.ndarray], weights: np.ndarray | None = None) -> Target:
        """The target with these values, by name, for its responses, and with these weights."""
        problem = self.target.problem
        data = {response.holder: response.for_holder(drawn[response.name]) for response in self.responses}
        return self.target.on(problem.with_inputs(problem.data | data, weights=weights))

    def _with_copies(self, theta: np.ndarray, random: np.random.Generator) -> Target:
        """A row of weight w has w responses. The k-th distinct one of every row goes in the k-th copy of the term."""
        [response] = self.responses
        weights = np.asarray(self.target.problem.weights, int)
        shape, pieces = response.values.shape, []
        for copy in range(weights.max()):
            values = self.draw(theta, random)[response.name].reshape(len(weights), -1)
            rows = np.flatnonzero(weights > copy)
            pieces.append(np.column_stack([rows, values[rows]]))
        distinct, counts = np.unique(np.concatenate(pieces), axis=0, return_counts=True)
        rows = distinct[:, 0].astype(int)
        rank = np.arange(len(rows)) - np.searchsorted(rows, rows)
        targets = []
        for k in range(rank.max() + 1):
            layer, mine = values.copy(), rank == k
            layer[rows[mine]] = distinct[mine, 1:]
            repeats = np.bincount(rows[mine], counts[mine], len(weights))
            targets.append(self.on({response.name: layer.reshape(shape)}, repeats))
        densities = [cast(JointDensity, target.full) for target in targets]  # `check` refuses random effects
        first, *others = densities
        bounds = Bounds(
            np.max([density.bounds.lower for density in densities], axis=0),
            np.min([density.bounds.upper for density in densities], axis=0),
            np.any([density.bounds.set_by_data for density in densities], axis=0),
        )
        terms = first.terms + tuple(term for other in others for term in other.likelihood.terms)
        constraints = tuple(constraint for density in densities for constraint in density.constraints)
        return replace(targets[0], full=replace(first, terms=terms, bounds=bounds, constraints=constraints))
