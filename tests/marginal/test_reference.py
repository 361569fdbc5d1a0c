"""Marginal fits against stored answers and closed forms."""

import pickle

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import mapfit
from tests import reference

# What docs/limits.md promises where random effects are integrated out.
ACCURACY = 1e-5


def effects(style, name, scale, size):
    if style == "centred":
        return pm.Normal(name, 0, scale, shape=size)
    return pm.Deterministic(name, pm.Normal(f"{name}_z", shape=size) * scale)


def cbpp(style):
    case, d = reference.load("cbpp_glmm_laplace")
    X = np.column_stack([np.ones(len(d)), d.period_2, d.period_3, d.period_4])
    with pm.Model() as model:
        b = pm.Flat("b", shape=4)
        u = effects(style, "u", pm.HalfFlat("sd"), 15)
        pm.Binomial("y", d["size"], logit_p=X @ b + u[d.herd - 1], observed=d.incidence)
    return case, model


def sleepstudy(style):
    case, d = reference.load("sleepstudy_lmm")
    with pm.Model() as model:
        b, sd, corr = pm.Flat("b", shape=2), pm.HalfFlat("sd", shape=2), pm.Uniform("corr", -1, 1)
        if style == "centred":
            cov = pt.stack([[sd[0] ** 2, corr * sd[0] * sd[1]], [corr * sd[0] * sd[1], sd[1] ** 2]])
            u = pm.MvNormal("u", np.zeros(2), cov, shape=(18, 2))
        else:
            chol = pt.stack([[sd[0], 0.0], [corr * sd[1], pt.sqrt(1 - corr**2) * sd[1]]])
            u = pm.Deterministic("u", pm.Normal("u_z", shape=(18, 2)) @ chol.T)
        subject, days = np.unique(d.subject, return_inverse=True)[1], d.days.to_numpy()
        mean = b[0] + u[subject, 0] + (b[1] + u[subject, 1]) * days
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=d.reaction)
    return case, model


@pytest.mark.parametrize("style", ["centred", "standardised"])
@pytest.mark.parametrize("build", [cbpp, sleepstudy])
def test_reference_cases(build, style):
    case, model = build(style)
    fit = mapfit.fit(model)
    reference.assert_matches(case, fit.params, fit.bse, fit.llf)
    assert (fit.nobs, fit.n_params) == (case["nobs"], len(case["params"]))
    expected = np.column_stack(list(case["random_effects"].values()))
    table = fit.random_effects if style == "centred" else fit.summary("u").table
    modes = table.estimate.to_numpy().reshape(expected.shape)
    np.testing.assert_allclose(modes / expected.std(axis=0), expected / expected.std(axis=0), atol=case["rtol"])
    np.testing.assert_allclose(np.linalg.inv(fit.information), fit.cov_params(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("style", ["centred", "standardised"])
@pytest.mark.parametrize("build", [cbpp, sleepstudy])
def test_reference_profiles_and_tests(build, style):
    case, model = build(style)
    fit = mapfit.fit(model)
    labels = dict(zip(case["params"], fit.params.index, strict=True))
    limits = fit.conf_int(method="profile", params=[labels[name] for name in case["profile_ci"]])
    for name, expected in case["profile_ci"].items():
        size = max(np.abs(expected).max(), case["se"][name])
        np.testing.assert_allclose(limits.loc[labels[name]], expected, rtol=0, atol=case["rtol_profile"] * size)
    test = fit.lr_test({labels[name]: value for name, value in case["lr_test"]["null"].items()})
    assert test.statistic == pytest.approx(case["lr_test"]["statistic"], rel=1e-5, abs=1e-6)


def four_effects(style, y=(-1.2, 0.3, 0.8, 2.1)):
    with pm.Model() as model:
        mu, tau = pm.Flat("mu"), pm.HalfFlat("tau")
        u = pm.Normal("u", mu, tau, shape=4) if style == "centred" else mu + tau * pm.Normal("z", shape=4)
        pm.Normal("y", u, 1, observed=y)
    return model


@pytest.mark.parametrize("style", ["centred", "standardised"])
def test_four_effects_each_seen_once(style):
    fit = mapfit.fit(four_effects(style))
    total = np.var([-1.2, 0.3, 0.8, 2.1])  # each response is Normal(mu, 1 + tau ** 2)
    tau = np.sqrt(total - 1)
    errors = [np.sqrt(total / 4), total * np.sqrt(2 / 4) / (2 * tau)]
    np.testing.assert_allclose([fit.params, fit.bse], [[0.5, tau], errors], rtol=ACCURACY)
    assert "Random effects" in str(fit)
    variance = fit.params["tau"] ** 2
    expected = np.sqrt((variance if style == "centred" else 1) / (1 + variance))
    np.testing.assert_allclose(fit.random_effects.std_error, expected)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fit)).random_effects, fit.random_effects, atol=1e-12)


def test_the_joint_mode_is_doubtful():
    with pytest.warns(mapfit.FitWarning, match="tau"):
        fit = mapfit.fit(four_effects("centred"), random=())
    assert np.isnan(fit.bse["tau"])


@pytest.mark.parametrize("style", ["centred", "standardised"])
@pytest.mark.parametrize("shift", [0, 1000])
def test_a_variance_of_zero_is_a_boundary(style, shift):
    y = np.array([0.1, 0.3, 0.8, 1.0]) + shift
    with pytest.warns(mapfit.FitWarning, match="edge"):
        fit = mapfit.fit(four_effects(style, y))
    assert [(f.kind, f.parameters) for f in fit.diagnostics] == [("boundary", ("tau",))]
    np.testing.assert_allclose([*fit.params, fit.bse["mu"]], [y.mean(), 0, 0.5], rtol=1e-6)
    assert fit.llf == pytest.approx(stats.norm.logpdf(y, y.mean()).sum())
    assert mapfit.fit(four_effects(style, y), fixed={"tau": 0}).llf == pytest.approx(fit.llf)


def check_against(fit, loglike):
    """The fit is the maximum of an independently written likelihood, with its Hessian, to the promised accuracy."""
    theta, errors = fit.params.to_numpy(), fit.bse.to_numpy()
    assert fit.llf == pytest.approx(loglike(theta), rel=1e-8)

    def in_standard_errors(t):
        return loglike(theta + t * errors)

    # With this step, rounding and truncation each put about 1e-7 into the differences.
    origin, step = np.zeros(len(theta)), 1e-3
    gradient = approx_fprime(origin, in_standard_errors, step, centered=True)
    covariance = np.linalg.inv(-approx_hess(origin, in_standard_errors, step))
    np.testing.assert_allclose(covariance @ gradient, 0, atol=ACCURACY)
    np.testing.assert_allclose(np.sqrt(np.diag(covariance)), 1, rtol=ACCURACY)


@pytest.mark.parametrize("design", ["nested", "crossed", "matrix", "walk", "cumulative", "process"])
def test_gaussian_effects_against_the_dense_marginal(design):
    rng, n = np.random.default_rng(1), 150
    inner, other = rng.integers(30, size=n), rng.integers(9, size=n)
    second = inner // 3 if design == "nested" else other
    Z1, Z2 = np.eye(30)[inner], np.eye(10)[second]
    steps = np.arange(30)
    shapes = {"walk": np.minimum.outer(steps, steps), "cumulative": np.minimum.outer(steps, steps) + 1}
    K = (shapes | {"process": 0.7 ** np.abs(steps[:, None] - steps)}).get(design, np.eye(30))
    start = np.ones((30, 30)) * (design == "walk")
    y = 1 + Z1 @ rng.multivariate_normal(np.zeros(30), K) + Z2 @ rng.normal(size=10) + rng.normal(size=n)
    with pm.Model():
        mu, sd = pm.Flat("mu"), pm.HalfFlat("sd", shape=3)
        if design == "walk":
            u = pm.GaussianRandomWalk("u", sigma=sd[0], init_dist=pm.Normal.dist(), steps=29)
        elif design == "cumulative":
            u = pm.Normal("u", shape=30).cumsum() * sd[0]
        elif design == "process":
            u = pm.MvNormal("u", np.zeros(30), sd[0] ** 2 * K)
        else:
            u = pm.Normal("u", shape=30) * sd[0]
        v = pm.Normal("v", 0, sd[1], shape=10)
        pm.Normal("y", mu + (Z1 @ u + Z2 @ v if design == "matrix" else u[inner] + v[second]), sd[2], observed=y)
        fit = mapfit.fit(random=["u", "v"])

    def loglike(t):
        cov = Z1 @ (t[1] ** 2 * K + start) @ Z1.T + t[2] ** 2 * Z2 @ Z2.T + t[3] ** 2 * np.eye(n)
        return stats.multivariate_normal.logpdf(
            y, np.full(n, t[0]), stats.Covariance.from_cholesky(np.linalg.cholesky(cov))
        )

    check_against(fit, loglike)


def binary_pairs():
    rng, group = np.random.default_rng(2), np.repeat(np.arange(400), 2)
    x = rng.normal(size=800)
    y = rng.random(800) < special.expit(x + 2 * rng.normal(size=400)[group])
    with pm.Model() as model:
        b = pm.Flat("b", shape=2)
        pm.Bernoulli("y", logit_p=b[0] + b[1] * x + effects("centred", "u", pm.HalfFlat("sd"), 400)[group], observed=y)
    return model, x, y


def test_a_poor_laplace_approximation_is_reported_and_quadrature_mends_it():
    model, x, y = binary_pairs()
    with pytest.warns(mapfit.FitWarning, match="quadrature="):
        laplace = mapfit.fit(model, quadrature=1)
    assert [f.kind for f in laplace.diagnostics] == ["approximation"]
    assert "sd" in laplace.diagnostics[0].parameters
    assert laplace.converged
    assert laplace.bse.notna().all()
    z = np.linspace(-9, 9, 601)

    def loglike(t):
        p = special.expit(np.where(y, 1, -1)[:, None] * ((t[0] + t[1] * x)[:, None] + t[2] * z))
        return np.log(integrate.trapezoid(p[::2] * p[1::2] * stats.norm.pdf(z), z)).sum()

    check_against(mapfit.fit(model, quadrature=41), loglike)


def test_a_stochastic_frontier_against_its_closed_form():
    rng = np.random.default_rng(3)
    y = 2 - np.abs(rng.normal(size=300)) + 0.5 * rng.normal(size=300)
    with pm.Model():
        level, noise = pm.Flat("level"), pm.HalfFlat("noise")
        pm.Normal("y", level - pm.HalfNormal("waste", pm.HalfFlat("spread"), shape=300), noise, observed=y)
        fit = mapfit.fit(quadrature=150)
    exact = stats.skewnorm.fit(y)
    assert fit.llf == pytest.approx(stats.skewnorm.logpdf(y, *exact).sum(), abs=2e-3)
    assert fit.params["level"] == pytest.approx(exact[1], abs=1e-3)
    assert (fit.random_effects.estimate > 0).all()


def test_a_singular_covariance_is_a_boundary_however_it_is_declared():
    rng, group = np.random.default_rng(5), np.arange(150) % 15
    X = np.column_stack([np.ones(150), rng.normal(size=150)])
    noise = rng.normal(size=150)
    for rows in (group == g for g in range(15)):  # so that every group has exactly the same slope
        noise[rows] -= X[rows] @ np.linalg.lstsq(X[rows], noise[rows])[0]
    y, fits = X.sum(axis=1) + rng.normal(size=15)[group] + noise, []
    for centred in (False, True):
        with pm.Model(), pytest.warns(mapfit.FitWarning, match="edge"):  # noqa: PT031
            b, sigma = pm.Flat("b", shape=2), pm.HalfFlat("sigma")
            chol = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))[0]
            if centred:
                u = pm.MvNormal("u", np.zeros(2), chol=chol, shape=(15, 2))
            else:
                u = pm.Normal("z", shape=(15, 2)) @ chol.T
            pm.Normal("y", ((b + u[group]) * X).sum(axis=1), sigma, observed=y)
            fits.append(mapfit.fit(priors=False, progressbar=False))
    assert [[(f.kind, f.parameters) for f in fit.diagnostics] for fit in fits] == [[("boundary", ("chol[2]",))]] * 2
    np.testing.assert_allclose(*([fit.params, fit.bse] for fit in fits), rtol=ACCURACY, atol=1e-6)


def test_a_normal_effect_as_a_poisson_mean():
    group = np.arange(100) % 10
    y = np.random.default_rng(0).poisson(20 + 3 * np.linspace(-2, 2, 10)[group])
    with pm.Model():
        pm.Poisson("y", pm.Normal("u", pm.HalfFlat("mean"), pm.HalfFlat("sd"), shape=10)[group], observed=y)
        fit = mapfit.fit(quadrature=9)
    u = np.linspace(1, 60, 2000)
    rows = np.exp(stats.poisson.logpmf(y[:, None], u).reshape(10, 10, -1).sum(axis=0))
    check_against(fit, lambda t: np.log(integrate.trapezoid(rows * stats.norm.pdf(u, *t), u)).sum())


def test_effects_with_several_peaks_or_a_corner_get_a_reason_and_not_a_long_wait():
    rng, group = np.random.default_rng(0), np.arange(100) // 2
    y = rng.normal(0, 2, 50)[group] + rng.standard_t(2, 100)
    with pm.Model(), pytest.warns(mapfit.FitWarning):  # noqa: PT031
        u = pm.Normal("u", pm.Flat("mu"), pm.HalfFlat("tau"), shape=50)
        pm.StudentT("y", nu=2, mu=u[group], sigma=pm.HalfFlat("sigma"), observed=y)
        fit = mapfit.fit(quadrature=1, progressbar=False)
    assert [finding.kind for finding in fit.diagnostics] == ["not_converged", "approximation"]
    with pm.Model():
        pm.Laplace("y", pm.Normal("u", 0, pm.HalfFlat("tau"), shape=50)[group], 1, observed=y)
        with pytest.raises(mapfit.ModelError, match="corner"):
            mapfit.fit()


@pytest.mark.parametrize(
    "response",
    [
        lambda u: pm.Normal.dist(pt.floor(u)),
        lambda u: pm.Normal.dist(u + pt.round(u)),
        lambda u: pm.Normal.dist(pt.switch(u > 0, 1.0, 0.0)),
        lambda u: pm.Normal.dist(pt.switch(u > 0.3, u + 1, u)),
        lambda u: pm.Normal.dist(pt.special.softmax(u) + pt.floor(u)),
        lambda u: pm.Uniform.dist(u - 5, u + 5),
    ],
)
def test_a_step_in_an_effect_is_refused(response):
    y = np.random.default_rng(0).normal(size=20)
    with pm.Model():
        u = pm.Normal("u", 0, 1.5, shape=5)[np.arange(20) // 4]
        pm.Potential("y", pm.logp(response(u), y))
        pm.Normal("z", pm.Flat("a"), observed=y)
        with pytest.raises(mapfit.ModelError, match="jump"):
            mapfit.fit(random="u")


def test_a_mean_that_cancels_between_centred_effects_is_no_step():
    rng = np.random.default_rng(0)
    home, away = np.tile(np.nonzero(1 - np.eye(8)), 2)
    design = np.eye(8)[home] - np.eye(8)[away]
    y = rng.normal(0.3 + design @ rng.normal(size=8))
    with pm.Model():
        z = pm.Normal("z", shape=8)
        skill = pm.HalfFlat("sd") * (z - z.mean())
        pm.Normal("y", pm.Flat("advantage") + skill[home] - skill[away], observed=y)
        fit = mapfit.fit()
    covariance = np.eye(len(y)) + fit.params["sd"] ** 2 * design @ design.T
    assert fit.llf == pytest.approx(stats.multivariate_normal.logpdf(y - fit.params["advantage"], cov=covariance))


def test_pieces_that_meet_smoothly_are_integrated():
    y = np.random.default_rng(0).normal(size=(12, 5)) + np.linspace(-2, 2, 12)[:, None]
    with pm.Model():
        u = pm.Normal("u", 0, pm.HalfFlat("sd"), shape=(12, 1))
        pm.Normal("y", pm.Flat("a") + pt.switch(u > 0, 2 * u - pt.tanh(u), u), observed=y)
        fit = mapfit.fit(quadrature=41)
    grid = np.linspace(-10, 10, 2001)

    def loglike(t):
        rows = stats.norm.pdf(y[..., None], t[1] + np.where(grid > 0, 2 * grid - np.tanh(grid), grid)).prod(axis=1)
        return np.log(integrate.trapezoid(rows * stats.norm.pdf(grid, 0, t[0]), grid)).sum()

    assert fit.llf == pytest.approx(loglike(fit.params.to_numpy()), abs=1e-2)


def test_a_covariance_may_be_the_square_of_a_wide_matrix():
    y = np.random.default_rng(0).normal(size=(30, 2)) @ [[2.0, 1.0], [0.0, 2.0]]
    loadings = np.array([[1.0, 1.0, 0.0], [1.0, 0.0, 1.0]])
    with pm.Model(coords={"series": range(2), "source": range(3)}):
        wide = pm.Data("loadings", loadings, dims=("series", "source")) * pm.HalfFlat("sd", dims="source")
        pm.Normal("y", pm.MvNormal("u", cov=wide @ wide.T, shape=(30, 2)), 0.5, observed=y)
        fit = mapfit.fit(random="u")
    covariance = loadings * fit.params.to_numpy() ** 2 @ loadings.T + np.eye(2) / 4
    np.testing.assert_allclose(covariance, y.T @ y / 30, rtol=1e-6)
