"""`Fit`, the result that users hold. Its members only delegate.

Each imports what it delegates to when it is called, so that importing mapfit loads only what a fit needs.
"""

from mapfit.result.base import Optimizer
from mapfit.result.fit import Fit

__all__ = ["Fit", "Optimizer"]
