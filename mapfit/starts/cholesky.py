"""A start for a formula's correlated effects, from a search over the Cholesky factors of their covariances.

Standard deviations and correlations are poor coordinates for a search. A correlation cannot turn round once it is near
1 or its deviation is near 0, so a run can stop short. In a factor whose diagonal may have either sign the likelihood is
smooth everywhere, and a singular covariance is an ordinary maximum.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.transforms import Kind
from mapfit.numerics.dense_cholesky import equilibrated
from mapfit.optimize.bfgs import bfgs
from mapfit.optimize.objective import Evaluation, Objective
from mapfit.starts.strategy import Start, StartContext

# A pivot is kept above this share of its deviation, and that above this share of its start, so that both have a
# logarithm and a correlation keeps some digits of its distance from 1.
LEAST_SHARE = 1e-5
# An imaginary step this short gives a derivative to rounding.
COMPLEX_STEP = 1e-30
# Columns of Z with a correlation this near to singular are whitened no further.
COLLINEAR = 1e-10


@dataclass(frozen=True, eq=False)
class _Block:
    """A covariance L L' of k effects, where L = `origin` @ T and the search is over the triangle T.

    `places` has the coordinates of its log deviations, and then of its pairs, which are Fisher's z times `stretch`.
    """

    places: np.ndarray
    origin: np.ndarray
    stretch: float

    @cached_property
    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        return np.triu_indices(len(self.origin), 1)

    def coordinates(self, triangles: np.ndarray) -> np.ndarray:
        """The model's coordinates from the diagonal and then the other entries of T, both (..., len(places)).

        The partial correlation of i < j has z = arcsinh(L[j, i] / |L[j, i + 1 :]|), if L[i, i] is positive.
        """
        k, (first, second) = len(self.origin), self._pairs
        triangle = np.zeros((*triangles.shape[:-1], k, k), triangles.dtype)
        triangle[..., range(k), range(k)] = triangles[..., :k]
        triangle[..., second, first] = triangles[..., k:]
        lower = self.origin @ triangle
        lower *= np.copysign(1, np.diagonal(lower.real, axis1=-2, axis2=-1))[..., None, :]
        variances = (lower**2).sum(axis=-1) + LEAST_SHARE**2 * (self.origin**2).sum(axis=-1)
        rest = np.cumsum(lower[..., ::-1] ** 2, axis=-1)[..., ::-1] + LEAST_SHARE**2 * variances[..., None]
        fisher = np.arcsinh(lower[..., second, first] / np.sqrt(rest[..., second, first + 1]))
        return np.concatenate([np.log(variances) / 2, self.stretch * fisher], axis=-1)


class _InFactors(Objective):
    """The objective with each block's coordinates replaced by its triangle. Its Hessian is J'HJ, and only steers."""

    def __init__(self, objective: Objective, blocks: list[_Block], size: int) -> None:
        self.objective = objective
        self.blocks = blocks
        self.replaced = np.isin(np.arange(size), np.concatenate([block.places for block in blocks]))

    def lift(self, x: np.ndarray) -> np.ndarray:
        """The same point in the objective's own coordinates."""
        point = x.copy()
        for block in self.blocks:
            point[block.places] = block.coordinates(x[block.places])
        return point

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        if not order:
            return self.objective.evaluate(self.lift(x), 0)
        jacobian = np.eye(len(x))
        for block in self.blocks:
            moved = x[block.places] + 1j * COMPLEX_STEP * np.eye(len(block.places))
            jacobian[np.ix_(block.places, block.places)] = block.coordinates(moved).imag.T / COMPLEX_STEP
        at = self.objective.evaluate(self.lift(x), order, jacobian if basis is None else jacobian @ basis)
        return at._replace(gradient=at.gradient @ jacobian)

    def scales(self, x: np.ndarray) -> np.ndarray:
        return self.objective.scales(self.lift(x)) & ~self.replaced

    def longest_steps(self, x: np.ndarray) -> np.ndarray:
        return np.where(self.replaced, np.inf, self.objective.longest_steps(self.lift(x)))


def _blocks(objective: TransformedDensity, x: np.ndarray, given: np.ndarray) -> list[_Block]:
    """The covariances that are wholly free, with no start from the user and no narrower range from a prior."""
    problem, transform, bounds = objective.density.problem, objective.transform, objective.density.bounds
    if not problem.specification:
        return []
    columns, theta = problem.layout.columns, transform.backward(x)
    coordinate = np.full(len(theta), -1)
    coordinate[transform.owners[~given]] = np.flatnonzero(~given)
    coordinate[transform.tied] = -1
    blocks = []
    for grouping in problem.specification.groupings:
        if grouping.name("corr") not in columns:
            continue
        sds, correlations = columns[grouping.name("sd")], columns[grouping.name("corr")]
        has_whole_range = (bounds.lower[sds] == 0).all() and np.isinf(bounds.upper[sds]).all()
        has_whole_range &= (bounds.lower[correlations] <= -1).all() and (bounds.upper[correlations] >= 1).all()
        if not has_whole_range or (coordinate[[*sds, *correlations]] < 0).any():
            continue
        stretch = 2.0 if transform.kinds[coordinate[correlations[0]]] == Kind.LOGIT else 1.0
        matrix = problem.data[problem.structure.named[grouping.name("Z")]]
        first_sd = first_pair = 0
        for size in grouping.block_sizes * (len(sds) // matrix.shape[1]):
            pairs = size * (size - 1) // 2
            if pairs:
                own = [*sds[first_sd : first_sd + size], *correlations[first_pair : first_pair + pairs]]
                whitening = _whitening(matrix[:, first_sd % matrix.shape[1] :][:, :size])
                blocks.append(_Block(coordinate[own], theta[sds].max() * whitening, stretch))
            first_sd += size
            first_pair += pairs
    return blocks


def _whitening(matrix: np.ndarray) -> np.ndarray:
    """The lower triangle W for which the rows of ``matrix @ W`` have unit length on average, and orthogonal columns."""
    scaled, sizes = equilibrated(matrix.T @ matrix * matrix.shape[1] / len(matrix))
    return np.linalg.cholesky(np.linalg.inv(scaled + COLLINEAR * np.eye(len(sizes)))) / sizes[:, None]


def from_cholesky_factors(context: StartContext, start: Start) -> Start:
    """The strategy of secant steps in the factors, from a covariance that suits the units and origins of the slopes."""
    blocks = _blocks(context.objective, start.x, context.given)
    if not blocks:
        return start
    objective = _InFactors(context.objective, blocks, len(start.x))
    x = start.x.copy()
    for block in blocks:
        x[block.places] = np.arange(len(block.places)) < len(block.origin)
    end = bfgs(objective, x, context.log)
    if not end.at.value > context.objective.value(start.x):
        return start
    return replace(start, path=[*start.path, *map(objective.lift, end.path)])
