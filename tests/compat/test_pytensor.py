"""What mapfit.compat.pytensor assumes of PyTensor. A failure here means that a release of PyTensor changed it."""

import pytensor
import pytensor.tensor as pt
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.scan.utils import until

from mapfit.compat import pytensor as compat


def scan_node(output):
    return [step for step in toposort([output]) if isinstance(step.op, Scan)][-1]


def test_a_batched_solve():
    step = pt.linalg.solve_triangular(pt.tensor3(), pt.matrix(), lower=True, b_ndim=1).owner
    assert compat.core_axes(step.op) == ([("m", "m"), ("m",)], [("m",)])
    assert compat.core_axes(pt.exp) is None
    assert [x.ndim for x in compat.core_node(step).inputs] == [2, 1]
    solve = compat.matrix_solve(step.op.core_op)
    assert (type(solve), solve.b_ndim, solve.lower) == (type(step.op.core_op), 2, True)


def test_the_order_of_a_scans_arguments():
    x, first, rate = pt.vector("x"), pt.vector("first"), pt.scalar("rate")
    states, _ = pytensor.scan(
        lambda now, older, old, rate: (now + rate * old - older, pt.exp(now)),
        sequences=x,
        outputs_info=[{"initial": first, "taps": [-2, -1]}, None],
        non_sequences=rate,
        return_updates=False,
    )
    step = scan_node(states)
    assert compat.scan_layout(step.op) == compat.ScanLayout(1, ((-2, -1),), ((0,),), 0, 0, 1, 1, False)
    assert [(v.ndim, v.dtype[0]) for v in step.inputs] == [(0, "i"), (1, "f"), (1, "f"), (0, "i"), (0, "f")]
    assert step.inputs[-1] is rate
    assert [str(v.owner.op) for v in step.op.inner_outputs] == ["Sub", "Exp"]
    backwards = compat.scan_layout(scan_node(pytensor.grad(states.sum(), first)).op)
    assert backwards.n_overwritten == 1
    assert len(backwards.writes[0]) == 2


def test_a_scan_that_stops_early():
    doubled = pytensor.scan(lambda x: (2 * x, until(x > 9)), outputs_info=pt.scalar(), n_steps=9, return_updates=False)
    op = scan_node(doubled).op
    assert compat.scan_layout(op).stops_early
    assert op.inner_outputs[-1].dtype == "bool"
