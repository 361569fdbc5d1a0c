"""The distribution of each element of a response, given the data that it depends on."""

from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from mapfit.compat.pymc import elliptical_parts, is_flat
from mapfit.errors import ModelError, warn
from mapfit.model.resizing import resized
from mapfit.model.series import Recursion, batched, recursion_of
from mapfit.predict.distribution import ResponseDistribution
from mapfit.predict.kriging import given_earlier, kriging_of, location_scale
from mapfit.predict.moved import Circular, LocationScale, is_angle, wrapped
from mapfit.predict.predictive import Predictive


@dataclass(frozen=True, eq=False)
class Part:
    """Elements of a response that have one family. `positions`, in their shape, are theirs in the flat response.

    `signal_variance` is the graph of what remains unknown of a Gaussian process when its parameters are known.
    """

    predictive: Predictive
    positions: np.ndarray
    signal_variance: Variable | None = None
    is_start: bool = False  # of a series

    def take(self, values: np.ndarray) -> np.ndarray:
        """These elements of a response's values. An angle is taken on the side of the circle that is predicted."""
        values = np.ravel(values)[self.positions]
        distribution = self.predictive.distribution
        if not isinstance(distribution, Circular):
            return values
        centre = self.predictive.inputs[distribution.centre]
        return centre + wrapped(values - centre)


def recursion_for(distribution: ResponseDistribution) -> Recursion | None:
    """The recursion of a series, and None for any other response."""
    return distribution.once("recursion", lambda: recursion_of(distribution.detached, distribution.name))


def known_values(predictive: Predictive, recursion: Recursion) -> np.ndarray:
    """A series' values in the data to predict from, up to any at its end that are NaN."""
    name = predictive.response.name
    values = replace(predictive.response, problem=predictive.problem).values
    if values.shape != predictive.shape:
        raise ModelError(f"Each value of {name!r} is predicted from those before it, so give them in the new data too.")
    missing = np.isnan(values.transpose(recursion.axes)).reshape(values.shape[recursion.axes[0]], -1)
    count = int((~missing.all(axis=1)).sum())
    if missing[:count].any():
        time = missing.any(axis=1).argmax()
        raise ModelError(
            f"{name!r} is missing at time {time}, and later values depend on it. Fill in that value. If the model was "
            f"declared with gaps, derived({name!r}) has their estimates, and NaN at its end give a forecast."
        )
    if count <= recursion.first_step:
        raise ModelError(f"{name!r} needs at least {recursion.first_step + 1} known values, and it has {count}.")
    return values.take(range(count), axis=recursion.axes[0])


def steps_to_come(predictive: Predictive) -> tuple[int, np.ndarray]:
    """How many times at the end of a series are NaN, and their positions in the flat response."""
    recursion = recursion_for(predictive.distribution)
    if recursion is None:
        return 0, np.zeros(0, int)
    axis = recursion.axes[0]
    times = np.arange(known_values(predictive, recursion).shape[axis], predictive.shape[axis])
    return len(times), predictive.positions.take(times, axis=axis).ravel()


def warn_of_unknown_start(predictive: Predictive, parts: list[Part], purpose: str) -> None:
    """Say why a series' first values have no `purpose`, unless they are one of the `parts` that gave numbers."""
    recursion = recursion_for(predictive.distribution)
    if recursion is None or recursion.start is None or any(part.is_start for part in parts):
        return
    first = "time" if recursion.first_step == 1 else f"{recursion.first_step} times"
    warn(
        f"The {purpose} of {predictive.response.name!r} is NaN at its first {first}, where there is no past to go by "
        "and init_dist is Flat or lacks the moments needed. Later times are not affected. Drop those rows, or give "
        "the series an init_dist such as a Normal."
    )


def parts_of(old: Predictive, new: Predictive, *, with_noise: bool = True) -> list[Part]:
    """The parts of the response `new`, which is `old` in the fitted rows.

    A series is taken one step ahead, and a lone multivariate normal given all its values. An element of no part has
    no distribution. Without `with_noise` only the parts' means are wanted.
    """
    recursion = recursion_for(new.distribution)
    if recursion is not None:
        return _one_step_ahead(new, recursion)
    kriging, signal_variance = kriging_of(old, new), None
    if kriging is not None and kriging.learns_from_data:
        rv, signal_variance = kriging.conditional(with_noise=with_noise)
    elif kriging is not None and new.shape != old.shape:
        rv = kriging.marginal(with_noise=with_noise)
    else:
        return [Part(_by_element(new), new.positions)]
    given_data = new.with_distribution(ResponseDistribution(new.response.name, rv, {}))
    return [Part(given_data, new.positions, signal_variance)]


def require_own_mean(old: Predictive, new: Predictive, purpose: str) -> None:
    """Raise a ModelError, which begins with `purpose`, unless `new` differs from `old` as its own mean does."""
    kriging = kriging_of(old, new)
    if recursion_for(new.distribution) is not None or (kriging is not None and kriging.moves):
        raise ModelError(
            f"{purpose} needs a mean for each row, and that of {new.response.name!r} depends on the other rows' "
            "values. Compare fit.predict at the values of interest."
        )


def independent_parts(predictive: Predictive) -> list[Part]:
    """As `parts_of` in the fitted rows, but with each element of a lone vector given only those before it."""
    distribution = predictive.distribution
    if len(predictive.shape) != 1 or elliptical_parts(distribution.declared) is None:
        return parts_of(predictive, predictive)
    rv = given_earlier(distribution.detached, pt.as_tensor(predictive.response.values))
    in_order = predictive.with_distribution(ResponseDistribution(distribution.name, rv, {}))
    return [Part(in_order, predictive.positions)]


def _by_element(predictive: Predictive) -> Predictive:
    """An angle about its mean direction, or the margins of a multivariate normal or t. Anything else as it is."""
    distribution = predictive.distribution
    if is_angle(distribution.declared):
        angle = distribution.once("angle", lambda: Circular(distribution.name, distribution.detached, {}))
        direction = angle.evaluate(angle.direction, predictive.with_distribution(angle).inputs)
        inputs = {angle.centre: wrapped(direction), angle.turns: wrapped(direction) - direction}
        return predictive.with_distribution(angle, inputs)
    if elliptical_parts(distribution.declared) is None:
        return predictive
    name = distribution.name
    margins = distribution.once("margins", lambda: ResponseDistribution(name, _margins(distribution.detached), {}))
    return predictive.with_distribution(margins)


def _margins(rv: Variable) -> Variable:
    """The distribution of each element of a multivariate normal or t by itself. Any other `rv` as it is."""
    parts = elliptical_parts(rv)
    if parts is None:
        return rv
    nu, mean, covariance = parts
    variances = pt.diagonal(covariance, axis1=-2, axis2=-1)
    return location_scale(None if nu is None else nu[..., None], pt.atleast_Nd(mean, n=rv.ndim), variances)


def step_distribution(name: str, recursion: Recursion, past: dict[Variable, Variable]) -> LocationScale:
    """The distribution of a series' next value, for each of a batch of values `past` of the recursion's stand-ins."""
    innovation = ResponseDistribution(name, recursion.innovation, {})
    shift, scale = batched([recursion.shift, recursion.scale], past)
    rv = recursion.innovation
    if not past.keys().isdisjoint(ancestors([rv])):
        rv = innovation.with_parameters(batched(innovation.parameters, past))
    size = pt.tensor(shape=(recursion.series.ndim - innovation.ndim_supp,), dtype="int64")
    return LocationScale(name, resized(rv, tuple(size), ()), {}, shift=shift, scale=scale)


def _one_step_ahead(predictive: Predictive, recursion: Recursion) -> list[Part]:
    name, start, time_axis = predictive.response.name, recursion.start, recursion.axes[0]
    known = {recursion.series: known_values(predictive, recursion)}
    times = range(known[recursion.series].shape[time_axis])
    positions = predictive.positions.take(times, axis=time_axis)

    def steps() -> LocationScale:
        step = step_distribution(name, recursion, recursion.known_past)
        return LocationScale(name, _margins(step.declared), {}, shift=step.shift, scale=step.scale)

    later = positions.transpose(recursion.axes)[recursion.first_step :]
    parts = [
        Part(predictive.with_distribution(predictive.distribution.once("steps", steps), known, later.shape), later)
    ]
    if start is None or is_flat(start.rv):
        return parts
    rv = start.rv
    if elliptical_parts(rv) is not None and not recursion.innovation.owner.op.ndim_supp:
        rv = given_earlier(rv, start.taken_from(recursion.series, time_axis))
    first = start.taken_from(positions, time_axis)
    initial = predictive.distribution.once("start", lambda: ResponseDistribution(name, _margins(rv), {}))
    return [*parts, Part(predictive.with_distribution(initial, known, first.shape), first, is_start=True)]
