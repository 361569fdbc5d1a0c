"""A term whose rows each read a few effects through earlier stages, as a sum over a unit's discrete values does.

The effects get colours, such that no row reads two of one colour. A move of all the effects of one colour then shows
every row's derivative in its own (Curtis, Powell and Reid 1974), so the colours stand in for the linear predictors of
an `EffectTerm`. The rows' derivatives in them are exact, and the gradients of those are differences of exact ones.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import sparse

from mapfit.graph.backends.recording import Vector
from mapfit.graph.tracing.program import Address, Linear, RowStage, as_matrix, reads
from mapfit.hessian.design import NotRowwise
from mapfit.hessian.function import Function
from mapfit.hessian.jets import values_and_jet
from mapfit.hessian.log_sum import LogSumStage
from mapfit.hessian.predictors import Key
from mapfit.marginal.sums import Sums
from mapfit.marginal.terms import EffectTerm
from mapfit.model.dependence import Pattern, colours_of, incidence
from mapfit.model.layout import Layout

# The steps of a first and of a second difference, as shares of the move that changes a typical row by 1. At these the
# error of the formula is about that of rounding.
STEPS = {1: 1e-5, 2: 1e-3}
# So many colours always pay, since they may allow quadrature.
FEW_COLOURS = 2


class StagedTerm(EffectTerm):
    """An `EffectTerm` in which `designs` picks each row's effect of each colour.

    Its cost grows with the square of the colours, and that of a dense Hessian with the effects. Raises NotRowwise if
    the second is less.
    """

    is_nonsmooth = False  # that is left to the check of the integral
    is_quadratic = False

    def __init__(
        self,
        function: Function,
        weights: np.ndarray | None,
        effects: np.ndarray,
        sums: Sums,
        is_prior: bool,
        layout: Layout,
    ) -> None:
        if len(sums.matrix):
            raise NotRowwise
        self.is_prior = is_prior
        self.function = function
        self.size = function.size
        self.weights = weights
        self.sums = sums
        self._columns = effects
        most = max(FEW_COLOURS, math.isqrt(len(effects)))
        read = _effects_read(function, effects, layout.size, most)
        # Each variable has colours of its own, since its units decide their steps.
        variables = np.zeros(layout.size, np.intp)
        for number, columns in enumerate(layout.columns.values()):
            variables[columns] = number
        labels = variables[effects] * len(effects) + colours_of(read)
        used = np.unique(labels[read.indices])
        if not 0 < len(used) <= most:
            raise NotRowwise
        self._directions = np.zeros((layout.size, len(used)))
        self._directions[effects] = labels[:, None] == used
        self.designs = {i: sparse.csr_array(read * 1.0 * (labels == label)) for i, label in enumerate(used)}
        for design in self.designs.values():
            design.eliminate_zeros()
        self.transposed = {i: design.T for i, design in self.designs.items()}
        pairs = combinations_with_replacement(self.designs, 2)
        self.pairs = tuple((i, j) for i, j in pairs if self.designs[i].sum(axis=1) @ self.designs[j].sum(axis=1))
        self._keys = ((), *((i,) for i in self.designs), *self.pairs)
        self._latest: tuple[np.ndarray, dict[Key, np.ndarray]] = np.zeros(0), {}

    def moving_the_curvature(self) -> np.ndarray:
        """A mask of all the joint vector."""
        return np.ones(len(self._directions), bool)

    def _by_key(self, point: np.ndarray) -> dict[Key, np.ndarray]:
        """The rows' values, and their derivatives in `designs` and `pairs`. Those at the latest point are kept."""
        if not np.array_equal(point, self._latest[0]):
            columns = values_and_jet(self.function, point, self._directions, np.transpose(self.pairs)).T
            self._latest = point.copy(), dict(zip(self._keys, columns, strict=True))
        return self._latest[1]

    def _stencil(self, point: np.ndarray, key: Key) -> list[tuple[np.ndarray, float]]:
        """Moves of the colours, each with its coefficient in the derivative along those in `key`.

        With D(a) = f(a) + f(-a) - 2 f(0), the second along a and b is (D(a + b) - D(a) - D(b)) / 2.
        """
        still = np.zeros(len(self.designs))
        if not key:
            return [(still, 1.0)]
        rows = self._by_key(point)
        squares = np.array([np.sum(rows[i,] ** 2 + np.abs(rows[i, i])) / self.designs[i].nnz for i in key])
        steps = STEPS[len(key)] / np.sqrt(np.where(squares > 0, squares, 1.0))
        moves = np.eye(len(still))[list(key)] * steps[:, None]
        if len(key) == 1:
            return [(side * moves[0], side / (2 * steps[0])) for side in (1, -1)]
        bends = [(moves[0], 1.0)] if key[0] == key[1] else [(moves.sum(axis=0), 0.5), *((x, -0.5) for x in moves)]
        return [(side * x, share * c / steps.prod()) for x, share in bends for side, c in ((1, 1), (-1, 1), (0, -2))]

    def derivatives(self, point: np.ndarray, keys: tuple[Key, ...] | None = None) -> dict[Key, np.ndarray]:
        """The rows' weighted derivatives, each (size,): by default their values, and those in `designs` and `pairs`."""
        if isinstance(point, Vector):
            raise NotImplementedError
        found: dict[Key, np.ndarray] = {(): self.function.values(point)} if keys == ((),) else self._by_key(point)
        return {key: self._weighted(found[key]) for key in (self._keys if keys is None else keys)}

    def _weighted(self, values: Any) -> np.ndarray:
        return values * (np.ones(self.size) if self.weights is None else self.weights)

    def gradient(self, point: np.ndarray, factors: Mapping[Key, Any]) -> np.ndarray:
        """The gradient, in the joint vector, of the sum of ``factors[key] * derivatives[key]`` over rows and keys."""
        if isinstance(point, Vector):
            raise NotImplementedError
        by_move: dict[tuple[float, ...], Any] = defaultdict(float)  # the keys' stencils share most of their points
        for key, factor in factors.items():
            for move, coefficient in self._stencil(point, key):
                by_move[tuple(move)] += coefficient * self._weighted(factor)
        parts = [self.function.total(point + self._directions @ x, 1, None, w).gradient for x, w in by_move.items()]
        return np.sum(parts, axis=0)

    def mixed_derivatives(self, point: np.ndarray, basis: np.ndarray, total: np.ndarray) -> None:
        """Add to `total`, (q, k), the derivatives along `basis` of the effects' gradient."""
        for i, design in self.transposed.items():
            stencil = self._stencil(point, (i,))
            by_row = np.sum([c * self.function.jacobian(point + self._directions @ x, basis) for x, c in stencil], 0)
            total += design @ self._weighted(by_row.T).T


class NodeByNode:
    """What `AtNodes` gives, for a term whose stages cannot be repeated. It takes a pass for each node."""

    def __init__(self, term: EffectTerm, effects: np.ndarray, count: int) -> None:
        self.term = term
        self.effects = effects
        self.count = count

    def _points(self, point: np.ndarray, effects: np.ndarray) -> np.ndarray:
        points = np.tile(point, (self.count, 1))
        points[:, self.effects] = effects
        return points

    def values(self, point: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """Each row's weighted value, (count, size), at a joint vector with each of these `effects` in its place."""
        return np.array([self.term.values(x) for x in self._points(point, effects)])

    def gradients(self, point: np.ndarray, effects: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the sum of `values` times `shares`: the gradient in the joint vector, and each repeat's in its effects."""
        points = zip(self._points(point, effects), shares, strict=True)
        gradients = np.array([self.term.gradient(x, {(): own}) for x, own in points])
        return gradients.sum(axis=0), gradients[:, self.effects]


def _effects_read(function: Function, effects: np.ndarray, joint_size: int, most: int) -> Pattern:
    """Which effects each row reads, (size, q). Raises NotRowwise if that is unknown, or over `most` for some row."""
    patterns = [incidence(effects, np.arange(len(effects)), (joint_size, len(effects)))]

    def few(pattern: Pattern) -> Pattern:
        if np.diff(pattern.indptr).max(initial=0) > most:
            raise NotRowwise
        return pattern

    def nothing(size: int) -> Pattern:
        return sparse.csr_array((size, len(effects)), dtype=bool)

    def of(x: Linear | Address | np.ndarray) -> Pattern:
        return nothing(len(x)) if isinstance(x, np.ndarray) else patterns[x.source][x.columns.ravel()]

    for stage, runnable in zip(function.program, (*function.earlier, function.last), strict=True):
        pattern = nothing(stage.size)
        if isinstance(stage, RowStage):
            for x in stage.inputs:
                if of(x).nnz:
                    own = few(sparse.csr_array(as_matrix(x.matrix) != 0) @ of(x))
                    pattern += own[np.arange(stage.size) % own.shape[0]]
        elif isinstance(runnable, LogSumStage):
            pattern = runnable.plan.dependence(sparse.vstack([of(x) for x in runnable.inputs], "csr"))
        elif any(of(x).nnz for x in reads(stage)):
            raise NotRowwise
        patterns.append(few(pattern))
    return patterns[-1]
