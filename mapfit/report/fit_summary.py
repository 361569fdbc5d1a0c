"""The summary of a fit, or of a stored one: its verdict, its concerns, its rows and its notes."""

from collections.abc import Sequence

import pandas as pd

from mapfit.errors import listing, names_of
from mapfit.estimate.estimate import Estimate
from mapfit.inference.intervals import interval_table
from mapfit.inference.quantities import estimated, quantities
from mapfit.report.record import Record
from mapfit.report.summary import Summary

_ESTIMATOR_WORDS = {
    "MLE": "Maximum likelihood (MLE)",
    "REML": "Restricted maximum likelihood (REML)",
    "MAP": "Posterior mode (MAP)",
}
_CONCERN_WORDS = {
    "divergences": "divergences",
    "r_hat": "a high R-hat",
    "ess": "a low ESS",
    "multimodal": "a mode left out",
}


def summarize(
    record: Record, var_names: str | Sequence[str] | None, alpha: float, fitted: Estimate | None = None
) -> Summary:
    """The summary with the rows that `var_names` names, or else all the record's. Deterministics need `fitted`."""
    table = record.parameters.table(alpha)
    if var_names is not None:
        parts = [_named_rows(record, fitted, name, table, alpha) for name in names_of(var_names)]
        table = pd.concat(parts) if parts else table.iloc[:0]
    elif record.spreads is not None:
        table = pd.concat([table, record.spreads.table(alpha)])
    verdict = _verdict(record)
    concerns = [f"{finding.kind}: {finding.message}" for finding in record.findings]
    troubles = record.sampler_concerns
    if troubles is not None:
        words = listing(_CONCERN_WORDS.get(kind, kind) for kind in troubles)
        verdict += f" Posterior: sampled, with {words}." if troubles else " Posterior: sampled."
        concerns += [f"{kind}: {message}" for kind, message in troubles.items()]
    return Summary(verdict, tuple(dict.fromkeys(concerns)), table, record.notes, record.parameters, alpha)


def _named_rows(record: Record, fitted: Estimate | None, name: str, table: pd.DataFrame, alpha: float) -> pd.DataFrame:
    if fitted is None:
        return table.iloc[record.parameters.find(name, "var_names of a stored result, which has no Deterministics")]
    if name in fitted.target.problem.structure.deterministics:
        return interval_table(estimated(quantities(fitted.target, name), fitted), alpha)
    return table.iloc[record.parameters.find(name, "var_names")]


def _verdict(record: Record) -> str:
    kind = _ESTIMATOR_WORDS[record.estimator]
    if not record.converged:
        return f"{kind}: no maximum was found."
    return f"{kind}: converged, with cautions." if record.findings else f"{kind}: converged."
