"""Runs the sampler for a user: with a progress bar, and with warnings of what went wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from mapfit.errors import Finding
from mapfit.estimate.estimate import Estimate
from mapfit.posterior.concerns import warn_of_trouble
from mapfit.posterior.draws import check_pointwise
from mapfit.posterior.nuts import Settings
from mapfit.posterior.sample import PosteriorDraws, sample
from mapfit.report.progress import progress

# Gives a fit's draws, sampling if it has none, or why there are none. It is called once the arguments are checked.
type DrawSource = Callable[[], PosteriorDraws | Finding]


def sampled(
    fitted: Estimate, settings: Settings, seed: Any, progressbar: bool
) -> tuple[Estimate, PosteriorDraws | None]:
    """The estimate and its posterior's draws. If that is improper there are none. The estimate gains any finding."""
    drawn = _run(fitted, settings, seed, progressbar)
    if isinstance(drawn, Finding):
        return _with_finding(fitted, drawn), None
    if drawn.finding:
        fitted = _with_finding(fitted, drawn.finding)
    return fitted, drawn


def _with_finding(fitted: Estimate, finding: Finding) -> Estimate:
    return replace(fitted, findings=tuple(dict.fromkeys([*fitted.findings, finding])))


def default_draws(fitted: Estimate, progressbar: bool) -> PosteriorDraws | Finding:
    """A run with the default settings and a fixed seed, or the finding that the posterior is improper."""
    for finding in fitted.findings:
        if finding.kind == "improper_posterior":
            return finding
    return _run(fitted, Settings(), 0, progressbar)


def _run(fitted: Estimate, settings: Settings, seed: Any, progressbar: bool) -> PosteriorDraws | Finding:
    if settings.log_likelihood:
        check_pointwise(fitted.target)
    drawn = sample(fitted, settings, seed, partial(_bar, progressbar))
    warn_of_trouble(drawn)
    return drawn


@contextmanager
def _bar(show: bool, total: int) -> Iterator[Callable[[int], None]]:
    with progress("Sampling", show, total) as advance:
        yield lambda steps: advance(steps=steps)
