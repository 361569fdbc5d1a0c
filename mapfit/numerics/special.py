"""Special functions on arrays, in forms that are fast and keep their digits in the tails."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial
from scipy import special

# An array or a NumPy scalar. NumPy's annotations cannot follow arithmetic that must work on both.
type Values = Any

# The distance between a normal's quartiles, in standard deviations.
NORMAL_IQR = 1.35
# Above this, six terms of Stirling's series give every digit of log-gamma and its derivatives.
STIRLING_FROM = 12.0
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
# From this many elements, a method that makes more calls to do less work on each is the faster.
LONG_ARRAY = 256
# Above this probability, its logarithm is taken from its complement, which has more digits.
NEAR_ONE = 0.9


def sigmoid(x: Values) -> Values:
    """1 / (1 + exp(-x))."""
    return 1.0 / (1.0 + np.exp(-x))


def softplus(x: Values) -> Values:
    """log(1 + exp(x)), without overflow."""
    return np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x)))


def log_one_minus_exp(x: Values) -> Values:
    """log(1 - exp(x)) for x <= 0, by log1p or expm1 on either side of -log 2 (Mächler 2012)."""
    return np.where(x < -math.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def odds(log_p: Values) -> Values:
    """p / (1 - p), from log p."""
    return 1.0 / np.expm1(0.0 - log_p)


def log_sum_exp(*terms: Values) -> Values:
    """log(sum(exp(term))), elementwise over arrays that broadcast together, without overflow."""
    top = reduce(np.maximum, terms)
    if len(terms) == 2:
        # The gap between equal infinities is NaN, which fmin turns into 0.
        return top + np.log1p(np.exp(np.fmin(np.minimum(*terms) - top, 0.0)))
    top = np.where(np.isinf(top), 0.0, top)
    return np.log(sum(np.exp(term - top) for term in terms)) + top


def mills(x: Values) -> Values:
    """The normal density over the normal distribution function."""
    return math.sqrt(2 / math.pi) / special.erfcx(-x / math.sqrt(2))


def _log_probability(probability: Callable, complement: Callable) -> Callable:
    """The logarithm of a function that gives a probability, given another that gives one minus it."""

    def log_probability(*args: Values) -> Values:
        p = np.asarray(probability(*args))
        result = np.asarray(np.log(p))
        large = p > NEAR_ONE
        if large.any():
            result[large] = np.log1p(-complement(*(np.broadcast_to(a, p.shape)[large] for a in args)))
        return result

    return log_probability


log_gammainc = _log_probability(special.gammainc, special.gammaincc)
log_gammaincc = _log_probability(special.gammaincc, special.gammainc)
log_betainc = _log_probability(special.betainc, lambda a, b, x: special.betainc(b, a, 1.0 - x))


def _stirling_tail(order: int, x: Values) -> Values:
    """The `order`-th derivative of gammaln(x) - (x - 1/2) log x + x - log(2 pi) / 2, for large x."""
    inverse = 1.0 / x
    square = inverse * inverse
    total = 0.0
    for k in range(len(_BERNOULLI), 0, -1):
        rising = math.prod(range(2 * k - 1, 2 * k - 1 + order))
        total = total * square + _BERNOULLI[k - 1] / (2 * k * (2 * k - 1)) * rising
    return (-1) ** order * total * inverse ** (order + 1)


def log_gamma(order: int, x: Values) -> Values:
    """The `order`-th derivative of gammaln."""
    if order < 2:
        return (special.gammaln, special.psi)[order](x)
    far_left = np.less(x, -1.0)
    if not far_left.any():
        return _polygamma(order, x)
    # SciPy's zeta takes a step for each unit below zero. Reflect: gamma(x) gamma(1 - x) = pi / sin(pi x).
    value = _polygamma(order, np.where(far_left, 1.0 - x, x))
    reflected = -_log_sine(order, np.where(far_left, x, 0.5)) - (-1) ** order * value
    return np.where(far_left, reflected, value)


def _log_sine(order: int, x: Values) -> Values:
    """The `order`-th derivative of log |sin(pi x)|, which is a polynomial in c = cot(pi x), as c' = -pi (1 + c^2)."""
    polynomial = Polynomial([0.0, math.pi])
    for _ in range(order - 1):
        polynomial = polynomial.deriv() * Polynomial([-math.pi, 0.0, -math.pi])
    cotangent = 1.0 / np.tan(math.pi * (x - np.floor(x)))
    total = float(polynomial.coef[-1])
    for coefficient in polynomial.coef[-2::-1].tolist():
        total = total * cotangent + coefficient
    return total


def _polygamma(order: int, x: Values) -> Values:
    """The `order`-th derivative of gammaln, from the second, for x >= -1."""
    if order > 3 or np.size(x) < LONG_ARRAY:
        return (-1) ** order * math.factorial(order - 1) * special.zeta(order, x)
    # SciPy's zeta takes five times as long as the recurrence up to Stirling's series.
    total = 0.0
    for _ in range(int(STIRLING_FROM)):
        total = total + (1.0 / (x * x) if order == 2 else -2.0 / (x * x * x))
        x = x + 1.0
    leading = (1.0 + 0.5 / x) / x if order == 2 else -(1.0 + 1.0 / x) / (x * x)
    return total + leading + _stirling_tail(order, x)


def log_rising(order: int, x: Values, step: Values) -> Values:
    """The `order`-th derivative in x of gammaln(x + step) - gammaln(x), with no cancellation at large x."""
    if np.ndim(x) == 0 and np.size(step) > LONG_ARRAY:
        counts = step.astype(np.intp)
        top = counts.max()
        # Small counts repeat, so each is computed once and looked up.
        if counts.min() >= 0 and top < counts.size // 4 and (counts == step).all():
            return log_rising(order, x, np.arange(top + 1.0))[counts]
    end = x + step
    large = np.minimum(x, end) > 4 * STIRLING_FROM
    if order > 2 or not large.any():
        return log_gamma(order, end) - log_gamma(order, x)
    if order == 0:
        leading = (x - 0.5) * np.log1p(step / x) + step * (np.log(end) - 1.0)
    elif order == 1:
        leading = np.log1p(step / x) + 0.5 * step / x / end
    else:
        leading = -step / x / end * (1.0 + 0.5 / x + 0.5 / end)
    series = leading + (_stirling_tail(order, end) - _stirling_tail(order, x))
    return series if large.all() else np.where(large, series, log_gamma(order, end) - log_gamma(order, x))


def multiply_keeping_zeros(a: Values, b: Values) -> Values:
    """A product in which zero times infinity is zero, as the limit is for a dose or an exposure of 0."""
    return np.where((a == 0) | (b == 0), 0.0, a * b)
