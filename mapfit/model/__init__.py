"""A PyMC model becomes a `Problem`: terms, rows, data checks, and the one map from labels to positions."""
