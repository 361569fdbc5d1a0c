"""What a regression model remembers of its formulas, so that it can read new data as it read the old."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mapfit import columns
from mapfit.columns import require
from mapfit.distributions.censoring import censoring_intervals, check_intervals
from mapfit.errors import ModelError
from mapfit.formula import supports
from mapfit.formula.expressions import ColumnExpression, Sample
from mapfit.formula.families import FAMILIES, Family
from mapfit.formula.frames import Reader
from mapfit.formula.groups import Grouping
from mapfit.formula.parse import ListedTerm, RightSide

MAIN = ""
RESPONSE = "response"

# The arguments that say how the response was observed, and so are not needed to predict it.
ABOUT_RESPONSE = ("event", "upper", "entry")
# The arguments in which a missing value means that there is no limit.
LIMITS = ("upper", "floor", "ceiling")


def suffixed(stem: str, parameter: str) -> str:
    """The name of a parameter's coefficients, matrix or dimension: `beta`, then `beta_sigma` and so on."""
    return f"{stem}_{parameter}" if parameter else stem


def tagged(parameter: str) -> str:
    """The name that the graph of one of the response's parameters carries, by which prediction finds it."""
    return f"{parameter} of the response"


@dataclass(frozen=True, eq=False)
class Encoded:
    """A DataFrame as the model's data.

    Attributes
    ----------
    arrays : dict
        The value of each `pm.Data` by name, for the complete rows.
    rows : numpy.ndarray
        The positions of those rows in the frame.
    frame : pandas.DataFrame
        The frame, safe from later changes to the user's.
    """

    arrays: dict[str, np.ndarray]
    rows: np.ndarray
    frame: pd.DataFrame

    @property
    def left_out(self) -> int:
        """How many rows were incomplete."""
        return len(self.frame) - len(self.rows)

    def _whole(self, keyword: str, values: Any) -> pd.Series:
        """An argument for every row, from a column's name or the values. No complete row may lack one."""
        whole = columns.column(self.frame, values) if isinstance(values, str) else aligned(values, self.frame, keyword)
        whole = columns.cleaned(whole)
        series = whole.iloc[self.rows]
        rule = "every row that is used needs a value. Fill it in or leave the row out."
        require(series.notna().to_numpy(), _argument_name(keyword, values), series, rule, self.rows)
        return whole

    def series(self, keyword: str, values: Any) -> pd.Series:
        """An argument for the complete rows, from a column's name or a value for every row."""
        return columns.cleaned(self._whole(keyword, values).iloc[self.rows])

    def labels(self, keyword: str, values: Any) -> np.ndarray:
        """A copy of `cluster` or `strata`, for every row of the frame, complete or not."""
        return np.array(self._whole(keyword, values))

    def weights(self, keyword: str, values: Any) -> np.ndarray:
        """`weights` or `sampling_weights` as numbers, for the complete rows."""
        name = _argument_name(keyword, values)
        weights = columns.as_numbers(self.series(keyword, values), name)
        require(np.isfinite(weights) & (weights >= 0), name, weights, "a weight is from 0 up.", self.rows)
        return weights


def _argument_name(keyword: str, values: Any) -> str:
    return f"`{keyword}` ({values})" if isinstance(values, str) else f"`{keyword}`"


def aligned(values: Any, frame: pd.DataFrame, keyword: str) -> pd.Series:
    """One value for each row of the frame. A Series in another order is matched by its index."""
    if np.ndim(values) != 1 or len(values) != len(frame):
        raise ModelError(
            f"`{keyword}` has shape {np.shape(values)}, but the data has {len(frame)} rows. Give one value "
            "for each, incomplete rows included, or the name of a column."
        )
    if isinstance(values, pd.Series) and values.index.is_unique and frame.index.is_unique:
        order = values.index.get_indexer(frame.index)
        values = values.iloc[order] if (order >= 0).all() else values
    return pd.Series(values).reset_index(drop=True)


@dataclass(frozen=True, eq=False)
class Specification:
    """A regression's formulas, with the centring, knots and levels that they learnt from its data.

    Attributes
    ----------
    formula, family, link : str
        As given to `regression`, with the default link filled in.
    response : ColumnExpression
        The left side of the formula.
    designs : mapping
        The right side for each parameter that has a formula. The main one has the key "".
    arguments : mapping
        The offset, exposure, trials, event flags, interval ends, entries and censoring limits that were given.
    groupings : tuple
        The random terms of all the formulas, by grouping factor.
    levels : tuple
        The response's levels in the order of their codes, if it has levels.
    data : Encoded
        The data that the model was built on.
    row_columns : mapping
        The columns that a fit's weights, clusters and strata named, which a refit reads again.
    """

    formula: str
    family: str
    link: str
    response: ColumnExpression
    designs: Mapping[str, RightSide]
    arguments: Mapping[str, ColumnExpression]
    reader: Reader
    groupings: tuple[Grouping, ...] = ()
    levels: supports.Levels = ()
    data: Encoded = None  # type: ignore[assignment]
    row_columns: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)

    @property
    def definition(self) -> Family:
        """The family, as `FAMILIES` has it."""
        return FAMILIES[self.family]

    @property
    def is_censored(self) -> bool:
        """Whether the response is censored in any way, or enters late."""
        return any(key in self.arguments for key in (*ABOUT_RESPONSE, "floor", "ceiling"))

    @property
    def event_level(self) -> Any:
        """The level of a two-level response whose probability is modelled, or None."""
        is_binary = self.definition.support is supports.BINARY or self.definition.has_trials
        return self.levels[1] if self.levels and is_binary else None

    @property
    def _first_column(self) -> int:
        """Cutpoints take the place of the intercept, which is the first column of a design matrix."""
        return 1 if self.definition.has_cutpoints else 0

    @property
    def coefficients(self) -> list[str]:
        """The variable that holds the coefficients of each of `designs`."""
        return [suffixed("beta", parameter) for parameter in self.designs]

    def labels(self, parameter: str) -> tuple[str, ...]:
        """The labels of a parameter's coefficients."""
        return self.designs[parameter].labels[self._first_column :]

    def terms(self, parameter: str) -> list[ListedTerm]:
        """The fixed terms of a parameter's formula, other than the intercept."""
        return self.designs[parameter].listed_terms(self._first_column)

    def offsets(self, parameter: str) -> list[ColumnExpression]:
        """All that is added to a parameter's linear predictor with no coefficient. An exposure's logarithm is."""
        given = [self.arguments[key] for key in ("offset", "exposure") if key in self.arguments and parameter == MAIN]
        return [*self.designs[parameter].offsets, *given]

    @property
    def predictors(self) -> list[ColumnExpression]:
        """The factors of every formula's terms, with the offsets and the slopes of random terms, but not the groups."""
        designs = [*self.designs.values(), *(term.design for x in self.groupings for term in x.terms)]
        return [expression for design in designs for expression in design.expressions()]

    @property
    def group_factors(self) -> list[ColumnExpression]:
        """What stands after the bar in any random term."""
        return [factor for grouping in self.groupings for factor in grouping.factors]

    @property
    def group_coords(self) -> dict[str, tuple[Any, ...]]:
        """The labels of the groups, by the model's dim for them."""
        return {grouping.name("group"): tuple(grouping.groups.labels) for grouping in self.groupings}

    def notes(self) -> list[str]:
        """What a reader of the coefficients needs to know, as sentences."""
        notes = [f"{self.formula.strip()}: {self.family} family, {self.link} link."]
        if self.event_level is not None:
            notes.append(f"The event is {self.response.text} = {self.event_level!r}.")
        if self.definition.has_equation_per_level:
            notes.append(f"The reference level is {self.response.text} = {self.levels[0]!r}.")
        left_out = self.data.left_out
        if left_out:
            notes.append(f"{left_out:,} of {len(self.data.frame):,} rows were left out for a missing value.")
        return notes

    def encode(self, data: Any, response: bool = True, groups: bool = True) -> Encoded:
        """A DataFrame as values for the model's data. Without `response`, only what prediction needs.

        Without `groups` the grouping factors are not read, and every row is in one new group.
        """
        return self._read(columns.as_frame(data), response, groups).data

    @cached_property
    def fitted_frame(self) -> pd.DataFrame:
        """The clean columns, in the rows that the model was built on."""
        return self._complete_rows(self.data.frame, self.arguments, response=True)[0]

    @cached_property
    def _samples(self) -> list[tuple[ColumnExpression, Sample]]:
        """Each piece of code that a prediction runs, with some of its fitted values."""
        expressions = self.predictors
        expressions += [e for key, e in self.arguments.items() if key not in ABOUT_RESPONSE]
        return [(e, e.sample(self.fitted_frame, self.reader.context)) for e in expressions if e.is_code]

    def _check_new_rows(self, frame: pd.DataFrame) -> None:
        for expression, sample in self._samples:
            read = self.reader.needs([expression])
            if not frame[read].equals(self.fitted_frame[read]):
                expression.check_new_rows(sample, frame, self.reader.context)

    def remembering(self, **arguments: Any) -> "Specification":
        """This specification with those of the arguments that are the name of a column, or of one or two in a list."""
        named: dict[str, str | tuple[str, ...]] = {}
        for key, x in arguments.items():
            if isinstance(x, str):
                named[key] = x
            elif isinstance(x, list | tuple) and len(x) <= 2 and all(isinstance(name, str) for name in x):
                named[key] = tuple(x)
        return replace(self, row_columns=named)

    def on(self, data: Any) -> "Specification":
        """This specification with other data, and with whatever it had yet to learn taken from them."""
        return self._read(columns.as_frame(data), response=True)

    def _complete_rows(
        self, source: pd.DataFrame, arguments: Mapping[str, ColumnExpression], response: bool, groups: bool = True
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """The columns that are read, in the rows that have every value they need, and the positions of those rows."""
        needed = self.predictors + self.group_factors if groups else self.predictors
        needed += [e for key, e in arguments.items() if key not in LIMITS]
        limits = [e for key, e in arguments.items() if key in LIMITS]
        if "upper" in arguments:
            # A gap in one end of an interval means that it is open there. Such a row is censored, not incomplete.
            limits.append(self.response)
        elif response:
            needed.append(self.response)
        read = self.reader.read(source, [*limits, *needed])
        optional = set(read) - set(self.reader.needs(needed))
        also = {}
        if "upper" in arguments:
            ends = self.reader.needs([self.response, arguments["upper"]])
            also["both ends"] = pd.concat([read[name] for name in ends], axis=1).notna().any(axis=1).to_numpy()
        return self.reader.complete(read, len(source), optional, also)

    def _read(self, source: pd.DataFrame, response: bool, groups: bool = True) -> "Specification":
        arguments = {k: e for k, e in self.arguments.items() if response or k not in ABOUT_RESPONSE}
        source = source.copy()  # before any column is read, since code may keep a part of one
        frame, rows = self._complete_rows(source, arguments, response, groups)
        if not response:
            self._check_new_rows(frame)

        def evaluate(expression: ColumnExpression) -> pd.Series:
            return expression.evaluate(frame, self.reader.context, rows)

        given = {key: _argument(key, expression, evaluate(expression)) for key, expression in arguments.items()}
        arrays = {key: values for key, values in given.items() if key in ("trials", "floor", "ceiling", "entry")}
        designs = {}
        for parameter, design in self.designs.items():
            designs[parameter], matrix = design.matrix(frame, self.reader.context, rows)
            arrays[suffixed("X", parameter)] = np.ascontiguousarray(matrix[:, self._first_column :])
            offsets = [_argument("offset", e, evaluate(e)) for e in design.offsets]
            if parameter == MAIN:
                offsets += [given[key] for key in ("offset", "exposure") if key in given]
            if offsets:
                arrays[suffixed("offset", parameter)] = np.sum(offsets, axis=0)
        groupings = []
        for grouping in self.groupings:
            learnt, arrays[grouping.name("Z")] = grouping.with_matrix(frame, self.reader.context, rows)
            if groups:
                learnt, index = learnt.with_index(frame, self.reader.context, rows, learn=response)
            else:
                index = np.full(len(rows), len(grouping.groups.codes))
            arrays[grouping.name("index")] = index
            groupings.append(learnt)

        levels = self.levels
        if response:
            values = columns.cleaned(evaluate(self.response))
            name = f"The response {self.response.text!r}"
            levels = levels if self.data else self.definition.support.levels(values, name)
            arrays |= self._observations(supports.as_codes(values, name, levels), name, given, rows)
        elif any(key in self.arguments for key in ABOUT_RESPONSE):
            unseen = [name for name in ("window_start", "window_end") if name in self.data.arrays]
            arrays |= {name: np.full(len(rows), np.inf) for name in unseen}
            if "entry" in self.arguments:
                arrays["entry"] = np.zeros(len(rows))
        data = Encoded(arrays, rows, source)
        return replace(self, designs=designs, groupings=tuple(groupings), levels=levels, data=data)

    def _observations(
        self, y: np.ndarray, name: str, given: Mapping[str, np.ndarray], rows: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The checked response, with its censoring intervals."""
        support = self.definition.support
        event = given.get("event")
        upper = given.get("upper")
        rule = f"the {self.family} family needs {support.rule}."
        start, end, uninformative = None, None, False
        if upper is not None:
            check_intervals(f"`upper` ({self.arguments['upper'].text})", y, event, upper, rows)
            open_below = (np.isnan(y) | (y == support.lowest)) & np.isfinite(upper)
            start, end = censoring_intervals(np.where(open_below, given.get("entry", -np.inf), y), event, upper)
            y = np.where(open_below, given.get("entry", upper), y)  # the value that stands for such an interval
        elif event is not None:
            start, end = censoring_intervals(y, event, None, given.get("entry"))
        if start is not None:
            uninformative = (y == support.lowest) & (y == start)
        require(np.isfinite(y) & (support.holds(y) | uninformative), name, y, rule, rows)
        if "entry" in given:
            is_exact = True if start is None else y != start
            rule = "a time cannot come before its `entry`, and an event must come after it."
            require(np.where(is_exact, y > given["entry"], y >= given["entry"]), name, y, rule, rows)
        if "trials" in given:
            rule = "it cannot exceed the number of trials, which is given by `trials=` and is 1 by default."
            require(y <= given["trials"], name, y, rule, rows)
        for key, outside in (("floor", np.less), ("ceiling", np.greater)):
            if key in given:
                rule = "it lies beyond its limit in `censored`. A censored value is recorded as the limit."
                require(~outside(y, given[key]), name, y, rule, rows)
        arrays = {RESPONSE: y, "window_start": start, "window_end": end}
        return {key: values for key, values in arrays.items() if values is not None}


def _argument(key: str, expression: ColumnExpression, series: pd.Series) -> np.ndarray:
    """The checked values of an argument such as `exposure`, on the scale on which the model uses them."""
    name = f"`{'censored' if key in ('floor', 'ceiling') else key}` ({expression.text})"
    rows = series.index
    values = columns.as_flags(series, name) if key == "event" else columns.as_numbers(series, name)
    if key in ("floor", "ceiling"):
        return np.where(np.isnan(values), -np.inf if key == "floor" else np.inf, values)
    if key != "upper":
        require(np.isfinite(values), name, values, "it must be finite.", rows)
    if key == "entry":
        require(values >= 0, name, values, "it must not be negative.", rows)
    if key == "trials":
        require(supports.COUNT.holds(values), name, values, f"it must be {supports.COUNT.rule}.", rows)
    if key == "exposure":
        require(values > 0, name, values, "it must be above 0. Leave out rows that were not at risk.", rows)
        return np.log(values)
    return values
