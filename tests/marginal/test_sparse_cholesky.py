"""The sparse factor against NumPy's dense algebra."""

import numpy as np
import pytest
from scipy import sparse

from mapfit.numerics import elimination, sparse_cholesky
from mapfit.numerics.sparse_cholesky import Pattern

N = 600
rng = np.random.default_rng(0)
i = np.arange(N)
EDGES = {
    "diagonal": (i[:0], i[:0]),
    "chain": (i[1:], i[:-1]),
    "blocks": (np.r_[i, i], np.r_[i // 3 * 3, i // 3 * 3 + 1]),
    "nested": (i[50:], i[50:] % 50),
    "crossed": (rng.integers(100, N, 3000), rng.integers(100, size=3000)),
    "grid": (np.r_[i[1:], i[20:]], np.r_[i[:-1], i[:-20]]),
    "interleaved chains": (i[7:], i[:-7]),
    "ring": (i, (i + 1) % N),
}
# Each again with a border: three columns that are linked with half of the others, or all.
for name, (rows, columns) in list(EDGES.items()):
    linked = np.r_[i[3:], i[3::2], i[4::2]]
    border = np.repeat([0, 1, 2], [len(i[3:]), len(i[3::2]), len(i[4::2])])
    EDGES[f"{name} with a border"] = np.r_[rows, linked], np.r_[columns, border]


def laplacian(name):
    rows, columns = EDGES[name]
    links = sparse.coo_array((np.random.default_rng(1).uniform(1, 2, len(rows)), (rows, columns)), (N, N)).toarray()
    return np.diag((links + links.T).sum(axis=0)) - links - links.T


def factorised(matrix, **keywords):
    rows, columns = np.nonzero(matrix)
    pattern = Pattern(N, rows, columns, **keywords)
    entries = np.zeros(pattern.n_entries)
    entries[pattern.find(rows, columns)] = matrix[rows, columns]
    return pattern.factor(entries)


def check(factor, matrix):
    inverse = np.linalg.inv(matrix)
    right = np.random.default_rng(2).normal(size=(N, 2))
    assert factor.log_determinant == pytest.approx(np.linalg.slogdet(matrix)[1], abs=1e-9)
    np.testing.assert_allclose(factor.solve(right), inverse @ right, atol=1e-8)
    np.testing.assert_allclose(factor.solve(right[:, 0]), inverse @ right[:, 0], atol=1e-8)
    rows, columns = np.r_[i, i[1:], i[:5]], np.r_[i, i[:-1], i[-5:]]
    np.testing.assert_allclose(factor.inverse_at(rows, columns), inverse[rows, columns], atol=1e-9)


@pytest.mark.parametrize("name", EDGES)
def test_factor_solve_and_inverse(name, monkeypatch):
    monkeypatch.setattr(sparse_cholesky, "MOST_PAIRS", 5000)
    matrix = laplacian(name) + np.diag(np.linspace(0.1, 1, N))
    factor = factorised(matrix)
    assert factor.pattern.corner > N / 2
    assert factor.pattern.n_border == 3 * ("border" in name)
    assert len(factor.steps) == 1 or "chain" not in name
    np.testing.assert_allclose(factor.inverse, np.linalg.inv(matrix)[factor.pattern.positions], atol=1e-9)
    check(factor, matrix)
    np.testing.assert_allclose((factor.root @ factor.root.T).toarray(), matrix, atol=1e-11)
    check(factorised(matrix, dense=i[::7]), matrix)
    assert factorised(matrix - np.eye(N)) is None


@pytest.mark.parametrize("name", ["chain", "grid", "nested with a border"])
def test_sums_complete_a_singular_matrix(name):
    sums = np.array([np.ones(N), np.linspace(-1, 2, N)])
    precisions = np.array([3.0, 0.5])
    extended = np.zeros((N + 2, N + 2))
    extended[:N, :N] = laplacian(name)
    extended[N:, N:] = np.diag(precisions)
    check(factorised(extended, sums=sums), laplacian(name) + sums.T * precisions @ sums)


def test_a_large_fill_is_refused(monkeypatch):
    monkeypatch.setattr(elimination, "LARGEST_CORNER", 50)
    with pytest.raises(elimination.TooDense):
        Pattern(N, *EDGES["crossed"])
