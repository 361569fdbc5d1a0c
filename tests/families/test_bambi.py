import numpy as np
import pytest

from mapfit.families.bambi import from_bambi, is_bambi
from tests.families.support import PYTHON, simulated

bambi = pytest.importorskip("bambi")
DATA = simulated().assign(x=lambda d: d.x + 5, level=lambda d: d.rating.astype(str))
DATA = DATA.astype({"group": "category", "level": "category"})


@pytest.mark.parametrize(
    ("formula", "family"), [("real ~ x + group", "gaussian"), ("level ~ x + group", "categorical")]
)
def test_the_posterior_is_bambis_with_the_intercept_uncentred(formula, family):
    original = bambi.Model(formula, DATA, family=family)
    model, penalties = from_bambi(original)
    assert is_bambi(original)
    assert not original.built
    assert original.center_predictors
    assert penalties == ("Intercept_prior",)

    original.build()
    rng, theirs = np.random.default_rng(0), original.backend.model
    shapes = {name: np.shape(value) for name, value in theirs.initial_point().items()}
    point = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
    shares = DATA.group.value_counts(normalize=True)[["b", "c"]].to_numpy()
    centred = point | {"Intercept": point["Intercept"] + DATA.x.mean() * point["x"] + shares @ point["group"]}
    np.testing.assert_allclose(
        model.compile_logp(mode=PYTHON)(point), theirs.compile_logp(mode=PYTHON)(centred)
    )
