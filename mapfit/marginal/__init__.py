"""A log density with random effects becomes one without them."""
