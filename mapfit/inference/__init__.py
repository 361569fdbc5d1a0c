"""What follows from an estimate: the delta method, profiles, tests, the sandwich and refits."""

import lazy_loader

# The modules in __init__.pyi are also attributes of the package, each imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
