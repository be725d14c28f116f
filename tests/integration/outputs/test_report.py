"""The HTML report, and the artifacts that each command writes."""

import re
import shutil
import signal
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from statsmodels.api import OLS, add_constant
from statsmodels.stats.diagnostic import acorr_ljungbox
from statsmodels.tsa.stattools import acf

import cofit
from cofit.common.protocol.monitoring import Whiteness
from cofit.results.diagnosis import classify_sites
from cofit.results.report.axes import format_number
from cofit.results.report.whiteness import assess_whiteness

from support.environment import skip_unless
from support.processes import BackgroundCommand, run_cofit, wait_until
from support.systems import ARMAX, ARX, OE

INJECTION_PAYLOAD = "</title></style><img src=x onerror=alert(1)>\"'{{7*7}}"


class ParsedReport(HTMLParser):
    """The tags, attributes and visible text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self._text = [], set(), []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = re.sub(r"\s+", " ", "".join(self._text))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= set(attributes)

    def handle_data(self, data):
        self._text += [data] if self.tags[-1:] != ["style"] else []


def fit_with_report(tmp_path, data, **keys):
    result = cofit.fit(data, report=tmp_path / "report.html", **keys)
    page = ParsedReport(tmp_path / "report.html")
    assert not re.search(r"\b(nan|inf|None)\b", " ".join([page.text, *(value or "" for _, value in page.attributes)]))
    return result, page


def fit_and_classify(sites, system=ARX):
    assessments = classify_sites(cofit.fit(sites, **system.get_model_keys()).agents, "y", 1.0)
    return {name: assessment.standing for name, assessment in assessments.items()}


def generate_sites_with_outlier(system=ARX, seed=0, agent_count=5, gain=0.3):
    outlier_site = replace(system, b=tuple(gain * b for b in system.b)).generate_data(
        np.random.default_rng(99 + seed), 600
    )
    return system.generate_sites(seed, agent_count - 1, 600) | {"boiler": outlier_site}


@pytest.mark.parametrize(
    ("system", "agent_count", "gain"),
    [(ARX, 3, -1), (ARX, 8, 0.3), (ARX, 4, 9), pytest.param(ARMAX, 4, 0.3, marks=pytest.mark.system)],
)
def test_only_site_with_different_gain_is_classified_as_outlier(system, agent_count, gain):
    categories = fit_and_classify(generate_sites_with_outlier(system, agent_count=agent_count, gain=gain), system)
    assert [name for name, category in categories.items() if category in ("stands out", "quarantined")] == ["boiler"]


@pytest.mark.parametrize("seed", range(5))
def test_noise_level_and_row_count_do_not_flag_a_site(seed):
    rng = np.random.default_rng(seed)
    sizes = {"a": (0.2, 900), "b": (1, 30), "c": (3, 200), "d": (1, 500), "e": (1, 8)}
    sites = {
        name: replace(ARX, noise=noise).generate_data(rng, row_count) for name, (noise, row_count) in sizes.items()
    }
    sites["d"]["y"] += 1000
    assert fit_and_classify(sites) == dict.fromkeys("abcd", "fits") | {"e": "too few rows"}


def test_two_different_sites_produce_no_outlier():
    assert set(fit_and_classify(generate_sites_with_outlier(agent_count=2, gain=-1)).values()) == {"differs"}


def test_local_and_shared_residuals_match_statsmodels():
    x = np.random.default_rng(0).normal(size=(2, 400))
    sites = {name: {"x": x[0], "y": slope * x[0] + x[1]} for name, slope in (("a", 1), ("b", 3))}
    agent = cofit.fit(sites, outputs="y", inputs="x", kind="linear").agents["a"]
    assert agent["alone_noise"]["y"] == pytest.approx(OLS(sites["a"]["y"], add_constant(x[0])).fit().scale ** 0.5)
    shared = sites["a"]["y"] - agent["coefficients"]["y"]["x"] * x[0]
    assert agent["own_noise"]["y"] == pytest.approx(np.std(shared, ddof=1.5))


def test_ljung_box_p_value_matches_statsmodels():
    errors = np.random.default_rng(1).normal(size=300)
    result = assess_whiteness(Whiteness(rows=300, first_lag=1, autocorrelation=acf(errors, nlags=20)[1:].tolist()))
    assert result.p_value == pytest.approx(acorr_ljungbox(errors, [20]).lb_pvalue.item())


def test_report_shows_outlier_site_and_coefficients(tmp_path):
    result, page = fit_with_report(tmp_path, generate_sites_with_outlier(), **ARX.get_model_keys())
    assert "boiler stands out" in page.text and page.text.count("stands out:") == 1
    boiler = result.agents["boiler"]
    for term, value in boiler["coefficients"]["y"].items():
        assert (
            format_number(value, 5) in page.text
            and f"boiler: {format_number(boiler['alone']['y'][term], 4)}" in page.text
        )


@pytest.mark.parametrize("horizon", [1, 4])
def test_correlated_errors_are_reported_only_for_insufficient_order(tmp_path, horizon):
    sites, keys = ARX.generate_sites(2, 2, 2000), ARX.get_model_keys() | {"horizon": horizon}
    assert "are correlated" not in fit_with_report(tmp_path, sites, **keys)[1].text
    assert "are correlated" in fit_with_report(tmp_path, sites, **keys | {"order": 1})[1].text


@pytest.mark.parametrize(
    "keys",
    [
        {"kind": "linear"},
        {"kind": "fir", "order": 60},
        {"kind": "features", "order": 4},
        {"kind": "oe", "order": 2},
        {"inputs": [], "forgetting": 0.98, "intercept": "none"},
        {"outputs": ["y", "u"], "inputs": [], "topology": "alone"},
    ],
    ids=str,
)
def test_report_renders_for_every_model_kind(tmp_path, keys):
    result, page = fit_with_report(tmp_path, OE.generate_sites(3, 2, 300), **{"outputs": "y", "inputs": "u"} | keys)
    assert all(term in page.text for term in result.agents["rig0"]["coefficients"]["y"])
    assert "Fit and whiteness" in page.text


@pytest.mark.parametrize("scale", [0, 1e-100, 1, 1e100])
@pytest.mark.parametrize("row_count", [2, 50])
def test_degenerate_data_produces_report_and_model(tmp_path, scale, row_count):
    x = np.arange(row_count, dtype=float)
    sites = {name: {"x": x, "k": 0 * x, "y": scale * (2 * x + 1)} for name in "abc"}
    result, page = fit_with_report(
        tmp_path, sites | {"empty": {"x": x, "k": x, "y": x * np.nan}}, outputs="y", inputs=["x", "k"], kind="linear"
    )
    assert "can't identify k" in page.text and "no usable row" in page.text
    assert "stands out" not in page.text and "clearly better alone" not in page.text
    assert result.model.predict({"a": {"x": [100], "k": [0]}})["forecast"] == pytest.approx(
        [201 * scale], rel=1e-12, abs=0
    )


def render_injection_report(tmp_path):
    sites = generate_sites_with_outlier()
    sites[INJECTION_PAYLOAD] = sites.pop("boiler")
    sites[INJECTION_PAYLOAD]["u"][300] = -9999
    sites = {
        name: {f"y{INJECTION_PAYLOAD}": site["y"], f"u{INJECTION_PAYLOAD}": site["u"]} for name, site in sites.items()
    }
    return fit_with_report(tmp_path, sites, outputs=f"y{INJECTION_PAYLOAD}", inputs=f"u{INJECTION_PAYLOAD}", order=2)[1]


def test_report_escapes_names_and_has_no_external_references(tmp_path):
    page = render_injection_report(tmp_path)
    assert f"{INJECTION_PAYLOAD} stands out" in page.text and f"u{INJECTION_PAYLOAD}[t-1]" in page.text
    assert not {"img", "script"} & set(page.tags)
    assert [pair for pair in page.attributes if pair[0] in ("src", "href", "onerror")] == [("href", "data:,")]


@pytest.mark.system
@pytest.mark.parametrize("width", [1280, 390])
def test_chromium_renders_report_without_requests_or_horizontal_overflow(tmp_path, width):
    from playwright.sync_api import sync_playwright

    skip_unless(chromium := shutil.which("chromium"), "needs Chromium")
    render_injection_report(tmp_path)
    url, events = (tmp_path / "report.html").as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": width, "height": 800})
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda line: events.append(line.text))
        page.goto(url)
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("tr.outlier th").inner_text() == INJECTION_PAYLOAD
        assert page.locator("path.outlier").first.bounding_box()["width"] > 200
        assert page.locator(".site[open] path.actual").first.bounding_box()["height"] > 80
    assert events == [url]


@pytest.fixture
def network(tmp_path):
    text = '[model]\noutputs = "y"\ninputs = "u"\norder = 2\n[source]\nmissing = 77\n'
    for name, site in generate_sites_with_outlier(agent_count=3, gain=-1).items():
        pd.DataFrame(site).to_csv(tmp_path / f"{name}.csv", index=False)
        text += f'[agents.{name}]\nsource = "{name}.csv"\n'
    (tmp_path / "network.toml").write_text(text)
    return tmp_path / "network.toml"


def build_artifact_flags(directory, name):
    return ["--save", directory / f"{name}.json", "--report", directory / f"{name}.html"]


def assert_forecasts_match_fit(path, network):
    actual, expected = (
        model.predict(network.with_name("rig0.csv")) for model in (cofit.load(path), cofit.fit(network).model)
    )
    np.testing.assert_allclose(
        [actual["forecast"], actual["high"]], [expected["forecast"], expected["high"]], atol=1e-8
    )
    assert '"missing"' in path.read_text()


@pytest.mark.system
def test_up_writes_same_artifacts_as_fit(network, tmp_path):
    completed = run_cofit("up", network, "--port=0", "--processes=1", *build_artifact_flags(tmp_path, "up"))
    assert completed.returncode == 0, completed.stderr
    assert_forecasts_match_fit(tmp_path / "up.json", network)
    text = ParsedReport(tmp_path / "up.html").text
    assert "boiler is quarantined" in text and "Fit and whiteness" in text and "Ljung" in text and "stopped" not in text


@pytest.mark.system
def test_broker_artifacts_cover_all_sites_and_agent_artifacts_only_local_sites(network, tmp_path):
    with BackgroundCommand("broker", network, "--port=0", *build_artifact_flags(tmp_path, "broker")) as broker:
        agent_arguments = ["agent", "--broker", broker.socket, "--config", network]
        with BackgroundCommand(*agent_arguments, "--name=rig1", "--name=boiler"):
            completed = run_cofit(*agent_arguments, "--name=rig0", *build_artifact_flags(tmp_path, "agent"))
            assert (completed.returncode, broker.process.wait(100)) == (0, 0), completed.stderr
    for name, sites in (("broker", ["rig0", "rig1", "boiler"]), ("agent", ["rig0"])):
        assert cofit.load(tmp_path / f"{name}.json").sites == sites
    assert_forecasts_match_fit(tmp_path / "broker.json", network)
    file = network.with_name("rig0.csv")
    agent_forecast, broker_forecast = (
        cofit.load(tmp_path / f"{name}.json").predict(file)["forecast"] for name in ("agent", "broker")
    )
    np.testing.assert_allclose(agent_forecast, broker_forecast)
    text = ParsedReport(tmp_path / "broker.html").text
    assert "boiler is quarantined" in text and "Ljung" in text and "measured" not in text
    assert "measured" in ParsedReport(tmp_path / "agent.html").text


@pytest.mark.system
def test_interrupted_demo_writes_partial_artifacts(tmp_path):
    with BackgroundCommand(
        "demo", "--endless", "--agents=3", "--processes=1", "--port=0", *build_artifact_flags(tmp_path, "demo")
    ) as demo:
        wait_until(
            lambda: [agent["rows_used"] for agent in demo.fetch_agents().values()],
            condition=lambda row_counts: min(row_counts, default=0) > 100,
            description="over 100 rows at every agent",
        )
        demo.process.send_signal(signal.SIGINT)
        assert demo.process.wait(100) == 0
    assert cofit.load(tmp_path / "demo.json").coefficients["temperature"]["heater[t-1]"] == pytest.approx(1, abs=0.3)
    assert "The run was stopped" in ParsedReport(tmp_path / "demo.html").text


@pytest.mark.system
@pytest.mark.parametrize("name", ["up", "demo", "broker", "agent"])
def test_command_rejects_unwritable_artifact_path_at_startup(network, tmp_path, name):
    agent = ["--name=rig0", "--config", network, "--broker=tcp://127.0.0.1:0"]
    arguments = {"demo": ["--port=0"], "agent": agent}.get(name, [network, "--port=0"])
    completed = run_cofit(name, *arguments, "--report", tmp_path / "nowhere/report.html", timeout=100)
    assert completed.returncode == 2 and "does not exist" in completed.stderr and completed.stderr.count("\n") == 1
