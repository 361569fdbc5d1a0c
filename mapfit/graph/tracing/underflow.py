"""Finds the long sums that must be taken through their logarithms, as ``log(sum(exp(x)))`` of log likelihoods must."""

from typing import TYPE_CHECKING

from pytensor import scalar as ps
from pytensor.graph.basic import Variable
from pytensor.tensor import special

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.graph.tracing.program import inputs_in

if TYPE_CHECKING:
    from mapfit.graph.tracing.trace import RowTracer


def is_a_logarithm(x: Variable) -> bool:
    """Whether the Op that makes `x` takes one."""
    op = x.owner.op
    return isinstance(op, special.XLogY) or isinstance(scalar_op_of(op), ps.Log | ps.Log1p | ps.Log2 | ps.Log10)


def may_underflow(tracer: "RowTracer", terms: Variable) -> bool:
    """Whether a logarithm waits for a multiple of the sum of `terms`, and their exponents read an earlier stage.

    Such an exponent is most often a sum over rows, which is hundreds below zero even at the maximum.
    """
    waiting = (x for x in reversed(tracer.askers()[:-1]) if is_a_logarithm(x) or _is_a_sum(x))
    nearest = next(waiting, None)
    if nearest is None or not is_a_logarithm(nearest):
        return False
    stage = tracer.stages.row_stage(terms)
    factors = [base for term, _ in a.terms_of(stage.expression)[1] for base, _ in a.factors_of(term)]
    leaves = inputs_in(*(x for x in factors if x.op == "exp"))
    return stage.expression.sign > 0 and any(stage.inputs[x.slot].source for x in leaves)


def _is_a_sum(x: Variable) -> bool:
    return isinstance(scalar_op_of(x.owner.op), ps.Add | ps.Sub)
