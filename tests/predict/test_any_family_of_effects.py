"""New groups, and means over the groups, for effects of any family: against closed forms and brute force."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, special, stats

import mapfit
from tests.predict.test_population import agrees

random = np.random.default_rng(0)
COUNT = 14
GROUP, ITEM = np.repeat(np.arange(COUNT), 5), np.tile(np.arange(5), COUNT)
COUNTS = random.poisson(random.gamma(3, 1, COUNT)[GROUP])
SUCCESSES = random.binomial(10, random.beta(2, 3, COUNT)[GROUP])
MEASURES = 3 * random.standard_t(4, COUNT)[GROUP] + random.normal(size=70)
NEW = {"group": [COUNT]}


def counts_with(rates, **keywords):
    """The fit of counts whose groups have the rates that this function makes of two positive parameters."""
    with pm.Model(coords={"site": range(COUNT)}):
        pm.Poisson("y", rates(pm.HalfFlat("a"), pm.HalfFlat("b"))[pm.Data("group", GROUP)], observed=COUNTS)
        return mapfit.fit(**keywords)


def normal_logp(value, mean, sd):
    return pm.logp(pm.Normal.dist(mean, sd), value)


LOGNORMALS = {
    "declared": lambda a, b: pm.LogNormal("u", a, b, shape=COUNT),
    "before the index": lambda a, b: pt.exp(pm.Normal("u", a, b, dims="site")),
    "from a function": lambda a, b: pm.CustomDist(
        "u",
        a,
        b,
        dist=lambda a, b, n: pt.exp(pm.Normal.dist(a, b, size=n)),
        shape=COUNT,
        transform=pm.distributions.transforms.log,
    ),
    "from a density": lambda a, b: pt.exp(pm.CustomDist("u", a, b, logp=normal_logp, shape=COUNT)),
    "stacked": lambda a, b: pt.stack([pt.exp(a + b * pm.Normal(f"z{i}")) for i in range(COUNT)]),
}


@pytest.mark.parametrize("form", LOGNORMALS)
def test_lognormal_rates_however_they_are_written(form):
    fit = counts_with(LOGNORMALS[form], quadrature=1)
    agrees(fit.predict(NEW, effects="average"), fit, lambda t: np.exp([t[0] + t[1] ** 2 / 2]))
    a, b = fit.params
    margin = stats.norm.ppf(0.975) * np.hypot(b, fit.bse["a"])
    table = fit.predict(NEW)[["estimate", "lower", "upper"]]
    np.testing.assert_allclose(table, np.exp([[a, a - margin, a + margin]]), rtol=1e-5)
    draws = fit.simulate(60, {"group": np.arange(COUNT + 6)}, 0)["y"].to_numpy()
    assert draws.mean() == pytest.approx(np.exp(a + b**2 / 2), rel=0.07)
    assert draws.var() == pytest.approx(draws.mean() + np.expm1(b**2) * draws.mean() ** 2, rel=0.2)


def test_gamma_rates_give_a_new_group_a_negative_binomial_count():
    fit = counts_with(lambda a, b: pm.Gamma("u", a, b, shape=COUNT))
    agrees(fit.predict(NEW, effects="average"), fit, lambda t: t[:1] / t[1])
    table = fit.predict({"group": [0, COUNT]})
    np.testing.assert_allclose(table[:1], fit.predict()[:1])
    fit = counts_with(lambda a, b: pm.Gamma("u", a * b / 8, b, shape=COUNT), fixed={"b": 0.2})
    mean, error = fit.params["a"] / 8, fit.bse["a"] / 8
    table = fit.predict(NEW, "observation")
    assert table.estimate.item() == pytest.approx(mean)
    assert table.std_error.item() == pytest.approx(np.sqrt(mean + mean / 0.2 + error**2), rel=1e-5)
    assert 0 <= table.upper.item() - stats.nbinom.ppf(0.975, 0.2 * mean, 0.2 / 1.2) <= 1


def test_beta_shares_give_a_new_group_a_beta_binomial_count():
    with pm.Model():
        shares = pm.Beta("u", pm.HalfFlat("a"), pm.HalfFlat("b"), shape=COUNT)
        pm.Binomial("y", 10, shares[pm.Data("group", GROUP)], observed=SUCCESSES)
        fit = mapfit.fit()
    average = fit.predict(NEW, effects="average")
    agrees(average, fit, lambda t: 10 * t[:1] / t.sum())
    variance = stats.betabinom.var(10, *fit.params) + average.std_error.item() ** 2
    assert fit.predict(NEW, "observation", effects="average").std_error.item() == pytest.approx(np.sqrt(variance))


@pytest.mark.slow
@pytest.mark.parametrize("family", [pm.Gamma, pm.Beta])
def test_stacked_scalars_are_integrated_and_predicted_as_a_vector_is(family):
    def scalars(a, b):
        return 20 * pt.stack([family(f"u{i}", a, b) for i in range(COUNT)])

    stacked, vector = counts_with(scalars), counts_with(lambda a, b: 20 * family("u", a, b, shape=COUNT))
    assert "quadrature" in str(stacked)
    assert stacked.llf == pytest.approx(vector.llf, abs=1e-8)
    np.testing.assert_allclose(*(fit.predict({"group": [1, COUNT + 1]}) for fit in (stacked, vector)), rtol=1e-4)


def test_scalars_that_are_not_alike_have_no_new_group():
    fit = counts_with(lambda a, b: pt.exp(pt.stack([pm.Normal(f"u{i}", a, b * (1 + i % 2)) for i in range(COUNT)])))
    with pytest.raises(mapfit.ModelError, match="not all alike"):
        fit.predict(NEW)


OTHERS = {
    "truncated": (
        lambda a, b: pm.Truncated("u", pm.LogNormal.dist(a, b), lower=0.5, shape=COUNT),
        lambda t: (
            np.exp(t[0] + t[1] ** 2 / 2) * np.divide(*special.ndtr((t[0] - np.log(0.5)) / t[1] + np.array([t[1], 0])))
        ),
    ),
    "mixture": (
        lambda a, b: pt.exp(pm.Mixture("u", [0.7, 0.3], [pm.Normal.dist(a, b), pm.Normal.dist(a, 2 * b)], shape=COUNT)),
        lambda t: np.exp(t[0] + np.array([0.5, 2]) * t[1] ** 2) @ [0.7, 0.3],
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_the_mean_over_truncated_and_mixed_effects(name):
    rates, mean = OTHERS[name]
    fit = counts_with(rates)
    agrees(fit.predict(NEW, effects="average"), fit, lambda t: np.array([mean(t)]))


@pytest.fixture(scope="module")
def heavy_tailed():
    with pm.Model():
        u = pm.StudentT("u", 4, sigma=pm.HalfFlat("s"), shape=COUNT)
        pm.Normal("y", u[pm.Data("group", GROUP)], 1, observed=MEASURES)
        return mapfit.fit()


def test_a_new_group_has_the_tails_of_its_effect(heavy_tailed):
    s, table = heavy_tailed.params["s"], heavy_tailed.predict(NEW)
    assert table.std_error.item() == pytest.approx(stats.t.std(4, 0, s), rel=1e-3)
    np.testing.assert_allclose(table[["lower", "upper"]], [stats.t.interval(0.95, 4, 0, s)], rtol=5e-3)


@pytest.mark.slow
def test_a_response_in_a_new_group_has_the_widened_limits_of_its_convolution(heavy_tailed):
    s, error, noise = heavy_tailed.params["s"], heavy_tailed.bse["s"], np.linspace(-7, 7, 141)

    def score(y, s):
        return special.ndtri(stats.t.cdf(y - noise, 4, 0, s) @ special.softmax(-(noise**2) / 2))

    def excess(y):
        return score(y, s) - 1.959964 * np.hypot(1, error * (score(y, s + 1e-5) - score(y, s)) / 1e-5)

    upper = heavy_tailed.predict(NEW, "observation").upper.item()
    assert upper == pytest.approx(optimize.brentq(excess, 1, 50), rel=2e-3)


def test_a_mean_that_heavy_tails_make_infinite_is_refused():
    fit = counts_with(lambda a, b: a * pt.exp(pm.StudentT("u", 5, sigma=b, shape=COUNT)))
    with pytest.raises(mapfit.ModelError, match="too heavy"):
        fit.predict(NEW, effects="average")


@pytest.mark.slow
def test_a_gamma_effect_crossed_with_a_normal_one():
    with pm.Model():
        rate = pm.Gamma("u", 3, pm.HalfFlat("b"), shape=COUNT)[pm.Data("group", GROUP)]
        rate *= pt.exp(pm.Normal("v", 0, pm.HalfFlat("s"), shape=5)[pm.Data("item", ITEM)])
        pm.Poisson("y", rate, observed=COUNTS * (1 + ITEM))
        fit = mapfit.fit()
    agrees(fit.predict(NEW | {"item": [0]}, effects="average"), fit, lambda t: 3 / t[:1] * np.exp(t[1] ** 2 / 2))
    known = fit.random_effects.loc["v[0]", "estimate"]
    assert fit.predict(NEW | {"item": [0]}).estimate.item() == pytest.approx(3 / fit.params["b"] * np.exp(known))


def test_a_new_group_may_not_move_the_old_ones():
    def about_their_mean(a, b):
        u = pm.Normal("u", 0, b, dims="site")
        return a * pt.exp(u - u.mean())

    for rates in (about_their_mean, lambda a, b: a * pt.exp(pm.ZeroSumNormal("u", b, dims="site"))):
        with pytest.raises(mapfit.ModelError, match="would change the others"):
            counts_with(rates).predict(NEW)


def test_a_field_that_pymc_cannot_draw_is_simulated_from_its_density():
    neighbours = np.eye(COUNT, k=1, dtype=int) + np.eye(COUNT, k=-1, dtype=int)
    with pm.Model():
        pm.Normal("y", pm.Flat("a") + pm.HalfFlat("s") * pm.ICAR("u", W=neighbours)[GROUP], 1, observed=MEASURES)
        fit = mapfit.fit()
    steps = np.diff(fit.simulate(200, random_seed=0)["y"][:, ::5])
    assert steps.var() == pytest.approx(fit.params["s"] ** 2 + 2, rel=0.08)


def test_new_rows_get_effects_of_their_own():
    x = np.linspace(-1, 1, 70)
    with pm.Model():
        line = pm.Flat("a") + pm.Flat("b") * pm.Data("x", x)
        pm.Poisson("y", pt.exp(line + pm.Normal("u", 0, pm.HalfFlat("s"), shape=70)), observed=COUNTS)
        fit = mapfit.fit()
    new = np.array([0.0, 2.0])
    agrees(fit.predict({"x": new}, effects="average"), fit, lambda t: np.exp(t[0] + t[1] * new + t[2] ** 2 / 2))
    assert fit.simulate(3, {"x": new})["y"].shape == (3, 2)


def test_new_rows_of_a_series_are_its_next_steps():
    with pm.Model():
        line = pm.Flat("b") * pm.Data("x", np.linspace(-1, 1, 70), dims="time")
        states = pm.AR("u", [0.8], pm.HalfFlat("s"), init_dist=pm.Normal.dist(0, 3), dims="time")
        pm.Normal("y", line + states, 1, observed=MEASURES, dims="time")
        fit = mapfit.fit()
    last = fit.random_effects["estimate"].iloc[-1]
    np.testing.assert_allclose(fit.predict({"x": [0.0, 0.0]}).estimate, [0.8 * last, 0.64 * last])


def test_centred_heavy_tailed_effects_with_no_spread_are_a_boundary():
    y = 3 + np.random.default_rng(1).normal(size=96)
    with pm.Model(), pytest.warns(mapfit.FitWarning, match="edge"):  # noqa: PT031
        u = pm.StudentT("u", 5, mu=pm.Flat("a"), sigma=pm.HalfFlat("s"), shape=12)
        pm.Normal("y", u[np.arange(96) // 8], pm.HalfFlat("e"), observed=y)
        fit = mapfit.fit()
    assert [finding.kind for finding in fit.diagnostics] == ["boundary"]
    np.testing.assert_allclose(fit.params, [y.mean(), 0, y.std()], rtol=1e-5)


def test_a_predictor_that_was_imputed_takes_new_values():
    x = MEASURES + np.random.default_rng(1).normal(size=70)
    with pm.Model(), pytest.warns(pm.exceptions.ImputationWarning):  # noqa: PT031
        w = pm.Normal("w", pm.Flat("m"), pm.HalfFlat("s"), observed=np.where(ITEM == 0, np.nan, x))
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * w, pm.HalfFlat("e"), observed=MEASURES)
        fit = mapfit.fit()
    new = np.array([0.0, 2.0])
    agrees(fit.predict({"w": new}, var_name="y"), fit, lambda t: t[2] + t[3] * new)
    assert fit.simulate(2, {"w": new})["y"].shape == (2, 2)


def test_a_new_group_of_tied_effects_that_are_not_normal_is_refused():
    with pm.Model():
        u = pm.MvStudentT("u", nu=5, mu=np.zeros(2), chol=pm.HalfFlat("s") * np.eye(2), shape=(COUNT, 2))
        pm.Normal("y", u[pm.Data("group", GROUP), 0], 1, observed=MEASURES)
        fit = mapfit.fit(quadrature=5)
    with pytest.raises(mapfit.ModelError, match="simulate"):
        fit.predict(NEW)


def test_the_next_state_has_the_tails_of_its_innovation():
    with pm.Model(coords={"time": range(COUNT)}):
        steps = pm.StudentT.dist(5, sigma=pm.HalfFlat("s"))
        u = pm.RandomWalk("u", init_dist=pm.Normal.dist(0, 5), innovation_dist=steps, dims="time")
        pm.Normal("y", u[pm.Data("group", GROUP)], 2, observed=MEASURES)
        fit = mapfit.fit()
    last, following = fit.predict({"group": [COUNT - 1, COUNT]}).itertuples()
    assert following.estimate == pytest.approx(last.estimate)
    assert following.std_error == pytest.approx(np.hypot(last.std_error, stats.t.std(5, 0, fit.params["s"])), rel=1e-3)
    with pytest.warns(mapfit.FitWarning, match="no errors or limits"):
        table = fit.predict({"group": [COUNT - 1, COUNT + 3]})
    np.testing.assert_allclose(table.estimate, last.estimate)
    np.testing.assert_allclose(table.std_error, [last.std_error, np.nan])


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.02, 1.0])
def test_limits_where_the_own_effect_dwarfs_the_noise_or_another_effect_dwarfs_both(noise):
    spread = 1e-3 if noise < 1 else 6.0
    with pm.Model():
        u = pm.StudentT("u", 4, sigma=pm.HalfFlat("s"), shape=COUNT)[pm.Data("group", GROUP)]
        v = pm.Normal("v", 0, pm.HalfFlat("t"), shape=5)[pm.Data("item", ITEM)]
        pm.Normal("y", u + v, noise, observed=MEASURES[::5][GROUP] + noise * np.cos(np.arange(70)))
        fit = mapfit.fit(fixed={"t": spread}, random=["u", "v"], quadrature=1)
    rng, count = np.random.default_rng(0), 400_000
    scales = fit.params["s"] * np.exp(rng.normal(0, fit.bse["s"] / fit.params["s"], count))
    upper = np.quantile(scales * rng.standard_t(4, count) + rng.normal(0, np.hypot(spread, noise), count), 0.975)
    table = fit.predict(NEW | {"item": [5]}, "observation")
    assert (table.upper - table.lower).item() / 2 == pytest.approx(upper, rel=0.05)


@pytest.mark.parametrize("coords", [{}, {"time": np.arange(1961, 2021)}])
def test_the_next_states_of_a_walk_whether_or_not_its_times_have_labels(coords):
    random = np.random.default_rng(0)
    x = random.normal(size=60)
    y = random.normal(size=60).cumsum() + x + random.normal(size=60)
    with pm.Model(coords=coords):
        trend = pm.Flat("slope") * pm.Data("x", x, dims="time")
        walk = pm.GaussianRandomWalk("walk", 0, pm.HalfFlat("sd"), init_dist=pm.Normal.dist(0, 10), dims="time")
        pm.Normal("y", walk + trend, pm.HalfFlat("noise"), observed=y, dims="time")
        fit = mapfit.fit()
    table = fit.predict({"x": np.zeros(3)})
    np.testing.assert_allclose(table["estimate"], fit.random_effects["estimate"].iloc[-1], rtol=1e-6)
    np.testing.assert_allclose(np.diff(table["std_error"] ** 2), fit.params["sd"] ** 2, rtol=1e-4)
