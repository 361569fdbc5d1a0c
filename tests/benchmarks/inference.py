"""What follows a fit: profile limits, the bootstrap, refits, derived quantities, robust errors and predictions."""

from functools import cache, partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import statsmodels.api as sm
from iminuit import Minuit
from scipy import special, stats
from statsmodels.base.model import GenericLikelihoodModel

import mapfit
from tests import reference
from tests.benchmarks.harness import Job

SIZES = (200, 10_000, 1_000_000)


def design(n, k, seed=0):
    random = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), random.normal(size=(n, k - 1))])
    return X, X @ np.linspace(-0.5, 0.5, k), random


def logit_model(X, y):
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Data("X", X) @ pm.Flat("b", shape=X.shape[1]), observed=y)
    return model


@cache
def logit(n, k=10):
    X, eta, random = design(n, k)
    y = random.binomial(1, special.expit(eta))
    model = logit_model(X, y)
    return X, y, model, mapfit.fit(model, progressbar=False)


def profile_limits(n):
    X, y, _, fit = logit(n)

    def cost(b):
        eta = X @ b
        return np.log1p(np.exp(eta)).sum() - y @ eta

    def slope(b):
        return (special.expit(X @ b) - y) @ X

    def minos(gradient):
        minuit = Minuit(cost, np.zeros(10), grad=gradient)
        minuit.errordef = Minuit.LIKELIHOOD
        minuit.migrad().hesse()

        def run():
            errors = minuit.minos(cl=0.95).merrors.values()
            return np.array(minuit.values)[:, None] + [[error.lower, error.upper] for error in errors]

        return run

    peers = {"iminuit MINOS": minos(None), "iminuit MINOS, with a gradient": minos(slope)}
    name = f"all profile limits, logit {n:,} x 10"
    return Job(name, lambda: fit.conf_int(method="profile").to_numpy(), peers, 0, 0.02 * fit.bse.max(), 2)


def bootstrap(name, X, y, kind, replicates, target=None):
    """The two sides draw different data sets, so they are compared by the spread of their replicates."""
    fit = mapfit.fit(logit_model(X, y), progressbar=False)
    start, n = fit.params.to_numpy(), len(y)

    def spread(found):
        return np.sqrt(np.mean(((found - start) / fit.bse.to_numpy()) ** 2))

    def loop():
        random, p, found = np.random.default_rng(1), special.expit(X @ start), []
        for _ in range(replicates):
            rows = random.integers(n, size=n) if kind == "rows" else slice(None)
            response = y[rows] if kind == "rows" else random.binomial(1, p)
            found.append(sm.Logit(response, X[rows], check_rank=False).fit(start, disp=False).params)
        return spread(found)

    def ours():
        return spread(fit.bootstrap(replicates, kind, random_seed=1).to_numpy())

    title = f"{kind} bootstrap, {replicates:,} replicates, {name}"
    return Job(
        title,
        ours,
        {"loop over statsmodels Logit": loop},
        5 / np.sqrt(replicates * len(start)),
        target=target,
        memory=False,
    )


def refit(n):
    X, eta, random = design(n, 2)
    x, first, y = X[:, 1].copy(), eta + random.normal(size=n), 1.2 * eta + 0.3 + 1.5 * random.normal(size=n)
    with pm.Model():
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * pm.Data("x", x), pm.HalfFlat("sigma"), observed=first)
        fit = mapfit.fit(progressbar=False)
    start = fit.params.to_numpy()

    class Generic(GenericLikelihoodModel):
        def loglikeobs(self, theta):
            return stats.norm.logpdf(self.endog, self.exog @ theta[:2], theta[2])

    def generic():
        result = Generic(y, X, extra_params_names=["sigma"]).fit(start, "bfgs", disp=False)
        return np.concatenate([result.params, result.bse])

    def by_hand():
        minuit = Minuit(lambda a, b, sigma: n * np.log(sigma) + ((y - a - b * x) ** 2).sum() / (2 * sigma**2), *start)
        minuit.errordef, minuit.limits["sigma"] = Minuit.LIKELIHOOD, (0, None)
        minuit.migrad().hesse()
        return np.concatenate([minuit.values, minuit.errors])

    def ours():
        result = fit.refit({"y": y})
        return np.concatenate([result.params, result.bse])

    name, close = f"refit, normal regression {n:,} x 2", {"rtol": 2e-3, "atol": 0.03 / np.sqrt(n)}
    yield Job(name, ours, {"statsmodels GenericLikelihoodModel": generic}, target=10 if n == 10_000 else None, **close)
    yield Job(f"{name}, against code for that model", ours, {"hand-written iminuit": by_hand}, **close)


def derived(n):
    X, y, model, fit = logit(n)
    peer, b = sm.Logit(y, X).fit(disp=False), model["b"]

    def theirs():
        delta = peer._get_wald_nonlinear(lambda b: np.exp(b[1:] - b[0]))
        return np.transpose([delta.predicted(), delta.se_vectorized()])

    def ours():
        return fit.derived(pt.exp(b[1:] - b[0]))[["estimate", "std_error"]].to_numpy()

    return Job(f"derived, 9 odds ratios, logit {n:,} x 10", ours, {"statsmodels delta method": theirs})


def robust(n):
    X, y, model, _ = logit(n)
    groups = np.arange(n) // 10

    def ours(**keywords):
        return mapfit.fit(model, progressbar=False, **keywords).bse.to_numpy()

    def theirs(scale=1.0, **keywords):
        return sm.Logit(y, X, check_rank=False).fit(disp=False, **keywords).bse * scale

    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": groups, "use_correction": False}}
    for name, mine, peer in [
        ("observed", {}, {}),
        ("robust", {"cov_type": "robust"}, {"cov_type": "HC0"}),
        ("clustered", {"cluster": groups}, {"scale": np.sqrt(n / (n - 10)), **clustered}),
    ]:
        peers = {"statsmodels Logit": partial(theirs, **peer)}
        yield Job(f"fit with {name} errors, logit {n:,} x 10", partial(ours, **mine), peers, 1e-6)


def predict(n):
    X, y, _, fit = logit(10_000)
    peer, new = sm.GLM(y, X, sm.families.Binomial()).fit(tol=1e-13), design(n, 10, seed=1)[0]

    def ours():
        return fit.predict({"X": new})[["estimate", "std_error", "lower", "upper"]].to_numpy()

    peers = {"statsmodels GLM": lambda: peer.get_prediction(new).summary_frame().to_numpy()}
    return Job(f"predict with limits, logit, {n:,} new rows", ours, peers, 1e-6)


def coverage(n, replicates):
    """The two sides draw different data sets, so they are compared by the mean width of their intervals."""
    X, _, model, fit = logit(n)
    truth = fit.params.to_numpy()

    def loop():
        random, p = np.random.default_rng(1), special.expit(X @ truth)
        fits = (sm.Logit(random.binomial(1, p), X, check_rank=False).fit(truth, disp=False) for _ in range(replicates))
        return np.mean([np.diff(one.conf_int()) for one in fits])

    def ours():
        table = mapfit.coverage(model, {"b": truth}, replicates, "wald", random_seed=1, progressbar=False)
        return table["mean_width"].mean()

    name = f"Wald coverage, {replicates:,} replicates, logit {n:,} x 10"
    return Job(name, ours, {"loop over statsmodels Logit": loop}, 0.02)


def poisson_coverage(n=100, replicates=1000):
    X, eta, random = design(n, 3)
    truth = np.linspace(-0.5, 0.5, 3)
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(X @ pm.Flat("b", shape=3)), observed=random.poisson(np.exp(eta)))

    def loop():
        responses = np.random.default_rng(1).poisson(np.exp(eta), (replicates, n))
        return np.mean(
            [np.diff(sm.Poisson(y, X, check_rank=False).fit(truth, disp=False).conf_int()) for y in responses]
        )

    def ours():
        table = mapfit.coverage(model, {"b": truth}, replicates, "wald", random_seed=1, progressbar=False)
        return table["mean_width"].mean()

    name = f"Wald coverage, {replicates:,} replicates, Poisson {n:,} x 3"
    return Job(name, ours, {"loop over statsmodels Poisson": loop}, 0.02, target=5)


def jobs():
    yield from map(profile_limits, SIZES[:2])
    if reference.has_data("ucla_logit"):
        _, data = reference.load("ucla_logit")
        X, y = sm.add_constant(data[["gre", "gpa"]]).to_numpy(), data.admit.to_numpy()
        yield from (bootstrap("admissions logit", X, y, kind, 1000, 2) for kind in ("rows", "parametric"))
    for n, replicates in zip(SIZES, (300, 100, 5), strict=True):
        yield from (bootstrap(f"logit {n:,} x 10", *logit(n)[:2], kind, replicates) for kind in ("rows", "parametric"))
    for n in SIZES:
        yield from refit(n)
    yield from map(derived, SIZES)
    for n in SIZES:
        yield from robust(n)
    yield from map(predict, SIZES)
    yield from map(coverage, SIZES[:2], (500, 100))
    yield poisson_coverage()
