"""Wald limits for those of a batch of data sets that the full solver would pass with no search and no finding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mapfit.errors import ModelError
from mapfit.estimate.conditions import has_conditions
from mapfit.estimate.estimate import Estimate, estimate
from mapfit.hessian.concavity import ConcavityTest
from mapfit.hessian.density import Term
from mapfit.hessian.function import Function
from mapfit.hessian.parameters import Parameters
from mapfit.hessian.protocols import VectorFunction
from mapfit.inference.quantities import Quantities, Subject
from mapfit.inference.ranges import range_of
from mapfit.inference.wald import critical_value, transformed_limits
from mapfit.numerics.threads import one_blas_thread
from mapfit.numerics.tolerances import NEWTON_TOLERANCE
from mapfit.optimize.batched import are_truly_curved, probes_around
from mapfit.resample.batched import Simulations

# The methods that need no more of a fit than its estimate and its covariance.
BATCHED_METHODS = frozenset({"wald", "transformed"})
# If none of this many data sets has a regular fit, too few have for batches to pay.
PILOTS = 5


@dataclass(frozen=True, eq=False)
class WaldBatches:
    """`pilot` is the full solver's regular fit to one simulated data set, which shows that the model is identified.

    Its covariance sets the batches' coordinates, and `blocks` are the quantities as read from its target.
    """

    simulations: Simulations
    pilot: Estimate
    blocks: Sequence[Quantities]

    def intervals(self, drawn: np.ndarray, methods: Sequence[str], alpha: float) -> np.ndarray:
        """The estimate and its two limits, by replicate, quantity and method. NaN is left to the full solver."""
        with one_blas_thread:
            values, std_errors = self._estimates(drawn)
        margins = critical_value(alpha) * std_errors
        limits = {"wald": np.stack([values - margins, values + margins], axis=-1)}
        if "transformed" in methods:
            spans = np.hstack([range_of(self.pilot.target, block.function) for block in self.blocks])
            answered = np.isfinite(margins).all(axis=1)
            lower, upper = np.tile(spans, answered.sum())
            found = transformed_limits(values[answered].ravel(), std_errors[answered].ravel(), lower, upper, alpha)
            limits["transformed"] = np.full_like(limits["wald"], np.nan)
            limits["transformed"][answered] = found.reshape(-1, values.shape[1], 2)
        return np.stack([np.concatenate([values[..., None], limits[method]], axis=-1) for method in methods], axis=2)

    def _estimates(self, drawn: np.ndarray) -> np.ndarray:
        """The values and the standard errors, (2, replicates, quantities)."""
        result = np.full((2, len(drawn), sum(block.function.size for block in self.blocks)), np.nan)
        basis = self.pilot.cov_factor
        terms = self.simulations.terms(drawn)
        batch = self.simulations.batch(terms, basis)
        if batch is None or not self._need_no_search(terms):
            return result
        maxima = batch.maxima(NEWTON_TOLERANCE)
        regular = are_truly_curved(batch.evaluate, maxima)
        for side in (-1, 1):
            regular &= np.isfinite(batch.thetas(maxima.points + side * probes_around(maxima))).all(axis=1)
        if regular.any():
            thetas = self.simulations.theta + maxima.points[regular] @ basis.T
            values, jacobians = zip(*(_at_each(block.function, thetas, basis) for block in self.blocks), strict=True)
            jacobian = np.concatenate(jacobians, axis=1)
            variances = ((jacobian @ maxima.covariances[regular]) * jacobian).sum(axis=2)
            result[:, regular] = np.hstack(values), np.sqrt(variances)
        return result

    def _need_no_search(self, terms: Sequence[Term]) -> bool:
        """Whether the terms are concave, and leave nothing to check at a maximum but its curvature."""
        target = self.pilot.target
        density = target.density.as_terms
        assert density is not None
        if has_conditions(replace(density, terms=tuple(terms))) or any(x.function.has_unchecked_rules for x in terms):
            return False
        return ConcavityTest(terms, self.simulations.theta, density.bounds.lower >= 0).is_concave(target.free)


def wald_batches(simulations: Simulations, subject: Subject) -> WaldBatches | None:
    """The batches for the quantities of `subject`, or None if each replicate needs a fit of its own."""
    random = np.random.default_rng(0)
    for _ in range(PILOTS):
        try:
            pilot = estimate(simulations.simulator.simulated(simulations.theta, random), simulations.theta)
        except ModelError:
            continue
        if pilot.diagnosis.is_regular and not pilot.findings:
            blocks = subject(pilot.target)
            if pilot.target.density.bounds.set_by_data.any() or not all(map(_is_the_same_for_all, blocks)):
                return None
            return WaldBatches(simulations, pilot, blocks)
    return None


def _is_the_same_for_all(block: Quantities) -> bool:
    """Whether one function gives the quantities on every data set, with derivatives that need no check."""
    function = block.function
    if isinstance(function, Function):
        return not block.reads_responses and not function.has_unchecked_rules
    return isinstance(function, Parameters)


def _at_each(function: VectorFunction, thetas: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values (m, q) at m parameter vectors, and the Jacobians (m, q, k) along `basis`."""
    if isinstance(function, Parameters):
        jacobian = basis[function.positions]
        return thetas[:, function.positions], np.broadcast_to(jacobian, (len(thetas), *jacobian.shape))
    return np.array([function.values(x) for x in thetas]), np.array([function.jacobian(x, basis) for x in thetas])
