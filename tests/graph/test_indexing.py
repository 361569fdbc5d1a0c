"""Indexing by keys that differ from member to member of a batch, or from step to step of a loop, against NumPy."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.blockwise import Blockwise
from scipy import special

import mapfit
from mapfit.graph.backends.numpy import generate
from mapfit.graph.backends.tensor_ops import as_function
from mapfit.graph.expression.node import data_slot
from mapfit.graph.rewrite import open_wrapped, operations_under
from mapfit.graph.tracing.scalars import in_scalars
from mapfit.hessian import recurrence

SLICES = (slice(None), slice(1, None), slice(None, None, -1), slice(None, -1))


class RandomIndexing:
    """A read or an update of a table, as a graph of the table, the values written and the keys, and in NumPy."""

    def __init__(self, random):
        self.random = random
        self.shape = tuple(random.integers(2, 4, random.integers(1, 5)))
        count = random.integers(1, min(len(self.shape), 3) + 1)
        self.axes = sorted(random.choice(len(self.shape), count, replace=False))
        self.key_shapes = [[(), (), (3,), (2, 3), (2, 1)][random.integers(5)] for _ in self.axes]
        self.slices = [SLICES[random.integers(len(SLICES))] for _ in self.shape]
        self.kind = random.choice(["read", "set", "inc", "inc once"])
        part = np.zeros(self.shape)[self.index([np.zeros(shape, int) for shape in self.key_shapes])].shape
        self.value_shape = part[random.integers(len(part) + 1) :]
        self.inputs = [pt.tensor(shape=x.shape, dtype=x.dtype.name) for x in self.draw()]
        table, values, *keys = self.inputs
        self.graph = table[self.index(keys)]
        if self.kind != "read":
            self.graph = pt.inc_subtensor(
                self.graph, values, set_instead_of_inc=self.kind == "set", ignore_duplicates=self.kind == "inc once"
            )

    def index(self, keys):
        by_axis = dict(zip(self.axes, keys, strict=True))
        return tuple(by_axis.get(axis, part) for axis, part in enumerate(self.slices))

    def draw(self, batches=None):
        batches = iter(batches or [()] * 5)
        numbers = [self.random.normal(size=(*next(batches), *shape)) for shape in (self.shape, self.value_shape)]
        lengths = [self.shape[axis] for axis in self.axes]
        keys = [
            self.random.integers(-n, n, (*next(batches), *shape))
            for n, shape in zip(lengths, self.key_shapes, strict=True)
        ]
        return [*numbers, *keys]

    def expected(self, table, values, *keys):
        table, index = table.copy(), self.index(keys)
        if self.kind == "read":
            return table[index]
        if self.kind == "inc":
            np.add.at(table, index, np.broadcast_to(values, table[index].shape))
        else:
            table[index] = values if self.kind == "set" else table[index] + values
        return table


@pytest.mark.parametrize("seed", range(40))
def test_a_batch_of_indexing_needs_no_loop(seed):
    random = np.random.default_rng(seed)
    case = RandomIndexing(random)
    batches = [[(), (4,), (2, 4), (2, 1)][random.integers(4)] for _ in case.inputs]
    batches[-1] = (4,)
    arrays = case.draw(batches)
    batched = [pt.tensor(shape=[n if n == 1 else None for n in x.shape], dtype=x.dtype.name) for x in arrays]
    graphs = open_wrapped([vectorize_graph(case.graph, dict(zip(case.inputs, batched, strict=True)))], {})
    assert not any(isinstance(op, Blockwise) for op in operations_under(graphs))
    (result,) = as_function(batched, graphs)(*arrays)
    arrays = [np.broadcast_to(x, (2, 4, *core.type.shape)) for x, core in zip(arrays, case.inputs, strict=True)]
    expected = np.array([[case.expected(*(x[i, j] for x in arrays)) for j in range(4)] for i in range(2)])
    np.testing.assert_allclose(np.broadcast_to(result, expected.shape), expected, 1e-12, 1e-12)


@pytest.mark.parametrize("seed", range(40))
def test_indexing_by_keys_that_change_is_written_in_scalars(seed):
    case = RandomIndexing(np.random.default_rng(seed))
    arrays = case.draw()
    slots = iter(map(data_slot, range(10_000)))
    leaves = [np.array([next(slots) for _ in x.flat], object).reshape(x.shape) for x in arrays]
    (result,) = in_scalars([case.graph], dict(zip(case.inputs, leaves, strict=True)), {}, 10_000)
    data = np.concatenate([x.ravel() for x in arrays])
    expected = case.expected(*arrays)
    assert result.shape == expected.shape
    function = generate(tuple(slot for x in leaves for slot in x.flat), tuple(result.flat))
    np.testing.assert_allclose(function(*data), expected.ravel(), 1e-12, 1e-12)


def learner(actions, rewards):
    with pm.Model() as model:
        rate, gain = pm.Uniform("rate", 0, 1), pm.HalfFlat("gain")
        values = pytensor.scan(
            lambda action, reward, value, rate: value[action].inc(rate * (reward - value[action])),
            [pt.as_tensor(actions[:-1]), pt.as_tensor(rewards[:-1])],
            [pt.zeros(3)],
            [rate],
            return_updates=False,
        )
        pm.Categorical("choice", logit_p=gain * values, observed=actions[1:] % 3)
    return model


@pytest.mark.parametrize("native", [True, False])
def test_a_loop_that_updates_the_element_which_the_data_choose(native, monkeypatch):
    monkeypatch.setattr(recurrence, "FEWEST_STEPS", 50 if native else 1000)
    random = np.random.default_rng(0)
    actions, rewards = random.integers(3, size=60), random.random(60)

    def loglike(rate, gain):
        value, total = np.zeros(3), 0.0
        for action, reward, choice in zip(actions, rewards, actions[1:], strict=False):
            value[action] += rate * (reward - value[action])
            total += special.log_softmax(gain * value)[choice]
        return total

    point, steps = np.array([0.3, 2.0]), 1e-4 * np.eye(2)
    signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    expected = [
        [-sum(i * j * loglike(*(point + i * u + j * v)) for i, j in signs) / 4e-8 for u in steps] for v in steps
    ]
    information = mapfit.find_hessian({"rate": 0.3, "gain": 2.0}, learner(actions, rewards), priors=False)
    np.testing.assert_allclose(information, expected, 1e-5)


def test_an_update_beyond_the_table_is_refused():
    actions = np.arange(60) % 3
    actions[30] = 3
    with pytest.raises(mapfit.ModelError, match="row 30"):
        mapfit.fit(learner(actions, np.ones(60)))


def test_interpolation_between_free_values_is_least_squares_and_predicts_new_rows():
    random = np.random.default_rng(0)
    knots, x, new = np.linspace(0, 10, 6), random.uniform(-1, 11, 200), np.array([-2.0, 3.3, 4.0, 12.0])
    y = np.sin(x) + random.normal(0, 0.3, 200)
    with pm.Model() as model:
        mean = pt.interp(pm.Data("x", x), knots, pm.Flat("height", shape=6))
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=y, shape=mean.shape)
    fit = mapfit.fit(model)
    heights = np.linalg.lstsq(np.column_stack([np.interp(x, knots, unit) for unit in np.eye(6)]), y)[0]
    np.testing.assert_allclose(fit.params.iloc[:6], heights, 1e-6)
    np.testing.assert_allclose(fit.predict({"x": new})["estimate"], np.interp(new, knots, heights), 1e-6)
