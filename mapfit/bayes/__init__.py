"""Sampling from the optimum, and the comparison of the posterior with the fit."""
