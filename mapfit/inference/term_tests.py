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
from mapfit.inference.sandwich import warn_if_robust
from mapfit.inference.unrestricted import for_testing
from mapfit.target import Target

# A null direction's step is good to about this share of its size, so a smaller part of it is zero.
STEP_ROUNDING = 1e-6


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
    tests, untested, aliases = [], [], _aliases(fitted)
    for label, term in terms.items():
        test = _wald_test(fitted, term, aliases)
        if test is None:
            untested.append(label)
            test = pd.Series({"statistic": math.nan, "df": len(term.own), "p_value": math.nan})
        tests.append(test)
    if untested:
        remedy = "Use method='lr'." if fitted.cov_type == "observed" else "There may be too few clusters for so many."
        warn(
            f"There is no Wald test of {listing(untested)}: some combination of a term's coefficients, or of those of "
            f"a term that contains it, has no standard error. {remedy}"
        )
    return tests


def _aliases(fitted: Estimate) -> np.ndarray:
    """The steps (p, r) of the coefficients that change no row's linear predictor, as an empty cell leaves some.

    There are none if anything else is wrong with the coefficients that they move.
    """
    diagnosis, problem = fitted.diagnosis, fitted.target.problem
    steps = np.zeros((len(fitted.theta), len(diagnosis.rays)))
    if not diagnosis.unidentified.any() or diagnosis.non_regular.any() or fitted.unmeasured is not None:
        return steps
    assert problem.specification is not None
    found = np.column_stack([ray.step for ray in diagnosis.rays]) * diagnosis.unidentified[:, None]
    used = fitted.target.row_weights > 0
    for parameter in problem.specification.designs:
        positions = problem.layout.columns.get(suffixed("beta", parameter))
        if positions is None or diagnosis.diverging[positions].any():
            continue
        matrix = problem.data_of(suffixed("X", parameter))[used]
        moves = found[positions].reshape(matrix.shape[1], -1)
        changes = matrix @ moves
        if problem.specification.definition.has_cutpoints:  # which take up any shift of all the rows
            changes -= changes.mean(axis=0)
        if np.abs(changes).max() <= STEP_ROUNDING * (np.abs(matrix).max(axis=0) @ np.abs(moves)).max():
            steps[positions] = found[positions]
    return steps


def _estimable(rows: np.ndarray, aliases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `rows` (m, j) of m coefficients, after moving along the `aliases` (m, r) to set as many as can be to zero.

    It is Gaussian elimination, from the first row on. The mask (m,) is of those left, which the data determine.
    """
    sizes = np.abs(aliases).max(axis=1, initial=0)
    is_kept = np.ones(len(rows), bool)
    for i in np.flatnonzero(sizes):
        pivot = np.abs(aliases[i]).argmax()
        if abs(aliases[i, pivot]) > STEP_ROUNDING * sizes[i]:
            direction = aliases[:, pivot] / aliases[i, pivot]
            rows, aliases = rows - np.outer(direction, rows[i]), aliases - np.outer(direction, aliases[i])
            is_kept[i] = False
    return rows, is_kept


def _wald_test(fitted: Estimate, term: _Term, aliases: np.ndarray) -> pd.Series | None:
    """W(the term and those that contain it) less W(those that contain it), or None if the first does not exist.

    That is Wald's statistic for the part of the term's coefficients b that is uncorrelated with the others, c:

        r = b - Cov(b, c) Var(c)^-1 c

    Coefficients that have `aliases` count only by their estimable combinations.
    """
    positions = np.concatenate([term.containing, term.own])
    if not (fitted.has_se[positions] | aliases[positions].any(axis=1)).all():
        return None
    both, is_kept = _estimable(np.column_stack([fitted.theta, fitted.cov_factor])[positions], aliases[positions])
    both, count = both[is_kept], is_kept[: len(term.containing)].sum()
    if count == len(both):
        return pd.Series({"statistic": 0.0, "df": 0.0, "p_value": math.nan})
    std_errors = np.linalg.norm(both[:, 1:], axis=1)
    if not (std_errors > 0).all():
        return None
    both /= std_errors[:, None]
    cov_factor = both[:, 1:]
    if np.linalg.matrix_rank(cov_factor, tol=REDUNDANT) < len(both):
        return None
    slopes = np.linalg.lstsq(cov_factor[:count].T, cov_factor[count:].T)[0].T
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
