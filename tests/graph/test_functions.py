"""Every entry in the table of scalar functions agrees with its own value, so a new entry is tested at once."""

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor import scalar as ps
from pytensor.graph.op import Op
from scipy.differentiate import derivative

from mapfit.graph.backends.numpy import generate
from mapfit.graph.expression import algebra, scalar_ops
from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import Sign, input_slot
from mapfit.graph.tracing import rules
from mapfit.graph.tracing.folding import Folder
from mapfit.graph.tracing.program import OpStage, RowStage
from mapfit.graph.tracing.trace import trace

NOT_DIFFERENTIATED = {"switch", "minimum", "maximum", "bracket", "dot", "all"}
NAMES = [name for name, f in algebra.FUNCTIONS.items() if not f.boolean and name not in NOT_DIFFERENTIATED]
POSITIVE = np.array([0.3, 0.8, 2.5])
REAL = np.array([-2.5, -0.3, 0.8, 4.0])
# The arguments of functions that do not take one real number.
ARGUMENTS = {
    "log": [POSITIVE],
    "log1p": [POSITIVE],
    "log_gamma": [POSITIVE],
    "log1mexp": [-POSITIVE],
    "odds": [-POSITIVE],
    "pow": [POSITIVE, REAL[:3]],
    "logsumexp": [REAL, REAL[::-1], -REAL],
    "log_rising": [POSITIVE, POSITIVE[::-1]],
    "log_gammainc": [POSITIVE, POSITIVE[::-1]],
    "log_gammaincc": [POSITIVE, POSITIVE[::-1]],
    "log_betainc": [POSITIVE, POSITIVE[::-1], POSITIVE / 3],
}


@pytest.mark.parametrize("name", NAMES)
def test_an_entry_agrees_with_its_value(name):
    arguments = ARGUMENTS.get(name, [REAL])
    slots = tuple(input_slot(i, rows=True) for i in range(len(arguments)))
    y = algebra.call(name, *slots, payload=0 if name in ("log_gamma", "log_rising") else None)
    value = generate(slots, (y,))
    (values,) = value(*arguments)
    assert y.sign == Sign.UNKNOWN or (np.sign(values) == np.sign(y.sign)).all()
    op = algebra.FUNCTIONS[name].pytensor_op
    if op is not None:
        np.testing.assert_allclose(values, [op.impl(None, *row) for row in zip(*arguments, strict=True)])
    for i, slot in enumerate(slots):

        def moved(shift, *others, i=i):
            return value(*others[:i], others[i] + shift, *others[i + 1 :])[0]

        expected = derivative(moved, 0.0, args=tuple(arguments), initial_step=0.02).df
        (found,) = generate(slots, (Derivative(slot)(y),))(*arguments)
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-10)


def test_one_entry_adds_a_scalar_op(monkeypatch):
    class Cube(ps.UnaryScalarOp):
        def impl(self, x):
            return x**3

    monkeypatch.setattr(algebra, "FUNCTIONS", algebra.FUNCTIONS.copy())
    monkeypatch.setattr(algebra, "FUNCTION_OF_OP", algebra.FUNCTION_OF_OP.copy())

    def three_squares(y, position):
        return algebra.scale(algebra.multiply(*y.args, *y.args), 3.0)

    algebra.define("cube", algebra.ScalarFunction(lambda x: x**3, three_squares, pytensor_op=Cube))
    x = input_slot(0, rows=True)
    y = scalar_ops.apply(Cube(), "float64", x)
    assert y.op == "cube"
    np.testing.assert_allclose(generate((x,), (Derivative(x)(y),))(REAL)[0], 3 * REAL**2)


def test_one_rule_keeps_a_tensor_op_within_rows(monkeypatch):
    class Double(Op):
        itypes = otypes = (pt.dvector,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = 2 * inputs[0]

    def doubled(tracer, x, index):
        return algebra.scale((yield x.owner.inputs[0], index), 2.0)

    def stages():
        theta = pt.dvector()
        program = trace(Folder({}, {theta: np.arange(3)}, np.ones(3)), Double()(theta), np.zeros(3, bool))
        return [type(stage) for stage in program]

    assert stages() == [OpStage, RowStage]
    monkeypatch.setitem(rules.RULES, Double, doubled)
    assert stages() == [RowStage]
