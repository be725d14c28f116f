"""Compares the studies' fast paths with `cofit.fit` and Algorithm 1, and their series with the definitions."""

import doctest
import math

import numpy as np
import pytest

import cofit
from cofit import InputError
from cofit.study import Graphs, Trial, algorithm_1, baselines, estimates, predictions, quantities, regrets
from cofit.study import trial as trial_module
from cofit.study.diffusion import iterate_diffused_moments, solve_agents

from support import literal_algorithm

STEP_COUNT, AGENT_COUNT = 150, 5
CYCLE = literal_algorithm.build_directed_cycle(AGENT_COUNT)


def compute_lag_count(t):
    return max(1, math.floor(math.log(max(t, 1)) ** 1.5))


@pytest.fixture(autouse=True, params=[1 << 20, 5000], ids=["one block", "many blocks"])
def block_size(request, monkeypatch):
    monkeypatch.setattr(trial_module, "MAX_BLOCK_ELEMENTS", request.param)


@pytest.fixture(scope="module")
def system():
    """Readings, truth and conditional mean for two outputs and one input, with more true lags than the model has."""
    generator, lag_count = np.random.default_rng(1), 14
    truth = generator.normal(size=(3 * lag_count, 2)) * 0.2 * 0.9 ** np.arange(3 * lag_count)[:, None]
    readings, mean = generator.normal(size=(STEP_COUNT, AGENT_COUNT, 3)), np.zeros((STEP_COUNT, AGENT_COUNT, 2))
    for k in range(STEP_COUNT):
        mean[k] = literal_algorithm.build_arx_regressors(readings[: k + 1], lag_count)[k] @ truth
        readings[k, :, :2] += mean[k]
    return readings, truth, mean


@pytest.fixture
def trial(system):
    return Trial(*system[:2], outputs=2, topology=CYCLE, beta=3.0, initial=0.1)


def run_reference(readings, t, graphs=CYCLE, lag_count=None):
    phi = literal_algorithm.build_arx_regressors(readings, lag_count or compute_lag_count(t))[:t]
    return algorithm_1(phi, readings[:t, :, :2], graphs, 3.0, 0.1)


def test_vectorized_algorithm_1_matches_loop_implementation(system):
    phi, y = literal_algorithm.build_arx_regressors(system[0], 3), system[0][..., :2]
    theta, predicted = literal_algorithm.run_algorithm_1(phi, y, CYCLE, 3.0, np.full((9, 2), 0.1))
    np.testing.assert_allclose(run_reference(system[0], STEP_COUNT, lag_count=3).theta, theta, atol=1e-11)
    np.testing.assert_allclose(run_reference(system[0], STEP_COUNT, lag_count=3).predictions, predicted, atol=1e-11)


@pytest.mark.parametrize("loss", [0.0, 0.2])
@pytest.mark.parametrize("topology", ["exponential", "ring", "complete", "random", "alone", CYCLE])
def test_estimates_and_predictions_match_algorithm_1(trial, topology, loss):
    trial, times = trial.but(topology=Graphs(topology, AGENT_COUNT, loss, seed=4)), [1, 7, 33, STEP_COUNT]
    for t, theta in zip(times, estimates(trial, times), strict=True):
        expected = run_reference(trial.readings, t, trial.graphs.between(0, t))
        np.testing.assert_allclose(theta, expected.theta, atol=1e-9)
    np.testing.assert_allclose(predictions(trial), expected.predictions, atol=1e-9)


@pytest.mark.parametrize("loss", [0.0, 0.3])
def test_sparse_mixing_matches_algorithm_1(loss):
    readings = np.random.default_rng(0).normal(size=(40, 13, 5))
    trial = Trial(readings, kind="linear", order=4, topology=Graphs("ring", 13, loss))
    expected = algorithm_1(readings[..., 1:], readings[..., :1], trial.graphs.between(0, 40), 1.0)
    np.testing.assert_allclose(predictions(trial), expected.predictions, atol=1e-11)


@pytest.mark.parametrize("keys", [{}, {"kind": "features", "order": "power:0.5", "seed": 3}])
def test_estimates_and_synchronized_predictions_match_fit(trial, keys):
    trial = trial.but(**keys)
    sites = {f"s{i}": dict(zip(["y1", "y2", "u"], trial.readings[:, i].T, strict=True)) for i in range(AGENT_COUNT)}
    result = cofit.fit(
        sites,
        outputs=["y1", "y2"],
        inputs="u",
        intercept="none",
        gaps="zero",
        guard=False,
        topology=[graph.tolist() for graph in CYCLE],
        steps_per_round=1,
        settle=False,
        capacity=trial.column_count,
        **trial.model_keys,
    )
    prediction_errors = predictions(trial, synchronized=True) - trial.readings[..., :2]
    for i, (agent, theta) in enumerate(zip(result.agents.values(), estimates(trial, [STEP_COUNT])[0], strict=True)):
        actual = [list(terms.values()) for terms in agent["coefficients"].values()]
        np.testing.assert_allclose(actual, theta.T, atol=1e-11)
        # An agent scores only rows that have a previous reading, so the first row is excluded.
        np.testing.assert_allclose(
            list(agent["rmse"].values()), np.sqrt((prediction_errors[1:, i] ** 2).mean(axis=0)), rtol=1e-10
        )


def test_predictions_are_accurate_when_prior_is_below_rounding_error():
    x = np.random.default_rng(0).normal(size=(30, 2, 1)) * 1e6
    trial = Trial(np.dstack([2 * x, x, x]), kind="linear", order=2, beta=1e12)
    np.testing.assert_allclose(predictions(trial)[1:], 2 * x[1:], rtol=1e-6)


def test_quantities_match_definitions(system, trial):
    readings, truth, mean = system
    np.testing.assert_allclose(trial.mean, mean, atol=1e-12)
    times, mixing_rounds = [5, 40, 41, STEP_COUNT], AGENT_COUNT * trial.graphs.joint_rounds
    actual = quantities(trial, times)
    for index, t in enumerate(times):
        p, full_phi = 3 * compute_lag_count(t), literal_algorithm.build_arx_regressors(readings, 14)[:t]
        phi, prior = full_phi[..., :p], np.eye(p) / 3
        errors = [
            np.linalg.norm(np.pad(theta, ((0, 42 - p), (0, 0))) - truth, 2) ** 2
            for theta in run_reference(readings, t).theta
        ]
        lambda_min = np.linalg.eigvalsh(
            sum((phi[k].T @ phi[k] for k in range(t) if k <= t - mixing_rounds - 2), prior)
        )[0]
        local_lambda_min = max(np.linalg.eigvalsh(phi[:, i].T @ phi[:, i] + prior)[0] for i in range(AGENT_COUNT))
        r, s = 1 + (phi**2).sum(), ((full_phi[..., p:] @ truth[p:]) ** 2).sum()
        gamma, noise = (
            sum(map(np.linalg.norm, truth[p:])) ** 2,
            AGENT_COUNT * (math.log(t) * math.log(math.log(t))) ** 2,
        )
        assert {name: values[index] for name, values in actual.items()} == pytest.approx(
            {
                "p": p,
                "error": np.mean(errors),
                "worst_error": max(errors),
                "lambda_min": lambda_min,
                "r": r,
                "s": s,
                "gamma": gamma,
                "bound_30": (p * math.log(r) + s + noise) / lambda_min + gamma,
                "bound_38": p * math.log(t) / lambda_min,
                "ratio_42": p * math.log(t) / lambda_min,
                "ratio_43": p * math.log(t) / local_lambda_min,
            },
            rel=1e-8,
        )


def test_regrets_match_reruns_of_algorithm_1(system, trial):
    readings, _, mean = system
    regret_by_lag_count = {
        lag_count: ((run_reference(readings, STEP_COUNT, lag_count=lag_count).predictions - mean) ** 2).sum(axis=(1, 2))
        for lag_count in range(1, compute_lag_count(STEP_COUNT) + 1)
    }
    times = [3, 20, 77, STEP_COUNT]
    actual, estimation_series = regrets(trial, times), quantities(trial, times)
    np.testing.assert_allclose(
        actual["regret"], [regret_by_lag_count[compute_lag_count(t)][:t].sum() for t in times], rtol=1e-9
    )
    synchronized_regret = np.cumsum([regret_by_lag_count[compute_lag_count(k)][k] for k in range(STEP_COUNT)])
    np.testing.assert_allclose(actual["synchronized"], synchronized_regret[np.array(times) - 1], rtol=1e-9)
    p, log = estimation_series["p"], np.log(times)
    np.testing.assert_allclose(
        actual["bound_5_7"],
        p * (estimation_series["bound_30"] - estimation_series["gamma"]) * estimation_series["lambda_min"],
    )
    np.testing.assert_allclose([actual["bound_5_9"], actual["bound_5_10"]], [p**2 * log, p**3 * log])
    phi = literal_algorithm.build_arx_regressors(readings, compute_lag_count(20))
    covariances = [run_reference(readings, k, lag_count=compute_lag_count(20)).covariance for k in range(20)]
    assert actual["leverage"][1] == pytest.approx(
        np.einsum("kip,kipq,kiq->ki", phi[:20], covariances, phi[:20]).max() / p[1]
    )


def test_lost_message_weight_is_added_to_self_weight():
    lossless, lossy = Graphs("ring", 6).between(0, 4000), Graphs("ring", 6, loss=0.25, seed=2)
    matrices, off_diagonal = lossy.between(0, 4000), ~np.eye(6, dtype=bool)
    np.testing.assert_allclose(matrices.sum(axis=2), 1)
    assert matrices[:, off_diagonal].sum() / lossless[:, off_diagonal].sum() == pytest.approx(0.75, abs=0.01)
    np.testing.assert_array_equal(lossy.between(1234, 1240), matrices[1234:1240])


def test_zero_padding_matches_padded_matrix_recursion(trial):
    trial, state = trial.but(initial=0.0), np.zeros((AGENT_COUNT, 5, 5))
    for k in range(STEP_COUNT):
        z = np.hstack(
            [trial.readings[k, :, :2], literal_algorithm.build_arx_regressors(trial.readings, compute_lag_count(k))[k]]
        )
        pad_width = z.shape[1] - state.shape[1]
        state = np.pad(state, ((0, 0), (0, pad_width), (0, pad_width))) + z[:, :, None] * z[:, None]
        state = np.tensordot(CYCLE[k % 3], state, 1)
    expected = np.linalg.solve(state[:, 2:, 2:] + np.eye(state.shape[1] - 2) / 3, state[:, 2:, :2])
    np.testing.assert_allclose(
        solve_agents(trial.model, next(iterate_diffused_moments(trial, [STEP_COUNT], padded=True))),
        expected,
        atol=1e-11,
    )


@pytest.mark.parametrize(
    ("baseline", "setting"),
    [
        ("averaged_rls", "forgetting 1"),
        ("averaged_rls", "forgetting 0.973333"),
        ("diffusion_lms", "step 0.5 / (1 + k/150)"),
    ],
)
def test_adaptive_baselines_match_textbook_recursions(trial, baseline, setting):
    phi, y = (
        literal_algorithm.build_arx_regressors(trial.readings, compute_lag_count(STEP_COUNT)),
        trial.readings[..., :2],
    )
    forgetting = 1.0 if setting.endswith(" 1") else 1 - 4 / STEP_COUNT
    theta, covariance = np.full((AGENT_COUNT, phi.shape[2], 2), 0.1), [3 * np.eye(phi.shape[2])] * AGENT_COUNT
    for k in range(STEP_COUNT):
        for i, row in enumerate(phi[k]):
            gain = covariance[i] @ row / (forgetting + row @ covariance[i] @ row)
            covariance[i] = (covariance[i] - np.outer(gain, row @ covariance[i])) / forgetting
            if baseline == "diffusion_lms":
                gain = 0.5 / (1 + k / 150) * row / (1 / 3 + row @ row)
            theta[i] += np.outer(gain, y[k, i] - row @ theta[i])
        theta = np.tensordot(CYCLE[k % 3], theta, 1)
    actual = getattr(baselines, f"evaluate_{baseline}")(trial, [10, STEP_COUNT])[setting][-1]
    assert actual == pytest.approx(trial.compute_error(theta).mean(), rel=1e-9)


def test_central_alone_and_fixed_order_baselines_match_algorithm_1(trial):
    actual = baselines.evaluate_methods(trial, [STEP_COUNT])
    for name, setting, graphs, lag_count in (
        ("central", "beta 3", [np.full((AGENT_COUNT, AGENT_COUNT), 1 / AGENT_COUNT)], None),
        ("alone", "beta 3", [np.eye(AGENT_COUNT)], None),
        ("fixed_order", "order 4", CYCLE, 4),
    ):
        expected = trial.compute_error(run_reference(trial.readings, STEP_COUNT, graphs, lag_count).theta).mean()
        assert actual[name][setting][0] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda readings: Trial(readings[0]), r"expected \(steps, agents"),
        (lambda readings: Trial(readings * np.nan), "NaN"),
        (lambda readings: Trial([["a"]]), "array of numbers"),
        (lambda readings: Trial(readings, forgetting=0.9), "takes no 'forgetting'"),
        (lambda readings: Trial(readings, beta=None), "a number for beta"),
        (lambda readings: Trial(readings, np.ones((3, 2))), r"truth: got shape \(3, 2\); expected \(terms, 1\)"),
        (lambda readings: Trial(readings, [1.0], np.ones(4)), "mean: got shape"),
        (lambda readings: Trial(readings, topology=Graphs("ring", 7)), "7 agents"),
        (lambda readings: Trial(readings, np.ones(5), kind="linear").mean, "5 rows"),
        (lambda readings: quantities(Trial(readings), [5]), "give the trial a `truth`"),
        (lambda readings: estimates(Trial(readings), [9, 5]), "strictly increasing integers"),
        (lambda readings: estimates(Trial(readings), [21]), "from 1 to 20"),
        (lambda readings: predictions(Trial(readings, order="auto")), "in advance"),
    ],
)
def test_invalid_trials_are_rejected(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call(np.ones((20, 3, 2)))


@pytest.mark.parametrize("module", ["graphs", "literal"])
def test_doctests_pass(module):
    outcome = doctest.testmod(getattr(cofit.study, module))
    assert outcome.attempted and not outcome.failed
