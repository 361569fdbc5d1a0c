"""A sweep over PyMC's distributions: values against PyMC's own evaluation, derivatives against differences.

A distribution that PyMC adds fails `test_the_sweep_is_complete` until it is listed here.
"""

import inspect
from itertools import product

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from mapfit.hessian.density import density_of
from mapfit.model.problem import problem_of
from mapfit.posterior.whitening import native_density

REAL, POSITIVE = np.array([-0.7, 0.2, 0.9, 1.4, 2.6]), np.array([0.3, 0.8, 1.1, 1.9, 2.7])
UNIT, COUNTS, BINARY = np.array([0.1, 0.3, 0.45, 0.7, 0.9]), np.array([0, 1, 2, 3, 5]), np.array([0, 1, 1, 0, 1])
X = np.array([0.3, -0.2, 0.1, 0.4, -0.5])
THETA = np.array([0.31, 0.47, 0.83, -0.2])


def parts(t):
    """A location that differs by row, two positive values, and a probability."""
    return t[0] + t[3] * X, pt.exp(t[1] + t[3] * X), pt.exp(t[2]), pt.sigmoid(t[0] + t[3] * X)


UNIVARIATE = {
    "AsymmetricLaplace": (REAL, lambda m, a, b, p: {"mu": m, "b": a, "kappa": b}),
    "Bernoulli": (BINARY, lambda m, a, b, p: {"p": p}),
    "Beta": (UNIT, lambda m, a, b, p: {"alpha": a, "beta": b}),
    "BetaBinomial": (COUNTS, lambda m, a, b, p: {"n": 6, "alpha": a, "beta": b}),
    "Binomial": (COUNTS, lambda m, a, b, p: {"n": 5, "p": p}),
    "Categorical": (COUNTS % 3, lambda m, a, b, p: {"logit_p": pt.stack([m, a, p], axis=-1)}),
    "Cauchy": (REAL, lambda m, a, b, p: {"alpha": m, "beta": a}),
    "ChiSquared": (POSITIVE, lambda m, a, b, p: {"nu": a}),
    "DiscreteWeibull": (COUNTS, lambda m, a, b, p: {"q": p, "beta": a / 2}),
    "ExGaussian": (REAL, lambda m, a, b, p: {"mu": m, "sigma": a, "nu": b}),
    "Exponential": (POSITIVE, lambda m, a, b, p: {"lam": a}),
    "Gamma": (POSITIVE, lambda m, a, b, p: {"alpha": a, "beta": b}),
    "Geometric": (COUNTS + 1, lambda m, a, b, p: {"p": p}),
    "Gumbel": (REAL, lambda m, a, b, p: {"mu": m, "beta": a}),
    "HalfCauchy": (POSITIVE, lambda m, a, b, p: {"beta": a}),
    "HalfNormal": (POSITIVE, lambda m, a, b, p: {"sigma": a}),
    "HalfStudentT": (POSITIVE, lambda m, a, b, p: {"nu": b, "sigma": a}),
    "HurdleGamma": (COUNTS * 0.7, lambda m, a, b, p: {"psi": p, "alpha": a, "beta": b}),
    "HurdleLogNormal": (COUNTS * 0.7, lambda m, a, b, p: {"psi": p, "mu": m, "sigma": b}),
    "HurdleNegativeBinomial": (COUNTS, lambda m, a, b, p: {"psi": p, "mu": a, "alpha": b}),
    "HurdlePoisson": (COUNTS, lambda m, a, b, p: {"psi": p, "mu": a}),
    "InverseGamma": (POSITIVE, lambda m, a, b, p: {"alpha": a, "beta": b}),
    "Kumaraswamy": (UNIT, lambda m, a, b, p: {"a": a, "b": b}),
    "Laplace": (REAL, lambda m, a, b, p: {"mu": m, "b": a}),
    "Logistic": (REAL, lambda m, a, b, p: {"mu": m, "s": a}),
    "LogitNormal": (UNIT, lambda m, a, b, p: {"mu": m, "sigma": a}),
    "LogNormal": (POSITIVE, lambda m, a, b, p: {"mu": m, "sigma": a}),
    "Moyal": (REAL, lambda m, a, b, p: {"mu": m, "sigma": a}),
    "NegativeBinomial": (COUNTS, lambda m, a, b, p: {"mu": a, "alpha": b}),
    "Normal": (REAL, lambda m, a, b, p: {"mu": m, "sigma": a}),
    "NormalMixture": (REAL, lambda m, a, b, p: {"w": pt.stack([p, 1 - p], -1), "mu": pt.stack([m, a], -1), "sigma": b}),
    "OrderedLogistic": (COUNTS % 4, lambda m, a, b, p: {"eta": m, "cutpoints": pt.stack([-b, 0.1, b])}),
    "OrderedProbit": (COUNTS % 4, lambda m, a, b, p: {"eta": m, "cutpoints": pt.stack([-b, 0.1, b])}),
    "Pareto": (POSITIVE + 1, lambda m, a, b, p: {"alpha": a, "m": p}),
    "Poisson": (COUNTS, lambda m, a, b, p: {"mu": a}),
    "Rice": (POSITIVE, lambda m, a, b, p: {"nu": a, "sigma": b}),
    "SkewNormal": (REAL, lambda m, a, b, p: {"mu": m, "sigma": a, "alpha": b}),
    "SkewStudentT": (REAL, lambda m, a, b, p: {"mu": m, "a": a, "b": b, "sigma": p}),
    "StudentT": (REAL, lambda m, a, b, p: {"mu": m, "sigma": a, "nu": b}),
    "Triangular": (REAL, lambda m, a, b, p: {"lower": -a, "c": m, "upper": 2 * b}),
    "TruncatedNormal": (REAL, lambda m, a, b, p: {"mu": m, "sigma": a, "lower": -1, "upper": 3}),
    "Uniform": (REAL, lambda m, a, b, p: {"lower": -a, "upper": 2 * b}),
    "VonMises": (REAL, lambda m, a, b, p: {"mu": m, "kappa": a}),
    "Wald": (POSITIVE, lambda m, a, b, p: {"mu": a, "lam": b}),
    "Weibull": (POSITIVE, lambda m, a, b, p: {"alpha": b, "beta": a}),
    "ZeroInflatedBinomial": (COUNTS, lambda m, a, b, p: {"psi": p, "n": 6, "p": 1 / (1 + a)}),
    "ZeroInflatedNegativeBinomial": (COUNTS, lambda m, a, b, p: {"psi": p, "mu": a, "alpha": b}),
    "ZeroInflatedPoisson": (COUNTS, lambda m, a, b, p: {"psi": p, "mu": a}),
}


def covariance(t, k):
    steps = np.arange(k)
    return pt.exp(t[1]) * pt.tanh(t[2]) ** np.abs(steps[:, None] - steps) + np.diag(steps / 5)


def values(*shape):
    return np.random.default_rng(0).normal(size=shape)


SHARES, TALLIES = np.array([[0.2, 0.3, 0.5], [0.6, 0.1, 0.3]]), np.array([[1, 0, 4], [2, 2, 1]])
RING = np.roll(np.eye(5), 1, 0) + np.roll(np.eye(5), -1, 0)
START = {"init_dist": pm.Normal.dist()}
OTHERS = {
    "AR": (values(20), lambda t: {"rho": t[:2], "sigma": t[2], **START}),
    "CAR": (values(5), lambda t: {"mu": t[0] * X, "W": RING, "alpha": t[1], "tau": t[2]}),
    "Dirichlet": (SHARES, lambda t: {"a": pt.exp(t[:3])}),
    "DirichletMultinomial": (TALLIES, lambda t: {"n": 5, "a": pt.exp(t[:3])}),
    "EulerMaruyama": (
        values(12),
        lambda t: {"dt": 0.1, "sde_fn": lambda x, a, b: (-a * x, b), "sde_pars": (t[0], t[1]), **START},
    ),
    "GARCH11": (values(15), lambda t: {"omega": t[2], "alpha_1": t[0], "beta_1": t[1], "initial_vol": 1 + t[3]}),
    "GaussianRandomWalk": (values(12), lambda t: {"mu": t[0], "sigma": t[1], **START}),
    "ICAR": (values(5) - values(5).mean(), lambda t: {"W": RING.astype(int), "sigma": t[1]}),
    "KroneckerNormal": (
        values(4, 6),
        lambda t: {"mu": t[0] * np.ones(6), "covs": [covariance(t, 2), covariance(t, 3)]},
    ),
    "MatrixNormal": (
        values(2, 3),
        lambda t: {"mu": t[0] * values(2, 3), "rowcov": covariance(t, 2), "colcov": covariance(t, 3)},
    ),
    "Mixture": (
        REAL,
        lambda t: {"w": [t[0], 1 - t[0]], "comp_dists": [pm.Exponential.dist(t[1]), pm.Normal.dist(t[3], t[2])]},
    ),
    "Multinomial": (TALLIES, lambda t: {"n": 5, "p": pt.special.softmax(t[:3])}),
    "MvGaussianRandomWalk": (
        values(6, 2),
        lambda t: {"mu": t[:2], "cov": covariance(t, 2), "init_dist": pm.MvNormal.dist(np.zeros(2), np.eye(2))},
    ),
    "MvNormal": (values(7, 3), lambda t: {"mu": t[:3], "cov": covariance(t, 3)}),
    "MvNormal large": (values(70, 6), lambda t: {"mu": t[0] * np.ones(6), "cov": covariance(t, 6)}),
    "MvNormal precision": (values(7, 3), lambda t: {"mu": t[:3], "tau": covariance(t, 3)}),
    "MvStudentT": (values(7, 3), lambda t: {"nu": 4 + t[3], "mu": t[:3], "scale": covariance(t, 3)}),
    "MvStudentTRandomWalk": (
        values(6, 2),
        lambda t: {
            "nu": 4 + t[3],
            "mu": t[:2],
            "scale": covariance(t, 2),
            "init_dist": pm.MvNormal.dist(np.zeros(2), np.eye(2)),
        },
    ),
    "OrderedMultinomial": (TALLIES, lambda t: {"eta": t[3] * X[:2], "cutpoints": t[:2], "n": 5}),
    "RandomWalk": (values(12), lambda t: {"innovation_dist": pm.StudentT.dist(3 + t[2], t[0], sigma=t[1]), **START}),
    "StickBreakingWeights": (SHARES, lambda t: {"alpha": t[1], "K": 2}),
    "Wishart": (np.array([[2.0, 0.3], [0.3, 1.0]]), lambda t: {"nu": 4 + t[0], "V": covariance(t, 2)}),
    "ZeroSumNormal": (values(5) - values(5).mean(), lambda t: {"sigma": t[1]}),
}
# Those with no continuous parameter or no density, wrappers, aliases, and priors that other tests cover.
NOT_SWEPT = {
    *("Censored", "Truncated", "CustomDist", "DensityDist", "Continuous", "Discrete", "Distribution", "Lognormal"),
    *("DiracDelta", "DiscreteUniform", "Flat", "HalfFlat", "HyperGeometric", "Interpolated", "Simulator"),
    *("LKJCholeskyCov", "LKJCorr", "PolyaGamma", "SymbolicRandomVariable"),
}


def central(function, theta, step=1e-3):
    def slope(move):
        return np.dot([1, -8, 8, -1], [np.atleast_1d(function(theta + k * move)) for k in (-2, -1, 1, 2)]) / (12 * step)

    return np.squeeze([slope(move) for move in step * np.eye(len(theta))])


@np.errstate(all="ignore")
def check(model, theta=THETA, differenced=False, rtol=1e-6, missing=0.0):
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        expected = model.compile_fn(model.logp(), mode=pytensor.Mode("py", "fast_compile"))({"t": theta})
    density = density_of(problem_of(model, ()))
    assert density.distrust_wrong_rules(theta) == differenced
    value, gradient, hessian = density.evaluate(theta, 2)
    assert np.isfinite(expected)
    assert value == pytest.approx(expected + missing, rel=1e-10)
    np.testing.assert_allclose(np.hstack(native_density(density, theta)(theta)), [value, *gradient], 1e-9, 1e-9)
    np.testing.assert_allclose(gradient, central(lambda t: density.evaluate(t, 0).value, theta), 1e-7, 1e-8)
    np.testing.assert_allclose(hessian, central(lambda t: density.evaluate(t, 1).gradient, theta), rtol, rtol / 10)


def test_the_sweep_is_complete():
    listed = {name for name in pm.distributions.__all__ if inspect.isclass(getattr(pm, name))}
    assert listed - NOT_SWEPT - set(UNIVARIATE) - set(OTHERS) == set()


@pytest.mark.parametrize("name", UNIVARIATE)
def test_plain(name):
    observed, arguments = UNIVARIATE[name]
    with pm.Model() as model:
        getattr(pm, name)("y", **arguments(*parts(pm.Flat("t", shape=4))), observed=observed)
    check(model)


WRAPPERS = ("Censored", "Truncated")
SIDES = ("lower", "upper", "both")
WITHOUT_CDF = ("AsymmetricLaplace", "HalfStudentT", "Rice", "SkewNormal", "VonMises")
MIXTURES = (
    *("HurdleGamma", "HurdleLogNormal", "HurdleNegativeBinomial", "HurdlePoisson", "NormalMixture"),
    *("ZeroInflatedBinomial", "ZeroInflatedNegativeBinomial", "ZeroInflatedPoisson"),
)
# What PyMC cannot censor or truncate, and its error. A case that a release adds fails here, and then joins the sweep.
REFUSED = {
    **dict.fromkeys(product(WITHOUT_CDF, WRAPPERS), (NotImplementedError, "LogCDF method not implemented")),
    **dict.fromkeys(product(MIXTURES, ["Truncated"]), (NotImplementedError, "Truncation not implemented")),
    **dict.fromkeys(product(["BetaBinomial"], WRAPPERS), (TypeError, "logcdf expects a scalar value")),
}
# PyMC accepts a Categorical, but its own value is NaN.
ACCEPTED = [case for case in product(UNIVARIATE, WRAPPERS) if case not in REFUSED and case[0] != "Categorical"]


def limited(name, wrapper, sides):
    """A model of the distribution, censored or truncated at the second value from either end of its sample."""
    observed, arguments = UNIVARIATE[name]
    low, high = np.sort(observed)[[1, -2]]
    limits = {"lower": None if sides == "upper" else low, "upper": None if sides == "lower" else high}
    with pm.Model() as model:
        dist = getattr(pm, name).dist(**arguments(*parts(pm.Flat("t", shape=4))))
        getattr(pm, wrapper)("y", dist, **limits, observed=np.clip(observed, *limits.values()))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("sides", SIDES)
@pytest.mark.parametrize(("name", "wrapper"), ACCEPTED)
def test_censored_and_truncated(name, wrapper, sides):
    check(limited(name, wrapper, sides))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", ["Normal", "Gamma", "Poisson"])
def test_the_commonest_censored_and_truncated(name, wrapper):
    """A part of the slow sweep, so that the quick tests meet both wrappers."""
    check(limited(name, wrapper, "both"))


@pytest.mark.parametrize(("name", "wrapper"), REFUSED)
def test_pymc_refuses_what_the_sweep_leaves_out(name, wrapper):
    error, message = REFUSED[name, wrapper]
    for sides in SIDES:
        with pytest.raises(error, match=message):
            limited(name, wrapper, sides).logp()


# Each area of the ring has 2 neighbours, and the nonzero eigenvalues of its Laplacian multiply to 25.
LEFT_OUT_BY_PYMC = {"CAR": -2.5 * np.log(np.pi), "ICAR": np.log(25 * 5) / 2 - 2 * np.log(2 * np.pi * THETA[1] ** 2)}


@pytest.mark.parametrize("name", OTHERS)
def test_multivariate_and_series(name):
    observed, arguments = OTHERS[name]
    with pm.Model() as model:
        getattr(pm, name.split()[0])("y", **arguments(pm.Flat("t", shape=4)), observed=observed)
    # PyTensor's second derivative of eigh is NaN.
    check(model, missing=LEFT_OUT_BY_PYMC.get(name, 0.0))
