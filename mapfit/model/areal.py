"""The normalising constants of `pm.CAR` and `pm.ICAR`, which PyMC leaves out and a likelihood needs."""

from collections.abc import Mapping

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy import sparse
from scipy.sparse import csgraph, linalg

from mapfit.compat.pymc import partly_observed_parts
from mapfit.graph.rewrite import copy_graph


@pytensor.wrap_py(itypes=[pt.bmatrix], otypes=[pt.dvector])
def _rank_and_log_determinant(adjacency: np.ndarray) -> np.ndarray:
    """The rank of the graph's Laplacian, and the log of the product of its nonzero eigenvalues.

    By Kirchhoff's theorem, each connected part gives its size times the determinant that is left without one area.
    """
    edges = sparse.tril(sparse.csr_array(adjacency), -1).astype(float)
    parts = csgraph.connected_components(edges, directed=False)[1]
    _, firsts, sizes = np.unique(parts, return_index=True, return_counts=True)
    kept = np.delete(np.arange(len(parts)), firsts)
    laplacian = sparse.csc_array(csgraph.laplacian(edges + edges.T))[kept][:, kept]
    pivots = linalg.splu(laplacian).U.diagonal() if len(kept) else np.ones(0)
    return np.array([len(kept), np.log(sizes).sum() + np.log(np.abs(pivots)).sum()])


def missing_log_normaliser(rv: Variable, values: Mapping[Variable, Variable]) -> Variable | None:
    """What to add to PyMC's log density of `rv`, in terms of the variables' `values`. Most lack nothing."""
    parts = partly_observed_parts(rv)
    if parts is not None and rv.index == 0:  # the observed part has the density of the whole
        rv = parts[0]
    op = rv.owner.op
    if isinstance(op, pm.ICAR):
        adjacency, sigma, _ = copy_graph(op.dist_params(rv.owner), values)
        return _icar_log_normaliser(adjacency, sigma)
    if isinstance(op, pm.CAR):
        return _car_log_normaliser(copy_graph(op.dist_params(rv.owner), values)[1])
    return None


def _car_log_normaliser(adjacency: Variable) -> Variable:
    """(log det D - n log 2 pi) / 2, for the numbers of neighbours D. PyMC has the rest of det(tau (D - alpha W))."""
    return pt.log(adjacency.sum(axis=adjacency.ndim - 1) / (2 * np.pi)).sum() / 2


def _icar_log_normaliser(adjacency: Variable, sigma: Variable) -> Variable:
    """What PyMC's log density lacks, for n areas whose Laplacian L has rank r (Rue and Held 2005, section 3.2):

        (log pdet L - r log(2 pi sigma^2)) / 2 + log(n) / 2

    The last term is there because PyMC puts a density on the sum, which is sqrt(n) times a coordinate of unit length.
    """
    areas = pt.shape(adjacency)[-1]
    constants = _rank_and_log_determinant(pt.eq(adjacency, 1).astype("int8").reshape((areas, areas)))
    rank, log_determinant = constants[0], constants[1]
    return (log_determinant + pt.log(areas.astype("float64")) - rank * np.log(2 * np.pi)) / 2 - rank * pt.log(sigma)
