"""Many points at once: their log densities, and a few of Newton's steps from each.

The points are in the parameters as declared, and bounds only cut steps short. So a search takes the same course
whether an amplitude was declared positive or not.
"""

import math
from dataclasses import dataclass

import numpy as np

from mapfit.hessian.batched import BatchedTerm
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.protocols import LogDensity
from mapfit.optimize.batched import inverses

# Kernels take this many elements at a time, which stay in the processor's cache.
BATCH_ELEMENTS = 16_384
# And fewer if their values and derivatives in k directions, (k + 1)(k + 2) / 2 each, would be more than this.
BATCH_OUTPUTS = 2**21
# A batch has dense designs, which cost more than they save beyond this many parameters.
WIDEST_BATCH = 40
# A step goes at most this share of the way to a bound.
TO_THE_BOUND = 0.9
# A step in a logarithm is at most this long, so that what it leaves of a parameter still has digits.
LONGEST_LOG = 20.0
# Added to curvatures that have been scaled to about 1: always, and after a step that has failed.
LEAST_DAMPING = 1e-10
DAMPING_AFTER_FAILURE = 0.3
DAMPING_FACTOR = 5.0
# A point whose Newton decrement is below this has arrived.
ARRIVED = 1e-4
# From so many points, NumPy's passes over all of them at once take less than an eigendecomposition of each.
MANY_POINTS = 64
# A row under a spike gains log(10) as its scale goes nine tenths of the way to zero. So many such steps show one.
SPIKE_GAIN = 2.0
SPIKE_STEPS = 3


def is_batched(density: LogDensity) -> bool:
    """Whether many points can share each call of a kernel. Otherwise they are evaluated one by one."""
    terms = density.as_terms
    if terms is None or len(density.bounds.lower) > WIDEST_BATCH:
        return False
    return all(term.function.is_single_stage for term in terms.terms)


@dataclass(frozen=True)
class Points:
    """m points `thetas` (m, p), with their `values` (m,), which are minus infinity where they are not finite."""

    thetas: np.ndarray
    values: np.ndarray

    def select(self, chosen: np.ndarray | slice) -> "Points":
        """The points at these positions."""
        return Points(self.thetas[chosen], self.values[chosen])

    def highest_first(self) -> "Points":
        """The points that have values, in falling order of those."""
        order = np.argsort(-self.values)
        return self.select(order[self.values[order] > -np.inf])


class Population:
    """Moves points of an objective's density along the columns of `basis` (p, k).

    In NumPy's batches, a point has no value if it is on another branch of the expression than `theta`.
    """

    def __init__(self, objective: TransformedDensity, theta: np.ndarray, basis: np.ndarray) -> None:
        self._density = density = objective.density
        self._basis = basis
        self._moving = np.flatnonzero(basis.any(axis=1))
        self._is_a_selection = np.array_equal(basis[self._moving], np.eye(basis.shape[1]))
        self._coupled = np.flatnonzero(objective.transform.coupled)
        self._compiled = objective.compiled
        self._terms = []
        if density.as_terms is not None and is_batched(density) and not self._compiled:
            self._terms = [(BatchedTerm(x.function, 1, theta, basis), x.weights) for x in density.as_terms.terms]

    def valued(self, thetas: np.ndarray) -> Points:
        """The points (m, p) with their values."""
        return Points(thetas, self._evaluate(thetas, 0)[0])

    def climbed(self, thetas: np.ndarray, steps: int, in_logs: np.ndarray | None = None) -> Points:
        """The points after at most so many steps each, of Levenberg and Marquardt's damped Newton method.

        The parameters in the mask `in_logs` (m, p) move in the logarithms of their sizes, if the basis has them alone.
        One that is still collapsing onto a bound after several has no value: it is on a spike, and not at a maximum.
        """
        if not self._basis.size or not steps:
            return self.valued(thetas)
        values, gradients, hessians = self._evaluate(thetas, 2)
        ends = Points(thetas.copy(), values.copy())
        collapses = np.zeros(len(thetas), int)
        # The other arrays have only the points that are still `active`.
        active = np.flatnonzero(values > -np.inf)
        thetas, values, gradients, hessians = (x[active] for x in (thetas, values, gradients, hessians))
        damping = np.full(len(active), LEAST_DAMPING)
        for left in reversed(range(steps)):
            if in_logs is None:
                moves, decrements = _damped_steps(gradients, hessians, damping)
            else:
                factors = (thetas * in_logs[active]).dot(self._basis)
                moves, decrements = _steps_in_logarithms(gradients, hessians, damping, factors)
            going = decrements > ARRIVED
            if not going.all():
                state = active, thetas, values, gradients, hessians, damping, moves
                active, thetas, values, gradients, hessians, damping, moves = (x.compress(going, 0) for x in state)
            if not len(active):
                break
            trials, cut = self._within_bounds(thetas, moves.dot(self._basis.T), in_logs is not None)
            reached = self._evaluate(trials, 2 if left else 0)
            better = reached[0] > values
            collapsing = cut & (reached[0] > values + SPIKE_GAIN)
            collapses[active] = (collapses[active] + collapsing) * (collapsing | ~better)
            for kept, new in zip((thetas, values, gradients, hessians), (trials, *reached), strict=False):
                np.copyto(kept.T, new.T, where=better)
            ends.thetas[active], ends.values[active] = thetas, values
            damping = next_damping(damping, better, DAMPING_AFTER_FAILURE)
        ends.values[collapses >= SPIKE_STEPS] = -np.inf
        return ends

    def _within_bounds(self, thetas: np.ndarray, moves: np.ndarray, nearer: bool) -> tuple[np.ndarray, np.ndarray]:
        """The points that are reached, and a mask of those that a bound cut short, or that came `nearer` to it."""
        bounds = self._density.bounds
        room = np.abs(np.where(moves < 0, bounds.lower, bounds.upper) - thetas)
        lengths = np.abs(moves)
        shares = np.fmin(TO_THE_BOUND * room / lengths, 1.0)
        cut = (shares < 1).any(axis=1)
        if nearer:
            shares[lengths < room] = 1.0
        if len(self._coupled):
            shares[:, self._coupled] = shares[:, self._coupled].min(axis=1, keepdims=True)
        return thetas + shares * moves, cut

    def _evaluate(self, thetas: np.ndarray, order: int) -> list[np.ndarray]:
        """The values (m,), and at order 2 the gradients (m, k) and the Hessians (m, k, k) along the basis."""
        if self._compiled and order:
            results = self._compiled.derivatives(thetas, self._moving)
            if not self._is_a_selection:
                basis = self._basis[self._moving]
                results[1:] = results[1] @ basis, basis.T @ results[2] @ basis
        elif self._compiled:
            results = [self._compiled.values(thetas)]
        elif self._terms:
            outputs = math.comb(self._basis.shape[1] + order, order)
            size = max(min(BATCH_ELEMENTS, BATCH_OUTPUTS // outputs) // self._density.longest_term, 1)
            pieces = [self._batch(thetas[start : start + size], order) for start in range(0, len(thetas), size)]
            results = [np.concatenate(arrays) for arrays in zip(*pieces, strict=True)]
        elif not order and self._density.as_terms is not None:
            first, *others = (x.function.totals(thetas, x.weights) for x in self._density.as_terms.terms)
            results = [sum(others, first)]
        else:
            results = self._one_by_one(thetas, order)
        totals = results[0] + np.einsum("mi->m", results[1]) + np.einsum("mij->m", results[2]) if order else results[0]
        results[0] = np.where(np.isfinite(totals), results[0], -np.inf)
        return results

    def _batch(self, thetas: np.ndarray, order: int) -> list[np.ndarray]:
        by_term = [term.at(thetas, weights, order) for term, weights in self._terms]
        return [sum(arrays[1:], arrays[0]) for arrays in zip(*by_term, strict=True)]

    def _one_by_one(self, thetas: np.ndarray, order: int) -> list[np.ndarray]:
        evaluations = [self._density.evaluate(theta, order, self._basis if order else None) for theta in thetas]
        values, gradients, hessians = map(np.array, zip(*evaluations, strict=True))
        return [values, gradients @ self._basis, hessians] if order else [values]


def next_damping(damping: np.ndarray, better: np.ndarray, after_failure: float) -> np.ndarray:
    """The damping (m,) after a step: lower where that was `better`, and elsewhere higher, at least `after_failure`."""
    raised = np.maximum(damping * DAMPING_FACTOR, after_failure)
    return np.where(better, np.maximum(damping / DAMPING_FACTOR**2, LEAST_DAMPING), raised)


def _steps_in_logarithms(
    gradients: np.ndarray, hessians: np.ndarray, damping: np.ndarray, factors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`_damped_steps` in log |t|, where `factors` (m, k) holds t and not zero.

    The derivatives in it are t g and t H t + diag(t g). A step does not depend on units, so both are divided by t.
    """
    is_plain = factors == 0
    curvatures = hessians.copy()
    np.einsum("mii->mi", curvatures)[:] += np.where(is_plain, 0.0, gradients / factors)
    moves, decrements = _damped_steps(gradients, curvatures, damping)
    in_logs = np.maximum(np.minimum(moves / factors, LONGEST_LOG), -LONGEST_LOG)
    return np.where(is_plain, moves, factors * np.expm1(in_logs)), decrements


def _damped_steps(gradients: np.ndarray, hessians: np.ndarray, damping: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The steps (|H| + damping D)^-1 g, where D is the diagonal of |H|, and the decrements g' |H|^-1 g.

    |H| has the absolute values of the eigenvalues of H, so that a step leads uphill from a saddle too.
    """
    sizes = np.sqrt(np.abs(hessians.diagonal(axis1=1, axis2=2)))
    sizes[sizes == 0] = np.inf
    scaled, slopes = hessians / sizes[:, None] / sizes[:, :, None], gradients / sizes
    if not math.isfinite(np.add.reduce(scaled, axis=None)):
        scaled = np.nan_to_num(scaled)
    if len(slopes) < MANY_POINTS or damping.max() > LEAST_DAMPING:
        moves, decrements = _by_eigenvalues(slopes, scaled, damping)
    else:
        moves = np.einsum("mij,mj->mi", inverses(LEAST_DAMPING * np.eye(slopes.shape[1]) - scaled), slopes)
        decrements = np.vecdot(moves, slopes)
        saddles = np.flatnonzero(np.isnan(decrements))
        moves[saddles], decrements[saddles] = _by_eigenvalues(slopes[saddles], scaled[saddles], damping[saddles])
    return moves / sizes, decrements


def _by_eigenvalues(gradients: np.ndarray, hessians: np.ndarray, damping: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`_damped_steps` for D = I."""
    curvatures, axes = np.linalg.eigh(hessians)
    components = (gradients[:, None] @ axes)[:, 0]
    curvatures = np.abs(curvatures)
    moves = components / (curvatures + damping[:, None])
    return (axes @ moves[..., None])[..., 0], np.vecdot(components, components / (curvatures + LEAST_DAMPING))
