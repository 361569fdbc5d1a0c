"""What is irregular about a maximum, by position in the parameter vector.

The optimiser reports directions in its unconstrained coordinates. `diagnose` turns them into masks over the declared
parameters. Code asks the `Diagnosis`; the findings that users read are made from it in `findings.py`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mapfit.hessian.transforms import Transform
from mapfit.numerics.tolerances import ON_BOUND, RELATIVE_ROUNDING, SAME_ROUGH_SUPREMUM
from mapfit.optimize.directions import Direction
from mapfit.optimize.second_order import Solution
from mapfit.target import Target

# A quantity that moves less than this share of its standard error along a ray is constant along it.
CONSTANT_ON_RAY = 1e-4
# Where a scale vanishes, the errors of a differenced Hessian move the other parameters by up to this share.
NOISE_ON_RAY = 1e-2
# A parameter takes part in a ray if it moves by this share of the ray's largest move.
PART_OF_RAY = 1e-6
# In multiples of a ray's step. A parameter that approaches a bound has arrived there after the first of these.
# One that diverges goes on: after the second it has moved more than `DIVERGING_RATIO` times as far as after one step.
STEPS_TO_BOUND = 3
STEPS_TO_DIVERGE = 50
DIVERGING_RATIO = 10
# A ray on a log scale may overflow, and infinity would pass for a bound. It is halved until twice its length does not.
MOST_RAY_HALVINGS = 60
# A competing maximum is described by the parameters that differ there by this share of a standard error.
DIFFERENT_AT_COMPETITOR = 0.1

type OfParameters = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Ray:
    """A direction along which the curvature does not describe the density, as two parameter vectors (p,).

    `origin` is where the optimiser stopped, and `point` is further along.
    """

    origin: np.ndarray
    point: np.ndarray

    @property
    def step(self) -> np.ndarray:
        """The move from `origin` to `point`."""
        return self.point - self.origin

    def at(self, multiple: float) -> np.ndarray:
        """The parameter vector at a multiple of the step."""
        return self.origin + multiple * self.step

    def change(self, function: OfParameters) -> np.ndarray:
        """How much a function of the parameters changes over the step."""
        return function(self.point) - function(self.origin)

    def moves(self, std_errors: np.ndarray, function: OfParameters = np.asarray) -> np.ndarray:
        """Which of a function's values, by default the parameters, change by more than the optimiser's precision."""
        before = function(self.origin)
        change = np.abs(function(self.point) - before)
        return ~(change <= CONSTANT_ON_RAY * std_errors + RELATIVE_ROUNDING * np.abs(before))


def moving_along(rays: Iterable[Ray], function: OfParameters, std_errors: np.ndarray) -> np.ndarray:
    """Which of a function's m values change along any of the rays. `std_errors` (m,) are those of the values."""
    moving = np.zeros(len(std_errors), bool)
    for ray in rays:
        moving |= ray.moves(std_errors, function)
    return moving


@dataclass(frozen=True, eq=False)
class Competitor:
    """Another local maximum at `theta`, lower by `gap` on the log scale. `differs` masks where it is not the same."""

    theta: np.ndarray
    gap: float
    differs: np.ndarray


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """What is irregular about an estimate. Each array has one element for each parameter, fixed ones included.

    Attributes
    ----------
    status
        ``"maximum"`` if the supremum was found, even as a limit; ``"unbounded"`` if the density grows without limit.
    has_se
        The parameters that have a standard error.
    diverging
        Those that have no finite estimate. `heading` has the sign of the way that each goes, if it has a ray.
    vanished
        Those that stopped mattering as others diverged, or as a scale of random effects went to zero.
    on_boundary
        Those that are on a bound of the parameter space.
    unidentified
        Those that move along a null direction, in which the density is flat.
    non_regular
        Those whose curvature does not give their variance. It is `constrained` if the support of the data ends there.
    violation
        The regularity condition that fails, in words, if that is why they are `non_regular`.
    rays
        One for each irregular direction. A quantity has a standard error only if it is constant along all of them.
    competitor
        The next highest maximum, if it is nearly as high.
    """

    status: Literal["maximum", "not_converged", "unbounded"]
    has_se: np.ndarray
    diverging: np.ndarray
    heading: np.ndarray
    vanished: np.ndarray
    on_boundary: np.ndarray
    unidentified: np.ndarray
    non_regular: np.ndarray
    constrained: bool = False
    violation: str | None = None
    rays: tuple[Ray, ...] = ()
    competitor: Competitor | None = None

    @property
    def converged(self) -> bool:
        """Whether a maximum was reached at finite values."""
        return self.status == "maximum" and not self.diverging.any()

    @property
    def at_maximum(self) -> bool:
        """Whether the supremum was reached, even if only in a limit."""
        return self.status == "maximum"

    @property
    def is_regular(self) -> bool:
        """Whether the estimate is a strict interior maximum, whose curvature describes it in every direction."""
        return self.converged and not self.rays

    @property
    def n_null_directions(self) -> int:
        """The number of directions in which the density is flat."""
        count = 0
        for ray in self.rays:
            moves = np.abs(ray.step)
            # A kink's ray may have no length.
            count += bool(moves.any() and self.unidentified[moves > PART_OF_RAY * moves.max()].all())
        return count

    def diverges_towards(self, position: int, sign: float) -> bool:
        """Whether a parameter diverges, and every ray that moves it does so in the direction of `sign`."""
        signs = {np.sign(ray.step[position]) for ray in self.rays} - {0.0}
        return bool(self.diverging[position]) and signs == {np.sign(sign)}

    def limits(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """The end of its range that each diverging parameter goes to, and NaN for the others."""
        return np.where(self.diverging, np.where(self.heading > 0, upper, lower), np.nan)

    def undetermined_rays(self, std_errors: np.ndarray) -> tuple[Ray, ...]:
        """The rays along which the estimate is arbitrary, as opposed to infinite, on a bound or at a sharp peak."""
        determined = self.diverging | self.on_boundary | self.non_regular
        return tuple(ray for ray in self.rays if not (ray.moves(std_errors) & determined).any())

    def with_non_regular(self, mask: np.ndarray) -> "Diagnosis":
        """This diagnosis with more parameters that are not regular, and so have no standard error."""
        return replace(self, non_regular=self.non_regular | mask, has_se=self.has_se & ~mask)


@np.errstate(all="ignore")
def diagnose(
    target: Target, transform: Transform, solution: Solution, std_errors: np.ndarray
) -> tuple[np.ndarray, Diagnosis]:
    """The estimate (p,), with any parameter that approaches a bound put on it, and its diagnosis.

    `solution` is in the coordinates of `transform`. `std_errors` (p,) are conditional on its irregular directions.
    """
    free = target.free
    theta = np.where(free, transform.backward(solution.x), target.fixed_values)
    none = np.zeros_like(free)
    regular = Diagnosis(
        solution.status,
        has_se=free,
        diverging=none,
        heading=np.zeros(len(free)),
        vanished=none,
        on_boundary=none,
        unidentified=none,
        non_regular=none,
    )
    if solution.status == "not_converged":
        return theta, replace(regular, has_se=none)
    if solution.status == "unbounded":
        return theta, replace(regular, has_se=none, diverging=_owners(transform, solution.culprits, len(free)))
    if solution.directions:
        return _DirectionReader(target, transform, solution, std_errors, theta).read()
    if not solution.competitors:
        return theta, regular
    x, value = solution.competitors[0]
    other = transform.backward(x)
    distances = np.where(free, np.abs(other - theta) / std_errors, 0.0)
    differs = distances >= min(DIFFERENT_AT_COMPETITOR, distances.max())
    return theta, replace(regular, competitor=Competitor(other, solution.value - value, differs))


def _owners(transform: Transform, coordinates: tuple[int, ...], size: int) -> np.ndarray:
    """A mask of the parameters that some unconstrained coordinates belong to."""
    mask = np.zeros(size, bool)
    mask[transform.owners[list(coordinates)]] = True
    return mask


class _DirectionReader:
    """Sorts the parameters by what is wrong with them, one direction at a time."""

    def __init__(
        self, target: Target, transform: Transform, solution: Solution, std_errors: np.ndarray, theta: np.ndarray
    ) -> None:
        self.target = target
        self.transform = transform
        self.solution = solution
        self.std_errors = std_errors
        self.theta = theta
        self.origin = transform.backward(solution.x)
        self.elementwise = target.free & ~transform.coupled
        self.heading = np.zeros(len(theta))
        # By the kind of a direction, with a recession direction split into "diverging" and "on_boundary".
        self.masks: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(theta), bool))

    def read(self) -> tuple[np.ndarray, Diagnosis]:
        rays = tuple(self._read(direction) for direction in self.solution.directions)
        masks = self.masks
        masks["on_boundary" if masks["on_boundary"].any() else "null"] |= masks["pinned"]
        # On the edge of a joint range an element is determined, whatever its own coordinate does.
        masks["null"] &= self.elementwise | ~masks["on_boundary"]
        vanished = masks["vanished"] & ~(masks["diverging"] | masks["on_boundary"])
        # A scale of zero takes its random effects away, and with them the rest of their distribution.
        is_explained = masks["diverging"].any() or bool(self.target.random and masks["on_boundary"].any())
        theta = self.theta
        if masks["on_boundary"].any() and self._is_lost_on_bounds():
            theta = np.where(self.target.free, self.origin, theta)
        elif (masks["on_boundary"] & ~self.elementwise).any() and np.isnan(
            self.target.density.evaluate(theta, 0).value
        ):
            # Elements that were moved one at a time have left their joint range, as correlations can.
            theta = np.where(self.target.free & ~self.elementwise, self.origin, theta)
        return theta, Diagnosis(
            "maximum",
            has_se=self.target.free & ~np.any(list(masks.values()), axis=0),
            diverging=masks["diverging"],
            heading=self.heading,
            vanished=vanished & is_explained,
            on_boundary=masks["on_boundary"],
            unidentified=masks["null"] if is_explained else masks["null"] | vanished,
            non_regular=masks["active_constraint"] | masks["nonsmooth"],
            constrained=bool(masks["active_constraint"].any()),
            rays=rays,
        )

    def _is_lost_on_bounds(self) -> bool:
        """Whether the likelihood on the bounds falls short of its limit, as where a ratio's two parts both go to 0.

        Minus infinity only says that a bound is strict. An integral may have no value on a bound either.
        """
        density = self.target.density
        on_bounds = density.likelihood.evaluate(self.theta, 0).value
        if density.as_terms is None and np.isnan(on_bounds):
            return False
        limit = density.likelihood.evaluate(self.origin, 0).value
        return on_bounds != -np.inf and not on_bounds > limit - SAME_ROUGH_SUPREMUM

    def _read(self, direction: Direction) -> Ray:
        for _ in range(MOST_RAY_HALVINGS):
            if not np.isinf(self._along(direction, 2) - self.origin).any():
                break
            direction = replace(direction, ray_point=(self.solution.x + direction.ray_point) / 2)
        ray = Ray(self.origin, self.transform.backward(direction.ray_point))
        if direction.kind == "recession" and self.target.full.differenced_hessian:
            is_noise = np.abs(ray.step) < NOISE_ON_RAY * self.std_errors
            ray = Ray(self.origin, np.where(is_noise, self.origin, ray.point))
        moving = self.target.free & ray.moves(self.std_errors)
        owners = _owners(self.transform, direction.positions, len(moving))
        # A coordinate of a joint transform is only roughly one parameter's, so what moved is the better guide.
        involved = moving | (owners & (self.elementwise | ~moving.any()))
        if direction.kind in ("vanished", "null") and not (moving | (owners & self.elementwise)).any():
            self.masks["pinned"] |= involved  # a joint coordinate that no longer moves anything
            return ray
        if direction.kind != "recession":
            self.masks[direction.kind] |= involved
            return ray
        distance = np.abs(self._along(direction, STEPS_TO_DIVERGE) - self.origin)
        can_diverge = self.target.full.bounds.reach_infinity
        if direction.cut_short or (moving & can_diverge & ~(distance <= DIVERGING_RATIO * np.abs(ray.step))).any():
            self.masks["diverging"] |= involved
            self.heading[involved] = np.sign(ray.step[involved])
        else:
            self._put_on_bound(involved, self._along(direction, STEPS_TO_BOUND))
        return ray

    def _along(self, direction: Direction, multiple: float) -> np.ndarray:
        """The parameters at a multiple of a direction's step, taken in unconstrained coordinates."""
        return self.transform.backward(self.solution.x + multiple * (direction.ray_point - self.solution.x))

    def _put_on_bound(self, involved: np.ndarray, limit: np.ndarray) -> None:
        """Move the parameters that approach a bound onto it. `limit` is the parameter vector that is approached."""
        bounds = self.target.full.bounds
        positions = np.arange(len(limit))
        both = np.array([bounds.lower, bounds.upper])
        side = np.abs(both - limit).argmin(axis=0)
        nearest = both[side, positions]
        arrived = self.target.free & (np.abs(nearest - limit) < ON_BOUND)
        on_bound = np.where(self.elementwise, involved & np.isfinite(nearest), arrived)
        tied = self._ties(involved & ~self.elementwise & ~on_bound, limit)
        if not (on_bound | tied).any():
            tied = involved
        self.theta = np.where(on_bound, nearest, np.where(tied, limit, self.theta))
        set_by_data = bounds.set_by_data[side, positions][on_bound].any()
        self.masks["active_constraint" if set_by_data else "on_boundary"] |= on_bound | tied

    def _ties(self, involved: np.ndarray, limit: np.ndarray) -> np.ndarray:
        """The involved elements that have met a neighbour, as those of an ordered vector can, and those neighbours."""
        meets = np.abs(np.diff(limit)) <= ON_BOUND * self.std_errors[1:]
        meets &= ~self.elementwise[1:] & ~self.elementwise[:-1]
        meets &= involved[1:] | involved[:-1]
        return self.target.free & (np.append(meets, False) | np.append(False, meets))
