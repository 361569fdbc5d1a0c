"""Right, left and interval censoring, as one distribution.

Each row has a censoring interval (start, end]. A value that falls inside is reported as the start, and any
other value as it is. Right censoring is an interval with no end, and left censoring one with no start, which is
reported as its end. Because a reported value shows whether it was censored, a simulated response is a
complete data set.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pymc.distributions.shape_utils import change_dist_size
from pytensor.tensor import TensorVariable

from mapfit.columns import require
from mapfit.compat.pymc import (
    censored_parts,
    logcdf_methods,
    logp_methods,
    printed_as,
    resize_methods,
    support_point_methods,
    truncated_parts,
)
from mapfit.distributions.base import log_between
from mapfit.distributions.empirical import kaplan_meier
from mapfit.distributions.late_entry import LateEntryRV, time_and_entry

# Multiples of this, modulo 1, are spread evenly over (0, 1): stand-ins for uniform draws that need no seed.
GOLDEN_RATIO = (1 + 5**0.5) / 2


@printed_as("Censored")
class IntervalCensoredRV(SymbolicRandomVariable):
    """Its inputs are the uncensored variable, the start, and the end unless no row has one."""

    name = "censored"


def reported(start: Any, end: Any) -> TensorVariable:
    """The value that stands for an interval: its start, or its end if it is open below."""
    return pt.switch(pt.isneginf(start), end, start)


def interval_censored(inner: TensorVariable, start: Any, end: Any = None) -> TensorVariable:
    """The variable that is `inner`, except where that falls in (start, end]."""
    outer = [inner, pt.as_tensor(start)]
    if end is not None:
        outer.append(pt.as_tensor(end))
    stand_ins = [variable.type() for variable in outer]
    if end is None:
        result = pt.minimum(*stand_ins)
    else:
        value, lower, upper = stand_ins
        result = pt.switch((value > lower) & (value <= upper), reported(lower, upper), value)
    signature = ",".join(["()"] * len(outer)) + "->()"
    return IntervalCensoredRV(stand_ins, [result], extended_signature=signature)(*outer)


@logp_methods.register(IntervalCensoredRV)
def _logp(op: Any, values: Any, inner: Any, start: Any, end: Any = None, **_: Any) -> Any:
    """The probability of the interval at the value that stands for it, and elsewhere the density."""
    [value] = values
    if end is None:
        exact = pt.switch(value > start, -np.inf, pm.logp(inner, value))
        return pt.switch(pt.eq(value, start), pm.logccdf(inner, value), exact)

    censored = pt.eq(value, reported(start, end))
    open_above, open_below = pt.isinf(end), pt.isneginf(start)
    closed = censored & ~open_above & ~open_below
    # Other rows get a stand-in interval, to keep reverse-mode gradients finite. It ends at their own value,
    # because the distribution need not be valid beyond the data.
    lower = pt.switch(closed, value, value - pt.abs(value) / 2 - pt.eq(value, 0))
    upper = pt.switch(closed, end, value)
    inside = log_between(lambda x: pm.logcdf(inner, x), lambda x: pm.logccdf(inner, x), lower, upper)
    inside = pt.switch(open_below, pm.logcdf(inner, value), inside)
    inside = pt.switch(open_above, pm.logccdf(inner, value), inside)
    exact = pm.logp(inner, upper)
    return pt.switch(censored, inside, pt.switch((value > start) & (value <= end), -np.inf, exact))


@logcdf_methods.register(IntervalCensoredRV)
def _logcdf(op: Any, value: Any, inner: Any, start: Any, end: Any = np.inf) -> TensorVariable:
    reach = pt.switch(value >= reported(start, end), pt.maximum(value, end), pt.minimum(value, start))
    return pt.switch(pt.isinf(reach), pt.minimum(reach, 0), pm.logcdf(inner, reach))


@support_point_methods.register(IntervalCensoredRV)
def _support_point(op: Any, rv: Any, inner: Any, start: Any, end: Any = np.inf) -> TensorVariable:
    return pt.minimum(support_point(inner), reported(start, end))


@resize_methods.register(IntervalCensoredRV)
def _resize(op: Any, rv: Any, new_size: Any, expand: bool) -> TensorVariable:
    inner, *ends = rv.owner.inputs
    return interval_censored(change_dist_size(inner, new_size, expand), *ends)


def _follow_up(time: np.ndarray, censored: np.ndarray, entry: Any) -> np.ndarray:
    """When each row's observation ended, or would have ended had its event not come first.

    The second is unknown and plays no part in the likelihood, but without it simulated data would be
    censored less often than the real data. It is taken from the Kaplan-Meier estimate of the censoring
    times beyond the event, as in the conditional bootstrap.
    """
    curve = kaplan_meier(time, censored, entry)
    uniform = (np.arange(1, len(time) + 1) * GOLDEN_RATIO) % 1
    position = np.searchsorted(-curve.survival, -uniform * curve.at(time), side="right")
    return np.where(censored, time, np.append(curve.times, np.inf)[position])


def censoring_intervals(time: np.ndarray, event: Any, upper: Any, entry: Any = None) -> tuple[np.ndarray, Any]:
    """The start of each row's censoring interval, and its end unless `upper` is None.

    A row without an event lies in (time, upper]. If `event` is None, it is true where upper == time.
    """
    if upper is None:
        start = np.full(len(time), np.inf)
        seen = ~np.isnan(time)
        start[seen] = _follow_up(time[seen], event[seen] == 0, None if entry is None else entry[seen])
        return start, None
    upper = np.where(np.isnan(upper), np.inf, upper)
    exact = (upper == time) if event is None else (event != 0) | (upper == time)
    exact |= np.isnan(time)
    return np.where(exact, np.inf, time), np.where(exact, np.inf, upper)


def check_intervals(what: str, time: np.ndarray, event: Any, upper: np.ndarray, rows: Any = None) -> None:
    """Refuse an interval that ends before it starts, or that contradicts its event flag."""
    require(~(upper < time), what, upper, "an interval cannot end before its start, the response.", rows)
    if event is not None:
        rule = "that row's event flag says that its time is exact. Give `upper` alone, without `event`."
        require(~((event != 0) & np.isfinite(upper) & (upper > time)), what, upper, rule, rows)


@dataclass(frozen=True, eq=False)
class Wrapper:
    """Censoring or truncation, and the `inner` distribution that it applies to.

    ``"censored"`` and ``"truncated"`` are PyMC's, with `lower` and `upper` as their limits. ``"interval"`` is
    this module's: a value in (lower, upper] is censored. ``"entry"`` is late entry, at `lower`. A limit that is
    absent is infinite.
    """

    kind: Literal["interval", "censored", "truncated", "entry"]
    inner: TensorVariable
    lower: TensorVariable
    upper: TensorVariable

    @property
    def censors(self) -> bool:
        """Whether this is censoring of either kind."""
        return self.kind in ("interval", "censored")


def unwrap(rv: TensorVariable) -> Wrapper | None:
    """The outermost censoring or truncation of a distribution, or None if it has neither."""
    if isinstance(rv.owner.op, IntervalCensoredRV):
        inner, start, *end = rv.owner.inputs
        return Wrapper("interval", inner, start, end[0] if end else pt.constant(np.inf))
    if isinstance(rv.owner.op, LateEntryRV):
        return Wrapper("entry", *time_and_entry(rv.owner.inputs[0]), pt.constant(np.inf))
    censored = censored_parts(rv)
    if censored is not None:
        return Wrapper("censored", censored[0], *censored[1])
    truncated = truncated_parts(rv)
    if truncated is not None:
        return Wrapper("truncated", truncated[0], *truncated[1])
    return None
