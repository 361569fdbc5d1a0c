"""The supply of further starts, for a search among several maxima."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from mapfit.model.usage import usages
from mapfit.optimize.multistart import Draw
from mapfit.starts.first import StartFinder
from mapfit.starts.from_data import Group

# Random starts are of three kinds in turn: wholly new; the best point with some variables drawn again; and the
# user's values, perturbed.
ANEW, AROUND_BEST, AROUND_GIVEN = range(3)
# Moves begin at this multiple of their reach, and grow by one in so many turns, up to the last.
LEAST_BOLDNESS = 0.6
TURNS_TO_GROW = 20
MOST_BOLDNESS = 2.0
# A move reaches at least this many standard errors.
LEAST_REACH = 5
# A draw that is impossible is brought back towards its base, to these shares of its distance.
DRAW_SHARES = (1.0, 0.5, 0.2, 0.05)


@dataclass
class FurtherStarts:
    """Draws starts for the finder's objective. `peaks` are other maxima that are known already, and come first."""

    finder: StartFinder
    peaks: Sequence[np.ndarray] = ()
    _overruled: bool = False  # the start that the data suggest has been tried in place of the user's

    @property
    def expects_several_maxima(self) -> bool:
        """Whether others are known, or there is a threshold: a knot or a peak can settle anywhere among the data."""
        found = usages(self.finder.objective.density.problem.structure)
        return bool(self.peaks) or any(usage.kind == "threshold" for usage in found.values())

    def draws(self, best: np.ndarray) -> Iterator[Draw]:
        """An endless supply of ways to draw a start, given the best point so far."""
        finder = self.finder
        for peak in self.peaks:
            yield peak.copy
        if finder.given.any() and not self._overruled:
            self._overruled = True
            guess = finder.guessed(np.zeros(len(best)), np.ones(len(best), bool))
            if guess is not None:
                yield guess.copy
        # The best point's scales suit its own locations only, so wholly new ones go with the first start's.
        from_first = partial(self._draw, finder.usable, self._reach(finder.usable))
        from_best = partial(self._draw, best, self._reach(best))
        for turn in count():
            yield partial(from_first if turn % 3 == ANEW else from_best, turn)

    def _draw(self, base: np.ndarray, reach: np.ndarray, turn: int) -> np.ndarray:
        finder = self.finder
        cycle, kind = divmod(turn, 3)
        boldness = min(LEAST_BOLDNESS + turn / TURNS_TO_GROW, MOST_BOLDNESS)
        x = base + boldness * reach * finder.random.normal(size=len(base))
        if kind == AROUND_GIVEN:
            x = np.where(finder.given, self._around_origin(boldness), x)
        for number, group in enumerate(finder.guesses.groups):
            rests = kind == AROUND_BEST and (number + cycle) % 2 == 0
            if not rests and self._is_redrawn(group, base, turn):
                x = finder.guesses.redrawn(x, group, finder.random)
        points = (base + share * (x - base) for share in DRAW_SHARES)
        return next((point for point in points if finder.objective.value(point) > -np.inf), x)

    def _reach(self, base: np.ndarray) -> np.ndarray:
        """Moves that together change each row's density by about a factor of e, but no value beyond recognition."""
        guesses = self.finder.guesses
        at = self.finder.objective.evaluate(base, 2)
        rows = max(len(guesses.response.values), abs(at.value) / 10)
        std_errors = 1 / np.sqrt(np.abs(np.nan_to_num(at.hessian.diagonal())))
        limits = np.where(guesses.scales, 1.0, np.maximum(np.abs(base), 1.0))
        return np.minimum(std_errors * np.sqrt(max(2 * rows / len(base), LEAST_REACH**2)), limits)

    def _around_origin(self, boldness: float) -> np.ndarray:
        """The origin with each value multiplied by a log-normal factor."""
        origin = self.finder.origin
        logs = boldness / 2 * self.finder.random.normal(size=len(origin))
        return np.where(self.finder.guesses.scales, origin + logs, origin * np.exp(logs))

    def _is_redrawn(self, group: Group, base: np.ndarray, turn: int) -> bool:
        """Whether a variable is drawn afresh from the data in this turn, rather than moved from where it is."""
        kind = turn % 3
        if group.usage.kind in ("coefficients", "intercept") or not (group.open or group.elementwise):
            return False
        if kind == AROUND_GIVEN and self.finder.given[group.coordinates].all():
            return False
        if group.usage.kind == "factor" and self.expects_several_maxima:
            # Beside a threshold, a factor is more often a background's trend than a rate.
            return turn % 2 == 1
        if group.usage.kind == "argument":
            # Those of a distribution's arguments that lie among the data are taken for locations.
            transform = self.finder.objective.transform
            values = transform.backward(base)[transform.owners][group.coordinates]
            response = self.finder.guesses.response.values
            among = (response[0] <= values) & (values <= response[-1])
            return kind != AROUND_BEST and group.open and bool(among.any())
        return True
