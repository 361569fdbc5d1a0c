"""The first start: the declared one, and from it a point at which the density and its derivatives are finite."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mapfit.errors import ModelError, listing
from mapfit.hessian.objective import TransformedDensity
from mapfit.optimize.subproblem import is_concave
from mapfit.starts.from_data import Guesses
from mapfit.target import Target

# Start values typed to three decimals, as for a simplex, still count as inside their support.
INITVALS_ROUNDING = 1e-3
# A longer variable, such as a set of dummies, is moved as a whole and not element by element.
SEARCHED_ELEMENTS = 20
# Passes over the variables, since moving one can make room for another.
SEARCH_PASSES = 3
# Random points to try, before concluding that no parameter values make the data possible.
RANDOM_TRIES = 300
# Far enough off a singular point for the derivatives to have digits, and too little to matter otherwise.
NUDGE = 1e-3
# A start is far from the data if Newton's step in one coordinate is this many of a single row's standard errors.
FAR_FROM_DATA = 3.0
# Equal probabilities of this size sum to less than one, in any vector of fewer than a hundred.
SMALL_PROBABILITY = 1 / 99


def first_start(target: Target, initvals: np.ndarray) -> np.ndarray:
    """PyMC's initial point with `initvals` (p,) where they are not NaN, in ``target.transform``, off any bound."""
    problem = target.problem
    transform = target.transform
    theta = np.where(np.isnan(initvals), problem.start, initvals)
    x = transform.forward(theta)
    for parameter in problem.parameters:
        columns = problem.layout.columns[parameter.name].ravel()
        if parameter.elementwise or np.isnan(initvals[columns]).any():
            continue
        mine = np.isin(transform.owners, columns)
        outside = bool(np.isnan(x[mine]).any())
        if np.isfinite(x).all() and mine.any():
            outside = not np.allclose(transform.backward(x)[columns], theta[columns], atol=INITVALS_ROUNDING)
        if outside:
            raise ModelError(
                f"In initvals=, {parameter.name!r} is outside its support, which its "
                f"{parameter.transform_name} transform sets."
            )
    return np.where(np.isfinite(x), x, 0.0)


def user_supplied(target: Target, initvals: np.ndarray) -> np.ndarray:
    """A mask (p,) of the parameters that have a start value from the user, in `initvals` or in their declaration."""
    problem = target.problem
    return ~np.isnan(initvals) | problem.layout.mask(problem.initvals.keys() & problem.layout.columns.keys())


def usable_start(objective: TransformedDensity, x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """`x` or a better point, at which the density and its derivatives are finite. Any coordinate may move."""
    return StartFinder(objective, x, np.zeros(len(x), bool), random).usable


def will_do(objective: TransformedDensity, x: np.ndarray, given: np.ndarray) -> bool:
    """Whether a start is wholly `given` by the user, or is one from which Newton's method needs no help."""
    if given.all():
        return objective.evaluate(x, 0).finite
    if objective.scales(x).any():
        return False
    at = objective.evaluate(x, 2)
    if not (at.finite and is_concave(at.hessian)):
        return False
    return (at.gradient**2 / -at.hessian.diagonal()).max() < FAR_FROM_DATA**2 * objective.density.longest_term


@dataclass
class StartFinder:
    """Improves on `origin`, in the objective's own coordinates. Those in the mask `given` came from the user."""

    objective: TransformedDensity
    origin: np.ndarray
    given: np.ndarray
    random: np.random.Generator

    @cached_property
    def guesses(self) -> Guesses:
        """The values that the data suggest."""
        return Guesses(self.objective)

    @cached_property
    def usable(self) -> np.ndarray:
        """A point where the density and its derivatives are finite, or a ModelError that says why there is none.

        The given coordinates are moved only if no such point is found without that.
        """
        x = self.origin
        if will_do(self.objective, x, self.given):
            return x
        for movable in (~self.given, np.ones(len(x), bool)):
            found = self.guessed(x, movable)
            if found is None:
                x = self._searched(x, movable)
                found = self.guessed(x, movable)
            if found is not None:
                return found
        # The density may have a value everywhere, and rules that give it no derivatives.
        self.objective.density.distrust_wrong_rules(self.objective.transform.backward(x + NUDGE))
        return self._random_search(x)

    @cached_property
    def amid_the_data(self) -> np.ndarray:
        """The usable point with its thresholds amid their data and its divisors as wide, if that is finite."""
        shaped = self.guesses.shaped(self.usable)
        return shaped if shaped is not self.usable and self.objective.value(shaped) > -np.inf else self.usable

    def guessed(self, x: np.ndarray, movable: np.ndarray) -> np.ndarray | None:
        """The highest smooth point among `x` and the guesses, which change `movable` coordinates only, or None."""
        points = _distinct(np.where(movable, point, x) for point in self._guesses_from(x, movable))
        values = [self.objective.value(point) for point in points]
        best = points[np.argmax(values)]
        if -np.inf not in values and self._is_smooth(best):
            return best
        # A zero may be a singular point, like the shape of a hand-written GEV, which must not cost a guess its place.
        points = _distinct([*points, *(point + NUDGE * (movable & (point == 0)) for point in points)])
        values += map(self.objective.value, points[len(values) :])
        ranked = [points[k] for k in np.argsort(np.negative(values), kind="stable") if values[k] > -np.inf]
        return next(filter(self._is_smooth, ranked), None)

    def _guesses_from(self, x: np.ndarray, movable: np.ndarray) -> Iterator[np.ndarray]:
        """`x`, and each way to centre the model on the data: with the scales as they are, and at the spread left."""
        scales = self.guesses.scales
        shaped = self.guesses.shaped(x)
        bases = [x] if shaped is x else [shaped, x]
        ways = [(base, self.guesses.response.spread) for base in bases]
        if movable.all() or not self.given[~scales].any():  # half of a regression's answer is no guess at all
            ways += [way for base in bases for way in self.guesses.locations(base)]
        yield x
        for centred, spread in ways:
            if centred is not x:
                yield centred
            if scales.any() and spread:
                yield np.where(scales & (centred == x), np.log(spread), centred)

    def _is_smooth(self, x: np.ndarray) -> bool:
        return self.objective.evaluate(x, 1 if self.objective.density.differenced_hessian else 2).finite

    def _merit(self, x: np.ndarray) -> tuple[int, float]:
        """Minus the number of impossible rows, and the log density of the rest. Higher is better, in that order."""
        values = self.objective.density.by_element(self.objective.transform.backward(x))
        finite = np.isfinite(values)
        return -int((~finite).sum()), float(values[finite].sum())

    def _moves(self, movable: np.ndarray) -> Iterator[tuple[np.ndarray, list]]:
        """Sets of coordinates, each with the values to try for it. Scales come first: a wide one forgives all else."""
        guesses = self.guesses
        for group in sorted(guesses.groups, key=lambda group: not group.scale):
            mine = group.coordinates[movable[group.coordinates]]
            values = list(guesses.candidates(group))
            if len(mine) > 1:
                steps = np.linspace(-1, 1, len(mine))
                small = np.full(len(mine), SMALL_PROBABILITY)
                yield mine, [*values, guesses.response.spaced(len(mine)), steps, -steps, small]
            if len(mine) <= SEARCHED_ELEMENTS:
                for j in mine:
                    yield np.array([j]), values
        rest = np.flatnonzero(movable & ~guesses.scales)
        if len(rest) > 1:  # cut points that were declared one by one
            yield rest, [step * np.arange(1, len(rest) + 1) for step in (NUDGE, -NUDGE, 1.0)]

    def _searched(self, x: np.ndarray, movable: np.ndarray) -> np.ndarray:
        """Make more rows possible, by trying the candidates for one variable at a time."""
        best = self._merit(x)
        for _ in range(SEARCH_PASSES):
            before = x
            for coordinates, values in self._moves(movable):
                for value in values:
                    trial = x.copy()
                    trial[coordinates] = value
                    merit = self._merit(trial)
                    if merit > best and (merit[0] < 0 or self._is_smooth(trial)):
                        x = trial
                        best = merit
            if x is before or best[0] == 0:
                break
        return x

    def _random_search(self, x: np.ndarray) -> np.ndarray:
        """A usable point, from a random walk over the candidates that never makes fewer rows possible."""
        if not len(x):
            raise self._refusal(x)
        best = self._merit(x)[0]
        groups = self.guesses.groups
        candidates = [self.guesses.candidates(group) for group in groups]
        for _ in range(RANDOM_TRIES):
            drawn = x.copy()
            for group, values in zip(groups, candidates, strict=True):
                drawn[group.coordinates] = self.random.choice(values, len(group.coordinates))
            changed = self.random.random(len(x)) < self.random.random()
            trial = np.where(changed, drawn * self.random.uniform(0.8, 1.25, len(x)), x)
            merit = self._merit(trial)[0]
            if merit >= best:
                x = trial
                best = merit
                if best == 0 and self._is_smooth(x):
                    return self._searched(x, np.ones(len(x), bool))
        raise self._refusal(x)

    def _refusal(self, x: np.ndarray) -> ModelError:
        failure = self.objective.density.why_not_finite(self.objective.transform.backward(x))
        if failure is None:
            return ModelError("The log density has no finite derivatives at any point that was tried. Give initvals=.")
        name, row, checks = failure
        place = "" if row is None else f" in row {row}"
        needs = f" It needs {listing(checks)}." if checks else ""
        return ModelError(
            f"The log density of {name!r} is not finite{place} at any parameter values that were "
            f"tried.{needs} Check the data there and any fixed values, or give initvals= at which it is finite."
        )


def _distinct(points: Iterable[np.ndarray]) -> list[np.ndarray]:
    """The points without repeats, in their order."""
    return list({point.tobytes(): point for point in points}.values())
