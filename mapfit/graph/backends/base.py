"""The interface between scalar expressions and whatever runs them."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from mapfit.graph.expression.node import Node

# From the values of the inputs to those of the outputs. Each is an array over the rows, or a scalar that they share.
type Compiled = Callable[..., tuple[Any, ...]]


class Backend(Hashable, Protocol):
    """Turns expressions into a function. It sees no data, and must be hashable, since its results are cached."""

    def compile(self, inputs: tuple[Node, ...], outputs: tuple[Node, ...], keep_zeros: Node | None = None) -> Compiled:
        """A function from the values of `inputs` to those of `outputs`, which may be called on several threads.

        With `keep_zeros`, zero times anything is zero, as the limit is in a derivative at a dose of 0. It names the
        expression of the value, within which only a zero of the data absorbs: a shape of 0 over itself is undefined.
        """
