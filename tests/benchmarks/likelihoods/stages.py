"""Models with random effects, a Scan or another stage, which are surveyed one point at a time."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from tests.benchmarks.likelihoods.declare import bell, kind, log_uniform, unit


@kind
def monotonic_effect(random, declare):
    level = random.choice(5, 400, p=[0.04, 0.1, 0.26, 0.3, 0.3])
    y = np.array([random.uniform(0.8, 1.6), 0, 0, 0.15, 0.3])[level] + 5 + random.normal(size=400)
    declare.truth["d"] = np.array([0.85, 0.05, 0.05, 0.05])
    share = pt.cumsum(pt.concatenate([pt.zeros(1), pm.Dirichlet("d", np.full(4, 2.0))]))
    mean = declare("a", 6.0, 20) + declare.free("b", -1.0) * share[level]
    pm.Normal("y", mean, declare("sigma", 1.0, 10), observed=y)


@kind
def peak_with_random_effects(random, declare):
    x, group = np.tile(np.linspace(0, 100, 40), 6), np.repeat(np.arange(6), 40)
    centre, width = random.uniform(5, 95), random.uniform(2.5, 8)
    y = 2 * bell(np, x, centre, width) + random.normal(0, 0.7, 6)[group] + random.normal(0, 0.3, 240)
    effects = pm.Normal("u", 0, declare.positive("tau", 0.7), shape=6)
    signal = declare("a", 2.0, 20) * bell(pt, x, declare("c", centre, 100), declare("w", width, 100))
    pm.Normal("y", declare.free("b", 0.0) + effects[group] + signal, declare.positive("sigma", 0.3), observed=y)


@kind
def pulse_through_a_filter(random, declare):
    t = np.arange(60.0)
    centre, keep = random.uniform(5, 50), random.uniform(0.4, 0.8)
    state = np.convolve(3 * bell(np, t, centre, 1.5), keep**t)[:60]
    pulse = declare("a", 3.0, 30) * bell(pt, t, declare("c", centre, 60), 1.5)
    declare.truth["keep"] = keep
    states = pytensor.scan(
        lambda push, last, k: k * last + push,
        sequences=[pulse],
        outputs_info=[pt.zeros((), "float64")],
        non_sequences=[pm.Uniform("keep", 0, 1)],
        return_updates=False,
    )
    pm.Normal("y", states, declare.positive("sigma", 0.3), observed=state + random.normal(0, 0.3, 60))


@kind
def ricker_map(random, declare):
    v = log_uniform(random, 1, 1e5)
    rate, capacity, first = random.uniform(0.3, 1.9), random.uniform(50, 200) * v, random.uniform(1, 5) * v
    n = [first]
    for _ in range(60):
        n.append(n[-1] * np.exp(rate * (1 - n[-1] / capacity)))
    states = pytensor.scan(
        lambda last, r, k: last * pt.exp(r * (1 - last / k)),
        outputs_info=[declare("first", first, 100 * v)],
        non_sequences=[declare("r", rate, 4), declare("k", capacity, 1000 * v)],
        n_steps=60,
        return_updates=False,
    )
    pm.Normal("y", states, declare.positive("sigma", 4 * v), observed=random.normal(n[1:], 4 * v))


@kind
def sir_epidemic(random, declare):
    beta, gamma, seed = random.uniform(0.35, 0.8), random.uniform(0.08, 0.2), log_uniform(random, 2, 30)

    def step(m, s, i, beta, gamma):
        new = s * (1 - m.exp(-beta * i / 1e4))
        return s - new, i + new - gamma * i

    path = [(1e4, seed)]
    for _ in range(60):
        path.append(step(np, *path[-1], beta, gamma))
    _, ill = pytensor.scan(
        lambda *args: step(pt, *args),
        outputs_info=[pt.constant(np.float64(1e4)), declare("seed", seed, 500)],
        non_sequences=[declare("beta", beta, 3), declare("gamma", gamma, 1)],
        n_steps=60,
        return_updates=False,
    )
    pm.Normal("y", ill, declare.positive("sigma", 60.0), observed=random.normal(np.array(path)[1:, 1], 60))


@kind
def change_with_random_effects(random, declare):
    u = unit(random)
    age, child = np.tile(np.linspace(108, 120, 20), 8) * u, np.repeat(np.arange(8), 20)
    middle, speed = random.uniform(110, 118) * u, random.uniform(1.5, 4) / u
    y = 100 + random.normal(0, 3, 8)[child] + 6 / (1 + np.exp(-speed * (age - middle))) + random.normal(0, 0.7, 160)
    effects = pm.Normal("u", 0, declare.positive("tau", 3.0), shape=8)
    spurt = declare("a", 6.0, 50) * pt.sigmoid(
        declare("speed", speed, 30 / u) * (age - declare("middle", middle, 200 * u))
    )
    pm.Normal("y", declare.free("b", 100.0) + effects[child] + spurt, declare.positive("sigma", 0.7), observed=y)


@kind
def hidden_markov(random, declare):
    u = unit(random)
    means, stay = np.array([100, random.uniform(103, 106)]) * u, random.uniform(0.8, 0.95, 2)
    states = [0]
    for _ in range(119):
        states.append(states[-1] if random.random() < stay[states[-1]] else 1 - states[-1])
    y = random.normal(means[states], u)
    emissions = pm.logp(pm.Normal.dist(declare("mu", means, 200 * u), declare.positive("sigma", u)), y[:, None])
    declare.truth["stay"] = stay
    p = pm.Uniform("stay", 0, 1, shape=2)
    moves = pt.log(pt.stack([pt.stack([p[0], 1 - p[0]]), pt.stack([1 - p[1], p[1]])]))
    forward = pytensor.scan(
        lambda emission, last, moves: pt.logsumexp(last[:, None] + moves, axis=0) + emission,
        sequences=[emissions],
        outputs_info=[pt.constant(np.log([0.5, 0.5]))],
        non_sequences=[moves],
        return_updates=False,
    )
    pm.Potential("y", pt.logsumexp(forward[-1]))


@kind
def runoff_with_a_threshold(random, declare):
    v = unit(random)
    rain = random.gamma(0.7, 10, 100) * v
    loss, share, keep = random.uniform(3, 12) * v, random.uniform(0.3, 0.7), random.uniform(0.5, 0.9)
    flow = np.convolve(share * np.maximum(rain - loss, 0), keep ** np.arange(100))[:100]
    declare.truth["keep"] = keep
    flows = pytensor.scan(
        lambda push, last, k: k * last + push,
        sequences=[declare("share", share, 2) * pt.maximum(rain - declare("loss", loss, 100 * v), 0)],
        outputs_info=[pt.zeros((), "float64")],
        non_sequences=[pm.Uniform("keep", 0, 1)],
        return_updates=False,
    )
    pm.Normal("y", flows, declare.positive("sigma", 0.5 * v), observed=random.normal(flow, 0.5 * v))
