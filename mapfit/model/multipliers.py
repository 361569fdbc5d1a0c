"""Which free variables can change together and leave the likelihood as it is. That tells a non-centred effect.

In ``sd * z[group]`` the data cannot tell a larger z from a larger sd. Such symmetries are found as in dimensional
analysis. A small change of the variables takes each tensor T to ``T + stretch * T + shift``, with two numbers that are
linear in the variables' own. A product adds its factors' stretches, an exponential makes a stretch of a shift, a sum
needs equal stretches, and any other function needs both to be zero, as the arguments of a response do. The symmetries
are the null space of those conditions. A coefficient that depends on the point is given a random value, so no number is
computed and the answer holds for every model of one form.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import ARange
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.linalg import Cholesky, Eigh
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.signal.conv import AbstractConvolveNd
from pytensor.tensor.subtensor import Subtensor

from mapfit.compat.pymc import is_distribution
from mapfit.compat.pytensor import scan_layout
from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.graph.indexing import UPDATES
from mapfit.graph.tracing.folding import core_op_of, is_sparse_product
from mapfit.model.structure import Structure
from mapfit.model.usage import MOVING, SUMS, OpClass, class_of, sources

# The conditions' coefficients are of order one, so anything smaller than this is rounding.
ROUNDING = 1e-9
# The random coefficients lie so near one that a product of a thousand of them is still of about that order.
SPREAD = 0.05

_PRODUCTS = {OpClass.MULTIPLY, OpClass.DIVIDE, OpClass.MATMUL}
_CURVES = {OpClass.EXP, OpClass.POSITIVE, OpClass.POWER, OpClass.NONLINEAR, OpClass.COMPARE}
_DEGREES = {ps.Sqr: 2.0, ps.Reciprocal: -1.0, ps.Sqrt: 0.5, ps.Abs: 1.0}

# An unknown is a variable's "stretch" or "shift", or a further stretch of one part of it, such as theta[0].
type Unknown = tuple[Variable, Hashable]
type Form = Mapping[Unknown, float]  # a linear function of the unknowns


class Product(NamedTuple):
    """One product that a variable enters, and in which another free variable multiplies it."""

    scaled: Variable  # the last function of the variable alone on the way there
    factors: Mapping[Variable, bool]  # the free variables of the other side, each with whether it was made positive
    summands: frozenset[Variable]  # the variables that were added to it on the way


@dataclass(frozen=True)
class _Change:
    """How a tensor changes, provided that the `conditions` hold, which are the bits of a mask."""

    stretch: Form = field(default_factory=dict)
    shift: Form = field(default_factory=dict)
    conditions: int = 0
    is_scalar: bool = False  # all its elements are equal, so that any change is a stretch
    has_data: bool = False
    unknowns: frozenset[Unknown] = frozenset()  # all that it is made of
    factors: Mapping[Variable, bool] = field(default_factory=dict)  # the variables that may still rescale it
    carried: Mapping[Variable, Variable] = field(default_factory=dict)  # those that it may rescale, as in `Product`

    @property
    def variables(self) -> set[Variable]:
        return {x for x, _ in self.unknowns}

    @property
    def is_alone(self) -> bool:
        """Whether it is made of one variable and no data."""
        return not self.has_data and len(self.factors) == 1 == len(self.variables)


class Symmetries:
    """The symmetries of a structure's likelihood, of which the terms named in `densities` are no part.

    `zeros` are the inputs that hold only zeros, and `designs` those that are matrices with a constant column.
    """

    def __init__(
        self, structure: Structure, densities: frozenset[str], zeros: frozenset[Variable], designs: frozenset[Variable]
    ) -> None:
        self.products: dict[Variable, list[Product]] = defaultdict(list)
        self._zeros, self._designs = zeros, designs
        self._free = {p.value: p for p in structure.parameters}
        self._changes: dict[Variable, _Change | None] = {}  # None stands for zeros, which any stretch suits
        self._conditions: list[Form] = []
        self._coefficients: dict[Hashable, float] = {}
        self._rng = np.random.default_rng(0)
        self._parts: dict[Variable, list[Unknown]] = defaultdict(list)
        self._summands: dict[Variable, set[Variable]] = defaultdict(set)
        self._wholes: dict[Variable, int] = {}  # the bit that stands for the use of all of a variable at once
        for step, operation, operands in _steps(structure):
            self._changes.update(dict.fromkeys(step.outputs, self._through(step, operation, operands)))
        self._arguments = {
            name: [change for change in map(self._change_of, graphs) if change is not None]
            for name, graphs in _arguments_of_densities(structure).items()
        }
        latent = {p.name for p in structure.parameters}
        mask = 0
        for name, changes in self._arguments.items():
            for change in changes:
                # A scalar argument of a latent variable's distribution is a hyperparameter, which no data measure.
                if name not in densities and not (name in latent and change.is_scalar):
                    mask |= self._held([change]).conditions
        conditions = [form for bit, form in enumerate(self._conditions) if form and mask >> bit & 1]
        # The parts of a variable that is also used whole must change alike.
        self._used_whole = [x for x, bit in self._wholes.items() if mask & bit]
        conditions += [{part: 1.0} for x in self._used_whole for part in self._parts[x]]
        for x, parts in self._parts.items():
            if self._free[x].transform_name == "simplex" and x.type.shape == (len(set(parts)),):
                conditions.append({part: self._any() for part in parts})  # their sum is fixed
        self._solve(conditions)

    def moving_with(self, x: Variable, held: Iterable[Variable]) -> set[Variable]:
        """The variables that change in the symmetries that stretch the whole of `x` and leave `held` as they are."""
        if (x, "stretch") not in self._rows:
            return set()
        fixed = set(held)
        if self._parts[x]:  # a few elements could be shifted into any change
            fixed.add(x)
        basis = self._without([u for u in self._rows if u[0] in fixed and u != (x, "stretch")])
        # This column of the projection on the null space is zero at the unknowns that are not tied to x.
        tied = np.abs(basis @ basis[self._rows[x, "stretch"]]) > ROUNDING
        return {unknown[0] for unknown, is_tied in zip(self._rows, tied, strict=True) if is_tied} - {x}

    def is_used_in_parts(self, x: Variable) -> bool:
        """Whether only fixed elements or slices of `x` are used, each of which can then change by itself."""
        return bool(self._parts[x]) and x not in self._used_whole

    def has_free_argument(self, name: str, held: Iterable[Variable]) -> bool:
        """Whether the arguments of the density `name` can change while `held` and the likelihood do not."""
        fixed = set(held)
        basis = self._without([unknown for unknown in self._rows if unknown[0] in fixed])
        moving = {u for u, row in self._rows.items() if np.any(np.abs(basis[row]) > ROUNDING)}
        # The unknowns of a sum or a choice within the density are tied to nothing, so a variable itself must move.
        changes = [change for change in self._arguments.get(name, ()) if change.unknowns & moving]
        forms = [form for change in changes for form in (change.stretch, change.shift)]
        return bool(np.any(np.abs(self._dense(forms) @ basis) > ROUNDING))

    def noises(self, responses: Iterable[str], x: Variable) -> set[Variable]:
        """The variables in those arguments of the `responses` that `x` does not reach."""
        arguments = [change.variables for name in responses for change in self._arguments[name]]
        return {other for variables in arguments if x not in variables for other in variables}

    # The null space

    def _solve(self, conditions: list[Form]) -> None:
        changes = [change for change in self._changes.values() if change is not None]
        forms = [*conditions, *(form for change in changes for form in (change.stretch, change.shift))]
        self._rows = {unknown: i for i, unknown in enumerate(dict.fromkeys(u for form in forms for u in form))}
        # Random units keep unknowns that are tied from being orthogonal by chance.
        self._units = self._rng.uniform(1, 2, len(self._rows))
        self._basis = _null_space(self._dense(conditions))

    def _dense(self, forms: Sequence[Form]) -> np.ndarray:
        matrix = np.zeros((len(forms), len(self._rows)))
        for row, form in zip(matrix, forms, strict=True):
            row[[self._rows[unknown] for unknown in form]] = list(form.values())
        return matrix * self._units

    def _without(self, unknowns: Sequence[Unknown]) -> np.ndarray:
        """An orthonormal basis, a row for each unknown, of the symmetries in which these are zero."""
        if not unknowns:
            return self._basis
        return self._basis @ _null_space(self._basis[[self._rows[unknown] for unknown in unknowns]])

    # The change of each tensor

    def _change_of(self, x: Variable) -> _Change | None:
        if x not in self._changes:
            self._changes[x] = self._of_input(x)
        return self._changes[x]

    def _of_input(self, x: Variable) -> _Change | None:
        if x in self._zeros or (isinstance(x, Constant) and _is_blank(x.data)):
            return None
        if x not in self._free:
            return _Change(is_scalar=_is_scalar(x), has_data=not _is_scalar(x))
        transform = self._free[x].transform_name
        stretch: Form = {} if transform == "simplex" else {(x, "stretch"): 1.0}
        shift: Form = {} if transform in ("simplex", "zerosum") or _is_scalar(x) else {(x, "shift"): 1.0}
        is_positive = transform.startswith(("log", "interval", "cholesky", "simplex"))
        bit = self._wholes[x] = self._condition({})
        unknowns = frozenset([(x, "stretch"), *shift])
        return _Change(stretch, shift, bit, _is_scalar(x), False, unknowns, {x: is_positive}, {x: x})

    def _through(self, step: Apply, operation: OpClass, operands: list[Variable]) -> _Change | None:
        """The change of a node's outputs."""
        output = step.outputs[0]
        changes = [self._change_of(x) for x in operands]
        present = [change for change in changes if change is not None]
        if not present and operation not in _CURVES | {OpClass.OTHER}:
            return None
        if operation is OpClass.MULTIPLY and len(present) < len(changes):
            return None
        inputs = [change or _Change(is_scalar=True) for change in changes]
        if not any(change.factors or change.unknowns for change in present) and operation not in MOVING:
            is_scalar = _is_scalar(output) or (operation in _CURVES | SUMS and all(c.is_scalar for c in inputs))
            return _Change(is_scalar=is_scalar, has_data=not is_scalar)
        if _is_part(step) and inputs[0].is_alone and not inputs[0].is_scalar:
            change = self._part(step, inputs[0])
        elif operation in MOVING or operation in (OpClass.NEGATE, OpClass.CAST) or isinstance(step.op, CheckAndRaise):
            change = present[0]
        elif operation in _PRODUCTS or is_sparse_product(step.op) or _is_convolution(step):
            change = self._product(step, operation, inputs)
        elif operation in SUMS:
            change = self._sum(step, present)
        elif operation in _CURVES:
            change = self._curve(step, operation, inputs)
        elif operation is OpClass.OTHER:
            change = self._other(step, inputs)
        else:
            change = self._gathered(step, operation, present)
        if _is_scalar(output) and not change.is_scalar:
            stretch = _total((1, change.stretch), (self._any(_key(change.stretch)), change.shift))
            change = replace(change, stretch=stretch, shift={}, is_scalar=True)
        if change.is_alone and operation not in MOVING:
            change = replace(change, carried=dict.fromkeys(change.carried, output))
        return change

    def _part(self, step: Apply, whole: _Change) -> _Change:
        """Of ``theta[0]`` or ``exp(theta)[1:]``, which can change by itself."""
        (x,) = whole.variables
        own = (x, (step.op, *(int(index.data) for index in step.inputs[1:])))
        self._parts[x].append(own)
        stretch, conditions = {**whole.stretch, own: 1.0}, whole.conditions & ~self._wholes[x]
        return replace(whole, stretch=stretch, conditions=conditions, unknowns=whole.unknowns | {own})

    def _product(self, step: Apply, operation: OpClass, inputs: list[_Change]) -> _Change:
        is_elementwise = operation in (OpClass.MULTIPLY, OpClass.DIVIDE)
        if is_elementwise and any(self._absorbs(x, step.outputs[0]) for x in step.inputs):
            inputs = [self._opaque(change) if change.has_data else change for change in inputs]
        for own, other in permutations(inputs, 2):
            self._record(own, other.factors)
        signs = [1, -1] if operation is OpClass.DIVIDE else [1] * len(inputs)
        stretch = _total(*zip(signs, (change.stretch for change in inputs), strict=True))
        arrays = [change for change in inputs if not change.is_scalar]
        is_divided = operation is OpClass.DIVIDE and not inputs[1].is_scalar
        has_intercept = operation is OpClass.MATMUL and any(_unmoved(x) in self._designs for x in step.inputs)
        if has_intercept or (is_elementwise and len(arrays) == 1 and not is_divided):
            shift, needed = _total(*((self._any(), change.shift) for change in arrays)), []
        else:
            shift, needed = {}, [change.shift for change in arrays]
        change = self._made_of(inputs, stretch, shift, needed, is_scalar=is_elementwise and not arrays)
        # A scalar that multiplies an array is a coefficient, and so is a vector with an intercept among its elements.
        carriers = [] if has_intercept else arrays or inputs
        return replace(change, carried={x: scaled for carrier in carriers for x, scaled in carrier.carried.items()})

    def _absorbs(self, x: Variable, product: Variable) -> bool:
        """Whether `x` is a free vector with an element for each of a product's, so that it can undo any factor."""
        is_real = x in self._free and self._free[x].transform is None and not _is_scalar(x)
        return is_real and x.type.broadcastable == product.type.broadcastable

    def _opaque(self, change: _Change) -> _Change:
        """A factor whose every change can be undone, and so counts as a stretch."""
        stretch = {unknown: self._any() for unknown in change.unknowns}
        factors = dict.fromkeys(change.variables, True) | dict(change.factors)
        return _Change(stretch, {}, 0, False, change.has_data, change.unknowns, factors)

    def _record(self, change: _Change, factors: Mapping[Variable, bool]) -> None:
        if factors:
            for x, scaled in change.carried.items():
                self.products[x].append(Product(scaled, factors, frozenset(self._summands[x] & change.carried.keys())))

    def _sum(self, step: Apply, inputs: list[_Change]) -> _Change:
        """A scalar s that is added to T shifts it by s * (the stretch of s - the stretch of T)."""
        arrays = [change for change in inputs if not change.is_scalar]
        if len(inputs) == 1:
            return inputs[0]
        if not arrays:
            weights = np.array([self._any(_key(change.stretch), _constants(step)) for change in inputs])
            stretch = _total(*zip(weights / weights.sum(), (change.stretch for change in inputs), strict=True))
            return self._made_of(inputs, stretch, is_scalar=True)
        if self._made_of(inputs, {}).is_alone and sum(bool(change.unknowns) for change in inputs) == 1:
            return self._bent(step, inputs)
        stretch = arrays[0].stretch
        gaps = [(change, _total((1, change.stretch), (-1, stretch))) for change in inputs]
        shift = _total(*((self._any(), gap if change.is_scalar else change.shift) for change, gap in gaps))
        change = self._made_of(inputs, stretch, shift, [gap for change, gap in gaps if not change.is_scalar])
        for own, other in permutations(arrays, 2):
            for x in own.carried:
                self._summands[x].update(other.carried)
        # A scalar is an intercept, and data that are added give the rest their unit.
        carriers = arrays if all(array.unknowns for array in arrays) else []
        return replace(change, carried={x: scaled for array in carriers for x, scaled in array.carried.items()})

    def _gathered(self, step: Apply, operation: OpClass, inputs: list[_Change]) -> _Change:
        """Of a join, an update, a choice, or a sum along an axis, whose inputs must all change alike."""
        if operation is OpClass.SELECT and len(inputs) == 1 and inputs[0].is_scalar and _is_scalar(step.inputs[0]):
            return inputs[0]
        stretch: Form = {(step.outputs[0], "stretch"): 1.0}
        shift: Form = {(step.outputs[0], "shift"): 1.0}
        # Zeros stay where they are, and what is added up changes by a count of shifts.
        is_added = operation is OpClass.LINEAR and not getattr(step.op, "set_instead_of_inc", False)
        if len(inputs) < len(_operands(step)) or (is_added and not isinstance(step.op, CAReduce)):
            shift = {}
        needed = []
        for change in inputs:
            if change.is_scalar:
                needed.append(_total((1, change.stretch), (-1, stretch), (self._any(), shift)))
            else:
                needed += [_total((1, change.stretch), (-1, stretch)), _total((1, change.shift), (-1, shift))]
        change = self._made_of(inputs, stretch, shift, needed)
        choice = self._change_of(step.inputs[0]) if operation is OpClass.SELECT else None
        if choice is None:
            return change
        return replace(
            change, conditions=change.conditions | choice.conditions, has_data=change.has_data or choice.has_data
        )

    def _curve(self, step: Apply, operation: OpClass, inputs: list[_Change]) -> _Change:
        """Of a function that is not linear. What comes of it is taken to be positive."""
        first, last = inputs[0], inputs[-1]
        scalar_op = type(scalar_op_of(step.op))
        degree = _DEGREES.get(scalar_op)
        exponent = _unmoved(step.inputs[-1])
        if scalar_op is ps.Pow and isinstance(exponent, Constant) and np.size(exponent.data) == 1:
            degree = exponent.data.item()
        whole = self._made_of(inputs, {})
        is_scalar = all(change.is_scalar for change in inputs)
        is_raised = scalar_op is ps.Pow and last.is_scalar and first.is_alone
        carried = {}
        if is_scalar and degree is not None:
            change = replace(first, stretch=_total((degree, first.stretch)))
        elif is_scalar or is_raised or whole.is_alone:
            change = self._bent(step, inputs)
            carried = {} if is_scalar else dict(whole.carried)
            if is_raised and not is_scalar:  # z ** sd is exp(sd * log(z))
                self._record(replace(first, carried=dict.fromkeys(first.carried, pt.log(step.inputs[0]))), last.factors)
        elif degree is not None:
            change = self._made_of(inputs, _total((degree, first.stretch)), {}, [first.shift])
        elif operation is OpClass.EXP or (scalar_op is ps.Pow and first.is_scalar and not first.unknowns):
            change = self._made_of(inputs, last.shift, {}, [last.stretch])
        else:
            return self._held(inputs)
        return replace(change, factors=dict.fromkeys(change.factors, True), carried=carried)

    def _bent(self, step: Apply, inputs: list[_Change]) -> _Change:
        """Of any function of scalars, or of one vector's elements, which that vector can undo."""
        rates = [
            self._any(type(scalar_op_of(step.op)).__name__, _key(change.stretch), _constants(step)) for change in inputs
        ]
        shift = _total(*zip(rates, (change.shift for change in inputs), strict=True))
        stretch = _total(*zip(rates, (change.stretch for change in inputs), strict=True), (1, shift))
        return self._made_of(inputs, stretch, shift, is_scalar=all(change.is_scalar for change in inputs))

    def _other(self, step: Apply, inputs: list[_Change]) -> _Change:
        """Innovations, one for each step or equation, can undo any change in a loop, a system or a matrix's root."""
        op = core_op_of(step.op)
        if step.nout == 1 and _is_scalar(step.outputs[0]) and all(change.is_scalar for change in inputs):
            return self._curve(step, OpClass.NONLINEAR, inputs)
        if isinstance(op, Cholesky | Eigh):
            return self._opaque(replace(self._made_of(inputs, {}), factors={}))
        positions = range(0)
        if isinstance(op, Scan):
            positions = range(1, 1 + scan_layout(op).n_sequences)
        elif isinstance(op, SolveBase):
            positions = range(1, 2)
        driving = [i for i in positions if inputs[i].carried and not inputs[i].has_data]
        if not driving:
            return self._held(inputs)
        rest = self._made_of([change for i, change in enumerate(inputs) if i not in driving], {})
        rest = self._opaque(replace(rest, factors={}))
        innovations = self._sum(step, [inputs[i] for i in driving])
        self._record(innovations, rest.factors)
        stretch = _total((1, innovations.stretch), (1, rest.stretch))
        return self._made_of([innovations, rest], stretch, {}, [innovations.shift])

    def _held(self, inputs: Sequence[_Change]) -> _Change:
        """The change of a tensor that needs its inputs to stay as they are."""
        needed = [form for change in inputs for form in (change.stretch, change.shift)]
        return replace(self._made_of(inputs, {}, {}, needed), factors={}, carried={})

    def _made_of(
        self,
        inputs: Sequence[_Change],
        stretch: Form,
        shift: Form | None = None,
        needed: Iterable[Form] = (),
        is_scalar: bool = False,
    ) -> _Change:
        """A change that holds if those of the `inputs` do and the forms in `needed` are zero."""
        conditions, factors, carried = 0, dict[Variable, bool](), dict[Variable, Variable]()
        for change in inputs:
            conditions |= change.conditions
            factors |= {x: is_positive or factors.get(x, False) for x, is_positive in change.factors.items()}
            carried |= change.carried
        for form in filter(None, needed):
            conditions |= self._condition(form)
        has_data = any(change.has_data for change in inputs)
        unknowns = frozenset[Unknown]().union(*(change.unknowns for change in inputs))
        return _Change(stretch, shift or {}, conditions, is_scalar, has_data, unknowns, factors, carried)

    def _condition(self, form: Form) -> int:
        """The bit of a new condition, that `form` is zero."""
        self._conditions.append(form)
        return 1 << len(self._conditions) - 1

    def _any(self, *key: Hashable) -> float:
        """A coefficient that depends on the point. By its `key`, what is written twice gets the same one each time."""
        value = self._rng.lognormal(0, SPREAD)
        return self._coefficients.setdefault(key, value) if key else value


symmetries = lru_cache(maxsize=64)(Symmetries)


@lru_cache(maxsize=64)
def has_products(structure: Structure) -> bool:
    """Whether two tensors that vary ever meet other than in a sum or a join. If not, no variable rescales another."""
    varying = {p.value for p in structure.parameters}
    for step, operation, operands in _steps(structure):
        count = sum(x in varying for x in operands)
        if count > 1 and operation not in SUMS | {OpClass.JOIN}:
            return True
        if count:
            varying.update(step.outputs)
    return False


@lru_cache(maxsize=64)
def lengths(structure: Structure, effects: tuple[str, ...]) -> set[str]:
    """The free variables that bend a curve of the data before they meet the named effects, as a length does."""
    latent = {p.value for p in structure.parameters if p.name in effects}
    with_data = {x for x in structure.inputs if getattr(x, "ndim", 0)}

    def has_data(x: Variable) -> bool:
        return x in with_data or (isinstance(x, Constant) and np.size(x.data) > 1)

    curves = []
    for step, operation, operands in _steps(structure):
        if not latent.isdisjoint(operands):
            latent.update(step.outputs)
        elif isinstance(step.op, ARange) or any(map(has_data, operands)):
            with_data.update(step.outputs)
            if operation in (OpClass.EXP, OpClass.POWER, OpClass.NONLINEAR):
                curves += operands
    bending = sources(curves)
    return {p.name for p in structure.parameters if p.value in bending}


def _total(*terms: tuple[float, Form]) -> Form:
    """The sum of these multiples of forms."""
    total: dict[Unknown, float] = {}
    for multiple, form in terms:
        for unknown, coefficient in form.items():
            total[unknown] = total.get(unknown, 0) + multiple * coefficient
    return {unknown: coefficient for unknown, coefficient in total.items() if abs(coefficient) > ROUNDING}


def _key(form: Form) -> Hashable:
    return frozenset(form.items())


def _constants(step: Apply) -> Hashable:
    return tuple(x.signature() for x in map(_unmoved, step.inputs) if isinstance(x, Constant))


def _null_space(matrix: np.ndarray) -> np.ndarray:
    """An orthonormal basis, in columns, of the vectors that `matrix` takes to zero."""
    _, values, right = np.linalg.svd(matrix, full_matrices=len(matrix) < matrix.shape[1])
    return right[np.sum(values > ROUNDING) :].T


def _is_scalar(x: Variable) -> bool:
    return all(getattr(x.type, "broadcastable", ()))


def _is_blank(value: object) -> bool:
    """Whether it is an array in which no element changes when it is stretched."""
    return isinstance(value, np.ndarray | np.number) and not np.any(np.isfinite(value) & (value != 0))


def _is_part(step: Apply) -> bool:
    """Whether it takes a fixed element or slice."""
    return isinstance(step.op, Subtensor) and all(isinstance(x, Constant) for x in step.inputs[1:])


def _is_convolution(step: Apply) -> bool:
    return isinstance(core_op_of(step.op), AbstractConvolveNd)


def _unmoved(x: Variable) -> Variable:
    """The tensor whose elements `x` takes."""
    while x.owner and class_of(x.owner) in MOVING:
        x = x.owner.inputs[0]
    return x


def _operands(step: Apply) -> list[Variable]:
    """A node's inputs, less those that only say which elements to take, or check them."""
    operation = class_of(step)
    if operation in MOVING or isinstance(step.op, CheckAndRaise):
        return step.inputs[:1]
    if isinstance(step.op, UPDATES) or _is_convolution(step):
        return step.inputs[:2]
    return step.inputs[1:] if operation is OpClass.SELECT else step.inputs


@lru_cache(maxsize=64)
def _steps(structure: Structure) -> list[tuple[Apply, OpClass, list[Variable]]]:
    """The nodes whose values reach a density, in order, each with its class and its operands."""
    ends = [x for graphs in _arguments_of_densities(structure).values() for x in graphs]
    steps = [(step, class_of(step), _operands(step)) for step in toposort(ends)]
    return [entry for entry in steps if entry[1] is not OpClass.SHAPE]


def arguments_of(rv: Variable, structure: Structure) -> list[Variable]:
    """The arguments of a distribution, and of those that it is made of, as a mixture is."""
    arguments = []
    for x in rv.owner.inputs:
        if hasattr(x.type, "dtype"):
            arguments += arguments_of(x, structure) if is_distribution(x) and x not in structure.values else [x]
    return arguments


@lru_cache(maxsize=64)
def _arguments_of_densities(structure: Structure) -> dict[str, list[Variable]]:
    """By name, graphs for the arguments of the responses and of variables with free parents, and for the Potentials."""
    children = {p.name for p in structure.parameters if p.parents}
    users = [rv for rv in structure.values if rv.name in structure.responses or rv.name in children]
    graphs = {rv.name: arguments_of(rv, structure) for rv in users}
    graphs |= {term.name: [structure.named[term.name]] for term in structure.terms if term.kind == "potential"}
    lowered = iter(structure.lower([x for arguments in graphs.values() for x in arguments]))
    return {name: [next(lowered) for _ in arguments] for name, arguments in graphs.items()}
