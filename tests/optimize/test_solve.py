import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from scipy import optimize, special

from mapfit.numerics.tolerances import NEWTON_TOLERANCE
from mapfit.optimize.maximize import maximize
from mapfit.optimize.newton import trust_region
from mapfit.optimize.objective import Evaluation, Restricted
from mapfit.optimize.subproblem import ILL_CONDITIONED, Quadratic
from mapfit.optimize.varpro import Projected, separable_parts
from tests.optimize.plain import Listed, Plain, bowl, quietly, separable

pytestmark = quietly
MATRIX = np.array([[2.0, 1], [1, 3]])


def parabola(u):
    return -((u - 1) ** 2) / 2, 1 - u, -1


def logit(X, y):
    return Plain(
        lambda b: y @ X @ b - np.logaddexp(0, X @ b).sum(),
        lambda b: (y - special.expit(X @ b)) @ X,
        lambda b: -(X.T * special.expit(X @ b) * special.expit(-X @ b)) @ X,
    )


def two_humps(tilt):
    return separable(lambda u: (-((u * u - 1) ** 2) * 5 + tilt * u, -20 * u * (u * u - 1) + tilt, 20 - 60 * u * u))


def test_a_quadratic_takes_one_step_and_one_gradient_to_check():
    solution = maximize(objective := bowl(MATRIX, np.array([3.0, -4])), np.zeros(2))
    assert solution.regular
    assert solution.x == approx([3, -4])
    assert solution.cov_factor @ solution.cov_factor.T == approx(np.linalg.inv(MATRIX))
    assert objective.calls == [2, 2, 1]


def test_third_derivatives_save_steps_and_do_not_depend_on_units():
    random = np.random.default_rng(0)
    saved = 0
    for _ in range(10):
        X = random.normal(size=(300, 4))
        y = random.random(300) < special.expit(X @ random.normal(0, 0.5, 4))
        ends = [trust_region(logit(X * units, y), np.zeros(4)) for units in (1.0, [1e-6, 1.0, 1e6, 30.0])]
        np.testing.assert_allclose(ends[0].path, np.multiply(ends[1].path, [1e-6, 1.0, 1e6, 30.0]), atol=1e-9)
        b, steps = np.zeros(4), 0
        while True:  # Newton's own steps
            _, gradient, hessian = logit(X, y).evaluate(b, 2)
            step = np.linalg.solve(-hessian, gradient)
            if gradient @ step < NEWTON_TOLERANCE:
                break
            b += step
            steps += 1
        assert ends[0].x == approx(b, abs=1e-7)
        assert len(ends[0].path) - 1 <= steps
        saved += steps - (len(ends[0].path) - 1)
    assert saved >= 7


@pytest.mark.parametrize("size", [2, 5, 30])
def test_a_model_is_well_posed_only_if_its_condition_allows(size):
    for gap in np.logspace(-12, -0.1, 25):
        matrix = (1 - gap) + gap * np.eye(size)
        model = Quadratic(
            Evaluation(0.0, np.ones(size), -matrix), lambda basis, matrix=matrix: -basis.T @ matrix @ basis
        )
        reciprocal = 1 / np.linalg.norm(np.linalg.inv(matrix), 1)
        if not ILL_CONDITIONED / 3 < reciprocal < 3 * ILL_CONDITIONED:
            assert model.well_posed == (reciprocal > ILL_CONDITIONED)


@pytest.mark.parametrize("units", [(1, 1), (1e-8, 1e8)])
def test_rosenbrock_in_any_units(units):
    u = np.array(units, float)
    objective = Plain(
        lambda x: -optimize.rosen(x * u),
        lambda x: -optimize.rosen_der(x * u) * u,
        lambda x: -optimize.rosen_hess(x * u) * np.outer(u, u),
    )
    end = trust_region(objective, np.array([-1.2, 1]) / u)
    assert end.status == "stationary"
    assert end.x * u == approx([1, 1], abs=1e-6)
    assert len(end.path) < 30


def test_a_start_at_a_minimum_is_left():
    assert abs(maximize(two_humps(0), np.zeros(1)).x) == approx([1])


@pytest.mark.parametrize(("tilt", "competitors"), [(0.5, 1), (2, 0)])
def test_only_a_close_second_is_a_competitor(tilt, competitors):
    solution = maximize(two_humps(tilt), -np.ones(1), restarts=Listed([2], [-2]))
    assert solution.x == approx([np.roots([-20, 0, 20, tilt]).real.max()])
    assert len(solution.competitors) == competitors


@pytest.mark.parametrize(
    ("term", "kind"),
    [
        (lambda u: (-np.exp(-u), np.exp(-u), -np.exp(-u)), "recession"),
        (lambda u: (0, 0, 0), "null"),
        (lambda u: (-abs(u - 2), -np.sign(u - 2), 0), "nonsmooth"),
        (lambda u: (-((u - 2) ** 4), -4 * (u - 2) ** 3, -12 * (u - 2) ** 2), "nonsmooth"),
        (lambda u: (u if u <= 2 else -np.inf, 1, 0), "active_constraint"),
    ],
)
def test_an_irregular_direction_is_named_and_spares_the_other(term, kind):
    solution = maximize(separable(parabola, term, nonsmooth=kind == "nonsmooth"), np.array([1.0, 0.3]))
    assert [(way.kind, way.positions) for way in solution.directions] == [(kind, (1,))]
    assert (solution.x[0], np.linalg.norm(solution.cov_factor[0])) == approx((1, 1))


def test_an_unbounded_objective():
    solution = maximize(separable(parabola, lambda u: (u, 1, 0)), np.zeros(2))
    assert (solution.status, solution.culprits) == ("unbounded", (1,))


def test_an_undefined_start_and_too_few_steps():
    assert trust_region(separable(lambda u: (np.nan, 0, 0)), np.zeros(1)).status == "invalid"
    assert maximize(two_humps(0), np.array([9.0]), iterations=1).status == "not_converged"


def test_restricting_and_projecting():
    objective = bowl(MATRIX, np.zeros(2))
    assert trust_region(Restricted(objective, np.array([0.0, 2]), np.array([0])), np.zeros(1)).x == approx([-1])
    mixed = separable(parabola, lambda u: (-np.cosh(u), -np.sinh(u), -np.cosh(u)))
    parts = separable_parts(mixed, np.array([5.0, 0.5]))
    assert list(parts.linear) == [True, False]
    assert Projected(mixed, parts, np.ones(2)).lift(np.array([0.5])) == approx([1, 0.5])


@pytest.mark.parametrize("size", [5, 300])
@pytest.mark.parametrize("lowest", [0.01, -1])
def test_a_damped_step_gains_what_it_predicts(size, lowest):
    random = np.random.default_rng(0)
    rotation = np.linalg.qr(random.normal(size=(size, size)))[0]
    hessian, gradient = -rotation * np.linspace(lowest, 9, size) @ rotation.T, random.normal(size=size)
    model = Quadratic(Evaluation(0.0, gradient, hessian), lambda basis: basis.T @ hessian @ basis)
    step, length, predicted = model.step(0.3)
    assert length == approx(np.linalg.norm(step * model.scale)) == approx(0.3, rel=0.06)
    assert predicted == approx(gradient @ step + step @ hessian @ step / 2)
    assert predicted >= model.gain(length * model.gradient / np.linalg.norm(model.gradient) / model.scale)


def test_a_step_whose_length_overflows_is_cut_to_one_that_can_shrink():
    at = Evaluation(0.0, np.array([1e-4, 1e-4]), np.full((2, 2), -1e-300) * [[1, -1], [-1, 1]])
    with np.errstate(all="ignore"):
        step = Quadratic(at, lambda basis: basis.T @ at.hessian @ basis).step(np.inf)
    assert 0 < step.length < np.inf
