"""Systems with known parameters, and an offline prediction-error fit that shares no code with cofit."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares
from scipy.signal import lfilter

import cofit


@dataclass(frozen=True)
class System:
    """A y = B/F u + C/D e with one step of delay. Each polynomial is given without its leading 1 or 0."""

    kind: str
    a: tuple = ()
    b: tuple = ()
    c: tuple = ()
    d: tuple = ()
    f: tuple = ()
    feedback: float = 0.0
    """u = reference - feedback * y."""
    noise: float = 1.0

    @property
    def theta(self):
        return np.array([*self.a, *self.b, *self.c, *self.d, *self.f])

    @property
    def orders(self):
        return {f"n{name}": len(getattr(self, name)) for name in "abcdf" if getattr(self, name)}

    def split_polynomials(self, theta):
        a, b, c, d, f = np.split(theta, np.cumsum([len(getattr(self, name)) for name in "abcd"]))
        return np.r_[1, a], np.r_[0, b], np.r_[1, c], np.r_[1, d], np.r_[1, f]

    def generate_data(self, rng, steps, spike_rate=0.0, shock_rate=0.0):
        """Return `steps` samples of y and u, with outliers of 10 to 50 times the noise level.

        `spike_rate` is the fraction of additive outliers in y, and `shock_rate` the fraction of outliers in the noise.
        """
        reference, noise = rng.normal(size=(2, steps + 200))
        outlier_sizes = rng.choice([-1, 1], steps + 200) * rng.uniform(10, 50, steps + 200)
        uniform_draws = rng.random(steps + 200)
        noise = self.noise * (noise + outlier_sizes * (uniform_draws < shock_rate))
        a, b, c, d, f = self.split_polynomials(self.theta)
        closed_loop = np.polynomial.polynomial.polyadd(np.convolve(a, f), self.feedback * b)
        y = lfilter(b, closed_loop, reference) + lfilter(np.convolve(c, f), np.convolve(d, closed_loop), noise)
        return {
            "y": (y + self.noise * outlier_sizes * (uniform_draws < spike_rate))[200:],
            "u": (reference - self.feedback * y)[200:],
        }

    def generate_sites(self, seed, agents=4, steps=4000, **faults):
        rng = np.random.default_rng(seed)
        return {f"rig{index}": self.generate_data(rng, steps, **faults) for index in range(agents)}

    def compute_errors(self, theta, site):
        a, b, c, d, f = self.split_polynomials(theta)
        return lfilter(d, c, lfilter(a, 1, site["y"]) - lfilter(b, f, site["u"]))

    def fit_offline(self, sites, skip=50):
        """Return (the minimum nearest the true theta, its standard errors), without each site's first `skip` errors."""

        def compute_residuals(theta):
            return np.clip(
                np.concatenate([self.compute_errors(theta, site)[skip:] for site in sites.values()]), -1e6, 1e6
            )

        solution = least_squares(compute_residuals, self.theta, method="lm")
        return solution.x, np.sqrt(np.linalg.inv(solution.jac.T @ solution.jac).diagonal() * np.mean(solution.fun**2))

    def get_model_keys(self):
        order = ",".join(f"{name}={count}" for name, count in self.orders.items())
        return {"outputs": "y", "inputs": ["u"] if self.b else [], "kind": self.kind, "order": order}

    def fit(self, sites, **options):
        """Fit this system's model kind to `sites` with `cofit.fit`, and return the first agent's result."""
        return next(iter(cofit.fit(sites, **self.get_model_keys() | options).agents.values()))

    def create_estimator(self, **options):
        return getattr(cofit, self.kind.upper())(**self.orders, **options)


def extract_theta(agent):
    """Return [a, b, c, d, f] from the result of `agent`."""
    polynomials = agent["polynomials"]
    parts = [
        polynomials["A"],
        polynomials["B"].get("u", []),
        polynomials["C"],
        polynomials.get("D", []),
        polynomials.get("F", {}).get("u", []),
    ]
    return np.concatenate([part[1:] for part in parts])


ARX = System("arx", a=(-1.5, 0.7), b=(1.0, 0.5))
ARMAX = System("armax", a=(-1.5, 0.7), b=(1.0, 0.5), c=(-1.0, 0.2))
OE = System("oe", b=(1.0, 0.5), f=(-1.5, 0.7))
BJ = System("bj", b=(1.0, 0.5), c=(0.5,), d=(-0.85,), f=(-1.5, 0.7))
CASES = {
    "ARMAX": ARMAX,
    "OE": OE,
    "BJ": BJ,
    "ARMAX, C = [1, -1.6, 0.8]": replace(ARMAX, c=(-1.6, 0.8)),
    "BJ, C = [1, -1.6, 0.8]": replace(BJ, c=(-1.6, 0.8), d=(-0.5,)),
    "ARMAX, closed loop": replace(ARMAX, feedback=0.2),
    "BJ, closed loop": replace(BJ, feedback=0.2),
}
NOT_POSITIVE_REAL = System("armax", a=(0.9, 0.95), c=(1.5, 0.75))

# Batch fits to the files in ../shared/data/sysid, as its README gives them: [b, d, f] and [a, b].
FURNACE_THETA = np.array([-0.530, -0.380, -0.519, -1.532, 0.633, -0.549])
DRYER_THETA = np.array([-1.2737, 0.3935, 0.0666, 0.0445])
