"""The network configuration and data of a seed, and their pooled fit computed independently of cofit."""

from dataclasses import dataclass

import numpy as np

from cofit.common.config.load import build_config
from cofit.common.readings import Readings

DEADLINE = 1.0
TRUE_COEFFICIENTS = {"y[t-1]": 0.5, "u[t-1]": 1.0, "y[t-2]": -0.2, "u[t-2]": 0.5}


@dataclass
class Scenario:
    options: dict
    values: np.ndarray
    """Indexed by agent, step and column."""
    live: bool
    seconds_per_step: float
    faulty_names: frozenset = frozenset()
    """The agents whose data harms the others' fit."""

    @property
    def names(self):
        return [f"a{index}" for index in range(len(self.values))]

    @property
    def config(self):
        options = {"outputs": "y", "inputs": "u", "deadline": DEADLINE, "patience": 6 * DEADLINE} | self.options
        return build_config(options, {name: {} for name in self.names})

    def get_readings(self, agent_index):
        values = self.values[agent_index]
        return Readings(np.arange(len(values)), values)

    def fit_pooled(self, order, counted):
        """Return the least-squares coefficients and standard errors for the mask `counted` (agent by step)."""
        agent_count, step_count, _ = self.values.shape
        padded = np.concatenate([np.zeros((agent_count, order, 2)), self.values], axis=1)
        lags = np.concatenate(
            [padded[:, order - lag : order - lag + step_count] for lag in range(1, order + 1)], axis=2
        )
        agent, step = np.nonzero(counted)
        offsets = {
            "local": np.eye(agent_count)[agent],
            "shared": np.ones((len(agent), 1)),
            "none": lags[agent, step, :0],
        }
        root_weights = np.sqrt(self.options.get("forgetting", 1.0) ** (step_count - 1.0 - step))
        x = np.hstack([lags[agent, step], offsets[self.options["intercept"]]]) * root_weights[:, None]
        y = self.values[agent, step, 0] * root_weights
        inverse = np.linalg.pinv(x)
        variance = ((y - x @ (inverse @ y)) ** 2).sum() / (root_weights**2).sum()
        return (inverse @ y)[: 2 * order], np.sqrt(variance * ((inverse * root_weights) ** 2).sum(axis=1))[: 2 * order]

    def get_usable_mask(self, order):
        """Return the mask (agent by step) of the rows that the `gaps` option retains at `order`."""
        usable = np.ones(self.values.shape[:2], bool)
        usable[:, : order if self.options["gaps"] == "drop" else 0] = False
        return usable


def simulate_data(generator, agent_count, step_count):
    values = generator.standard_normal((agent_count, step_count + 2, 2))
    for step in range(2, step_count + 2):
        values[:, step, 0] += values[:, [step - 1, step - 2]].reshape(agent_count, 4) @ list(TRUE_COEFFICIENTS.values())
    return values[:, 2:]


def generate_scenario(seed, extra_agent_count=0):
    generator = np.random.default_rng(seed)

    def choose_value(*choices):
        return choices[generator.integers(len(choices))]

    agent_count = extra_agent_count + int(np.exp(generator.uniform(np.log(3), np.log(31))))
    stride, round_count, live = choose_value(1, 2, 4), choose_value(30, 45, 60), generator.random() < 0.25
    period = choose_value(0.1, 0.2, 0.2, 0.2 if live else None)
    options = {
        "order": choose_value(2, "power:0.3", "power:0.35", "log:1.0"),
        "gaps": choose_value("zero", "zero", "drop"),
        "capacity": 2,
        "intercept": choose_value("local", "shared", "none"),
        "forgetting": choose_value(1.0, 1.0, 0.99),
        "guard": generator.random() < 0.2,
        "topology": choose_value(
            "exponential", "exponential", "random", *(["ring", "complete"] if agent_count <= 8 else [])
        ),
        "steps_per_round": stride,
        "period": period,
    }
    return Scenario(options, simulate_data(generator, agent_count, stride * round_count), live, 0.2 / stride)


def generate_quarantine_scenario(seed):
    """Return the options of `seed` with the guard on, and 5 to 10 agents, of which one or two have faulty data."""
    scenario, generator = generate_scenario(seed), np.random.default_rng([seed, 1])
    agent_count, stride = int(generator.integers(5, 11)), 4
    values = simulate_data(generator, agent_count, stride * 60)
    faulty_indices = generator.choice(agent_count, 1 + (agent_count > 7), replace=False)
    for index in faulty_indices:
        values[index, :, generator.integers(2)] *= 1000  # other units for the output or the input
    options = scenario.options | {"guard": True, "steps_per_round": stride}
    return Scenario(options, values, scenario.live, 0.2 / stride, frozenset(f"a{index}" for index in faulty_indices))
