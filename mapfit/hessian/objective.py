"""A density seen through a transform: the function that the solver maximises."""

import math
from functools import cached_property

import numpy as np

from mapfit.hessian.balanced import balanced, row_scores
from mapfit.hessian.compiled import CompiledDensity, compiled
from mapfit.hessian.normal_vectors import has_normal_vectors
from mapfit.hessian.poles import on_a_pole
from mapfit.hessian.protocols import LogDensity
from mapfit.hessian.transforms import Kind, ModelTransform, Transform, undefined_evaluation
from mapfit.model.usage import usages
from mapfit.optimize.objective import Evaluation, Objective

# A longer step can land where a probability has rounded to 1, and no gradient leads back.
LONGEST_LOGIT_STEP = 2.0
# Joint coordinates are logarithms and log odds, in which a central difference over this has about eight digits.
JOINT_STEP = 1e-4
# The parts that the height, the place and the width of a curve play.
CURVE_USAGES = ("amplitude", "threshold", "divisor")


class TransformedDensity(Objective):
    """The log density at theta = transform.backward(x), as a function of x. No Jacobian determinant is added.

    With J = d theta / dx, the gradient is J'g and the Hessian is J'HJ + transform.hessian_term(x, g).
    """

    def __init__(self, density: LogDensity, transform: Transform) -> None:
        self.density = density
        self.transform = transform
        self._latest: tuple[bytes, Evaluation] | None = None
        self._is_searched = False

    def expect_a_search(self) -> None:
        """From now on evaluate by the `compiled` density, if there is one. Only a search repays the compiler."""
        self._is_searched = True

    @cached_property
    def compiled(self) -> CompiledDensity | None:
        """The density as one native call, if it has such a form."""
        terms = self.density.as_terms
        return None if terms is None else compiled(terms)

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        """The value at x (n,), with the gradient (n,) from order 1, and B'HB (k, k) for a `basis` (n, k) at order 2."""
        if order < 2 or basis is not None:
            return self._within_range(x, order, basis)
        # One stage of a solve often begins at the point that another has just judged.
        latest = self._latest
        if latest is None or latest[0] != x.tobytes():
            latest = (x.tobytes(), self._within_range(x, order, None))
            self._latest = latest
        return latest[1]

    def _within_range(self, x: np.ndarray, order: int, basis: np.ndarray | None) -> Evaluation:
        """`_evaluate`, unless the density's own differences fail at the edge of a joint range.

        Their steps are straight in theta, and so leave a range that is curved, as that of a correlation matrix is.
        The joint coordinates are then differenced in x.
        """
        at = self._evaluate(x, order, basis)
        if order < 2 or not self.density.differenced_hessian or at.finite:
            return at
        joint = self.transform.kinds == Kind.JOINT
        if not joint.any() or not at._replace(hessian=None).finite:
            return at
        axes = np.eye(len(x))
        hessian = np.empty_like(axes)
        hessian[np.ix_(~joint, ~joint)] = self._evaluate(x, 2, axes[:, ~joint]).hessian
        for j in np.flatnonzero(joint):
            ahead, behind = (self._evaluate(x + step * axes[j], 1, None) for step in (JOINT_STEP, -JOINT_STEP))
            hessian[j] = hessian[:, j] = (ahead.gradient - behind.gradient) / (2 * JOINT_STEP)
        return at._replace(hessian=hessian if basis is None else basis.T @ hessian @ basis)

    def _evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None) -> Evaluation:
        transform = self.transform
        theta = transform.backward(x)
        if math.isnan(np.add.reduce(theta)):
            return undefined_evaluation(len(x), order, basis)
        if basis is None and order > 1 and self.density.differenced_hessian:
            basis = np.eye(len(x))
        directions = None if basis is None else transform.jvp(x, basis)
        at = self.compiled.evaluate(theta, order, directions) if self._is_searched and self.compiled else None
        value, gradient, hessian = at = at or self.density.evaluate(theta, order, directions)
        if order > 1:
            if basis is None:
                return transform.pulled_back(x, at)
            hessian = hessian + basis.T @ transform.hessian_term(x, gradient) @ basis
        return Evaluation(value, transform.vjp(x, gradient) if order else None, hessian)

    def scales(self, x: np.ndarray) -> np.ndarray:
        """A mask of the coordinates that are logarithms."""
        return self.transform.scales

    def longest_steps(self, x: np.ndarray) -> np.ndarray:
        """How far each coordinate may move at once. That of a parameter with two bounds is limited too."""
        logits, limits = self._step_limits
        if len(logits):
            limits = limits.copy()
            limits[logits] = LONGEST_LOGIT_STEP + np.abs(x[logits]) / 2
        return limits

    @cached_property
    def _step_limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates of the parameters that have two bounds, and the limits of the others, which never change."""
        bounds = self.density.bounds
        has_two_bounds = np.isfinite(bounds.lower) & np.isfinite(bounds.upper)
        return has_two_bounds[self.transform.owners].nonzero()[0], super().longest_steps(np.zeros(self.transform.size))

    def resolution(self, x: np.ndarray) -> np.ndarray:
        """The smallest change of each coordinate that survives rounding, in x and in theta."""
        return self.transform.resolution(x)

    def exhausted(self, x: np.ndarray) -> np.ndarray:
        """A mask of the coordinates that have gone about as far as floating point lets them."""
        return self.transform.exhausted(x)

    def on_a_pole(self, x: np.ndarray) -> np.ndarray:
        """A mask of the coordinates that have collapsed onto a pole of the priors."""
        transform = self.transform
        if not isinstance(transform, ModelTransform):
            return super().on_a_pole(x)
        theta = transform.backward(x)
        return on_a_pole(self.density, theta, np.isin(np.arange(len(theta)), transform.owners))[transform.owners]

    def has_differenced_hessian(self) -> bool:
        """Whether the density's Hessian comes from differences of its gradient."""
        return self.density.differenced_hessian

    def is_nonsmooth(self) -> bool:
        """Whether the density's gradient can jump."""
        return self.density.is_nonsmooth

    def is_opaque(self) -> bool:
        """Whether part of the density has no derivative rule, and so is differenced."""
        return self.density.is_opaque

    def may_have_curves(self) -> bool:
        """Variances would pass the test for a curve's shape. So beside a covariance the graph must show a curve."""
        problem = self.density.problem
        if not (problem.random or self.has_normal_vectors):
            return True
        kinds = {name: usage.kind for name, usage in usages(problem.structure).items() if name not in problem.random}
        if problem.random:  # a positive amplitude cannot be solved for, and is as a rule the scale of effects
            is_positive = self.density.bounds.lower >= 0
            scales = {name for name, columns in problem.layout.columns.items() if is_positive[columns].all()}
            kinds = {name: kind for name, kind in kinds.items() if kind != "amplitude" or name not in scales}
        return any(kind in CURVE_USAGES for kind in kinds.values())

    @cached_property
    def has_normal_vectors(self) -> bool:
        """Whether each term of the likelihood is a plain sum of many normal vectors with one covariance."""
        terms = () if self.density.as_terms is None else self.density.as_terms.likelihood.terms
        return bool(terms) and all(term.weights is None and has_normal_vectors(term.function) for term in terms)

    def factor_columns(self) -> list[np.ndarray]:
        """The coordinates of each column but the last of PyMC's packed Cholesky factors that are wholly free."""
        if not isinstance(self.transform, ModelTransform):
            return []
        problem, owners = self.density.problem, self.transform.owners
        columns = []
        for p in problem.parameters:
            places = problem.layout.columns[p.name]
            if p.transform_name == "cholesky-cov-packed" and places.ndim == 1 and np.isin(places, owners).all():
                order = math.isqrt(2 * len(places))
                coordinates = (places[:, None] == owners).argmax(axis=1)
                columns += [coordinates[np.tril_indices(order)[1] == j] for j in range(order - 1)]
        return columns

    def row_scores(self, x: np.ndarray) -> np.ndarray | None:
        """The gradient of each row in these coordinates, if the density is a smooth sum of rows and has a curve."""
        terms = self.density.as_terms
        kinds = {usage.kind for usage in usages(self.density.problem.structure).values()}
        if terms is None or terms.is_nonsmooth or kinds.isdisjoint([*CURVE_USAGES, "other"]):
            return None
        return row_scores(terms, self.transform.backward(x), self.transform.jvp(x, np.eye(len(x))))

    def balanced(self, x: np.ndarray, basis: np.ndarray) -> Objective:
        """The density with its rows weighted so that it has no gradient along `basis` (n, k) at `x`."""
        terms, transform = self.density.as_terms, self.transform
        assert terms is not None
        return TransformedDensity(balanced(terms, transform.backward(x), transform.jvp(x, basis)), transform)

    def barrier(self) -> Objective | None:
        """The log barrier of the density's constraints in the same coordinates, or None if it has none."""
        barrier = self.density.barrier
        return TransformedDensity(barrier, self.transform) if barrier else None
