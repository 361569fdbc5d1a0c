"""A time that was only seen because it outlasted its entry e: log f(t) - log S(e), and log S(t) - log S(e).

It is drawn as `pm.Truncated` draws it. That one's formulas go through the CDF, so they lose the upper tail, and at an
entry of 0 their gradient is NaN. Unlike truncation, entry is no part of a prediction.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pymc.distributions.shape_utils import change_dist_size
from pytensor.tensor import TensorVariable

from mapfit.compat.pymc import (
    logccdf_methods,
    logcdf_methods,
    logp_methods,
    printed_as,
    resize_methods,
    support_point_methods,
    truncated_parts,
)


@printed_as("LateEntry")
class LateEntryRV(SymbolicRandomVariable):
    """Its one input is the time truncated at its entry."""

    name = "late_entry"


def entered_late(time: TensorVariable, entry: TensorVariable) -> TensorVariable:
    """The positive variable `time`, given that it exceeds `entry`."""
    return _around(pm.Truncated.dist(time, lower=entry, size=tuple(entry.shape)))


def _around(truncated: TensorVariable) -> TensorVariable:
    stand_in = truncated.type()
    return LateEntryRV([stand_in], [stand_in.copy()], extended_signature="()->()")(truncated)


def time_and_entry(truncated: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
    """The arguments of `entered_late`, from the input of its Op."""
    parts = truncated_parts(truncated)
    assert parts is not None
    return parts[0], parts[1][0]


def _given_entry(log_chance: TensorVariable, time: TensorVariable, entry: TensorVariable, value: Any) -> TensorVariable:
    """log_chance - log S(entry), as one sum, so that what cancels in it can be taken out.

    An entry at 0 is given the row's own value as a stand-in, to keep gradients finite.
    """
    stand_in = pt.switch((value > 0) & (value < np.inf), value, 1.0)
    log_at_risk = pm.logccdf(time, pt.switch(entry > 0, entry, stand_in))
    return pt.switch(entry > 0, log_chance - log_at_risk, log_chance)


@logp_methods.register(LateEntryRV)
def _logp(op: Any, values: Any, truncated: Any, **_: Any) -> TensorVariable:
    [value] = values
    time, entry = time_and_entry(truncated)
    return pt.switch(value < entry, -np.inf, _given_entry(pm.logp(time, value), time, entry, value))


@logccdf_methods.register(LateEntryRV)
def _logccdf(op: Any, value: Any, truncated: Any) -> TensorVariable:
    time, entry = time_and_entry(truncated)
    return pt.switch(value <= entry, 0.0, _given_entry(pm.logccdf(time, value), time, entry, value))


@logcdf_methods.register(LateEntryRV)
def _logcdf(op: Any, value: Any, truncated: Any) -> TensorVariable:
    return pt.log1mexp(_logccdf(op, value, truncated))


@support_point_methods.register(LateEntryRV)
def _support_point(op: Any, rv: Any, truncated: Any) -> TensorVariable:
    time, entry = time_and_entry(truncated)
    return entry + support_point(time)


@resize_methods.register(LateEntryRV)
def _resize(op: Any, rv: Any, new_size: Any, expand: bool) -> TensorVariable:
    return _around(change_dist_size(rv.owner.inputs[0], new_size, expand))
