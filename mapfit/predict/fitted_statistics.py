"""Summaries of the fitted rows, such as a predictor's mean, which new rows must not change."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import CAReduce

from mapfit.graph.rewrite import copy_graph
from mapfit.model.problem import Problem
from mapfit.model.pymc_compat import sources
from mapfit.predict.distribution import ResponseDistribution
from mapfit.predict.response import Response, value_of

# Marginal effects predict many times from one fit, and each new law is traced anew.
_laws: WeakKeyDictionary[Problem, dict[str, ResponseDistribution]] = WeakKeyDictionary()


def with_fitted_summaries(problem: Problem, graphs: Sequence[Variable], rows: int) -> list[Variable]:
    """The graphs, with a constant for whatever reduces the data over their rows and has no rows itself."""

    def has_rows(x: Variable) -> bool:
        return bool(x.ndim) and np.shape(value_of(problem, x))[0] == rows

    reaching, known, summarised, fixed_values = sources(graphs), set(problem.data), set[Variable](), {}
    for step in toposort(graphs):
        x = step.outputs[0]
        if not all(i in known or isinstance(i, Constant) for i in step.inputs):
            continue
        known.update(step.outputs)
        reduces = isinstance(step.op, CAReduce) and x in reaching and 0 in (step.op.axis or [0])
        if summarised.intersection(step.inputs) or (reduces and has_rows(step.inputs[0])):
            summarised.update(step.outputs)
            if isinstance(x.type, pt.TensorType) and not has_rows(x):
                fixed_values[x] = x.type.filter_variable(pt.constant(np.array(value_of(problem, x), x.dtype)))
    kept = {rv: rv for rv in problem.structure.values if rv not in graphs or rv.name not in problem.structure.responses}
    return copy_graph(graphs, kept | fixed_values) if fixed_values else list(graphs)


def law_for_new_data(response: Response) -> ResponseDistribution:
    """The response's law, in which `x - x.mean()` keeps the mean that was fitted, as a formula's `center` does."""
    distribution, shape, laws = response.distribution, response.values.shape, _laws.setdefault(response.problem, {})
    if len(shape) <= distribution.ndim_supp:
        return distribution
    if distribution.name not in laws:
        (declared,) = with_fitted_summaries(response.problem, [distribution.declared], shape[0])
        others = {declared if rv is distribution.declared else rv: x for rv, x in distribution.others.items()}
        laws[distribution.name] = (
            distribution
            if declared is distribution.declared
            else ResponseDistribution(distribution.name, declared, others)
        )
    return laws[distribution.name]
