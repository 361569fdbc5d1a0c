"""The findings that users read, made from a `Diagnosis`. Each gives the cause, the parameters and the remedy."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from pytensor.graph.traversal import ancestors

from mapfit.compat.pymc import family_name
from mapfit.distributions.censoring import unwrap
from mapfit.errors import Finding, Kind, listing
from mapfit.estimate.diagnosis import Competitor, Diagnosis
from mapfit.hessian.poles import nearest_edges
from mapfit.optimize.newton import UNBOUNDED_GRADIENT
from mapfit.target import Target

# By distribution: the arguments that can diverge, and the simpler model that it then approaches.
_LIMITING_MODELS: Mapping[str, tuple[slice, str]] = {
    "negative_binomial": (slice(0, 1), "The counts are no more dispersed than a Poisson's: use a Poisson."),
    "hurdle_negative_binomial": (
        slice(2, 3),
        "The counts are no more dispersed than a Poisson's: use a Poisson hurdle.",
    ),
    "t": (slice(0, 1), "The tails are no heavier than a Normal's: use a Normal."),
    "beta_binomial": (slice(1, 3), "The counts are no more dispersed than a Binomial's: use a Binomial."),
}
_SEPARATION = (
    "With a binary or count response this is usually separation: the predictors tell some rows' responses exactly. "
    "Drop or merge those predictors, add a prior or a penalty such as Firth's, or report a one-sided profile limit."
)
_LIMITING_CASE = "The data favour a limiting case of the model, as under separation: fit that one, or add a prior."


def findings_of(target: Target, theta: np.ndarray, diagnosis: Diagnosis, iterations: int) -> list[Finding]:
    """The findings about the estimate `theta`, gravest first. `iterations` is the length of the path to it."""
    writer = _Writer(target, theta, diagnosis)
    if diagnosis.status == "not_converged":
        return [writer.not_converged(iterations)]
    findings = []
    if diagnosis.status == "unbounded":
        findings.append(writer.unbounded())
    elif diagnosis.diverging.any():
        findings.append(writer.diverging())
    if diagnosis.on_boundary.any():
        findings.append(writer.on_boundary())
    if diagnosis.unidentified.any():
        findings.append(writer.unidentified())
    if diagnosis.competitor is not None:
        findings.append(writer.multimodal(diagnosis.competitor))
    if diagnosis.violation is not None:
        findings.append(writer.violated(diagnosis.violation))
    elif diagnosis.non_regular.any():
        findings.append(writer.non_regular())
    return findings


@dataclass(frozen=True)
class _Writer:
    """One method for each finding."""

    target: Target
    theta: np.ndarray
    diagnosis: Diagnosis

    def not_converged(self, iterations: int) -> Finding:
        mask = self.target.free
        return self._finding(
            "not_converged",
            mask,
            f"No maximum of the {self._subject} in {self._names(mask)} was reached after {iterations} iterations, "
            "so the values shown are not estimates. Give initvals= nearer the answer, raise "
            "options={'maxiter': ...}, or simplify the model.",
        )

    def unbounded(self) -> Finding:
        problem = self.target.problem
        mask = self.diagnosis.diverging
        culprits = set(problem.layout.variables(mask))
        effects = [p.name for p in problem.parameters if culprits.intersection(p.parents)]
        if effects:
            return self._finding(
                "no_finite_optimum",
                mask,
                f"The {self._subject} grows without limit as {self._names(mask)} shrinks the spread of "
                f"{listing(effects)} to nothing, so it has no maximum and nothing has a standard error. This is usual "
                f"for the joint mode of a hierarchical model. Use mapfit.fit with random={effects!r} to integrate the "
                "effects out, or sample with mcmc=True.",
            )
        if self._prior_is_the_spike(mask):
            edges = nearest_edges(self.target.density, self.theta)
            return self._finding(
                "no_finite_optimum",
                mask,
                f"The prior's density grows without limit as {self._values(mask, edges, 'nears')}, and the data "
                "do not outweigh it, so the posterior has no mode and nothing has a standard error. Use priors=False "
                "for the MLE, or mcmc=True for the posterior.",
            )
        return self._finding(
            "no_finite_optimum",
            mask,
            f"The {self._subject} grows without limit as {self._values(mask, self.theta, 'nears')}, so it has no "
            "maximum and nothing has a standard error. This happens when a scale collapses onto data that are fitted "
            "exactly, or a threshold meets an observation. Bound or fix that parameter, give it a prior, or treat "
            "the data as rounded (interval censored).",
        )

    def _prior_is_the_spike(self, mask: np.ndarray) -> bool:
        """Whether the prior gains more than the likelihood as a masked parameter nears its bound, or else zero.

        Where a density goes as d ** -k at the distance d, its log has the gradient k / d, and k has no units.
        """
        density = self.target.density
        if not density.priors.terms:
            return False
        approach = nearest_edges(density, self.theta) - self.theta
        prior = density.priors.evaluate(self.theta, 1).gradient * approach
        likelihood = density.likelihood.evaluate(self.theta, 1).gradient * approach
        return bool((mask & (prior > np.fmax(likelihood, UNBOUNDED_GRADIENT))).any())

    def diverging(self) -> Finding:
        labels = self.target.problem.layout.labels
        bounds = self.target.full.bounds
        mask = self.diagnosis.diverging
        ends = self.diagnosis.limits(bounds.lower, bounds.upper)
        words = {np.inf: "+infinity", -np.inf: "-infinity"}
        ways = listing(f"{labels[j]} goes to {words.get(ends[j], f'{ends[j]:g}')}" for j in np.flatnonzero(mask))
        vanished = self.diagnosis.vanished
        also = f" Out there it no longer depends on {self._names(vanished)}." if vanished.any() else ""
        return self._finding(
            "no_finite_optimum",
            mask,
            f"The {self._subject} keeps rising as {ways}, so no finite estimate exists and the value shown is only "
            f"the last one tried.{also} {self._remedy(mask)}",
        )

    def on_boundary(self) -> Finding:
        mask, vanished = self.diagnosis.on_boundary, self.diagnosis.vanished
        is_cause = vanished.any() and not self.diagnosis.diverging.any()
        also = f"That leaves {self._names(vanished)} without a meaning. " if is_cause else ""
        return self._finding(
            "boundary",
            mask,
            f"The {self._subject} is highest on the edge of the parameter space, at {self._values(mask, self.theta)}. "
            f"{also}A standard error means nothing there, and the others are conditional on it. Use a profile "
            "interval, or fix it at the edge.",
        )

    def unidentified(self) -> Finding:
        mask = self.diagnosis.unidentified
        return self._finding(
            "not_identified",
            mask,
            f"The data cannot determine {self._names(mask)}: the {self._subject} is flat along a direction in "
            f"{'it' if mask.sum() == 1 else 'them'}, so the values shown are only one of many that fit equally "
            "well. Remove a redundant predictor or parameter, fix one with fixed=, or ask derived() for a "
            "combination that is determined.",
        )

    def non_regular(self) -> Finding:
        mask = self.diagnosis.non_regular
        if self.diagnosis.constrained:
            place = "where the support of the data ends"
        else:
            place = "at a kink or a step, or where it has no curvature"
        return self._finding(
            "non_regular",
            mask,
            f"The {self._subject} is highest {place}, at {self._values(mask, self.theta)}, so its curvature says "
            f"nothing about the uncertainty of {self._names(mask)}. Use the bootstrap or the posterior, or a smooth "
            "likelihood.",
        )

    def violated(self, violation: str) -> Finding:
        mask = self.diagnosis.non_regular
        return self._finding(
            "non_regular",
            mask,
            f"{violation} The estimates of {self._names(mask)} are not approximately normal there, so they have no "
            "standard errors. Use the bootstrap or the posterior.",
        )

    def multimodal(self, competitor: Competitor) -> Finding:
        gap = round(competitor.gap, 9)
        height = f"only {gap:.3g} lower on the log scale" if gap > 0 else "just as high"
        return self._finding(
            "multimodal",
            competitor.differs,
            f"The {self._subject} has another maximum, {height}, at "
            f"{self._values(competitor.differs, competitor.theta)}. The standard errors describe the best one alone. "
            "Look at the profile or the posterior.",
        )

    @property
    def _subject(self) -> str:
        return "posterior density" if self.target.estimator == "MAP" else "likelihood"

    def _finding(self, kind: Kind, mask: np.ndarray, message: str) -> Finding:
        return Finding(kind, self.target.problem.layout.names(mask), message)

    def _names(self, mask: np.ndarray) -> str:
        return listing(self.target.problem.layout.names(mask))

    def _values(self, mask: np.ndarray, theta: np.ndarray, verb: str = "=") -> str:
        return listing(f"{self.target.problem.layout.labels[j]} {verb} {theta[j]:.6g}" for j in np.flatnonzero(mask))

    def _remedy(self, mask: np.ndarray) -> str:
        """What to do about diverging parameters: use the limiting model, if it has a name."""
        problem = self.target.problem
        graphs = problem.structure.named
        columns = problem.layout.columns
        diverging = {graphs[name] for name in columns if mask[columns[name]].any()}
        observed = [graphs[name] for name in problem.structure.responses]
        for node in ancestors(observed, [graphs[name] for name in columns]):
            wrapper = unwrap(node) if node.owner else None
            rv = node if wrapper is None else wrapper.inner
            name = family_name(rv) if rv.owner else ""
            if name in _LIMITING_MODELS:
                arguments, remedy = _LIMITING_MODELS[name]
                if diverging <= set(ancestors(rv.owner.op.dist_params(rv.owner)[arguments])):
                    return remedy
        return _SEPARATION if any(not rv.dtype.startswith("float") for rv in observed) else _LIMITING_CASE
