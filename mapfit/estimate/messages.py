"""The words of each finding: its cause, its parameters, and what to do."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from pytensor.graph.traversal import ancestors

from mapfit.compat.pymc import family_name
from mapfit.errors import Finding, Kind, listing
from mapfit.target import Target

# By distribution: the arguments that can run off, and the simpler model that it then approaches.
_LIMITS: Mapping[str, tuple[slice, str]] = {
    "negative_binomial": (slice(0, 1), "The counts are no more dispersed than a Poisson's: use a Poisson."),
    "t": (slice(0, 1), "The tails are no heavier than a Normal's: use a Normal."),
    "beta_binomial": (slice(1, 3), "The counts are no more dispersed than a Binomial's: use a Binomial."),
}
_SEPARATION = (
    "With a binary or count response this is usually separation: the predictors tell some rows' responses exactly. "
    "Drop or merge those predictors, add a prior or a penalty such as Firth's, or report a one-sided profile limit."
)
# A climb into a spike goes on until floating point ends, where even a weak one has a log density above this.
PRIOR_SPIKE = 10.0
_LIMITING_CASE = "The data favour a limiting case of the model, as under separation: fit that one, or add a prior."


@dataclass(frozen=True)
class Messages:
    """Makes the findings about an estimate `theta`. Each takes a mask of the parameters it names."""

    target: Target
    theta: np.ndarray

    def not_converged(self, named: np.ndarray, iterations: int) -> Finding:
        return self._finding(
            "not_converged",
            named,
            f"No maximum of the {self._subject} in {self._names(named)} was reached after {iterations} iterations, "
            "so the values shown are not estimates. Give initvals= nearer the answer, raise "
            "options={'maxiter': ...}, or simplify the model.",
        )

    def unbounded(self, named: np.ndarray) -> Finding:
        problem = self.target.problem
        culprits = {name for name, columns in problem.layout.columns.items() if named[columns].any()}
        if effects := [p.name for p in problem.parameters if culprits.intersection(p.parents)]:
            return self._finding(
                "no_finite_optimum",
                named,
                f"The {self._subject} grows without limit as {self._names(named)} shrinks the spread of "
                f"{listing(effects)} to nothing, so it has no maximum and nothing has a standard error. This is usual "
                f"for the joint mode of a hierarchical model. Use mapfit.fit with random={effects!r} to integrate the "
                "effects out, or sample with mcmc=True.",
            )
        priors = self.target.density.only("prior", "penalty")
        if priors.terms and priors.evaluate(self.theta, 0).value > PRIOR_SPIKE:
            return self._finding(
                "no_finite_optimum",
                named,
                f"The prior's density grows without limit as {self._values(named, self.theta, 'nears')}, and the data "
                "do not outweigh it, so the posterior has no mode and nothing has a standard error. Use priors=False "
                "for the MLE, or mcmc=True for the posterior.",
            )
        return self._finding(
            "no_finite_optimum",
            named,
            f"The {self._subject} grows without limit as {self._values(named, self.theta, 'nears')}, so it has no "
            "maximum and nothing has a standard error. This happens when a scale collapses onto data that are fitted "
            "exactly, or a threshold meets an observation. Bound or fix that parameter, give it a prior, or treat "
            "the data as rounded (interval censored).",
        )

    def runaway(self, named: np.ndarray, heading: np.ndarray, loose: np.ndarray) -> Finding:
        labels, bounds = self.target.problem.layout.labels, self.target.full.bounds
        ends = np.where(heading > 0, bounds.upper, bounds.lower)
        words = {np.inf: "+infinity", -np.inf: "-infinity"}
        ways = listing(f"{labels[j]} goes to {words.get(ends[j], f'{ends[j]:g}')}" for j in np.flatnonzero(named))
        also = f" Out there it no longer depends on {self._names(loose)}." if loose.any() else ""
        return self._finding(
            "no_finite_optimum",
            named,
            f"The {self._subject} keeps rising as {ways}, so no finite estimate exists and the value shown is only "
            f"the last one tried.{also} {self._remedy(named)}",
        )

    def boundary(self, named: np.ndarray) -> Finding:
        return self._finding(
            "boundary",
            named,
            f"The {self._subject} is highest on the edge of the parameter space, at {self._values(named, self.theta)}. "
            "A standard error means nothing there, and the others are conditional on it. Use a profile interval, "
            "or fix it at the edge.",
        )

    def flat(self, named: np.ndarray) -> Finding:
        return self._finding(
            "not_identified",
            named,
            f"The data cannot determine {self._names(named)}: the {self._subject} is flat along a direction in "
            f"{'it' if named.sum() == 1 else 'them'}, so the values shown are only one of many that fit equally "
            "well. Remove a redundant predictor or parameter, fix one with fixed=, or ask derived() for a "
            "combination that is determined.",
        )

    def non_regular(self, named: np.ndarray, constrained: bool) -> Finding:
        place = (
            "where the support of the data ends" if constrained else "at a kink or a step, or where it has no curvature"
        )
        return self._finding(
            "non_regular",
            named,
            f"The {self._subject} is highest {place}, at {self._values(named, self.theta)}, so its curvature says "
            f"nothing about the uncertainty of {self._names(named)}. Use the bootstrap or the posterior, or a smooth "
            "likelihood.",
        )

    def multimodal(self, named: np.ndarray, rival: np.ndarray, gap: float) -> Finding:
        return self._finding(
            "multimodal",
            named,
            f"The {self._subject} has another maximum, only {max(round(gap, 9), 0):.3g} lower on the log scale, at "
            f"{self._values(named, rival)}. The standard errors describe the best one alone. Look at the profile or "
            "the posterior.",
        )

    @property
    def _subject(self) -> str:
        return "posterior density" if self.target.estimator == "MAP" else "likelihood"

    def _finding(self, kind: Kind, named: np.ndarray, message: str) -> Finding:
        return Finding(kind, self.target.problem.layout.names(named), message)

    def _names(self, named: np.ndarray) -> str:
        return listing(self.target.problem.layout.names(named))

    def _values(self, named: np.ndarray, theta: np.ndarray, verb: str = "=") -> str:
        return listing(f"{self.target.problem.layout.labels[j]} {verb} {theta[j]:.6g}" for j in np.flatnonzero(named))

    def _remedy(self, named: np.ndarray) -> str:
        problem = self.target.problem
        graphs, columns = problem.structure.named, problem.layout.columns
        running = {graphs[name] for name in columns if named[columns[name]].any()}
        observed = [graphs[name] for name in problem.structure.responses]
        for rv in ancestors(observed, [graphs[name] for name in columns]):
            if rv.owner and (limit := _LIMITS.get(family_name(rv))):
                arguments, remedy = limit
                if running <= set(ancestors(rv.owner.op.dist_params(rv.owner)[arguments])):
                    return remedy
        return _SEPARATION if any(not rv.dtype.startswith("float") for rv in observed) else _LIMITING_CASE
