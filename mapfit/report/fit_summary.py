"""What the summary of a fit says: its verdict, its concerns, its rows and its notes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mapfit import posterior
from mapfit.errors import listing
from mapfit.estimate.estimate import Estimate
from mapfit.inference.fit_statistics import likelihood_statistics
from mapfit.inference.intervals import interval_table
from mapfit.inference.quantities import estimated, quantities
from mapfit.predict.glm_statistics import formula_notes
from mapfit.report.frames import parameter_table
from mapfit.report.summary import Summary
from mapfit.target import Target

if TYPE_CHECKING:
    from mapfit.posterior.sample import PosteriorDraws

_STATISTIC_WORDS = {"llf": "log-likelihood", "aic": "AIC", "bic": "BIC"}
_CONCERN_WORDS = {"divergences": "divergences", "r_hat": "a high R-hat", "ess": "a low ESS"}


def summarize(
    fitted: Estimate,
    sample: PosteriorDraws | None,
    formula_statistics: Mapping[str, float],
    var_names: str | Sequence[str] | None,
    alpha: float,
) -> Summary:
    """The summary of an estimate and any draws, with the rows that `var_names` names, or else all the parameters."""
    table = parameter_table(fitted, alpha)
    if var_names is not None:
        names = [var_names] if isinstance(var_names, str) else var_names
        table = pd.concat([_named_rows(fitted, name, table, alpha) for name in names])
    verdict = _verdict(fitted)
    concerns = [f"{finding.kind}: {finding.message}" for finding in fitted.findings]
    notes = _estimate_notes(fitted) + formula_notes(fitted, formula_statistics)
    if sample is not None:
        troubles = posterior.concerns.concerns(sample)
        words = listing(_CONCERN_WORDS[kind] for kind in troubles)
        verdict += f" Posterior: sampled, with {words}." if troubles else " Posterior: sampled."
        concerns += [f"{kind}: {message}" for kind, message in troubles.items()]
        notes += _sample_notes(sample)
    return Summary(verdict, tuple(concerns), table, tuple(notes))


def _named_rows(fitted: Estimate, name: str, parameters: pd.DataFrame, alpha: float) -> pd.DataFrame:
    problem = fitted.target.problem
    if name in problem.structure.deterministics:
        return interval_table(estimated(quantities(fitted.target, name), fitted), alpha)
    return parameters.iloc[problem.layout.find(name, "var_names").ravel()]


def _verdict(fitted: Estimate) -> str:
    kind = "Posterior mode (MAP)" if fitted.target.estimator == "MAP" else "Maximum likelihood (MLE)"
    if not fitted.converged:
        return f"{kind}: no maximum was found."
    return f"{kind}: converged, with cautions." if fitted.findings else f"{kind}: converged."


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _estimate_notes(fitted: Estimate) -> list[str]:
    target, statistics = fitted.target, likelihood_statistics(fitted)
    figures = [
        f"{words} {statistics[key]:.3f}" for key, words in _STATISTIC_WORDS.items() if np.isfinite(statistics[key])
    ]
    lines = [", ".join([*figures, _counted(fitted.n_params, "free parameter")]), _rows_note(target)]
    if fitted.cluster is not None:
        lines.append(f"Standard errors: clustered, in {fitted.cluster.max() + 1:,} clusters")
    elif fitted.cov_type == "robust":
        lines.append("Standard errors: robust (HC0)")
    lines += target.full.notes
    if target.prior_names:
        lines.append(f"Priors or penalties move this estimate: {listing(target.prior_names)}. priors=False drops them.")
    if not target.free.all():
        lines.append(f"Fixed: {listing(target.problem.layout.names(~target.free))}")
    with np.errstate(all="ignore"):
        differenced = target.density.differenced_terms(fitted.theta)
    if differenced:
        lines.append(f"Part of {listing(differenced)} has no exact derivative, and was differenced numerically.")
    return lines


def _rows_note(target: Target) -> str:
    parts = []
    for name, term in target.full.rows.terms.items():
        part = f"one sum in {name}" if term.first is None else f"{term.count:,} in {name}"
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
    if sample.remote:
        lines.append(
            f"Strictly, the posterior is improper far out along {listing(sample.remote)}, where the prior is flat. "
            "The likelihood is too low on the way for a chain to get there, so the draws describe the main mode."
        )
    return lines
