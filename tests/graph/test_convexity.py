"""Proofs of concavity, against the midpoints of chords and against the numerical test."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from mapfit.graph.backends.numpy import generate
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.convexity import is_concave
from mapfit.graph.expression.node import ZERO, Sign, data_slot, input_slot
from mapfit.hessian.concavity import POWERS_OF_A_SCALE, ConcavityTest, is_proved_concave
from mapfit.hessian.density import density_of
from mapfit.model.problem import problem_of

ETA, OTHER = input_slot(0, rows=True), input_slot(1, rows=True)
SCALE = input_slot(2, rows=False, sign=Sign.POSITIVE)
SIGNED, POSITIVE = data_slot(0, finite=True), data_slot(1, sign=Sign.POSITIVE, finite=True)
FUNCTIONS = ("exp", "expm1", "softplus", "log", "log1p", "log_ndtr", "abs", "sigmoid")


def random_expression(random, depth):
    if not depth:
        residual = a.product([(a.subtract(SIGNED, ETA), 1.0), (SCALE, float(random.choice(POWERS_OF_A_SCALE)))])
        return random.choice([ETA, OTHER, SCALE, SIGNED, POSITIVE, residual, residual])
    x, y = (random_expression(random, random.integers(depth)) for _ in range(2))
    match random.integers(7):
        case 0 | 1:
            return a.combination([(x, float(random.choice([-1, 2]))), (y, float(random.choice([-1, 0.5])))], 1.0)
        case 2:
            return a.multiply(x, y)
        case 3:
            return a.product([(x, float(random.choice([-2, -1, -0.5, 0.5, 1.5, 2, 3])))])
        case 4:
            return a.switch(a.less(random.choice([SIGNED, ETA]), ZERO), x, y)
        case 5:
            return a.call(str(random.choice(["maximum", "minimum", "logsumexp"])), x, y)
    return a.call(str(random.choice(FUNCTIONS)), x)


@np.errstate(all="ignore")
def test_what_is_proved_lies_above_its_chords():
    random = np.random.default_rng(0)
    ends = np.array([*random.normal(size=(2, 2, 300)), random.lognormal(size=(2, 300))])
    points = np.concatenate([ends, ends.mean(axis=1, keepdims=True)], axis=1)
    data = random.normal(size=300), random.lognormal(size=300)
    curved = dict.fromkeys((0.0, *POWERS_OF_A_SCALE), 0)
    for _ in range(1200):
        expression = a.scale(random_expression(random, 3), float(random.choice([-1, 1])))
        is_fixed = random.random() < 0.3
        moving = frozenset([ETA, SCALE] if is_fixed else [ETA, OTHER, SCALE])
        for power in curved:
            if not is_concave(expression, moving, SCALE if power else None, power):
                continue
            eta, other, scale = (*points[:2] / points[2], points[2] ** (1 / power)) if power else points
            function = generate((ETA, OTHER, SCALE, SIGNED, POSITIVE), (expression,))
            values = np.broadcast_to(function(eta, ends[1, 0] if is_fixed else other, scale, *data)[0], (3, 300))
            excess = (values[:2].mean(axis=0) - values[2]) / (1 + np.abs(values).sum(axis=0))
            assert not (excess > 1e-9).any(), (expression, power)
            curved[power] += (excess < -1e-3).any()
    assert min(curved.values()) > 10


RANDOM = np.random.default_rng(1)
X, COUNTS, AMOUNTS = RANDOM.normal(size=30), RANDOM.poisson(2, 30), RANDOM.lognormal(size=30)
MODELS = {
    "logit": (True, lambda eta: pm.Bernoulli("y", logit_p=eta, observed=COUNTS > 1)),
    "probit": (True, lambda eta: pm.Bernoulli("y", pm.math.invprobit(eta), observed=COUNTS > 1)),
    "Poisson": (True, lambda eta: pm.Poisson("y", pt.exp(eta + pm.Normal("c") * X**2), observed=COUNTS)),
    "normal": (True, lambda eta: pm.Normal("y", eta, pm.HalfFlat("s"), observed=AMOUNTS)),
    "precision": (True, lambda eta: pm.Normal("y", eta, tau=pm.HalfFlat("s"), observed=AMOUNTS)),
    "Weibull": (True, lambda eta: pm.Weibull("y", pm.HalfFlat("s"), pt.exp(eta), observed=AMOUNTS)),
    "Cauchy": (False, lambda eta: pm.Cauchy("y", eta, 1, observed=AMOUNTS)),
    "a prior": (False, lambda eta: pm.Normal("y", eta + pm.Normal("c") * X**2, pm.HalfFlat("s"), observed=AMOUNTS)),
    "two scales": (False, lambda eta: [pm.Normal(k, eta, pm.HalfFlat(f"s{k}"), observed=AMOUNTS) for k in "yz"]),
    "a scale in the mean": (False, lambda eta: pm.Normal("y", eta + (s := pm.HalfFlat("s")) * X**2, s, observed=X**3)),
}


@pytest.mark.parametrize("name", MODELS)
@np.errstate(all="ignore")
def test_a_proof_agrees_with_the_numerical_test(name):
    expected, declare = MODELS[name]
    with pm.Model() as model:
        declare(pm.Flat("a") + pm.Flat("b") * X)
    density = density_of(problem_of(model))
    theta = density.problem.start
    moving = np.ones(len(theta), bool)
    assert is_proved_concave(density.terms, moving) == expected
    assert ConcavityTest(density.terms, theta, density.bounds.lower >= 0).is_concave(moving) == expected
