"""``python -m mapfit``: a fit to simulated data, its table, and the posterior beside it."""

import numpy as np
import pymc as pm

import mapfit


def main() -> None:
    """Run the demonstration, and print each step."""
    random = np.random.default_rng(1)
    dose = np.linspace(0, 10, 40)
    responded = random.random(len(dose)) < 1 / (1 + np.exp(3 - 0.6 * dose))
    print("A logistic regression on 40 simulated doses. The truth: intercept -3, slope 0.6, median dose 5.\n")

    with pm.Model() as model:
        intercept, slope = pm.Flat("intercept"), pm.Flat("slope")
        pm.Deterministic("median_dose", -intercept / slope)
        pm.Bernoulli("responded", logit_p=intercept + slope * dose, observed=responded)

    fit = mapfit.fit(model)
    print(f">>> fit = mapfit.fit(model)\n{fit}\n")
    print('>>> fit.sample(random_seed=1).compare(derived="median_dose")')
    print(fit.sample(random_seed=1, progressbar=False).compare(derived="median_dose"))


if __name__ == "__main__":
    main()
