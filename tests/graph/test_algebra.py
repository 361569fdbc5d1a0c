"""The rewriting rules are identities: random expressions keep their values and derivatives."""

import random

import mpmath as mp
import numpy as np
import pytest
from pytensor import scalar as ps

from mapfit.graph.backends.numpy import generate
from mapfit.graph.expression import algebra, scalar_ops
from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import Sign, constant, data_slot, input_slot

LEAVES = (
    input_slot(0, rows=True),
    input_slot(1, rows=False, sign=Sign.POSITIVE),
    data_slot(0, finite=True),
    data_slot(1, finite=True, sign=Sign.POSITIVE),
)
NUMBERS = (1, 1, 1, -1, 2, 0.5, -0.5, 3, -2)
OPERATIONS = {
    ps.add: lambda x, y: x + y,
    ps.sub: lambda x, y: x - y,
    ps.mul: lambda x, y: x * y,
    ps.true_div: lambda x, y: x / y,
    ps.pow: lambda x, y: x**y,
    ps.maximum: lambda x, y: max(x, y),
    ps.neg: lambda x: -x,
    ps.exp: lambda x: mp.exp(x),
    ps.log: lambda x: mp.log(x),
    ps.log1p: lambda x: mp.log1p(x),
    ps.expm1: lambda x: mp.expm1(x),
    ps.sqrt: lambda x: mp.sqrt(x),
    ps.sqr: lambda x: x * x,
    ps.abs: lambda x: abs(x),
    ps.sigmoid: lambda x: 1 / (1 + mp.exp(-x)),
    ps.softplus: lambda x: mp.log1p(mp.exp(x)),
    ps.log1mexp: lambda x: mp.log(-mp.expm1(x)),
    ps.erf: lambda x: mp.erf(x),
    ps.erfc: lambda x: mp.erfc(x),
    ps.gammaln: lambda x: mp.loggamma(x),
    ps.tanh: lambda x: mp.tanh(x),
    ps.switch: lambda condition, x, y: x if condition > 0 else y,
}
COMMON = [ps.add, ps.sub, ps.mul, ps.true_div, ps.exp, ps.log, ps.sigmoid] * 3


def build(generator, depth, earlier):
    """An expression, and the same function in exact arithmetic. Parts recur, so that rules meet their patterns."""
    if earlier and generator.random() < 0.15:
        return generator.choice(earlier)
    if not depth or generator.random() < 0.1:
        if generator.random() < 0.3:
            number = generator.choice(NUMBERS)
            return constant(number), lambda values: mp.mpf(number)
        position = generator.choice([0, 0, 1, 1, 2, 3])
        return LEAVES[position], lambda values: values[position]
    op = generator.choice([*OPERATIONS, *COMMON])
    nodes, functions = zip(
        *(build(generator, depth - 1, earlier) for _ in range(OPERATIONS[op].__code__.co_argcount)), strict=True
    )
    nodes = (algebra.less(constant(0), nodes[0]), *nodes[1:]) if op is ps.switch else nodes

    def exact(values):
        arguments = [function(values) for function in functions]
        result = OPERATIONS[op](*arguments)
        on_a_corner = op in (ps.abs, ps.switch) and abs(arguments[0]) < 1e-6
        if isinstance(result, mp.mpc) or on_a_corner or not (1e-3 < abs(result) < 1e2):
            raise ArithmeticError
        return result

    earlier.append((scalar_ops.apply(op, "float64", *nodes), exact))
    return earlier[-1]


@pytest.mark.parametrize("batch", range(8))
def test_random_expressions(batch):
    checked = 0
    for seed in range(500 * batch, 500 * (batch + 1)):
        generator = random.Random(seed)
        expression, exact = build(generator, generator.randint(2, 5), [])
        point = [generator.uniform(low, 2) for low in (-2, 0.1, -2, 0.1)]
        try:
            with mp.workdps(40):
                at = [mp.mpf(x) for x in point]
                orders = [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0)]
                expected = [float(mp.diff(lambda x, y: exact([x, y, *at[2:]]), at[:2], order)) for order in orders]  # noqa: B023
        except (ArithmeticError, ValueError):
            continue
        first, second = Derivative(LEAVES[0]), Derivative(LEAVES[1])
        outputs = (
            expression,
            first(expression),
            second(expression),
            second(first(expression)),
            first(first(expression)),
        )
        with np.errstate(all="ignore"):
            found = generate(LEAVES, outputs)(*np.array(point))
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-8, err_msg=f"seed {seed}: {expression}")
        checked += 1
    assert checked > 150
