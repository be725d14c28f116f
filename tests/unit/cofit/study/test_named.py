"""Tests the named studies at small sizes: their documents, their simulated systems, and custom settings."""

import doctest
import json
import re

import numpy as np
import pytest
from click.testing import CliRunner

from cofit import InputError, study
from cofit.cli.study import command
from cofit.study import STUDIES, Trial, algorithm_1, run, runner, systems
from cofit.study.conversion import convert_to_builtins
from cofit.study.settings import Settings

from support import literal_algorithm
from support.environment import ROOT

SMALL_SETTINGS = {"steps": 60, "repeats": 2, "jobs": 1}
CYCLE = literal_algorithm.build_directed_cycle(4)
CUSTOM_TOML = f"""steps = 80
seeds = [7, 3]
order = 2
beta = 5.0
topology = {json.dumps([graph.tolist() for graph in CYCLE])}

[truth]
y = [0.5, -0.2]
"Außen °C" = {{ first = 1.0, decay = 0.5 }}
"""


def build_settings(name, **changes):
    return Settings(**STUDIES[name].defaults | changes)


def run_command(*arguments):
    return CliRunner().invoke(command, [*map(str, arguments)], catch_exceptions=False).stdout


@pytest.mark.parametrize("name", STUDIES)
def test_study_produces_document_table_and_figure(name):
    outcome = run(name, **SMALL_SETTINGS)
    assert json.loads(json.dumps(outcome, allow_nan=False))["t"][-1] == 60
    for series, values in outcome["series"].items():
        band = outcome["bands"][series]
        assert len(values) == len(band["low"]) == len(band["high"]) == len(outcome["t"])
        assert band["low"][-1] <= band["high"][-1]
        assert re.search(rf"^{re.escape(series)} +\d", str(outcome), re.M)
    for axes, panel in zip(outcome.figure().axes, outcome["panels"], strict=True):
        assert len(axes.collections) == len(panel["series"]) > 0
        for line, series in zip(axes.lines, panel["series"], strict=False):
            np.testing.assert_array_equal(line.get_ydata(), outcome.array(series))


def test_command_output_matches_python_result_and_figure_is_saved(tmp_path):
    output = run_command(
        "cooperation", "--steps=40", "--repeats=1", "--seed=5", "--json", "--figure", tmp_path / "f.png"
    )
    assert json.loads(output) == json.loads(json.dumps(run("cooperation", steps=40, seeds=[5])))
    assert list(json.loads(output)["series"]) == [
        *("diffusion", "central", "alone", "zero_padding", "fixed_order", "auto_order", "diffusion_lms", "averaged_rls")
    ]
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")
    assert [line.split()[0] for line in run_command().splitlines()] == list(STUDIES)


def test_series_is_mean_over_seeds():
    first, second = (run("feedback", steps=60, seeds=seed).array("diffusion") for seed in (4, 5))
    combined = run("feedback", seed=4, **SMALL_SETTINGS)
    assert (first != second).all()
    np.testing.assert_allclose(combined.array("diffusion"), (first + second) / 2)
    np.testing.assert_allclose(combined["bands"]["diffusion"]["low"], np.quantile([first, second], 0.1, axis=0))


def test_baseline_uses_setting_with_lowest_mean_final_error():
    runs = [{"a": [0, 1.0], "b": [9, 2.0], "c": [0, np.nan]}, {"a": [0, 5.0], "b": [9, 3.0], "c": [0, 0.0]}]
    summary = runner.summarize_repeats(
        STUDIES["cooperation"], [{"baseline": errors_by_setting} for errors_by_setting in runs]
    )
    assert (summary["tuned"], summary["series"]) == ({"baseline": "b"}, {"baseline": [9, 2.5]})


@pytest.mark.parametrize(
    ("name", "system"),
    [
        ("cooperation", systems.simulate_split_inputs),
        ("weak-excitation", systems.simulate_split_inputs),
        ("regret", systems.simulate_sinusoidal_inputs),
        ("feedback", systems.simulate_closed_loop),
    ],
)
def test_system_matches_example_2_1_with_configured_white_noise(name, system):
    trial = system(build_settings(name, steps=1000), 0)
    phi = literal_algorithm.build_arx_regressors(trial.readings, 80)[..., : len(trial.truth)]
    np.testing.assert_allclose(trial.mean, phi @ trial.truth, atol=1e-12)
    noise = trial.readings[..., 0] - trial.mean[..., 0]
    assert noise.std() == pytest.approx(0.5, rel=0.05)
    assert abs(np.corrcoef(noise[1:].ravel(), noise[:-1].ravel())[0, 1]) < 0.06


@pytest.mark.parametrize(
    ("name", "system"), [("cooperation", systems.simulate_split_inputs), ("feedback", systems.simulate_closed_loop)]
)
def test_regressors_have_full_rank_only_when_pooled(name, system):
    phi = literal_algorithm.build_arx_regressors(system(build_settings(name, steps=300), 0).readings, 3)
    ranks = [np.linalg.matrix_rank(phi[:, agent]) for agent in range(phi.shape[1])]
    assert max(ranks) < np.linalg.matrix_rank(np.vstack(phi)) == phi.shape[2]


def test_fading_inputs_converge_only_if_condition_42_holds():
    outcome = run("weak-excitation", steps=10_000, repeats=1)
    relative_change = {
        name: values[-1] / values[outcome["t"].index(1000)] for name, values in outcome["series"].items()
    }
    assert max(relative_change["lambda_min_over_t"], relative_change["ratio_42"], relative_change["error"]) < 0.8
    assert min(relative_change["ratio_43"], relative_change["too_weak/ratio_42"]) > 1.5
    assert outcome.last("too_weak/error") > 20 * outcome.last("error")


def test_closed_loop_identification_requires_distinct_controllers():
    outcome = run("feedback", steps=5000, repeats=1)
    assert min(outcome.last("alone"), outcome.last("same_controller")) > 20 * outcome.last("diffusion")


def test_slower_mixing_and_message_loss_increase_distance_to_central_fit():
    outcome = run("network", steps=400, repeats=1)
    assert outcome.last("complete/error") == pytest.approx(outcome.last("central/error"), rel=1e-9)
    for names in (["exponential", "seldom"], ["exponential", "loss:0.1", "loss:0.3"]):
        assert (np.diff([outcome.last(f"{name}/to_central") for name in names]) > 0).all()
    # Of the offsets 1, 2, 4 and 8, only offset 1 connects all 12 agents.
    assert [outcome["constants"][f"{name}/L"] for name in ("ring", "exponential", "seldom")] == [1, 4, 64]


def test_diffusion_learns_function_from_partitioned_inputs():
    outcome = run("neural", steps=1500, repeats=1)
    assert outcome.last("alone") / 50 > outcome.last("diffusion") == pytest.approx(outcome.last("central"), rel=0.1)


def test_settings_from_file_and_python_are_equivalent(tmp_path):
    path = tmp_path / "own.toml"
    path.write_bytes(CUSTOM_TOML.replace("\n", "\r\n").encode("utf-8-sig"))
    from_file = json.loads(run_command("cooperation", path, "--jobs", 1, "--json"))
    truth = {"y": np.array([0.5, -0.2]), "u": 0.5 ** np.arange(60)}
    options = {"steps": 80, "order": 2, "beta": 5.0, "truth": truth, "topology": CYCLE}
    from_python = run("cooperation", seeds=np.array([7, 3]), jobs=1, **options)
    np.testing.assert_allclose(from_file["series"]["diffusion"], from_python.array("diffusion"))

    errors, true_coefficients = [], np.column_stack([np.pad(truth["y"], (0, 58)), truth["u"]]).ravel()
    for seed in (7, 3):
        readings = systems.simulate_split_inputs(
            build_settings("cooperation", agents=4, **convert_to_builtins(options)), seed
        ).readings
        theta, _ = literal_algorithm.run_algorithm_1(
            literal_algorithm.build_arx_regressors(readings, 2), readings[..., :1], CYCLE, 5.0
        )
        errors.append(((np.pad(theta[..., 0], ((0, 0), (0, 116))) - true_coefficients) ** 2).sum(axis=1).mean())
    assert from_file["series"]["diffusion"][-1] == pytest.approx(np.mean(errors))
    overridden = run("feedback", path, steps=30, repeats=1)["settings"]
    assert (overridden["steps"], overridden["seeds"], overridden["agents"]) == (30, [0], 4)


def test_single_matrix_defines_static_topology():
    outcome = run("feedback", topology=np.full((3, 3), 1 / 3), **SMALL_SETTINGS)
    assert outcome["series"] == run("feedback", topology="complete", agents=3, **SMALL_SETTINGS)["series"]


def test_custom_system_supports_multiple_outputs():
    truth = np.array([[1.0, 0.5], [-1.0, 2.0]])

    def simulate_system(generator, step_count, agent_count):
        x = generator.normal(size=(step_count, agent_count, 2))
        return Trial(np.dstack([x @ truth + generator.normal(size=x.shape), x]), truth, outputs=2, kind="linear")

    outcome = run("convergence", system=simulate_system, order=2, topology="complete", steps=50, seeds=9)
    readings = simulate_system(np.random.default_rng(9), 50, 4).readings
    theta = algorithm_1(readings[..., 2:], readings[..., :2], np.full((1, 4, 4), 0.25), 1.0).theta
    assert outcome.last("2/error") == pytest.approx(np.linalg.norm(theta[0] - truth, 2) ** 2)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("coperation", "", "'cooperation'"),
        ("cooperation", "steps = ", "not valid TOML"),
        ("cooperation", "step = 50", "takes no 'step'.*'steps'"),
        ("cooperation", "gain = 0.5", "takes no 'gain'"),
        ("cooperation", "\nsteps = 3", "line 2, column 1: steps"),
        ("cooperation", "steps = 1_000_000_000", "lower the steps"),
        ("cooperation", 'order = "auto"', "in advance"),
        ("cooperation", "order = [2, 3]", "takes one order"),
        ("cooperation", "order = 1_000_000_000\nrepeats = 1", "the limit is"),
        ("cooperation", "noise = [1, 2]", "2 values of noise for 6 agents"),
        ("cooperation", "seeds = [1, 1]", "given twice"),
        ("cooperation", "seeds = [1]\nrepeats = 2", "give one of them"),
        ("cooperation", "topology = [[0.5, 0.5], [0.4, 0.5]]", "row 2 .* sums to 0.9"),
        ("cooperation", "topology = [[1, 0], [0, 1]]", "not strongly connected"),
        ("cooperation", "[truth]\ny = 0.5", r"write y = \[0.5"),
        ("cooperation", "[truth]\ny = { first = 1 }", r"write y = \[0.5"),
        ("cooperation", "[truth]\ny = [0.5]\nseeds = [1, 2]", r"move it above \[truth\]"),
        ("cooperation", "[truth]\ny = [1.5]", "unstable"),
        ("feedback", "gain = 3\nsteps = 200", "loop is unstable"),
        ("feedback", "[truth]\ny = [0.5]", "needs an input"),
        ("neural", "[truth]\ny = [0.5]", "output weights alone"),
        ("neural", 'layer = "absent.csv"', "No such file"),
        ("coverage", 'order = "log:1.5"', "give a number"),
        ("coverage", "order = 1_000_000_000", "lower the order"),
    ],
)
def test_invalid_settings_are_rejected(tmp_path, name, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        run(name, tmp_path / "bad.toml", jobs=1)


@pytest.mark.parametrize(
    ("figure", "message"), [("f.txt", "must end in"), ("absent/f.png", "the directory .* does not exist")]
)
def test_invalid_figure_path_is_rejected_before_run(tmp_path, monkeypatch, figure, message):
    monkeypatch.setattr("cofit.cli.study.run", lambda *_, **__: pytest.fail("the study ran"))
    with pytest.raises(InputError, match=message):
        run_command("regret", "--figure", tmp_path / figure)


def test_runner_doctests_pass():
    outcome = doctest.testmod(runner)
    assert outcome.attempted and not outcome.failed


def test_docs_list_all_keys_flags_and_functions_and_examples_run(tmp_path):
    page = (ROOT / "docs/studies.md").read_text()
    flags = {option.name for option in command.params} - {"name", "file", "as_json"}
    assert flags - {"jobs", "figure"} == Settings.model_fields.keys() - {"seeds", "truth", "system"}
    for name in (*Settings.model_fields, *flags, *study.__all__):
        assert re.search(rf"`(--)?{name}[`(]", page), name
    for name in STUDIES:
        assert f"(img/{name}.png)" in page and (ROOT / f"docs/img/{name}.png").exists()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    (tmp_path / "own.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.S)[1])
    assert "3 agents, 50 steps, mean of 3 runs" in run_command(
        "convergence", tmp_path / "own.toml", "--steps=50", "--jobs=1"
    )


@pytest.mark.parametrize("name", ["convergence", "weak-excitation"])
def test_findings_contain_no_nan_for_disconnected_graphs(name):
    findings = run(name, topology="alone", **SMALL_SETTINGS)["findings"]
    assert findings and "nan" not in " ".join(findings)
