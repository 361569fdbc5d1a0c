"""A PyTensor graph becomes stable NumPy code, with no compiler. Nothing here knows statistics."""
