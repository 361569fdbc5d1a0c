"""The peaks of a periodogram, at any times. Frequencies are in cycles over the whole span of the times."""

import numpy as np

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
