"""Whitened coordinates for random effects, with no dense Hessian and no funnel.

Given the other parameters, an effect is close to normal. Its precision is its prior's, p, plus the data's, w, and
its mean is the prior's centre plus the share w / (p + w) of a pull from the data. So the sampler moves e in

    effect = centre + share * pull + (p + w) ** -0.5 * (R @ e)

where log p, log w and the pull are taken to be linear in the other coordinates, and R comes from the sparse factor
of the effects' Hessian. That is the non-centred form where data are weak and the centred one where they are strong,
however the model was declared. It is an exact change of variables, so a poor guess costs only time.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from scipy import sparse

from mapfit.errors import ModelError, listing
from mapfit.hessian.function import Function
from mapfit.hessian.totals import first_order
from mapfit.marginal.density import MarginalDensity, integrand_of
from mapfit.marginal.integrands import Integrand, Mode
from mapfit.posterior.whitening import Frame, Whitened
from mapfit.target import Target

# A precision below this share of the other one is rounding, and so is how it changes.
NEGLIGIBLE = 1e-8
# A funnel's neck lies further out than a departure is measured, so shrinking is given up only if this much worse.
MUCH_WORSE = 4.0
# Up to this many, a dense product takes less time than the calls of a sparse solve.
FEW_EFFECTS = 300

type Map = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class _Line:
    """A value for each effect that is linear in the whitened coordinates of the other parameters."""

    level: np.ndarray
    slopes: np.ndarray

    @staticmethod
    def through(values: np.ndarray) -> "_Line":
        """From the values at zero, at one step along each axis, and at one step back."""
        forward, back = np.split(values[1:], 2)
        return _Line(values[0], np.nan_to_num((forward - back).T / 2, posinf=0.0, neginf=0.0))

    def at(self, z: np.ndarray) -> np.ndarray:
        return self.level + self.slopes.dot(z)


@dataclass(frozen=True)
class _Shrinkage:
    """The logs of the prior's and the data's shares of the precision at the centre, and how the precisions move.

    `dilution` is the slope of the log of a scale that multiplies a standardised effect, and so divides its pull.
    """

    prior: _Line
    data: _Line
    dilution: np.ndarray

    def at(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The prior's share now, and the factors by which the spread and the pull have changed."""
        change, prior = self.data.slopes.dot(z), np.exp(self.prior.at(z))
        variance = 1 / (prior + np.exp(self.data.level + change))
        return prior * variance, np.sqrt(variance), variance * np.exp(change - self.dilution.dot(z))

    def pull_back(self, share: np.ndarray, by_log_spread: np.ndarray, by_log_pull: np.ndarray) -> np.ndarray:
        by_variance = by_log_spread / 2 + by_log_pull
        by_prior = by_variance * share
        by_data = by_log_pull - by_variance + by_prior
        return by_data.dot(self.data.slopes) - by_prior.dot(self.prior.slopes) - by_log_pull.dot(self.dilution)


@dataclass(frozen=True, eq=False)
class _Centre:
    """The centre of one variable's prior, for the `chosen` effects, which are at `columns` of the joint vector."""

    name: str
    function: Function
    chosen: slice
    columns: np.ndarray


def whiten_with_effects(target: Target, frame: Frame) -> Whitened:
    """The joint posterior, in the frame of the marginal one and then the effects' own coordinates."""
    density = target.density
    assert isinstance(density, MarginalDensity)
    size, effects = len(frame.centre), density.marginal.integrand.effects
    stops = np.concatenate([np.zeros((1, size)), np.eye(size), -np.eye(size)])
    modes = [density.marginal.mode(frame.backward(z)) for z in stops]
    if (middle := modes[0]) is None:
        raise ModelError("The random effects have no mode to start sampling from. Fit with random=() and sample that.")
    points = np.array([np.full(len(middle.point), np.nan) if mode is None else mode.point for mode in modes])
    if (middle.factor.pivots[middle.factor.pattern.place] ** -0.5 < np.spacing(np.abs(middle.point[effects]))).any():
        raise ModelError(
            f"The random effects {listing(target.random)} have no spread around their mean, so there is nothing to "
            "sample in them. Remove them from the model, or fix their scale at a small value and not at zero."
        )
    noise, back = _correlated_noise(middle)
    linear = _joint(density, frame, (), None, _Line.through(points[:, effects]), noise, back)

    centres = _centres(density)
    centred = np.array([_at_centres(centres, point, len(effects)) for point in points])
    nesting = _nesting(centres, middle.point, effects)
    shrinkage = _shrinkage(frame, *_precisions(density, centres, nesting, points, centred))
    vjp = _Line.through((points[:, effects] - centred) / [shrinkage.at(z)[2] for z in stops])
    # The part of an effect's noise that only follows the effects it is centred on comes through its centre.
    if nesting.nnz:
        own, whole, whole_back = sparse.csr_array(sparse.eye_array(len(effects)) - nesting), noise, back
        noise, back, transposed = lambda e: own @ whole(e), lambda slope: whole_back(transposed @ slope), own.T
    if len(effects) <= FEW_EFFECTS and not middle.factor.pattern.independent:
        dense = np.column_stack([noise(unit) for unit in np.eye(len(effects))])
        noise, back = dense.dot, dense.T.dot
    shrinking = _joint(density, frame, centres, shrinkage, vjp, noise, back)
    # Effects that lean on one another, as a random walk's do, do not shrink one by one.
    return linear if shrinking.departure > MUCH_WORSE * linear.departure else shrinking


def _correlated_noise(mode: Mode) -> tuple[Map, Map]:
    """R @ e and R.T @ e, where R @ R.T is the inverse of the effects' precision L @ D @ L.T."""
    factor, pattern = mode.factor, mode.factor.pattern
    if pattern.independent:
        spread = factor.pivots[pattern.place] ** -0.5
        return spread.__mul__, spread.__mul__
    lower = sparse.csr_array(sparse.csr_array(factor.superlu.L) * np.sqrt(factor.pivots))[pattern.place]
    upper = sparse.csr_array(lower.T)
    return lambda e: factor.solve(lower @ e), lambda slope: upper @ factor.solve(slope)


def _centres(density: MarginalDensity) -> tuple[_Centre, ...]:
    joint, centres, end = density.marginal.joint, [], 0
    for p in joint.problem.parameters:
        if p.name in density.problem.random:
            columns = joint.problem.layout.columns[p.name].ravel()
            function = joint.function(pt.broadcast_to(p.start, joint.problem.layout.shapes[p.name]))
            centres.append(_Centre(p.name, function, slice(end, end := end + len(columns)), columns))
    return tuple(centres)


def _at_centres(centres: tuple[_Centre, ...], point: np.ndarray, count: int) -> np.ndarray:
    values = np.zeros(count)
    for centre in centres:
        values[centre.chosen] = centre.function.values(point)
    return values


def _nesting(centres: tuple[_Centre, ...], point: np.ndarray, effects: np.ndarray) -> sparse.csr_array:
    """The slopes of the centres in the effects."""
    numbers, blocks = np.full(len(point), -1), []
    numbers[effects] = np.arange(len(effects))
    for centre in centres:
        block = sparse.csr_array((len(centre.columns), len(effects)))
        if (function := centre.function).involves(numbers >= 0):
            block = function.sparse_jacobian(point, effects)
        blocks.append(block)
    return sparse.csr_array(sparse.vstack(blocks))


def _precisions(
    density: MarginalDensity,
    centres: tuple[_Centre, ...],
    nesting: sparse.csr_array,
    points: np.ndarray,
    centred: np.ndarray,
) -> np.ndarray:
    """At each point, each effect's precision from its own prior, and from the data."""
    joint, whole = density.marginal.joint, density.marginal.integrand
    prior, data = np.full((2, *centred.shape), np.nan)
    usable, passed = np.flatnonzero(np.isfinite(points).all(axis=1)), np.zeros(centred.shape)
    for centre in reversed(centres):
        mine, terms = centre.chosen, tuple(x for x in joint.terms if x.name == centre.name)
        own = integrand_of(replace(joint, terms=terms), whole.effects, density.problem)
        for stop in usable:
            point = points[stop].copy()
            total = _diagonal(whole, point)[mine] - passed[stop, mine]
            data[stop, mine] = total - _diagonal(own, point)[mine]
            # A heavy-tailed prior is only sure to be concave at its centre.
            point[centre.columns] = centred[stop, mine]
            prior[stop, mine] = _diagonal(own, point)[mine]
            # These effects follow those that they are centred on, and so hold them less tightly: Schur's complement.
            passed[stop] += prior[stop, mine] ** 2 / total @ nesting[mine].power(2)
    return np.array([prior, data])


def _diagonal(integrand: Integrand, point: np.ndarray) -> np.ndarray:
    return integrand.expand(point)[2][integrand.pattern.diagonal]


def _shrinkage(frame: Frame, prior: np.ndarray, data: np.ndarray) -> _Shrinkage:
    total = np.maximum(prior[0], 0) + np.maximum(data[0], 0)
    lines = []
    for shares in (prior / total, data / total):
        line = _Line.through(np.log(np.where(shares > NEGLIGIBLE, shares, np.nan)))
        lines.append(replace(line, level=np.nan_to_num(line.level, nan=np.log(NEGLIGIBLE))))
    by_coordinate = np.linalg.solve(frame.cov_factor.T, lines[1].slopes.T).T
    standardised = ~(np.abs(lines[0].slopes) > NEGLIGIBLE).any(axis=1, keepdims=True)
    dilution = (np.maximum(by_coordinate, 0) * frame.transform.scales * standardised / 2) @ frame.cov_factor
    return _Shrinkage(lines[0], lines[1], dilution)


def _joint(
    density: MarginalDensity,
    frame: Frame,
    centres: tuple[_Centre, ...],
    shrinkage: _Shrinkage | None,
    vjp: _Line,
    noise: Map,
    back: Map,
) -> Whitened:
    marginal, transform, cov_factor, size = density.marginal, frame.transform, frame.cov_factor, len(frame.centre)
    effects, others = marginal.integrand.effects, marginal.others
    inside, priors = first_order(marginal.joint), first_order(density.priors)
    length, everything = len(effects) + len(others), np.ones(len(effects) + len(others), bool)
    moving = [centre for centre in centres if centre.function.involves(everything)]
    still = _at_centres(tuple(c for c in centres if c not in moving), np.zeros(length), len(effects))
    # Only a parameter that is fixed can lie on an edge, where `joined` moves it inside.
    nudge = marginal.joined(frame.backward(np.zeros(size)))[others] - frame.backward(np.zeros(size))

    def place(theta: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        point = np.empty(length)
        point[others], point[effects] = theta + nudge, still + offsets
        for centre in moving:
            point[centre.columns] += centre.function.values(point)
        return point

    def offsets(z: np.ndarray, e: np.ndarray) -> tuple:
        share, spread, factor = shrinkage.at(z) if shrinkage else (None, 1.0, 1.0)
        return share, spread, factor, factor * vjp.at(z), spread * noise(e)

    def log_density(both: np.ndarray) -> tuple[float, np.ndarray]:
        z, x = both[:size], frame.centre + cov_factor.dot(both[:size])
        theta, (share, spread, factor, mean, scatter) = transform.backward(x), offsets(z, both[size:])
        (value, gradient), (prior, by_theta) = inside(point := place(theta, mean + scatter)), priors(theta)
        for centre in reversed(moving):
            gradient += centre.function.total(point, 1, weights=gradient[centre.columns]).gradient
        by_theta, by_effect = by_theta + gradient[others], gradient[effects]
        volume, slope, _ = frame.jacobian.evaluate(x, 1)
        by_z = (transform.vjp(x, by_theta) + slope).dot(cov_factor) + (by_effect * factor).dot(vjp.slopes)
        if shrinkage:
            value += np.log(spread).sum()
            by_z += shrinkage.pull_back(share, by_effect * scatter + 1, by_effect * mean)
        return value + prior + volume, np.concatenate([by_z, back(by_effect * spread)])

    def backward(both: np.ndarray) -> np.ndarray:
        *_, mean, scatter = offsets(both[:size], both[size:])
        theta, layout = frame.backward(both[:size]), density.problem.joint.layout
        point, result = place(theta, mean + scatter), np.empty(layout.size)
        for name, columns in density.problem.layout.columns.items():
            result[layout.columns[name]] = theta[columns]
        for name, effect in density.latents.items():
            result[layout.columns[name].ravel()] = effect.function.values(point)
        return result

    return Whitened(size + len(effects), log_density, backward)
