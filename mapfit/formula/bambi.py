"""A Bambi model as a PyMC model whose variables are the ones that its user declared.

Only this module uses Bambi's internals. `tests/formula/test_bambi.py` checks each assumption about them.
"""

import copy
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from mapfit.columns import column
from mapfit.errors import ModelError, names_of

# The first release whose model has the parts that are read here.
OLDEST_BAMBI = (0, 21)


def is_bambi(model: object) -> bool:
    """Whether this is a Bambi model, found out without importing Bambi."""
    return any((kind.__module__, kind.__name__) == ("bambi.models", "Model") for kind in type(model).__mro__)


def as_pymc(model: Any, penalties: Collection[str] | None) -> tuple[Any, Collection[str] | None]:
    """The PyMC model, and the Potentials that are penalties. Any model but Bambi's is passed through."""
    if not is_bambi(model):
        return model, penalties
    converted, potentials = from_bambi(model)
    if penalties is None:
        return converted, potentials
    intercepts = [name for name in potentials if name.endswith("_prior")]
    return converted, [*intercepts, *names_of(penalties)]


def _require_recent_bambi() -> None:
    import bambi

    release = tuple(int(number) for number in re.findall(r"\d+", bambi.__version__)[:2])
    if release < OLDEST_BAMBI:
        oldest = ".".join(map(str, OLDEST_BAMBI))
        raise ModelError(
            f"mapfit needs Bambi {oldest} or later, and this is {bambi.__version__}. Upgrade it with "
            f'`pip install --upgrade "bambi>={oldest}"`.'
        )


def from_bambi(original: Any) -> tuple[pm.Model, tuple[str, ...]]:
    """The PyMC model, and the names of its Potentials, all of which are priors.

    Bambi centres the predictors and puts the intercept's prior on the intercept of the centred model.
    Here the variable is the uncentred intercept, and that same prior becomes a Potential. The change has
    a constant Jacobian, so the likelihood, the posterior and its mode are all Bambi's. The user's
    `potentials` see the centred intercept, as they do in Bambi.
    """
    _require_recent_bambi()
    from bambi import Prior
    from bambi.backend import PyMCModel
    from bambi.backend.utils import get_distribution_from_prior

    from mapfit.formula.families import INVERSE_LINKS  # only now, since every fit imports this module

    declared = _copy(original)
    declared.center_predictors = False
    declared.potentials = None
    centred = []
    for component in declared.conditional_parameters.values():
        if original.center_predictors and component.intercept_term and component.common_terms:
            centred.append((component, component.intercept_term.prior))
            component.intercept_term.prior = Prior("Flat")

    backend = PyMCModel()
    # Bambi's own inverse links are clipped near 0 and 1, which would hide separation.
    backend.INVLINKS = PyMCModel.INVLINKS | INVERSE_LINKS
    # Bambi's model nests in the enclosing one, which must not be the user's.
    with pm.Model(model=None) as model:
        backend.build(declared)
        as_bambi_has_them = dict(model.named_vars)
        for component, prior in centred:
            name = component.intercept_term.alias or component.intercept_term.name
            as_bambi_has_them[name] = model[name] + _mean_effect(component, model, model[name].ndim)
            if prior.name != "Flat":
                distribution = get_distribution_from_prior(prior).dist(**prior.args)
                pm.Potential(f"{name}_prior", pm.logp(distribution, as_bambi_has_them[name]).sum())
        for k, (names, potential) in enumerate(original.potentials or ()):
            arguments = [as_bambi_has_them[name] for name in names_of(names)]
            pm.Potential(f"pot_{k}", potential(*arguments))
    return model, tuple(potential.name for potential in model.potentials)


def in_kept_rows(model: Any, values: Any) -> Any:
    """A column by name, or a value for each row of a Bambi model's frame, in the rows that ``dropna=True`` keeps."""
    if isinstance(values, str):
        values = column(model.data, values)
    if np.shape(values) != (len(model.data),):
        return values
    used = model.conditional_parameters[model.family.likelihood.parent].design.data.columns
    return pd.Series(values)[model.data[used].notna().all(axis=1).to_numpy()]


def _copy(original: Any) -> Any:
    """A copy as deep as building reaches. The formula's environment, which holds modules, is shared."""
    declared = copy.copy(original)
    declared._components = {name: copy.copy(part) for name, part in original._components.items()}
    for component in declared.conditional_parameters.values():
        component.terms = {name: copy.copy(term) for name, term in component.terms.items()}
        for term in component.common_terms.values():
            term.prior = copy.deepcopy(term.prior)
    return declared


def _mean_effect(component: Any, model: pm.Model, response_ndim: int) -> Any:
    """What the common terms add to the linear predictor at the predictors' means."""
    total = 0
    for term in component.common_terms.values():
        coefficients = pt.atleast_Nd(model[term.alias or term.name], n=1 + response_ndim)
        total += np.atleast_1d(term.data.mean(axis=0)) @ coefficients
    return total
