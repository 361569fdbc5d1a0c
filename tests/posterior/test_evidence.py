"""The evidence and Bayes factors, against conjugate forms and quadrature."""

import itertools
import math
from functools import partial

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import integrate, special, stats

import mapfit
from mapfit.posterior import evidence
from mapfit.posterior.whitening import Whitened
from tests.posterior import classroom
from tests.posterior.evidences import CASES

pytestmark = pytest.mark.filterwarnings("ignore::mapfit.FitWarning")  # several of the estimates are on an edge

Y = np.array([0.3, 1.9, 1.2, -0.4, 2.2])
SCHOOLS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
ORDERED = pm.distributions.transforms.ordered


def agrees(result, expected):
    value, error = result
    assert error < 0.02
    assert value == pytest.approx(expected, abs=4 * error + 1e-6)


def normal(y, covariance):
    return stats.multivariate_normal(np.zeros(len(y)), covariance).logpdf(y)


def test_a_mode_on_an_edge_of_a_wide_range():
    with pm.Model():
        pm.Binomial("y", 12, pm.Uniform("percent", 0, 100) / 100, observed=0)
        fit = mapfit.fit()
    agrees(fit.evidence(), -math.log(13))
    agrees(fit.bayes_factor({"percent": 50}), 12 * math.log(2) - math.log(13))


def test_a_skewed_posterior_has_an_honest_error():
    with pm.Model():
        pm.Poisson("y", pm.Gamma("rate", 0.5, 2), observed=[0])
        fit = mapfit.fit(priors=False)
    results = np.array([fit.evidence(random_seed=seed) for seed in range(40)])
    z = (results[:, 0] - stats.nbinom(0.5, 2 / 3).logpmf(0)) / results[:, 1]
    assert 0.65 < np.sqrt(np.mean(z**2)) < 1.35


def test_a_regression_against_a_dict_and_against_a_fit():
    design = np.column_stack([np.ones(5), np.arange(5.0)])

    def fitted(x):
        with pm.Model():
            sd = pm.InverseGamma("variance", 2, 3) ** 0.5
            pm.Normal("y", x @ pm.Normal("b", 0, 2 * sd, shape=x.shape[1]), sd, observed=Y)
            return mapfit.fit(random=())

    def exact(x):
        return stats.multivariate_t(np.zeros(5), 1.5 * (np.eye(5) + 4 * x @ x.T), df=4).logpdf(Y)

    expected = exact(design) - exact(design[:, :1])
    agrees(fitted(design).bayes_factor({"b[1]": 0}), expected)
    agrees(fitted(design).bayes_factor(fitted(design[:, :1])), expected)


def test_a_simplex():
    with pm.Model():
        pm.Multinomial("y", 9, pm.Dirichlet("p", [1, 2, 3]), observed=[5, 0, 4])
        fit = mapfit.fit()
    agrees(fit.evidence(), stats.dirichlet_multinomial([1, 2, 3], 9).logpmf([5, 0, 4]))


SPARSE = [12, 0, 0, 5, 0, 1, 0, 0, 2, 0]


@pytest.mark.parametrize(
    ("a", "counts"), [(0.2, SPARSE), (0.2, [3] + [0] * 9), (0.2, [3, 0, 0, 7, 0] * 4), (0.01, SPARSE)]
)
def test_a_sparse_simplex_needs_no_chains(a, counts, monkeypatch):
    monkeypatch.delattr(evidence, "run_chains")
    prior = np.full(len(counts), a)
    with pm.Model():
        pm.Multinomial("y", sum(counts), pm.Dirichlet("p", prior), observed=counts)
        fit = mapfit.fit()
    agrees(fit.evidence(), stats.dirichlet_multinomial(prior, sum(counts)).logpmf(counts))


@pytest.mark.parametrize("y", [[0.5, -1, 2, 0, 3, -2.5], [6, 6, 6, 6, 6, 6], [10, -20, 15, 8, 30, -5]])
def test_heavy_tails_and_peaks_along_many_axes_need_no_chains(y, monkeypatch):
    monkeypatch.delattr(evidence, "run_chains")
    with pm.Model():
        pm.Cauchy("y", pm.Cauchy("mu", 0, 1, shape=6), 1, observed=np.array(y, float))
        fit = mapfit.fit()
    agrees(fit.evidence(), stats.cauchy.logpdf(y, 0, 2).sum())


@pytest.mark.parametrize("size", [4, 5])
def test_narrow_peaks_far_apart_all_count(size):
    y, grid = 4.0 + np.arange(size), np.linspace(-4, 4, 8001)
    with pm.Model():
        pm.Normal("y", pm.Normal("root", 0.3, 2, shape=size) ** 2, 0.1, observed=y)
        fit = mapfit.fit()
    each = integrate.trapezoid(stats.norm.pdf(grid, 0.3, 2) * stats.norm.pdf(y[:, None], grid**2, 0.1), grid)
    agrees(fit.evidence(), np.log(each).sum())


@pytest.mark.parametrize(("a", "top", "heads"), [(0.1, 1, 10), (0.01, 1, 10), (0.01, 100, 10), (0.001, 1, 0)])
def test_mass_within_the_last_digit_of_a_bound(a, top, heads):
    with pm.Model():
        logp = lambda x: pm.logp(pm.Beta.dist(a, a), x / top) - math.log(top)  # noqa: E731
        transform = pm.distributions.transforms.Interval(0, top)
        p = pm.Beta("p", a, a) if top == 1 else pm.CustomDist("p", logp=logp, transform=transform, initval=top / 2)
        pm.Binomial("y", 10, p / top, observed=heads)
        fit = mapfit.fit()
    agrees(fit.evidence(), stats.betabinom(10, a, a).logpmf(heads))


def test_a_vague_gamma_with_no_events():
    with pm.Model():
        pm.Poisson("y", pm.Gamma("rate", 0.001, 0.001), observed=0)
        fit = mapfit.fit(mcmc=True, random_seed=0)
    agrees(fit.evidence(), 0.001 * math.log(0.001 / 1.001))
    below = (fit.idata.posterior["rate"].values < 1e-300).astype(float)
    assert below.mean() == pytest.approx(1e-300**0.001, abs=4 * az.mcse(below))


def test_a_simplex_that_underflows_is_refused():
    with pm.Model():
        pm.Multinomial("y", 10, pm.Dirichlet("p", np.full(3, 0.001)), observed=[3, 0, 7])
        fit = mapfit.fit()
    with pytest.raises(mapfit.ModelError, match=r"p\[1\] lies below the smallest"):
        fit.evidence()


def test_chains_that_need_python_are_rationed(monkeypatch):
    steps, run_chains = [], evidence.run_chains

    def counting(*args):
        chains = run_chains(*args)
        steps.append(chains.statistics["n_steps"].sum())
        return chains

    monkeypatch.setattr(evidence, "run_chains", counting)
    monkeypatch.setattr(evidence, "MOST_STEPS_IN_PYTHON", 15_000)
    in_python = Whitened(2, lambda z: (-float(z @ z) / 2, -z), lambda z: z)
    value, error = evidence._integral(in_python, evidence.ORDINARY, 1e-6, np.random.default_rng(0))
    assert sum(steps) < 20_000
    assert value == pytest.approx(math.log(2 * math.pi), abs=4 * error)


def test_effects_that_sum_to_zero():
    with pm.Model():
        pm.Normal("y", pm.ZeroSumNormal("u", 2, shape=5), 1, observed=Y)
        fit = mapfit.fit()
    agrees(fit.evidence(), normal(Y, np.eye(5) + 4 * (np.eye(5) - 0.2)))


@pytest.mark.parametrize(
    ("form", "gap"),
    [("vector", 4), pytest.param("vector", 0.5, marks=pytest.mark.slow), ("ordered", 4), ("scalars", 4)],
)
def test_a_mixture_counts_every_labelling(form, gap):
    y = np.array([-0.5, 0.1, 0.4, -0.2, 0.3, 0, 0.2]) + gap * np.array([-1, -1, 1, 1, 1, 1, 1])
    with pm.Model():
        if form == "scalars":
            mu = pm.math.stack([pm.Normal("a", 0, 3), pm.Normal("b", 0, 3)])
        else:
            transform = ORDERED if form == "ordered" else None
            mu = pm.Normal("mu", 0, 3, shape=2, default_transform=transform, initval=[-1, 1])
        w = pm.Beta("w", 2, 2)
        pm.NormalMixture("y", pm.math.stack([w, 1 - w]), mu, 1, observed=y)
        fit = mapfit.fit()
    terms = []
    for labels in map(np.array, itertools.product([0, 1], repeat=7)):
        log_share = special.betaln(2 + labels.sum(), 9 - labels.sum()) - special.betaln(2, 2)
        terms.append(log_share + normal(y, np.eye(7) + 9 * np.equal.outer(labels, labels)))
    agrees(fit.evidence(), special.logsumexp(terms))


def test_loadings_count_with_both_signs():
    """The data know the three products of two loadings, and so each loading up to one common sign."""
    with pm.Model():
        loadings = pm.Normal("loadings", shape=3, initval=np.ones(3))
        pm.Normal("y", loadings * loadings[[1, 2, 0]], 0.01, observed=np.ones(3))
        fit = mapfit.fit()
    # The products' density at (1, 1, 1), whose Jacobian is 2, from two roots. The noise changes it by about 1e-4.
    assert fit.evidence().log_evidence == pytest.approx(3 * stats.norm.logpdf(1), abs=0.02)


def test_group_effects():
    groups = np.repeat(np.arange(6), 4)
    y = np.random.default_rng(0).normal(np.linspace(-3, 3, 6)[groups])
    with pm.Model():
        pm.Normal("y", pm.Normal("u", 0, pm.HalfNormal("tau", 2), shape=6)[groups], 1, observed=y)
        fit = mapfit.fit()

    def integrand(tau):
        return (
            math.exp(normal(y, np.eye(24) + tau**2 * np.equal.outer(groups, groups)) + 40)
            * 2
            * stats.norm.pdf(tau, 0, 2)
        )

    agrees(fit.evidence(), math.log(integrate.quad(integrand, 0, 15)[0]) - 40)


@pytest.mark.parametrize("case", [classroom.a_spike_and_slab, classroom.a_censored_gamma, classroom.a_wind_direction])
def test_few_parameters_need_no_chains(case, monkeypatch):
    monkeypatch.delattr(evidence, "run_chains")
    model, expected = classroom.declared(case)
    agrees(mapfit.fit(model).evidence(), expected)


@pytest.mark.parametrize("name", ["two components", "a constraint", "a change point"])
def test_chains_take_over_where_weights_are_in_doubt(name, monkeypatch):
    monkeypatch.setattr(evidence, "importance", lambda *_: None)
    model, expected = CASES[name]()
    agrees(mapfit.fit(model).evidence(), expected)


@pytest.mark.parametrize("direction", [math.pi, 1.0])
@pytest.mark.parametrize("circular", [True, False])
def test_an_angle_with_a_uniform_prior(direction, circular):
    y = np.angle(np.exp(1j * (direction + np.linspace(-1, 1, 6))))
    with pm.Model():
        options = {"default_transform": pm.distributions.transforms.circular} if circular else {}
        pm.VonMises("y", pm.Uniform("mu", -math.pi, math.pi, **options), 3, observed=y)
        fit = mapfit.fit()
    agrees(fit.evidence(), math.log(special.i0(3 * abs(np.exp(1j * y).sum())) / (2 * math.pi * special.i0(3)) ** 6))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_known_evidences_and_the_honesty_of_their_errors():
    z = []
    for case in [*CASES.values(), *(partial(classroom.declared, case) for case in classroom.MODELS)]:
        model, expected = case()
        fit = mapfit.fit(model)
        for _ in range(2):
            result = fit.evidence(random_seed=len(z))
            agrees(result, expected)
            z.append((result.log_evidence - expected) / result.mc_error)
    assert 0.75 < np.sqrt(np.mean(np.square(z))) < 1.25


@pytest.mark.slow
@pytest.mark.parametrize("centred", [True, False])
def test_a_hierarchical_model_against_no_spread(centred):
    with pm.Model():
        mu, tau = pm.Normal("mu", 0, 5), pm.Uniform("tau", 0, 20)
        theta = pm.Normal("theta", mu, tau, shape=8) if centred else mu + tau * pm.Normal("z", shape=8)
        pm.Normal("y", theta, ERRORS, observed=SCHOOLS)
        fit = mapfit.fit()

    def given(tau):
        return normal(SCHOOLS, 25 + np.diag(ERRORS**2 + tau**2))

    expected = math.log(integrate.quad(lambda tau: math.exp(given(tau) + 30) / 20, 0, 20)[0]) - 30
    agrees(fit.bayes_factor({"tau": 0}), expected - given(0))


def test_an_improper_prior_cancels_only_where_the_null_leaves_it_free():
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 0, 2), pm.HalfFlat("sigma"), observed=Y)
        fit = mapfit.fit()

    def over_sigma(variance):
        return math.log(integrate.quad(lambda s: math.exp(normal(Y, s**2 * np.eye(5) + variance) + 9), 0.1, 500)[0])

    agrees(fit.bayes_factor({"mu": 0}), over_sigma(4) - over_sigma(0))
    for call in (fit.evidence, lambda: fit.bayes_factor({"sigma": 1}), lambda: fit.bayes_factor(fit)):
        with pytest.raises(mapfit.ModelError, match="'sigma' has an improper prior"):
            call()


def test_priors_with_unknown_integrals_are_refused():
    with pm.Model():
        cut = pm.Normal("cut", 1, transform=pm.distributions.transforms.log)
        pair = pm.Normal("pair", [0, 1], transform=ORDERED)
        angle = pm.Normal("angle", transform=pm.distributions.transforms.circular)
        pm.Potential("ridge", -(cut**2))
        pm.Normal("y", pair.sum() + angle, cut, observed=Y)
        fit = mapfit.fit(penalties=["ridge"])
    with pytest.raises(mapfit.ModelError, match=r"'ridge' is a Potential.*'cut' has a.*'pair' is ord.*'angle' has a"):
        fit.evidence()


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")  # within ArviZ
def test_the_log_prior_serves_prior_sensitivity():
    with pm.Model():
        pm.Normal("y", pm.Normal("b", 0, 0.3, shape=2).sum(), pm.HalfFlat("sigma"), observed=Y)
        idata = mapfit.fit(mcmc={"draws": 200, "log_likelihood": True}, random_seed=1, progressbar=False).idata
    np.testing.assert_allclose(idata["log_prior"]["b"], stats.norm(0, 0.3).logpdf(idata["posterior"]["b"]))
    assert (az.psense(idata, group="prior")["b"] > 0.05).all()
