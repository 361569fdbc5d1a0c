"""What this package's distributions share: their optional hooks, their draws, and the mass of an interval."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import implicit_size_from_params, rv_size_is_none
from pymc.pytensorf import normalize_rng_param
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

type TensorFunction = Callable[[TensorVariable], TensorVariable]


class Condition(NamedTuple):
    """A graph that is true in the rows where a condition `holds`, and the `words` for a message if it does not."""

    holds: TensorVariable
    words: str


@runtime_checkable
class HasRequirements(Protocol):
    """The Op of a distribution that can be invalid where its density is finite. A fit that fails one is refused."""

    def requirements(self, node: Apply, response: TensorVariable, /) -> list[Condition]:
        """The conditions on the inputs of `node`, given the observed values. Their words follow "It needs"."""
        ...


class DrawnRV(SymbolicRandomVariable):
    """A random variable whose subclass says only how to draw it from other random variables."""

    @staticmethod
    def draw(rng: Any, size: Any, *parameters: Any) -> tuple[Any, TensorVariable]:
        """The next state of the generator, and the draws."""
        raise NotImplementedError

    @classmethod
    def rv_op(cls, *parameters: Any, size: Any = None, rng: Any = None) -> TensorVariable:
        """The random variable with these parameters, as `pm.Distribution` asks for it."""
        tensors = [pt.as_tensor(parameter) for parameter in parameters]
        size = normalize_size_param(size)
        if rv_size_is_none(size):
            size = implicit_size_from_params(*tensors, ndims_params=cls.ndims_params)
        outer = [normalize_rng_param(rng), size, *tensors]
        # Fresh inputs, because one variable may be passed as two of the parameters.
        inner = [*outer[:2], *(tensor.type() for tensor in tensors)]
        return cls(inputs=inner, outputs=list(cls.draw(*inner)))(*outer)


def broadcast_point(point: TensorVariable, size: Any) -> TensorVariable:
    """A support point, broadcast to the size of its variable."""
    return point if rv_size_is_none(size) else pt.full(size, point)


def log_between(log_cdf: TensorFunction, log_sf: TensorFunction, lower: Any, upper: Any) -> TensorVariable:
    """log(F(upper) - F(lower)), or the equal log(S(lower) - S(upper)): whichever is in the nearer tail."""
    below, above = log_cdf(upper), log_sf(lower)
    return pt.switch(
        below < above,
        below + pt.log1mexp(log_cdf(lower) - below),
        above + pt.log1mexp(log_sf(upper) - above),
    )
