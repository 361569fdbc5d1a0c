"""Marginal means: a formula's linear predictor by the levels of some factors, and the contrasts among them."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy import special

from mapfit.errors import ModelError, check_alpha, check_method
from mapfit.estimate.estimate import Estimate
from mapfit.formula.families import INVERSE_LINKS
from mapfit.formula.specification import Specification
from mapfit.inference.intervals import interval_table
from mapfit.inference.quantities import EstimatedQuantities, Quantities, quantities
from mapfit.inference.simultaneous import jointly
from mapfit.predict.predictive import product_index
from mapfit.predict.reference_grid import reference_grid
from mapfit.predict.row_tables import require_frame

# All the pairs of 100 levels. The joint distribution of so many takes about a second.
MOST_CONTRASTS = 5_000


@np.errstate(all="ignore")
def marginal_means(fitted: Estimate, by: Any, at: Any, scale: str, contrast: str | None, alpha: float) -> pd.DataFrame:
    """The table of means or of their contrasts. See `mapfit.marginal_means`.

    With x the design's row averaged over the reference grid, a mean is x'beta plus the offset, or the inverse link of
    that (Searle, Speed and Milliken 1980, The American Statistician 34). Random effects are zero.
    """
    check_method(scale, ("response", "link"), "scale")
    if contrast is not None:
        check_method(contrast, ("pairwise", "reference"), "contrast")
    check_alpha(alpha)
    problem = fitted.target.problem
    specification = problem.specification
    if specification is None:
        raise ModelError(
            "marginal_means needs the factors of a formula, so build the model with mapfit.regression. In any other "
            "model, use marginal_effects or derived."
        )
    fitted.require_maximum("marginal_means")
    require_frame(problem)
    grid = reference_grid(specification, fitted.target.row_weights, by, at)
    matrix, offset = grid.averaged_design()
    coefficients = problem.structure.named["beta"] if matrix.size else pt.zeros(0)
    eta = pt.as_tensor(matrix) @ coefficients
    if offset.any():
        eta += offset
    means, levels = _on_scale(fitted, specification, eta, scale)
    if contrast is not None:
        table = _contrasts(fitted, means, grid.axes, levels, contrast, alpha)
    else:
        index = product_index([*grid.axes, *levels])
        is_transformed = scale == "response" and means is not eta
        table = interval_table([_estimated(fitted, means, index)], alpha).set_axis(index)
        if is_transformed and levels:
            table = _as_probabilities(table)
        elif is_transformed:
            on_link = interval_table([_estimated(fitted, eta, index)], alpha)
            table[["lower", "upper"]] = _response_limits(fitted, specification, on_link)
    if fitted.diagnosis.unidentified.any():
        # A mean that takes in an empty cell is whatever the optimiser left it at.
        table["estimate"] = table["estimate"].where(table["std_error"].notna())
    return table


def _estimated(fitted: Estimate, graph: TensorVariable, index: pd.Index) -> EstimatedQuantities:
    [block] = quantities(fitted.target, graph.ravel() if graph.ndim > 1 else graph)
    return Quantities([str(label) for label in index], block.function).at(fitted)


def _inverse_link(specification: Specification, eta: TensorVariable) -> TensorVariable:
    """The main parameter, in the response's units."""
    main = INVERSE_LINKS[specification.link](eta)
    return pt.exp(main) if specification.definition.main_is_logarithm else main


def _on_scale(
    fitted: Estimate, specification: Specification, eta: TensorVariable, scale: str
) -> tuple[TensorVariable, list[pd.Index]]:
    """The means, (cells,) or (cells, levels), and the labels of the response's levels if there is such an axis."""
    family = specification.definition
    levels = pd.Index(specification.levels, name="level")
    if family.has_equation_per_level:
        if scale == "link":
            return eta, [levels[1:]]
        return pt.special.softmax(pt.concatenate([pt.zeros_like(eta[:, :1]), eta], axis=1), axis=1), [levels]
    if family.has_cutpoints:
        cutpoints = fitted.target.problem.structure.named["cutpoints"]
        if scale == "link":
            return eta - cutpoints.mean(), []  # which no choice of reference levels changes
        below = INVERSE_LINKS[specification.link](cutpoints - eta[:, None])
        ones = pt.ones_like(eta[:, None])
        return pt.concatenate([below, ones], axis=1) - pt.concatenate([0 * ones, below], axis=1), [levels]
    return eta if scale == "link" else _inverse_link(specification, eta), []


def _as_probabilities(table: pd.DataFrame) -> pd.DataFrame:
    """Wald's table with the limits of logit(p), whose error is se / (p (1 - p)), and with no test of zero."""
    p = table["estimate"]
    centre, margin = special.logit(p), (table["upper"] - p) / (p * (1 - p))
    return table.assign(
        z=np.nan, p_value=np.nan, lower=special.expit(centre - margin), upper=special.expit(centre + margin)
    )


def _response_limits(fitted: Estimate, specification: Specification, on_link: pd.DataFrame) -> np.ndarray:
    """The limits (cells, 2) of the linear predictor, through the inverse link."""
    limits = on_link[["lower", "upper"]].to_numpy()
    centre = on_link[["estimate"]].to_numpy()
    if specification.link == "inverse":  # past its pole the mean is unbounded
        limits = np.where(limits * centre < 0, np.copysign(0.0, centre), limits)
    [ends] = fitted.target.problem.evaluate_at([_inverse_link(specification, pt.as_tensor(limits))])
    return np.sort(ends, axis=1)


def _contrasts(
    fitted: Estimate, means: TensorVariable, axes: list[pd.Index], levels: list[pd.Index], contrast: str, alpha: float
) -> pd.DataFrame:
    """Each cell less the first, or less each earlier one, with p-values and limits that hold for all the rows."""
    cells = [", ".join(map(str, cell)) for cell in itertools.product(*axes)]
    if len(cells) < 2:
        raise ModelError(f"A contrast needs two means, and there is only that of {cells[0]}. Give more values in at=.")
    n_pairs = len(cells) - 1 if contrast == "reference" else math.comb(len(cells), 2)
    count = n_pairs * math.prod(map(len, levels))
    if count > MOST_CONTRASTS:
        raise ModelError(
            f"That is {count:,} contrasts, and the limit is {MOST_CONTRASTS:,}. Choose fewer levels with at=, or use "
            "contrast='reference'."
        )
    earlier, later = np.array(list(itertools.islice(itertools.combinations(range(len(cells)), 2), n_pairs))).T
    labels = pd.Index([f"{cells[j]} - {cells[i]}" for i, j in zip(earlier, later, strict=True)], name="contrast")
    index = product_index([labels, *levels])
    differences = _estimated(fitted, means[later] - means[earlier], index)
    return jointly(interval_table([differences], alpha), differences.cov_factor, alpha).set_axis(index)
