"""Which covariance an estimate has: the model's own, or a sandwich that allows for some dependence among the rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class CovarianceKind:
    """What the standard errors assume.

    Attributes
    ----------
    cov_type
        ``"observed"``, ``"robust"``, ``"cluster"``, ``"hac"`` or ``"survey"``.
    clusters
        For each way of clustering, each row's group: counted from 0, and -1 in a row that is left out. A survey has
        one way, its sampled units, which are numbered stratum by stratum.
    stratum_sizes
        For a survey, the number of units in each stratum. It counts those that have no row in the fit.
    lags
        The last lag that has a weight in Newey-West errors.
    options
        The keywords of `fit` that gave all this, with labels in place of columns' names, for a refit to the same rows.
    """

    cov_type: str = "observed"
    clusters: tuple[np.ndarray, ...] = ()
    stratum_sizes: np.ndarray | None = None
    lags: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def most_directions(self) -> float:
        """The highest rank that so many clusters can give a sandwich, since their scores add up to zero."""
        if self.stratum_sizes is not None:
            n_present = int(np.count_nonzero(np.bincount(self.clusters[0] + 1)[1:]))
            return min(int((self.stratum_sizes - 1).sum()), n_present - 1)
        return min((codes.max() for codes in self.clusters), default=np.inf)

    @property
    def description(self) -> str:
        """A sandwich in a few words, for the summary."""
        if self.stratum_sizes is not None:
            units = "rows" if self.options.get("cluster") is None else "clusters"
            strata = f" in {len(self.stratum_sizes):,} strata" if len(self.stratum_sizes) > 1 else ""
            return f"by the survey's design, from {self.stratum_sizes.sum():,} {units}{strata}"
        if self.cov_type == "hac":
            return f"Newey-West, to lag {self.lags:,}"
        if self.clusters:
            ways = " two ways" if len(self.clusters) > 1 else ""
            counts = " and ".join(f"{codes.max() + 1:,}" for codes in self.clusters)
            return f"clustered{ways}, in {counts} clusters"
        return "robust (HC0)"


OBSERVED = CovarianceKind()
ROBUST = CovarianceKind("robust")
