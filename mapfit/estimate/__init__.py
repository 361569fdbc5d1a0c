"""From a `Problem` to an `Estimate`: starts, the solve, findings and covariance. All that refits calls this."""
