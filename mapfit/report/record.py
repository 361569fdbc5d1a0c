"""The record of a fit: all that its summary shows, with no model. It is what is stored, and what `load` reads.

A feature that adds a line to the notes, a finding or a statistic needs nothing more to be stored. One that changes the
table adds a field to `ParameterEstimates`, with a default for the files that were written without it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mapfit import posterior
from mapfit.errors import Finding, listing
from mapfit.estimate.estimate import Estimate
from mapfit.inference.fit_statistics import likelihood_statistics
from mapfit.inference.satterthwaite import has_t_tests
from mapfit.marginal.discrete import summation_notes
from mapfit.predict.design import design_moments
from mapfit.predict.glm_statistics import formula_notes
from mapfit.report.covariances import spreads_of_factors
from mapfit.report.frames import ParameterEstimates, parameter_estimates
from mapfit.target import Target

if TYPE_CHECKING:
    from mapfit.posterior.sample import PosteriorDraws

_STATISTIC_WORDS = {"llf": "log-likelihood", "aic": "AIC", "bic": "BIC"}


@dataclass(frozen=True, eq=False)
class Record:
    """`sampler_concerns` has a message for each kind of trouble in the draws, and is None if none were judged.

    `design` has the `design_moments` of a REML fit, and is None for any other. `spreads` has the standard
    deviations and correlations of any packed Cholesky factors, which the summary shows below the parameters.
    """

    parameters: ParameterEstimates
    estimator: str
    converged: bool
    cov_type: str
    findings: tuple[Finding, ...]
    statistics: Mapping[str, float]
    notes: tuple[str, ...]
    sampler_concerns: Mapping[str, str] | None = None
    design: np.ndarray | None = None
    spreads: ParameterEstimates | None = None


def record_of(
    fitted: Estimate, sample: PosteriorDraws | None = None, formula_statistics: Mapping[str, float] | None = None
) -> Record:
    """The record of an estimate, with any draws, and with a formula's statistics and notes if those are given."""
    statistics, notes = likelihood_statistics(fitted), _estimate_notes(fitted)
    if formula_statistics is not None:
        statistics |= formula_statistics
        notes += formula_notes(fitted, formula_statistics)
    concerns = None
    if sample is not None:
        concerns = {str(kind): message for kind, message in posterior.concerns.concerns(sample).items()}
        notes += _sample_notes(sample)
    return Record(
        parameter_estimates(fitted),
        fitted.target.estimator,
        fitted.converged,
        fitted.cov_type,
        fitted.findings,
        statistics,
        tuple(notes),
        concerns,
        design_moments(fitted.target),
        spreads_of_factors(fitted),
    )


def statistics_note(statistics: Mapping[str, float]) -> str:
    """The line that gives the log-likelihood, the information criteria and the number of parameters."""
    figures = [
        f"{words} {statistics[key]:.3f}" for key, words in _STATISTIC_WORDS.items() if np.isfinite(statistics[key])
    ]
    return ", ".join([*figures, _counted(int(statistics["n_params"]), "free parameter")])


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _estimate_notes(fitted: Estimate) -> list[str]:
    target = fitted.target
    lines = [statistics_note(likelihood_statistics(fitted)), _rows_note(target)]
    if target.problem.weights is not None:
        lines.append(_weights_note(target))
    if fitted.cov_type != "observed":
        lines.append(f"Standard errors: {fitted.cov_kind.description}")
    if fitted.restricted is not None:
        names = target.problem.layout.variables(target.integrated)
        lines.append(f"REML integrates out {listing(names)}, so llf, AIC and BIC compare only fits of one design.")
        if has_t_tests(fitted):
            lines.append("z is Student's t, with Satterthwaite's degrees of freedom in df.")
    lines += target.full.notes
    if fitted.llf_gap:
        lines.append(f"A better integral would add about {fitted.llf_gap:.2g} to llf. Allow for that in comparing AIC.")
    lines += summation_notes(target.problem)
    if target.prior_names:
        lines.append(f"Priors or penalties move this estimate: {listing(target.prior_names)}. priors=False drops them.")
    if not target.free.all():
        lines.append(f"Fixed: {listing(target.problem.layout.names(~target.free))}")
    with np.errstate(all="ignore"):
        differenced = target.density.differenced_terms(fitted.theta)
    if differenced:
        lines.append(f"Part of {listing(differenced)} has no exact derivative, and was differenced numerically.")
    return lines


def _weights_note(target: Target) -> str:
    problem = target.problem
    columns = {} if problem.specification is None else problem.specification.row_columns
    column = columns.get("sampling_weights" if problem.has_sampling_weights else "weights")
    source = "" if column is None else f" in {column!r}"
    if problem.has_sampling_weights:
        return f"Weights: sampling weights{source}, scaled to a mean of 1, so the log-likelihood is a pseudo-likelihood"
    return f"Weights: frequencies{source}, which add up to {target.row_weights.sum():,.10g}"


def _rows_note(target: Target) -> str:
    parts = []
    for name, term in target.full.rows.terms.items():
        part = f"one sum in {name}" if term.first is None else f"{term.count:,} in {name}"
        if np.max(term.observations) > 1:
            part += f", of {'up to ' * bool(np.ptp(term.observations))}{np.max(term.observations):,} observations"
        if term.count != term.length:
            part += f" ({term.length - term.count:,} left out for a missing response)"
        parts.append(part)
    return f"Rows: {'; '.join(parts)}"


def _sample_notes(sample: PosteriorDraws) -> list[str]:
    chains = sample.chains
    count, draws = chains.theta.shape[:2]
    line = f"Posterior: {_counted(count, 'chain')} of {draws:,} draws"
    if np.isfinite(chains.ess + chains.rhat).any():
        line += f", ESS at least {np.nanmin(chains.ess):,.0f}, R-hat at most {np.nanmax(chains.rhat):.3f}"
    lines = [f"{line}. compare() sets it beside this table."]
    if chains.constrained.any():
        times = _counted(int(chains.constrained.sum()), "time")
        lines.append(f"The sampler turned back at the edge of the support {times}. ArviZ counts those as divergences.")
    if sample.modes > 1:
        lines.append(
            f"The posterior has {sample.modes} separate modes, and each has its share of the draws. "
            "A mean may lie between them, so look at a histogram."
        )
    if sample.remote:
        lines.append(
            f"Strictly, the posterior is improper far out along {listing(sample.remote)}, where the prior is flat. "
            "The likelihood is too low on the way for a chain to get there, so the draws describe the main mode."
        )
    return lines
