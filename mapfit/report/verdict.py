"""The sentences of a summary."""

import numpy as np

from mapfit.errors import listing
from mapfit.estimate.estimate import Estimate


def verdict(estimate: Estimate) -> str:
    kind = "Posterior mode (MAP)" if estimate.target.estimator == "MAP" else "Maximum likelihood (MLE)"
    if not estimate.converged:
        return f"{kind}: no maximum was found."
    return f"{kind}: converged{', with cautions' if estimate.findings else ''}."


def concerns(estimate: Estimate) -> list[str]:
    return [f"{finding.kind}: {finding.message}" for finding in estimate.findings]


def notes(estimate: Estimate, statistics: dict[str, float]) -> list[str]:
    target, names = estimate.target, {"llf": "log-likelihood", "aic": "AIC", "bic": "BIC"}
    figures = [f"{words} {statistics[name]:.3f}" for name, words in names.items() if np.isfinite(statistics[name])]
    lines = [", ".join([*figures, f"{estimate.n_params} free parameter{'s' * (estimate.n_params != 1)}"])]
    terms = []
    for name, term in target.full.rows.terms.items():
        left_out = term.length - term.count
        count = "one sum" if term.first is None else f"{term.count:,}"
        terms.append(f"{count} in {name}" + (f" ({left_out:,} left out for a missing response)" if left_out else ""))
    lines.append(f"Rows: {'; '.join(terms)}")
    if estimate.cluster is not None:
        lines.append(f"Standard errors: clustered, in {estimate.cluster.max() + 1:,} clusters")
    elif estimate.cov_type == "robust":
        lines.append("Standard errors: robust (HC0)")
    lines += target.full.notes
    if target.prior_names:
        lines.append(f"Priors or penalties move this estimate: {listing(target.prior_names)}. priors=False drops them.")
    if not (free := target.free).all():
        lines.append(f"Fixed: {listing(target.problem.layout.names(~free))}")
    with np.errstate(all="ignore"):
        differenced = target.density.differenced_terms(estimate.theta)
    if differenced:
        lines.append(f"Part of {listing(differenced)} has no exact derivative, and was differenced numerically.")
    return lines
