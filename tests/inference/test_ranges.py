"""A quantity's range comes from its expression, and a missing number has its reason."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import mapfit
from mapfit.inference.quantities import quantities
from mapfit.inference.ranges import range_of
from mapfit.result import estimate_of

INF = np.inf
X = np.array([1.0, 2.0, 5.0])

with pm.Model() as MODEL:
    a, b, s, t = pm.Flat("a"), pm.Flat("b"), pm.HalfFlat("s"), pm.HalfFlat("t")
    w, p, q = (pm.Uniform(name, 0, 1) for name in "wpq")
    v = pm.Flat("v", shape=3)
    cuts = pm.Flat("cuts", shape=3, transform=pm.distributions.transforms.ordered, initval=X)
    shares = pm.Dirichlet("shares", np.ones(3))
    everything = pt.concatenate([pt.stack([a, b, s, t, w, p, q]), v, cuts, shares])
    pm.Normal("y", everything, 1, observed=[0, 1, 1, 2, 0.5, 0.3, 0.6, 1, 2, 3, 1, 2, 3, 0.2, 0.3, 0.5])

KNOWN = {
    "line": (a + b * X, -INF, INF),
    "positive line": (s + t * X, 0, INF),
    "shifted": (5 + pt.exp(a), 5, INF),
    "trials": (X * pt.sigmoid(a), 0, X),
    "logistic": (pt.exp(a) / (1 + pt.exp(a)), 0, 1),
    "odds": (p / (1 - p), 0, INF),
    "intraclass": (s**2 / (s**2 + t**2), 0, 1),
    "two of three": ((s + t) / (s + t + pt.exp(a)), 0, 1),
    "saturation": (X / (s + X), 0, 1),
    "correlation": (a / pt.sqrt(a**2 + s**2), -1, 1),
    "cosine": (v @ cuts / pt.sqrt(v @ v) / pt.sqrt(cuts @ cuts), -1, 1),
    "no cosine": (v @ cuts / pt.sqrt(v @ v) / pt.sqrt(shares @ shares), -INF, INF),
    "three classes": ((shares * pt.stack([w, p, q])).sum(), 0, 1),
    "tanh": (pt.tanh(a), -1, 1),
    "softmax": (pt.special.softmax(v), 0, 1),
    "reference level": (
        pt.special.softmax(pt.concatenate([pt.zeros((3, 1)), np.vander(X) @ pt.stack([v, cuts], 1)], 1), axis=1),
        0,
        1,
    ),
    "reference in a vector": (pt.special.softmax(pt.concatenate([[0.0], v])), 0, 1),
    "written softmax": (pt.exp(v) / pt.exp(v).sum(), 0, 1),
    "mixture": (w * p + (1 - w) * q, 0, 1),
    "logit mixture": (pt.sigmoid(a) * p + (1 - pt.sigmoid(a)) * q, 0, 1),
    "difference": (p - q, -1, 1),
    "gap": (pt.diff(cuts), 0, INF),
    "level": (pt.sigmoid(cuts[1] - a) - pt.sigmoid(cuts[0] - a), 0, 1),
    "band": (pm.math.invprobit((2 - a) / s) - pm.math.invprobit((1 - a) / s), 0, 1),
    "two shares": (shares[0] + shares[1], 0, 1),
    "mean score": (shares @ X, 1, 5),
    "hinge": (pt.maximum(a - b, 0), 0, INF),
    "clipped": (pt.clip(a, -2, 3), -2, 3),
    "survival": (pt.exp(-((X / s) ** t)), 0, 1),
    "log probability": (pt.log(p), -INF, 0),
    "ratio": (a / b, -INF, INF),
    "damped": (a * pt.exp(-(a**2)), -INF, INF),
}


@pytest.fixture(scope="module")
def target():
    return estimate_of(mapfit.fit(MODEL), "").target


@pytest.mark.parametrize("name", KNOWN)
def test_known_ranges(target, name):
    expression, lower, upper = KNOWN[name]
    [block] = quantities(target, expression)
    found = range_of(target, block.function)
    np.testing.assert_allclose(found[0], lower, atol=1e-15)
    np.testing.assert_allclose(found[1], upper, atol=1e-15)


def test_long_softmaxes_and_mixtures_are_bounded():
    size = 70
    with pm.Model():
        logits, weights = pm.Flat("logits", shape=size), pm.Dirichlet("weights", np.ones(size))
        pm.Normal("y", logits, 1, observed=np.linspace(-1, 1, size))
        pm.Multinomial("counts", 2 * size, weights, observed=np.full(size, 2))
        target = estimate_of(mapfit.fit(), "").target
    chances = pt.sigmoid(logits)
    for expression, lower, upper in [
        (pt.special.softmax(logits), 0, 1),
        (1 - pt.special.softmax(logits)[3], 0, 1),
        (pt.special.log_softmax(logits), -INF, 0),
        (pt.special.softmax(X[:, None] * logits, axis=1), 0, 1),
        ((weights * chances).sum(), 0, 1),
        ((weights * chances * X[:, None]).sum(axis=1), 0, X),
        (-(weights * (2 + chances)).sum(), -3, -2),
        ((weights * (2 + chances))[1:].sum(), 0, 3),
        ((weights * pt.exp(logits)).sum(), 0, INF),
        ((weights * logits).sum(), -INF, INF),
    ]:
        [block] = quantities(target, expression)
        found = range_of(target, block.function)
        np.testing.assert_allclose(found[0], lower, atol=1e-15, err_msg=str(block.function.expression))
        np.testing.assert_allclose(found[1], upper, atol=1e-15, err_msg=str(block.function.expression))


@np.errstate(all="ignore")
def test_a_range_holds_every_value_of_a_random_expression(target):
    random = np.random.default_rng(0)
    leaves = [a, b, s, t, w, p, cuts[0], cuts[2], shares[0], shares[1], pt.constant(X - 3), pt.constant(2.0)]
    unary = [pt.exp, pt.sigmoid, pt.softplus, pt.abs, pt.tanh, pt.sqr, pt.neg, pt.sqrt, pt.log, lambda x: 1 - x]
    binary = [pt.add, pt.sub, pt.mul, pt.true_div, pt.maximum, pt.minimum, pt.logaddexp, lambda x, y: x / (x + y)]
    binary += [lambda x, y: w * x + (1 - w) * y, lambda x, y: pt.sigmoid(x) - pt.sigmoid(y)]

    def expression(depth):
        if not depth:
            return leaves[random.integers(len(leaves))]
        if random.random() < 0.3:
            return random.choice(unary)(expression(depth - 1))
        return random.choice(binary)(expression(depth - 1), expression(random.integers(depth)))

    points = [target.transform.backward(x) for x in 1.5 * random.normal(size=(30, target.transform.size))]
    for _ in range(100):
        [block] = quantities(target, expression(3))
        lower, upper = range_of(target, block.function)
        values = np.array([block.function.values(theta) for theta in points])
        slack = 1e-9 * (1 + np.abs(values))
        assert not ((values < lower - slack) | (values > upper + slack)).any(), block.function.expression


def test_the_mean_of_a_random_walk_has_symmetric_limits():
    random = np.random.default_rng(0)
    y = 800 + np.cumsum(random.normal(0, 40, 60)) + random.normal(0, 120, 60)
    with pm.Model():
        level = pm.GaussianRandomWalk("level", 0, pm.HalfFlat("step"), init_dist=pm.Normal.dist(0, 1e4), shape=60)
        pm.Normal("y", level, pm.HalfFlat("noise"), observed=y)
        table = mapfit.fit(random=["level"]).predict()
    np.testing.assert_allclose(table["upper"] - table["estimate"], stats.norm.isf(0.025) * table["std_error"])
    np.testing.assert_allclose(table["z"], table["estimate"] / table["std_error"])


def test_a_formula_that_fails_at_a_fixed_value_has_its_limit_or_a_reason():
    y = np.random.default_rng(0).gumbel(3.87, 0.2, 65)
    with pm.Model():
        mu, sigma, xi = pm.Flat("mu"), pm.HalfFlat("sigma"), pm.Flat("xi")
        mapfit.GEV("y", mu=mu, sigma=sigma, xi=xi, observed=y)
        fit = mapfit.fit(fixed={"xi": 0})
    rate = -np.log(0.99)
    columns = ["estimate", "std_error", "lower", "upper"]
    for method in ("wald", "profile"):
        table = fit.derived([mu + sigma / xi * (rate**-xi - 1), mu - sigma * np.log(rate)], method=method)
        np.testing.assert_allclose(*table[columns].to_numpy(), rtol=1e-6)
    with pytest.warns(mapfit.FitWarning, match="no value at the estimate"):
        assert fit.derived(mu + pt.log(sigma - 1)).isna().all(axis=None)
    with pytest.warns(mapfit.FitWarning, match="no standard error"):
        assert np.isinf(fit.derived(sigma / xi)["estimate"]).all()


def test_a_correlation_from_a_cholesky_factor_has_fisher_s_limits():
    y = np.random.default_rng(0).normal(size=(20, 3))
    with pm.Model():
        chol, _, _ = pm.LKJCholeskyCov("L", n=3, eta=1, sd_dist=pm.HalfNormal.dist(5))
        pm.MvNormal("y", pm.Flat("mu", shape=3), chol=chol, observed=y)
        row = mapfit.fit(priors=False).derived("L_corr[1, 2]", method="transformed").iloc[0]
    expected = np.tanh(np.arctanh(np.corrcoef(y.T)[1, 2]) + stats.norm.ppf([0.025, 0.975]) / np.sqrt(20))
    np.testing.assert_allclose(row[["lower", "upper"]], expected, rtol=1e-6)
