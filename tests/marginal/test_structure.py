"""Series, fields and dense covariances, however they are written, against their normal marginal in dense algebra."""

import tracemalloc

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import sparse, special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import mapfit
from mapfit.marginal.covariance import CovarianceIntegrand
from mapfit.marginal.integrands import CoupledIntegrand, RowIntegrand
from mapfit.marginal.laplace import Marginal
from mapfit.marginal.outer_hessian import OuterHessian
from mapfit.numerics.threads import one_blas_thread

N = 81
TIME = np.arange(N)
ONES = np.tril(np.ones((N, N)))
NEIGHBOURS = (abs(TIME[:, None] // 9 - TIME // 9) + abs(TIME[:, None] % 9 - TIME % 9) == 1).astype(int)
DEGREES = np.diag(NEIGHBOURS.sum(axis=0))
CENTRING = np.eye(N) - 1 / N
BASIS = np.cos(np.outer(TIME, np.arange(1, 13)) / 25)
GAPS = np.random.default_rng(0).uniform(0.5, 2, N)


def decay(rho):
    return np.tril(rho ** np.abs(TIME[:, None] - TIME))


def kernel(rho):
    return np.exp(-(((TIME[:, None] - TIME) / (10 * rho)) ** 2) / 2) + 1e-6 * np.eye(N)


def symbolic_kernel(rho):
    return pm.gp.cov.ExpQuad(1, 10 * rho)(TIME[:, None] * 1.0) + 1e-6 * np.eye(N)


def z(name="u", shape=N):
    return pm.Normal(name, shape=shape)


def scanned(step, sequences, initial, *constants):
    return pytensor.scan(step, sequences, initial, list(constants), return_updates=False)


def square(matrix):
    return matrix @ matrix.T


def second_order_scan(sd, rho):
    initial = [{"initial": pt.zeros(2), "taps": [-2, -1]}]
    return sd * scanned(lambda e, older, old, rho: rho * old - 0.3 * older + e, [z()], initial, rho)


def trend_scan(sd, rho):
    def step(e, f, level, slope):
        slope = slope + 0.05 * f
        return level + slope + e, slope

    return sd * scanned(step, [z(), z("v")], [pt.zeros(()), pt.zeros(())])[0]


def corner_constraint(sd, rho):
    u = sd * z(shape=N - 1)
    return pt.concatenate([u, -u.sum(keepdims=True)])


def less_its_mean(sd, rho):
    u = pm.Normal("u", 0, sd, shape=N)
    return u - u.mean()


# For each way of writing a latent vector: its graph in (sd, rho), its covariance at sd = 1, and its integrand.
WAYS = {
    "AR": (
        lambda sd, rho: pm.AR("u", rho[None], sigma=sd, init_dist=pm.Normal.dist(0, sd), shape=N),
        lambda rho: square(decay(rho)),
        RowIntegrand,
    ),
    "AR by Scan": (
        lambda sd, rho: scanned(lambda e, x, rho, sd: rho * x + sd * e, [z()], [pt.zeros(())], rho, sd),
        lambda rho: square(decay(rho)),
        RowIntegrand,
    ),
    "AR(2) by Scan": (
        second_order_scan,
        lambda rho: square(np.linalg.inv(np.eye(N) - rho * np.eye(N, k=-1) + 0.3 * np.eye(N, k=-2))),
        RowIntegrand,
    ),
    "trend by Scan": (trend_scan, lambda rho: square(ONES) + square(0.05 * ONES @ ONES), RowIntegrand),
    "trend by cumsum": (
        lambda sd, rho: sd * pt.cumsum(z() + pt.cumsum(0.05 * z("v"))),
        lambda rho: square(ONES) + square(0.05 * ONES @ ONES),
        RowIntegrand,
    ),
    "walk": (
        lambda sd, rho: pm.GaussianRandomWalk("u", sigma=sd, init_dist=pm.Normal.dist(0, sd), shape=N),
        lambda rho: square(ONES),
        RowIntegrand,
    ),
    "cumsum": (lambda sd, rho: pt.cumsum(pm.Normal("u", 0, sd, shape=N)), lambda rho: square(ONES), RowIntegrand),
    "cumsum from zero, with gaps and a drift": (
        lambda sd, rho: pt.cumsum(pt.concatenate([[0.0], sd * GAPS[1:] * z(shape=N - 1)]) + sd) - sd * (TIME + 1),
        lambda rho: square((ONES * GAPS)[:, 1:]),
        RowIntegrand,
    ),
    "short cumsums": (
        lambda sd, rho: pt.cumsum(sd * z(shape=(3, 27)), axis=1).ravel(),
        lambda rho: np.kron(np.eye(3), square(ONES[:27, :27])),
        RowIntegrand,
    ),
    "ICAR": (
        lambda sd, rho: sd * pm.ICAR("u", W=NEIGHBOURS),
        lambda rho: np.linalg.inv(DEGREES - NEIGHBOURS + (0.001 * N) ** -2),
        RowIntegrand,
    ),
    "ICAR, centred": (
        lambda sd, rho: pm.ICAR("u", W=NEIGHBOURS, sigma=sd, zero_sum_stdev=0.001 * sd),
        lambda rho: np.linalg.inv(DEGREES - NEIGHBOURS + (0.001 * N) ** -2),
        RowIntegrand,
    ),
    "CAR": (
        lambda sd, rho: pm.CAR("u", np.zeros(N), W=NEIGHBOURS, alpha=0.9, tau=sd**-2),
        lambda rho: np.linalg.inv(DEGREES - 0.9 * NEIGHBOURS),
        RowIntegrand,
    ),
    "CAR on a sparse matrix": (
        lambda sd, rho: pm.CAR("u", np.zeros(N), W=sparse.csr_matrix(NEIGHBOURS * 1.0), alpha=0.9, tau=sd**-2),
        lambda rho: np.linalg.inv(DEGREES - 0.9 * NEIGHBOURS),
        RowIntegrand,
    ),
    "zero sum": (lambda sd, rho: pm.ZeroSumNormal("u", sd, shape=N), lambda rho: CENTRING, RowIntegrand),
    "zero sums on two axes": (
        lambda sd, rho: pm.ZeroSumNormal("u", sd, n_zerosum_axes=2, shape=(3, 27)).ravel(),
        lambda rho: np.kron(np.eye(3) - 1 / 3, np.eye(27) - 1 / 27),
        RowIntegrand,
    ),
    "less its mean": (less_its_mean, lambda rho: CENTRING, RowIntegrand),
    "last is minus the sum": (
        corner_constraint,
        lambda rho: square(np.vstack([np.eye(N - 1), -np.ones(N - 1)])),
        RowIntegrand,
    ),
    "basis": (lambda sd, rho: BASIS @ (sd * z(shape=12)), lambda rho: square(BASIS), RowIntegrand),
    "basis with a spectrum": (
        lambda sd, rho: BASIS @ (sd * rho ** np.arange(12) * z(shape=12)),
        lambda rho: square(BASIS * rho ** np.arange(12)),
        CoupledIntegrand,
    ),
    "Cholesky factor": (
        lambda sd, rho: sd * (pt.linalg.cholesky(symbolic_kernel(rho)) @ z()),
        kernel,
        CovarianceIntegrand,
    ),
    "MvNormal": (lambda sd, rho: pm.MvNormal("u", 0, sd**2 * symbolic_kernel(rho)), kernel, CovarianceIntegrand),
    "replicates beside a walk": (
        lambda sd, rho: (
            pm.MvNormal("u", 0, sd**2 * symbolic_kernel(rho)[:27, :27], shape=(3, 27)).ravel()
            + pt.cumsum(0.2 * sd * z("v"))
        ),
        lambda rho: np.kron(np.eye(3), kernel(rho)[:27, :27]) + square(0.2 * ONES),
        CovarianceIntegrand,
    ),
}
ROWS = np.r_[TIME, TIME]


@pytest.fixture(autouse=True)
def _one_blas_thread():
    """The oracles' matrices are too small to gain from threads."""
    with one_blas_thread:
        yield


def model_of(way, response):
    """The model, the names of its effects, and the covariance of the latent vector given the parameters."""
    graph, covariance, _ = WAYS[way]
    has_rho = not np.array_equal(covariance(0.5), covariance(0.6))
    with pm.Model() as model:
        mean, sd = pm.Flat("mean"), pm.HalfFlat("sd")
        rho = pm.Uniform("rho", 0, 1) if has_rho else None
        latent = pm.Deterministic("latent", graph(sd, rho))
        response(mean + latent[ROWS])
    effects = [name for name in ("u", "v") if name in model.named_vars]
    return model, effects, lambda t: t[1] ** 2 * covariance(t[2] if has_rho else 0.5)


def simulated(way, sd):
    random = np.random.default_rng(1)
    return sd * random.multivariate_normal(np.zeros(N), WAYS[way][1](0.7), method="eigh")[ROWS], random


def check_maximum(fit, loglike, way):
    assert type(fit._estimate.target.full.marginal.integrand) is WAYS[way][2]
    estimate = fit.params.to_numpy()
    assert fit.llf == pytest.approx(loglike(estimate), abs=1e-7)
    in_errors = lambda x: loglike(estimate + x * fit.bse.to_numpy())  # noqa: E731
    origin = np.zeros(len(estimate))
    np.testing.assert_allclose(approx_fprime(origin, in_errors, 1e-3, centered=True), 0, atol=1e-4)
    np.testing.assert_allclose(np.linalg.inv(-approx_hess(origin, in_errors, 2e-3)).diagonal(), 1, atol=1e-3)


def slow_but_for(ways, *quick):
    return [way if way in quick else pytest.param(way, marks=pytest.mark.slow) for way in ways]


@pytest.mark.parametrize("way", slow_but_for(WAYS, "AR by Scan", "cumsum", "CAR", "zero sum", "less its mean", "basis"))
def test_a_normal_response(way):
    latent, random = simulated(way, 1.5)
    y = 2 + latent + random.normal(0, 0.6, 2 * N)
    model, effects, covariance = model_of(way, lambda eta: pm.Normal("y", eta, pm.HalfFlat("noise"), observed=y))
    fit = mapfit.fit(model, random=effects)

    def of_rows(t):
        return covariance(t)[np.ix_(ROWS, ROWS)] + t[-1] ** 2 * np.eye(2 * N)

    def loglike(t):
        return stats.multivariate_normal.logpdf(
            y - t[0], cov=stats.Covariance.from_cholesky(np.linalg.cholesky(of_rows(t)))
        )

    check_maximum(fit, loglike, way)

    def smoothed(t):
        return covariance(t)[:, ROWS] @ np.linalg.solve(of_rows(t), y - t[0])

    t = fit.params.to_numpy()
    left = covariance(t) - covariance(t)[:, ROWS] @ np.linalg.solve(of_rows(t), covariance(t)[ROWS])
    jacobian = approx_fprime(t, smoothed, 1e-5, centered=True)
    variances = np.diag(left + jacobian @ fit.cov_params().to_numpy() @ jacobian.T)
    table = fit.derived("latent")
    np.testing.assert_allclose(table.estimate, smoothed(t), atol=1e-6)
    np.testing.assert_allclose(table.std_error**2, variances, rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize(
    "way",
    slow_but_for(
        ["AR by Scan", "ICAR", "less its mean", "basis", "MvNormal", "replicates beside a walk"], "ICAR", "MvNormal"
    ),
)
def test_laplace_for_counts(way):
    latent, random = simulated(way, 0.4)
    y = random.poisson(np.exp(3 + latent))
    model, effects, covariance = model_of(way, lambda eta: pm.Poisson("y", pt.exp(eta), observed=y))
    design = np.eye(N)[ROWS]

    def loglike(t):
        values, vectors = np.linalg.eigh(covariance(t))
        root = design @ (vectors * np.sqrt(np.maximum(values, 0)))
        v = np.linalg.solve(root.T @ root + np.eye(N) / 20, root.T @ (np.log(y + 0.5) - t[0]))
        for _ in range(8):
            eta = t[0] + root @ v
            hessian = root.T * np.exp(eta) @ root + np.eye(N)
            v += np.linalg.solve(hessian, root.T @ (y - np.exp(eta)) - v)
        rows = y * eta - np.exp(eta) - special.gammaln(y + 1)
        return rows.sum() - v @ v / 2 - np.linalg.slogdet(hessian)[1] / 2

    check_maximum(mapfit.fit(model, random=effects), loglike, way)


def peak_megabytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("way", slow_but_for(["cumsum", "zero sum", "less its mean"]))
def test_memory_follows_the_number_of_effects(way):
    count = 5000  # a dense matrix would take 200 MB
    random = np.random.default_rng(0)
    rows = np.arange(2 * count) // 2
    steps = random.normal(size=count)
    with pm.Model() as model:
        sd = pm.HalfFlat("sd")
        u = pm.ZeroSumNormal("u", sd, shape=count) if way == "zero sum" else pm.Normal("u", 0, sd, shape=count)
        latent = {"cumsum": u.cumsum(), "zero sum": u, "less its mean": u - u.mean()}[way]
        y = (steps.cumsum() if way == "cumsum" else steps)[rows] + random.normal(size=2 * count)
        pm.Normal("y", pm.Flat("mean") + latent[rows], pm.HalfFlat("noise"), observed=y)

    def use():
        fit = mapfit.fit(model, random=["u"])
        assert fit.params["sd"] == pytest.approx(1, abs=0.05)
        assert fit.predict().std_error.max() < 2
        assert fit.random_effects.std_error.max() < 1

    assert peak_megabytes(use) < 50


def test_too_many_coupled_effects_are_refused_before_memory_is_spent():
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfFlat("sd"), shape=2500)
        pm.Multinomial("y", 2500, pt.special.softmax(u), observed=np.ones(2500, int))

    def refused():
        with pytest.raises(mapfit.ModelError, match="2,500 of the random effects u are all tied together"):
            mapfit.fit(model, random=["u"])

    assert peak_megabytes(refused) < 20


def test_coefficients_cost_no_gradients_where_the_curvature_is_constant(monkeypatch):
    random = np.random.default_rng(0)
    X, group = random.normal(size=(400, 30)), np.arange(400) % 40
    y = X.sum(axis=1) + random.normal(size=40)[group] + random.normal(size=400)
    with pm.Model() as model:
        effect = pm.Normal("u", pm.Flat("mean"), pm.HalfFlat("sd"), shape=40)
        pm.Normal("y", X @ pm.Flat("b", shape=30) + effect[group], pm.HalfFlat("noise"), observed=y)
    moves = []
    nearby = Marginal._nearby_mode
    monkeypatch.setattr(Marginal, "_nearby_mode", lambda *args: moves.append(1) or nearby(*args))
    fit = mapfit.fit(model)
    assert len(moves) < 30
    design = np.column_stack([np.ones(400), X])
    covariance = fit.params["sd"] ** 2 * (group == group[:, None]) + fit.params["noise"] ** 2 * np.eye(400)
    names = ["mean", *(f"b[{i}]" for i in range(30))]
    np.testing.assert_allclose(
        fit.information.loc[names, names], design.T @ np.linalg.solve(covariance, design), atol=1e-8
    )


@pytest.mark.parametrize("way", slow_but_for(["walk", "cumsum", "AR by Scan", "zero sum"], "walk"))
def test_a_vanishing_scale_is_a_boundary(way):
    noise = np.random.default_rng(0).normal(size=N)
    y = 5 + np.r_[noise, -noise]  # every state's rows have the same mean
    with pm.Model() as model:
        latent = WAYS[way][0](pm.HalfFlat("sd"), pt.constant(0.5))
        pm.Normal("y", pm.Flat("mean") + latent[ROWS], pm.HalfFlat("noise"), observed=y)
    with pytest.warns(mapfit.FitWarning, match="edge"):
        fit = mapfit.fit(model, random=["u"])
    assert [(finding.kind, finding.parameters) for finding in fit.diagnostics] == [("boundary", ("sd",))]
    assert fit.llf == pytest.approx(stats.norm.logpdf(y, 5, y.std()).sum(), abs=1e-6)
    assert fit.bse["mean"] == pytest.approx(y.std() / np.sqrt(2 * N), rel=1e-5)


def large_counts(slope):
    group = np.arange(4000) % 100
    random = np.random.default_rng(0)
    treated = np.arange(4000) < 40
    y = random.poisson(np.exp(random.normal(size=100)[group] + np.where(treated, slope, 0)))
    with pm.Model() as model:
        eta = pm.Flat("a") + pm.Flat("b") * treated + pm.Normal("u", 0, pm.HalfFlat("sd"), shape=100)[group]
        pm.Poisson("y", pt.exp(eta), observed=y)
    return model


def test_secant_steps_reach_the_same_maximum_with_two_hessians(monkeypatch):
    model = large_counts(0.5)
    by_newton = mapfit.fit(model, options={"maxiter": 100})
    hessians = []
    along = OuterHessian.along
    monkeypatch.setattr(
        OuterHessian, "along", lambda self, basis: hessians.append(basis.shape[1]) or along(self, basis)
    )
    fit = mapfit.fit(model)
    assert hessians.count(3) == 2
    np.testing.assert_allclose([fit.params, fit.bse], [by_newton.params, by_newton.bse], rtol=1e-5)


def test_secant_steps_leave_a_runaway_coefficient_to_be_found():
    with pytest.warns(mapfit.FitWarning):
        fit = mapfit.fit(large_counts(-np.inf))
    assert [(finding.kind, finding.parameters) for finding in fit.diagnostics] == [("no_finite_optimum", ("b",))]


def test_new_inputs_to_a_scan_move_its_states_and_leave_its_innovations():
    random = np.random.default_rng(0)
    x = random.normal(size=N)
    y = decay(0.7) @ (x + random.normal(size=N)) + random.normal(0, 0.5, N)
    with pm.Model() as model:
        pushes = pm.Flat("gain") * pm.Data("x", x) + pm.HalfFlat("sd") * z()
        pm.Normal("y", scanned(lambda push, state: 0.7 * state + push, [pushes], [pt.zeros(())]), 0.5, observed=y)
    fit = mapfit.fit(model, random=["u"])
    change = fit.predict({"x": x + 1}).estimate - fit.predict().estimate
    np.testing.assert_allclose(change, fit.params["gain"] * decay(0.7).sum(axis=1), rtol=1e-8)


def test_the_regression_within_groups_is_found_beyond_the_pooled_one():
    random = np.random.default_rng(4)
    group = np.arange(90) // 3
    centres, deviations = random.normal(size=30)[group], random.normal(0, 0.2, 90)
    y = centres - 4 * deviations + random.normal(0, 0.05, 90)
    with pm.Model() as model:
        mean = pm.Flat("a") + pm.Flat("b") * (centres + deviations)
        pm.Normal("y", mean + pm.Normal("u", 0, pm.HalfFlat("sd"), shape=30)[group], pm.HalfFlat("noise"), observed=y)
    assert mapfit.fit(model).params["b"] == pytest.approx(-4, abs=0.1)


def test_a_short_vector_with_a_dense_covariance_goes_through_lapack():
    gaps, y = np.subtract.outer(TIME[:10], TIME[:10]) ** 2, 2 * np.sin(TIME[:10] / 2) + np.cos(TIME[:10] ** 2) / 3
    with pm.Model():
        covariance = pm.HalfFlat("variance") * pt.exp(-pm.HalfFlat("rate") * gaps) + 0.01 * np.eye(10)
        pm.Normal("y", pm.MvNormal("u", np.zeros(10), covariance), 0.3, observed=y)
        fit = mapfit.fit()
    assert isinstance(fit._estimate.target.full.marginal.integrand, CovarianceIntegrand)
    whole = fit.params["variance"] * np.exp(-fit.params["rate"] * gaps) + 0.1 * np.eye(10)
    assert fit.llf == pytest.approx(stats.multivariate_normal.logpdf(y, cov=whole))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The likelihood is highest on the edge")
@pytest.mark.parametrize("noise", [1e-3, 0.3])
def test_a_latent_process_that_the_data_pin_down_is_the_marginal_one(noise, monkeypatch):
    if noise > 0.1:  # the form for precise data holds for any
        monkeypatch.setattr("mapfit.marginal.covariance.PRECISE_DATA", 0.0)
    rng = np.random.default_rng(4)
    x = np.sort(rng.uniform(0, 10, 60))[:, None]
    y = np.sin(x[:, 0]) + noise * rng.normal(size=60)

    def fitted(is_latent):
        with pm.Model():
            kernel = pm.HalfFlat("a") ** 2 * pm.gp.cov.Matern32(1, pm.HalfFlat("length"))
            sigma = pm.HalfFlat("sigma")
            if is_latent:
                pm.Normal("y", pm.gp.Latent(cov_func=kernel).prior("f", x), sigma, observed=y)
            else:
                pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x, y, sigma)
            return mapfit.fit()

    latent, marginal = fitted(True), fitted(False)
    assert [x.kind for x in latent.diagnostics] == [x.kind for x in marginal.diagnostics]
    np.testing.assert_allclose(latent.params, marginal.params, rtol=1e-3)
    np.testing.assert_allclose(latent.bse, marginal.bse, rtol=1e-3)


@pytest.mark.parametrize(("seed", "noise"), [(0, 3e-3), (1, 1e-3)])
def test_precise_data_on_a_smooth_latent_process_with_a_mean(seed, noise):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, (100, 1))
    y = rng.normal(1.5 * np.sin(x[:, 0]), noise)

    def fitted(is_latent):
        with pm.Model():
            kernel = pm.HalfFlat("a") ** 2 * pm.gp.cov.ExpQuad(1, pm.HalfFlat("length"))
            mean = pm.gp.mean.Constant(pm.Flat("level"))
            if is_latent:
                pm.Normal("y", pm.gp.Latent(mean_func=mean, cov_func=kernel).prior("f", x), noise, observed=y)
            else:
                pm.gp.Marginal(mean_func=mean, cov_func=kernel).marginal_likelihood("y", x, y, noise)
            return mapfit.fit()

    latent, marginal = fitted(True), fitted(False)
    assert not latent.diagnostics
    np.testing.assert_allclose((latent.params - marginal.params) / marginal.bse, 0, atol=1e-3)
    np.testing.assert_allclose(latent.bse, marginal.bse, rtol=1e-3)
