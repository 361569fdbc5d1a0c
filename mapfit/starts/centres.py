"""Starts for several quadratic forms of the same vectors, each around its own centre, as in a multivariate mixture.

A survey draws each coordinate by itself, and in several dimensions seldom puts a centre among the data. So the centres
are also put at those of the vectors' clusters.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import scipy

from mapfit.hessian.covariance_stages import centred_vectors
from mapfit.hessian.density import traced_terms
from mapfit.hessian.objective import TransformedDensity

# The vectors are clustered this many times in a round of the search, and the best few of the results are run from.
CLUSTERINGS = 10
TRIALS = 3
# So many vectors show the clusters.
MOST_VECTORS = 2_048
# Clusterings whose mean distances differ by less than this share differ in a few vectors only.
SAME_CLUSTERING = 1e-3


def clustered_starts(objective: TransformedDensity, x: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """`x` with the centres at the results of k-means, the tightest first. There are none without such centres."""
    transform = objective.transform
    for term in traced_terms(objective.density.likelihood):
        for vectors, columns in centred_vectors(term.function):
            for centres in _clusterings(vectors, len(columns), random):
                theta = transform.backward(x).copy()
                theta[columns] = centres
                start = transform.forward(theta)
                if np.isfinite(start).all():
                    yield start


def _clusterings(vectors: np.ndarray, count: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """The centres (count, k) of the best distinct clusterings, in order of their first coordinate."""
    vectors = random.permutation(vectors[np.isfinite(vectors).all(axis=1)])[:MOST_VECTORS]
    if len(np.unique(vectors, axis=0)) <= count:
        return
    middle, spread = vectors.mean(axis=0), vectors.std(axis=0)
    standard = (vectors - middle) / np.where(spread > 0, spread, 1.0)
    found = []
    for _ in range(CLUSTERINGS):
        with suppress(scipy.cluster.vq.ClusterError):
            centres, _ = scipy.cluster.vq.kmeans2(
                standard, count, minit="++", missing="raise", check_finite=False, rng=random
            )
            found.append((scipy.cluster.vq.vq(standard, centres, check_finite=False)[1].mean(), centres))
    found.sort(key=lambda pair: pair[0])
    distances = np.array([distance for distance, _ in found])
    for i in np.flatnonzero(np.diff(distances, prepend=-np.inf) > SAME_CLUSTERING * distances)[:TRIALS]:
        centres = found[i][1]
        yield middle + spread * centres[np.argsort(centres[:, 0])]
