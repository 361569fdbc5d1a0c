"""Checks that the tests of estimates and findings share."""

import warnings

import numpy as np
from numpy.testing import assert_allclose

import mapfit


def fitted(expected=None, allow=(), **keywords):
    """Fit the enclosing model. `expected` maps each kind of finding to its labels, or to None for any."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = mapfit.fit(progressbar=False, **keywords)
    found, expected = {finding.kind: set(finding.parameters) for finding in fit.diagnostics}, expected or {}
    required = {kind: names for kind, names in found.items() if kind not in allow}
    assert required == {kind: found.get(kind) if names is None else set(names) for kind, names in expected.items()}
    assert [str(warning.message) for warning in caught] == [finding.message for finding in fit.diagnostics]
    assert fit.converged == (not {"not_converged", "no_finite_optimum"} & set(found))
    for kind in set(found) - {"multimodal"}:
        assert fit.bse[list(found[kind])].isna().all()
    return fit


def assert_agrees(fit, labels, estimates, errors, rtol=1e-6):
    """Estimates to `rtol` of the larger of themselves and their errors, and errors to `rtol`."""
    labels, scale = list(fit.params.index if labels is None else labels), np.maximum(np.abs(estimates), errors)
    assert_allclose(fit.params[labels] / scale, estimates / scale, rtol=0, atol=rtol)
    assert_allclose(fit.bse[labels], errors, rtol=rtol)


def elements(name, positions):
    return [f"{name}[{position}]" for position in positions]


def design(random, rows, columns):
    """An intercept and standard normal predictors."""
    return np.column_stack([np.ones(rows), random.normal(size=(rows, columns - 1))])


def least_squares(X, y):
    """The Normal regression's coefficients and then sigma, and their errors."""
    q, r = np.linalg.qr(X)
    coefficients = np.linalg.solve(r, q.T @ y)
    sigma = np.sqrt(np.mean((y - X @ coefficients) ** 2))
    errors = sigma * np.linalg.norm(np.linalg.inv(r), axis=1)
    return np.append(coefficients, sigma), np.append(errors, sigma / np.sqrt(2 * len(y)))
