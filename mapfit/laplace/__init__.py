"""A density with random effects becomes a density without them."""
