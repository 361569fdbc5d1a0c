"""Intervals, profiles, derived quantities, tests, prediction, resampling and coverage."""

import lazy_loader

# The modules in __init__.pyi are also attributes of the package, each imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
