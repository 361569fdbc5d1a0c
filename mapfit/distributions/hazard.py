"""The distribution of a time, given its cumulative hazard H as a graph.

With h = dH / dt and entry at time e, log S(t) = H(e) - H(t) and log f(t) = log h(t) + log S(t).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_icdf_value, check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.graph import Apply, Constant, Variable, ancestors, vectorize_graph
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import truncated_graph_inputs
from pytensor.tensor import TensorVariable

from mapfit.compat.pymc import (
    icdf_methods,
    is_parameter_check,
    logccdf_methods,
    logcdf_methods,
    logp_methods,
    printed_as,
    resize_methods,
    support_point_methods,
)
from mapfit.distributions.base import Condition, TensorFunction
from mapfit.errors import ModelError

# The hazard is taken this far before a time, relatively. On the knot of a piecewise hazard PyTensor
# would add the derivatives of both pieces; the convention is that an event belongs to the piece it ends.
JUST_BEFORE = 1 - 1e-13

# A time is sought as exp(sinh(z)), so that bisection covers every float and yet tries moderate times first.
SEARCH_LIMIT = 7.2
TIME_BISECTIONS = 56

# Between the data the hazard is inspected at about this many points in all.
INSPECTIONS = 50_000
MOST_INSPECTIONS_A_ROW = 50
# Relative to the cumulative hazard at a row's own time, a smaller fault than this may be rounding.
HAZARD_ROUNDING = 1e-9

NOT_DECREASING = "a cumulative hazard that is not negative and does not decrease"


@dataclass(frozen=True)
class Hazard:
    """A cumulative hazard and its derivative, in terms of a time and of stand-ins for all else."""

    time: TensorVariable
    parameters: tuple[Variable, ...]
    cumulative: TensorVariable
    rate: TensorVariable

    def at(self, time: Any, parameters: Sequence[Variable]) -> tuple[TensorVariable, TensorVariable]:
        """The cumulative hazard at a time, and the hazard just before it."""
        time = pt.atleast_Nd(pt.as_tensor(time).astype("float64"), n=self.time.ndim)
        given = dict(zip(self.parameters, parameters, strict=True))
        return (
            vectorize_graph(self.cumulative, {self.time: time, **given}),
            vectorize_graph(self.rate, {self.time: time * JUST_BEFORE, **given}),
        )

    def since(self, entry: Any, time: Any, parameters: Sequence[Variable]) -> TensorVariable:
        """The hazard accumulated over (entry, time]. No entry is an entry at 0."""
        # The user's function is never asked for time 0, where a logarithm or a gradient may be NaN.
        start = 0.0 if entry is None else entry
        later = time > start
        total, rate = self.at(pt.switch(later, time, start + 1), parameters)
        if entry is not None:
            before, _ = self.at(pt.switch(entry > 0, entry, pt.switch(later, time, 1)), parameters)
            total = pt.switch(entry > 0, total - before, total)  # one sum, so that what cancels can be taken out
        valid = ~later | ((total >= 0) & (rate >= 0))
        return check_parameters(pt.switch(later, total, 0), valid, msg=NOT_DECREASING)

    def inverse(self, entry: Any, target: TensorVariable, parameters: Sequence[Variable]) -> TensorVariable:
        """The time by which `target` has accumulated: infinite if it never does, as with a cured fraction."""
        if entry is not None:
            before, _ = self.at(pt.switch(entry > 0, entry, 1), parameters)
            target = target + pt.switch(entry > 0, before, 0)
        target = target + pt.zeros_like(self.at(pt.ones_like(target), parameters)[0])

        def bisect(step: Any, lower: Any, target: Any, *parameters: Any) -> TensorVariable:
            total, rate = self.at(pt.exp(pt.sinh(lower + step)), parameters)
            # Far beyond the data a formula may overflow or turn down. Neither counts as falling short.
            return pt.switch((total < target) & ~(rate < 0), lower + step, lower)

        z = pytensor.scan(
            bisect,
            sequences=[pt.as_tensor(SEARCH_LIMIT * 0.5 ** np.arange(TIME_BISECTIONS))],
            outputs_info=[pt.full_like(target, -SEARCH_LIMIT)],
            non_sequences=[target, *parameters],
            return_updates=False,
        )[-1]
        return pt.switch(z > SEARCH_LIMIT * JUST_BEFORE, np.inf, pt.exp(pt.sinh(z)))

    def inverse_near(self, time: Any, target: Any, parameters: Sequence[Variable], steps: int) -> TensorVariable:
        """As `inverse`, but differentiable: Newton's method on log H against log t, from a nearby `time`."""
        for _ in range(steps):
            total, rate = self.at(time, parameters)
            time = time * pt.exp(pt.log(target / total) * total / (rate * time))
        return time


def _without_checks(graph: TensorVariable, time: TensorVariable) -> TensorVariable:
    """PyMC's checks, as in pm.logccdf, cannot be vectorised. Parameters that fail them give no valid hazard."""
    for x in ancestors([graph]):
        if x.owner and is_parameter_check(x.owner.op) and time in ancestors([x]):
            checked = x.owner.inputs[0]
            return _without_checks(checked if x is graph else graph_replace(graph, {x: checked}), time)
    return graph


def hazard_of(name: str, cumulative_hazard: TensorFunction, ndim: int) -> tuple[Hazard, list[Variable]]:
    """Call the user's function once. Returns it as a Hazard, with the variables that it closes over."""
    time = pt.tensor("time", shape=(None,) * ndim, dtype="float64")
    cumulative = cumulative_hazard(time)
    if not isinstance(cumulative, TensorVariable) or time not in ancestors([cumulative]):
        raise ModelError(
            f"The cumulative hazard of {name!r} does not depend on time. It must be a PyTensor expression "
            "of its argument, such as `lambda t: (t / scale) ** shape`."
        )
    if cumulative.ndim != ndim:
        raise ModelError(
            f"The cumulative hazard of {name!r} has {cumulative.ndim} dimensions and the times have {ndim}. "
            "It must return one value for each time."
        )
    cumulative = _without_checks(cumulative, time)
    closed = [v for v in truncated_graph_inputs([cumulative], [time]) if v is not time]
    closed = [v for v in closed if not isinstance(v, Constant) or np.size(v.data) > 1]
    stand_ins = tuple(variable.type() for variable in closed)
    cumulative = graph_replace(cumulative, dict(zip(closed, stand_ins, strict=True)))
    # Each row depends on its own time alone, so one gradient gives every row's derivative.
    rate = pytensor.grad(None, time, known_grads={cumulative: pt.ones_like(time)})
    return Hazard(time, stand_ins, cumulative, rate), closed


@printed_as("Survival")
class HazardRV(SymbolicRandomVariable):
    """Its inputs are a generator, a size, the entry time if `delayed`, and the hazard's parameters."""

    name = "survival"
    default_output = 1
    hazard: Hazard
    delayed: bool

    def split(self, inputs: Sequence[Variable]) -> tuple[Any, Sequence[Variable]]:
        """The entry time or None, and the hazard's parameters."""
        return (inputs[2], inputs[3:]) if self.delayed else (None, inputs[2:])

    def requirements(self, node: Apply, time: TensorVariable) -> list[Condition]:
        """What the density cannot see, as it looks only at the observed times."""
        entry, parameters = self.split(node.inputs)
        start = pt.zeros_like(time) if entry is None else entry
        count = pt.clip(INSPECTIONS // time.shape[0], 1, MOST_INSPECTIONS_A_ROW)
        between = start + (time - start) * ((pt.arange(count) + 0.5) / count)[:, None]
        total, _ = self.hazard.at(time, parameters)
        at_zero, _ = self.hazard.at(pt.zeros_like(time), parameters)
        earlier, rate = self.hazard.at(between, parameters)
        slack = HAZARD_ROUNDING * total
        falls = (time > start) & ((rate * time < -slack) | (earlier > total + slack) | (earlier < -slack))
        return [
            Condition(
                ~(pt.eq(start, 0) & (time > 0) & (pt.abs(at_zero) > slack)),
                "a cumulative hazard that is 0 at time 0 and does not decrease. Subtract its value at 0, or "
                "if it is a survival function, give minus its logarithm",
            ),
            Condition(~falls.any(axis=0), f"{NOT_DECREASING}. Constrain its parameters so that the hazard is positive"),
        ]


def time_to_event(hazard: Hazard, parameters: Sequence[Variable], entry: Any, size: Any) -> TensorVariable:
    """The random time with this hazard, given that it exceeds `entry`."""
    size = pt.as_tensor(size, dtype="int64", ndim=1)
    entries = [] if entry is None else [entry]
    outer = [pt.random.shared_rng(seed=None), size, *entries, *parameters]
    inner = [variable.type() for variable in outer]
    rng, exposure = pt.random.exponential(1.0, size=inner[1], rng=inner[0], return_next_rng=True)
    time = hazard.inverse(None if entry is None else inner[2], exposure, inner[len(inner) - len(parameters) :])
    op = HazardRV(inner, [rng, time], ndim_supp=0)
    op.hazard = hazard
    op.delayed = entry is not None
    return op(*outer)


@logccdf_methods.register(HazardRV)
def _hazard_logccdf(op: HazardRV, value: Any, *inputs: Any) -> TensorVariable:
    entry, parameters = op.split(inputs)
    return -op.hazard.since(entry, value, parameters)


@logcdf_methods.register(HazardRV)
def _hazard_logcdf(op: HazardRV, value: Any, *inputs: Any) -> TensorVariable:
    entry, parameters = op.split(inputs)
    later = value > (0 if entry is None else entry)
    total = pt.switch(later, op.hazard.since(entry, value, parameters), 1)
    return pt.switch(later, pt.log1mexp(-total), -np.inf)


@logp_methods.register(HazardRV)
def _hazard_logp(op: HazardRV, values: Any, *inputs: Any, **_: Any) -> TensorVariable:
    [value] = values
    entry, parameters = op.split(inputs)
    start = 0.0 if entry is None else entry
    _, rate = op.hazard.at(pt.switch(value > start, value, start + 1), parameters)
    return pt.switch(value > start, pt.log(rate) - op.hazard.since(entry, value, parameters), -np.inf)


@icdf_methods.register(HazardRV)
def _hazard_icdf(op: HazardRV, value: Any, *inputs: Any) -> TensorVariable:
    entry, parameters = op.split(inputs)
    return check_icdf_value(op.hazard.inverse(entry, -pt.log1p(-value), parameters), value)


@support_point_methods.register(HazardRV)
def _hazard_support_point(op: HazardRV, rv: Any, *inputs: Any) -> TensorVariable:
    entry, _ = op.split(inputs)
    return pt.full(inputs[1], 1.0 if entry is None else entry + 1)


@resize_methods.register(HazardRV)
def _resize_hazard(op: HazardRV, rv: Any, new_size: Any, expand: bool) -> TensorVariable:
    entry, parameters = op.split(rv.owner.inputs)
    size = (*new_size, *rv.owner.inputs[1]) if expand else new_size
    return time_to_event(op.hazard, parameters, entry, size)
