"""Random terms: their meaning, the maximum that they reach, and what can be asked of the fit."""

import re

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess
from threadpoolctl import ThreadpoolController

import mapfit
from mapfit.distributions.correlations import LKJCorrelations
from mapfit.numerics import threads
from mapfit.numerics.dense_cholesky import DenseFactor
from mapfit.posterior.propriety import propriety
from tests.formula.support import draw, evaluate
from tests.reference import load

SLEEP = load("sleep_correlated", "analyses.json")[1]


def grouped(seed, intercepts=1.0, slopes=0.0, groups=15, each=8):
    random = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), each)
    x, z = random.normal(size=(2, len(g)))
    a, b = random.normal(size=(2, groups))
    mean = intercepts * a[g] + (0.5 + slopes * b[g]) * x
    return pd.DataFrame({"g": g, "x": x, "z": z, "y": mean + random.normal(size=len(g))})


def highest(data, slopes):
    """The maximum of y ~ x + (slopes | g) for balanced groups, over a factor, with the rest solved for."""
    groups, n, k = data.g.nunique(), len(data), len(slopes) + 1
    both = np.column_stack([np.ones(n), data.x, data.y])
    design = np.column_stack([np.ones(n), data[slopes]]).reshape(groups, -1, k)

    def loss(entries):
        lower = np.zeros((k, k))
        lower[np.tril_indices(k)] = entries
        scaled = design @ lower
        inner, cross = scaled.mT @ scaled + np.eye(k), scaled.mT @ both.reshape(groups, -1, 3)
        squares = 1 / np.linalg.inv(both.T @ both - (cross.mT @ np.linalg.solve(inner, cross)).sum(axis=0))[-1, -1]
        return (np.linalg.slogdet(inner)[1].sum() + n * (1 + np.log(2 * np.pi * squares / n))) / 2

    starts = np.random.default_rng(0).normal(size=(2, k * (k + 1) // 2)) / 2
    return -min(optimize.minimize(loss, start).fun for start in starts)


@pytest.mark.parametrize("name", ["sleep_correlated", "sleep_independent", "owls_zero_inflated"])
def test_reference(name):
    case, data = load(name, "analyses.json")
    fit = mapfit.fit(mapfit.regression(case["formula"], data, case["family"]), quadrature=1)
    assert fit.llf == pytest.approx(case["loglik"], abs=1e-5)
    np.testing.assert_allclose(fit.params[list(case["params"])], list(case["params"].values()), rtol=2e-4)
    np.testing.assert_allclose(fit.bse[list(case["se"])], list(case["se"].values()), rtol=2e-4)


@pytest.mark.parametrize(
    ("terms", "labels"),
    [
        ("(1 | a / b)", ["sd_a[Intercept]", "sd_a:b[Intercept]"]),
        ("(1|a:b) + (0 + x | b:a)", ["sd_a:b[Intercept]", "sd_a:b[x]"]),
        ("(x||a) + ((1 | `c d`))", ["sd_a[Intercept]", "sd_a[x]", "sd_c d[Intercept]"]),
        ("(0 + b | a)", ["sd_a[b[p]]", "sd_a[b[q]]", "corr_a[b[p], b[q]]"]),
        (
            "(1|a) + (x + I((x > 0) | (x < -1)) - 1 || a)",
            ["sd_a[Intercept]", "sd_a[x]", "sd_a[I((x > 0) | (x < -1))]"],
        ),
    ],
)
def test_labels(terms, labels):
    data = grouped(0).assign(a=lambda d: d.g // 3, b=["p", "q"] * 60, **{"c d": lambda d: d.g % 4})
    model = mapfit.regression(f"y ~ x + {terms}", data)
    found = [
        f"{variable.name}[{label}]"
        for variable in model.free_RVs
        if variable.name.startswith(("sd_", "corr_"))
        for label in model.coords[model.named_vars_to_dims[variable.name][0]]
    ]
    assert found == labels
    assert model.coords["term"] == ("Intercept", "x")


def test_the_likelihood_of_nested_and_crossed_terms_is_a_multivariate_normal():
    data = grouped(1, slopes=0.5).assign(a=lambda d: d.g // 3, b=lambda d: d.g % 3, c=np.arange(120) % 7)
    point = {"beta": [0.1, 0.4], "sd_a": [0.7, 0.3, 0.4], "corr_a": [0.5, -0.2, 0.3], "sd_a:b": 0.6, "sd_c": 0.2}
    model = mapfit.regression("y ~ x + (x + z | a) + (1 | a:b) + (1 | c)", data)
    fit = mapfit.fit(model, fixed=point)

    def same(column):
        return np.equal.outer(*[data[column].to_numpy()] * 2)

    design = np.column_stack([np.ones(120), data.x, data.z]) * point["sd_a"]
    correlations = np.array([[1, 0.5, -0.2], [0.5, 1, 0.3], [-0.2, 0.3, 1]])
    covariance = same("a") * (design @ correlations @ design.T) + 0.36 * same("g") + 0.04 * same("c")
    covariance += fit.params["sigma"] ** 2 * np.eye(120)
    assert fit.llf == pytest.approx(stats.multivariate_normal.logpdf(data.y, 0.1 + 0.4 * data.x, covariance))


@pytest.mark.parametrize(
    ("seed", "intercepts", "slopes", "columns"),
    [
        (0, 1, 0, ["x"]),
        (1, 0, 0, ["x"]),
        (3, 1, 0, ["x"]),
        (7, 0, 0.15, ["x", "z"]),
        (19, 0, 0.4, ["x", "z"]),
        (59, 0.2, 0.4, ["x", "z"]),
    ],
)
def test_a_singular_covariance_is_a_boundary_that_is_found_quickly(seed, intercepts, slopes, columns):
    data = grouped(seed, intercepts, slopes).assign(x=lambda d: d.x + 2)
    with pytest.warns(mapfit.FitWarning, match="edge of the parameter space"):
        fit = mapfit.fit(mapfit.regression(f"y ~ x + ({' + '.join(columns)} | g)", data))
    assert [finding.kind for finding in fit.diagnostics] == ["boundary"]
    assert fit.llf == pytest.approx(highest(data, columns), abs=1e-6)
    assert fit.optimizer.evaluations < 150
    assert np.isfinite(fit.bse["beta[x]"])


@pytest.mark.parametrize(("unit", "origin"), [(1e4, 0), (1e-4, 0), (1, 2000)])
def test_the_units_and_origin_of_a_slope_do_not_matter(unit, origin):
    data = SLEEP.assign(Days=SLEEP.Days * unit + origin)
    fit = mapfit.fit(mapfit.regression("Reaction ~ Days + (Days | Subject)", data))
    assert fit.llf == pytest.approx(-875.9696722, abs=1e-5)
    assert fit.params["sd_Subject[Days]"] * unit == pytest.approx(5.7168, rel=1e-4)
    assert fit.bse["beta[Days]"] * unit == pytest.approx(1.502234, rel=1e-4)


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("y ~ x + 1 | g", "in parentheses"),
        ("y ~ (1 | g) + (x | g)", "cannot be told apart"),
        ("y ~ (1 | one)", "in every row"),
        ("y ~ (1 | G)", "case matters"),
        ("y ~ (1 | )", "cannot be read"),
        ("y ~ (offset(x) | g)", "cannot be read"),
    ],
)
def test_refusals(formula, words):
    with pytest.raises(mapfit.ModelError, match=words):
        mapfit.regression(formula, grouped(0).assign(one="a"))


def test_clustered_errors_are_the_sandwich_of_the_groups_own_likelihoods():
    data = SLEEP.assign(pair=pd.factorize(SLEEP.Subject)[0] // 2)
    model = mapfit.regression("Reaction ~ Days + (Days | Subject)", data)
    plain, fit = mapfit.fit(model), mapfit.fit(model, cluster="pair")
    design, y = np.column_stack([np.ones(10), np.arange(10)]), data.Reaction.to_numpy().reshape(18, 10)

    def by_cluster(theta):
        covariance = np.outer(theta[2:4], theta[2:4]) * [[1, theta[4]], [theta[4], 1]]
        whole = design @ covariance @ design.T + theta[5] ** 2 * np.eye(10)
        return stats.multivariate_normal.logpdf(y, design @ theta[:2], whole).reshape(9, 2).sum(axis=1)

    theta, bread = plain.params.to_numpy(), plain.cov_params().to_numpy()
    scores = np.array([by_cluster(theta + step) - by_cluster(theta - step) for step in 1e-5 * np.eye(6)]) / 2e-5
    np.testing.assert_allclose(fit.bse, np.sqrt(np.diag(bread @ scores @ scores.T @ bread) * 9 / 8), rtol=1e-5)
    with pytest.raises(mapfit.ModelError, match="share the random effects"):
        mapfit.fit(model, cluster="Days")

    null = {"beta[Days]": 9.5}
    theta = mapfit.fit(model, fixed=null).params.to_numpy()
    scores = approx_fprime(theta, by_cluster, centered=True)
    influences = np.linalg.solve(approx_hess(theta, lambda x: by_cluster(x).sum()), scores.T)[1]
    expected = influences.sum() ** 2 / (influences @ influences * 9 / 8)
    assert fit.score_test(null)["statistic"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("effects", ["", " + (Days | Subject)"])
def test_clustered_errors_under_reml_are_those_of_generalised_least_squares(effects):
    data = SLEEP.iloc[np.arange(180) % 7 > 0]
    fit = mapfit.fit(mapfit.regression("Reaction ~ Days" + effects, data), reml=True, cluster="Subject")
    theta, covariance = fit.params.to_numpy(), np.zeros((2, 2))
    if effects:
        covariance = np.outer(theta[2:4], theta[2:4]) * [[1, theta[4]], [theta[4], 1]]
    information, scores = np.zeros((2, 2)), []
    for _, rows in data.groupby("Subject"):
        design = np.column_stack([np.ones(len(rows)), rows.Days])
        weighted = np.linalg.solve(design @ covariance @ design.T + theta[-1] ** 2 * np.eye(len(rows)), design)
        information += design.T @ weighted
        scores.append((rows.Reaction - design @ theta[:2]) @ weighted)
    influences = np.linalg.solve(information, np.transpose(scores))
    np.testing.assert_allclose(fit.cov_params().iloc[:2, :2], influences @ influences.T * 18 / 17, rtol=1e-6)
    assert "df" not in fit.to_frame()
    assert "Student" not in str(fit.summary())

    by_ml = mapfit.fit(mapfit.regression("Reaction ~ Days" + effects, data), cluster="Subject")
    np.testing.assert_allclose(fit.bse, by_ml.bse, rtol=0.15)
    for null in ({"beta[Days]": 10}, {"sigma": 0.95 * theta[-1]}):
        with pytest.warns(mapfit.FitWarning, match="refitted by maximum likelihood"):
            np.testing.assert_allclose(fit.score_test(null), by_ml.score_test(null), rtol=1e-4)


@pytest.mark.parametrize(("nodes", "tolerance"), [(1, 2e-2), (25, 1e-5)])
def test_clustered_errors_of_counts(nodes, tolerance):
    data = grouped(2, 0.6).assign(y=lambda d: np.random.default_rng(0).poisson(np.exp(d.y / 2)))
    model = mapfit.regression("y ~ x + (1 | g)", data, "poisson")
    plain, fit = (mapfit.fit(model, quadrature=nodes, cluster=cluster) for cluster in (None, "g"))
    z = np.linspace(-8, 8, 401)[:, None]

    def by_cluster(theta):
        rows = stats.poisson.logpmf(data.y.to_numpy(), np.exp(theta[0] + theta[1] * data.x.to_numpy() + theta[2] * z))
        return np.log(np.exp(rows.reshape(-1, 15, 8).sum(axis=2) - z**2 / 2).sum(axis=0))

    theta, bread = plain.params.to_numpy(), plain.cov_params().to_numpy()
    scores = np.array([by_cluster(theta + step) - by_cluster(theta - step) for step in 1e-5 * np.eye(3)]) / 2e-5
    np.testing.assert_allclose(fit.bse, np.sqrt(np.diag(bread @ scores @ scores.T @ bread) * 15 / 14), rtol=tolerance)


def test_marginal_effects_leave_out_the_groups():
    fit = mapfit.fit(mapfit.regression("Reaction ~ Days + (Days | Subject)", SLEEP))
    effects = mapfit.marginal_effects(fit)
    assert list(effects.index) == ["Days"]
    assert effects.estimate["Days"] == pytest.approx(10.46729, rel=1e-5)  # the modes add up to zero


@pytest.mark.filterwarnings("ignore::mapfit.FitWarning")
@pytest.mark.parametrize("sd", [0.0, 3.0])
@pytest.mark.parametrize("slope", ["1", "x"])
@pytest.mark.parametrize(("fixed", "fewest"), [("x", 3), ("x + I(1.0 * g)", 4)])
def test_a_flat_scale_needs_two_more_groups_than_coefficients_between_them(fixed, fewest, slope, sd):
    for groups in (fewest - 1, fewest):
        fit = mapfit.fit(mapfit.regression(f"y ~ {fixed} + ({slope} | g)", grouped(0, sd, groups=groups, each=20)))
        with np.errstate(all="ignore"):
            assert (propriety(fit._estimate).finding is None) == (groups == fewest)


def test_an_improper_posterior_names_the_priors_to_type():
    data = grouped(0, groups=2, each=20)
    with pytest.warns(mapfit.FitWarning, match="improper") as caught:
        mapfit.fit(mapfit.regression("y ~ x + (1 | g)", data.assign(y=data.y + 3 * data.g)), mcmc=True)
    [typed] = re.findall(r"priors=(\{.*\})", str(caught[-1].message))
    priors = eval(typed, {"pm": pm})
    model = mapfit.regression("y ~ x + (1 | g)", data.assign(y=data.y + 3 * data.g), priors=priors)
    assert list(priors) == ["sd_g"]
    with np.errstate(all="ignore"):
        assert propriety(mapfit.fit(model)._estimate).finding is None


@pytest.mark.parametrize("size", [2, 4])
def test_an_lkj_prior_has_the_marginals_and_the_density_that_it_should(size):
    distribution = LKJCorrelations.dist(size, 2.0, size=4000)
    draws, shape = draw(distribution), 1 + size / 2
    assert stats.kstest((draws[:, -1] + 1) / 2, stats.beta(shape, shape).cdf).pvalue > 0.01
    matrices = np.tile(np.eye(size), (3, 1, 1))
    first, second = np.triu_indices(size, 1)
    matrices[:, first, second] = matrices[:, second, first] = draws[:3]
    k = np.arange(1, size)
    halves = 2 + (size - k - 1) / 2
    constant = ((2 + size - k) * (size - k) * np.log(2) + (size - k) * special.betaln(halves, halves)).sum()
    found = evaluate(pm.logp(LKJCorrelations.dist(size, 2.0), draws[:3]))
    np.testing.assert_allclose(found, np.linalg.slogdet(matrices)[1] - constant, rtol=1e-9)


def test_a_covariance_of_zero_is_a_plain_boundary():
    data = grouped(0, intercepts=0.0)
    within = np.hstack([np.eye(15)[data.g], np.eye(15)[data.g] * data.x.to_numpy()[:, None]])
    data["y"] -= 0.9 * within @ np.linalg.lstsq(within, data.y)[0]
    with pytest.warns(mapfit.FitWarning, match=r"leaves corr_g\[Intercept, x\] without a meaning") as caught:
        fit = mapfit.fit(mapfit.regression("y ~ x + (x | g)", data))
    assert len(caught) == 1
    plain = mapfit.fit(mapfit.regression("y ~ x", data))
    np.testing.assert_allclose(fit.bse[plain.bse.index], plain.bse, rtol=1e-5)
    np.testing.assert_allclose(fit.lr_test({"sd_g[x]": 0}), [0, 2, 1], atol=1e-6)


@pytest.mark.parametrize(("slopes", "df"), [("x", 2), ("x + z", 3)])
@pytest.mark.filterwarnings("ignore:The likelihood is highest on the edge")
def test_a_null_scale_takes_its_correlations_with_it(slopes, df):
    data = grouped(1, slopes=0.4)
    full = mapfit.fit(mapfit.regression(f"y ~ x + ({slopes} | g)", data))
    null = mapfit.fit(mapfit.regression(f"y ~ x + ({slopes.replace('x', '1')} | g)", data))
    statistic = 2 * (full.llf - null.llf)
    expected = [statistic, df, stats.chi2.sf(statistic, [df - 1, df]).mean()]
    np.testing.assert_allclose(full.lr_test({"sd_g[x]": 0}), expected, rtol=1e-4)


def test_the_test_of_a_random_slope_does_not_depend_on_how_the_null_codes_its_coefficients():
    data = grouped(1, slopes=0.4)
    full = mapfit.fit(mapfit.regression("y ~ x + (x | g)", data))
    null = mapfit.fit(mapfit.regression("y ~ center(x) + (1 | g)", data))
    np.testing.assert_allclose(full.lr_test(null), full.lr_test({"sd_g[x]": 0}), rtol=1e-4)


def test_a_profile_inverts_its_small_factors_on_one_thread(monkeypatch):
    """With LAPACK's threads each took a thousand times as long on a busy machine, and the limits took minutes."""
    fit = mapfit.fit(mapfit.regression("y ~ x + (x | g)", grouped(1, slopes=0.4)))
    libraries, counts, inverse = ThreadpoolController().select(user_api="blas"), [], DenseFactor.inverse

    def counted(self):
        counts.extend(library.num_threads for library in libraries.lib_controllers)
        return inverse(self)

    monkeypatch.setattr(DenseFactor, "inverse", counted)
    monkeypatch.setattr(threads, "one_blas_thread", type(threads.one_blas_thread)())  # a worker already holds the first
    with libraries.limit(limits=2):
        fit.conf_int(method="profile", params="sigma")
    assert set(counts) == {1}


def test_a_null_scale_leaves_an_autocorrelation_with_no_p_value():
    y = np.random.default_rng(0).normal(size=(2, 60))
    with pm.Model():
        rho, scale = pm.Uniform("rho", -1, 1), pm.HalfFlat("scale")
        shocks = pm.Normal("shocks", shape=61)
        pm.Normal("y", scale * (shocks[1:] + rho * shocks[:-1]), 1, observed=y + y[0])
        fit = mapfit.fit(random=["shocks"], priors=False)
    with pytest.warns(mapfit.FitWarning, match="no p-value"):
        fit.lr_test({"scale": 0})


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("y ~ x + (x | g)", "normal", {}),
        ("y ~ x + (1 | g / half)", "normal", {"reml": True}),
        ("count ~ x + (1 | g)", "poisson", {"quadrature": 7}),
    ],
)
def test_a_cluster_that_is_drawn_twice_has_two_sets_of_effects(formula, family, options, monkeypatch):
    data = (
        grouped(2, slopes=1.0)
        .iloc[5:]
        .assign(half=lambda d: d.x > 0, count=lambda d: np.round(np.exp(d.y / 2 + d.g % 3)))
    )
    counts = np.array([3, 0, 1, 2, 0, 0, 1, 1, 2, 0, 1, 2, 0, 1, 1])
    monkeypatch.setattr("mapfit.resample.resampling._times_drawn", lambda *_: counts)
    drawn = pd.concat(data[data.g == g].assign(g=k) for k, g in enumerate(np.repeat(np.arange(15), counts)))
    fit, expected = (mapfit.fit(mapfit.regression(formula, x, family), **options) for x in (data, drawn))
    replicate = fit.bootstrap(1, cluster="g").iloc[0]
    np.testing.assert_allclose((replicate - expected.params) / expected.bse, 0, atol=1e-3)


def test_the_cluster_bootstrap_refuses_effects_that_clusters_share():
    fit = mapfit.fit(mapfit.regression("y ~ x + (1 | g)", grouped(0)))
    with pytest.raises(mapfit.ModelError, match="share the random effects"):
        fit.bootstrap(2, cluster=np.arange(120) % 7)


@pytest.mark.filterwarnings("ignore:The likelihood is highest on the edge")
def test_a_singular_correlation_matrix_leaves_the_rest_their_errors():
    data = grouped(59, 0.2, 0.4)
    fit = mapfit.fit(mapfit.regression("y ~ x + (x + z | g)", data), reml=True)
    assert [finding.kind for finding in fit.diagnostics] == ["boundary"]
    assert fit.to_frame()["df"].iloc[:2].between(10, 120).all()
    for effects in ("conditional", "average"):
        assert np.isfinite(fit.predict(effects=effects)[["estimate", "std_error"]]).all(axis=None)


@pytest.mark.filterwarnings("ignore:The likelihood is highest on the edge")
def test_a_singular_correlation_matrix_leaves_the_rest_their_clustered_errors():
    data = grouped(59, 0.2, 0.4)
    model = mapfit.regression("y ~ x + (x + z | g)", data)
    clustered, plain = mapfit.fit(model, cluster=data.g), mapfit.fit(model)
    assert [finding.kind for finding in clustered.diagnostics] == ["boundary"]
    assert (clustered.bse / plain.bse).iloc[:2].between(0.7, 1.4).all()  # the model is true


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_limits_in_a_new_group_are_quantiles_over_the_groups(family):
    random = np.random.default_rng(0)

    def responses(link):
        return random.poisson(np.exp(link)) if family == "poisson" else random.gamma(4, np.exp(link) / 4)

    g = np.repeat(np.arange(200), 8)
    data = pd.DataFrame({"g": g, "y": responses(2.5 + 0.8 * random.normal(size=200)[g])})
    fit = mapfit.fit(mapfit.regression("y ~ 1 + (1 | g)", data, family), quadrature=1)
    new = responses(random.normal(*fit.params.iloc[:2], 400_000))
    for effects in ("conditional", "average"):
        row = fit.predict(pd.DataFrame({"g": [200]}), kind="observation", effects=effects).iloc[0]
        np.testing.assert_allclose(row[["lower", "upper"]], np.quantile(new, [0.025, 0.975]), 0.08, family == "poisson")
    np.testing.assert_allclose(row[["estimate", "std_error"]], [new.mean(), new.std()], rtol=0.02)
