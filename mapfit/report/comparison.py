"""The table of `Fit.compare`, which shows itself with sentences that say what to see in it."""

from typing import Any, ClassVar

import pandas as pd

from mapfit.errors import listing
from mapfit.posterior.comparison import Compared
from mapfit.report.summary import Summary

_WHY = {
    "no_mle": "the data alone give no ordinary estimate, so the posterior leans on the prior",
    "prior": "the prior moves the estimate or narrows it, as the map row shows",
    "boundary": "a boundary is near, which the Wald interval ignores and the profile and the posterior respect",
    "robust": "the Wald limits use robust errors, while the posterior trusts the model",
    "skew": "the likelihood or the posterior is skewed, and a Wald interval is always symmetric",
    "shift": "the posterior averages over the other parameters, where the MLE and its profile maximise over them",
    "wider": "the posterior is wider, as it averages over the other parameters and has heavier tails than a normal",
    "narrower": "the posterior is narrower, as it falls off faster than the curvature at the maximum suggests",
}


class Comparison(pd.DataFrame):
    """A DataFrame by label and method. `remarks` are the sentences shown with it. A part of it is a plain DataFrame."""

    _metadata: ClassVar[list[str]] = ["heading", "concerns", "remarks"]
    heading: str
    concerns: tuple[str, ...]
    remarks: tuple[str, ...]

    def _summary(self) -> Summary:
        return Summary(self.heading, self.concerns, pd.DataFrame(self), self.remarks)

    def __repr__(self) -> str:
        return repr(self._summary())

    def _repr_html_(self) -> Any:
        return self._summary()._repr_html_()


def comparison(compared: Compared, alpha: float, concerns: list[str]) -> Comparison:
    """`concerns` are about the posterior."""
    table = Comparison(compared.table)
    methods = table.index.unique("method")
    kinds = ["the MLE", *["the MAP"] * ("map" in methods), *["the posterior"] * ("posterior" in methods)]
    table.heading = f"{100 * (1 - alpha):g}% limits for {listing(kinds)}."
    findings = [f"MLE, {f.kind}: {f.message}" for f in compared.mle.findings if f.kind != "improper_posterior"]
    table.concerns = (*findings, *concerns)
    table.remarks = tuple(_remarks(compared)) if "posterior" in methods else ()
    return table


def _remarks(compared: Compared) -> list[str]:
    lines = [
        f"For {listing(labels)} the posterior and Wald limits differ by more than Monte Carlo error. "
        f"Likely reason: {why}."
        for reason, why in _WHY.items()
        if (labels := [label for label, given in compared.reasons.items() if given == reason])
    ]
    if len(compared.reasons) < len(compared.table.index.unique("label")):
        lines.append(
            f"{'Elsewhere the' if lines else 'The'} posterior and Wald limits agree to within Monte Carlo error."
        )
    return [*lines, "The posterior row has the mean, the standard deviation and equal-tailed limits."]
