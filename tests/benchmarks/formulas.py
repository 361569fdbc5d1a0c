"""From a DataFrame of 100,000 rows to the table of estimates and errors.

lifelines needs an older pandas, so it runs in an environment of its own. Make one with
`uv venv .venv-lifelines && uv pip install -p .venv-lifelines lifelines`, or name its Python in
LIFELINES_PYTHON.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import statsmodels.formula.api as smf
from scipy import special, stats
from statsmodels.discrete.count_model import ZeroInflatedPoisson
from statsmodels.miscmodels.ordinal_model import OrderedModel

import mapfit
from tests.benchmarks.harness import Job, Timed

ROWS = 100_000
TERMS = "x0 + x1 + x2 + x3 + x4 + group"
NUMERIC = [f"x{i}" for i in range(5)]
SLOPES = np.array([0.3, -0.2, 0.1, 0.25, -0.15])

LIFELINES = Path(os.environ.get("LIFELINES_PYTHON", Path(__file__).parents[2] / ".venv-lifelines/bin/python"))
# The second of two fits is timed, so that neither side pays for its imports.
LIFELINES_SCRIPT = f"""
import json, sys, time, lifelines, pandas
data = pandas.read_csv(sys.stdin)
for _ in range(2):
    began = time.perf_counter()
    table = lifelines.WeibullAFTFitter().fit(data, "time", "event", formula={TERMS!r}).summary
    seconds = time.perf_counter() - began
print(json.dumps([table.loc["lambda_"].loc[{NUMERIC!r}, ["coef", "se(coef)"]].to_numpy().tolist(), seconds]))
"""


def simulate():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(ROWS, 5)), columns=NUMERIC)
    data["group"] = rng.choice(["a", "b", "c", "d"], ROWS)
    eta = 0.5 + data[NUMERIC].to_numpy() @ SLOPES + 0.3 * (data.group == "b").to_numpy()
    latent, end = np.exp(eta) * rng.weibull(1.5, ROWS), rng.uniform(0, 6, ROWS)
    return data.assign(
        binary=rng.binomial(1, special.expit(eta)),
        count=rng.negative_binomial(2, 2 / (2 + np.exp(eta))),
        inflated=rng.poisson(np.exp(eta)) * (rng.random(ROWS) < 0.7),
        rating=np.digitize(eta + rng.logistic(size=ROWS), [-1, 0, 1, 2]),
        time=np.minimum(latent, end),
        event=(latent <= end).astype(int),
        maximum=stats.genextreme(-0.1, 10, 2).rvs(ROWS, random_state=rng),
    )


def slopes(model):
    table = mapfit.fit(model, progressbar=False).to_frame()
    return table.loc[[f"beta[{name}]" for name in NUMERIC], ["estimate", "std_error"]].to_numpy()


def peer_slopes(model, **options):
    result = model.fit(disp=0, **options)
    return np.column_stack([result.params[NUMERIC], result.bse[NUMERIC]])


def lifelines_slopes(data):
    text = data[[*NUMERIC, "group", "time", "event"]].to_csv(index=False)
    done = subprocess.run([LIFELINES, "-c", LIFELINES_SCRIPT], input=text, capture_output=True, text=True, check=True)
    return Timed(*json.loads(done.stdout))


def weibull_by_hazard(data):
    design = pd.get_dummies(data[[*NUMERIC, "group"]], drop_first=True, dtype=float).assign(Intercept=1.0)
    with pm.Model(coords={"term": design.columns}) as model:
        scale, rho = pm.math.exp(design.to_numpy() @ pm.Flat("beta", dims="term")), pm.HalfFlat("rho")
        mapfit.Survival("time", lambda t: (t / scale) ** rho, event=data.event, observed=data.time)
    return model


def gev(data):
    return mapfit.fit(mapfit.regression("maximum ~ 1", data, "gev"), progressbar=False).to_frame().estimate.to_numpy()


def scipy_gev(data):
    c, location, scale = stats.genextreme.fit(data.maximum)
    return [location, scale, -c]


def small_jobs(data):
    """What users call most, on 200 rows."""
    formula = f"binary ~ {TERMS}"

    def ours():
        return mapfit.fit(mapfit.regression(formula, data, "bernoulli"), progressbar=False)

    def theirs():
        return smf.logit(formula, data).fit(disp=0)

    def printed(fit):
        str(fit.summary())
        return fit.llf

    fit, peer = ours(), theirs()
    for name, mine, other in [
        ("fit", lambda: ours().llf, lambda: theirs().llf),
        ("fit and summary", lambda: printed(ours()), lambda: printed(theirs())),
        ("conf_int", lambda: fit.conf_int().to_numpy().sum(), lambda: peer.conf_int().to_numpy().sum()),
        ("predict", lambda: fit.predict(data)["std_error"], lambda: peer.get_prediction(data).summary_frame()["se"]),
    ]:
        yield Job(f"formula: {name}, logit of 200 rows", mine, {"statsmodels": other})


def jobs():
    data = simulate()
    yield from small_jobs(data.head(200))

    def ours(response, family, **arguments):
        return lambda: slopes(mapfit.regression(f"{response} ~ {TERMS}", data, family, **arguments))

    def peers(build, response, methods):
        def peer(method):
            return lambda: peer_slopes(build(f"{response} ~ {TERMS}", data), method=method, maxiter=200)

        return {f"statsmodels ({method})": peer(method) for method in methods}

    # The peers' quasi-Newton methods stop at about this precision.
    loose = {"rtol": 2e-3, "target": 2}
    yield Job("formula: logit", ours("binary", "bernoulli"), peers(smf.logit, "binary", ["newton"]), target=2)
    negative_binomial = peers(smf.negativebinomial, "count", ["bfgs", "newton"])
    yield Job("formula: negative binomial", ours("count", "negativebinomial"), negative_binomial, **loose)
    inflated = peers(ZeroInflatedPoisson.from_formula, "inflated", ["bfgs"])
    # statsmodels' errors here are about 1% from those of its own differenced likelihood, which match ours.
    yield Job("formula: zero-inflated Poisson", ours("inflated", "zeroinflatedpoisson"), inflated, atol=1e-4, **loose)
    ordered = peers(lambda *given: OrderedModel.from_formula(*given, distr="logit"), "rating", ["bfgs"])
    yield Job("formula: ordered logit", ours("rating", "ordered"), ordered, **loose)

    yield Job("formula: GEV", lambda: gev(data), {"scipy.stats.genextreme.fit": lambda: scipy_gev(data)}, **loose)

    if not LIFELINES.exists():
        print(f"The Weibull jobs are left out: there is no {LIFELINES}.", file=sys.stderr)
        return
    lifelines = {"lifelines": lambda: lifelines_slopes(data)}
    yield Job("formula: Weibull AFT", ours("time", "weibull", event="event"), lifelines, **loose)
    yield Job("Survival: Weibull AFT", lambda: slopes(weibull_by_hazard(data)), lifelines, **loose)
