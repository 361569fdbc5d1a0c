"""A figure that a notebook shows once. It has its own module because importing Matplotlib is slow."""

from matplotlib import get_backend, pyplot
from matplotlib.figure import Figure


class ShownOnce(Figure):
    """Jupyter shows a cell's value and then each open figure, so a figure that is both would appear twice."""

    def _repr_html_(self) -> str | None:
        if "inline" in get_backend():
            pyplot.close(self)
        return super()._repr_html_()  # type: ignore[misc]
