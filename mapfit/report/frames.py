"""An estimate's arrays under their labels. Each function returns a copy."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from mapfit import predict
from mapfit.errors import unknown_name
from mapfit.estimate.estimate import Estimate
from mapfit.formula import wording
from mapfit.hessian.information import information
from mapfit.inference.by_row import row_scores, row_values
from mapfit.inference.satterthwaite import degrees_of_freedom
from mapfit.inference.unrestricted import refuse_restricted
from mapfit.inference.wald import estimates_table, zero_is_testable
from mapfit.target import Target


@dataclass(frozen=True, eq=False)
class Optimizer:
    """How the maximum was reached.

    Attributes
    ----------
    method : str
    iterations, evaluations : int
        Steps taken and evaluations of the objective, over all starts.
    gradient : pandas.Series
        The final gradient, in the unconstrained coordinate of each free parameter.
    path : pandas.DataFrame
        The points visited on the way to the estimate, on the declared scale.
    seconds : float
    """

    method: str
    iterations: int
    evaluations: int
    gradient: pd.Series = field(repr=False)
    path: pd.DataFrame = field(repr=False)
    seconds: float


@dataclass(frozen=True, eq=False)
class ParameterEstimates:
    """All that the table of p parameters is made from. Each field but `label` is an array (p,), stored by its name.

    `variable` names the variable of each. `testable` marks those that have a test of zero. `df` has the degrees of
    freedom, if the tests are Student's. `printed` has the names for a printed table, if they are not the labels, and
    `coefficient` marks the parameters that such a table exponentiates.
    """

    label: pd.Index
    variable: np.ndarray
    estimate: np.ndarray
    std_error: np.ndarray
    testable: np.ndarray
    fixed: np.ndarray
    df: np.ndarray | None = None
    printed: np.ndarray | None = None
    coefficient: np.ndarray | None = None

    @property
    def printed_names(self) -> dict[str, str]:
        """The name of each label in a printed table."""
        return dict(zip(self.label, self.label if self.printed is None else self.printed.tolist(), strict=True))

    @property
    def is_coefficient(self) -> np.ndarray:
        """Which parameters are a formula's coefficients, or in another model may be any real number."""
        return self.testable if self.coefficient is None else self.coefficient

    def table(self, alpha: float) -> pd.DataFrame:
        """The table of estimates, with Wald limits."""
        return estimates_table(self.label.view(), self.estimate, self.std_error, alpha, self.testable, None, self.df)

    def find(self, name: str, where: str) -> np.ndarray:
        """The positions of a variable or a label. `where` says, for the error, who asked."""
        for names in (self.variable, self.label):
            positions = np.flatnonzero(names == name)
            if len(positions):
                return positions
        raise unknown_name(name, dict.fromkeys([*self.variable.tolist(), *self.label]), where)


def _labels(fitted: Estimate) -> pd.Index:
    return fitted.target.problem.layout.index.view()  # a view, so that naming it names no other


def by_label(fitted: Estimate, values: np.ndarray, name: str) -> pd.Series:
    """A Series of `values`, which has one for each parameter."""
    return pd.Series(values, _labels(fitted), name=name, copy=True)


def parameter_estimates(fitted: Estimate) -> ParameterEstimates:
    """The parameters of an estimate."""
    target = fitted.target
    bounds, columns = target.full.bounds, target.problem.layout.columns
    variable = np.repeat(np.array(list(columns), str), [x.size for x in columns.values()])
    testable = zero_is_testable(target, bounds.lower, bounds.upper)
    df = degrees_of_freedom(fitted, fitted.cov_factor)
    if df is not None:
        df[~fitted.has_se] = np.nan
    labels, specification = _labels(fitted), target.problem.specification
    printed = None
    coefficient = bounds.unbounded
    if specification is not None:
        printed = np.array(
            [wording.label_in_words(specification, *pair) for pair in zip(variable, labels, strict=True)]
        )
        coefficient = np.isin(variable, specification.coefficients)
    return ParameterEstimates(
        labels, variable, fitted.theta, fitted.std_errors, testable, ~target.free, df, printed, coefficient
    )


def parameter_table(fitted: Estimate, alpha: float) -> pd.DataFrame:
    """The table of estimates for all the parameters, with Wald limits."""
    return parameter_estimates(fitted).table(alpha)


def covariance_frame(fitted: Estimate) -> pd.DataFrame:
    """The covariance of all the parameters."""
    return pd.DataFrame(fitted.covariance, _labels(fitted), _labels(fitted), copy=True)


@np.errstate(all="ignore")
def information_frame(fitted: Estimate) -> pd.DataFrame:
    """The observed information of the free parameters, at the estimate. For REML, the covariance's inverse."""
    restricted = fitted.restricted
    if restricted is not None:
        rest = information_frame(restricted.variances)
        labels = _labels(fitted)[fitted.target.integrated | _labels(fitted).isin(rest.index)]
        frame = rest.reindex(index=labels, columns=labels, fill_value=0.0)
        inverse = np.linalg.inv(restricted.cov_factor)
        coefficients = _labels(fitted)[restricted.positions]
        frame.loc[coefficients, coefficients] = inverse.T @ inverse
        return frame
    transform, x = fitted.target.transform_at(fitted.unconstrained)
    free, matrix = information(fitted.target.density, transform, fitted.theta, x)
    return pd.DataFrame(matrix, _labels(fitted)[free], _labels(fitted)[free])


@np.errstate(all="ignore")
def optimizer_of(fitted: Estimate) -> Optimizer:
    """The record of the search that found an estimate."""
    transform, _ = fitted.target.transform_at(fitted.unconstrained)
    gradient = pd.Series(fitted.gradient, _labels(fitted)[transform.owners], name="gradient", copy=True)
    path = pd.DataFrame(fitted.path, columns=_labels(fitted), copy=True)
    return Optimizer(fitted.method, fitted.iterations, fitted.evaluations, gradient, path, fitted.seconds)


def llf_by_row(fitted: Estimate) -> pd.Series:
    """The weighted log-likelihood of each row that has a response."""
    refuse_restricted(fitted.target, "llf_obs")
    values = row_values(fitted)
    return pd.Series(values[fitted.target.full.rows.used], _used_index(fitted.target), name="llf")


def scores_by_row(fitted: Estimate) -> pd.DataFrame:
    """The weighted score of each row that has a response, with a column for each parameter of the information."""
    refuse_restricted(fitted.target, "score_obs")
    free, scores = row_scores(fitted)
    return pd.DataFrame(scores[fitted.target.full.rows.used], _used_index(fitted.target), _labels(fitted)[free])


def _used_index(target: Target) -> pd.Index:
    rows = target.full.rows
    index = predict.predictive.fitted_index(target.problem, rows.total)
    if index is None:
        index = pd.RangeIndex(len(rows.used), name="row")
    return index[rows.used]
