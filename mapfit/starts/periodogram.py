"""The peaks of a periodogram, at any times. Frequencies are in cycles over the whole span of the times."""

import numpy as np

# The peaks that are offered. Uneven times often put the true frequency second or third.
PEAKS = 4
# Uneven times have no Nyquist frequency. These are multiples of the one that their median gap would have: up to
# the first a wave is to be expected, and up to the second it is sought.
USUAL, FARTHEST = 4, 32
# The periodogram has this many bins in the shortest cycle, and this many frequencies across a peak.
FINENESS, MOST_BINS = 8, 2**19
# Times that keep this well in step with a frequency, as months do, give each wave a near alias beyond half of it.
IN_STEP = 0.9


def peaks(times: np.ndarray, signal: np.ndarray, fewest: float, most: float) -> tuple[list[float], list[float]]:
    """The highest peaks between two frequencies: the usual ones, and those that are aliases or far out."""
    times = (times - times.min()) / np.ptp(times)
    nyquist = 0.5 / np.median(np.diff(np.unique(times.round(12))))
    bounded = most < MOST_BINS / FINENESS
    usual, most = (most, most) if bounded else (USUAL * nyquist + fewest, FARTHEST * nyquist + fewest)
    bins = min(2 ** int(np.ceil(np.log2(FINENESS * (most + 1)))), MOST_BINS)
    places = (times * bins).round().astype(int)

    def power(weights: np.ndarray | None) -> np.ndarray:
        return np.abs(np.fft.rfft(np.bincount(places, weights), FINENESS * bins))

    # Below one cycle all times are in step.
    in_step = np.flatnonzero(power(None)[FINENESS:] > IN_STEP * len(times))
    usual = min(usual, 2 * fewest + (in_step[0] / FINENESS + 1.5) / 2) if len(in_step) else usual
    # A trend that has not been fitted yet would put all the peaks at the longest waves.
    heights = power(signal - np.polynomial.Polynomial.fit(times, signal, 1)(times))
    tops = 1 + np.flatnonzero((heights[1:-1] > heights[:-2]) & (heights[1:-1] >= heights[2:]))
    cycles = tops[np.argsort(-heights[tops])] / FINENESS
    near, far = (
        cycles[(low < cycles) & (cycles <= high)][:PEAKS].tolist() for low, high in ((fewest, usual), (usual, most))
    )
    return near + [first / 2 for first in near[:1]], far  # the first may be a harmonic
