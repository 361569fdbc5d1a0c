"""Sampling from the posterior, starting at its mode, and comparing it with the estimate."""
