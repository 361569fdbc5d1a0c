"""An estimate and its posterior as an ArviZ DataTree, which is how results are stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph.traversal import ancestors
from scipy import sparse

from mapfit.estimate.estimate import Estimate
from mapfit.inference.fit_statistics import likelihood_statistics
from mapfit.model.layout import axis_values
from mapfit.model.problem import Problem
from mapfit.posterior import draws
from mapfit.posterior.sample import PosteriorDraws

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
    # netCDF holds numbers, dates and text, but not tuples or a mixture.
    return index.to_numpy() if index.dtype.kind in "iufbM" else np.array(list(map(str, values)))


def datatree(estimate: Estimate, sample: PosteriorDraws | None) -> xr.DataTree:
    """The groups ``fit``, ``point``, ``observed_data`` and ``constant_data``, and those of any draws."""
    covariance = estimate.covariance
    problem, findings = estimate.target.problem, estimate.findings
    labels, folder = list(problem.layout.labels), problem.folder()
    named = np.array([np.isin(labels, finding.parameters) for finding in findings], bool)
    fit = xr.Dataset(
        {
            "estimate": ("label", estimate.theta.copy()),
            "std_error": ("label", np.sqrt(covariance.diagonal())),
            "covariance": (("label", "other_label"), covariance.copy()),
            "finding_kind": ("finding", np.array([finding.kind for finding in findings], str)),
            "finding_message": ("finding", np.array([finding.message for finding in findings], str)),
            "finding_names": (("finding", "label"), named.reshape(len(findings), len(labels))),
        },
        {"label": labels, "other_label": labels},
        {
            "format_version": 1,
            "estimator": estimate.target.estimator,
            "converged": int(estimate.converged),
            **likelihood_statistics(estimate),
        },
    )
    observed = {d.name: folder.value(d.response) for d in problem.structure.terms if d.response is not None}
    constant = {name: problem.data[x] for name, x in problem.structure.named.items() if x in problem.data}
    responses = set(ancestors(problem.structure.responses.values()))
    constant = {name: x for name, x in constant.items() if problem.structure.named[name] not in responses}
    groups = {
        "fit": fit,
        "point": dataset(problem, problem.layout.point(estimate.theta)),
        "observed_data": dataset(problem, observed),
        "constant_data": dataset(problem, {name: x for name, x in constant.items() if not sparse.issparse(x)}),
    }
    if sample is not None:
        groups |= _sampled_groups(sample)
    return xr.DataTree.from_dict({name: group for name, group in groups.items() if group.data_vars})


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
