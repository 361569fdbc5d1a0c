"""Replicates of a small data set, solved together, for the bootstrap and for coverage studies.

With a few hundred rows a pass over the data is nearly all the interpreter's time, so one call of a term's kernel
serves a whole batch. Only a replicate that reaches a regular maximum in a few plain steps is answered here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mapfit.hessian.batched import BatchedTerm
from mapfit.hessian.density import JointDensity, Term
from mapfit.model.gaps import has_normal_gaps
from mapfit.model.usage import sources
from mapfit.optimize.batched import Maxima, batched_newton
from mapfit.predict.distribution import distribution_of
from mapfit.predict.simulate import Simulator
from mapfit.target import Target

# The rows of a batch: long enough to outweigh the interpreter, and short enough to stay in cache.
BATCH_ROWS = 65_536
# Each predictor's design is dense here, which stops paying at about this many parameters.
MOST_STACKED_PARAMETERS = 32


def batch_size(target: Target, most: int) -> int:
    """How many replicates to solve at once. It is 1 unless every term is a plain function of linear predictors."""
    density = target.density.as_terms
    if density is None or not all(term.function.is_single_stage for term in density.terms):
        return 1
    n_params = target.transform.size
    if n_params != target.free.sum() or not 0 < n_params <= MOST_STACKED_PARAMETERS:
        return 1
    size = BATCH_ROWS // max(sum(term.function.size for term in density.terms), 1)
    return max(min(size, most), 1)


def simulated_batch_size(simulator: Simulator, most: int) -> int:
    """`batch_size` for simulated data. A batch takes the density of whole rows, given nothing but the parameters."""
    response, *others = simulator.responses
    problem = simulator.target.problem
    is_marginal = problem.summed or has_normal_gaps(problem.structure.named[response.term])
    if others or problem.weights is not None or is_marginal:
        return 1
    if response.holder in sources([term.graph for term in problem.structure.terms if term.name != response.term]):
        return 1
    size = batch_size(simulator.target, most)
    return 1 if size == 1 or distribution_of(response).logp is None else size


@dataclass(frozen=True, eq=False)
class Batch:
    """`size` replicates that start from `theta`, where the Hessian along the columns of `basis` is near -I.

    Each of its `terms` has weights, of shape (n,) or (size, n), or None.
    """

    target: Target
    theta: np.ndarray
    basis: np.ndarray
    size: int
    terms: Sequence[tuple[BatchedTerm, np.ndarray | None]]

    def evaluate(self, steps: np.ndarray, members: np.ndarray, order: int) -> list[np.ndarray]:
        """The `BatchedObjective`, in the coordinates of `basis`."""
        parts = [term.evaluate(steps, members, weights, order) for term, weights in self.terms]
        return [sum(summands[1:], summands[0]) for summands in zip(*parts, strict=True)]

    def maxima(self, tolerance: float) -> Maxima:
        """Each replicate's maximum in the coordinates of `basis`, which may be outside the parameters' ranges."""
        return batched_newton(self.evaluate, self.size, self.basis.shape[1], tolerance)

    def thetas(self, steps: np.ndarray) -> np.ndarray:
        """The parameter vectors (size, p) at `steps`. A row is NaN unless it is strictly inside their ranges."""
        found = self.theta + steps @ self.basis.T
        transform = self.target.transform
        bounds = self.target.density.bounds
        inside = (((found > bounds.lower) & (found < bounds.upper)) | ~self.target.free).all(axis=1)
        if transform.coupled.any():
            for row in np.flatnonzero(inside):
                inside[row] = np.isfinite(transform.forward(found[row])).all()
        return np.where(inside[:, None], found, np.nan)


@dataclass(eq=False)
class Simulations:
    """Batches of `size` data sets that are simulated at `theta`, where `size` is from `simulated_batch_size`."""

    simulator: Simulator
    theta: np.ndarray
    size: int
    _latest: Batch | None = None

    @cached_property
    def _density(self) -> JointDensity:
        density = self.simulator.target.density.as_terms
        assert density is not None
        return density

    def draw(self, random: np.random.Generator) -> np.ndarray:
        """The responses of one batch, along a first axis."""
        (response,) = self.simulator.responses
        return distribution_of(response).draws(self.simulator.inputs_for(self.theta, response), self.size, random)

    def alone(self, values: np.ndarray) -> Target:
        """The target on the responses of one replicate."""
        (response,) = self.simulator.responses
        return self.simulator.on({response.name: values})

    def terms(self, drawn: np.ndarray) -> list[Term]:
        """The likelihood, with the rows of each of the `drawn` data sets in turn, and then the priors."""
        (response,) = self.simulator.responses
        distribution = distribution_of(response)
        data = {distribution.value: drawn} | distribution.size_for(drawn.shape[1:])
        function = self._density.function(distribution.logp, data)
        present = self._density.rows.terms[response.name].present
        weights = None if present is None else present.ravel()
        return [Term(response.term, "likelihood", function, weights=weights), *self._density.priors.terms]

    def batch(self, terms: Sequence[Term], basis: np.ndarray) -> Batch | None:
        """The batch for the result of `terms`, or None if those cannot be solved together."""
        if not terms[0].function.is_single_stage:
            return None
        likelihood, *priors = terms
        like = self._latest.terms[0][0] if self._latest is not None and self._latest.basis is basis else None
        batched = [(BatchedTerm(likelihood.function, self.size, self.theta, basis, like), likelihood.weights)]
        batched += [(BatchedTerm(prior.function, 1, self.theta, basis), prior.weights) for prior in priors]
        self._latest = Batch(self.simulator.target, self.theta, basis, self.size, batched)
        return self._latest
