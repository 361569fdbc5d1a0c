"""What `fit` is given, in the terms of a plain PyMC model: a Bambi model converted, and columns looked up."""

from collections.abc import Collection
from typing import Any

from mapfit import columns
from mapfit.errors import ModelError
from mapfit.formula.bambi import from_bambi, is_bambi


def as_pymc(model: Any, penalties: Collection[str] | None) -> tuple[Any, Collection[str] | None]:
    """The PyMC model, and the Potentials that are penalties."""
    if not is_bambi(model):
        return model, penalties
    converted, potentials = from_bambi(model)
    if penalties is None:
        return converted, potentials
    intercepts = [name for name in potentials if name.endswith("_prior")]
    return converted, [*intercepts, *([penalties] if isinstance(penalties, str) else penalties)]


def by_row(model: Any, specification: Any, keyword: str, values: Any) -> Any:
    """`weights` or `cluster` for the model's own rows. For a formula it may be the name of a column."""
    if specification is not None:
        return specification.data.by_row(keyword, values)
    if not isinstance(values, str):
        return values
    if not is_bambi(model):
        raise ModelError(f"{keyword}={values!r} names a column, but this model has no DataFrame. Pass the values.")
    return columns.column(model.data, values)
