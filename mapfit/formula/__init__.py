"""A formula and a data frame, or a Bambi model, become an ordinary PyMC model."""
