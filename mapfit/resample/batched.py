"""Newton's method on many small data sets at once.

With a few hundred rows a pass over the data is nearly all the interpreter's time. Here one call of a
term's kernel serves a whole batch of replicates, each with its own parameters. Only a replicate that
reaches an ordinary maximum in a few plain steps is answered; the solver takes the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mapfit.hessian.function import Function
from mapfit.hessian.kernels import kernel
from mapfit.target import Target

# Newton's last step is then 1e-4 standard errors, and taking it leaves an error of its square.
TOLERANCE = 1e-8
# An ordinary replicate needs three to five steps. One that runs off gains a factor of e a step, so never passes.
MOST_STEPS = 9
# A replicate with less than this share of the estimate's curvature in some direction may be flat along it.
LEAST_CURVATURE = 1e-3
# The rows of a batch: long enough to outweigh the interpreter, and short enough to stay in cache.
BATCH_ROWS, LARGEST_BATCH = 32_768, 64
# Each predictor's design is dense here, which stops paying at about this many parameters.
MOST_PARAMETERS = 32


def batch_size(target: Target) -> int:
    """How many replicates to solve at once. It is 1 unless every term is a plain function of linear predictors."""
    transform, terms = target.transform, target.density.terms
    untied = transform.size == target.free.sum()
    if (
        target.random
        or not untied
        or not 0 < transform.size <= MOST_PARAMETERS
        or any(x.function.earlier for x in terms)
    ):
        return 1
    size = BATCH_ROWS // max(sum(x.function.size for x in terms), 1)
    return min(size, LARGEST_BATCH) if size >= 8 else 1


class Stacked:
    """A term for a batch. Its function has the rows of `copies` replicates in turn, or of one that all share."""

    def __init__(self, function: Function, copies: int, theta: np.ndarray, basis: np.ndarray) -> None:
        stage, self.rows = function.last, function.size // copies
        self.form, self.branches = stage.form, stage.branches(function.tape(theta))
        self.code = kernel(stage.form, 2, self.branches, False)
        self.columns = [np.reshape(stage.column(x), (copies, self.rows)) for x in self.code.columns]
        self.shared = [parts[0].shared for parts in stage.parts]
        self.origins, self.designs = [], []
        for parts, shared in zip(stage.parts, self.shared, strict=True):
            shape = (1, 1) if shared else (copies, self.rows)
            self.origins.append(np.reshape(sum(part.times(theta) for part in parts), shape))
            design = np.reshape(sum(part.times(basis) for part in parts), (*shape, -1))
            self.designs.append(np.ascontiguousarray((design[:1] if (design == design[:1]).all() else design).mT))

    def evaluate(self, steps: np.ndarray, weights: np.ndarray | None) -> list[np.ndarray]:
        """The value, the gradient and the Hessian of each replicate, at `steps` along the basis."""
        count, width = steps.shape
        predictors = [x + (steps[:, None] @ design)[:, 0] for x, design in zip(self.origins, self.designs, strict=True)]
        outputs = self.code.function(*predictors, *self.columns)
        rows, *slopes = (np.broadcast_to(x if weights is None else x * weights, (count, self.rows)) for x in outputs)
        value, gradient, hessian = rows.sum(axis=1), np.zeros((count, width, 1)), np.zeros((count, width, width))
        shared = (x[:, 0] for x, is_shared in zip(predictors, self.shared, strict=True) if is_shared)
        for expected, found in zip(
            self.branches, self.form.evaluate_branches(*shared) if self.branches else (), strict=True
        ):
            value[np.broadcast_to(found, count) != expected] = np.nan  # the kernel is for another branch
        for i, slope in zip(self.code.first, slopes, strict=False):
            gradient += self._pull(i, slope)
        for (i, j), curvature in zip(self.code.second, slopes[len(self.code.first) :], strict=True):
            left, right = (j, i) if self.shared[i] else (i, j)
            weighted = self._pull(left, curvature) if self.shared[right] else self.designs[left] * curvature[:, None]
            product = weighted @ self.designs[right].mT
            hessian += product if i == j else product + product.mT
        return [value, gradient[..., 0], hessian]

    def _pull(self, predictor: int, slopes: np.ndarray) -> np.ndarray:
        slopes = slopes.sum(axis=1, keepdims=True) if self.shared[predictor] else slopes
        return self.designs[predictor] @ slopes[..., None]


@dataclass(frozen=True, eq=False)
class Batch:
    """`theta` is the estimate, at which the curvature along the columns of `basis` is 1."""

    target: Target
    theta: np.ndarray
    basis: np.ndarray
    size: int

    def stacked(self, function: Function, copies: int = 1) -> Stacked:
        return Stacked(function, copies, self.theta, self.basis)

    def maxima(self, terms: Sequence[tuple[Stacked, np.ndarray | None]]) -> np.ndarray:
        """The maximum of each replicate, given each term with its weights. It is NaN where there is any doubt."""
        steps, identity = np.zeros((self.size, self.basis.shape[1])), np.eye(self.basis.shape[1])
        moving, sound, last = np.ones(self.size, bool), np.zeros(self.size, bool), np.full(self.size, -np.inf)
        for _ in range(MOST_STEPS):
            parts = zip(*(term.evaluate(steps, weights) for term, weights in terms), strict=True)
            value, gradient, hessian = (np.sum(part, axis=0) for part in parts)
            finite = np.isfinite(value + gradient.sum(axis=1) + hessian.sum(axis=(1, 2)))
            moving &= finite & (value > last - 1e-6)
            curvatures, axes = np.linalg.eigh(np.where(moving[:, None, None], -hessian, identity))
            moving &= curvatures[:, 0] > LEAST_CURVATURE
            slopes = (gradient[:, None] @ axes)[:, 0]
            steps[moving] += (axes @ (slopes / curvatures)[..., None])[moving, :, 0]
            sound |= moving & ((slopes**2 / curvatures).sum(axis=1) < TOLERANCE)
            if not (moving := moving & ~sound).any():
                break
            last = value
        found, transform, bounds = self.theta + steps @ self.basis.T, self.target.transform, self.target.density.bounds
        sound &= (((found > bounds.lower) & (found < bounds.upper)) | ~self.target.free).all(axis=1)
        if transform.coupled.any():
            for row in np.flatnonzero(sound):
                sound[row] = np.isfinite(transform.forward(found[row])).all()
        return np.where(sound[:, None], found, np.nan)
