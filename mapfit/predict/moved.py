"""Distributions that are another one moved: along the line, or round the circle."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from scipy import special

from mapfit.compat.pymc import family_name, mixture_parts
from mapfit.graph.rewrite import copy_graph
from mapfit.predict.distribution import Inputs, ResponseDistribution


@dataclass(frozen=True, eq=False, kw_only=True)
class LocationScale(ResponseDistribution):
    """The distribution of shift + scale * declared. A negative scale exchanges the two tails."""

    shift: Variable
    scale: Variable

    def _formula(self, method: Callable[..., Variable]) -> Variable:
        if method is pm.icdf:
            probability = pt.switch(self.scale > 0, self.value, 1 - self.value)
            return self.shift + self.scale * self._of_declared(method, probability)
        standardised = (self.value - self.shift) / self.scale
        graph = self._of_declared(method, standardised)
        if method is pm.logp:
            return graph if self.ndim_supp else graph - pt.log(abs(self.scale))
        if isinstance(self.scale, Constant) and (self.scale.data > 0).all():
            return graph
        other_tail = pm.logccdf if method is pm.logcdf else pm.logcdf
        return pt.switch(self.scale > 0, graph, self._of_declared(other_tail, standardised - int(self.discrete)))

    def _of_declared(self, method: Callable[..., Variable], value: Variable) -> Variable:
        """PyMC's `method` for `declared` itself, at a graph `value`."""
        return copy_graph([super()._formula(method)], {self.value: value.astype(self.value.dtype)})[0]

    def _mean_formula(self) -> Variable:
        return self.shift + self.scale * super()._mean_formula()

    def draws(self, inputs: Inputs, count: int, random: np.random.Generator) -> np.ndarray:
        """Independent values, of shape (count, *size, *support)."""
        shift, scale = self.evaluate(self.shift, inputs), self.evaluate(self.scale, inputs)
        return shift + scale * super().draws(inputs, count, random)

    def at_scores(self, inputs: Inputs, scores: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The quantiles at these normal scores, in the response's shape. With no quantile function, a draw."""
        if self.ndim_supp or self.discrete or self.icdf is None:
            return self.draws(inputs, 1, random)[0]
        return self.evaluate(self.icdf, inputs, special.ndtr(scores)[None])[0]


def wrapped[Angle: (np.ndarray, Variable)](angle: Angle) -> Angle:
    """The same direction, between -pi and pi."""
    return angle - 2 * np.pi * np.floor(angle / (2 * np.pi) + 0.5)


def is_angle(rv: Variable) -> bool:
    """Whether `rv` is a von Mises distribution, or a mixture of them."""
    parts = mixture_parts(rv)
    return family_name(rv) == "vonmises" if parts is None else all(map(is_angle, parts[1]))


def _resultant(rv: Variable) -> Variable:
    """E[cos Y] and E[sin Y], along a first axis. For a von Mises their length is I_1(kappa) / I_0(kappa)."""
    parts = mixture_parts(rv)
    if parts is None:
        mu, kappa = pt.broadcast_arrays(*rv.owner.op.dist_params(rv.owner))
        return pt.stack([pt.cos(mu), pt.sin(mu)]) * pt.ive(1, kappa) / pt.ive(0, kappa)
    weights, components = parts
    each = [_resultant(component) for component in components]
    return (weights * (each[0] if len(each) == 1 else pt.stack(pt.broadcast_arrays(*each), axis=-1))).sum(axis=-1)


@dataclass(frozen=True, eq=False)
class Circular(ResponseDistribution):
    """An angle, measured within pi of the input `centre`, so that the circle is cut where it has least probability.

    Its mean is its mean direction plus the input `turns`, a multiple of 2 pi.
    """

    @cached_property
    def centre(self) -> Variable:
        """The input that holds the mean direction at the estimate."""
        return pt.tensor(shape=(None,) * self.declared.ndim)

    @cached_property
    def turns(self) -> Variable:
        """The input that holds `centre` less `direction` at the estimate."""
        return self.centre.type()

    @cached_property
    def direction(self) -> Variable:
        """The mean direction, in the response's shape."""
        if mixture_parts(self.declared) is None:
            direction = self.parameters[0]
        else:
            resultant = _resultant(self.declared)
            direction = pt.arctan2(resultant[1], resultant[0])
        return pt.broadcast_to(direction, tuple(self.size))

    def _formula(self, method: Callable[..., Variable]) -> Variable:
        if method is not pm.logp:
            raise NotImplementedError
        [graph] = copy_graph([super()._formula(method)], {self.value: wrapped(self.value)})
        return pt.switch(abs(self.value - self.centre) <= np.pi, graph, -np.inf)

    def _mean_formula(self) -> Variable:
        return self.direction + self.turns

    def draws(self, inputs: Inputs, count: int, random: np.random.Generator) -> np.ndarray:
        """Independent values, of shape (count, *size)."""
        return inputs[self.centre] + wrapped(super().draws(inputs, count, random) - inputs[self.centre])
