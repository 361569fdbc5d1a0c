"""A survival model from its cumulative hazard."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import convert_dims, shape_from_dims
from pytensor.graph import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable

from mapfit.columns import as_flags, as_numbers, require
from mapfit.distributions.base import TensorFunction
from mapfit.distributions.censoring import censoring_intervals, check_intervals, interval_censored
from mapfit.distributions.hazard import hazard_of, time_to_event
from mapfit.errors import ModelError


def Survival(
    name: str,
    cumulative_hazard: TensorFunction,
    *,
    event: Any = None,
    upper: Any = None,
    entry: Any = None,
    observed: Any = None,
    dims: Any = None,
) -> TensorVariable:
    """Add times to an event to the enclosing model, given only their cumulative hazard.

    The hazard is the derivative of `cumulative_hazard`, taken on the graph.

    Parameters
    ----------
    name : str
        The name of the variable.
    cumulative_hazard : callable
        Takes a tensor with one time for each row, and returns the cumulative hazard of each row. It
        must start at 0 and never decrease.
    event : array_like, optional
        1 where the event was seen at the observed time, and 0 where the row was censored then.
    upper : array_like, optional
        For left and interval censoring: the event came after the observed time and by `upper`. An
        observed time of 0 is left censoring, a missing or infinite `upper` is right censoring, and
        equal ends are an exact time.
    entry : array_like, optional
        For delayed entry: the time at which each row came under observation.
    observed : array_like
        The times, of which a fit leaves out any that are missing. These and the three above may
        be `pm.Data`.
    dims : str, optional
        The dimension of the rows.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model() as model:
    ...     rate = pm.HalfFlat("rate")
    ...     time = Survival("time", lambda t: rate * t, event=[1, 1, 1, 0], observed=[2, 3, 5, 10])
    >>> float(model.compile_logp(mode="FAST_COMPILE")({"rate_log__": 0.0}))
    -20.0
    """
    model, dims = pm.modelcontext(None), convert_dims(dims)
    given = {"observed": observed, "event": event, "upper": upper, "entry": entry}
    given = {key: value for key, value in given.items() if value is not None}
    if observed is None and (event is not None or upper is not None):
        raise ModelError(f"{name!r} is censored but has no times. Pass them as `observed`.")
    arrays = _checked(name, given) if observed is not None else given
    tensors = {
        key: (value if isinstance(value, Variable) else pt.as_tensor(arrays[key])).astype("float64")
        for key, value in given.items()
        if key != "observed"
    }
    if observed is not None and not isinstance(observed, Variable):
        observed = arrays["observed"]

    size = ()
    if observed is not None:
        size = tuple(observed.shape)
    elif dims:
        size = shape_from_dims(dims, model)
    variable = time_to_event(*hazard_of(name, cumulative_hazard, len(size)), tensors.get("entry"), size)
    if event is not None or upper is not None:
        if any(isinstance(given.get(key), Variable) for key in ("observed", "event", "upper")):
            interval = _symbolic_intervals(name, observed, tensors.get("event"), tensors.get("upper"))
        else:
            interval = censoring_intervals(observed, arrays.get("event"), arrays.get("upper"), arrays.get("entry"))
        variable = interval_censored(variable, *interval)
    # As a tensor, missing times stay NaN. Given an array, PyMC would try to impute them.
    return model.register_rv(variable, name, observed=None if observed is None else pt.as_tensor(observed), dims=dims)


def _symbolic_intervals(name: str, time: Any, event: Any, upper: Any) -> tuple[Any, Any]:
    """Censoring intervals that follow their data when that is replaced."""
    if isinstance(time, Variable):
        time = CheckAndRaise(ModelError, f"The times of {name!r} must not be negative.")(time, ~pt.any(pt.lt(time, 0)))
    exact = np.array(False)
    if event is not None:
        rule = f"`event` of {name!r} must be 1 for an event and 0 for a censored row, in every row that has a time."
        flags = pt.eq(event, 0) | pt.eq(event, 1) | pt.isnan(time)
        exact = pt.neq(CheckAndRaise(ModelError, rule)(event, pt.all(flags)), 0)
    if upper is None:
        return pt.switch(exact, np.inf, time), None
    exact = exact | pt.eq(upper, time)
    return pt.switch(exact, np.inf, time), pt.switch(exact | pt.isnan(upper), np.inf, upper)


def _checked(name: str, given: dict[str, Any]) -> dict[str, np.ndarray]:
    """The times, flags, ends and entries as float arrays of one length."""
    what = {key: f"`{key}` of {name!r}" for key in given}
    arrays: dict[str, np.ndarray] = {}
    for key, value in given.items():
        value = value.eval(mode="FAST_COMPILE") if isinstance(value, Variable) else value
        if np.ndim(value) > 1 or (key == "observed" and np.ndim(value) == 0):
            raise ModelError(f"{what[key]} has shape {np.shape(value)}, but it needs one value a row.")
        length = len(arrays.get("observed", value))
        column = pd.Series(np.full(length, value) if np.ndim(value) == 0 else value).reset_index(drop=True)
        if len(column) != length:
            raise ModelError(f"{what[key]} has {len(column)} values for {length} times.")
        arrays[key] = as_flags(column, what[key]) if key == "event" else as_numbers(column, what[key])

    time, event, upper, entry = (arrays.get(key) for key in ("observed", "event", "upper", "entry"))
    assert time is not None
    start = np.zeros_like(time) if entry is None else entry
    if upper is not None:
        time = arrays["observed"] = np.where(np.isnan(time) & np.isfinite(upper), start, time)
        check_intervals(what["upper"], time, event, upper)
    # A row that lacks its flag or its entry has no usable response either, and the fit leaves it out.
    missing = np.any([np.isnan(x) for x in (time, event, start) if x is not None], axis=0)
    if isinstance(given["observed"], Variable):
        rule = "`event` or `entry` is missing there. Set the time to NaN too, or leave the row out."
        require(~missing | np.isnan(time), what["observed"], time, rule)
    time = arrays["observed"] = np.where(missing, np.nan, time)
    require(~np.isinf(time) & ~(time < 0), what["observed"], time, "a time must be finite and not negative.")
    if entry is not None:
        valid = missing | ((entry >= 0) & (entry <= time))
        require(valid, what["entry"], entry, "it must lie between 0 and the time.")
    exact = (upper is None and event is None) | (event == 1) | (upper == time)
    rule = "an event must come after time 0 and after entry. If it came within a first interval, use `upper`."
    require(missing | ~exact | (time > start), what["observed"], time, rule)
    if entry is not None:
        arrays["entry"] = np.where(missing, 0.0, entry)
    return arrays
