"""Maximum likelihood for any PyMC model, with exact labelled standard errors."""

import lazy_loader

# What a fit needs is imported now, so that the first is as quick as any other.
import mapfit.api.fit  # noqa: F401

# The public names are in __init__.pyi. Those that a plain fit does not need are imported when first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
