"""Weak priors for a regression, as text to type where its flat ones leave the posterior improper."""

from collections.abc import Collection, Sequence

import numpy as np

from mapfit.formula.specification import MAIN, RESPONSE, Specification, suffixed

# A coefficient's prior lets its column move the linear predictor by this many units either way.
UNITS_OF_EFFECT = 2.5


def suggested_priors(
    specification: Specification, improper: Collection[str], flat: Sequence[str], positive: Collection[str]
) -> str:
    """The keyword with a prior for each `improper` variable, of those that are `flat`. Some are `positive`.

    If one standard deviation of effects needs a prior, all get one, as the others would often be next.
    """
    sds = [grouping.name("sd") for grouping in specification.groupings]
    wanted = {*improper, *sds} if set(sds) & set(improper) else set(improper)
    priors = []
    for name in flat:
        if name in wanted:
            sizes = _sizes(specification, name)
            family = "HalfNormal.dist(" if name in positive else "Normal.dist(0, "
            priors.append(f"{name!r}: pm.{family}{sizes[0] if len(set(sizes)) == 1 else sizes})")
    return f"priors={{{', '.join(priors)}}}"


def _sizes(specification: Specification, variable: str) -> list[float]:
    """The largest plausible value of each element, to two digits, from the units of the response and the columns."""
    arrays, y = specification.data.arrays, specification.data.arrays[RESPONSE]
    in_own_units = specification.link == "identity" and not specification.definition.main_is_logarithm
    spread, level = (y.std() or 1.0, abs(y.mean())) if in_own_units else (1.0, 0.0)
    matrices = {suffixed("beta", key): (key, suffixed("X", key)) for key in specification.designs}
    matrices |= {x.name("sd"): (x.parameter, x.name("Z")) for x in specification.groupings}
    if variable not in matrices:
        sizes = np.array([spread if variable == "sigma" else 10.0])
    else:
        parameter, matrix = matrices[variable][0], arrays[matrices[variable][1]]
        if parameter != MAIN:
            spread, level = 1.0, 0.0
        varies = np.ptp(matrix, axis=0) > 0
        sizes = spread / np.where(varies, matrix.std(axis=0), 1.0)
        # An intercept is at zero in the other columns, which may be far from their data.
        reach = np.abs(matrix.mean(axis=0))[varies] @ sizes[varies]
        sizes[~varies] += reach + (level if variable.startswith("beta") else 0.0)
        if specification.definition.has_equation_per_level:
            sizes = sizes.max(keepdims=True)
    return [float(f"{UNITS_OF_EFFECT * size:.2g}") for size in sizes]
