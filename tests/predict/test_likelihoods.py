"""Every likelihood of PyMC's goes through predict, simulate and residuals, and is compared with PyMC's own draws."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import mapfit
from tests.hessian.test_distributions import COUNTS, OTHERS, POSITIVE, REAL, THETA, UNIVARIATE, parts

DRAWS = 10_000
PYTHON = pytensor.Mode("py", "fast_compile")
HAS_NO_MEAN = {"Cauchy", "HalfCauchy"}
HAS_LEVELS = {"Categorical", "OrderedLogistic", "OrderedProbit"}
# Series are compared with their recursions elsewhere, and PyMC cannot draw from an ICAR.
VECTORS = [name for name in OTHERS if not any(part in name for part in ("AR", "Walk", "Euler")) or name == "CAR"]
WRAPPED = {
    "truncated count": (COUNTS + 1, lambda m, a, b, p: {"dist": pm.Geometric.dist(p), "lower": 1, "upper": 7}),
    "truncated time": (POSITIVE, lambda m, a, b, p: {"dist": pm.LogNormal.dist(m, b), "upper": 3}),
    "censored count": (COUNTS, lambda m, a, b, p: {"dist": pm.Poisson.dist(a), "lower": None, "upper": 5}),
    "censored number": (REAL, lambda m, a, b, p: {"dist": pm.Normal.dist(m, a), "lower": -0.7, "upper": None}),
}
# These have a variance, but too heavy a tail for draws to show it unless their shape is raised.
LIGHTER = {
    "HalfStudentT": lambda m, a, b, p: {"nu": 6 + b, "sigma": a},
    "InverseGamma": lambda m, a, b, p: {"alpha": 6 + a, "beta": 3 * b},
    "Pareto": lambda m, a, b, p: {"alpha": 7 + a, "m": 2 * p},
    "SkewStudentT": lambda m, a, b, p: {"mu": m, "a": 4 + a, "b": 3 + b, "sigma": p},
    "StudentT": lambda m, a, b, p: {"mu": m, "sigma": a, "nu": 6 + b},
    "HurdleLogNormal": lambda m, a, b, p: {"psi": p, "mu": m, "sigma": b / 5},
    "LogNormal": lambda m, a, b, p: {"mu": m, "sigma": a / 3},
    "DiscreteWeibull": lambda m, a, b, p: {"q": p, "beta": a},
}


def fitted_and_drawn(family, y, arguments):
    """A fit that a tight prior holds at THETA, and draws from the distribution there."""
    with pm.Model() as model:
        family("y", **arguments(pm.Normal("t", THETA, 1e-4)), observed=y)
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        if np.ndim(y) == 1 and y.dtype.kind == "i":  # PyMC draws a truncated count by rejection, which is slow
            rv, counts = family.dist(**arguments(pytensor.tensor.as_tensor(THETA)), size=5), np.arange(300)
            masses = np.exp(pm.logp(rv, counts[:, None] * np.ones(5, int)).eval(mode=PYTHON))
            draws = np.column_stack([np.random.default_rng(1).choice(counts, DRAWS, p=p / p.sum()) for p in masses.T])
            return mapfit.fit(model), draws
        batch = np.shape(y)[: np.ndim(y) - model["y"].owner.op.ndim_supp]
        rv = family.dist(**arguments(pytensor.tensor.as_tensor(THETA)), size=(DRAWS, *batch))
        draws = pm.draw(rv, random_seed=1, mode=PYTHON).reshape(DRAWS, -1)
    return mapfit.fit(model), draws


def check(fit, draws, y, *, has_mean=True, has_levels=False):
    new = fit.predict(kind="observation", alpha=0.2)
    for limit, share in ((new.lower.to_numpy(), 0.1), (new.upper.to_numpy(), 0.9)):
        assert ((draws < limit - 1e-9).mean(axis=0) < share + 0.025).all()
        assert ((draws <= limit + 1e-9).mean(axis=0) > share - 0.025).all()
    position = special.ndtr(fit.residuals().to_numpy())
    assert ((draws < y).mean(axis=0) - 0.03 < position).all()
    assert ((draws <= y).mean(axis=0) + 0.03 > position).all()
    simulated = fit.simulate(300, random_seed=2)["y"].to_numpy().reshape(300, -1)
    assert stats.ks_2samp(simulated[:, -1], draws[:, -1], method="asymp").pvalue > 1e-4
    if not has_mean:
        assert new.estimate.isna().all()
        with pytest.raises(mapfit.ModelError, match="too heavy"):
            fit.predict()
        return
    mean, sd = draws.mean(axis=0), draws.std(axis=0)
    assert_allclose((new.estimate - mean) / sd, 0, atol=0.05)
    assert_allclose(new.std_error, sd, 0.07)
    assert_allclose(fit.residuals("pearson"), (y - new.estimate) / sd, 0.07, 0.01)
    if has_levels:
        shares = [np.bincount(column) / DRAWS for column in draws.T]
        assert_allclose(fit.predict().estimate.unstack(), shares, atol=0.02)
    else:
        assert_allclose(fit.predict().estimate, new.estimate)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*UNIVARIATE, *WRAPPED])
def test_a_univariate_likelihood(name):
    y, arguments = (UNIVARIATE | WRAPPED)[name]
    family = getattr(pm, name if name in UNIVARIATE else name.split()[0].title())
    fit, draws = fitted_and_drawn(family, y, lambda t: LIGHTER.get(name, arguments)(*parts(t)))
    if name == "VonMises":
        centre = fit.predict().estimate.to_numpy()
        draws, y = (centre + np.angle(np.exp(1j * (angles - centre))) for angles in (draws, y))
        assert_allclose(fit.residuals("response"), y - centre)
        assert_allclose(fit.predict(kind="observation").std_error, draws.std(axis=0), 0.03)
    else:
        check(fit, draws, y, has_mean=name not in HAS_NO_MEAN, has_levels=name in HAS_LEVELS)


@pytest.mark.slow
@pytest.mark.parametrize("name", VECTORS)
def test_a_multivariate_likelihood(name):
    y, arguments = OTHERS[name]
    shape = {"support_shape": np.shape(y)} if name == "ZeroSumNormal" else {}
    fit, draws = fitted_and_drawn(getattr(pm, name.split()[0]), y, lambda t: arguments(t) | shape)
    check(fit, draws, np.ravel(y))


def fit_of(declare, **coords):
    with pm.Model(coords=coords) as model:
        declare()
    return mapfit.fit(model)


def test_a_truncated_count_is_discrete():
    y = np.repeat([2, 3, 4, 5, 6], [41, 26, 16, 10, 7])
    fit = fit_of(lambda: pm.Truncated("y", pm.Geometric.dist(pm.Uniform("p", 0, 1)), lower=2, upper=6, observed=y))
    assert_allclose(fit.predict().estimate, y.mean())  # as in any exponential family
    assert fit.predict(kind="observation").loc[0, ["lower", "upper"]].tolist() == [2, 6]


@pytest.mark.parametrize(
    "declare",
    [
        lambda s, y: pm.StudentT("y", 0.7, sigma=s, observed=y),
        lambda s, y: pm.InverseGamma("y", 0.9, s, observed=y),
        lambda s, y: pm.MvStudentT("y", 1, mu=np.zeros(2), scale=s * np.eye(2), observed=y.reshape(-1, 2)),
        lambda s, y: pm.Mixture("y", [0.5, 0.5], [pm.Normal.dist(0, s), pm.StudentT.dist(0.5)], observed=y),
    ],
)
def test_a_mean_that_does_not_exist_is_refused(declare):
    fit = fit_of(lambda: declare(pm.HalfFlat("s"), np.array([0.3, 0.8, 1.1, 1.9, 2.7, 0.9])))
    with pytest.raises(mapfit.ModelError, match="too heavy for a mean"):
        fit.predict()
    with pytest.raises(mapfit.ModelError, match="too heavy for a mean"):
        fit.residuals("response")


def test_an_angle_near_the_seam_is_measured_round_the_circle():
    y = np.random.default_rng(2).vonmises(3.1, 4, 50)
    fit = fit_of(lambda: pm.VonMises("y", pm.Flat("mu"), pm.HalfFlat("kappa"), observed=y))
    centre = stats.circmean(y, np.pi, -np.pi)
    peer, deviations = stats.vonmises(fit.params["kappa"]), np.angle(np.exp(1j * (y - centre)))
    new = fit.predict(kind="observation").iloc[0]
    assert new.estimate == pytest.approx(centre)
    assert new.std_error == pytest.approx(np.hypot(peer.std(), fit.bse["mu"]), 1e-6)
    assert_allclose([new.lower - centre, new.upper - centre], peer.interval(0.95), 0.1)
    assert_allclose(fit.residuals("response"), deviations, atol=1e-6)
    assert_allclose(fit.residuals(), special.ndtri(peer.cdf(deviations)), atol=1e-5)


def test_a_mixture_of_angles_has_a_mean_direction():
    y = np.random.default_rng(2).vonmises(3.1, 4, 50)
    fit = fit_of(lambda: pm.Mixture("y", [0.5, 0.5], pm.VonMises.dist([2.8, -3.0], pm.HalfFlat("kappa")), observed=y))
    assert_allclose(fit.predict().estimate, np.angle(np.exp(2.8j) + np.exp(-3j)))


TABLE = np.array([[1, 2, 4.0, 3], [np.nan, 3, 6, 4], [2, 0, 1, 2]])


@pytest.mark.filterwarnings("ignore:Data in y contains missing")
@pytest.mark.parametrize(("shape", "axis"), [((4,), 0), ((3, 1), 1), ((), None)])
def test_a_table_with_a_gap(shape, axis):
    fit = fit_of(lambda: pm.Normal("y", pm.Flat("mu", shape=shape), pm.HalfFlat("s"), observed=TABLE))
    means = np.broadcast_to(np.nanmean(TABLE, axis=axis, keepdims=True), TABLE.shape)
    assert_allclose(fit.predict().estimate.unstack(), means)
    assert_allclose(fit.residuals("response"), (TABLE - means)[~np.isnan(TABLE)], atol=1e-8)
    assert_allclose(fit.simulate(400, random_seed=1)["y"].mean("draw"), means, atol=0.3)
    assert fit.bootstrap(3, random_seed=1).notna().all(axis=None)


@pytest.mark.filterwarnings("ignore:The `pymc.dims` module is experimental")
@pytest.mark.parametrize(("dim", "axis"), [("a", 1), ("b", 0)])
def test_named_dims_in_any_order(dim, axis):
    import pymc.dims as pmd

    y = np.nan_to_num(TABLE, nan=5)
    observed = pmd.as_xtensor(y, dims=("a", "b"))

    def declare():
        pmd.Normal("y", pmd.Flat("mu", dims=dim), pmd.HalfFlat("s"), observed=observed, dims=("a", "b"))

    fit, means = fit_of(declare, a=list("xyz"), b=range(4)), np.broadcast_to(y.mean(axis, keepdims=True), y.shape)
    assert_allclose(fit.predict().estimate.unstack(), means)
    assert_allclose(fit.simulate(400, random_seed=1)["y"].mean("draw"), means, atol=0.3)


def test_a_kronecker_normal_with_a_mean_for_each_row():
    cov, y = np.array([[1, 0.4], [0.4, 2]]), np.random.default_rng(0).normal(size=(20, 4)) + 1
    fit = fit_of(lambda: pm.KroneckerNormal("y", pm.Flat("m") * np.ones((20, 4)), [cov, cov], sigma=0.5, observed=y))
    weights = np.linalg.solve(np.kron(cov, cov) + 0.25 * np.eye(4), np.ones(4))
    assert_allclose(fit.predict().estimate, y.mean(axis=0) @ weights / weights.sum())


@pytest.mark.parametrize(
    ("declare", "y", "most"),
    [
        (lambda m, y: pm.Poisson("y", m, observed=y), [0, 0, 1, 0], np.inf),
        (lambda m, y: pm.Bernoulli("y", m, observed=y), [1, 1, 1, 0], 1),
        (lambda m, y: pm.Binomial("y", 3, m, observed=y), [3, 3, 2, 3], 3),
        (lambda m, y: pm.Gamma("y", alpha=0.5, beta=0.5 / m, observed=y), [0.1, 2.0, 0.4, 1.0], np.inf),
    ],
)
def test_the_limits_of_a_mean_stay_inside_the_support(declare, y, most):
    fit = fit_of(
        lambda: declare(
            pm.Flat("a", initval=0.25) + pm.Flat("b", initval=0.25) * pm.Data("x", [1, 1, 1, 1, 0, 0, 0, 0]), y * 2
        )
    )
    table = fit.predict()
    assert_allclose(table.estimate, np.mean(y), 1e-6)
    assert ((table.lower > 0) & (table.upper < most)).all()


def test_a_normal_truncated_on_one_side_has_errors():
    y = np.random.default_rng(0).normal(size=30)
    fit = fit_of(lambda: pm.Truncated("y", pm.Normal.dist(pm.Flat("mu"), pm.HalfFlat("s")), lower=-50, observed=y))
    assert_allclose(fit.predict().std_error, y.std() / 30**0.5, 1e-6)
