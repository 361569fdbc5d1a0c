"""The sampler's coordinates for correlated effects: a small factor L(theta) times standard normals v, in each group.

Such effects do not shrink one by one. If the data give L v the precision W and the pull h, then given theta

    v ~ N(H^-1 L'h, H^-1),    H = I + L'W L = C C',

so the sampler moves r in v = C^-T (C^-1 L'h + C0' r), where C0 is C at z = 0. W is a constant matrix times exp(w), and
w and h / exp(w) are taken to be linear in the other coordinates z. For a Normal response and one factor that is exact.

A matrix is a list of rows, whose elements are numbers or have one value for each group, so that it can be recorded.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import toposort

from mapfit.graph.tracing.folding import is_matmul
from mapfit.hessian.function import Function
from mapfit.hessian.recorded import linearised
from mapfit.marginal.laplace import Marginal
from mapfit.posterior.conditional_noise import Affine

# The map takes about ten times the cube of this many operations on vectors.
MOST_CORRELATED = 6
# A factor whose rows, at unit length, span less volume than this is singular, as it is at a fixed scale of zero.
SINGULAR = 1e-6

type Matrix = Sequence[Sequence[Any]]
# From a gradient in the joint vector after the map, to that before it and that in z. Both include the log Jacobian's.
type Pullback = Callable[[Any], tuple[Any, Any]]


@dataclass(frozen=True, eq=False)
class CorrelatedEffects:
    """The vectors v at the positions `columns`, (k, groups), of the joint vector. `factor` gives L by rows.

    `precision` is W at z = 0 and `origin` is C0, both (k, k, groups). `log_weight` is w, and `pulls` are h / exp(w).
    """

    columns: np.ndarray
    factor: Function
    precision: np.ndarray
    origin: np.ndarray
    log_weight: Affine
    pulls: list[Affine]

    def linearised(self, z: Any, point: Any) -> tuple[Any, Any, Pullback]:
        """From a joint vector that has r at `columns`: the one that has v, the log Jacobian, and the pullback."""
        span = range(len(self.columns))
        elements, through_factor = linearised(self.factor, point.copy())
        upper = [[elements[j * len(span) + i] for j in span] for i in span]  # L'
        weight = np.exp(self.log_weight.at(z))
        pull = [weight * line.at(z) for line in self.pulls]
        weighted = [[weight * x for x in _times(self.precision, row)] for row in upper]  # L'W
        data = [_times(upper, row) for row in weighted]  # L'W L
        lower = _cholesky([[data[i][j] + float(i == j) for j in span] for i in span])
        mean = _solve(lower, _times(upper, pull))
        noise = _times(self.origin.swapaxes(0, 1), [point[own] for own in self.columns])
        whitened = list(map(add, mean, noise))
        moved = point.copy()
        for own, values in zip(self.columns, _solve_transposed(lower, whitened), strict=True):
            moved[own] = values

        def pullback(gradient: Any) -> tuple[Any, Any]:
            """With P the lower triangle of C' dF/dC, halved on its diagonal, 2 dF/dH = C^-T (P + P') C^-1."""
            by_whitened = _solve(lower, [gradient[own] for own in self.columns])
            by_pull = _solve_transposed(lower, by_whitened)  # in L'h
            half = [
                [-whitened[i] * by_whitened[j] - by_whitened[i] * mean[j] - float(i == j) for j in range(i + 1)]
                for i in span
            ]
            once = [_solve_transposed(lower, [half[max(i, j)][min(i, j)] for j in span]) for i in span]
            by_hessian = [_solve_transposed(lower, column) for column in zip(*once, strict=True)]  # doubled
            by_factor = np.zeros(len(span) ** 2, like=gradient)
            for i, column in enumerate(zip(*weighted, strict=True)):
                for j in span:
                    by_factor[i * len(span) + j] = (pull[i] * by_pull[j] + _dot(column, by_hessian[j])).sum()
            by_h = _times(list(zip(*upper, strict=True)), by_pull)
            by_log_weight = _dot(by_h, pull) + reduce(add, map(_dot, by_hessian, data)) / 2
            by_z = by_log_weight @ self.log_weight.jacobian
            by_z = by_z + reduce(add, ((weight * x) @ line.jacobian for x, line in zip(by_h, self.pulls, strict=True)))
            before = gradient.copy()
            for own, values in zip(self.columns, _times(self.origin, by_whitened), strict=True):
                before[own] = values
            return before + through_factor(by_factor), by_z

        return moved, -reduce(add, (np.log(lower[i][i]) for i in span)).sum(), pullback


def _dot(left: Sequence[Any], right: Sequence[Any]) -> Any:
    return reduce(add, (x * y for x, y in zip(left, right, strict=True)))


def _times(matrix: Matrix | np.ndarray, vector: Sequence[Any]) -> list[Any]:
    return [_dot(row, vector) for row in matrix]


def _solve(lower: Matrix, right: Sequence[Any]) -> list[Any]:
    """C^-1 times a vector, for a lower triangle C whose rows end at the diagonal."""
    found: list[Any] = []
    for row, value in zip(lower, right, strict=True):
        found.append((value - _dot(row[:-1], found) if found else value) / row[-1])
    return found


def _solve_transposed(lower: Matrix, right: Sequence[Any]) -> list[Any]:
    """C^-T times a vector. With its rows and columns reversed, C' is a lower triangle."""
    span = range(len(lower))[::-1]
    return _solve([[lower[j][i] for j in span if j >= i] for i in span], right[::-1])[::-1]


def _cholesky(matrix: Matrix) -> list[list[Any]]:
    lower: list[list[Any]] = []
    for i, row in enumerate(matrix):
        before = _solve(lower, row[:i])
        lower.append([*before, np.sqrt(row[i] - _dot(before, before) if before else row[i])])
    return lower


def correlated_effects(
    marginal: Marginal, stencil: np.ndarray, points: np.ndarray, is_standard: np.ndarray
) -> list[CorrelatedEffects]:
    """Those of a model, fitted to its modes `points` at the `stencil` of z. A point that has no mode is NaN.

    `is_standard` masks the effects that are standard normal before any data.
    """
    integrand = marginal.integrand
    numbers = np.full(points.shape[1], -1)
    numbers[integrand.effects] = np.arange(len(integrand.effects))
    is_open = np.append(is_standard, False)[numbers]
    found = []
    for factor, columns in _products(marginal):
        size = len(columns)
        if not is_open[columns].all() or len(np.unique(columns)) < columns.size or factor.involves(numbers >= 0):
            continue
        factors = np.array([factor.values(point).reshape(1, size, size) for point in points])
        volumes = np.linalg.det(factors / np.linalg.norm(factors, axis=-1, keepdims=True))
        if not (np.abs(volumes) > SINGULAR).all():
            continue
        first, second = np.broadcast_arrays(numbers[columns.T][:, :, None], numbers[columns.T][:, None])
        places = integrand.pattern.find(first.ravel(), second.ravel()).reshape(first.shape)
        hessians = np.array([np.append(integrand.entries(x, integrand.expand(x)[2]), 0.0)[places] for x in points])
        found.append(_fitted(columns, factor, stencil, factors, hessians - np.eye(size), points[:, columns.T]))
        is_open[columns] = False
    return found


def _fitted(
    columns: np.ndarray, factor: Function, stencil: np.ndarray, factors: np.ndarray, data: np.ndarray, modes: np.ndarray
) -> CorrelatedEffects:
    """From L (s, 1, k, k), L'W L (s, groups, k, k) and the modes of v (s, groups, k), at the s stencil points."""
    inverses, identity = np.linalg.inv(factors), np.eye(len(columns))
    # A density that is not concave may give a group less precision than its prior has.
    values, vectors = np.linalg.eigh(data[0])
    middle = vectors * np.maximum(values, 0)[:, None] @ vectors.mT
    precision = inverses[0].mT @ middle @ inverses[0]
    back = inverses @ factors[0]
    sizes = np.trace(back.mT @ data @ back, axis1=-2, axis2=-1)
    log_weight = Affine(np.zeros(len(middle)), Affine.through(np.log(sizes)).jacobian)
    weights = np.exp(stencil @ log_weight.jacobian.T)[..., None, None]
    pulls = inverses.mT @ (identity / weights + factors.mT @ precision @ factors) @ modes[..., None]
    origin = np.linalg.cholesky(identity + middle)
    lines = [Affine.through(pulls[:, :, i, 0]) for i in range(len(columns))]
    precision, origin = (np.ascontiguousarray(np.moveaxis(x, 0, -1)) for x in (precision, origin))
    return CorrelatedEffects(columns, factor, precision, origin, log_weight, lines)


def _products(marginal: Marginal) -> Iterator[tuple[Function, np.ndarray]]:
    """Each L @ V and V @ L.T of a small square L, as the function for L and the positions (k, groups) of V."""
    joint = marginal.joint
    folder = joint.problem.folder()
    for step in toposort([term.graph for term in joint.problem.structure.terms]):
        if not is_matmul(step.op) or any(x.ndim != 2 for x in step.inputs):
            continue
        folder.learn(step.outputs)
        left, right = step.inputs
        for matrix, operand, is_left in [(left, right, True), (right, left, False)]:
            height, width = folder.shapes[matrix]
            if operand in folder.columns and 1 < height == width <= MOST_CORRELATED and folder.varies(matrix):
                columns = folder.columns[operand]
                if np.isin(columns, marginal.integrand.effects).all():
                    yield joint.function(matrix if is_left else pt.transpose(matrix)), columns if is_left else columns.T
