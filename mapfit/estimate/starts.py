"""Start values, from the model and the magnitudes in its data. Nothing here knows a family."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mapfit.errors import ModelError, listing
from mapfit.estimate.target import Target
from mapfit.hessian.objective import ChartedDensity

# A longer variable, such as a set of dummies, is moved as a whole and not element by element.
SEARCHED_ELEMENTS = 20
RANDOM_TRIES = 300


def first_start(target: Target, initvals: np.ndarray) -> np.ndarray:
    """PyMC's initial point with `initvals` in place, in the declared chart, moved off any edge."""
    problem, chart = target.problem, target.declared
    theta = np.where(np.isnan(initvals), problem.start, initvals)
    x = chart.coordinates(theta)
    for parameter in problem.parameters:
        columns = problem.layout.columns[parameter.name].ravel()
        if not parameter.boxed and not np.isnan(initvals[columns]).any():
            mine = np.isin(chart.owners, columns)
            if np.isnan(x[mine]).any() or (
                np.isfinite(x).all()
                and mine.any()
                and not np.allclose(chart.natural(x)[columns], theta[columns], atol=1e-3)
            ):
                raise ModelError(
                    f"In initvals=, {parameter.name!r} is outside its support, which its "
                    f"{parameter.transform.name} transform sets."
                )
    return np.where(np.isfinite(x), x, 0.0)


@dataclass
class Starts:
    """Looks for starts in the objective's own coordinates. Those marked `given` came from the user."""

    objective: ChartedDensity
    origin: np.ndarray
    given: np.ndarray
    random: np.random.Generator

    @cached_property
    def _sample(self) -> np.ndarray:
        """The responses, or the data of the Potentials where nothing is observed."""
        problem = self.objective.density.problem
        facts = problem.facts()
        arrays = [facts.value(d.response) for d in problem.structure.densities if d.response is not None]
        arrays = arrays or [x for x in problem.data.values() if isinstance(x, np.ndarray) and x.ndim == 1]
        arrays = [np.ravel(x)[:: 1 + np.size(x) // 2000].astype(float) for x in arrays]
        arrays = [x[np.isfinite(x)] for x in arrays]
        return max((x for x in arrays if len(x)), key=lambda x: len(np.unique(x)), default=np.zeros(1))

    @cached_property
    def _candidates(self) -> list[np.ndarray]:
        """For each coordinate, the values worth trying."""
        sample, bounds, chart = self._sample, self.objective.density.bounds, self.objective.chart
        middle, spread = np.median(sample), sample.std() or abs(sample[0]) or 1.0
        size = abs(middle) or spread
        logs = np.log([size, spread, 1 / size, 1 / spread])
        scales = np.array([*logs, logs[1] + 2, 2 * logs[1], -2 * logs[1], 0.0, -2.0, 2.0])
        locations = np.array(
            [
                middle,
                sample.min() - spread,
                sample.max() + spread,
                spread,
                1 / size,
                *logs[:3],
                0,
                0.1,
                -0.1,
                1,
                -1,
            ]
        )
        confined = np.isfinite(bounds.lower[chart.owners]) | np.isfinite(bounds.upper[chart.owners])
        shares = np.array([0.0, -1.0, 1.0, -3.0, 3.0])
        return [scales if s else shares if c else locations for s, c in zip(chart.scales, confined, strict=True)]

    @cached_property
    def _variables(self) -> list[np.ndarray]:
        """The coordinates of each variable."""
        columns, owners = self.objective.density.problem.layout.columns, self.objective.chart.owners
        return [mine for c in columns.values() if len(mine := np.flatnonzero(np.isin(owners, c)))]

    def _merit(self, x: np.ndarray) -> tuple[int, float]:
        """Fewer impossible rows are better, and then a higher density of the rest."""
        values = self.objective.density.by_element(self.objective.chart.natural(x))
        finite = np.isfinite(values)
        return -int((~finite).sum()), float(values[finite].sum())

    def _usable(self, x: np.ndarray) -> bool:
        return self.objective.evaluate(x, 2).finite

    def _moves(self, movable: np.ndarray) -> Iterator[tuple[np.ndarray, list]]:
        """Sets of coordinates, each with the values to try for it. Scales come first: a wide one forgives all else."""
        scales, variables = self.objective.chart.scales, self._variables
        for group in sorted(variables, key=lambda group: not scales[group].all()):
            if len(group := group[movable[group]]) > 1:
                shares = (np.arange(len(group)) + 0.5) / len(group)
                patterns = [np.quantile(self._sample, shares), 2 * shares - 1, 1 - 2 * shares]
                yield group, [*self._candidates[group[0]], *patterns]
            if len(group) <= SEARCHED_ELEMENTS:
                yield from ((np.array([j]), list(self._candidates[j])) for j in group)
        if len(rest := np.flatnonzero(movable & ~scales)) > 1:  # cut points that were declared one by one
            yield rest, [step * np.arange(1, len(rest) + 1) for step in (1e-3, -1e-3, 1.0)]

    def searched(self, x: np.ndarray, movable: np.ndarray) -> np.ndarray:
        """Improve a start by trying the candidates for one variable at a time."""
        best = self._merit(x)
        for _ in range(3):
            before = x
            for group, values in self._moves(movable):
                for value in values:
                    trial = x.copy()
                    trial[group] = value
                    if (merit := self._merit(trial)) > best and (merit[0] < 0 or self._usable(trial)):
                        x, best = trial, merit
            if x is before:
                break
        return x

    def _drawn(self) -> np.ndarray:
        x = np.array([self.random.choice(values) for values in self._candidates])
        return x * self.random.uniform(0.8, 1.25, len(x))

    def usable(self) -> np.ndarray:
        """The origin if the density and its derivatives are finite there, and otherwise a point where they are."""
        x, everything = self.origin, np.ones(len(self.origin), bool)
        if not len(x) and self._usable(x):
            return x
        for movable in (~self.given, everything):
            if self._usable(x := self.searched(x, movable)):
                return x
            for size in (1e-6, 1e-2):  # off a singular point, such as a shape of exactly zero
                if self._usable(nudged := x + size * movable * self.random.uniform(0.5, 1, len(x))):
                    return nudged
        best = x
        for _ in range(RANDOM_TRIES if len(x) else 0):
            trial = np.where(self.random.random(len(x)) < self.random.random(), self._drawn(), best)
            if self._merit(trial)[0] >= self._merit(best)[0]:
                if self._merit(best := trial)[0] == 0 and self._usable(trial):
                    return self.searched(trial, everything)
        raise self._refusal(best)

    def _refusal(self, x: np.ndarray) -> ModelError:
        density, theta = self.objective.density, self.objective.chart.natural(x)
        for addend in density.addends:
            if len(failing := np.flatnonzero(~np.isfinite(addend.function.values(theta)))):
                place = f" in row {density.own_rows(addend)[failing[0]]}" if addend.role == "likelihood" else ""
                checks = [words for _, words in addend.function.last.stage.checks]
                needs = f" It needs {listing(dict.fromkeys(checks))}." if checks else ""
                return ModelError(
                    f"The log density of {addend.name!r} is not finite{place} at any parameter values that were "
                    f"tried.{needs} Check the data there and any fixed values, or give initvals= at which it is finite."
                )
        return ModelError("The log density has no finite derivatives at any point that was tried. Give initvals=.")

    def others(self, best: np.ndarray) -> Iterator[np.ndarray]:
        """An endless supply of different starts, around the origin, the best point so far, and the data."""
        scales, random, count = self.objective.chart.scales, self.random, len(best)
        yield self.searched(self.origin, np.ones(count, bool))
        curvature = np.abs(np.nan_to_num(self.objective.evaluate(best, 2).hessian).diagonal())
        errors = np.minimum(1 / np.sqrt(curvature), np.maximum(np.abs(best), 1.0))
        low, high = self._sample.min(), self._sample.max()
        located = ~scales & (low <= best) & (best <= high) & (high - low > 1)
        for turn in range(10**6):
            reach = 0.5 + turn / 12
            if turn % 3 == 0 and located.any():
                yield np.where(
                    located, random.choice(self._sample, count), best + scales * random.normal(size=count) / 2
                )
            elif turn % 3 == 1:
                yield best + 10 * reach * errors * random.normal(size=count) / np.where(scales, 5, 1)
            else:
                base = np.where(
                    self.origin == 0, np.where(scales, best, errors * random.normal(size=count)), self.origin
                )
                factor = np.exp(reach * random.normal(size=count))
                yield np.where(
                    scales, base + np.log(factor), base * factor * random.choice([1, -1], count, p=[0.9, 0.1])
                )
