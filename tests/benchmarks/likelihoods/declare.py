"""What the kinds share."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

KINDS = {}


def kind(build):
    KINDS[build.__name__] = build
    return build


class Declare:
    """Declares a parameter whose true value is positive and below `upper`, and remembers that value."""

    def __init__(self, support):
        self.support = support
        self.truth = {}

    def __call__(self, name, truth, upper):
        self.truth[name] = truth
        if self.support == "Uniform":
            return pm.Uniform(name, 0, upper, shape=np.shape(truth))
        return getattr(pm, self.support)(name, shape=np.shape(truth))

    def each(self, values, **uppers):
        return [self(name, value, upper) for (name, upper), value in zip(uppers.items(), values, strict=True)]

    def share(self, name, truth):
        self.truth[name] = truth
        return pm.Uniform(name, 0, 1, shape=np.shape(truth))

    def free(self, name, truth):
        self.truth[name] = truth
        return pm.Flat(name, shape=np.shape(truth))

    def positive(self, name, truth):
        self.truth[name] = truth
        return pm.HalfFlat(name, shape=np.shape(truth))

    def simplex(self, name, truth):
        self.truth[name] = truth
        return pm.Dirichlet(name, np.ones(len(truth)))


def log_uniform(random, low, high, size=None):
    return np.exp(random.uniform(np.log(low), np.log(high), size))


def curve(random, declare, formula, noise, **parameters):
    """A normal regression on ``formula(module, **values)``. A parameter is its truth and its upper bound, if any."""
    mean = formula(np, **{name: truth for name, (truth, _) in parameters.items()})
    declared = {
        name: declare(name, truth, upper) if upper else declare.free(name, truth)
        for name, (truth, upper) in parameters.items()
    }
    y = mean + random.normal(0, noise, len(mean))
    pm.Normal("y", formula(pt, **declared), declare.positive("sigma", noise), observed=y)


def states_before(step, sequences, first, *fixed):
    """The state of a Scan before each of its steps."""
    first = pt.as_tensor(first).astype("float64")
    states = pytensor.scan(step, list(map(pt.as_tensor, sequences)), [first], list(fixed), return_updates=False)
    return pt.concatenate([first[None], states[:-1]])


def bell(m, x, centre, width):
    return m.exp(-0.5 * ((x - centre) / width) ** 2)


def unit(random):
    """A unit of measurement, from nano to mega."""
    return log_uniform(random, 1e-9, 1e6)
