"""Discrete variables are summed out. Each likelihood is compared with the same sum written by hand."""

import itertools

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import optimize, special, stats

import mapfit
from mapfit.api.fit import prepare
from mapfit.numerics.sum_product import Factors, plan_sum
from mapfit.result import estimate_of


def assert_maximises(fit, loglike):
    """The fit has the value, a zero gradient and the curvature of `loglike`, a function of the parameter vector."""
    theta, steps = fit.params.to_numpy(), np.diag(1e-3 * fit.bse.to_numpy())
    assert fit.llf == pytest.approx(loglike(theta), abs=1e-8)
    slopes = [loglike(theta + step) - loglike(theta - step) for step in steps]
    np.testing.assert_allclose(slopes, 0, atol=1e-7)
    corners = list(itertools.product((1, -1), repeat=2))
    bends = [[sum(i * j * loglike(theta + i * a + j * b) for i, j in corners) for a in steps] for b in steps]
    covariance = steps @ np.linalg.inv(-np.array(bends) / 4) @ steps
    np.testing.assert_allclose(fit.bse, np.sqrt(covariance.diagonal()), rtol=1e-3)


@np.errstate(all="ignore")
def assert_same_density(model, loglike, theta):
    density = prepare(model, False, None, None).density
    theta = np.array(theta, float)
    value, gradient, hessian = density.evaluate(theta, 2)
    assert value == pytest.approx(loglike(theta), rel=1e-10)
    np.testing.assert_allclose(gradient, optimize.approx_fprime(theta, loglike, 1e-7), rtol=1e-3, atol=1e-4)
    differenced = optimize.approx_fprime(theta, lambda x: density.evaluate(x, 1).gradient, 1e-7)
    np.testing.assert_allclose(hessian, differenced.reshape(hessian.shape), rtol=1e-3, atol=1e-3)


# The sum itself


@pytest.mark.parametrize("seed", range(8))
def test_elimination_against_enumeration(seed):
    rng = np.random.default_rng(seed)
    levels = rng.integers(1, 4, 6)
    scopes = [[v] for v in range(6)] + [sorted(rng.choice(6, rng.integers(0, 4), replace=False)) for _ in range(5)]
    tables = [np.log(rng.random(levels[scope])) for scope in scopes]
    padded, strides = np.full((11, 3), -1), np.zeros((11, 3), int)
    for f, (scope, table) in enumerate(zip(scopes, tables, strict=True)):
        padded[f, : len(scope)], strides[f, : len(scope)] = scope, np.array(table.strides) // 8
    sizes = np.array([table.size for table in tables])
    plan = plan_sum(
        levels, Factors(padded, strides, np.cumsum(sizes) - sizes, np.zeros(11, int)), sizes.sum(), 1, 10**4
    )
    found = plan.run(np.concatenate([table.ravel() for table in tables]))
    joint = np.zeros(levels)
    for z in np.ndindex(*levels):
        joint[z] = sum(table[tuple(z[v] for v in scope)] for scope, table in zip(scopes, tables, strict=True))
    assert found.sums[0] == pytest.approx(special.logsumexp(joint))
    joint = special.softmax(joint)
    marginals = [np.moveaxis(joint, v, 0).reshape(levels[v], -1).sum(axis=1) for v in range(6)]
    np.testing.assert_allclose(found.probabilities(), np.concatenate(marginals))
    drawn = np.array([found.draw(rng) for _ in range(400)])
    expected = np.einsum("abcdef,a,f", joint, np.arange(levels[0]), np.arange(levels[5])).sum()
    assert (drawn[:, 0] * drawn[:, 5]).mean() == pytest.approx(expected, abs=0.25)


# Models


def test_a_change_point():
    year = np.arange(1900, 2000)
    y = np.random.default_rng(0).poisson(np.where(year <= 1940, 4.0, 0.8))
    with pm.Model():
        rate = pt.switch(year <= pm.DiscreteUniform("last", 1900, 1998), pm.HalfFlat("early"), pm.HalfFlat("late"))
        pm.Poisson("y", rate, observed=y)
        fit = mapfit.fit()

    def by_year(v):
        return stats.poisson.logpmf(y, np.where(year <= year[:99, None], *v)).sum(axis=1) - np.log(99)

    assert_maximises(fit, lambda v: special.logsumexp(by_year(v)))
    probabilities = fit.class_probabilities("last")
    np.testing.assert_allclose(probabilities.loc["last"], special.softmax(by_year(fit.params)), atol=1e-12)
    assert fit.random_effects.loc["last", "estimate"] == probabilities.loc["last"].idxmax()
    assert fit.nobs == 100
    rates = np.where(year <= year[:99, None], *fit.params)
    np.testing.assert_allclose(fit.predict()["estimate"], probabilities.loc["last"].to_numpy() @ rates)
    with pytest.raises(mapfit.ModelError, match="joins them all"):
        fit.bootstrap(10, kind="rows")


def test_two_change_points_evaluate_each_row_once_for_each_rate():
    time, (first, second) = np.arange(40), np.triu_indices(40)
    y = np.random.default_rng(0).poisson(np.select([time < 12, time < 28], [6, 1], 9))
    with pm.Model() as model:
        start, rates = pm.DiscreteUniform("start", 0, 39), pm.HalfFlat("rates", shape=3)
        end = pm.DiscreteUniform("end", start, 39)
        pm.Poisson("y", pt.switch(time < start, rates[0], pt.switch(time < end, rates[1], rates[2])), observed=y)

    def loglike(v):
        rows = stats.poisson.logpmf(y, np.select([time < first[:, None], time < second[:, None]], v[:2], v[2]))
        return special.logsumexp(rows.sum(axis=1) - np.log(40 * (40 - first)))

    assert_maximises(mapfit.fit(model), loglike)
    [term] = prepare(model, False, None, None).density.terms
    assert max(stage.size for stage in term.function.earlier) <= 4 * 40


def occupancy(form, seen, x):
    """`seen` has shape (sites, visits), and NaN for a visit that was not made."""
    site, visit = np.nonzero(~np.isnan(seen))
    with pm.Model() as model:
        z = pm.Bernoulli("z", logit_p=pm.Flat("a") + pm.Flat("b") * x, shape=len(x))
        p = pm.Uniform("p", 0, 1)
        pm.Deterministic("occupied", z.sum())
        if form == "wide":
            pm.Bernoulli("y", z[:, None] * p * np.ones(seen.shape), observed=seen)
        elif form == "long":
            pm.Bernoulli("y", z[site] * p, observed=seen[site, visit])
        else:
            pm.Bernoulli("y", pt.stack([0, p])[z][site], observed=seen[site, visit])
    return model


def surveys(visits, sites=60):
    rng = np.random.default_rng(1)
    x = rng.normal(size=sites)
    seen = 1.0 * (rng.random((sites, visits)) < 0.5) * (rng.random((sites, 1)) < special.expit(0.3 + x[:, None]))
    seen[:, 2:][rng.random((sites, visits - 2)) < 0.2] = np.nan
    return seen, x


def by_site(v, seen, x):
    psi = special.expit(v[0] + v[1] * x)
    present = psi * np.nanprod(np.where(np.isnan(seen), 1, np.where(seen == 1, v[2], 1 - v[2])), axis=1)
    return np.column_stack([(1 - psi) * (np.nansum(seen, axis=1) == 0), present])


@pytest.mark.filterwarnings("ignore:Data in", "ignore:invalid value encountered in cast")
@pytest.mark.parametrize(("form", "visits"), [("wide", 4), ("long", 4), ("table", 4), ("long", 90)])
def test_occupancy(form, visits):
    seen, x = surveys(visits)
    fit = mapfit.fit(occupancy(form, seen, x))
    assert_maximises(fit, lambda v: np.log(by_site(v, seen, x).sum(axis=1)).sum())
    parts = by_site(fit.params.to_numpy(), seen, x)
    np.testing.assert_allclose(fit.class_probabilities("z"), parts / parts.sum(axis=1, keepdims=True), atol=1e-12)
    np.testing.assert_allclose(fit.llf_obs, np.log(parts.sum(axis=1)), atol=1e-10)
    assert fit.nobs == 60


def test_the_site_is_the_unit_of_the_sandwich_and_of_weights():
    seen, x = surveys(4)
    model = occupancy("long", seen, x)
    fit, robust = mapfit.fit(model), mapfit.fit(model, cov_type="robust")
    scores = optimize.approx_fprime(fit.params.to_numpy(), lambda v: np.log(by_site(v, seen, x).sum(axis=1)))
    bread = fit.cov_params().to_numpy()
    np.testing.assert_allclose(robust.cov_params(), bread @ scores.T @ scores @ bread, rtol=1e-4)
    site = np.nonzero(~np.isnan(seen))[0]
    np.testing.assert_allclose(mapfit.fit(model, cluster=site).bse, robust.bse * np.sqrt(60 / 59))
    with pytest.raises(mapfit.ModelError, match="count as one unit"):
        mapfit.fit(model, cluster=np.arange(len(site)))
    weights = 1 + np.arange(60) % 2
    repeated = mapfit.fit(occupancy("long", seen.repeat(weights, axis=0), x.repeat(weights)))
    weighted = mapfit.fit(model, weights=weights)
    np.testing.assert_allclose(weighted.to_frame(), repeated.to_frame(), rtol=1e-5)
    assert "summed out: z (60)" in str(weighted.summary())
    assert len(weighted.idata["random_effects"]["label"]) == 60


def test_what_follows_a_fit():
    seen, x = surveys(4, 150)
    model = occupancy("long", seen, x)
    fit = mapfit.fit(model)
    a, b, p = fit.params
    site = np.nonzero(~np.isnan(seen))[0]
    expected = p * special.expit(a + b * x)[site].mean()
    assert fit.simulate(100, random_seed=0)["y"].mean() == pytest.approx(expected, abs=0.01)
    for kind, count in (("rows", 200), ("parametric", 25)):
        draws = fit.bootstrap(count, kind=kind, random_seed=0)
        assert draws["p"].std() == pytest.approx(fit.bse["p"], rel=0.35)
    point = mapfit.find_MAP(model)
    assert point["occupied"] == point["z"].sum() == fit.random_effects["estimate"].sum()
    with pytest.raises(mapfit.ModelError, match="'z', which is discrete and was summed out"):
        fit.derived(pt.sqrt(model["occupied"]))
    assert stats.kstest(fit.residuals(), "norm").pvalue > 0.05


def test_functions_of_a_discrete_variable_are_averaged_given_the_data():
    seen, x = surveys(4)
    model = occupancy("long", seen, x)
    fit = mapfit.fit(model)
    theta, covariance = fit.params.to_numpy(), fit.cov_params().to_numpy()

    def chance(v):
        parts = by_site(v, seen, x)
        return parts[:, 1] / parts.sum(axis=1)

    given, slopes = chance(theta), optimize.approx_fprime(theta, chance)
    total = fit.derived({"count": "occupied", "share": model["z"].mean()})
    variance = (given * (1 - given)).sum() + slopes.sum(axis=0) @ covariance @ slopes.sum(axis=0)
    np.testing.assert_allclose(total["estimate"], given.sum() / np.array([1, 60]))
    np.testing.assert_allclose(total["std_error"], np.sqrt(variance) / np.array([1, 60]), rtol=1e-5)
    each = fit.derived("z")
    variances = given * (1 - given) + np.einsum("ij,jk,ik->i", slopes, covariance, slopes)
    np.testing.assert_allclose(each["std_error"], np.sqrt(variances), atol=1e-6)
    assert fit.derived("z[1]")["estimate"].item() == pytest.approx(given[1])


def test_the_posterior_has_draws_of_the_discrete_variable():
    counts = np.array([0, 0, 0, 0, 0, 1, 2, 2, 3, 1])
    with pm.Model():
        z = pm.Bernoulli("z", pm.Uniform("psi", 0, 1), shape=10)
        pm.Deterministic("occupied", z.sum())
        pm.Binomial("y", 3, 0.5 * z, observed=counts)
        fit = mapfit.fit(mcmc={"draws": 1000, "chains": 2}, random_seed=0)
    posterior = fit.idata.posterior
    assert fit.derived("occupied", method="posterior")["std_error"].item() == pytest.approx(
        posterior["occupied"].std(ddof=1)
    )
    # Five sites are known to be occupied, and k of the other five are missed, each with a chance of 1 / 8.
    k = np.arange(6)
    exact = special.comb(5, k) * special.beta(6 + k, 6 - k) / 8.0**k
    found = np.bincount(posterior["occupied"].to_numpy().ravel() - 5, minlength=6)
    np.testing.assert_allclose(found / found.sum(), exact / exact.sum(), atol=0.04)
    assert (posterior["z"].sum("z_dim_0") == posterior["occupied"]).all()


@pytest.mark.parametrize(("density", "seen"), [(5, 0.5), (150, 0.7)])
def test_an_unbounded_count(density, seen):
    rng = np.random.default_rng(0)
    y = rng.binomial(rng.poisson(density, (30, 1)), seen, (30, 4))
    with pm.Model():
        present = pm.Poisson("present", pm.HalfFlat("density"), shape=30)
        pm.Binomial("y", present[:, None], pm.Uniform("seen", 0, 1), observed=y)
        fit = mapfit.fit()
    n = np.arange(4 * density + 50)[:, None]

    def by_count(v):
        return stats.poisson.logpmf(n, v[0]) + stats.binom.logpmf(y, n[..., None], v[1]).sum(axis=2)

    assert_maximises(fit, lambda v: special.logsumexp(by_count(v), axis=0).sum())
    table = fit.class_probabilities("present")
    exact = special.softmax(by_count(fit.params.to_numpy()), axis=0).T
    np.testing.assert_allclose(table, exact[:, table.columns], atol=1e-10)
    np.testing.assert_allclose(table.sum(axis=1), 1)


@pytest.mark.filterwarnings("ignore:Data in", "ignore:invalid value encountered in cast")
def test_a_missing_binary_predictor():
    rng = np.random.default_rng(0)
    x = 1.0 * (rng.random(80) < 0.4)
    y = rng.normal(1 + 2 * x)
    x[::4] = np.nan
    with pm.Model():
        whole = pm.Bernoulli("x", pm.Uniform("share", 0, 1), observed=x)
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * whole, pm.HalfFlat("sigma"), observed=y)
        fit = mapfit.fit()

    def loglike(v):
        zero, one = (1 - v[0]) * stats.norm.pdf(y, v[1], v[3]), v[0] * stats.norm.pdf(y, v[1] + v[2], v[3])
        return np.log(zero * (x != 1) + one * (x != 0)).sum()

    assert_maximises(fit, loglike)
    assert fit.nobs == 80


def test_latent_classes_reach_the_maximum_of_the_mixture():
    rng = np.random.default_rng(0)
    y = rng.normal(np.array([-3.0, 0, 4])[rng.choice(3, 200)])
    fits = []
    for summed in (True, False):
        with pm.Model():
            weights, means = pm.Dirichlet("w", np.ones(3)), pm.Flat("mu", shape=3)
            if summed:
                pm.Normal("y", means[pm.Categorical("z", weights, shape=200)], pm.HalfFlat("sigma"), observed=y)
            else:
                pm.NormalMixture("y", weights, means, pm.HalfFlat("sigma"), observed=y)
            fits.append(mapfit.fit())
    assert fits[0].llf == pytest.approx(fits[1].llf)
    np.testing.assert_allclose(np.sort(fits[0].bse), np.sort(fits[1].bse), rtol=1e-5)


def test_a_hidden_markov_chain():
    y = np.random.default_rng(0).normal(np.repeat([0, 2, 0, 2, 0], 40))
    with pm.Model() as model:
        stay, mu = pm.Uniform("stay", 0, 1), pm.Flat("mu", shape=2)
        z = pm.Bernoulli("z", 0.5, shape=200)
        pm.Potential("moves", pt.log(2 * pt.switch(pt.eq(z[1:], z[:-1]), stay, 1 - stay)).sum())
        pm.Normal("y", mu[z], 1, observed=y)

    def forward(v):
        moves, belief, total = np.where(np.eye(2), v[0], 1 - v[0]), np.full(2, 0.5), 0.0
        for value in y:
            joint = belief * stats.norm.pdf(value, v[1:])
            total += np.log(joint.sum())
            belief = joint / joint.sum() @ moves
        return total

    assert_same_density(model, forward, [0.8, 0.2, 1.5])


def test_nested_variables_and_one_that_all_rows_share():
    y = np.random.default_rng(0).poisson(2, (25, 3))
    with pm.Model() as model:
        psi, use, rate = pm.Uniform("psi", 0, 1), pm.Uniform("use", 0, 1), pm.HalfFlat("rate")
        regime, z = pm.Categorical("regime", [0.3, 0.7]), pm.Bernoulli("z", psi, shape=25)
        there = pm.Bernoulli("there", use * z[:, None], shape=(25, 3))
        pm.Poisson("y", there * rate * (1 + regime), observed=y)

    def loglike(v):
        visits = v[1] * stats.poisson.pmf(y, v[2] * np.array([1, 2])[:, None, None]) + (1 - v[1]) * (y == 0)
        return np.log((v[0] * visits.prod(axis=2) + (1 - v[0]) * ~y.any(axis=1)).prod(axis=1) @ [0.3, 0.7])

    assert_same_density(model, loglike, [0.7, 0.6, 1.4])


def test_indicators_that_choose_predictors():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 4)), rng.normal(size=30)
    with pm.Model() as model:
        pm.Normal("y", X @ (pm.Flat("b", shape=4) * pm.Bernoulli("kept", 0.5, shape=4)), 1, observed=y)
    kept = np.array(list(itertools.product((0, 1), repeat=4)))

    def loglike(v):
        return special.logsumexp(stats.norm.logpdf(y, (kept * v) @ X.T).sum(axis=1)) - np.log(16)

    assert_same_density(model, loglike, [0.3, -0.2, 0.1, 0.5])


def test_classes_of_vectors():
    y = np.random.default_rng(0).normal(size=(40, 2))
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Uniform("share", 0, 1), shape=40)
        pm.MvNormal("y", pm.Flat("mu", shape=(2, 2))[z], pm.HalfFlat("v") * np.eye(2) + 0.5, observed=y)

    def loglike(v):
        first, second = (stats.multivariate_normal.pdf(y, mu, v[5] * np.eye(2) + 0.5) for mu in (v[1:3], v[3:5]))
        return np.log((1 - v[0]) * first + v[0] * second).sum()

    assert_same_density(model, loglike, [0.3, 0, 1, -1, 0.5, 0.8])


def test_a_potential_that_is_written_as_a_sum_of_sums():
    y = np.random.default_rng(0).normal(size=50)
    with pm.Model() as model:
        odd, mu = pm.Bernoulli("odd", 0.1, shape=50), pm.Flat("mu")
        pm.Potential("y", -0.5 * ((1 - odd) * (y - mu) ** 2).sum() - (odd * np.abs(y)).sum())
    assert_same_density(
        model, lambda v: np.log(0.9 * np.exp(-((y - v) ** 2) / 2) + 0.1 * np.exp(-np.abs(y))).sum(), [0.3]
    )


def test_a_spike_and_slab_is_a_prior():
    y = np.array([0.1, 3.0])
    with pm.Model():
        pm.Normal("y", pm.Normal("b", 0, pt.switch(pm.Bernoulli("kept", 0.5, shape=2), 3, 1)), 1, observed=y)
        assert list(mapfit.fit(priors=False).params) == pytest.approx(y)
        fit = mapfit.fit()

    def loss(b):
        return (y - b) @ (y - b) / 2 - np.log(stats.norm.pdf(b) + stats.norm.pdf(b, 0, 3)).sum()

    np.testing.assert_allclose(fit.params, optimize.minimize(loss, y).x, atol=1e-4)


def test_a_count_whose_estimate_follows_the_end_of_its_sum_is_refused():
    """Visits to one site differ more than sites do, which no finite abundance explains."""
    y = np.array([np.roll([1, 3, 6], site) for site in range(12)])
    with pm.Model():
        pm.Binomial("y", pm.Poisson("n", pm.HalfFlat("mean"), shape=12)[:, None], pm.Uniform("p", 0, 1), observed=y)
        with pytest.raises(mapfit.ModelError, match="no finite maximum"):
            mapfit.fit()


def test_a_profile_limit_is_not_set_by_the_end_of_the_sum():
    """Summed to 4,000 in SciPy, the profile at a mean of 2,500 is still less than 1.92 below the maximum."""
    rng = np.random.default_rng(1)
    y = rng.binomial(rng.poisson(10, (25, 1)), 0.2, (25, 3))
    with pm.Model():
        pm.Binomial("y", pm.Poisson("n", pm.HalfFlat("mean"), shape=25)[:, None], pm.Uniform("p", 0, 1), observed=y)
        fit = mapfit.fit()
    n = np.arange(4000)[:, None]
    far = stats.poisson.logpmf(n, 2500) + stats.binom.logpmf(y, n[..., None], y.mean() / 2500).sum(axis=2)
    assert fit.llf - special.logsumexp(far, axis=0).sum() < 1.92
    with pytest.warns(mapfit.FitWarning, match="given as open"):
        assert fit.conf_int(method="profile", params="mean").loc["mean", "upper"] == np.inf


def test_a_count_far_from_its_start():
    y = np.random.default_rng(0).normal(3000, 50, 6)
    with pm.Model():
        pm.Normal("y", pm.Poisson("n", pm.HalfFlat("mean"), shape=6), 20, observed=y)
        assert mapfit.fit().params["mean"] == pytest.approx(y.mean(), abs=1)


def test_beside_random_effects():
    """Each of 15 regions has its own effect on detection at its 8 sites, which quadrature integrates exactly."""
    rng, region = np.random.default_rng(0), np.arange(120) // 8
    y = rng.binomial(6, special.expit(rng.normal(size=15))[region] * (rng.random(120) < 0.7))
    with pm.Model():
        z = pm.Bernoulli("z", pm.Uniform("psi", 0, 1), shape=120)
        u = pm.Normal("u", pm.Flat("mean"), pm.HalfFlat("sd"), shape=15)
        pm.Binomial("y", 6, z * pm.math.sigmoid(u[region]), observed=y)
        fit = mapfit.fit(quadrature=41)
    grid = np.linspace(-8, 8, 801)

    def loglike(v):
        sites = v[0] * stats.binom.pmf(y, 6, special.expit(v[1] + v[2] * grid)[:, None]) + (1 - v[0]) * (y == 0)
        return np.log(stats.norm.pdf(grid) @ sites.reshape(801, 15, 8).prod(axis=2) * 0.02).sum()

    assert fit.llf == pytest.approx(loglike(fit.params.to_numpy()), abs=1e-3)
    np.testing.assert_allclose(optimize.approx_fprime(fit.params.to_numpy(), loglike) * fit.bse, 0, atol=0.01)
    assert len(fit.random_effects) == 135


def test_effects_whose_mean_depends_on_a_class_are_sampled():
    """Given its class, a group's mean is normal with variance 0.5 + 1 / 4, so the posterior of the gap is on a grid."""
    y = np.random.default_rng(0).normal(5.0 * (np.arange(12) % 2)[:, None], 1.2, (12, 4))
    with pm.Model():
        u = pm.Normal("u", pm.Normal("gap", 5, 1) * pm.Bernoulli("z", 0.5, shape=12), 0.5**0.5)
        pm.Normal("y", u[:, None], 1, observed=y)
        draws = mapfit.fit(mcmc={"draws": 500, "chains": 2}, random_seed=0).idata.posterior["gap"]
    gap, means = np.linspace(2, 8, 601), y.mean(axis=1)[:, None]
    density = (stats.norm.pdf(means, 0, 0.75**0.5) + stats.norm.pdf(means, gap, 0.75**0.5)).prod(axis=0)
    weights = density * stats.norm.pdf(gap, 5, 1)
    mean = np.average(gap, weights=weights)
    assert draws.mean() == pytest.approx(mean, abs=0.05)
    assert draws.std() == pytest.approx(np.average((gap - mean) ** 2, weights=weights) ** 0.5, rel=0.15)


def test_a_variable_that_no_data_depend_on_drops_out():
    with pm.Model():
        rate = pm.HalfFlat("rate")
        pm.Poisson("y", rate, observed=[2, 3, 7])
        pm.Poisson("next", 1e9 * rate, shape=1000)
        assert mapfit.fit().params["rate"] == pytest.approx(4)


def test_a_sum_that_does_not_factorise_is_refused():
    X = np.random.default_rng(0).normal(size=(50, 40))
    with pm.Model():
        pm.Normal("y", pm.Flat("b") * (X @ pm.Bernoulli("kept", 0.5, shape=40)), 1, observed=X[:, 0])
        with pytest.raises(mapfit.ModelError, match=r"Summing out 'kept' would take over"):
            mapfit.fit()


def test_an_array_whose_length_is_discrete_is_refused():
    y = pt.as_tensor(np.arange(10.0))
    with pm.Model():
        pm.Normal("y", pm.Flat("b") * y[: pm.DiscreteUniform("k", 2, 8)].mean(), 1, observed=[1.0, 2.0])
        with pytest.raises(mapfit.ModelError, match="length of an array"):
            mapfit.fit()


@pytest.mark.parametrize("seed", range(3))
def test_chains_with_one_history_are_summed_once(seed):
    rng = np.random.default_rng(seed)

    def fitted(y):
        with pm.Model():
            survival, chance, alive = pm.Uniform("survival", 0, 1), pm.Uniform("chance", 0, 1), 1
            for t, seen in enumerate(y):
                alive = pm.Bernoulli(f"alive{t}", survival * alive, shape=len(seen))
                pm.Bernoulli(f"y{t}", chance * alive, observed=seen)
            return mapfit.fit()

    def loglike(theta):
        living, dead = 1.0, 0.0
        for seen in y:
            dead = (dead + living * (1 - theta[0])) * (1 - seen)
            living = living * theta[0] * stats.bernoulli.pmf(seen, theta[1])
        return np.log(living + dead).sum()

    y = np.cumprod(rng.random((3, 300)) < 0.7, axis=0) * (rng.random((3, 300)) < 0.6)
    fit = fitted(y)
    assert_maximises(fit, loglike)
    (term,) = estimate_of(fit, "").target.full.likelihood.terms
    assert sum(len(step.starts) for step in term.function.earlier[-1].plan.rounds) < 40


def forward_loglike(first, moves, emissions):
    """The log-likelihood of a hidden chain, from the emissions' densities by time and state."""
    total = 0.0
    for densities in emissions:
        joint = first * densities
        total += np.log(joint.sum())
        first = joint @ moves / joint.sum()
    return total


@pytest.mark.filterwarnings("ignore:Scan return signature")
def test_a_chain_that_a_scan_draws():
    rng = np.random.default_rng(0)
    y = rng.normal(3.0 * (np.cumsum(rng.random(80) < 0.15) % 2))

    def step(state, stay):
        state = pm.Bernoulli.dist(pt.switch(state, stay, 1 - stay))
        return state, pm.pytensorf.collect_default_updates([state])

    def chain(stay, size):
        return pytensor.scan(step, outputs_info=[np.int64(0)], non_sequences=[stay], n_steps=80)[0]

    with pm.Model():
        states = pm.CustomDist("states", pm.Uniform("stay", 0, 1), dist=chain, dtype="int64", shape=80)
        pm.Normal("y", pm.HalfFlat("jump") * states, observed=y)
        fit = mapfit.fit()

    def loglike(theta):
        moves = np.where(np.eye(2), theta[0], 1 - theta[0])
        return forward_loglike(moves[0], moves, stats.norm.pdf(y[:, None], [0, theta[1]]))

    assert_maximises(fit, loglike)


def test_a_chain_of_counts_whose_start_grows_far_beyond_the_data():
    y = np.array([6.0, 9.0, 5.0, 8.0])
    with pm.Model():
        growth, counts = pm.Uniform("growth", 0, 20), [7]
        for t in range(4):
            counts.append(pm.Poisson(f"count{t}", growth * counts[-1]))
        pm.Normal("y", pt.stack(counts[1:]), observed=y)
        fit = mapfit.fit()
    values = np.arange(60)

    def loglike(theta):
        moves = stats.poisson.pmf(values, theta[0] * values[:, None])
        return forward_loglike(moves[7], moves, stats.norm.pdf(y[:, None], values))

    assert_maximises(fit, loglike)


@pytest.mark.parametrize(("levels", "length", "power", "most_rounds"), [(100, 12, 2, 12), (3, 2000, 3, 30)])
def test_a_chain_takes_few_cells_or_few_rounds(levels, length, power, most_rounds):
    scopes = np.column_stack([np.arange(length - 1), np.arange(1, length)])
    factors = Factors(scopes, np.tile([levels, 1], (length - 1, 1)), *np.zeros((2, length - 1), int))
    plan = plan_sum(np.full(length, levels), factors, levels**2, 1, length * levels**power)
    assert len(plan.rounds) <= most_rounds
    assert plan.run(np.zeros(levels**2)).sums[0] == pytest.approx(length * np.log(levels))


def test_chains_whose_moves_are_summed_by_subject():
    rng = np.random.default_rng(0)
    y = rng.normal(3.0 * (np.cumsum(rng.random((5, 30)) < 0.15, axis=1) % 2))
    with pm.Model():
        states, stay = pm.Bernoulli("states", 0.5, shape=y.shape), pm.Uniform("stay", 0, 1)
        moves = pt.where(pt.eq(states[:, 1:], states[:, :-1]), stay, 1 - stay)
        pm.Potential("moves", pt.log(moves).sum(axis=1) + 29 * np.log(2))
        pm.Normal("y", pm.HalfFlat("jump") * states, observed=y)
        fit = mapfit.fit()

    def loglike(theta):
        moves = np.where(np.eye(2), theta[0], 1 - theta[0])
        return sum(forward_loglike(0.5, moves, stats.norm.pdf(x[:, None], [0, theta[1]])) for x in y)

    assert_maximises(fit, loglike)
    assert fit.nobs == 5


@pytest.mark.parametrize("total", [1, 2])
def test_counts_with_a_given_total(total):
    rng = np.random.default_rng(0)
    shares, means = [0.5, 0.3, 0.2], np.array([0.0, 3.0, 7.0])
    y = rng.normal(rng.multinomial(total, shares, 60) @ means)
    with pm.Model():
        pm.Normal("y", pm.Multinomial("z", total, shares, shape=(60, 3)) @ means, pm.HalfFlat("sigma"), observed=y)
        fit = mapfit.fit()
    counts = np.array([z for z in np.ndindex(3, 3, 3) if sum(z) == total])
    chances = stats.multinomial.pmf(counts, total, shares)
    assert_maximises(fit, lambda theta: np.log(stats.norm.pdf(y[:, None], counts @ means, theta[0]) @ chances).sum())
