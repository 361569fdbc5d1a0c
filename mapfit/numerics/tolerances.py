"""Thresholds that several modules must agree on. One that a single loop uses is defined beside that loop."""

# Newton's method stops when the decrement g'(-H)^-1 g is below one of these. The decrement is the squared length of
# Newton's step in standard errors, so it has no units.

# For an estimate. The step is 1e-7 standard errors, so the Hessian is the maximum's to 7 digits.
NEWTON_TOLERANCE = 1e-14
# For a point on a profile. Only its value is used, and that is in error by half the decrement.
PROFILE_TOLERANCE = 1e-12
# For a bootstrap replicate. The last step, of 1e-4 standard errors, is taken, and leaves an error of its square.
REPLICATE_TOLERANCE = 1e-8

# When two log-likelihoods are the same. These differ because the values compared are known to different precision.
# They rise in this order, so that no later stage takes for a gain what an earlier one was allowed to leave.

# A point from which no step gains anything is stationary, if Newton's method predicts less than this.
NOTHING_TO_GAIN = 1e-9
# Along a line from a converged point, a change below this is none.
SAME_ON_LINE = 1e-8
# Two regular maxima that were found separately. Trials from further starts are run to this precision.
SAME_MAXIMUM = 1e-6
# Two finished fits, either of which may only approach its supremum, on a bound or at infinity.
SAME_SUPREMUM = 1e-4
# The same, where one is an unfinished trial, ends at a non-smooth point, or has a large number in place of infinity.
SAME_ROUGH_SUPREMUM = 1e-3

# Rounding.

# A difference of less than this many times the measured rounding noise is neither a gain nor a loss.
NOISE_MARGIN = 100
# The share of its size by which rounding may change the result of a long computation.
RELATIVE_ROUNDING = 1e-12

# Bounds. No unconstrained point maps onto a bound, so a value there is stood in for by one just inside.

# An element of a simplex or of an ordered vector that is this near a bound, or its neighbour, is on it.
ON_BOUND = 1e-9
# Such an element that is fixed on a bound is held this far inside, which is well within `ON_BOUND`.
FIXED_INSIDE_BOUND = 1e-12
# A profile at a bound is evaluated this share of the way from it to the estimate: the least that survives rounding.
PROFILE_INSIDE_BOUND = 1e-14
