"""The PyMC model of a regression's specification."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import Interval, Ordered
from pymc.pytensorf import resolve_shapes
from pytensor.tensor import TensorVariable

from mapfit.compat.pytensor import without_tracebacks
from mapfit.distributions.censoring import interval_censored
from mapfit.distributions.correlations import LKJCorrelations, PartialCorrelations, covariance_factor, pairs
from mapfit.distributions.late_entry import entered_late
from mapfit.errors import ModelError, unknown_name
from mapfit.formula.families import INVERSE_LINKS
from mapfit.formula.groups import Grouping
from mapfit.formula.specification import MAIN, RESPONSE, Specification, suffixed, tagged

ROW = "row"

# The flat prior of a parameter without a formula, by the link that it would have with one.
FLAT = {
    "identity": pm.Flat.dist,
    "log": pm.HalfFlat.dist,
    "logit": lambda size: pm.Uniform.dist(0, 1, size=size),
    "tanh": lambda size: pm.Uniform.dist(-1, 1, size=size),
}

_WITHIN_ONE = Interval(-1, 1)


@without_tracebacks()
def assemble(specification: Specification, priors: Mapping[str, Any]) -> pm.Model:
    """Build the model, which carries the specification as `model.specification`."""
    family, arrays = specification.definition, specification.data.arrays
    # model=None keeps it apart from any `with` block that the caller is in.
    with pm.Model(model=None) as model:
        model.add_coord(ROW, length=len(specification.data.rows))
        declare = _Declarer(model, priors)
        for name, values in arrays.items():
            if values.ndim == 1:
                pm.Data(name, values, dims=ROW)

        main = _predictor(specification, MAIN, declare)
        main.name = tagged("link")
        others: dict[str, Any] = {"trials": model["trials"]} if family.has_trials else {}
        for name, link in family.others.items():
            if name in specification.designs:
                others[name] = INVERSE_LINKS[link](_predictor(specification, name, declare))
                others[name].name = tagged(name)
            else:
                others[name] = declare(name, link)
        if family.has_cutpoints:
            others |= {"cutpoints": _cutpoints(specification, declare), "link": specification.link}
        elif not family.has_equation_per_level:
            main = INVERSE_LINKS[specification.link](main)
            main.name = main.name or tagged(family.main)

        # Sized by the matrix and not by the response, which prediction leaves as it is.
        variable = family.distribution(main, **others, size=(model["X"].shape[0],))
        name = _free_name(specification.response.text, model)
        model.register_rv(_as_observed(variable, model), name, observed=model[RESPONSE], dims=(ROW,))

    _refuse_unknown_priors(specification, model, priors)
    for variable in model.basic_RVs:
        variable.__class__ = _ShapedWithoutDraw
    model.specification = specification
    return model


def _as_observed(variable: TensorVariable, model: pm.Model) -> TensorVariable:
    """The response with any late entry and censoring that the model has data for."""
    data = model.named_vars
    if "entry" in data:
        variable = entered_late(variable, data["entry"])
    if "window_start" in data:
        variable = interval_censored(variable, data["window_start"], data.get("window_end"))
    if "floor" in data or "ceiling" in data:
        variable = pm.Censored.dist(variable, data.get("floor"), data.get("ceiling"))
    return variable


def _refuse_unknown_priors(specification: Specification, model: pm.Model, priors: Mapping[str, Any]) -> None:
    effects = [grouping.name("u") for grouping in specification.groupings]
    declared = [variable.name for variable in model.free_RVs if variable.name not in effects]
    for name in priors:
        if name in declared:
            continue
        if str(name).split("[")[0] in declared:
            raise ModelError(
                f"`priors` has the label {name!r}, but a prior is for a whole variable. Give it one value "
                "for each coefficient, as in {'beta': pm.Normal.dist(0, [100, 1, 1])}."
            )
        raise unknown_name(name, declared, "`priors`")


class _ShapedWithoutDraw(TensorVariable):
    """A random variable whose shape follows from its size.

    `pm.model_to_graphviz` evaluates each shape as it stands, which would otherwise draw from a flat prior, and fail.
    """

    @property
    def shape(self) -> TensorVariable:
        """Its length along each axis."""
        return pt.as_tensor(resolve_shapes([pt.shape(self)])[0], dtype="int64")


@dataclass(frozen=True)
class _Declarer:
    """Adds a free variable to the model, with the user's prior for it or else a flat one."""

    model: pm.Model
    priors: Mapping[str, Any]

    def __call__(self, name: str, link: str = "identity", dims: tuple[str, ...] = (), **kwargs: Any) -> Any:
        shape = tuple(len(self.model.coords[dim]) for dim in dims)
        prior = _sized(name, self.priors[name], shape) if name in self.priors else FLAT[link](size=shape)
        return self.model.register_rv(prior, name, dims=dims or None, **kwargs)


def _sized(name: str, prior: Any, shape: tuple[int, ...]) -> TensorVariable:
    """A copy of the user's prior, broadcast to its variable's shape."""
    if not isinstance(prior, TensorVariable) or not isinstance(prior.owner and prior.owner.op, pm.Distribution):
        raise ModelError(
            f"The prior for {name!r} must be a PyMC distribution made with .dist, such as "
            "pm.Normal.dist(0, 10). To hold a parameter at a value, pass `fixed` to mapfit.fit."
        )
    lengths = zip(reversed(prior.type.shape), reversed(shape), strict=False)
    if prior.ndim > len(shape) or any(given not in (None, 1, wanted) for given, wanted in lengths):
        raise ModelError(f"The prior for {name!r} has shape {prior.type.shape}, and {name!r} has {shape}.")
    return change_dist_size(prior, shape[: len(shape) - prior.owner.op.ndim_supp])


def _predictor(specification: Specification, parameter: str, declare: _Declarer) -> TensorVariable:
    """X @ beta plus any offset and random terms, with a column for each level that has an equation of its own."""
    model, labels = declare.model, specification.labels(parameter)
    term = suffixed("term", parameter)
    model.add_coord(term, labels)
    name = suffixed("X", parameter)
    matrix = pm.Data(name, specification.data.arrays[name], dims=(ROW, term), shape=(None, len(labels)))
    dims: tuple[str, ...] = (term,)
    if specification.definition.has_equation_per_level:
        model.add_coord("level", [str(level) for level in specification.levels[1:]])
        dims = (term, "level")
    eta = matrix @ declare(suffixed("beta", parameter), dims=dims) if labels else pt.zeros(matrix.shape[:1])
    for grouping in specification.groupings:
        if grouping.parameter == parameter:
            eta = eta + _random_part(specification, grouping, declare)
    offset = model.named_vars.get(suffixed("offset", parameter))
    return eta if offset is None else eta + offset


def _random_part(specification: Specification, grouping: Grouping, declare: _Declarer) -> TensorVariable:
    """Each row of Z times the effects of its group. If each level has an equation, each has effects of its own."""
    model, name, labels = declare.model, grouping.name, grouping.labels
    has_levels = specification.definition.has_equation_per_level
    endings = [f", {level}" for level in model.coords["level"]] if has_levels else [""]
    model.add_coord(name("group"), grouping.groups.labels)
    model.add_coord(name("effect"), [label + ending for ending in endings for label in labels])
    sds = declare(name("sd"), "log", dims=(name("effect"),))

    count = len(labels) * len(endings)
    sizes = grouping.block_sizes * len(endings)
    n_groups = model.dim_lengths[name("group")]
    if max(sizes) > 1:
        own = [f"{labels[i]}, {labels[j]}" for i, j in pairs(grouping.block_sizes)]
        model.add_coord(name("pair"), [pair + ending for ending in endings for pair in own])
        factor = covariance_factor(sds, _correlations(grouping, sizes, declare), sizes)
        distribution = pm.MvNormal.dist(pt.zeros(count), chol=factor, size=(n_groups,))
    else:
        distribution = pm.Normal.dist(0, sds, size=(n_groups, count))
    effects = model.register_rv(distribution, name("u"), dims=(name("group"), name("effect")))

    dims = (ROW, None if has_levels else name("effect"))
    matrix = pm.Data(name("Z"), specification.data.arrays[name("Z")], dims=dims, shape=(None, len(labels)))
    picked = effects[model[name("index")]]
    parts = [(matrix * picked[:, k : k + len(labels)]).sum(axis=1) for k in range(0, count, len(labels))]
    return pt.stack(parts, axis=1) if has_levels else parts[0]


def _correlations(grouping: Grouping, sizes: tuple[int, ...], declare: _Declarer) -> TensorVariable:
    """The correlations within blocks of these sizes. Any prior is cut down to the matrices that are possible."""
    name = grouping.name("corr")
    prior = declare.priors.get(name)
    if isinstance(prior, TensorVariable) and prior.owner and isinstance(prior.owner.op, pm.LKJCorr):
        n, eta = prior.owner.op.dist_params(prior.owner)
        blocks = [size for size in sizes if size > 1]
        if blocks != [pt.get_scalar_constant_value(n)]:
            raise ModelError(
                f"An LKJCorr prior for {name!r} needs one set of correlated effects, with their number as n. It has "
                f"sets of {blocks}. Correct n, or give each correlation a prior such as pm.Uniform.dist(-1, 1)."
            )
        declare = _Declarer(declare.model, {name: LKJCorrelations.dist(blocks[0], eta)})
    transform = _WITHIN_ONE if max(sizes) == 2 else PartialCorrelations(sizes)
    return declare(name, "tanh", dims=(grouping.name("pair"),), default_transform=transform)


class _OrderedApart(Ordered):
    """PyMC's ordered transform, which also takes a start with every element equal, and spreads it out.

    That is where PyMC starts any variable. An `initval` would mend it too, but `pm.do`, `pm.observe` and
    `Model.copy` refuse a model that has one.
    """

    def forward(self, value: Any, *inputs: Any) -> Any:
        count = value.shape[-1]
        log_odds = pt.log(pt.arange(1.0, count + 1) / pt.arange(count, 0.0, -1))  # of equally likely levels
        all_equal = pt.eq(value, value[..., :1]).all(axis=-1, keepdims=True)
        return super().forward(value + all_equal * log_odds, *inputs)


def _cutpoints(specification: Specification, declare: _Declarer) -> TensorVariable:
    levels = specification.levels
    declare.model.add_coord("cutpoint", [f"{below}|{above}" for below, above in pairwise(levels)])
    return declare("cutpoints", dims=("cutpoint",), transform=_OrderedApart())


def _free_name(name: str, model: pm.Model) -> str:
    """The response's name, as near as PyMC and ArviZ allow."""
    name = name.replace("/", "_").replace("::", "_").strip(":").rstrip("_") or RESPONSE
    while name in model.named_vars or name in model.coords or name in ("chain", "draw"):
        name += "_observed"
    return name
