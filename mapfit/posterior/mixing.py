"""R-hat and effective sample sizes, by Vehtari et al. (2021), Bayesian Analysis 16, 667-718.

They are ArviZ's numbers, for many quantities at once. It takes one at a time, which is nine times as slow: 11 ms for
three parameters, a third of their whole posterior's time, and 4 s for a thousand effects.
"""

from typing import NamedTuple

import numpy as np
import scipy
from scipy import special

# Shorter chains have no diagnostics.
SHORTEST_CHAIN = 4
# The tails are the draws beyond these quantiles.
TAIL_SHARE = 0.05
# So many draws are taken at a time, which keeps the arrays in the processor's cache.
BLOCK = 60_000


class Mixing(NamedTuple):
    """For each of m quantities: the rank-normalised split R-hat, and the effective size of its bulk and its tails."""

    rhat: np.ndarray
    bulk: np.ndarray
    tail: np.ndarray


@np.errstate(all="ignore")
def mixing_of(draws: np.ndarray) -> Mixing:
    """The diagnostics of `draws` (chains, draws, m). They are NaN for a constant, or with too few draws."""
    result = np.full((3, draws.shape[-1]), np.nan)
    usable = _usable(draws)
    width = max(BLOCK // draws[..., 0].size, 1)
    count = _halves(draws[None, ..., 0]).size
    # Blom's normal scores, of the ranks 1, 1.5, 2 and so on. Ties share their mean rank.
    table = special.ndtri((np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4))
    for first in range(0, len(usable), width):
        columns = usable[first : first + width]
        halves = _halves(np.moveaxis(draws[..., columns], -1, 0))
        scores, ordered = _normal_scores(halves, table)
        median = (ordered[:, (count - 1) // 2] + ordered[:, count // 2]) / 2
        folded, _ = _normal_scores(np.abs(halves - median[:, None, None]), table)
        ends = ordered[:, [int(share * (count - 1)) for share in (TAIL_SHARE, 1 - TAIL_SHARE)]]
        tails = [_ess(halves <= end[:, None, None]) for end in ends.T]
        result[:, columns] = np.fmax(_rhat(scores), _rhat(folded)), _ess(scores), np.fmin(*tails)
    return Mixing(*result)


def ess_of_mean(draws: np.ndarray) -> float:
    """The effective sample size for the mean of `draws` (chains, draws)."""
    return float(_ess(_halves(draws[None]))[0])


@np.errstate(all="ignore")
def quantile_errors(draws: np.ndarray, share: float) -> np.ndarray:
    """ArviZ's Monte Carlo standard error of a quantile of `draws` (chains, draws, m), or NaN, (m,)."""
    from arviz_stats.base import array_stats

    result = np.full(draws.shape[-1], np.nan)
    usable = _usable(draws)
    if len(usable):
        # ArviZ takes a range below 1e-15 for a constant, whatever the units.
        ranges = np.ptp(draws[..., usable], (0, 1))
        scaled = (draws[..., usable] - draws[0, 0, usable]) / ranges
        result[usable] = ranges * array_stats.mcse(scaled, chain_axis=0, draw_axis=1, method="quantile", prob=share)
    return result


def _usable(draws: np.ndarray) -> np.ndarray:
    """The positions of the quantities that have diagnostics."""
    varies = np.isfinite(draws).all((0, 1)) & (np.ptp(draws, (0, 1)) > 0)
    return np.flatnonzero(varies & (draws.shape[1] >= SHORTEST_CHAIN))


def _halves(draws: np.ndarray) -> np.ndarray:
    """From (m, chains, n) to (m, 2 chains, n // 2), so that a drift within a chain shows."""
    half = draws.shape[-1] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


def _normal_scores(halves: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The score of each draw's rank among those of its quantity, and each quantity's draws in order."""
    flat = halves.reshape(len(halves), -1)
    count = flat.shape[1]
    order = (np.argsort(flat) + count * np.arange(len(flat))[:, None]).ravel()
    ordered = flat.ravel()[order].reshape(flat.shape)
    is_new = np.ones(flat.shape, bool)
    is_new[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    firsts = np.flatnonzero(is_new)
    ties = np.diff(firsts, append=flat.size)
    scores = np.empty(flat.size)
    scores[order] = np.repeat(table[2 * (firsts % count) + ties - 1], ties)
    return scores.reshape(halves.shape), ordered


def _rhat(halves: np.ndarray) -> np.ndarray:
    """sqrt(B / W + (n - 1) / n) from (m, chains, n): B is the variance of the chains' means, and W that within them."""
    length = halves.shape[-1]
    between = halves.mean(axis=2).var(axis=1, ddof=1)
    within = halves.var(axis=2, ddof=1).mean(axis=1)
    return np.sqrt(between / within + (length - 1) / length)


def _ess(halves: np.ndarray) -> np.ndarray:
    """N / (1 + 2 sum of the autocorrelations), which are added in pairs while those are positive and falling."""
    _, chains, length = halves.shape
    means = halves.mean(axis=2, keepdims=True)
    padded = scipy.fft.next_fast_len(2 * length, real=True)
    spectrum = scipy.fft.rfft((halves - means).astype(np.float32), padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1, dtype=float)
    covariances = scipy.fft.irfft(power, padded)[:, :length] / length
    variance = covariances[:, :1] + means.var(axis=1, ddof=1)
    correlations = 1 - (covariances[:, :1] * length / (length - 1) - covariances) / variance
    correlations[:, 0] = 1

    end = 2 * max((length - 1) // 2, 1)
    even = correlations[:, :end:2]
    pairs = even + correlations[:, 1:end:2]
    n_pairs = np.cumprod(pairs[:, :-1] > 0, axis=1).sum(axis=1, keepdims=True)
    falling = np.where(np.arange(end // 2) < n_pairs, np.minimum.accumulate(pairs, axis=1), 0.0)
    last = np.maximum(np.take_along_axis(even, n_pairs, axis=1)[:, 0], 0.0)
    count = chains * length
    return count / np.maximum(2 * falling.sum(axis=1) - 1 + last, 1 / np.log10(count))
