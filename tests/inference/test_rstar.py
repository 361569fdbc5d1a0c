"""r* limits against exact ones and closed forms, their invariances, and the fits that have none."""

from collections import Counter

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, special, stats

import mapfit
from mapfit.hessian.objective import TransformedDensity
from mapfit.predict import observed_rows, tangent_model
from tests.benchmarks.small_samples import regression

X, Y = np.arange(-2.0, 3.0), np.array([36.5, 37.5, 40.5, 41.5, 44.0])
TIMES = np.array([20.0, 35.0, 50.0])


def limits(fit, name, alpha=0.05):
    return fit.derived(name, alpha, method="rstar")[["lower", "upper"]].to_numpy()[0]


def line(x=X, y=Y, **options):
    with pm.Model():
        pm.Normal("y", pm.Flat("intercept") + pm.Flat("slope") * x, pm.HalfFlat("sigma"), observed=y)
        return mapfit.fit(**options)


def waiting(times=TIMES, **options):
    with pm.Model():
        pm.Exponential("y", scale=pm.HalfFlat("mean"), observed=times)
        return mapfit.fit(**options)


def solved(r_and_q, z, low, high):
    def miss(value):
        r, q = r_and_q(value)
        return r + np.log(q / r) / r - z

    return optimize.brentq(miss, low, high)


def test_a_slope_from_five_rows_is_near_students_limits():
    table = line().conf_int(method="rstar")
    np.testing.assert_allclose(table.loc["slope"], [1.3943, 2.4057], atol=1e-4)

    def r_and_q(sigma):
        ratio = 0.18 / sigma**2
        return np.sign(1 - ratio) * np.sqrt(5 * (ratio - 1 - np.log(ratio))), (1 - ratio) * ratio * np.sqrt(5 / 2)

    expected = [solved(r_and_q, -1.959964, 0.1, 0.4), solved(r_and_q, 1.959964, 0.5, 9)]
    np.testing.assert_allclose(table.loc["sigma"], expected, rtol=1e-4)


def test_an_exponential_mean_is_near_the_exact_limits():
    found = limits(waiting(), "mean")
    np.testing.assert_allclose(found, [14.523, 169.72], rtol=5e-5)
    np.testing.assert_allclose(found, 105 / stats.gamma.ppf([0.975, 0.025], 3), rtol=1e-3)


@pytest.mark.parametrize("alpha", [0.001, 0.5, 0.8, 0.8464, 0.8474, 0.9, 0.999])
def test_limits_pass_smoothly_through_the_estimate(alpha):
    exact = 105 / stats.gamma.ppf([1 - alpha / 2, alpha / 2], 3)
    np.testing.assert_allclose(limits(waiting(), "mean", alpha), exact, rtol=3e-3)


def test_a_derived_quantity_has_the_limits_that_it_has_as_a_parameter():
    times = 50 * np.random.default_rng(1).weibull(1.5, 9)
    with pm.Model():
        pm.Weibull("y", pm.HalfFlat("shape"), pm.HalfFlat("scale"), observed=times)
        derived = limits(mapfit.fit(), "scale * log(10) ** (1 / shape)")
    with pm.Model():
        shape = 1 / pm.HalfFlat("spread")
        pm.Weibull("y", shape, pm.HalfFlat("quantile") / np.log(10) ** (1 / shape), observed=times)
        np.testing.assert_allclose(derived, limits(mapfit.fit(), "quantile"), rtol=1e-4)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_units_weights_gaps_and_fixed_parameters():
    np.testing.assert_allclose(limits(line(y=1e-6 * Y + 1), "slope"), 1e-6 * limits(line(), "slope"), rtol=1e-4)
    weights = np.array([2, 0, 1, 3, 1])
    repeated = line(X.repeat(weights), Y.repeat(weights))
    np.testing.assert_allclose(limits(line(weights=weights), "slope"), limits(repeated, "slope"), rtol=1e-6)
    with pm.Model():
        pm.Exponential("y", scale=pm.HalfFlat("mean"), observed=np.array([20, np.nan, 35, 50]))
        np.testing.assert_allclose(limits(mapfit.fit(), "mean"), [14.523, 169.72], rtol=5e-5)
    np.testing.assert_allclose(limits(waiting([0.0, 55.0, 50.0]), "mean"), [14.523, 169.72], rtol=5e-5)
    known = line(fixed={"sigma": 0.5})
    np.testing.assert_allclose(limits(known, "slope"), stats.norm.interval(0.95, 1.9, 0.5 / 10**0.5), rtol=1e-6)
    assert np.isnan(limits(known, "sigma")).all()


def test_an_infinite_truncation_limit_is_as_a_distant_one():
    y, found = np.random.default_rng(0).normal(size=20), []
    for upper in (None, 30.0):
        with pm.Model():
            pm.TruncatedNormal("y", pm.Flat("m"), pm.HalfFlat("s"), lower=-2.5, upper=upper, observed=y)
            found.append(mapfit.fit().conf_int(method="rstar"))
    np.testing.assert_allclose(*found, rtol=1e-5, equal_nan=False)


def test_a_density_with_no_cdf_has_the_limits_of_one_that_has():
    def logp(y, mu, sigma):
        return pm.logp(pm.Normal.dist(mu, sigma), y)

    with pm.Model():
        pm.CustomDist("y", pm.Flat("intercept") + pm.Flat("slope") * X, pm.HalfFlat("sigma"), logp=logp, observed=Y)
        found = mapfit.fit().conf_int(method="rstar")
    np.testing.assert_allclose(found, line().conf_int(method="rstar"), rtol=1e-5, equal_nan=False)


def test_a_skewed_location_is_near_the_exact_conditional_limits():
    y, grid = np.array([0.3, 1.9, 0.8, 2.6]), np.linspace(-5, 5, 20001)
    with pm.Model():
        pm.SkewNormal("y", mu=pm.Flat("m"), sigma=1, alpha=4, observed=y)
        found = limits(mapfit.fit(), "m")
    # Given the residuals, a location's pivot has the normalised likelihood for its density (Fisher 1934).
    mass = stats.skewnorm.pdf(y[:, None] - grid, 4).prod(axis=0).cumsum()
    np.testing.assert_allclose(found, np.interp([0.025, 0.975], mass / mass[-1], grid), atol=2e-3)


def test_a_ratio_of_exponential_means_is_near_the_limits_from_f():
    other = np.array([4.0, 31.0, 9.0, 15.0, 2.0])
    with pm.Model():
        pm.Exponential("first", scale=pm.HalfFlat("a"), observed=TIMES)
        pm.Exponential("second", scale=pm.HalfFlat("b"), observed=other)
        found = limits(mapfit.fit(), "a / b")
    np.testing.assert_allclose(found, TIMES.mean() / other.mean() / stats.f.ppf([0.975, 0.025], 6, 10), rtol=2e-3)


def test_an_odds_ratio_has_its_closed_form():
    trials, successes = np.array([10, 9]), np.array([7, 2])
    with pm.Model():
        pm.Binomial("y", trials, pm.Uniform("p", 0, 1, shape=2), observed=successes)
        found = limits(mapfit.fit(), "logit(p[0]) - logit(p[1])")
    best = successes / trials
    estimate = special.logit(best) @ [1, -1]

    def r_and_q(value):
        base = optimize.brentq(lambda base: trials @ special.expit([base + value, base]) - successes.sum(), -20, 20)
        p = special.expit([base + value, base])
        drop = (stats.binom.logpmf(successes, trials, best) - stats.binom.logpmf(successes, trials, p)).sum()
        q = (value - estimate) * np.sqrt((trials * best * (1 - best)).prod() / (trials @ (p * (1 - p))))
        return np.sign(q) * np.sqrt(2 * drop), q

    expected = [solved(r_and_q, -1.959964, -5, estimate - 0.1), solved(r_and_q, 1.959964, estimate + 0.1, 9)]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_an_interval_takes_under_twice_the_passes_of_a_profile(monkeypatch):
    x = np.linspace(-1, 1, 15)
    with pm.Model():
        scale = pm.math.exp(pm.Flat("a") + pm.Flat("b") * x)
        pm.Weibull("y", pm.HalfFlat("shape"), scale, observed=np.random.default_rng(2).weibull(1.5, 15))
        fit = mapfit.fit()
    evaluate, passes = TransformedDensity.evaluate, Counter()

    def counted(*arguments):
        passes[method] += 1
        return evaluate(*arguments)

    monkeypatch.setattr(TransformedDensity, "evaluate", counted)
    for method in ("profile", "rstar"):
        fit.conf_int(method=method)
    assert passes["profile"] < passes["rstar"] < 2 * passes["profile"]


def test_a_far_outlier_keeps_its_direction():
    times = np.append(np.full(59, 0.1), 100.0)
    exact = times.sum() / stats.gamma.ppf([0.975, 0.025], 60)
    with pm.Model():
        pm.Gamma("y", 1.0, 1 / pm.HalfFlat("mean"), observed=times)
        np.testing.assert_allclose(limits(mapfit.fit(), "mean"), exact, rtol=1e-4)


def share_limits(successes, trials):
    """r* limits for a binomial share, whose q is Wald's statistic on the logit scale."""
    best = successes / trials

    def r_and_q(p):
        drop = stats.binom.logpmf(successes, trials, best) - stats.binom.logpmf(successes, trials, p)
        q = (special.logit(p) - special.logit(best)) * np.sqrt(trials * best * (1 - best))
        return np.sign(p - best) * np.sqrt(2 * drop), q

    return np.array([solved(r_and_q, -1.959964, 0.01, best - 0.01), solved(r_and_q, 1.959964, best + 0.01, 0.99)])


def test_a_ratio_of_counts_has_the_limits_of_the_binomial_given_their_total():
    with pm.Model():
        rate = pm.HalfFlat("rate")
        pm.Poisson("treated", rate * pm.HalfFlat("ratio"), observed=12)
        pm.Poisson("control", rate, observed=7)
        ratio = limits(mapfit.fit(), "ratio")
    np.testing.assert_allclose(ratio / (1 + ratio), share_limits(12, 19), rtol=1e-4)


def test_a_share_has_its_closed_form_however_it_is_written():
    expected = share_limits(14, 20)
    with pm.Model():
        pm.Binomial("y", 20, pm.Uniform("p", 0, 1), observed=14)
        np.testing.assert_allclose(limits(mapfit.fit(), "p"), expected, rtol=1e-4)
    with pm.Model():
        pm.Categorical("y", pm.Dirichlet("p", np.ones(2)), observed=np.repeat([0, 1], [6, 14]))
        np.testing.assert_allclose(limits(mapfit.fit(priors=False), "p[1]"), expected, rtol=1e-4)


def test_a_dispersion_has_limits_though_it_does_not_move_the_mean():
    counts = np.array([0, 1, 1, 2, 4, 5, 9, 12, 17, 3, 0, 7])
    with pm.Model():
        pm.NegativeBinomial("y", mu=pm.HalfFlat("mu"), alpha=pm.HalfFlat("alpha"), observed=counts)
        fit = mapfit.fit()
    mu, best = fit.params[["mu", "alpha"]]
    support, step = np.arange(600), 1e-4

    def logp(y, alpha):
        return stats.nbinom.logpmf(y, alpha, alpha / (alpha + mu))

    def r_and_q(alpha):
        # mu has the same maximum at every alpha, and is orthogonal to it, so phi has one element that matters.
        direction = np.exp(logp(support, best + step)) - np.exp(logp(support, best - step))
        slope = direction @ (logp(support, best + step) - logp(support, best - step)) / (2 * step)
        change = direction @ (logp(support, alpha) - logp(support, best)) / slope
        nuisance = np.sqrt(alpha / (alpha + mu) * (best + mu) / best)
        drop = (logp(counts, best) - logp(counts, alpha)).sum()
        return np.sign(alpha - best) * np.sqrt(2 * drop), change / fit.bse["alpha"] * nuisance

    expected = [solved(r_and_q, -1.959964, 0.05, 0.9 * best), solved(r_and_q, 1.959964, 1.1 * best, 20)]
    np.testing.assert_allclose(limits(fit, "alpha"), expected, rtol=1e-3)


def test_a_ratio_whose_denominator_may_be_zero_has_no_upper_limit():
    with pm.Model():
        pm.Normal("y", pm.Flat("m", shape=2), 1.0, observed=[5.0, 1.0])
        lower, upper = limits(mapfit.fit(), "m[0] / m[1]")
    assert upper == np.inf
    assert lower == pytest.approx(optimize.brentq(lambda t: (5 - t) / np.hypot(1, t) - 1.959964, 0, 5), rel=0.03)


def test_coverage_and_compare_take_it():
    with pm.Model() as model:
        pm.Exponential("y", scale=pm.LogNormal("mean", 3, 2), observed=TIMES)
    options = {"n": 5, "methods": "rstar", "random_seed": 1, "progressbar": False}
    _, each = mapfit.coverage(model, {"mean": 2.0}, priors=False, return_replicates=True, **options)
    np.testing.assert_allclose(each["upper"] / each["estimate"], 169.72 / 35, rtol=1e-4)
    with pytest.raises(mapfit.ModelError, match="MAP"):
        mapfit.coverage(model, {"mean": 2.0}, **options)
    table = mapfit.fit(model, progressbar=False).compare(rstar=True)
    np.testing.assert_allclose(table.loc[("mean", "rstar"), ["lower", "upper"]], [14.523, 169.72], rtol=5e-5)


def test_each_of_many_data_sets_gets_its_own_directions():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("intercept") + pm.Flat("slope") * X, pm.HalfFlat("sigma"), observed=Y)
    truth, options = {"intercept": 0, "slope": 1, "sigma": 2}, {"random_seed": 1, "return_replicates": True}
    _, each = mapfit.coverage(model, truth, 20, ["wald", "rstar"], params="slope", **options)
    widths = (each["upper"] - each["lower"]).loc["slope"]
    # In a normal regression both intervals are fixed multiples of the standard error.
    np.testing.assert_allclose(widths["rstar"] / widths["wald"], (2.4057 - 1.9) / (1.959964 * 0.018**0.5), rtol=2e-4)


def _many_rows(kind, n=6000):
    """Groups of 4 and of 26 among thousands of rows, and a predictor with a long tail."""
    random = np.random.default_rng(3)
    group, x = random.permutation(np.repeat([0, 1, 2], [n - 30, 4, 26])), random.lognormal(size=n) / 10
    if kind == "sorted":
        group, x = np.sort(group), np.append(np.sort(x)[2:], [15, 30])  # the last two rows have most of the leverage
    scale, options = np.exp(0.3 * group - 0.3 * x), {}
    times = scale * random.weibull(1.5, n)
    x = pm.Data("x", x)
    mean = pm.math.exp(pm.Flat("a", shape=3)[group] + pm.Flat("b") * (x - x.mean() if kind == "centred" else x))
    if kind == "counts":
        pm.NegativeBinomial("y", mean, pm.HalfFlat("s"), observed=random.negative_binomial(3, 3 / (3 + 3 * scale)))
    elif kind == "columns":
        pm.Weibull("y", pm.HalfFlat("s"), mean[:, None], observed=scale[:, None] * random.weibull(1.5, (n, 2)))
    else:
        if kind == "weights":
            options = {"weights": np.where(group == 0, random.integers(4, size=n), 1)}
        gaps = (kind == "gaps") & (group == 0) & (random.random(n) < 0.2)
        pm.Weibull("y", pm.HalfFlat("s"), mean, observed=np.where(gaps, np.nan, times))
    return options


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("kind", ["plain", "sorted", "counts", "columns", "weights", "gaps", "centred"])
def test_a_sample_of_many_rows_gives_the_limits_of_all(kind, monkeypatch):
    with pm.Model():
        options = _many_rows(kind)
        fit, again = mapfit.fit(**options), mapfit.fit(**options)
    sampled = fit.conf_int(method="rstar")
    monkeypatch.setattr(observed_rows, "ROWS_PER_PARAMETER", 10**6)
    exact = again.conf_int(method="rstar")
    errors = (sampled - exact).abs().max(axis=1) / fit.bse
    # A few rows that share a parameter with the rest make a large correction, and the sample errs by a share of it.
    corrections = (exact - fit.conf_int(method="profile")).abs().max(axis=1) / fit.bse if kind == "sorted" else 0
    assert (errors < 0.003 + 0.05 * corrections).all()
    # A row that reads the mean of the others cannot be taken without them.
    assert (errors.max() == 0) == (kind == "centred")


@pytest.mark.parametrize("family", ["beta", "skew normal", "zero-inflated Poisson", "negative binomial"])
def test_a_few_draws_give_the_limits_of_the_whole_sum_or_integral(family, monkeypatch):
    model = regression(family, 500, 2, seed=1)[0]
    fit = mapfit.fit(model)
    drawn = fit.conf_int(method="rstar")
    monkeypatch.setattr(tangent_model, "_by_draws", lambda *_: None)
    errors = (drawn - mapfit.fit(model).conf_int(method="rstar")).abs().max(axis=1) / fit.bse
    assert 0 < errors.max() < 0.01


@pytest.mark.parametrize("rows", [2500, 9000])
def test_rare_counts_have_the_limits_of_the_whole_sum_in_any_order(rows, monkeypatch):
    random = np.random.default_rng(rows)
    x = random.normal(size=rows)
    y = random.poisson(2 * np.exp(0.5 + 0.3 * x)) * (random.random(rows) < 0.1)

    def fitted(order):
        with pm.Model():
            mean = pm.math.exp(pm.Flat("a") + pm.Flat("b") * x[order])
            pm.ZeroInflatedPoisson("y", pm.Uniform("psi", 0, 1), mean, observed=y[order])
            return mapfit.fit()

    shuffled = [fitted(random.permutation(rows)).conf_int(method="rstar") for _ in range(3)]
    monkeypatch.setattr(tangent_model, "_by_draws", lambda *_: None)
    fit = fitted(np.arange(rows))
    summed = fit.conf_int(method="rstar")
    for table in shuffled:
        assert ((table - summed).abs().max(axis=1) / fit.bse).max() < 0.01


def test_a_normal_slope_from_many_rows_has_students_limits():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 20_000))
    known = stats.linregress(x, y)
    expected = stats.t.interval(0.95, len(x) - 2, known.slope, known.stderr)
    np.testing.assert_allclose(limits(line(x, y), "slope"), expected, atol=1e-5 * known.stderr)


def _effects():
    effects = pm.Normal("u", 0, pm.HalfFlat("tau"), shape=3)
    pm.Normal("y", effects[[0, 0, 1, 1, 2, 2]], pm.HalfFlat("s"), observed=[-4, -5, 0, 1, 6, 5.0])


def _chained():
    first = pm.Normal("x", pm.Flat("m"), 1, observed=X)
    pm.Normal("y", pm.Flat("b") * first, 30, observed=Y)


REFUSED = {
    "boundary": lambda: pm.Binomial("y", 10, pm.Uniform("p", 0, 1), observed=0),
    "MAP": lambda: pm.Normal("y", pm.Normal("m"), 1, observed=X),
    "random effects": _effects,
    "censored": lambda: pm.Censored("y", pm.Normal.dist(pm.Flat("m"), 1), upper=2, observed=X),
    "Potential": lambda: pm.Potential("y", -((X - pm.Flat("m")) ** 2)),
    "summed out": lambda: pm.Normal("y", pm.Flat("m") + pm.Bernoulli("z", 0.5, shape=5), 2, observed=X),
    "multivariate": lambda: pm.MvNormal("y", pm.Flat("m") * np.ones(5), np.eye(5) + 1, observed=X),
    "dependent on": _chained,
    "lacks its constant": lambda: pm.CustomDist("y", pm.Flat("m"), logp=lambda y, m: -((y - m) ** 2), observed=Y),
    "not smooth|add up": lambda: pm.HurdleGamma("y", 0.5, 2, pm.HalfFlat("b"), observed=[0, 1.5, 2.0]),
}


@pytest.mark.filterwarnings("ignore::mapfit.FitWarning")
@pytest.mark.parametrize("reason", REFUSED)
def test_a_model_outside_the_theory_is_refused_with_the_reason(reason):
    with pm.Model():
        REFUSED[reason]()
        fit = mapfit.fit()
    with pytest.raises(mapfit.ModelError, match=reason):
        fit.conf_int(method="rstar")


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"cov_type": "robust"}, "robust"), ({"reml": True}, "REML"), ({"sampling_weights": X + 3}, "sampling_weights")],
)
def test_a_fit_outside_the_theory_is_refused_with_the_reason(options, reason):
    with pytest.raises(mapfit.ModelError, match=reason):
        line(**options).conf_int(method="rstar")
