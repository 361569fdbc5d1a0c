"""The joint log density l(theta, u) as a function of the q effects u, and its integral over them around the mode.

The joint vector holds both theta and u. H = -d2l/du2 is stored as its entries on a sparse `Pattern`.
"""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import scipy
from scipy import sparse

from mapfit.graph.backends.recording import Vector, times
from mapfit.graph.backends.repeated import Repeated
from mapfit.graph.backends.routines import compiled
from mapfit.graph.tracing.program import OpStage
from mapfit.hessian.density import JointDensity
from mapfit.hessian.function import Function
from mapfit.hessian.predictors import Key
from mapfit.hessian.recorded import contracted_gradient, hessian_product, numbers_read, per_row
from mapfit.hessian.rows import Rows
from mapfit.marginal.links import Link
from mapfit.marginal.quadrature import Quadrature, Stars, stars_of
from mapfit.marginal.staged import StagedTerm
from mapfit.marginal.sums import Sums
from mapfit.marginal.terms import EffectTerm, blocks_of
from mapfit.numerics.dense_cholesky import packed
from mapfit.numerics.differences import GRADIENT_STEP
from mapfit.numerics.sparse_cholesky import Factor, Pattern, dense_pattern
from mapfit.numerics.split_cholesky import SplitFactor, accurate_factor
from mapfit.optimize.objective import Evaluation

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
# Two sums over many rows that differ by less than this share are equal but for rounding.
SAME_INTEGRAL = 1e-13
# In the effects' standard deviations. The difference errs by a twelfth of its square, and by rounding over that square.
SECOND_DIFFERENCE_STEP = 2e-3
# A step that is less than this share of an effect keeps too few digits for that.
LEAST_RELATIVE_STEP = 1e-5
# The entries of H that can be other than zero are so after a move by this share of each element's size.
PROBED_MOVE = 1e-3
# Where the terms' pulls on every effect cancel to this share, as they do if the curvature is constant, the gradient
# has no part through the mode.
BALANCED = 1e-9
# So many conditional standard deviations away, the gradient of a quadratic has forgotten where its mode is.
FAR_AWAY = 1e40
# A pass that reads more numbers than this spends its time on them, and would gain little from being compiled.
MOST_COMPILED_NUMBERS = 200_000


@dataclass(frozen=True)
class Mode:
    """The joint vector at the effects' conditional mode, the value of l there, and the factor of H."""

    point: np.ndarray
    value: float
    factor: Factor

    @property
    def laplace(self) -> float:
        """Laplace's approximation to the marginal log-likelihood, which is exact if l is quadratic in u:

            log of the integral of exp(l) du  ~  l(theta, mode) + (q / 2) log(2 pi) - (1 / 2) log det H.

        See Tierney and Kadane (1986), JASA 81, 82-86.
        """
        return self.value + self.factor.pattern.size * LOG_ROOT_TWO_PI - self.factor.log_determinant / 2

    def rounding(self, effects: np.ndarray) -> float:
        """About how far rounding moves the gradient of the integral, in standard errors.

        It is in the pivots, and in residuals that are small beside the effects at the positions `effects`.
        """
        factor = self.factor
        precisions = np.abs(factor.entries[factor.pattern.diagonal])
        largest = math.sqrt(np.max(self.point[effects] ** 2 * precisions))
        return np.finfo(float).eps * max(float(np.linalg.norm(factor.inflation)), largest)


class Weights(NamedTuple):
    """A survey's weights of whole groups: `joint` is sum_g w_g l_g, and `effects` (q,) has each effect's w_g."""

    joint: JointDensity
    effects: np.ndarray


class Integrand(Protocol):
    """What the inner solve and the marginal likelihood need of l. A new structure of effects is a new one of these."""

    effects: np.ndarray  # their positions in the joint vector
    pattern: Pattern  # of H
    is_gaussian: bool  # whether l is known to be quadratic in u
    has_cheap_score: bool  # whether `score` costs less than `expand`

    @property
    def functions(self) -> list[Function]:
        """All that it evaluates."""

    @property
    def coefficients(self) -> np.ndarray:
        """A mask of the joint vector's elements that are known to leave H as it is, wherever the mode moves to."""

    @property
    def stars(self) -> Stars | None:
        """How the effects are nested, if quadrature can be used."""

    @property
    def weights(self) -> Weights | None:
        """Those by which the groups' integrals count, if any. l, its mode and H have none."""

    @property
    def blocks(self) -> np.ndarray:
        """A number from 0 for each effect, (q,), such that l is a sum over the blocks of effects that have the same."""

    def without_history(self) -> Self:
        """An equal integrand whose rounding does not depend on how much this one has been used."""

    def by_block(self, point: np.ndarray) -> np.ndarray:
        """Each block's part of l at a joint vector, but for a constant."""

    def expand(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """l at a joint vector, its gradient in the effects (q,), and curvatures that fix H: as a rule, its entries."""

    def entries(self, point: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
        """The entries of H, from the curvatures at a joint vector."""

    def trace_weights(self, mode: Mode) -> np.ndarray:
        """The derivatives of log det H in the curvatures. As the effects move, H is linear in those."""

    def score(self, point: np.ndarray) -> np.ndarray:
        """The gradient of l in the effects, (q,)."""

    def factor(self, point: np.ndarray, curvatures: np.ndarray, /) -> Factor | None:
        """The factor of H, from the curvatures at a joint vector. None unless it is positive definite."""

    def curvature(self, point: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The Hessian of l along k directions of theta, (k, k). Outside `coefficients` it only sizes steps."""

    def mixed_derivatives(self, point: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The derivatives of dl/du along k directions of the joint vector, of shape (q, k)."""

    def integral(self, mode: Mode, nodes: int, order: int) -> Evaluation:
        """The log of the integral, with `nodes` nodes for each effect, and at order 1 its gradient.

        The gradient has the joint vector's length, and only its elements at the places of theta mean anything.
        """


def moved(point: np.ndarray, effects: np.ndarray, step: np.ndarray) -> np.ndarray:
    """A joint vector after a step (q,) of the effects, which are at those positions."""
    result = point.copy()
    result[effects] += step
    return result


class _WithEntries:
    """An integrand whose curvatures are the entries of H. A pass reads about `_numbers`."""

    pattern: Pattern
    _numbers: int
    _passes: dict[tuple, Repeated]

    def _repeated(self, method: Callable[..., Sequence[Any]], *settings: Any) -> Callable[..., Sequence[Any]]:
        """A method that can be recorded, with its first arguments set, as a function that is compiled if that pays."""
        if self._numbers > MOST_COMPILED_NUMBERS:
            return partial(method, *settings)
        key = method.__name__, *settings
        if key not in self._passes:
            self._passes[key] = Repeated(partial(method, *settings))
        return self._passes[key]

    def without_history(self) -> Self:
        """A copy that has compiled nothing."""
        fresh = copy(self)
        fresh._passes = {}
        return fresh

    def entries(self, point: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
        """The entries of H, which are the curvatures themselves."""
        return curvatures

    def trace_weights(self, mode: Mode) -> np.ndarray:
        """The derivatives of log det H in its entries."""
        return mode.factor.inverse * self.pattern.multiplicity


class RowIntegrand(_WithEntries):
    """Terms in which the effects sit in linear predictors. H is sparse, and the gradient of the integral is exact.

    With f_i and f_ij the rows' derivatives in the predictors, and Z_i the predictors' matrices in the effects,

        dl/du = sum_i Z_i' f_i,    H = -sum_ij Z_i' diag(f_ij) Z_j.
    """

    weights: Weights | None = None

    def __init__(self, terms: Sequence[EffectTerm], effects: np.ndarray, sums: Sums) -> None:
        self.terms = terms
        self.effects = effects
        self.is_gaussian = all(term.is_quadratic for term in terms)
        self.has_cheap_score = not any(isinstance(term, StagedTerm) for term in terms)
        self._effect_sums = Sums(sums.matrix[:, effects])
        self._width = len(effects) + len(sums.matrix)  # of the designs
        self.links = {(term, (i, j)): Link(term.designs[i], term.designs[j]) for term in terms for i, j in term.pairs}
        links = self.links.values()
        none = np.zeros(0, int)
        rows = np.concatenate([none, *(link.rows for link in links)])
        columns = np.concatenate([none, *(link.columns for link in links)])
        dense = np.unique(np.concatenate([none, *(link.dense for link in links)]))
        self.pattern = Pattern(len(effects), rows, columns, dense[dense < len(effects)], self._effect_sums.matrix)
        for link in links:
            link.bind(self.pattern)
        self._numbers = sum(map(numbers_read, self.functions)) + sum(link.numbers_read for link in links)
        self._passes = {}

    @cached_property
    def stars(self) -> Stars | None:
        """How the effects are nested, if quadrature can be used."""
        return stars_of(self.terms, self.effects, self.pattern)

    @property
    def functions(self) -> list[Function]:
        """All that it evaluates."""
        return [term.function for term in self.terms]

    @cached_property
    def coefficients(self) -> np.ndarray:
        """If l is quadratic in the effects, the elements on which no row's second derivatives in those depend."""
        moving = np.any([term.moving_the_curvature() for term in self.terms], axis=0)
        return ~moving & self.is_gaussian

    @cached_property
    def _blocks(self) -> tuple[np.ndarray, dict[EffectTerm, np.ndarray]]:
        return blocks_of(self.terms, len(self.effects))

    @property
    def blocks(self) -> np.ndarray:
        """The number of each effect's block, (q,)."""
        return self._blocks[0]

    def by_block(self, point: np.ndarray) -> np.ndarray:
        """The sum of each block's rows. A row that is in none can still rule the point out."""
        (sums,) = self._repeated(self._by_block)(point)
        return sums[:-1] + 0 * sums[-1]

    def _by_block(self, point: Any) -> tuple[Any]:
        blocks, of_rows = self._blocks
        sums = np.zeros(blocks.max() + 2, like=point)
        for term, owners in of_rows.items():
            np.add.at(sums, owners, term.values(point))
        return (sums,)

    def expand(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """l at a joint vector, its gradient in the effects (q,), and the entries of H."""
        value, gradient, entries = self._repeated(self._expand)(point)
        return value, self._effect_sums.folded(gradient), entries

    def _expand(self, point: Any) -> tuple[Any, Any, Any]:
        value = 0.0
        gradient = np.zeros(self._width, like=point)
        entries = np.zeros(self.pattern.n_entries, like=point)
        for term in self.terms:
            derivatives = term.derivatives(point)
            value += derivatives[()].sum()
            for i, design in term.transposed.items():
                gradient += times(design, derivatives[i,])
            for pair in term.pairs:
                entries -= self.links[term, pair].entries(derivatives[pair])
        return value, gradient, entries

    def score(self, point: np.ndarray) -> np.ndarray:
        """The gradient of l in the effects, (q,)."""
        return self._effect_sums.folded(*self._repeated(self._score)(point))

    def _score(self, point: Any) -> tuple[Any]:
        gradient = np.zeros(self._width, like=point)
        for term in self.terms:
            if term.designs:
                for (i,), derivative in term.derivatives(point, tuple((i,) for i in term.designs)).items():
                    gradient += times(term.transposed[i], derivative)
        return (gradient,)

    def factor(self, point: np.ndarray, entries: np.ndarray) -> Factor | None:
        """The factor of H. If l is quadratic, any pivots that the entries have lost are taken from its gradient."""
        if not self.is_gaussian or self.pattern.independent:
            return self.pattern.factor(entries)

        def product(direction: np.ndarray) -> np.ndarray:
            distance = FAR_AWAY / math.sqrt(np.abs(entries[self.pattern.diagonal]) @ direction**2)
            return -self.score(moved(point, self.effects, distance * direction)) / distance

        return accurate_factor(self.pattern, entries, product)

    def curvature(self, point: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The Hessian of l along k directions of the joint vector, (k, k)."""
        return np.sum([term.curvature(point, basis) for term in self.terms], axis=0)

    def mixed_derivatives(self, point: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The derivatives of dl/du along k directions of the joint vector, of shape (q, k)."""
        total = np.zeros((self._width, basis.shape[1]))
        for term in self.terms:
            term.mixed_derivatives(point, basis, total)
        return self._effect_sums.folded(total)

    def integral(self, mode: Mode, nodes: int, order: int) -> Evaluation:
        """The log of the integral, by Laplace's approximation for one node and by quadrature for more."""
        if nodes > 1:
            assert self.stars is not None
            quadrature = Quadrature(self.stars.distinct, mode.point, mode.factor, self.expand(mode.point)[2], nodes)
            if not order:
                return Evaluation(quadrature.value)
            # As a scale nears zero the two values meet, and the nodes add only rounding to the gradient.
            if not abs(quadrature.value - mode.laplace) < SAME_INTEGRAL * abs(mode.laplace):
                direct, covariance = quadrature.derivatives()
                return Evaluation(quadrature.value, self._gradient(mode, covariance, False, direct))
        if not order:
            return Evaluation(mode.laplace)
        if isinstance(mode.factor, SplitFactor):
            return Evaluation(mode.laplace, self._split_gradient(mode, mode.factor))
        return Evaluation(mode.laplace, self._gradient(mode, mode.factor.inverse, True, 0.0))

    def _split_gradient(self, mode: Mode, factor: SplitFactor) -> np.ndarray:
        """The gradient G of the integral over the rest, averaged over the held effects, in which it is quadratic:

        G(mode) + sum_w (G(mode + w) + G(mode - w) - 2 G(mode)) / 2,    for the columns w of the factor's axes.
        """

        def given_held(point: np.ndarray) -> np.ndarray:
            return self._gradient(Mode(point, mode.value, factor.rest), factor.rest.inverse, True, 0.0)

        centre = given_held(mode.point)
        ends = (moved(mode.point, self.effects, side * axis) for axis in factor.axes.T for side in (1, -1))
        return centre + sum(given_held(end) - centre for end in ends) / 2

    def _gradient(self, mode: Mode, covariance: np.ndarray, with_l: bool, direct: Any) -> np.ndarray:
        """The total derivative in theta of a function F(theta, u, H(theta, u)) at the mode u(theta).

        For Laplace's approximation F = l - (1 / 2) log det H. Let C = -2 dF/dH, which is then H^-1, and of which
        `covariance` has the entries on the pattern. With z the joint vector, and C held constant,

            s = dF/dz - (1 / 2) d tr(C H)/dz,    -tr(C H) = sum_r sum_ij (Z_i C Z_j')_rr f_ij,r,

        which takes the rows' third derivatives. The mode moves by du/dtheta = H^-1 d2l/du dtheta, so

            gradient = s_theta + d(v' dl/du)/dtheta,    v = H^-1 s_u held constant.

        That is two reverse passes and one solve. See Skaug and Fournier (2006), Computational Statistics & Data
        Analysis 51, 699-709, and Kristensen et al. (2016), Journal of Statistical Software 70(5).

        dF/dz is `direct`, plus that of l if `with_l`, which joins the first pass.
        """
        by_term = self.partial_gradients(mode.point, covariance, with_l)
        gradient = direct + by_term.sum(axis=0)
        pulls = np.abs(by_term).sum(axis=0)[self.effects] + _least_pulls(mode.point[self.effects], mode.factor.pivots)
        if (np.abs(gradient[self.effects]) <= BALANCED * pulls).all():
            return gradient
        return gradient + self.gradient_through_mode(mode.point, mode.factor.solve(gradient[self.effects]))

    def partial_gradients(self, point: np.ndarray, covariance: np.ndarray, with_l: bool) -> np.ndarray:
        """The first pass of `_gradient`: each term's share of s, (terms, joint size), without its direct part."""
        half_trace = covariance * self.pattern.multiplicity / 2
        return np.array(self._repeated(self._partial_gradients, with_l)(point, half_trace))

    def _partial_gradients(self, with_l: bool, point: Any, half_trace: Any) -> list[Any]:
        by_term = []
        for term in self.terms:
            factors: dict[Key, Any] = {(): 1.0} if with_l and term.function.expression.varies else {}
            for pair in term.pairs:
                factors[pair] = self.links[term, pair].by_row(half_trace)
            by_term.append(term.gradient(point, factors) if factors else np.zeros(len(point)))
        return by_term

    def gradient_through_mode(self, point: np.ndarray, adjoint: np.ndarray) -> np.ndarray:
        """The second pass of `_gradient`: the gradient of v' dl/du, where v is the `adjoint`, (q,)."""
        return self._repeated(self._gradient_through_mode)(point, self._effect_sums.appended(adjoint))[0]

    def _gradient_through_mode(self, point: Any, adjoint: Any) -> tuple[Any]:
        gradient = np.zeros(len(point), like=point)
        for term in self.terms:
            if term.designs:
                gradient += term.gradient(point, {(i,): times(design, adjoint) for i, design in term.designs.items()})
        return (gradient,)


def _least_pulls(effects: np.ndarray, pivots: np.ndarray) -> np.ndarray:
    """What stands for pulls that cancel within one term, as the rows' do on the level of a series, (q,).

    It would move an effect by its own size or its standard deviation, whichever is less. Where effects are k of those
    in size, a parameter that they can make up for feels such a move k times as much, so it is divided by k.
    """
    roots = np.sqrt(pivots)
    sizes = np.abs(effects) * roots
    return roots * np.minimum(sizes, 1.0) / sizes.max(initial=1.0)


def _often_run(function: Function) -> Function:
    """The same function, in which even a short loop is compiled."""
    if not function.has_a_loop:
        return function
    return Function(tuple(replace(x, is_often_run=True) if isinstance(x, OpStage) else x for x in function.program))


class CoupledIntegrand(_WithEntries):
    """Effects that a matrix operation ties all together, as in a Gaussian process. H is dense."""

    is_gaussian = False
    has_cheap_score = True
    stars = None
    weights = None

    def __init__(self, density: JointDensity, effects: np.ndarray) -> None:
        density = replace(density, terms=tuple(replace(x, function=_often_run(x.function)) for x in density.terms))
        self.density = density
        self.effects = effects
        self.pattern = dense_pattern(len(effects))
        self.functions = [term.function for term in density.terms]
        self.coefficients = np.zeros(density.problem.layout.size, bool)
        self.blocks = np.zeros(len(effects), int)
        self._numbers = sum(map(numbers_read, self.functions))
        self._passes = {}
        self._firsts = np.arange(len(effects))  # of each effect's block in H
        self._has_probed = False
        # Products with the Hessian can then be compiled, and two for each effect cost no more than two Hessians.
        in_rows = all(isinstance(stage, Rows) for function in self.functions for stage in function.earlier)
        self._has_products = in_rows and self._numbers <= MOST_COMPILED_NUMBERS

    def _first_order(self, point: Any) -> tuple[Any, Any]:
        """l, and its gradient in the joint vector."""
        if not isinstance(point, Vector):
            return self.density.evaluate(point, 1)[:2]
        value, gradient = 0.0, np.zeros(len(point), like=point)
        for term in self.density.terms:
            values = per_row(term.function, point, ((),))[()]
            value += values.sum() if term.weights is None else values @ term.weights
            gradient += contracted_gradient(term.function, point, {(): 1.0}, term.weights)
        return value, gradient

    def _hessian_product(self, point_and_direction: Any) -> tuple[Any]:
        size = len(point_and_direction) // 2
        point, direction = point_and_direction[:size], point_and_direction[size:]
        return (sum(hessian_product(term.function, point, direction, term.weights) for term in self.density.terms),)

    def _second_order(self, point: Any) -> tuple[Any, Any, Any]:
        """l, its gradient in the joint vector, and its flattened Hessian in the effects."""
        size = len(point)
        directions = np.equal.outer(self.effects, np.arange(size)).astype(float)
        if not isinstance(point, Vector):
            value, gradient, hessian = self.density.evaluate(point, 2, directions.T)
            return value, gradient, hessian.ravel()
        if len(directions) * self._numbers > MOST_COMPILED_NUMBERS:
            raise NotImplementedError
        product = compiled(self._hessian_product, 2 * size, [(size,)])
        if not product.native:
            raise NotImplementedError
        columns = [product(np.concatenate([point, direction]))[0][self.effects] for direction in directions]
        return *self._first_order(point), np.concatenate(columns)

    def by_block(self, point: np.ndarray) -> np.ndarray:
        """l, as that of the one block."""
        return np.array([self.density.evaluate(point, 0).value])

    def expand(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """l at a joint vector, its gradient in the effects (q,), and the entries of H."""
        value, gradient, hessian = self._repeated(self._second_order)(point)
        return value, gradient[self.effects], packed(-hessian.reshape(len(self.effects), -1))

    def score(self, point: np.ndarray) -> np.ndarray:
        """The gradient of l in the effects, (q,)."""
        return self._repeated(self._first_order)(point)[1][self.effects]

    def factor(self, point: np.ndarray, entries: np.ndarray) -> Factor | None:
        """The factor of H."""
        return self.pattern.factor(entries)

    def curvature(self, point: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The Hessian of l along k directions of the joint vector, (k, k)."""
        return self.density.evaluate(point, 2, basis).hessian

    def mixed_derivatives(self, point: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The derivatives of dl/du along k directions of the joint vector, of shape (q, k)."""
        moving = basis.any(axis=1)  # a fixed parameter may be on a bound, where its own derivatives are not finite
        return self.density.evaluate(point, 2).hessian[np.ix_(self.effects, moving)] @ basis[moving]

    def integral(self, mode: Mode, nodes: int, order: int) -> Evaluation:
        """Laplace's approximation. Its gradient is differenced, since a tensor operation has no third derivatives.

        That takes two passes for each effect of the largest independent block, or two Hessians for each parameter.
        """
        if not order:
            return Evaluation(mode.laplace)
        ranks = self._ranks_in_blocks(mode)
        if self._has_products or ranks.max() < len(mode.point) - len(ranks) - 1:
            noise = np.equal.outer(ranks, np.arange(ranks.max() + 1))
            steps = mode.factor.deviates(SECOND_DIFFERENCE_STEP * noise)
            if (np.abs(steps).max(axis=1) > LEAST_RELATIVE_STEP * np.abs(mode.point[self.effects])).all():
                gradient = self._gradient_by_effects(mode, steps)
                if np.isfinite(gradient).all():
                    return Evaluation(mode.laplace, gradient)
        return Evaluation(mode.laplace, self._gradient_by_parameters(mode))

    def _ranks_in_blocks(self, mode: Mode) -> np.ndarray:
        """Each effect's place, from 0, among those that H has linked it with at any mode so far, (q,).

        An entry that is zero only at this point, as where a coupling is, has a slope. A point nearby shows those.
        """
        is_link = mode.factor.entries != 0
        if not (self._has_probed or is_link.all()):
            shares = PROBED_MOVE * np.random.default_rng(0).uniform(0.5, 1, len(mode.point))
            is_link |= self.expand(mode.point + shares * self.density.bounds.yardsticks(mode.point))[2] != 0
        self._has_probed = True
        rows, columns = (x[is_link] for x in self.pattern.positions)
        if (self._firsts[rows] != self._firsts[columns]).any():
            count = len(self.effects)
            links = np.append(rows, np.arange(count)), np.append(columns, self._firsts)
            graph = sparse.coo_array((np.ones(len(links[0])), links), (count, count))
            blocks = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
            self._firsts = np.unique(blocks, return_index=True)[1][blocks]
        order = np.argsort(self._firsts, kind="stable")
        return np.argsort(order) - np.searchsorted(self._firsts[order], self._firsts)

    def _gradient_by_parameters(self, mode: Mode) -> np.ndarray:
        """Along the tangent t = (e_j, du/dtheta_j) it is t' dl/dz - (1 / 2) tr(H^-1 dH/dt)."""
        _, gradient, hessian = self.density.evaluate(mode.point, 2)
        half_trace = self.trace_weights(mode) / 2
        room = self.density.bounds.room(mode.point)
        for j in np.setdiff1d(np.flatnonzero(hessian.any(axis=0)), self.effects):
            tangent = np.zeros(len(gradient))
            tangent[j] = 1.0
            tangent[self.effects] = mode.factor.solve(hessian[self.effects, j])
            step = GRADIENT_STEP * min(abs(hessian[j, j]) ** -0.5, room[j], 1 + abs(mode.point[j]))
            behind = half_trace @ self.expand(mode.point - step * tangent)[2]
            ahead = half_trace @ self.expand(mode.point + step * tangent)[2]
            gradient[j] = gradient @ tangent - (ahead - behind) / (2 * step)
        return gradient

    def _gradient_by_effects(self, mode: Mode, steps: np.ndarray) -> np.ndarray:
        """`RowIntegrand._gradient`, from the first and second derivatives of dl/dz along moves of the effects.

        Within each block, the columns of `steps` are short multiples of the c_k with sum_k c_k c_k' = H^-1. Then
        -d tr(H^-1 H)/dz, with H^-1 held, is the sum of the second derivatives along them.
        """
        gradient = self._repeated(self._first_order)(mode.point)[1]
        bends = sum(self._bend(mode.point, step, gradient) for step in steps.T)
        gradient = gradient + bends / (2 * SECOND_DIFFERENCE_STEP**2)
        adjoint = mode.factor.solve(gradient[self.effects])
        share = np.sqrt(adjoint @ gradient[self.effects]) / GRADIENT_STEP
        return gradient + share * self._change(mode.point, adjoint / share) if share > 0 else gradient

    def _change(self, point: np.ndarray, step: np.ndarray) -> np.ndarray:
        """The derivative of dl/dz along a short step of the effects."""
        move = moved(np.zeros(len(point)), self.effects, step)
        if self._has_products:
            return self._repeated(self._hessian_product)(np.concatenate([point, move]))[0]
        return (self._first_order(point + move)[1] - self._first_order(point - move)[1]) / 2

    def _bend(self, point: np.ndarray, step: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Its second derivative, where dl/dz is `gradient` at `point`."""
        if self._has_products:
            ahead, behind = (moved(point, self.effects, side * step) for side in (1 / 2, -1 / 2))
            return self._change(ahead, step) - self._change(behind, step)
        ahead, behind = (moved(point, self.effects, side * step) for side in (1, -1))
        return self._first_order(ahead)[1] + self._first_order(behind)[1] - 2 * gradient
