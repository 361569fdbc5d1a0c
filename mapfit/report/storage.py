"""A `Record` as the group ``fit`` of a DataTree, and back. Whatever any release wrote must go on being read.

Version 1 of the format began with the estimates, their covariance, the findings and the likelihood's statistics. The
rest was added to it together with the attribute ``mapfit_version``, and is not guessed at in a file without that.
"""

import os
from collections.abc import Iterable
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from mapfit.errors import Finding, ModelError
from mapfit.report.frames import ParameterEstimates
from mapfit.report.record import Record, statistics_note

# It rises only if older releases would misread a file, and not when something is added.
FORMAT_VERSION = 1
_FIRST_STATISTICS = ("llf", "aic", "bic", "nobs", "n_params", "df_resid")
_BY_LABEL = [field.name for field in fields(ParameterEstimates) if field.name != "label"]
_SPREAD = "spread_"
_NOT_RECORDED = (
    "Stored by mapfit 0.2.0 or earlier, which did not record the kind of standard errors, the fixed parameters, the "
    "priors, the sampler's concerns, or which parameters have a test of zero."
)


def _text(words: Iterable[str]) -> np.ndarray:
    return np.array(list(words), str)


def _columns(estimates: ParameterEstimates, prefix: str = "") -> dict[str, tuple[str, np.ndarray]]:
    """The labels and each other field that has values, along the dimension of those labels."""
    columns = {"label": _text(estimates.label), **{name: getattr(estimates, name) for name in _BY_LABEL}}
    return {prefix + name: (f"{prefix}label", values.copy()) for name, values in columns.items() if values is not None}


def _read_columns(group: xr.Dataset, prefix: str = "") -> dict[str, np.ndarray]:
    return {name: group[prefix + name].to_numpy() for name in _BY_LABEL if prefix + name in group}


def fit_group(record: Record, covariance: np.ndarray, responses: np.ndarray) -> xr.Dataset:
    """The group for a record, its (p, p) covariance, and the `response_moments` that identify its data."""
    labels, findings = list(record.parameters.label), record.findings
    named = np.array([np.isin(labels, finding.parameters) for finding in findings], bool)
    concerns = record.sampler_concerns or {}
    return xr.Dataset(
        {
            **_columns(record.parameters),
            **({} if record.spreads is None else _columns(record.spreads, _SPREAD)),
            "covariance": (("label", "other_label"), covariance.copy()),
            "finding_kind": ("finding", _text(finding.kind for finding in findings)),
            "finding_message": ("finding", _text(finding.message for finding in findings)),
            "finding_names": (("finding", "label"), named.reshape(len(findings), len(labels))),
            "statistics": ("statistic", np.array(list(record.statistics.values()), float)),
            "notes": ("note", _text(record.notes)),
            "concern_kind": ("concern", _text(concerns)),
            "concern_message": ("concern", _text(concerns.values())),
            "response_moments": ("moment", responses),
            **({} if record.design is None else {"design_moments": ("design_moment", record.design.copy())}),
        },
        {"other_label": _text(labels), "statistic": _text(record.statistics)},
        {
            "format_version": FORMAT_VERSION,
            "mapfit_version": version("mapfit"),
            "estimator": record.estimator,
            "converged": int(record.converged),
            "cov_type": record.cov_type,
            "sampled": int(record.sampler_concerns is not None),
            **{name: record.statistics[name] for name in _FIRST_STATISTICS},
        },
    )


def read_tree(source: object) -> xr.DataTree:
    """A copy in memory of a DataTree, or of a netCDF file or a Zarr folder, once it is known to hold a fit."""
    if isinstance(source, xr.DataTree):
        tree = source.copy(deep=True).load()
    elif isinstance(source, str | os.PathLike):
        tree = _read_path(Path(source).expanduser())
    else:
        raise ModelError(f"load takes a path, or a DataTree such as fit.idata, not a {type(source).__name__}.")
    if "fit" not in tree.children or "format_version" not in tree["fit"].attrs:
        raise ModelError("This is not a result of mapfit: it has no group 'fit' with a format_version.")
    written = tree["fit"].attrs["format_version"]
    if written not in range(1, FORMAT_VERSION + 1):
        raise ModelError(f"This result is in format {written}, and this mapfit reads {FORMAT_VERSION}. Upgrade mapfit.")
    return tree


def _read_path(path: Path) -> xr.DataTree:
    path.stat()  # so that a missing file raises Python's own error
    try:
        if path.is_dir():
            # Version 2 of Zarr lets a file name any codec for an array, and one of them is pickle.
            return xr.load_datatree(path, engine="zarr", zarr_format=3)
        return xr.load_datatree(path)
    except (ValueError, OSError, ImportError) as error:
        raise ModelError(
            f"{str(path)!r} cannot be read. load takes what fit.idata.to_netcdf or to_zarr wrote, given h5netcdf and "
            f"h5py, or zarr 3 and its format 3. It never reads a pickle. The cause: {error}"
        ) from error


def read_record(group: xr.Dataset) -> Record:
    """The record in a group that `fit_group` made, in this release or any earlier one."""
    try:
        return _record(group)
    except (KeyError, TypeError) as error:
        raise ModelError(f"This stored result is damaged: its group 'fit' lacks something. {error}") from None


def _record(group: xr.Dataset) -> Record:
    def words(name: str) -> list[str]:
        return group[name].to_numpy().tolist()

    labels, attributes = pd.Index(words("label")), group.attrs
    named = group["finding_names"].to_numpy().astype(bool)
    listed = zip(group["finding_kind"].to_numpy().tolist(), named, words("finding_message"), strict=True)
    findings = tuple(Finding(kind, tuple(labels[mask]), message) for kind, mask, message in listed)
    by_label = _read_columns(group)
    concerns = None
    if "mapfit_version" in attributes:
        statistics = dict(zip(words("statistic"), group["statistics"].to_numpy().tolist(), strict=True))
        notes, cov_type = tuple(words("notes")), attributes["cov_type"]
        if attributes["sampled"]:
            concerns = dict(zip(words("concern_kind"), words("concern_message"), strict=True))
    else:
        statistics = {name: float(attributes[name]) for name in _FIRST_STATISTICS}
        notes = (statistics_note(statistics), _NOT_RECORDED)
        cov_type = "not recorded"
        by_label |= dict.fromkeys(("testable", "fixed"), np.zeros(len(labels), bool))
        by_label["variable"] = _text(label.partition("[")[0] for label in labels)
    parameters = ParameterEstimates(labels, **by_label)
    converged = bool(attributes["converged"])
    design = group["design_moments"].to_numpy() if "design_moments" in group else None
    spreads = None
    if f"{_SPREAD}label" in group:
        spreads = ParameterEstimates(pd.Index(words(f"{_SPREAD}label")), **_read_columns(group, _SPREAD))
    return Record(
        parameters, attributes["estimator"], converged, cov_type, findings, statistics, notes, concerns, design, spreads
    )
