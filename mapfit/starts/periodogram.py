"""The peaks of a periodogram, at any times. Frequencies are in cycles over the whole span of the times."""

import numpy as np
import scipy

# The peaks that are offered. Uneven times often put the true frequency second or third.
PEAKS = 4
# Uneven times have no Nyquist frequency. These are multiples of the one that their median gap would have: up to
# the first a wave is to be expected, and up to the second it is sought.
USUAL_NYQUISTS = 4
MOST_NYQUISTS = 32
# The periodogram has this many bins in the shortest cycle, and this many frequencies across a peak.
FINENESS = 8
MOST_FOURIER_BINS = 2**19
# Times that keep this well in step with a frequency, as months do, give each wave a near alias beyond half of it.
IN_STEP = 0.9
# A periodogram in two frequencies is a product of matrices. It takes so many rows, goes up to so many cycles in the
# first and in the second, and has this many frequencies in each cycle.
MOST_PLANE_ROWS = 1024
MOST_PLANE_CYCLES = (256, 64)
PLANE_FINENESS = 3


def peaks(times: np.ndarray, signal: np.ndarray, fewest: float, most: float) -> tuple[list[float], list[float]]:
    """The highest peaks of |sum_j signal_j exp(2 pi i f times_j)| for `fewest` < f <= `most`, each list best first.

    `times` and `signal` have one element a row. Returns the usual peaks, and those that are aliases or far out.
    """
    times = (times - times.min()) / np.ptp(times)
    nyquist = 0.5 / np.median(np.diff(np.unique(times.round(12))))
    if most < MOST_FOURIER_BINS / FINENESS:
        usual = most
    else:
        usual = USUAL_NYQUISTS * nyquist + fewest
        most = MOST_NYQUISTS * nyquist + fewest
    bins = min(2 ** int(np.ceil(np.log2(FINENESS * (most + 1)))), MOST_FOURIER_BINS)
    places = (times * bins).round().astype(int)

    def power(weights: np.ndarray | None) -> np.ndarray:
        return np.abs(np.fft.rfft(np.bincount(places, weights), FINENESS * bins))

    # Below one cycle all times are in step.
    in_step = np.flatnonzero(power(None)[FINENESS:] > IN_STEP * len(times))
    if len(in_step):
        usual = min(usual, 2 * fewest + (in_step[0] / FINENESS + 1.5) / 2)
    # A trend that has not been fitted yet would put all the peaks at the longest waves.
    heights = power(signal - np.polynomial.Polynomial.fit(times, signal, 1)(times))
    tops = 1 + np.flatnonzero((heights[1:-1] > heights[:-2]) & (heights[1:-1] >= heights[2:]))
    cycles = tops[np.argsort(-heights[tops])] / FINENESS
    near = cycles[(fewest < cycles) & (cycles <= usual)][:PEAKS].tolist()
    far = cycles[(usual < cycles) & (cycles <= most)][:PEAKS].tolist()
    return near + [first / 2 for first in near[:1]], far  # the first may be a harmonic


def plane_peaks(times: np.ndarray, signal: np.ndarray) -> list[np.ndarray]:
    """The angles (n,) of the waves that best match a `signal` (n,), among those that are linear in `times` (n, 2).

    The columns may be two coordinates, or the t and t ** 2 of a chirp.
    """
    first, second = (times - times.mean(axis=0)).T
    rest = second - first * (first @ second) / (first @ first)
    if not np.ptp(rest) > 1e-9 * np.ptp(second):
        return []
    first, rest = first / np.ptp(first), rest / np.ptp(rest)
    count = len(signal)
    # A chirp that stays below the Nyquist frequency bends by count / 16 cycles. A plane resolves about sqrt(count).
    most = np.minimum([count / 2, max(count / 16, 1.5 * count**0.5)], MOST_PLANE_CYCLES)
    along = 2 * np.pi * np.arange(0, most[0], 1 / PLANE_FINENESS)
    across = 2 * np.pi * np.arange(-most[1], most[1], 1 / PLANE_FINENESS)
    rows = np.random.default_rng(0).permutation(count)[:MOST_PLANE_ROWS]
    weighted = np.exp(1j * np.outer(along, first[rows])) * (signal - signal.mean())[rows]
    heights = np.abs(weighted @ np.exp(1j * np.outer(rest[rows], across)))
    tops = np.argwhere(heights == scipy.ndimage.maximum_filter(heights, 3))
    highest = tops[np.argsort(-heights[tuple(tops.T)])[:PEAKS]]
    return [along[i] * first + across[k] * rest for i, k in highest]
