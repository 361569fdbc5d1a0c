"""Random graphs, each compared with PyMC's own log density and with its differences.

``python -m tests.hessian.random_graphs 0 2000`` runs those seeds, and prints each failure.
"""

import math
import sys
import warnings
from collections import Counter

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import ancestors

import mapfit

PARAMETERS = 3
# On both sides of the lengths up to which an axis is written out.
ROWS = (5, 12, 70)
WIDTHS = (1, 2, 2, 3, 3, 4, 9, 18, 66)
MOST_ELEMENTS = 1000
# The priors hold the maximum near a point where the graph is known to have a value.
PRIOR_SD = 0.01
LARGEST_VALUE = 1e3
STEP = 1e-3
PYTHON = pytensor.Mode("py", None)
CANONICAL = RewriteDatabaseQuery(include=["merge", "canonicalize"])

UNARY = (
    *(pt.exp, pt.log, pt.sqrt, pt.square, pt.abs, pt.neg, pt.sigmoid, pt.softplus, pt.log1p, pt.expm1, pt.tanh),
    *(pt.sin, pt.erf, pt.erfc, pt.gammaln, pt.reciprocal, pt.log1mexp, pt.arctan, pt.floor, pt.sign),
    lambda x: 1 - x,
    lambda x: pt.sqrt(x + 1) ** 2,
    lambda x: pt.exp(pt.log(x + 1)),
    lambda x: pt.log(x**2),
    lambda x: pt.log(1 - pt.sigmoid(x)),
    lambda x: 1 / (1 + pt.exp(-x)),
    lambda x: pt.log1mexp(pt.log(x / 2 + 0.5)),
    lambda x: pt.clip(x, -0.7, 0.9),
    lambda x: pt.switch(pt.isnan(pt.sqrt(x)), 0.3, pt.sqrt(x)),
    lambda x: pt.switch(pt.sqrt(x) >= 0, x, 1.0),
    lambda x: pt.abs(x + 1j * x**2 + 1),
    lambda x: x * (pt.floor(3 * pt.tanh(x)).astype("int64") & 1),
)
BINARY = (
    *(pt.add, pt.add, pt.sub, pt.mul, pt.mul, pt.true_div, pt.maximum, pt.minimum, pt.logaddexp, pt.arctan2),
    lambda x, y: pt.abs(x) ** y,
    lambda x, y: (x + 1) ** y,
    lambda x, y: pt.log(pt.exp(x) + pt.exp(y)),
    lambda x, y: pt.log(pt.sigmoid(x + 1) - pt.sigmoid(y - 1)),
    lambda x, y: pt.sqrt(x * y),
    lambda x, y: pt.log(pt.exp(x) * y),
    lambda x, y: x * ((x > 0.2) ^ (y > 0.1)),
)
REDUCTIONS = (pt.sum, pt.mean, pt.max, pt.min, pt.logsumexp, pt.var, lambda x, axis: pt.prod(1 + x / 50, axis))
ALONG_AN_AXIS = (
    pt.special.softmax,
    pt.special.log_softmax,
    pt.cumsum,
    lambda x, axis: pt.cumprod(1 + x / 9, axis),
    pt.sort,
    pt.flip,
)


class Grower:
    """Grows a tensor of a given shape from the parameters `t` and the column of data `x`."""

    def __init__(self, random, t, x, rows):
        self.random = random
        self.t = t
        self.x = x
        self.rows = rows
        self.grown = []
        self.may_mix_rows = False

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def grow(self, shape, depth):
        earlier = [x for known, x in self.grown if known == shape]
        if earlier and self.random.random() < 0.15:
            return self.pick(earlier)  # parts recur, so that rules meet their patterns
        kinds = [self.unary] * 4 + [self.binary] * 4 + [self.power, self.switch, self.reduced, self.indexed]
        if shape:
            kinds += [self.reshaped, self.joined, self.updated, self.along, self.multiplied, self.scanned, self.centred]
        kind = self.pick(kinds) if depth > 0 else None
        x = self.leaf(shape) if kind is None else kind(shape, depth - 1)
        if kind not in (None, self.unary, self.binary, self.power, self.switch) and self.x in ancestors([x]):
            self.may_mix_rows = True
        self.grown.append((shape, x))
        return x

    def data(self, shape):
        return self.random.uniform(self.pick([-1, 0.1]), 1, shape)

    def leaf(self, shape):
        first, second = self.t[self.pick(range(PARAMETERS))], self.t[self.pick(range(PARAMETERS))]
        if not shape:
            return first
        if shape == (self.rows,) and self.random.random() < 0.6:
            return first + second * self.x
        if self.random.random() < 0.4:
            return self.t[self.random.integers(PARAMETERS, size=shape)]
        return self.pick([first, 0.5]) + second * self.data(shape)

    def width(self, shape):
        return self.pick([width for width in WIDTHS if width == 1 or width * math.prod(shape) <= MOST_ELEMENTS])

    def unary(self, shape, depth):
        return self.pick(UNARY)(self.grow(shape, depth))

    def binary(self, shape, depth):
        other = self.pick([shape, shape, shape[1:], ()])
        pair = [self.grow(shape, depth), self.grow(other, depth) if self.random.random() < 0.8 else self.data(other)]
        return self.pick(BINARY)(*map(pt.as_tensor, self.pick([pair, pair[::-1]])))

    def power(self, shape, depth):
        whole = self.random.integers(0, 4, shape)
        return self.grow(shape, depth) ** self.pick([2, 3, -1, -2, 0.5, 1.5, whole, 2 * whole])

    def switch(self, shape, depth):
        by_data = self.random.random(shape) < 0.5
        condition = self.pick([by_data, self.grow(self.pick([shape, ()]), min(depth, 1)) > 0.31])
        return pt.switch(condition, self.grow(shape, depth), self.grow(self.pick([shape, ()]), depth))

    def reduced(self, shape, depth):
        axis = self.pick(range(len(shape) + 1))
        longer = (*shape[:axis], self.width(shape) if shape else self.rows, *shape[axis:])
        return self.pick(REDUCTIONS)(self.grow(longer, depth), axis=axis)

    def centred(self, shape, depth):
        x = self.grow(shape, depth)
        return x - self.pick([pt.mean, pt.max])(x, axis=self.pick([None, 0, -1]), keepdims=True)

    def indexed(self, shape, depth):
        length = self.pick([2, 4, self.rows])
        if shape and self.random.random() < 0.3:
            return self.grow((2 * shape[0], *shape[1:]), depth)[:: self.pick([2, -2])]
        return self.grow((length, *shape[1:]), depth)[self.random.integers(-length, length, size=shape[:1])]

    def reshaped(self, shape, depth):
        if len(shape) > 1:
            return self.pick([self.grow(shape[::-1], depth).T, self.grow((math.prod(shape),), depth).reshape(shape)])
        factor = self.pick([k for k in range(1, 6) if shape[0] % k == 0])
        return self.grow((factor, shape[0] // factor), depth).T.ravel()

    def joined(self, shape, depth):
        axis = self.pick(range(len(shape)))
        if shape[axis] == 1:
            return self.grow(shape, depth)
        cut = int(self.random.integers(1, shape[axis]))
        shapes = [(*shape[:axis], length, *shape[axis + 1 :]) for length in (cut, shape[axis] - cut)]
        return pt.concatenate([self.grow(part, depth) for part in shapes], axis=axis)

    def updated(self, shape, depth):
        adds = self.random.random() < 0.5
        where = self.random.choice(shape[0], min(shape[0], 3), replace=adds)
        part = self.grow(shape, depth)[where]
        values = self.grow(self.pick([(len(where), *shape[1:]), ()]), depth)
        return part.inc(values) if adds else part.set(values)

    def along(self, shape, depth):
        return self.pick(ALONG_AN_AXIS)(self.grow(shape, depth), axis=self.pick(range(len(shape))))

    def multiplied(self, shape, depth):
        if len(shape) > 2:
            return self.grow(shape, depth)
        inner = self.width(shape)
        left = self.pick([pt.as_tensor(self.data((shape[0], inner))), self.grow((shape[0], inner), 0)])
        return left @ self.grow((inner, *shape[1:]), depth) / inner

    def scanned(self, shape, depth):
        step = self.pick(
            [
                lambda x, last, a: 0.5 * pt.tanh(a) * last + x,
                lambda x, last, a: pt.tanh(a * last + x),
                lambda x, last, a: pt.switch(x > 0.31, last / 2, a * x),
                lambda x, last, a: pt.sqrt(x + 1) ** 2 - pt.sigmoid(last * a),
            ]
        )
        start = pt.specify_shape(self.grow(shape[1:], 0), shape[1:])
        sequence = pt.specify_shape(self.grow(shape, depth), shape)
        return pytensor.scan(step, [sequence], [start], [self.grow((), 0)], return_updates=False)


def differences(function, point, direction):
    """The first and second derivatives along a line, and a bound on their error, from two sizes of step."""
    at = {k: function(point + k * STEP * direction) for k in (-4, -2, -1, 0, 1, 2, 4)}

    def five_point(k):
        first = (8 * (at[k] - at[-k]) - (at[2 * k] - at[-2 * k])) / (12 * k * STEP)
        second = (16 * (at[k] + at[-k]) - (at[2 * k] + at[-2 * k]) - 30 * at[0]) / (12 * (k * STEP) ** 2)
        return np.array([first, second])

    return five_point(1), np.abs(five_point(1) - five_point(2))


def is_smooth(derivatives, errors):
    return bool((errors <= 1e-5 * (1 + np.abs(derivatives))).all())


def grown(seed):
    """A model whose mean is a random graph, a point where that has a value, PyMC's own functions of `t`, and
    whether a row may depend on other rows of `x`.
    """
    random = np.random.default_rng(seed)
    while True:
        rows = int(random.choice(ROWS))
        centre = pytensor.shared(np.zeros(PARAMETERS), shape=(PARAMETERS,))
        with pm.Model() as model:
            t = pm.Normal("t", centre, PRIOR_SD, shape=PARAMETERS)
            x = pm.Data("x", random.uniform(-1, 1, rows))
            grower = Grower(random, t, x, rows)
            mean = grower.grow((rows,), int(random.integers(2, 5))) + 0.1 * t[0] * x
            y = pm.Data("observed", np.zeros(rows))
            pm.Normal("y", pm.Deterministic("mean", mean), pt.exp(t[1] / 4), observed=y)
        theta = t.type()
        mean_at = pytensor.function([theta], graph_replace(mean, {t: theta}), mode=PYTHON)
        for point in random.uniform(-0.6, 1.5, (6, PARAMETERS)):
            if (np.abs(mean_at(point)) < LARGEST_VALUE).all():
                centre.set_value(point)
                y.set_value(mean_at(point) + 0.1 * random.normal(size=rows))
                logp = model.logp(model["y"], sum=False)[0].sum()
                logp_at = pytensor.function(model.value_vars, logp, mode=PYTHON)
                return model, point, mean_at, logp_at, grower.may_mix_rows


def compare(seed):
    """Assert that mapfit agrees with PyMC on one graph. Returns how far the comparison could go."""
    python_only = pytensor.config.change_flags(cxx="", mode="FAST_COMPILE")
    with python_only, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return _compare(seed)


def _compare(seed):
    model, point, mean_at, logp_at, may_mix_rows = grown(seed)
    random = np.random.default_rng(seed)
    direction = random.normal(size=PARAMETERS) / 2
    derivatives, errors = differences(logp_at, point, direction)
    if not is_smooth(derivatives, errors):
        return "on a corner"
    information = mapfit.find_hessian({"t": point}, model, priors=False).to_numpy()
    np.testing.assert_allclose(-direction @ information @ direction, derivatives[1], 1e-4, 1e-4, err_msg="Hessian")

    fit = mapfit.fit(model, progressbar=False)
    for theta in (point, *random.uniform(-2, 2, (4, PARAMETERS))):
        # Where an intermediate value overflows or rounds to a limit, the forms that mapfit uses are the better ones.
        if np.isnan(mean_at(theta)).any() and not _is_extreme(mean_at, theta):
            if fit.loglike(theta) > -np.inf:
                # PyMC's compiled density cancels x / x and x - x, whatever x is.
                simplified = model.compile_logp(model["y"], mode=pytensor.Mode("py", CANONICAL))({"t": theta})
                np.testing.assert_allclose(fit.loglike(theta), simplified, 1e-6, err_msg=f"no value at {theta}")
        elif (np.abs(mean_at(theta)) < LARGEST_VALUE).all() and not _is_extreme(mean_at, theta):
            np.testing.assert_allclose(fit.loglike(theta), logp_at(theta), 1e-6, 1e-6, err_msg=f"value at {theta}")
    if fit.diagnostics:
        return "value and Hessian"

    tables = [fit.derived("mean"), fit.predict()]
    checked = _compare_errors(fit, mean_at, tables)
    new = random.permutation(model["x"].get_value())
    model["x"].set_value(new)
    # What a row takes from the other rows is kept from the fit, on purpose, so PyMC is no oracle for it.
    if not may_mix_rows and np.isfinite(mean_at(fit.params.to_numpy())).all():
        _compare_errors(fit, mean_at, [fit.predict({"x": new})])
    return "all" if checked else "value and Hessian"


def _is_extreme(function, theta):
    """Whether PyTensor's evaluation overflows, underflows or divides by zero on the way."""
    try:
        with np.errstate(over="raise", under="raise", divide="raise"):
            function(theta)
    except FloatingPointError:
        return True
    return False


def _compare_errors(fit, mean_at, tables):
    """Compare tables with the delta method on differences, unless those meet a corner."""
    theta = fit.params.to_numpy()
    columns, errors = zip(*(differences(mean_at, theta, unit) for unit in np.eye(PARAMETERS)), strict=True)
    if not is_smooth(np.array(columns), np.array(errors)):
        return False
    factor = np.array(columns)[:, 0].T @ np.linalg.cholesky(fit.cov_params())
    for table in tables:
        np.testing.assert_allclose(table["estimate"], mean_at(theta), 1e-7, 1e-7, err_msg="estimates")
        np.testing.assert_allclose(table["std_error"], np.linalg.norm(factor, axis=1), 1e-4, 1e-7, err_msg="errors")
    return True


if __name__ == "__main__":
    outcomes = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            outcomes[compare(seed)] += 1
        except Exception as error:
            outcomes["failed"] += 1
            print(seed, type(error).__name__, " ".join(str(error).split())[:300], flush=True)
    print(dict(outcomes))
