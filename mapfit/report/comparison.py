"""The table of `Fit.compare`, which shows itself with sentences that say what to see in it."""

from functools import partial
from typing import Any, ClassVar

import pandas as pd

from mapfit.errors import Finding, check_alpha, listing
from mapfit.estimate.estimate import Estimate
from mapfit.inference.quantities import parameters, parameters_and_derived
from mapfit.posterior.comparison import Compared, compare, maximum
from mapfit.posterior.concerns import concerns
from mapfit.predict.tangent_model import check_fit
from mapfit.report.progress import progress
from mapfit.report.sampling import DrawSource
from mapfit.report.summary import Summary

_ESTIMATORS = {"wald": "the MLE", "map": "the MAP", "posterior": "the posterior"}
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
_WHY_NONE = {"boundary": "the maximum is on a boundary or is not regular, so its curvature gives no standard error"}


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


def comparison(
    fitted: Estimate, params: Any, derived: Any, alpha: float, draws: DrawSource, progressbar: bool, rstar: bool
) -> Comparison:
    """The table of `Fit.compare`, whose arguments these are."""
    subject = partial(parameters_and_derived, parameters(fitted.target, params).labels, derived)
    # A bad argument is refused before any sampling.
    check_alpha(alpha)
    subject(fitted.target)
    if rstar:
        check_fit(maximum(fitted, priors=False))
    drawn = draws()
    if isinstance(drawn, Finding):
        sample, troubles = None, [f"{drawn.kind}: {drawn.message}"]
    else:
        sample = drawn
        troubles = [f"{kind}: {message}" for kind, message in concerns(drawn).items()]
    with progress("Profiling", progressbar) as advance:
        compared = compare(fitted, sample, subject, alpha, advance, rstar)
    table = Comparison(compared.table)
    estimators = _ESTIMATORS if compared.mle.restricted is None else _ESTIMATORS | {"wald": "the REML estimate"}
    kinds = [words for method, words in estimators.items() if method in table.index.unique("method")]
    table.heading = f"{100 * (1 - alpha):g}% limits for {listing(kinds)}."
    findings = [f"MLE, {f.kind}: {f.message}" for f in compared.mle.findings if f.kind != "improper_posterior"]
    table.concerns = (*findings, *troubles)
    table.remarks = () if sample is None else tuple(_remarks(compared))
    return table


def _remarks(compared: Compared) -> list[str]:
    wald = compared.table.xs("wald", level="method")
    without_limits = set(wald.index[wald["lower"].isna()])
    lines = []
    for reason, why in _WHY.items():
        labels = [label for label, given in compared.reasons.items() if given == reason]
        differing = listing(label for label in labels if label not in without_limits)
        undefined = listing(label for label in labels if label in without_limits)
        if differing:
            lines.append(
                f"For {differing} the posterior and Wald limits differ by more than Monte Carlo error. "
                f"Likely reason: {why}."
            )
        if undefined:
            lines.append(f"For {undefined} there are no Wald limits. Likely reason: {_WHY_NONE.get(reason, why)}.")
    if len(compared.reasons) < len(compared.table.index.unique("label")):
        opening = "Elsewhere the" if lines else "The"
        lines.append(f"{opening} posterior and Wald limits agree to within Monte Carlo error.")
    return [*lines, "The posterior row has the mean, the standard deviation and equal-tailed limits."]
