"""PyMC's private names, and the order of the inputs of its Ops. `tests/compat/test_pymc.py` checks each assumption."""

import inspect
from collections.abc import Callable, Iterable
from functools import reduce

import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import Distribution, PartialObservedRV, _support_point
from pymc.distributions.mixture import _BaseMixtureRV
from pymc.distributions.moments.means import _mean
from pymc.distributions.multivariate import KroneckerNormalRV, WishartRV, ZeroSumNormalRV
from pymc.distributions.shape_utils import _change_dist_size
from pymc.distributions.timeseries import GARCH11RV, AutoRegressiveRV, EulerMaruyamaRV, RandomWalkRV
from pymc.distributions.transforms import _default_transform
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.abstract import _icdf, _logccdf, _logcdf, _logprob
from pymc.logprob.transforms import Transform
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.tensor.math import Sum
from pytensor.tensor.random.op import RandomVariable

# PyMC's dispatch tables. A distribution adds its own methods with ``@logp_methods.register(ItsOp)``.
logp_methods = _logprob
logcdf_methods = _logcdf
logccdf_methods = _logccdf
icdf_methods = _icdf
mean_methods = _mean
support_point_methods = _support_point
resize_methods = _change_dist_size

# A dispatch table, a class of Op, and the table's method for that class.
type Registration = tuple[Callable, type, Callable]


def printed_as[T: type](name: str) -> Callable[[T], T]:
    """A decorator that gives a class of Op the `name` under which PyMC prints it, as text and in LaTeX."""

    def decorate(op_class: T) -> T:
        op_class._print_name = (name, f"\\operatorname{{{name}}}")  # type: ignore[attr-defined]
        return op_class

    return decorate


def is_distribution(x: Variable) -> bool:
    """Whether `x` is the draw of a distribution, and not its random generator or an ordinary tensor."""
    return x.owner is not None and getattr(x.owner.op, "ndim_supp", None) is not None and hasattr(x.type, "shape")


def family_name(rv: Variable) -> str:
    """PyMC's name for the distribution of `rv`, such as ``"half_flat"``, or the empty string if it has none."""
    return getattr(rv.owner.op, "name", None) or ""


def kronecker_parts(rv: Variable) -> list[Variable] | None:
    """The mean, the noise's deviation and the factors of a `KroneckerNormal`, or None for another distribution."""
    return list(rv.owner.op.dist_params(rv.owner)) if isinstance(rv.owner.op, KroneckerNormalRV) else None


def is_flat(rv: Variable) -> bool:
    """Whether `rv` is Flat or HalfFlat, and so improper."""
    return family_name(rv) in ("flat", "half_flat")


def size_argument(rv: Variable) -> Variable | None:
    """The vector that a distribution was given as its size, or None if its parameters imply the size."""
    op = base_op(rv.owner.op)  # a Truncated's inputs begin with those of its base
    has_signature = isinstance(op, RandomVariable) or getattr(op, "extended_signature", None)
    if not has_signature or not hasattr(op, "size_param"):
        return None
    size = op.size_param(rv.owner)
    return size if getattr(size, "ndim", None) == 1 else None


def is_parameter_check(op: Op) -> bool:
    """Whether `op` marks a density as invalid outside a region, rather than asserting a fact."""
    return isinstance(op, CheckParameterValue)


# Transforms


def default_transform(rv: Variable) -> Transform | None:
    """The transform that PyMC gives `rv` unless told otherwise, or None if its support is unbounded."""
    return _default_transform(rv.owner.op, rv)


def reads_bounds_from_distribution(transform: Transform) -> bool:
    """Whether `transform` is a bounded distribution's default, which has no settings of its own."""
    read_bounds = getattr(transform, "args_fn", None)
    return read_bounds is not None and read_bounds.__qualname__.startswith("bounded_cont_transform")


# Distributions made of others


def base_op(op: Op) -> Op:
    """The Op of the distribution that `op` truncates, or `op` itself if it is no Truncated."""
    return getattr(op, "base_rv_op", op)


def untruncated(step: Apply) -> Variable:
    """The distribution that a Truncated node truncates. The node's last two inputs are its limits."""
    return step.op.base_rv_op.make_node(*step.inputs[:-2]).default_output()


def truncated_parts(rv: Variable) -> tuple[Variable, list[Variable]] | None:
    """The untruncated distribution and the two limits, if `rv` is PyMC's Truncated."""
    if not isinstance(rv.owner.op, TruncatedRV):
        return None
    return untruncated(rv.owner), rv.owner.inputs[-2:]


def censored_parts(rv: Variable) -> tuple[Variable, list[Variable]] | None:
    """The uncensored distribution and the two limits, if `rv` is PyMC's Censored."""
    if not isinstance(rv.owner.op, CensoredRV):
        return None
    uncensored, *limits = rv.owner.inputs
    return uncensored, limits


def mixture_parts(rv: Variable) -> tuple[Variable, list[Variable]] | None:
    """The weights and the components, if `rv` is a mixture or a hurdle.

    There is a single component if they were given as one distribution, batched along the mixture's axis.
    """
    if not isinstance(rv.owner.op, _BaseMixtureRV):
        return None
    _, weights, *components = rv.owner.inputs
    return weights, components


def partly_observed_parts(rv: Variable) -> tuple[Variable, Variable] | None:
    """The whole distribution and the mask of its missing elements, if `rv` is one part of a PartialObservedRV."""
    if not isinstance(rv.owner.op, PartialObservedRV):
        return None
    whole, missing = rv.owner.inputs
    return whole, missing


def observed_mask(joined: Variable) -> Variable:
    """The mask of the observed elements of a response that PyMC split for its missing values.

    `joined` is the Deterministic ``empty[missing].set(y_unobserved)[~missing].set(y_observed)``.
    """
    return joined.owner.inputs[0].owner.inputs[2]


def elliptical_parts(rv: Variable) -> tuple[Variable | None, Variable, Variable] | None:
    """The degrees of freedom, the location and the scale matrix of a multivariate t, or of a normal, which has None."""
    if isinstance(rv.owner.op, KroneckerNormalRV):
        _, _, mean, sigma, *factors = rv.owner.inputs
        product = reduce(pt.linalg.kron, factors)
        return None, mean, product + sigma**2 * pt.eye(product.shape[0])
    if family_name(rv) not in ("multivariate_normal", "multivariate_studentt"):
        return None
    *nu, mean, scale = rv.owner.op.dist_params(rv.owner)
    return nu[0] if nu else None, mean, scale


def multivariate_mean(rv: Variable) -> Variable:
    """PyMC's mean, or the right one where that is missing or has the wrong shape. It may lack batch axes."""
    parts = elliptical_parts(rv)
    if parts is not None:
        _, location, scale = parts
        return location + pt.zeros(scale.shape[-1])
    if isinstance(rv.owner.op, WishartRV):
        nu, factor = rv.owner.op.dist_params(rv.owner)
        return nu[..., None, None] * (factor @ factor.mT)
    if isinstance(rv.owner.op, ZeroSumNormalRV):
        support = rv.owner.op.dist_params(rv.owner)[1].ravel()
        return pt.zeros([support[axis] for axis in range(rv.owner.op.ndim_supp)])
    return _mean(rv.owner.op, rv, *rv.owner.inputs)


def tail_index(rv: Variable) -> Variable | None:
    """The order below which the moments of `rv` are finite, for the families whose mean PyMC gives regardless."""
    name = family_name(rv)
    if name in ("t", "halfstudentt", "invgamma", "pareto"):
        return rv.owner.op.dist_params(rv.owner)[0]
    if name == "multivariate_studentt":
        return rv.owner.op.dist_params(rv.owner)[0][..., None]
    if name == "skewstudentt":
        return 2 * pt.minimum(*rv.owner.op.dist_params(rv.owner)[:2])
    return None


# Series


def is_series(rv: Variable) -> bool:
    """Whether `rv` is one of PyMC's time series, whose log density is summed over time."""
    return isinstance(rv.owner.op, AutoRegressiveRV | EulerMaruyamaRV | GARCH11RV | RandomWalkRV)


def logp_by_time(logp: Variable, series: Variable) -> Variable:
    """The log density of one of PyMC's series, with an element for each time of the values `series`.

    PyMC writes it as ``steps.sum()`` or ``start + steps.sum()``. The joint density of several first values
    goes to the last of them.
    """
    parts = logp.owner.inputs if len(logp.owner.inputs) == 2 else [logp]
    by_time = [x.owner.inputs[0] if isinstance(x.owner.op, Sum) else x for x in parts]
    if len(by_time) == 1:
        return by_time[0]
    start, steps = by_time[0].ravel(), by_time[1]
    return pt.concatenate([pt.zeros(series.shape[0] - steps.shape[0] - start.shape[0]), start, steps])


def random_walk_parts(rv: Variable) -> tuple[Variable, Variable] | None:
    """The distributions of the first value and of the innovations, each with time first, if `rv` is a random walk."""
    if not isinstance(rv.owner.op, RandomWalkRV):
        return None
    first, innovations, _ = rv.owner.inputs
    return first, innovations


def drawing_graph(rv: Variable) -> Variable | None:
    """The graph that draws a distribution that is defined by one, in terms of its arguments."""
    if not isinstance(rv.owner.op, OpFromGraph):
        return None
    return rv.owner.op.fgraph.bind(rv.owner.inputs)[rv.index]


# CustomDist


def is_custom(op: Op) -> bool:
    """Whether `op` is a CustomDist, or truncates one."""
    return isinstance(base_op(op), CustomDistRV | CustomSymbolicDistRV)


def custom_arguments(rv: Variable) -> list[Variable]:
    """All the inputs but the size of a CustomDist that was declared with ``dist=``."""
    return rv.owner.inputs[1:]


def custom_registrations(ops: Iterable[Op]) -> list[Registration]:
    """The methods that PyMC registered for the class of each CustomDist among `ops`, which another process lacks."""
    classes = {type(base_op(op)) for op in ops if is_custom(op)}
    found = []
    for table in (logp_methods, logcdf_methods, support_point_methods, resize_methods):
        found += [(table, op_class, table.registry[op_class]) for op_class in classes if op_class in table.registry]
    return found


def restore_registrations(registrations: Iterable[Registration]) -> None:
    """Register those of `custom_registrations` that this process does not have."""
    for table, op_class, method in registrations:
        if op_class not in table.registry:  # type: ignore[attr-defined]
            table.register(op_class, method)  # type: ignore[attr-defined]


# The names that users give to distributions whose Ops take other arguments, as functions of those.
_OTHER_PARAMETERS: dict[str, dict[str, Callable[..., Variable]]] = {
    "normal": {"tau": lambda mu, sigma: sigma**-2},
    "exponential": {"scale": lambda mu: mu, "lam": lambda mu: 1 / mu},
    "gamma": {"beta": lambda alpha, scale: 1 / scale, "mu": lambda alpha, scale: alpha * scale},
    "beta": {"mu": lambda alpha, beta: alpha / (alpha + beta), "nu": lambda alpha, beta: alpha + beta},
    "negative_binomial": {"mu": lambda n, p: n * (1 - p) / p, "alpha": lambda n, p: n},
}


def named_parameters(rv: Variable) -> dict[str, Variable]:
    """The parameters of a distribution by PyMC's names, which are those of the arguments of its class's `logp`.

    A mixture with a point mass first, which is zero-inflated or a hurdle, has `psi` and those of its other part.
    """
    truncated, mixture = truncated_parts(rv), mixture_parts(rv)
    if truncated is not None:
        return named_parameters(truncated[0])
    if mixture is not None:
        weights, components = mixture
        if len(components) == 2 and family_name(components[0]) == "diracdelta":
            return {"psi": weights[..., 1], **named_parameters(components[1])}
        return {"w": weights}
    pending = [Distribution]
    for candidate in pending:
        pending += candidate.__subclasses__()
        if vars(candidate).get("rv_type") is type(rv.owner.op) and "logp" in vars(candidate):
            arguments = rv.owner.op.dist_params(rv.owner)
            names = list(inspect.signature(candidate.logp).parameters)[1:]
            others = _OTHER_PARAMETERS.get(family_name(rv), {})
            return dict(zip(names, arguments, strict=False)) | {key: f(*arguments) for key, f in others.items()}
    return {}


def reads_shared_variables(op: Op) -> bool:
    """Whether the function of a `DifferentialEquation` reads any, such as a `pm.Data`."""
    return bool(op._augmented_func.get_shared())  # type: ignore[attr-defined]


def declared_slopes(op: Op) -> tuple[list[Variable], Variable, list]:
    """The inputs and the optimised graph of dy / dt that a `DifferentialEquation` made when it was declared.

    The inputs are y, t, the initial states joined with theta, the sensitivities, and some whose values come third.
    """
    function = op._augmented_func  # type: ignore[attr-defined]
    graph = function.maker.fgraph
    return graph.inputs, graph.outputs[0], [cell.data for cell in function.input_storage[4:]]
