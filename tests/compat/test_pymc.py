"""What mapfit.compat.pymc assumes of PyMC. A failure here means that a release of PyMC changed it."""

import numpy as np
import pymc as pm
import pytest
from pytensor.graph.traversal import toposort
from pytensor.raise_op import Assert

from mapfit.compat import pymc as compat
from mapfit.graph.tracing.folding import Folder


def value(x):
    return Folder({}).value(x)


@pytest.mark.parametrize("table", ["logp", "logcdf", "logccdf", "icdf", "mean", "support_point"])
def test_dispatch_tables_hold_the_normals_methods(table):
    methods = getattr(compat, f"{table}_methods")
    assert methods.dispatch(type(pm.Normal.dist().owner.op)) is not methods.dispatch(object)


def test_resizing_is_dispatched():
    rv = pm.Normal.dist()
    assert compat.resize_methods(rv.owner.op, rv, new_size=(3,), expand=False).type.shape == (3,)


def test_a_printed_name_is_read():
    @compat.printed_as("Bell")
    class BellRV(type(pm.Normal.dist().owner.op)):
        pass

    with pm.Model() as model:
        model.register_rv(BellRV()(0, 1, rng=pm.Normal.dist().owner.inputs[0], return_next_rng=True)[1], "x")
    assert "Bell(" in model.str_repr()
    assert r"\operatorname{Bell}" in model.str_repr("latex")


def test_distributions_and_their_names():
    rv = pm.Normal.dist()
    assert [compat.is_distribution(x) for x in (rv, rv + 1, rv.owner.outputs[0])] == [True, False, False]
    families = [pm.Flat.dist(), pm.HalfFlat.dist(), pm.Uniform.dist(), rv, pm.MvNormal.dist(0, np.eye(2))]
    assert list(map(compat.family_name, families)) == ["flat", "half_flat", "uniform", "normal", "multivariate_normal"]


def test_the_size_argument():
    assert compat.size_argument(pm.Normal.dist()) is None
    assert value(compat.size_argument(pm.Normal.dist(size=(2, 3)))).tolist() == [2, 3]
    assert value(compat.size_argument(pm.Truncated.dist(pm.Gumbel.dist(0, 1), lower=0, size=4))).tolist() == [4]


def test_parameter_checks_are_told_from_assertions():
    logp = pm.logp(pm.Normal.dist(0, pm.HalfFlat.dist().type()), 0.0)
    assert any(compat.is_parameter_check(step.op) for step in toposort([logp]))
    assert not compat.is_parameter_check(Assert())


def test_default_transforms():
    assert compat.default_transform(pm.Normal.dist()) is None
    assert compat.default_transform(pm.HalfNormal.dist()).name == "log"
    assert compat.reads_bounds_from_distribution(compat.default_transform(pm.Uniform.dist()))
    assert not compat.reads_bounds_from_distribution(pm.distributions.transforms.Interval(0, 1))


def test_the_base_of_a_truncated():
    base = pm.Gumbel.dist(2.0, 3.0)
    truncated = pm.Truncated.dist(base, lower=0, upper=9)
    assert type(compat.base_op(truncated.owner.op)) is type(base.owner.op)
    assert value(pm.logp(compat.untruncated(truncated.owner), 1.0)) == pytest.approx(value(pm.logp(base, 1.0)))


def test_the_parts_of_a_truncated():
    untruncated, limits = compat.truncated_parts(pm.Truncated.dist(pm.Gumbel.dist(0, 1), lower=-1, upper=2))
    assert compat.family_name(untruncated) == "gumbel"
    assert list(map(value, limits)) == [-1, 2]
    assert compat.truncated_parts(untruncated) is None


def test_the_parts_of_a_censored():
    uncensored, limits = compat.censored_parts(pm.Censored.dist(pm.Normal.dist(), lower=-1, upper=2))
    assert compat.family_name(uncensored) == "normal"
    assert list(map(value, limits)) == [-1, 2]
    assert compat.censored_parts(uncensored) is None


def test_the_parts_of_a_mixture_and_of_a_hurdle():
    weights, components = compat.mixture_parts(pm.Mixture.dist([0.25, 0.75], [pm.Normal.dist(), pm.Gumbel.dist(0, 1)]))
    assert value(weights).tolist() == [0.25, 0.75]
    assert list(map(compat.family_name, components)) == ["normal", "gumbel"]
    assert value(compat.mixture_parts(pm.HurdleGamma.dist(0.75, 2, 1))[0]).tolist() == [0.25, 0.75]
    assert compat.mixture_parts(components[0]) is None


@pytest.mark.filterwarnings("ignore:Data in")
def test_the_masks_of_a_response_with_missing_values():
    with pm.Model() as model:
        pm.Normal("y", observed=[1.0, np.nan, 2.0])
        pm.MvNormal("z", 0, np.eye(2), observed=[np.nan, 1.0])
    assert value(compat.observed_mask(model["y"])).tolist() == [True, False, True]
    whole, missing = compat.partly_observed_parts(model["z_unobserved"])
    assert compat.family_name(whole) == "multivariate_normal"
    assert value(missing).tolist() == [True, False]
    assert compat.partly_observed_parts(model["y_unobserved"]) is None


def test_a_custom_distributions_size_comes_before_its_arguments():
    rv = pm.CustomDist.dist(7.0, dist=lambda mu, size: pm.Normal.dist(mu, size=size), size=3)
    assert value(compat.custom_arguments(rv)[0]) == 7


def test_a_custom_distribution_registers_methods_for_a_class_of_its_own():
    op = pm.CustomDist.dist(logp=lambda x: -x * x).owner.op
    registrations = compat.custom_registrations([op, pm.Normal.dist().owner.op])
    assert {op_class for _, op_class, _ in registrations} == {type(op)}
    assert compat.logp_methods in [table for table, _, _ in registrations]
