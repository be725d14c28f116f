"""Simulators for Example 2.1, with several kinds of input, and for Example 2.2."""

from typing import Any

import numpy as np
from scipy.signal import lfilter

from cofit.common.errors import InputError
from cofit.common.readings import Floats
from cofit.study.graphs import Graphs
from cofit.study.settings import GeometricSequence, Settings
from cofit.study.trial import Trial

_NEURAL_INPUT_COUNT = 3


def simulate_split_inputs(settings: Settings, seed: int) -> Trial:
    """Return a trial in which each agent excites one input with white noise scaled by (k + 1)^-fade; others are 0."""
    if settings.system:
        return _simulate_custom_system(settings, seed)
    generator, truth = np.random.default_rng(seed), settings.build_true_coefficients()
    inputs = generate_white_inputs(generator, settings, truth)
    noise = generator.standard_normal(inputs.shape[:2]) * settings.noise
    return _build_arx_trial(settings, seed, truth, simulate_open_loop(truth, inputs, noise), noise)


def simulate_sinusoidal_inputs(settings: Settings, seed: int) -> Trial:
    """Return a trial whose inputs are sinusoids, which excite only two lags each. Uniform noise keeps it bounded."""
    if settings.system:
        return _simulate_custom_system(settings, seed)
    generator, truth = np.random.default_rng(seed), settings.build_true_coefficients()
    frequencies = 0.5 / np.arange(1, truth.shape[1])
    phases = generator.uniform(0, 2 * np.pi, (settings.agents, len(frequencies)))
    inputs = np.sin(np.arange(settings.steps)[:, None, None] * frequencies + phases)
    noise = generator.uniform(-np.sqrt(3), np.sqrt(3), inputs.shape[:2]) * settings.noise
    return _build_arx_trial(settings, seed, truth, simulate_open_loop(truth, inputs, noise), noise)


def simulate_closed_loop(settings: Settings, seed: int, shared_gain: bool = False) -> Trial:
    """Return a trial with feedback u = -K y and no probing signal. K differs between agents unless `shared_gain`."""
    truth, agent_count = settings.build_true_coefficients(), settings.agents
    if truth.shape[1] == 1:
        raise InputError("truth: feedback needs an input; add one, such as u = [1.0, 0.5]")
    # Each input's gain is a cosine of a different frequency over the agents, so the gains are linearly independent.
    agent_indices = np.zeros(agent_count) if shared_gain else np.arange(agent_count)
    gains = (
        settings.gain
        * np.cos(np.pi / 2 * np.outer(agent_indices + 0.5, np.arange(1, truth.shape[1])) / agent_count) ** 2
    )
    noise = np.random.default_rng(seed).standard_normal((settings.steps, agent_count)) * settings.noise
    y = np.column_stack(
        [
            _apply_autoregression(
                truth[:, 0] - truth[:, 1:] @ gain, innovations, f"gain: agent {agent + 1}'s loop is unstable; lower it"
            )
            for agent, (gain, innovations) in enumerate(zip(gains, noise.T, strict=True))
        ]
    )[..., None]
    return _build_arx_trial(settings, seed, truth, np.concatenate([y, -gains * y], axis=2), noise)


def simulate_hidden_layer(settings: Settings, seed: int) -> Trial:
    """Return a trial from a teacher network with inputs in [-1, 1], the first of them partitioned among the agents."""
    if list(settings.truth) != ["h"]:
        raise InputError("truth: this study takes the output weights alone; write h = [...] or h = { first, decay }")
    generator, truth = np.random.default_rng(seed), settings.build_true_coefficients()[:, 1]
    if settings.layer and isinstance(settings.truth["h"], GeometricSequence):
        truth = truth[: len(settings.layer)]
    input_count = len(settings.layer[0]) - 1 if settings.layer else _NEURAL_INPUT_COUNT
    readings = generator.uniform(-1, 1, (settings.steps, settings.agents, 1 + input_count))
    readings[..., 1] = (readings[..., 1] + 1 + 2 * np.arange(settings.agents)) / settings.agents - 1
    trial_options = _build_trial_options(settings, seed)
    trial_options.update(kind="features", layer=settings.layer, activation=settings.activation)
    mean = Trial(readings, truth, **trial_options).mean
    readings[..., 0] = mean[..., 0] + generator.standard_normal(readings.shape[:2]) * settings.noise
    return Trial(readings, truth, mean, **trial_options)


def generate_white_inputs(generator: np.random.Generator, settings: Settings, truth: Floats) -> Floats:
    """Return inputs by step, agent and column. Each agent has fading white noise in one column and 0 in the others."""
    input_count = truth.shape[1] - 1
    is_excited = np.arange(settings.agents)[:, None] % max(input_count, 1) == np.arange(input_count)
    amplitude = np.arange(1.0, settings.steps + 1)[:, None] ** -settings.fade
    return np.asarray(
        (amplitude * generator.standard_normal((settings.steps, settings.agents)))[..., None] * is_excited
    )


def simulate_open_loop(truth: Floats, inputs: Floats, noise: Floats) -> Floats:
    """Return the readings of system (3) with coefficients `truth`, indexed by step, agent and column."""
    driving_signal = noise.copy()
    for agent, column in zip(*np.nonzero(inputs.any(axis=0)), strict=True):
        driving_signal[1:, agent] += np.convolve(inputs[:, agent, column], truth[:, 1 + column])[
            : len(driving_signal) - 1
        ]
    y = _apply_autoregression(
        truth[:, 0], driving_signal, "truth: the lags of y make the system unstable; make them smaller"
    )
    return np.concatenate([y[..., None], inputs], axis=2)


def _apply_autoregression(lags: Floats, driving_signal: Floats, error_message: str) -> Floats:
    """Return the response of the autoregression `lags` to `driving_signal`; raise InputError if it diverges."""
    y: Floats = lfilter([1.0], [1.0, *-lags], driving_signal, axis=0)
    if not np.abs(y).max() <= 1e6 * np.abs(driving_signal).max():
        raise InputError(error_message)
    return y


def _build_arx_trial(settings: Settings, seed: int, truth: Floats, readings: Floats, noise: Floats) -> Trial:
    return Trial(readings, truth.ravel(), readings[..., 0] - noise, **_build_trial_options(settings, seed))


def _simulate_custom_system(settings: Settings, seed: int) -> Trial:
    """Return the trial from the `settings.system` callback, with the study's order, beta and topology applied."""
    assert settings.system
    trial = settings.system(np.random.default_rng(seed), settings.steps, settings.agents)
    if not isinstance(trial, Trial) or (trial.step_count, trial.agent_count) != (settings.steps, settings.agents):
        raise InputError("system: system(random, steps, agents) must return a Trial with that many steps and agents")
    return trial.but(**_build_trial_options(settings, seed))


def _build_trial_options(settings: Settings, seed: int) -> dict[str, Any]:
    """Return the Trial keyword arguments that `settings` determine."""
    graphs = Graphs(settings.topology, settings.agents, settings.loss, seed)
    return {"order": settings.order[0], "beta": settings.beta, "topology": graphs}
