"""Maximum likelihood for any PyMC model, with exact labelled standard errors."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported when first used, as PyMC does with SciPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
