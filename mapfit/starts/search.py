"""Start values: the first one, one that has a density at all, and a supply of others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count

import numpy as np

from mapfit.errors import ModelError, listing
from mapfit.hessian.objective import TransformedDensity
from mapfit.model.usage import roles
from mapfit.optimize.multistart import Draw
from mapfit.optimize.subproblem import is_concave
from mapfit.starts.from_data import Group, Guesses
from mapfit.target import Target

# A longer variable, such as a set of dummies, is moved as a whole and not element by element.
SEARCHED_ELEMENTS = 20
# Random points to try, before concluding that no parameter values make the data possible.
RANDOM_TRIES = 300
# Far enough off a singular point for the derivatives to have digits, and too little to matter otherwise.
NUDGE = 1e-3
# A draw that is impossible is brought back towards the best point, to these shares of its distance.
RETREATS = (1.0, 0.5, 0.2, 0.05)


def first_start(target: Target, initvals: np.ndarray) -> np.ndarray:
    """PyMC's initial point with `initvals` in place, in the declared transform, moved off any edge."""
    problem, transform = target.problem, target.transform
    theta = np.where(np.isnan(initvals), problem.start, initvals)
    x = transform.forward(theta)
    for parameter in problem.parameters:
        columns = problem.layout.columns[parameter.name].ravel()
        if not parameter.elementwise and not np.isnan(initvals[columns]).any():
            mine = np.isin(transform.owners, columns)
            if np.isnan(x[mine]).any() or (
                np.isfinite(x).all()
                and mine.any()
                and not np.allclose(transform.backward(x)[columns], theta[columns], atol=1e-3)
            ):
                raise ModelError(
                    f"In initvals=, {parameter.name!r} is outside its support, which its "
                    f"{parameter.transform.name} transform sets."
                )
    return np.where(np.isfinite(x), x, 0.0)


def user_supplied(target: Target, initvals: np.ndarray) -> np.ndarray:
    """Which parameters have a start value from the user, in `initvals` or in their declaration."""
    problem, given = target.problem, ~np.isnan(initvals)
    for name in problem.initvals.keys() & problem.layout.columns.keys():
        given[problem.layout.columns[name]] = True
    return given


@dataclass
class Starts:
    """Looks for starts in the objective's own coordinates. Those marked `given` came from the user."""

    objective: TransformedDensity
    origin: np.ndarray
    given: np.ndarray
    random: np.random.Generator
    peaks: Sequence[np.ndarray] = ()  # other maxima that are known already
    _overruled: bool = False  # the start that the data suggest has been tried in place of the user's

    @cached_property
    def _guesses(self) -> Guesses:
        return Guesses(self.objective)

    def usable(self) -> np.ndarray:
        """A point where the density and its derivatives are finite: the origin, or better for what is not given."""
        return self._first

    @cached_property
    def _first(self) -> np.ndarray:
        x = self.origin
        if self._will_do(x):
            return x
        for movable in (~self.given, np.ones(len(x), bool)):
            if (found := self._guessed(x, movable)) is not None:
                return found
            if (found := self._guessed(x := self._searched(x, movable), movable)) is not None:
                return found
        return self._random_search(x)

    @property
    def needed(self) -> bool:
        """A knot, a change point or a peak's centre can settle anywhere among the data."""
        found = roles(self.objective.density.problem.structure)
        return bool(self.peaks) or any(role.kind == "threshold" for role in found.values())

    def others(self, best: np.ndarray) -> Iterator[Draw]:
        """An endless supply of ways to draw a start: from the data, around the best point, and around the origin."""
        yield from (peak.copy for peak in self.peaks)
        if self.given.any() and not self._overruled:
            self._overruled, guess = True, self._guessed(np.zeros(len(best)), np.ones(len(best), bool))
            yield from () if guess is None else (guess.copy,)
        # The best point's scales suit its own locations only, so wholly new ones go with the first start's.
        bases = [(self._first, self._reach(self._first)), *[(best, self._reach(best))] * 2]
        yield from (partial(self._draw, *bases[turn % 3], turn) for turn in count())

    def _draw(self, best: np.ndarray, reach: np.ndarray, turn: int) -> np.ndarray:
        boldness = min(0.6 + turn / 20, 2.0)
        x = best + boldness * reach * self.random.normal(size=len(best))
        if turn % 3 == 2:
            x = np.where(self.given, self._around_origin(boldness), x)
        for number, group in enumerate(self._guesses.groups):
            if (turn % 3 != 1 or (number + turn // 3) % 2) and self._is_redrawn(group, best, turn):
                x = self._guesses.redrawn(x, group, self.random)
        retreats = (best + share * (x - best) for share in RETREATS)
        return next((point for point in retreats if self.objective.value(point) > -np.inf), x)

    def _will_do(self, x: np.ndarray) -> bool:
        """Whether a start is the user's own, or one from which Newton's method needs no help."""
        if self.given.all():
            return self.objective.evaluate(x, 0).finite
        if self.objective.transform.scales.any() or not (at := self.objective.evaluate(x, 2)).finite:
            return False
        # A model that promises to gain more than the whole log-likelihood is far from its data.
        return is_concave(at.hessian) and (at.gradient**2 / -at.hessian.diagonal()).max() < 2 * abs(at.value)

    def _guessed(self, x: np.ndarray, movable: np.ndarray) -> np.ndarray | None:
        """The best way to put one variable on the data's centre, with the scales at its spread or where they are."""
        scales = self._guesses.scales
        bases = [x] if (shaped := self._guesses.shaped(x)) is x else [shaped, x]
        ways = [(base, self._guesses.response.spread) for base in bases]
        if movable.all() or not self.given[~scales].any():  # half of a regression's answer is no guess at all
            ways += [way for base in bases for way in self._guesses.locations(base)]
        points = [x]
        for centred, spread in ways:
            points += [centred] * (centred is not x)
            points += [np.where(scales & (centred == x), np.log(spread), centred)] * bool(scales.any() and spread)
        points = [np.where(movable, point, x) for point in points]
        values = [self.objective.value(point) for point in points]
        if -np.inf not in values and self._is_smooth(best := points[np.argmax(values)]):
            return best
        # A zero may be a singular point, like the shape of a hand-written GEV, which must not cost a guess its place.
        nudged = [point + NUDGE * (movable & (point == 0)) for point in points]
        values += map(self.objective.value, nudged)
        ranked = [(points + nudged)[k] for k in np.argsort(np.negative(values), kind="stable") if values[k] > -np.inf]
        return next(filter(self._is_smooth, ranked), None)

    def _is_smooth(self, x: np.ndarray) -> bool:
        return self.objective.evaluate(x, 1 if self.objective.density.differenced_hessian else 2).finite

    def _merit(self, x: np.ndarray) -> tuple[int, float]:
        """Fewer impossible rows are better, and then a higher density of the rest."""
        values = self.objective.density.by_element(self.objective.transform.backward(x))
        finite = np.isfinite(values)
        return -int((~finite).sum()), float(values[finite].sum())

    def _moves(self, movable: np.ndarray) -> Iterator[tuple[np.ndarray, list]]:
        """Sets of coordinates, each with the values to try for it. Scales come first: a wide one forgives all else."""
        scales, guesses = self._guesses.scales, self._guesses
        for group in sorted(guesses.groups, key=lambda group: not scales[group.coordinates].all()):
            mine, values = group.coordinates[movable[group.coordinates]], list(guesses.candidates(group))
            if len(mine) > 1:
                steps = np.linspace(-1, 1, len(mine))
                yield mine, [*values, guesses.response.spaced(len(mine)), steps, -steps, np.full(len(mine), 1 / 99)]
            if len(mine) <= SEARCHED_ELEMENTS:
                yield from ((np.array([j]), values) for j in mine)
        if len(rest := np.flatnonzero(movable & ~scales)) > 1:  # cut points that were declared one by one
            yield rest, [step * np.arange(1, len(rest) + 1) for step in (1e-3, -1e-3, 1.0)]

    def _searched(self, x: np.ndarray, movable: np.ndarray) -> np.ndarray:
        """Make more rows possible, by trying the candidates for one variable at a time."""
        best = self._merit(x)
        for _ in range(3):
            before = x
            for group, values in self._moves(movable):
                for value in values:
                    trial = x.copy()
                    trial[group] = value
                    if (merit := self._merit(trial)) > best and (merit[0] or self._is_smooth(trial)):
                        x, best = trial, merit
            if x is before or not best[0]:
                break
        return x

    def _random_search(self, x: np.ndarray) -> np.ndarray:
        """A usable point, from a random walk over the candidates that never makes fewer rows possible."""
        best, groups = self._merit(x)[0], self._guesses.groups
        candidates = [self._guesses.candidates(group) for group in groups]
        for _ in range(RANDOM_TRIES if len(x) else 0):
            drawn = x.copy()
            for group, values in zip(groups, candidates, strict=True):
                drawn[group.coordinates] = self.random.choice(values, len(group.coordinates))
            changed = self.random.random(len(x)) < self.random.random()
            trial = np.where(changed, drawn * self.random.uniform(0.8, 1.25, len(x)), x)
            if (merit := self._merit(trial)[0]) >= best:
                x, best = trial, merit
                if not best and self._is_smooth(x):
                    return self._searched(x, np.ones(len(x), bool))
        raise self._refusal(x)

    def _refusal(self, x: np.ndarray) -> ModelError:
        density, theta = self.objective.density, self.objective.transform.backward(x)
        failure = density.why_not_finite(theta)
        if failure is not None:
            name, row, checks = failure
            place = "" if row is None else f" in row {row}"
            needs = f" It needs {listing(checks)}." if checks else ""
            return ModelError(
                f"The log density of {name!r} is not finite{place} at any parameter values that were "
                f"tried.{needs} Check the data there and any fixed values, or give initvals= at which it is finite."
            )
        return ModelError("The log density has no finite derivatives at any point that was tried. Give initvals=.")

    def _reach(self, best: np.ndarray) -> np.ndarray:
        """Moves that together change each row's density by about a factor of e, but no value beyond recognition."""
        at = self.objective.evaluate(best, 2)
        rows = max(len(self._guesses.response.values), abs(at.value) / 10)
        std_errors = 1 / np.sqrt(np.abs(np.nan_to_num(at.hessian.diagonal())))
        limits = np.where(self._guesses.scales, 1.0, np.maximum(np.abs(best), 1.0))
        return np.minimum(std_errors * np.sqrt(max(2 * rows / len(best), 25)), limits)

    def _around_origin(self, boldness: float) -> np.ndarray:
        logs = boldness / 2 * self.random.normal(size=len(self.origin))
        return np.where(self._guesses.scales, self.origin + logs, self.origin * np.exp(logs))

    def _is_redrawn(self, group: Group, best: np.ndarray, turn: int) -> bool:
        """Whether a variable is drawn afresh from the data in this turn, rather than moved from where it is."""
        if group.role.kind in ("coefficients", "intercept") or not (group.open or group.elementwise):
            return False
        if turn % 3 == 2 and self.given[group.coordinates].all():
            return False
        if group.role.kind == "factor" and self.needed:  # beside a threshold, it is more often a background's slope
            return turn % 2 == 1
        if group.role.kind == "argument":
            # Those of a distribution's arguments that lie among the data are taken for locations.
            values, ends = (
                self.objective.transform.backward(best)[self.objective.transform.owners],
                self._guesses.response.values,
            )
            among = (ends[0] <= values) & (values <= ends[-1])
            return turn % 3 != 1 and group.open and bool(among[group.coordinates].any())
        return True
