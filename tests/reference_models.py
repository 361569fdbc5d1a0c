"""The reference cases without random effects, declared as a user would: no start values, raw covariates.

Each function takes the data frame and declares its variables in the order of the case's parameters.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests import reference


def linear(data, columns, name="b"):
    """A design matrix with an intercept, times a vector of coefficients."""
    X = np.column_stack([np.ones(len(data)), *(data[column] for column in columns)])
    return X @ pm.Flat(name, shape=X.shape[1])


def one_by_one(data, columns):
    return pm.Flat("b0") + sum(pm.Flat(f"b_{column}") * data[column].to_numpy() for column in columns)


def right_censored(dist, data):
    pm.Censored("time", dist, lower=None, upper=np.where(data.event, np.inf, data.time), observed=data.time)


def ucla_logit(d):
    pm.Bernoulli("admit", logit_p=one_by_one(d, ["gre", "gpa"]), observed=d.admit)


def ucla_logit_rank(d):
    d = d.assign(**{f"rank{k}": d["rank"] == k for k in (2, 3, 4)})
    eta = linear(d, ["gre", "gpa", "rank2", "rank3", "rank4"])
    pm.Bernoulli("admit", p=pm.math.sigmoid(eta), observed=d.admit)


def longley_linear(d):
    pm.Normal("totemp", linear(d, d.columns[1:]), pm.HalfFlat("sigma"), observed=d.totemp)


def swisslabor_probit(d):
    pm.Bernoulli("y", p=pm.math.invprobit(linear(d, d.columns[1:])), observed=d.participation)


def ships_poisson_offset(d):
    pm.Poisson("y", pt.exp(np.log(d.service.to_numpy()) + linear(d, d.columns[2:])), observed=d.incidents)


def quine_negbin(d):
    pm.NegativeBinomial("days", mu=pt.exp(linear(d, d.columns[1:])), alpha=pm.HalfFlat("alpha"), observed=d.days)


def biochemists_zip(d):
    mu, pi = pt.exp(linear(d, d.columns[1:])), pt.sigmoid(linear(d, d.columns[1:], "g"))
    pm.ZeroInflatedPoisson("art", psi=1 - pi, mu=mu, observed=d.art)


def biochemists_zinb(d):
    mu, pi = pt.exp(linear(d, d.columns[1:])), pt.sigmoid(linear(d, d.columns[1:], "g"))
    pm.ZeroInflatedNegativeBinomial("art", psi=1 - pi, mu=mu, alpha=pm.HalfFlat("alpha"), observed=d.art)


def lung_weibull(d):
    right_censored(pm.Weibull.dist(beta=pm.HalfFlat("lambda"), alpha=pm.HalfFlat("rho")), d)


def lung_weibull_aft(d):
    right_censored(pm.Weibull.dist(beta=pt.exp(linear(d, ["age", "female"])), alpha=pm.HalfFlat("rho")), d)


def lung_lognormal_aft(d):
    right_censored(pm.LogNormal.dist(linear(d, ["age", "female"]), pm.HalfFlat("sigma")), d)


def bcdeter_weibull_interval(d):
    scale, rho = pt.exp(linear(d, ["chemo"])), pm.HalfFlat("rho")
    lower, upper = d.lower.to_numpy(float), d.upper.fillna(np.inf).to_numpy()
    between = pt.log(pt.exp(-((lower / scale) ** rho)) - pt.exp(-((upper / scale) ** rho)))
    pm.Potential("y", pt.switch(lower == upper, pm.logp(pm.Weibull.dist(rho, scale), lower), between))


def portpirie_gev(d):
    def logp(y, mu, sigma, xi):
        t = 1 + xi * (y - mu) / sigma
        return pt.switch(t > 0, -pt.log(sigma) - (1 + 1 / xi) * pt.log(t) - t ** (-1 / xi), -np.inf)

    pm.CustomDist("y", pm.Flat("mu"), pm.HalfFlat("sigma"), pm.Flat("xi"), logp=logp, observed=d.sea_level)


def rain_gpd(d):
    def logp(y, sigma, xi):
        return -pt.log(sigma) - (1 / xi + 1) * pt.log1p(xi * y / sigma)

    pm.CustomDist("y", pm.HalfFlat("sigma"), pm.Flat("xi"), logp=logp, observed=d.rain - 30)


def affairs_tobit(d):
    latent = pm.Normal.dist(linear(d, d.columns[1:]), pm.HalfFlat("sigma"))
    pm.Censored("affairs", latent, lower=0, upper=None, observed=d.affairs)


def wine_ordered_logit(d):
    cutpoints = pm.Flat("c", shape=4, transform=pm.distributions.transforms.ordered)
    eta = d[["warm", "contact"]].to_numpy() @ pm.Flat("b", shape=2)
    pm.OrderedLogistic("rating", eta=eta, cutpoints=cutpoints, observed=d.rating - 1)


def groundbeef_gamma(d):
    pm.Gamma("serving", pm.HalfFlat("shape"), pm.HalfFlat("rate"), observed=d.serving)


def faithful_normal_mixture(d):
    w = pm.Uniform("w", 0, 1)
    mu = pm.Flat("mu", shape=2, transform=pm.distributions.transforms.ordered)
    pm.NormalMixture("waiting", w=pt.stack([w, 1 - w]), mu=mu, sigma=pm.HalfFlat("sigma", shape=2), observed=d.waiting)


def capm_student_t(d):
    pm.StudentT("y", mu=one_by_one(d, ["rmrf"]), sigma=pm.HalfFlat("sigma"), nu=pm.HalfFlat("nu"), observed=d.rfood)


def petersen_linear_cluster(d):
    pm.Normal("y", one_by_one(d, ["x"]), pm.HalfFlat("sigma"), observed=d.y)


def epil_poisson_cluster(d):
    pm.Poisson("y", pt.exp(linear(d, d.columns[2:])), observed=d.y)


def endometrial_firth(d):
    X = np.column_stack([np.ones(len(d)), d.NV, d.PI, d.EH])
    p = pt.sigmoid(X @ pm.Flat("b", shape=4))
    pm.Bernoulli("HG", p=p, observed=d.HG)
    pm.Potential("firth", 0.5 * pt.linalg.slogdet(X.T @ (X * (p * (1 - p))[:, None]))[1])


MODELS = {
    declare.__name__: declare
    for declare in (
        *(ucla_logit, ucla_logit_rank, longley_linear, swisslabor_probit, ships_poisson_offset, quine_negbin),
        *(biochemists_zip, biochemists_zinb, lung_weibull, lung_weibull_aft, lung_lognormal_aft),
        *(
            bcdeter_weibull_interval,
            portpirie_gev,
            rain_gpd,
            affairs_tobit,
            wine_ordered_logit,
            groundbeef_gamma,
        ),
        *(
            faithful_normal_mixture,
            capm_student_t,
            petersen_linear_cluster,
            epil_poisson_cluster,
            endometrial_firth,
        ),
    )
}


def build(name):
    """The case's stored answers, its data, its model, and the keywords that fitting it needs."""
    case, data = reference.load(name)
    with pm.Model() as model:
        MODELS[name](data)
    return case, data, model, {"penalties": ["firth"]} if name == "endometrial_firth" else {}
