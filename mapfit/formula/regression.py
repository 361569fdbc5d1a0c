"""A regression model in one line."""

import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import pandas as pd
import pymc as pm

from mapfit import columns
from mapfit.errors import ModelError, listing
from mapfit.formula import supports
from mapfit.formula.assembly import assemble
from mapfit.formula.expressions import ColumnExpression
from mapfit.formula.families import FAMILIES, Family, family_key
from mapfit.formula.frames import reader_for
from mapfit.formula.groups import groupings_of
from mapfit.formula.parse import Parsed, RightSide, parse
from mapfit.formula.specification import MAIN, Specification, aligned

CONTINUOUS = (supports.REAL, supports.POSITIVE, supports.PROPORTION)


def regression(
    formula: str,
    data: Any,
    family: str = "normal",
    *,
    link: str | None = None,
    offset: Any = None,
    exposure: Any = None,
    trials: Any = None,
    event: Any = None,
    upper: Any = None,
    entry: Any = None,
    censored: tuple[Any, Any] | None = None,
    priors: Mapping[str, Any] | None = None,
    **formulas: str,
) -> pm.Model:
    """Build the PyMC model of a regression, for `mapfit.fit` or `pm.sample`.

    Parameters
    ----------
    formula : str
        Such as ``"y ~ x + C(group)"``, in formulaic's syntax. Its coefficients are ``beta[x]`` and so on.
        Random terms are lme4's: ``(1 | g)``, ``(x | g)``, ``(x || g)`` and ``(1 | a / b)``. They add standard
        deviations such as ``sd_g[x]``, correlations such as ``corr_g[Intercept, x]``, and the effects ``u_g``.
    data : pandas.DataFrame
        Rows with a missing value in a column that the model uses are left out and counted.
    family : str
        One of normal, studentt, lognormal, gamma, beta, weibull, exponential, loglogistic, gumbel, gev, bernoulli,
        binomial, poisson, negativebinomial, zeroinflatedpoisson, zeroinflatednegativebinomial, zeroinflatedbinomial,
        hurdlepoisson, hurdlenegativebinomial, hurdlegamma, hurdlelognormal, ordered and categorical.
    link : str, optional
        Such as ``"probit"`` or ``"cloglog"``, in place of the family's usual one.
    offset, exposure : str, number or array_like, optional
        Added to the linear predictor: the offset as it is, and the exposure as its logarithm. A string is
        a column's name or an expression of columns, here and in the next five.
    trials : str, number or array_like, optional
        The number of trials of a binomial response. The default is 1.
    event : str or array_like, optional
        For right censoring: 1 where the response is exact, and 0 where the true value is larger.
    upper : str or array_like, optional
        For interval censoring: the true value is above the response and at most `upper`. A missing end
        is open, and equal ends are an exact value.
    entry : str, number or array_like, optional
        For late entry: the time at which each row came under observation, and so is known to have outlasted.
    censored : tuple, optional
        Lower and upper limits at which the response is clipped, as in ``(0, None)`` for a Tobit model.
    priors : dict, optional
        Distributions in place of the flat priors, by variable: ``{"beta": pm.Normal.dist(0, 10)}``.
    **formulas : str
        A formula for any other parameter of the family, such as ``sigma="~ x"``. Its coefficients are
        ``beta_sigma[x]`` and so on, and a random term in it has ``sd_sigma_g``.

    Returns
    -------
    pymc.Model

    Examples
    --------
    >>> data = {"dose": [1, 2, 3, 4], "cured": ["no", "yes", "no", "yes"]}
    >>> model = regression("cured ~ dose", data, "bernoulli")
    >>> model.coords["term"], model.specification.event_level
    (('Intercept', 'dose'), 'yes')
    """
    frame, family = columns.as_frame(data), family_key(family)
    definition = FAMILIES[family]
    link = definition.links[0] if link is None else link
    if link not in definition.links:
        raise ModelError(f"The {family} family has no link {link!r}. It has {listing(definition.links)}.")
    if censored is not None and not (isinstance(censored, tuple | list) and len(censored) == 2):
        raise ModelError(
            "`censored` is a pair of limits, such as (0, None). For a column that flags censored rows, use "
            "`event`, with 1 where the response is exact."
        )
    floor, ceiling = censored or (None, None)
    if definition.has_trials and trials is None:
        trials = 1
    given = {"offset": offset, "exposure": exposure, "event": event, "upper": upper, "entry": entry}
    given |= {"trials": trials, "floor": floor, "ceiling": ceiling}
    given = {key: value for key, value in given.items() if value is not None}

    names = [str(label) for label in frame.columns]
    main = parse(formula, names, intercept=definition.has_cutpoints)
    response, design, random = main
    if response is None:
        raise ModelError(f"The formula {formula!r} has no response. Write it as 'y ~ x'.")
    _check_arguments(family, link, given, design)
    arguments = {}
    for key, value in given.items():
        frame, arguments[key] = _as_expression(key, value, frame)
    formulas = {key: text for key, text in formulas.items() if text is not None}
    for key, text in formulas.items():
        random += _other_formula(family, key, text, names).random
    groups = [factor for term in random for factor in term.factors]
    taken = {name for e in (response, *arguments.values(), *groups) for name in e.names().columns + e.names().values}
    others = [name for name in names if name not in taken]
    # Again, so that "y ~ ." leaves out the columns that have another role.
    parsed = {MAIN: parse(formula, others, intercept=definition.has_cutpoints) if "." in formula else main}
    parsed |= {key: _other_formula(family, key, text, others) for key, text in formulas.items()}
    designs = {key: parts.fixed for key, parts in parsed.items()}
    groupings = groupings_of({key: parts.random for key, parts in parsed.items()})

    caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
    right_sides = [*designs.values(), *(term.design for grouping in groupings for term in grouping.terms)]
    predictors = [expression for design in right_sides for expression in design.expressions()]
    scope = {**caller.f_globals, **caller.f_locals}
    reader = reader_for(frame, predictors, [response, *arguments.values()], groups, scope)
    specification = Specification(formula, family, link, response, designs, arguments, reader, groupings)
    return assemble(specification.on(frame), priors or {})


def _check_arguments(family: str, link: str, given: Mapping[str, Any], design: RightSide) -> None:
    definition: Family = FAMILIES[family]
    has_interval, has_limit = "event" in given or "upper" in given, "floor" in given or "ceiling" in given
    if "trials" in given and not definition.has_trials:
        raise ModelError(f"`trials` is for the binomial families, and the family is {family}.")
    if "exposure" in given and link != "log":
        raise ModelError(f"`exposure` needs a log link, and the link is {link}. Use `offset` instead.")
    if definition.has_equation_per_level and ("offset" in given or design.offsets or not len(design.terms.formula)):
        raise ModelError("The categorical family needs at least one term, and takes no offset.")
    if has_interval and has_limit:
        raise ModelError("Describe the censoring either by `event` and `upper`, or by `censored`.")
    if has_interval and definition.support not in CONTINUOUS:
        raise ModelError(
            f"`event` and `upper` are for a continuous response, and the family is {family}. For counts "
            "that are capped, give the caps as censored=(None, caps)."
        )
    if "entry" in given and (definition.support is not supports.POSITIVE or has_limit):
        times = listing(name for name, other in FAMILIES.items() if other.support is supports.POSITIVE)
        raise ModelError(f"`entry` is for times, in the families {times}, with any censoring in `event` or `upper`.")
    if has_limit and definition.support in (supports.BINARY, supports.ORDERED, supports.UNORDERED):
        raise ModelError(f"A response of the {family} family cannot be censored.")


def _as_expression(key: str, value: Any, frame: pd.DataFrame) -> tuple[pd.DataFrame, ColumnExpression]:
    """An argument as an expression of columns. An array becomes a column named after its keyword."""
    if isinstance(value, str):
        return frame, ColumnExpression(value, is_code=columns.find(frame, value) is None)
    if isinstance(value, numbers.Real):
        return frame, ColumnExpression(repr(float(value)).replace("inf", "np.inf").replace("nan", "np.nan"), True)
    values, name = aligned(value, frame, key), key
    present = columns.find(frame, name)
    while present is not None and not present.equals(values):
        name += "_"
        present = columns.find(frame, name)
    return frame.assign(**{name: values.array}), ColumnExpression(name)


def _other_formula(family: str, parameter: str, text: Any, names: list[str]) -> Parsed:
    if parameter in ("weights", "sampling_weights", "cluster", "strata"):
        raise ModelError(f"`{parameter}` belongs to the fit: mapfit.fit(model, {parameter}='column').")
    if parameter not in FAMILIES[family].others:
        others = listing(FAMILIES[family].others) or "none"
        raise ModelError(
            f"{parameter!r} is not an argument of `regression` or a parameter of the {family} family, whose "
            f"other parameters are: {others}."
        )
    parsed = parse(text, names)
    if parsed.response is not None and parsed.response.text != parameter:
        raise ModelError(f"The formula for {parameter} has no left side: write {parameter}='~ x'.")
    return parsed
