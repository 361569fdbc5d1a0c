"""Tests of a formula's terms, each after all the terms that do not contain it (type II)."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from mapfit.errors import ModelError, check_method, listing, warn
from mapfit.estimate.covariance_kind import OBSERVED
from mapfit.estimate.estimate import Estimate
from mapfit.estimate.reestimate import reestimate, warm_start
from mapfit.formula.specification import suffixed
from mapfit.inference.hypotheses import REDUNDANT, lr_test, require_mle, wald_statistic
from mapfit.inference.profile import warn_if_robust
from mapfit.inference.unrestricted import for_testing
from mapfit.target import Target


class _Term(NamedTuple):
    """The positions of a term's free coefficients, and those of the terms that contain it."""

    own: np.ndarray
    containing: np.ndarray


@np.errstate(all="ignore")
def term_tests(fitted: Estimate, method: str) -> pd.DataFrame:
    """The table of ``statistic, df, p_value`` by term. See `Fit.term_tests`."""
    check_method(method, ("wald", "lr"))
    terms = _terms(fitted.target)
    require_mle(fitted, "term_tests")
    tests = _wald_tests(fitted, terms) if method == "wald" else _lr_tests(fitted, terms)
    return pd.DataFrame(tests, pd.Index(terms, name="term"))


def _terms(target: Target) -> dict[str, _Term]:
    """The terms that have a free coefficient, by label. Those of another parameter's formula are like ``psi ~ x``."""
    specification, layout = target.problem.specification, target.problem.layout
    if specification is None:
        raise ModelError(
            "term_tests needs the terms of a formula, so build the model with mapfit.regression. In any other model, "
            "give a term's coefficients to wald_test or lr_test."
        )
    found = {}
    for parameter in specification.designs:
        terms = specification.terms(parameter)
        if not terms:
            continue
        coefficients = layout.columns[suffixed("beta", parameter)]
        free = {}
        for term in terms:
            positions = coefficients[term.columns].ravel()
            free[term.label] = positions[target.free[positions]]
        for term in terms:
            containing = [free[other.label] for other in terms if term.factors < other.factors]
            if len(free[term.label]):
                label = f"{parameter} ~ {term.label}" if parameter else term.label
                found[label] = _Term(free[term.label], np.concatenate([np.zeros(0, int), *containing]))
    if not found:
        raise ModelError("The formula has no term with a free coefficient, other than the intercept, to test.")
    return found


def _wald_tests(fitted: Estimate, terms: dict[str, _Term]) -> list[pd.Series]:
    """Each term's test. One that the covariance cannot give is NaN, with a warning."""
    tests, untested = [], []
    for label, term in terms.items():
        test = _wald_test(fitted, term)
        if test is None:
            untested.append(label)
            test = pd.Series({"statistic": math.nan, "df": len(term.own), "p_value": math.nan})
        tests.append(test)
    if untested:
        remedy = "Use method='lr'." if fitted.cov_type == "observed" else "There may be too few clusters for so many."
        warn(
            f"{listing(untested)} has no Wald test: some combination of its coefficients, or of those of a term that "
            f"contains it, has no standard error. {remedy}"
        )
    return tests


def _wald_test(fitted: Estimate, term: _Term) -> pd.Series | None:
    """W(the term and those that contain it) less W(those that contain it), or None if the first does not exist.

    That is Wald's statistic for the part of the term's coefficients b that is uncorrelated with the others, c:

        r = b - Cov(b, c) Var(c)^-1 c
    """
    positions = np.concatenate([term.containing, term.own])
    std_errors = fitted.std_errors[positions]
    if not (std_errors > 0).all():
        return None
    values, cov_factor = fitted.theta[positions] / std_errors, fitted.cov_factor[positions] / std_errors[:, None]
    if np.linalg.matrix_rank(cov_factor, tol=REDUNDANT) < len(positions):
        return None
    count = len(term.containing)
    slopes = np.linalg.lstsq(cov_factor[:count].T, cov_factor[count:].T)[0].T
    both = np.column_stack([values, cov_factor])
    residual = (both[count:] - slopes @ both[:count]) * std_errors[count:, None]
    return wald_statistic(fitted, residual[:, 0], residual[:, 1:])


def _lr_tests(fitted: Estimate, terms: dict[str, _Term]) -> list[pd.Series]:
    """Each term's `lr_test`, within the model that lacks the terms that contain it."""
    subject = "term_tests(method='lr')"
    warn_if_robust(fitted, subject)
    layout = fitted.target.problem.layout
    tested = np.zeros(layout.size, bool)
    tested[np.concatenate([term.own for term in terms.values()])] = True
    full = replace(for_testing(fitted, tested, subject), cov_kind=OBSERVED)
    tests = []
    for term in terms.values():
        larger = full
        if len(term.containing):
            zeros = np.full(layout.size, np.nan)
            zeros[term.containing] = 0.0
            larger = reestimate(full.target.restricted(zeros), warm_start(full))
        tests.append(lr_test(larger, dict.fromkeys(layout.names(term.own), 0.0)))
    return tests
