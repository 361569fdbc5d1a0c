"""Maximum likelihood for any PyMC model."""
