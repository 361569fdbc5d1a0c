"""An estimate and its posterior as an ArviZ DataTree, which is how results are stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.graph.traversal import ancestors
from scipy import sparse

from mapfit.estimate.estimate import Estimate
from mapfit.inference.random_effects import effects_table
from mapfit.inference.same_data import response_moments
from mapfit.model.layout import axis_values
from mapfit.model.problem import Problem
from mapfit.posterior import draws
from mapfit.posterior.sample import PosteriorDraws
from mapfit.report.record import Record
from mapfit.report.storage import fit_group

SAMPLE_DIMS = ("chain", "draw")


def dataset(problem: Problem, arrays: Mapping[str, Any], leading: tuple[str, ...] = ()) -> xr.Dataset:
    """Arrays named as in the model, under its dims and coords. They start with the `leading` axes."""
    variables = {}
    for name, array in arrays.items():
        shape = np.shape(array)[len(leading) :]
        declared = list(problem.dims.get(name, ()))[: len(shape)]
        declared += [None] * (len(shape) - len(declared))
        dims = [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(declared)]
        values = [*map(range, np.shape(array)[: len(leading)]), *axis_values(shape, tuple(declared), problem.coords)]
        coords = {dim: _coordinate(axis) for dim, axis in zip([*leading, *dims], values, strict=True)}
        variables[name] = xr.DataArray(np.array(array), coords, [*leading, *dims])
    return xr.Dataset(variables)


def _coordinate(values: Any) -> Any:
    if isinstance(values, range):
        return np.arange(len(values))
    index = xr.Variable("axis", np.fromiter(values, object, len(values))).to_index().infer_objects()
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        index = index.tz_convert(None)  # to UTC
    # netCDF holds numbers, dates and text, but not time zones, tuples or a mixture.
    return index.to_numpy() if index.dtype.kind in "iufbM" else np.array(list(map(str, values)))


def datatree(estimate: Estimate, sample: PosteriorDraws | None, record: Record) -> xr.DataTree:
    """The groups ``fit``, ``point``, ``observed_data`` and ``constant_data``, and those of any effects and draws."""
    problem = estimate.target.problem
    folder = problem.folder()
    observed = {d.name: folder.value(d.response) for d in problem.structure.terms if d.response is not None}
    constant = {name: problem.data[x] for name, x in problem.structure.named.items() if x in problem.data}
    responses = set(ancestors(problem.structure.responses.values()))
    constant = {name: x for name, x in constant.items() if problem.structure.named[name] not in responses}
    # PyMC compares these with its own, and refuses a wider type than it declared.
    constant = {name: x.astype(problem.structure.named[name].dtype) for name, x in constant.items()}
    groups = {
        "fit": fit_group(record, estimate.covariance, response_moments(estimate.target)),
        "point": dataset(problem, problem.layout.point(estimate.theta)),
        "observed_data": dataset(problem, observed),
        "constant_data": dataset(problem, {name: x for name, x in constant.items() if not sparse.issparse(x)}),
    }
    if estimate.target.full.latents or problem.summed:
        groups["random_effects"] = xr.Dataset.from_dataframe(effects_table(estimate).rename_axis("label"))
    if sample is not None:
        groups |= _sampled_groups(sample)
    return xr.DataTree.from_dict({name: _without_slashes(group) for name, group in groups.items() if group.data_vars})


def _without_slashes(group: xr.Dataset) -> xr.Dataset:
    """The group with a look-alike for each slash in a dim's name, which a DataTree and a file would read as a path."""
    names = [str(name) for name in {*group.variables, *group.dims} if "/" in str(name)]
    return group.rename({name: name.replace("/", "\N{DIVISION SLASH}") for name in names})


def _sampled_groups(sample: PosteriorDraws) -> dict[str, xr.Dataset]:
    problem, chains = sample.target.problem, sample.chains
    attributes = {
        "inference_library": "nutpie",
        "modeling_interface": "pymc",
        "sampling_time": sample.seconds,
        "tuning_steps": int(chains.tuning.tune),
    }
    posterior = dataset(problem, draws.variables(sample), SAMPLE_DIMS).assign_attrs(attributes)
    statistics = {name: (SAMPLE_DIMS, x.copy()) for name, x in chains.statistics.items()}
    groups = {
        "posterior": posterior,
        "sample_stats": xr.Dataset(statistics, {dim: posterior[dim] for dim in SAMPLE_DIMS}, attributes),
    }
    if sample.settings.log_likelihood:
        groups["log_likelihood"] = _log_likelihood(sample, posterior)
        groups["log_prior"] = dataset(problem, draws.log_prior(sample), SAMPLE_DIMS)
    return groups


def _log_likelihood(sample: PosteriorDraws, posterior: xr.Dataset) -> xr.Dataset:
    """Each response in its own shape; or, where rows are weighted or missing, by case with the row of each."""
    values, rows = draws.log_likelihood(sample)
    if not rows:
        return dataset(sample.target.problem, values, SAMPLE_DIMS)
    group = xr.Dataset(coords={dim: posterior[dim] for dim in SAMPLE_DIMS})
    for name, numbers in rows.items():
        prefix = f"{name}_" if len(rows) > 1 else ""
        case = f"{prefix}case"
        group = group.assign_coords({case: np.arange(len(numbers)), f"{prefix}row": (case, numbers)})
        group[name] = (*SAMPLE_DIMS, case), values[name]
    return group
