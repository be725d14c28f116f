"""Verifies the claims of docs/studies.md at full size, and runs studies on worker processes."""

import math
import os

import joblib
import numpy as np
import pytest

import cofit
from cofit.study import STUDIES, Trial, estimates, quantities, run, systems
from cofit.study.diffusion import iterate_diffused_moments, solve_agents
from cofit.study.named.coverage import fit_settled_network, simulate_sites
from cofit.study.settings import Settings

from support.processes import run_cofit, run_cofit_json

pytestmark = pytest.mark.timeout(1200)  # each test takes up to 60 s of CPU, and the machine may be loaded

ORDER_RULES = ["log:1.5", "power:0.3"]
COVERAGE_SETTINGS = Settings(**STUDIES["coverage"].defaults)


def fit_readings(readings, **options):
    """Return the coefficients and standard errors of `cofit.fit` on `readings`, each indexed by agent and term."""
    columns = ["y", *(f"u{number}" for number in range(1, readings.shape[2]))]
    sites = {f"s{i}": dict(zip(columns, readings[:, i].T, strict=True)) for i in range(readings.shape[1])}
    agents = cofit.fit(sites, outputs="y", inputs=columns[1:], **options).agents.values()
    return (np.array([list(agent[key]["y"].values()) for agent in agents]) for key in ("coefficients", "stderr"))


def is_bounded(outcome, name):
    """Return whether the maximum of series `name` for t in (1e4, 1e5] is at most its maximum for t in [1e3, 1e4]."""
    t, values = np.array(outcome["t"]), outcome.array(name)
    assert t[-1] == 100_000
    return values[t > 10_000].max() <= values[(t >= 1000) & (t <= 10_000)].max()


@pytest.mark.system
def test_diffusion_error_is_near_central_and_far_below_local():
    outcome = run("cooperation")
    final_errors = {name: values[-1] for name, values in outcome["series"].items()}
    assert final_errors["diffusion"] <= 1.1 * final_errors["central"]
    assert final_errors["alone"] >= 50 * final_errors["diffusion"]
    better_methods = {line.split()[0] for line in outcome["findings"] if " wins: " in line}
    assert (
        better_methods
        == {name for name in final_errors if final_errors[name] < final_errors["diffusion"]}
        >= {"fixed_order"}
    )


@pytest.mark.system
def test_error_to_bound_ratio_is_bounded_except_with_zero_padding():
    outcome = run("convergence", jobs=1)
    for rule in ORDER_RULES:
        assert is_bounded(outcome, f"{rule}/error_over_30")
        assert is_bounded(outcome, f"{rule}/error_over_38")
        assert not is_bounded(outcome, f"{rule}/padding_over_38")


@pytest.mark.system
def test_fit_meets_bound_after_order_increase_unlike_zero_padding():
    step_count = math.ceil(math.exp(39 ** (1 / 1.5))) + 2  # the last order increase of log:1.5 before t = 100,000
    trial = systems.simulate_split_inputs(Settings(**STUDIES["convergence"].defaults | {"steps": step_count}), 0)
    theta, _ = fit_readings(trial.readings, order="log:1.5", beta=1.0, intercept="none", gaps="zero", capacity=6)
    error = trial.compute_error(theta[..., None]).max()
    assert error == pytest.approx(trial.compute_error(estimates(trial, [step_count])[0]).mean(), rel=0.01)
    assert error < 0.01 * quantities(trial, [step_count])["bound_38"][0]
    assert (
        trial.compute_error(
            solve_agents(trial.model, next(iterate_diffused_moments(trial, [step_count], padded=True)))
        ).mean()
        > 10 * error
    )


@pytest.mark.system
def test_regret_to_bound_ratio_is_bounded_without_excitation():
    outcome = run("regret", repeats=1)
    assert is_bounded(outcome, "log:1.5/synchronized_over_5_10")
    for rule in ORDER_RULES:
        assert outcome.last(f"{rule}/lambda_min") < 3
        for name in ("regret_over_5_7", "regret_over_5_9", "leverage", "regret_per_row"):
            assert is_bounded(outcome, f"{rule}/{name}")


@pytest.mark.parametrize(("topology", "forgetting"), [("ring", 1.0), ("exponential", 0.99), ("random", 0.995)])
def test_coverage_study_intervals_match_fit(topology, forgetting):
    readings = simulate_sites(COVERAGE_SETTINGS, 0, unequal_noise=True)[0][:300]
    actual = fit_readings(readings, order=2, forgetting=forgetting, topology=topology, steps_per_round=20)
    for agents, expected in zip(
        actual, list(fit_settled_network(readings, 2, forgetting, [100, 300]))[-1], strict=True
    ):
        np.testing.assert_allclose(agents, np.tile(expected, (6, 1)), rtol=1e-9)


@pytest.mark.system
def test_intervals_cover_93_to_97_percent_for_every_term_in_every_case():
    outcome = run("coverage")
    assert outcome["settings"]["repeats"] == 1000
    for band in outcome["bands"].values():
        assert 0.93 <= band["low"][-1] <= band["high"][-1] <= 0.97


@pytest.mark.system
def test_fit_on_a_ring_with_forgetting_and_unequal_noise_covers_93_to_97_percent():
    is_covered, short_settings = [], COVERAGE_SETTINGS.model_copy(update={"steps": 600})
    for seed in range(1000):
        readings, truth = simulate_sites(short_settings, seed, unequal_noise=True)
        theta, stderr = fit_readings(readings, order=2, forgetting=0.995, topology="ring", steps_per_round=150)
        is_covered.append(abs(theta - truth) < 1.96 * stderr)
    coverage = np.mean(is_covered, axis=0)
    assert 0.93 <= coverage.min() <= coverage.max() <= 0.97


@pytest.mark.system
def test_worker_processes_give_same_result_and_error():
    arguments = ("study", "feedback", "--steps", 200, "--repeats", 3, "--jobs", 2)
    assert run_cofit_json(*arguments)["series"] == run("feedback", steps=200, repeats=3, jobs=1)["series"]
    completed = run_cofit(*arguments, "--gain", 3)
    assert (completed.returncode, completed.stdout) == (2, "")
    assert "loop is unstable" in completed.stderr and "Traceback" not in completed.stderr


@pytest.mark.system
def test_dask_runs_repeats_on_its_workers(tmp_path):
    from distributed import Client

    def simulate_system(generator, step_count, agent_count):
        (tmp_path / str(os.getpid())).touch()
        x = generator.normal(size=(step_count, agent_count, 2))
        return Trial(
            np.dstack([x @ [1, 2] + generator.normal(size=(step_count, agent_count)), x]), [1, 2], kind="linear"
        )

    options = {"system": simulate_system, "steps": 100, "repeats": 5}
    cluster_options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    expected = run("cooperation", jobs=1, **options)  # run first, because Dask changes the BLAS thread variables
    (tmp_path / str(os.getpid())).unlink()
    with Client(**cluster_options, local_directory=tmp_path / "dask") as client, joblib.parallel_config(backend="dask"):
        distributed_outcome, worker_pids = run("cooperation", **options), set(client.run(os.getpid).values())
    observed_pids = {int(path.name) for path in tmp_path.glob("[0-9]*")}
    assert observed_pids and observed_pids <= worker_pids - {os.getpid()}
    assert distributed_outcome == expected
