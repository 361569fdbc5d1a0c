"""Likelihoods with many maxima. Each kind draws a truth and its data, and declares a model for them."""
