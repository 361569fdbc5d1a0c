"""Values of the sizes that the data suggest, for each coordinate. Nothing here knows a family."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy
from pytensor.graph.basic import Variable

from mapfit.hessian.objective import CURVE_USAGES, TransformedDensity
from mapfit.model.usage import Usage, usages
from mapfit.numerics.dense_cholesky import equilibrated

# Quantiles and a rough regression need no more rows than this.
GUESSING_ROWS = 16_384
# Least squares is skipped for a matrix wider than this, where it costs more than the steps it would save.
WIDEST_REGRESSION = 100
# More vectors than this are seldom the centres of clusters.
MOST_CLUSTERS = 20
# k-means ends when the mean distance to a centre falls by less than this share of the spread.
SETTLED = 1e-3


@dataclass(frozen=True)
class SortedColumn:
    """Some values of a data column, sorted."""

    values: np.ndarray

    @cached_property
    def middle(self) -> float:
        """The median."""
        return float(self.values[len(self.values) // 2])

    @cached_property
    def spread(self) -> float:
        """The standard deviation, or something positive in its place."""
        return float(self.values.std()) or abs(self.middle) or 1.0

    @cached_property
    def size(self) -> float:
        """A typical magnitude, which is never zero."""
        return abs(self.middle) or self.spread

    def spaced(self, count: int) -> np.ndarray:
        """Evenly spaced quantiles."""
        return self.values[((np.arange(count) + 0.5) / count * len(self.values)).astype(int)]


def _sample(column: np.ndarray) -> SortedColumn:
    values = column[np.isfinite(column)]
    return SortedColumn(np.sort(values) if len(values) else np.zeros(1))


@dataclass(frozen=True)
class Group:
    """The coordinates of one variable. It is `open` if its values may be any real numbers.

    It is a `scale` if its coordinates are the logarithms of its values, whether the user or the transform takes them.
    """

    coordinates: np.ndarray
    usage: Usage
    open: bool
    elementwise: bool
    scale: bool
    shape: tuple[int, ...]

    @property
    def is_curved(self) -> bool:
        """Whether it is more than a coefficient of a linear predictor or an argument of a distribution."""
        return self.usage.kind in (*CURVE_USAGES, "other")


@dataclass
class Guesses:
    """Guesses at an objective's coordinates, from the way that each variable meets the data."""

    objective: TransformedDensity

    def __post_init__(self) -> None:
        self.transform = self.objective.transform
        self.problem = self.objective.density.problem
        self._folder = self.problem.folder()
        self._samples: dict[Variable, SortedColumn] = {}

    @cached_property
    def groups(self) -> list[Group]:
        """One for each variable that has a free coordinate."""
        owners = self.transform.owners
        bounds = self.objective.density.bounds
        found = usages(self.problem.structure)
        groups = []
        for parameter in self.problem.parameters:
            columns = self.problem.layout.columns.get(parameter.name, np.array([], int)).ravel()
            if not len(columns):
                continue
            mine = np.flatnonzero((columns[0] <= owners) & (owners <= columns[-1]))
            if len(mine):
                unbounded = bool(np.isinf(bounds.lower[columns[0]]) and np.isinf(bounds.upper[columns[0]]))
                logged = unbounded and parameter.elementwise and found[parameter.name].logged
                scale = logged or bool(self.transform.scales[mine[0]])
                is_open, shape = unbounded and not logged, self.problem.layout.columns[parameter.name].shape
                groups.append(Group(mine, found[parameter.name], is_open, parameter.elementwise, scale, shape))
        return groups

    @cached_property
    def has_curves(self) -> bool:
        """Whether some variable is more than a coefficient of a linear predictor or an argument of a distribution."""
        return any(group.is_curved for group in self.groups)

    @cached_property
    def scales(self) -> np.ndarray:
        """A mask of the coordinates that are logarithms of their values."""
        scales = np.zeros(self.transform.size, bool)
        for group in self.groups:
            scales[group.coordinates] = group.scale
        return scales

    def _rows(self, data: Variable) -> np.ndarray:
        array = self._folder.value(data)
        array = np.atleast_1d(array) if isinstance(array, np.ndarray | np.number) else np.zeros(1)
        if np.iscomplexobj(array):
            array = np.abs(array)
        return np.ascontiguousarray(array[:: 1 + len(array) // GUESSING_ROWS], float)

    @cached_property
    def _responses(self) -> np.ndarray:
        """The most varied response, or column of the Potentials' data where nothing is observed."""
        structure = self.problem.structure
        columns = [density.response for density in structure.terms if density.response is not None]
        arrays = [self._rows(column).ravel() for column in columns]
        if not arrays:
            tables = [self._rows(x) for x in self.problem.data if getattr(x, "ndim", 0)]
            # A column may have been given further axes, to meet each state or component.
            arrays = [x.ravel() for x in tables if x.size == max(x.shape)] or [np.zeros(1)]
        return max(arrays, key=lambda array: len(np.unique(array))) if len(arrays) > 1 else arrays[0]

    @cached_property
    def response(self) -> SortedColumn:
        """A sample of the most varied response."""
        return _sample(self._responses)

    def partner(self, group: Group) -> SortedColumn:
        """The data that a variable meets first."""
        data = group.usage.data
        if data is None:
            return self.response
        if data not in self._samples:
            self._samples[data] = _sample(self._rows(data).ravel())
        return self._samples[data]

    def placed(self, x: np.ndarray, group: Group, values: np.ndarray | float) -> np.ndarray:
        """`x` with a variable at these values, on its own scale, as far as its support allows."""
        result = x.copy()
        mine = group.coordinates
        if group.elementwise and (group.open or group.usage.logged):
            result[mine] = values if group.open else np.where(np.greater(values, 0), np.log(values), x[mine])
            return result
        theta = self.transform.backward(x).copy()
        theta[self.transform.owners[mine]] = (
            values if group.elementwise else np.sort(np.broadcast_to(values, len(mine)))
        )
        coordinates = self.transform.forward(theta)[mine]
        result[mine] = np.where(np.isfinite(coordinates), coordinates, x[mine])
        return result

    def shaped(self, x: np.ndarray) -> np.ndarray:
        """`x` with each threshold amid its data, and with each divisor as wide as they are."""
        for group in self.groups:
            if group.usage.kind == "threshold":
                x = self.placed(x, group, self.partner(group).spaced(len(group.coordinates)))
            elif group.usage.kind == "divisor":
                x = self.placed(x, group, self.partner(group).spread)
        return x

    def locations(self, x: np.ndarray) -> Iterator[tuple[np.ndarray, float]]:
        """Ways to put the model's centre on the data by moving one variable, each with the spread that is left."""
        designs = list(self._designs())
        response = self.response
        for coordinates, X in designs:
            for coefficients, spread in self._regressions(X):
                fitted = x.copy()
                fitted[coordinates] = coefficients
                yield fitted, spread
        kinds = ("argument", "threshold") if designs else ("argument", "threshold", "intercept")
        # A density that is written by hand shows its own algebra, in which a rate is a factor or a divisor of the data.
        is_by_hand = all(term.response is None for term in self.problem.structure.terms)
        for group in self.groups:
            count = len(group.coordinates)
            may_be_a_centre = group.usage.kind in kinds or (is_by_hand and group.scale and count > 1)
            if may_be_a_centre and (group.open or group.elementwise):
                if count > 1:
                    yield from self._at_clusters(x, group)
                    yield self.placed(x, group, response.spaced(count)), response.spread / count
                    yield self.placed(x, group, np.linspace(-1, 1, count)), response.spread
                if group.elementwise and (group.open or group.scale):
                    yield self.placed(x, group, response.middle), response.spread
                if group.elementwise and group.scale:  # it may be a rate
                    yield self.placed(x, group, 1 / response.size), response.spread
                if group.elementwise and group.open and response.values[0] >= 0:
                    logged = _sample(np.log(response.values))
                    yield self.placed(x, group, logged.middle), logged.spread

    def _at_clusters(self, x: np.ndarray, group: Group) -> Iterator[tuple[np.ndarray, float]]:
        """A variable of c vectors as long as the response's, at the centres of c clusters, with the spread in those.

        From equal centres only rounding decides how they part. k-means begins with slices across the longest axis.
        """
        count, *length = group.shape
        is_whole = group.open and np.prod(group.shape) == len(group.coordinates)
        if not (is_whole and len(length) == 1 and length[0] > 1 and 1 < count <= MOST_CLUSTERS):
            return
        for term in self.problem.structure.terms:
            vectors = np.zeros(0) if term.response is None else self._rows(term.response)
            if list(vectors.shape[1:]) == length and len(vectors) > count and np.isfinite(vectors).all():
                deviations = vectors - vectors.mean(axis=0)
                order = np.argsort(deviations @ np.linalg.eigh(deviations.T @ deviations)[1][:, -1])
                first = np.array([part.mean(axis=0) for part in np.array_split(vectors[order], count)])
                centres, _ = scipy.cluster.vq.kmeans(
                    vectors, first, thresh=SETTLED * deviations.std(), check_finite=False
                )
                if len(centres) == count:
                    spread = (vectors - centres[scipy.cluster.vq.vq(vectors, centres, check_finite=False)[0]]).std()
                    yield self.placed(x, group, centres.ravel()), float(spread)

    def _designs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each matrix of predictors, joined by an intercept and the coefficients that were declared one by one."""
        rows = len(self._responses)
        intercepts, singles, matrices = [], [], []
        for group in self.groups:
            mine = group.coordinates
            kind = group.usage.kind
            if not (group.open and group.elementwise) or len(mine) > WIDEST_REGRESSION:
                continue
            if kind == "intercept" and len(mine) == 1:
                intercepts.append((mine, np.ones(rows)))
            elif kind == "factor" and len(mine) == 1:
                column = self._rows(group.usage.data)
                if column.shape == (rows,):
                    singles.append((mine, column))
            elif kind == "coefficients":
                matrix = self._rows(group.usage.data)
                if matrix.shape == (rows, len(mine)):
                    matrices.append([(mine, matrix)])
        if singles and not matrices:
            matrices.append([])
        for pieces in matrices:
            coordinates, columns = zip(*intercepts[:1], *singles, *pieces, strict=True)
            yield np.concatenate(coordinates), np.column_stack(columns)

    def _regressions(self, X: np.ndarray) -> Iterator[tuple[np.ndarray, float]]:
        """Least squares on the response and on its logarithm, which stand for any link."""
        y = self._responses
        kept = np.isfinite(y + X @ np.ones(X.shape[1]))
        if not kept.all():
            X, y = X[kept], y[kept]
        squares = X.T @ X
        if not len(y) or not np.isfinite(squares).all():
            return
        targets = np.array([y, np.log(y + 0.5 * (y.min() == 0))] if y.min() >= 0 else [y])
        scaled, sizes = equilibrated(squares)
        fitted = np.linalg.lstsq(scaled, (targets @ X / sizes).T)[0].T / sizes
        yield from zip(fitted, np.sqrt(np.mean((targets - fitted @ X.T) ** 2, axis=1)), strict=True)

    def candidates(self, group: Group) -> np.ndarray:
        """Coordinates worth trying when there is no better idea."""
        if not (group.open or group.scale):
            return np.array([0.0, -1.0, 1.0, -3.0, 3.0])
        values = [0.0, 0.1, -0.1, 1.0, -1.0] if group.open else [0.0, -2.0, 2.0]
        for sample in (self.response, self.partner(group)):
            sizes = np.array([sample.size, sample.spread, 1 / sample.size, 1 / sample.spread])
            outside = [sample.values[0] - sample.spread, sample.values[-1] + sample.spread]
            if group.open:
                values += [sample.middle, *outside, *sizes[1:3], *np.log(sizes[:3])]
            else:
                values += [*np.log(sizes), np.log(sample.spread) + 2, *np.log(sizes[1::2] ** 2)]
        return np.array(list(dict.fromkeys(values)))
