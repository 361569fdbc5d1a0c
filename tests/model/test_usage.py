import numpy as np
import pymc as pm
import pytest

from mapfit.model.effects import with_effects
from mapfit.model.problem import problem_of
from mapfit.model.usage import index_inputs, usages

X = np.linspace(1, 2, 6)


@pytest.mark.parametrize(
    ("kind", "mean"),
    [
        ("factor", lambda a, b: a * X),
        ("intercept", lambda a, b: a + b * X),
        ("divisor", lambda a, b: X / a),
        ("threshold", lambda a, b: pm.math.maximum(X, a)),
        ("amplitude", lambda a, b: a * pm.math.exp(b * X)),
        ("coefficients", lambda a, b: np.vander(X, 2) @ pm.math.stack([a, b])),
        ("argument", lambda a, b: a),
    ],
)
def test_how_a_variable_meets_the_data(kind, mean):
    with pm.Model() as model:
        pm.Normal("y", mean(pm.Flat("a"), pm.Flat("b")), observed=X)
    assert usages(problem_of(model).structure)["a"].kind == kind


@pytest.mark.filterwarnings("ignore:Data in")
def test_roles_and_group_numbers():
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfFlat("scale"), shape=3)
        group = pm.Data("group", np.arange(6) % 3)
        pm.Normal("y", u[group] + pm.Poisson("k", 2) * pm.Data("x", X), observed=[*X[1:], np.nan])
    problem = with_effects(problem_of(model, fixed={"k": 1}), "auto")
    roles = {p.name: problem.role(p) for p in problem.structure.parameters}
    assert roles == {"scale": "estimated", "k": "fixed", "u": "integrated", "y_unobserved": "integrated"}
    assert {x.name for x in index_inputs(problem.structure)} - {None} == {"group"}
