"""`Fit`, the result that users hold. Its members only delegate."""

from mapfit.result.base import Optimizer
from mapfit.result.fit import Fit

__all__ = ["Fit", "Optimizer"]
