"""A PyTensor graph becomes stable code, in NumPy or in a native loop. Nothing here knows statistics."""
