"""One parameter of a response's distribution, or a formula's linear predictor, as something to predict."""

import pandas as pd
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from mapfit.compat.pymc import named_parameters
from mapfit.errors import ModelError, unknown_name
from mapfit.formula.specification import tagged
from mapfit.predict.distribution import ResponseDistribution
from mapfit.predict.predictive import Predictive


def as_a_mean(predictive: Predictive, name: str) -> tuple[Predictive, pd.Index | None]:
    """A stand-in for the response, whose mean is the parameter `name`, so that it is predicted as any mean is.

    A parameter with several values in a row, as a categorical's `p`, adds a last axis. Its labels come second.
    """
    distribution = predictive.distribution
    if distribution.ndim_supp:
        raise ModelError(f"The elements of {distribution.name!r} share their parameters. Use fit.derived for those.")
    known = _parameters(predictive)
    if not isinstance(name, str) or name not in known:
        raise unknown_name(name, known, f"parameter=, which names a parameter of {distribution.name!r}")

    def build() -> ResponseDistribution:
        extra_axes = max(known[name].ndim - len(predictive.shape), 0)
        size = (1,) * (len(predictive.shape) + extra_axes)  # only its length counts, as `Predictive` resizes it
        return ResponseDistribution(distribution.name, pm.Normal.dist(known[name], 1.0, size=size), distribution.others)

    stand_in = distribution.once(("parameter", name), build)
    if stand_in.declared.ndim == len(predictive.shape):
        return predictive.with_distribution(stand_in), None
    count = int(distribution.evaluate(known[name].shape[-1], predictive.inputs))
    specification = predictive.problem.specification
    levels = specification.levels[-count:] if specification is not None else range(count)
    return predictive.with_distribution(stand_in, shape=(*predictive.shape, count)), pd.Index(levels, name="level")


def _parameters(predictive: Predictive) -> dict[str, Variable]:
    """The graphs by name: those of the distribution before any censoring, and those that a formula declared."""
    distribution = predictive.distribution.innermost
    known = distribution.once("named", lambda: named_parameters(distribution.declared)).copy()
    known.pop("cutpoints", None)  # no row has its own
    specification = predictive.problem.specification
    if specification is None:
        return known
    family, named = specification.definition, predictive.problem.structure.named
    graphs = {x.name: x for x in ancestors([distribution.declared])}
    known["link"] = graphs[tagged("link")]
    known[family.main] = graphs.get(tagged(family.main), known["link"])
    for name in family.others:
        known[name] = graphs[tagged(name)] if name in specification.designs else named[name]
    return known
