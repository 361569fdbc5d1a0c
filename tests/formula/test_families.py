"""Every family's density against SciPy, and its draws against its density."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

from mapfit import regression
from mapfit.errors import ModelError
from mapfit.formula.families import FAMILIES
from tests.formula.support import PYTHON, at, draw, evaluate, log_likelihoods, simulated

DATA = simulated()
BETA = [0.3, 0.4]
ETA = 0.3 + 0.4 * DATA.x.to_numpy()
MU, P, N = np.exp(ETA), special.expit(ETA), DATA.n.to_numpy()
NEGATIVE_BINOMIAL = stats.nbinom(2, 2 / (2 + MU))
CUTS = [-1.0, 0.2, 1.4]


def inflated(peer):
    return lambda y: np.log(0.3 * (y == 0) + 0.7 * peer.pmf(y))


def hurdle(logp, zero=0.0):
    return lambda y: np.where(y == 0, np.log(0.3), np.log(0.7) + logp(y) - np.log1p(-zero))


def ordered(cdf):
    cutpoints = np.array([-np.inf, *CUTS, np.inf])
    return lambda y: np.log(cdf(cutpoints[y + 1] - ETA) - cdf(cutpoints[y] - ETA))


def categorical(y):
    return special.log_softmax(ETA[:, None] * np.arange(4), axis=1)[np.arange(len(y)), y]


CASES = {
    "normal": ("real", {"sigma": 2}, stats.norm(ETA, 2).logpdf),
    "studentt": ("real", {"sigma": 2, "nu": 5}, stats.t(5, ETA, 2).logpdf),
    "lognormal": ("positive", {"sigma": 2}, stats.lognorm(2, scale=MU).logpdf),
    "gamma": ("positive", {"alpha": 2}, stats.gamma(2, scale=MU / 2).logpdf),
    "beta": ("share", {"nu": 5}, stats.beta(5 * P, 5 * (1 - P)).logpdf),
    "weibull": ("positive", {"alpha": 2}, stats.weibull_min(2, scale=MU).logpdf),
    "exponential": ("positive", {}, stats.expon(scale=MU).logpdf),
    "loglogistic": ("positive", {"alpha": 2}, stats.fisk(2, scale=MU).logpdf),
    "gumbel": ("maximum", {"sigma": 2}, stats.gumbel_r(ETA, 2).logpdf),
    "gev": ("maximum", {"sigma": 2, "xi": 0.1}, stats.genextreme(-0.1, ETA, 2).logpdf),
    "bernoulli": ("binary", {}, stats.bernoulli(P).logpmf),
    "binomial": ("successes", {}, stats.binom(N, P).logpmf),
    "poisson": ("count", {}, stats.poisson(MU).logpmf),
    "negativebinomial": ("count", {"alpha": 2}, NEGATIVE_BINOMIAL.logpmf),
    "zeroinflatedpoisson": ("some_count", {"psi": 0.7}, inflated(stats.poisson(MU))),
    "zeroinflatednegativebinomial": ("some_count", {"psi": 0.7, "alpha": 2}, inflated(NEGATIVE_BINOMIAL)),
    "zeroinflatedbinomial": ("some_successes", {"psi": 0.7}, inflated(stats.binom(N, P))),
    "hurdlepoisson": ("some_count", {"psi": 0.7}, hurdle(stats.poisson(MU).logpmf, np.exp(-MU))),
    "hurdlenegativebinomial": (
        "some_count",
        {"psi": 0.7, "alpha": 2},
        hurdle(NEGATIVE_BINOMIAL.logpmf, NEGATIVE_BINOMIAL.pmf(0)),
    ),
    "hurdlegamma": ("amount", {"psi": 0.7, "alpha": 2}, hurdle(stats.gamma(2, scale=MU / 2).logpdf)),
    "hurdlelognormal": ("amount", {"psi": 0.7, "sigma": 2}, hurdle(stats.lognorm(2, scale=MU).logpdf)),
    "ordered": ("rating", {"beta": [0.4], "cutpoints": np.subtract(CUTS, 0.3)}, ordered(special.expit)),
    "orderedlogistic": (
        "rating",
        {"beta": [0.4], "cutpoints": np.subtract(CUTS, 0.3)},
        ordered(special.expit),
    ),
    "orderedprobit": ("rating", {"beta": [0.4], "cutpoints": np.subtract(CUTS, 0.3)}, ordered(special.ndtr)),
    "categorical": ("rating", {"beta": np.outer(BETA, [1, 2, 3])}, categorical),
}


def build(family, data=DATA, **arguments):
    trials = "n" if FAMILIES[family].has_trials else None
    return regression(f"{CASES[family][0]} ~ x", data, family, trials=trials, **arguments)


@pytest.mark.parametrize("family", FAMILIES)
def test_density(family):
    response, point, peer = CASES[family]
    got = log_likelihoods(build(family), **{"beta": BETA, **point})
    np.testing.assert_allclose(got, peer(DATA[response].to_numpy()), rtol=1e-10)


@pytest.mark.parametrize("family", ["hurdlepoisson", "hurdlenegativebinomial", "ordered", "orderedprobit"])
def test_draws_and_distribution_function_follow_the_density(family):
    response, point, peer = CASES[family]
    model = build(family)
    variable = at(model, model[response], {"beta": BETA, **point})
    draws = draw(pm.distributions.shape_utils.change_dist_size(variable, (200,), expand=True))
    masses = np.exp([peer(np.full(len(DATA), k)) for k in range(4)])
    np.testing.assert_allclose([(draws == k).mean() for k in range(4)], masses.mean(axis=1), atol=0.007)
    np.testing.assert_allclose(np.exp(evaluate(pm.logcdf(variable, 2))), masses[:3].sum(axis=0))


@pytest.mark.parametrize(("link", "cdf"), [("probit", special.ndtr), ("cloglog", lambda x: -np.expm1(-np.exp(x)))])
def test_links(link, cdf):
    got = log_likelihoods(build("bernoulli", link=link), beta=BETA)
    np.testing.assert_allclose(got, stats.bernoulli(cdf(ETA)).logpmf(DATA.binary))
    got = log_likelihoods(build("ordered", link=link), **CASES["ordered"][1])
    np.testing.assert_allclose(got, ordered(cdf)(DATA.rating.to_numpy()), rtol=1e-6)


def test_an_ordered_level_keeps_its_probability_far_into_both_tails():
    model = regression("y ~ x", {"y": [1, 1, 0, 2], "x": [-900, 900, 900, -900]}, "ordered")
    inner = np.log1p(-np.exp(-1))
    got = log_likelihoods(model, beta=[1], cutpoints=[0, 1])
    np.testing.assert_allclose(got, [-900 + inner, -899 + inner, -900, -901])


@pytest.mark.parametrize("family", ["ordered", "gev", "hurdlenegativebinomial"])
def test_pymc_has_a_finite_start_and_gradient(family):
    model = build(family)
    assert model.named_vars_to_dims[CASES[family][0]] == ("row",)
    with np.errstate(all="ignore"), pm.pytensorf.pytensor.config.change_flags(mode=PYTHON, cxx=""):
        assert np.isfinite(model.compile_dlogp(mode=PYTHON)(model.initial_point())).all()


@pytest.mark.parametrize(
    "arguments", [{"exposure": "n"}, {"offset": "log(n)"}, {"offset": np.log(N)}, {"exposure": DATA.n[::-1]}]
)
def test_offsets(arguments):
    got = log_likelihoods(build("poisson", **arguments), beta=BETA)
    np.testing.assert_allclose(got, stats.poisson(N * MU).logpmf(DATA["count"]))


def test_an_offset_in_the_formula():
    got = log_likelihoods(regression("count ~ x + offset(log(n))", DATA, "poisson"), beta=BETA)
    np.testing.assert_allclose(got, stats.poisson(N * MU).logpmf(DATA["count"]))


def test_formulas_for_other_parameters():
    model = build("gev", sigma="~ z", xi="0 + group")
    assert model.coords["term_xi"] == ("group[a]", "group[b]", "group[c]")
    got = log_likelihoods(model, beta=BETA, beta_sigma=[1, 0.1], beta_xi=[0, 0.1, -0.1])
    xi = DATA.group.map({"a": 0, "b": 0.1, "c": -0.1})
    np.testing.assert_allclose(got, stats.genextreme(-xi, ETA, np.exp(1 + 0.1 * DATA.z)).logpdf(DATA.maximum))


def test_right_censoring():
    peer, y = stats.weibull_min(2, scale=MU), DATA.positive
    got = log_likelihoods(build("weibull", event="binary"), beta=BETA, alpha=2)
    np.testing.assert_allclose(got, np.where(DATA.binary, peer.logpdf(y), peer.logsf(y)))


def test_censoring_at_limits():
    data, peer = DATA.assign(real=DATA.real.clip(0, 2)), stats.norm(ETA, 2)
    got = log_likelihoods(build("normal", data, censored=(0, 2)), beta=BETA, sigma=2)
    expected = np.select([data.real == 0, data.real == 2], [peer.logcdf(0), peer.logsf(2)], peer.logpdf(data.real))
    np.testing.assert_allclose(got, expected)


@pytest.mark.parametrize(("family", "peer"), [("normal", stats.norm(1, 2)), ("lognormal", stats.lognorm(2, 0, np.e))])
def test_a_missing_end_of_an_interval_is_open(family, peer):
    data = {"low": [np.nan, 1, 2, 3, np.nan], "high": [2, 4, 2, np.nan, np.nan]}
    model = regression("low ~ 1", data, family, upper="high")
    expected = [peer.logcdf(2), np.log(peer.cdf(4) - peer.cdf(1)), peer.logpdf(2), peer.logsf(3)]
    np.testing.assert_allclose(log_likelihoods(model, beta=[1], sigma=2), expected)
    assert model.specification.data.left_out == 1


def test_priors_replace_the_flat_ones_and_are_not_changed():
    prior = pm.Normal.dist(0, [10, 1])
    model = build("normal", priors={"beta": prior, "sigma": pm.Exponential.dist(2)})
    got = evaluate([pm.logp(model["beta"], np.array(BETA)), pm.logp(model["sigma"], 3.0)])
    np.testing.assert_allclose(got[0], stats.norm(0, [10, 1]).logpdf(BETA))
    np.testing.assert_allclose(got[1], np.log(2) - 6)
    assert prior.name is None


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("normal", {"priors": {"sgima": pm.HalfNormal.dist()}}, "Did you mean 'sigma'"),
        ("normal", {"priors": {"beta[x]": pm.Normal.dist()}}, "whole variable"),
        ("normal", {"priors": {"beta": pm.Normal.dist(0, [1, 2, 3])}}, r"shape \(3,\)"),
        ("normal", {"priors": {"sigma": 1.0}}, "fixed"),
        ("normal", {"alpha": "~ x"}, "other parameters are: sigma"),
        ("normal", {"weights": "n"}, "mapfit.fit"),
        ("normal", {"exposure": "n"}, "log link"),
        ("normal", {"censored": (0, None)}, "beyond its limit"),
        ("normal", {"censored": "binary"}, "`event`"),
        ("poisson", {"link": "probit"}, "log and identity"),
        ("poisson", {"exposure": "binary"}, "0 in row"),
        ("poisson", {"exposure": [1, 2]}, "300 rows"),
        ("poisson", {"event": "binary"}, "continuous"),
        ("weibull", {"event": "rating"}, "1 .or true"),
    ],
)
def test_refusals(family, arguments, message):
    with pytest.raises(ModelError, match=message):
        build(family, **arguments)
