"""Likelihoods that are computed one step after another, each against the package that specialises in it."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import statsmodels.api as sm
from arch import arch_model

from tests.benchmarks import posterior
from tests.benchmarks.core import numbers
from tests.benchmarks.harness import Job


def garch_returns(steps, omega=0.1, alpha=0.1, beta=0.8):
    random, y, variance = np.random.default_rng(0), np.zeros(steps), 1.0
    for t in range(steps):
        y[t] = np.sqrt(variance) * random.normal()
        variance = omega + alpha * y[t] ** 2 + beta * variance
    return y


def garch_model(y):
    with pm.Model() as model:
        pm.GARCH11("y", pm.HalfFlat("omega"), pm.Uniform("alpha", 0, 1), pm.Uniform("beta", 0, 1), 1.0, observed=y)
    return model


def garch(steps):
    """arch's first variance moves with the parameters and PyMC's does not, so the two differ in the third digit."""
    y = garch_returns(steps)
    model = garch_model(y)

    def peer():
        fit = arch_model(y, mean="Zero").fit(disp="off", cov_type="classic", backcast=1.0)
        return np.array([fit.params, fit.std_err])

    return Job(f"GARCH(1, 1), {steps:,} steps", lambda: numbers(model), {"arch": peer}, rtol=5e-3, target=2)


def hidden_markov(steps):
    random, y, state = np.random.default_rng(0), np.zeros(steps), 0
    for t in range(steps):
        state = state if random.random() < (0.95, 0.9)[state] else 1 - state
        y[t] = random.normal((0, 2)[state], (1, 0.6)[state])

    def step(emission, last, log_moves):
        return emission + pt.logsumexp(last[:, None] + log_moves, axis=0)

    with pm.Model() as model:
        mu, sigma, stay = pm.Flat("mu", shape=2), pm.HalfFlat("sigma", shape=2), pm.Uniform("stay", 0, 1, shape=2)
        log_moves = pt.log(pt.stack([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]))
        emissions = pm.logp(pm.Normal.dist(mu, sigma), y[:, None])
        first = pt.log((1 - stay[::-1]) / (2 - stay.sum())) + emissions[0]
        forward = pytensor.scan(step, [emissions[1:]], [first], [log_moves], return_updates=False)
        pm.Potential("y", pt.logsumexp(forward[-1]))

    def by_mean(means, errors):
        return np.array([means, errors])[:, np.argsort(means)]

    def peer():
        fit = sm.tsa.MarkovRegression(y, 2, switching_variance=True).fit()
        return by_mean(fit.params[2:4], fit.bse[2:4])

    name = f"hidden Markov model as a Scan, {steps:,} steps"
    return Job(name, lambda: by_mean(*numbers(model)[:, :2]), {"statsmodels": peer}, 1e-3, 1e-4, target=2)


def kalman_filter(steps):
    """A local linear trend, from a known first state."""
    random = np.random.default_rng(0)
    y = np.cumsum(np.cumsum(random.normal(0, 0.1, steps)) + random.normal(0, 0.5, steps)) + random.normal(size=steps)
    moves, first_mean, first_covariance = np.array([[1.0, 1.0], [0.0, 1.0]]), np.zeros(2), 100 * np.eye(2)

    def step(value, mean, covariance, variances):
        total = covariance[0, 0] + variances[0]
        gain = covariance[0] / total
        filtered = covariance - pt.outer(gain, gain) * total
        logp = pm.logp(pm.Normal.dist(mean[0], pt.sqrt(total)), value)
        return moves @ (mean + gain * (value - mean[0])), moves @ filtered @ moves.T + pt.diag(variances[1:]), logp

    with pm.Model() as model:
        initial = [pt.as_tensor(first_mean), pt.as_tensor(first_covariance), None]
        variances = pm.HalfFlat("variances", shape=3)
        pm.Potential("y", pytensor.scan(step, [pt.as_tensor(y)], initial, [variances], return_updates=False)[2])

    def peer():
        trend = sm.tsa.UnobservedComponents(y, "local linear trend", loglikelihood_burn=0)
        trend.ssm.initialize_known(first_mean, first_covariance)
        fit = trend.fit(disp=False, cov_type="approx")
        return np.array([fit.params, fit.bse])

    return Job(
        f"Kalman filter as a Scan, {steps:,} steps", lambda: numbers(model), {"statsmodels": peer}, 2e-3, target=2
    )


def jobs():
    yield garch(5000)
    yield hidden_markov(3000)
    yield kalman_filter(1000)
    # So few steps leave a curved ridge in omega and beta.
    yield posterior.job("GARCH, 500 steps", garch_model(garch_returns(500)), 2, ["nutpie"], peer_ess=50)
