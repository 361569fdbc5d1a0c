"""More kinds of model, each against the package that specialises in it."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import statsmodels.api as sm
from scipy import integrate, optimize
from sklearn.mixture import GaussianMixture
from xlogit import MultinomialLogit

from tests.benchmarks.core import numbers
from tests.benchmarks.harness import Job

# Ways to write a choice, given X (choices, options, coefficients), the coefficients, and the options that were chosen.
CHOICES = {
    "a softmax": lambda X, b, y: pm.Categorical("y", p=pm.math.softmax(X @ b, axis=-1), observed=y),
    "logit_p": lambda X, b, y: pm.Categorical("y", logit_p=(X * b).sum(axis=-1), observed=y),
    "a long table": lambda X, b, y: pm.Categorical(
        "y", logit_p=pt.dot(X.reshape(-1, X.shape[-1]), b).reshape(X.shape[:2]), observed=y
    ),
    "a Potential": lambda X, b, y: pm.Potential(
        "y", pt.dot(X, b)[np.arange(len(y)), y] - pt.logsumexp(pt.dot(X, b), axis=1)
    ),
    "a Multinomial": lambda X, b, y: pm.Multinomial(
        "y", 1, pt.exp(X @ b) / pt.exp(X @ b).sum(axis=1, keepdims=True), observed=np.eye(X.shape[1], dtype=int)[y]
    ),
}


def conditional_logit(choices, options, width, written_as):
    random = np.random.default_rng(0)
    X = random.normal(size=(choices, options, width))
    y = (X @ np.linspace(-1, 1, width) + random.gumbel(size=(choices, options))).argmax(axis=1)
    with pm.Model() as model:
        CHOICES[written_as](X, pm.Flat("b", shape=width), y)
    chosen = (np.arange(options) == y[:, None]).ravel()
    names = [f"x{j}" for j in range(width)]
    alternatives, ids = np.tile(np.arange(options), choices), np.repeat(np.arange(choices), options)

    def peer():
        fit = MultinomialLogit()
        fit.fit(X.reshape(-1, width), chosen, names, alternatives, ids, num_hess=True, verbose=0)
        return np.array([fit.coeff_, fit.stderr])

    name = f"conditional logit as {written_as}, {choices:,} choices among {options}"
    return Job(name, lambda: numbers(model), {"xlogit": peer}, 1e-3, 1e-5, target=2)


def predators(state, rates):
    prey, hunters = state[0], state[1]
    return [prey * (rates[0] - rates[1] * hunters), hunters * (rates[3] * prey - rates[2])]


def lotka_volterra(observations, written_as):
    """Log-normal errors. The peer's errors are Gauss and Newton's, so only the estimates are compared."""
    random, times = np.random.default_rng(0), np.linspace(0, 20, observations + 1)[1:]
    start = np.array([0.6, 0.03, 0.7, 0.03, 30.0, 5.0])

    def solved(theta):
        slopes = lambda state, _: predators(state, theta)  # noqa: E731
        return integrate.odeint(slopes, theta[4:], np.r_[0, times], rtol=1e-8, atol=1e-8)[1:]

    logs = np.log(solved([0.55, 0.028, 0.8, 0.024, 33.0, 6.0])) + random.normal(0, 0.2, (observations, 2))

    def runge_kutta(state, rates):
        h = times[0] / 4
        k1 = pt.stack(predators(state, rates))
        k2 = pt.stack(predators(state + h / 2 * k1, rates))
        k3 = pt.stack(predators(state + h / 2 * k2, rates))
        return state + h / 6 * (k1 + 2 * k2 + 2 * k3 + pt.stack(predators(state + h * k3, rates)))

    with pm.Model() as model:
        rates, first = (
            pm.HalfFlat("rates", shape=4, initval=start[:4]),
            pm.HalfFlat("first", shape=2, initval=start[4:]),
        )
        if written_as == "pm.ode":
            system = pm.ode.DifferentialEquation(lambda y, t, p: predators(y, p), times, n_states=2, n_theta=4)
            states = system(first, rates)
        else:
            steps = 4 * observations
            states = pytensor.scan(runge_kutta, None, [first], [rates], steps, return_updates=False)[3::4]
        pm.Normal("y", pt.log(states), pm.HalfFlat("sigma"), observed=logs)

    def peer():
        return optimize.least_squares(lambda x: (np.log(solved(x)) - logs).ravel(), start, x_scale=start).x

    name = f"Lotka-Volterra equations as {written_as}, {observations} times"
    return Job(name, lambda: numbers(model)[0, :6], {"SciPy's odeint and least_squares": peer}, 1e-3, target=2)


def smoothing(steps):
    """Holt's linear trend with additive errors, from a known first state."""
    random, y, level, trend = np.random.default_rng(0), np.zeros(steps), 10.0, 0.1
    for t, error in enumerate(random.normal(size=steps)):
        y[t] = level + trend + error
        level, trend = level + trend + 0.5 * error, trend + 0.1 * error

    def step(value, level, trend, alpha, beta):
        error = value - level - trend
        return level + trend + alpha * error, trend + beta * error, level + trend

    with pm.Model() as model:
        gains = [pm.Uniform("alpha", 0, 1), pm.Uniform("beta", 0, 1)]
        first = [np.float64(10), np.float64(0.1), None]
        forecasts = pytensor.scan(step, [pt.as_tensor(y)], first, gains, return_updates=False)[2]
        pm.Normal("y", forecasts, pm.HalfFlat("sigma"), observed=y)

    def peer():
        known = {"initialization_method": "known", "initial_level": 10.0, "initial_trend": 0.1}
        fit = sm.tsa.ETSModel(y, trend="add", **known).fit(disp=False)
        return np.array([fit.params, fit.bse])

    name = f"exponential smoothing as a Scan, {steps:,} steps"
    return Job(name, lambda: numbers(model)[:, :2], {"statsmodels": peer}, 2e-3, target=2)


def cox(rows, width):
    """The partial likelihood. With the latest time first, each risk set is the rows so far."""
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, width))
    lives, ends = random.exponential(np.exp(-X @ np.linspace(-0.5, 0.5, width))), random.exponential(2, rows)
    order = np.argsort(-np.minimum(lives, ends))
    X, times, died = X[order], np.minimum(lives, ends)[order], (lives < ends)[order]
    with pm.Model() as model:
        risks = X @ pm.Flat("b", shape=width)
        pm.Potential("y", (risks - pt.log(pt.cumsum(pt.exp(risks))))[died])

    def peer():
        fit = sm.PHReg(times, X, died).fit()
        return np.array([fit.params, fit.bse])

    return Job(f"Cox's partial likelihood, {rows:,} rows", lambda: numbers(model), {"statsmodels": peer}, target=2)


def normal_mixture(rows, width, count):
    """Each component has a covariance of its own. The peer has ten starts, as mapfit has its search."""
    random = np.random.default_rng(0)
    centres, roots = random.normal(0, 2, (count, width)), np.eye(width) + random.normal(0, 0.3, (count, width, width))
    classes = random.integers(count, size=rows)
    y = centres[classes] + np.einsum("nij,nj->ni", roots[classes], random.normal(size=(rows, width)))
    below = np.tril_indices(width, -1)
    with pm.Model() as model:
        means, components = pm.Flat("means", shape=(count, width)), []
        for k in range(count):
            factor = pt.diag(pm.HalfFlat(f"diagonal{k}", shape=width))[below].set(
                pm.Flat(f"below{k}", shape=len(below[0]))
            )
            components.append(pm.MvNormal.dist(means[k], chol=factor))
        pm.Mixture("y", pm.Dirichlet("weights", np.ones(count)), components, observed=y)

    def peer():
        return np.sort(GaussianMixture(count, tol=1e-8, n_init=10, random_state=0).fit(y).means_.ravel())

    name = f"mixture of {count} normals in {width} dimensions, {rows:,} rows"
    peers = {"scikit-learn, with no errors": peer}
    return Job(name, lambda: np.sort(numbers(model)[0, : count * width]), peers, 1e-3, 1e-3, target=2)


def bradley_terry(games, players):
    random = np.random.default_rng(0)
    home = random.integers(players, size=games)
    away = (home + random.integers(1, players, games)) % players
    skill = random.normal(size=players)
    won = (skill[home] - skill[away] + random.logistic(size=games) > 0).astype(int)
    with pm.Model() as model:
        skills = pt.concatenate([[0.0], pm.Flat("skills", shape=players - 1)])
        pm.Bernoulli("y", logit_p=skills[home] - skills[away], observed=won)

    def peer():
        fit = sm.Logit(won, (np.eye(players)[home] - np.eye(players)[away])[:, 1:]).fit(disp=False)
        return np.array([fit.params, fit.bse])

    name = f"Bradley-Terry, {games:,} games among {players}"
    return Job(name, lambda: numbers(model), {"statsmodels": peer}, atol=1e-6, target=2)


def jobs():
    for written_as in CHOICES:
        yield conditional_logit(20_000, 20, 6, written_as)
    for written_as in ("a Scan", "pm.ode"):
        yield lotka_volterra(100, written_as)
    yield smoothing(2000)
    yield cox(20_000, 10)
    yield normal_mixture(5000, 3, 3)
    yield bradley_terry(20_000, 100)
