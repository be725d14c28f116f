"""The dashboard in Chromium."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from cofit.common.protocol.monitoring import Monitoring

from support.environment import ROOT, skip_unless
from support.processes import BackgroundCommand, wait_until
from support.stub_outputs import StubOutputs
from support.web_server import TOKEN, create_network, generate_readings, serve_network

pytestmark = pytest.mark.system
expect.set_options(timeout=90_000)

MARKUP_NAME = "<img src=x onerror=alert(1)>"
COUNT_SERIES_PIXELS = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data
    .filter((red, index, bytes) => index % 4 === 0 && red === 0x25 && bytes[index + 2] === 0xeb).length"""


@pytest.fixture(scope="module")
def browser():
    skip_unless(chromium := shutil.which("chromium"), "needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, an alert, a CSP violation or a request to another host."""
    page, errors = browser.new_page(viewport={"width": 1366, "height": 768}), []
    page.set_default_timeout(90_000)
    page.on("pageerror", errors.append)
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on(
        "console",
        lambda console_message: (
            "Content Security Policy" in console_message.text and errors.append(console_message.text)
        ),
    )
    page.on("request", lambda request: urlsplit(request.url).hostname == "127.0.0.1" or errors.append(request.url))
    yield page
    page.close()
    assert not errors


@pytest.fixture(scope="module")
def installed_command(tmp_path_factory):
    """BackgroundCommand options that run cofit from a wheel installed outside the checkout."""
    build_directory = tmp_path_factory.mktemp("wheel")
    source, site_directory = build_directory / "source", build_directory / "site"
    for package in ("agent", "broker", "common", "cofit"):
        shutil.copytree(ROOT / package, source / package, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", build_directory, source], check=True)
    shutil.rmtree(source)
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", site_directory, *build_directory.glob("*.whl")], check=True
    )
    options = {"cwd": build_directory, "env": os.environ | {"PYTHONPATH": str(site_directory)}}
    locate_command = [sys.executable, "-P", "-c", "import cofit.broker.web as web; print(web.__file__)"]
    assert subprocess.check_output(locate_command, text=True, **options).startswith(str(site_directory))
    assert (site_directory / "cofit/broker/web/static/uplot.LICENSE.txt").exists()
    return {"program": [site_directory / "bin/cofit"], **options}


def locate_row(page, name):
    return page.locator("#agents tbody tr").filter(has=page.get_by_role("button", name=name, exact=True))


def locate_cell(page, name, title):
    return locate_row(page, name).locator("td").nth(page.locator("#agents th").all_text_contents().index(title))


def is_within_viewport(page):
    return page.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")


def test_installed_demo_updates_and_shows_killed_agent_as_down(installed_command, page):
    with BackgroundCommand("demo", "--endless", "--port", 0, **installed_command) as demo:
        page.goto(demo.wait_for_log(r"dashboard at (\S+#token=[\w-]+)")[1])
        expect(page.locator("#graph .node.live")).to_have_count(6)
        assert "token" not in page.url
        for _ in range(3):
            expect(page.locator("#progress")).not_to_have_text(page.locator("#progress").text_content())
        expect(page.locator("#graph .edge")).to_have_count(6)
        expect(page.locator("#coefficients .term").first).to_contain_text("temperature[t-1]")
        for chart in ("error", "prediction", "excitation", "growth"):
            page.wait_for_function(f"() => ({COUNT_SERIES_PIXELS})(document.querySelector('#{chart} canvas')) > 50")

        demo.find_children()["agent-2"].suspend()
        expect(locate_row(page, "agent-2").locator(".pill")).to_have_text("down")
        demo.find_children()["agent-2"].resume()
        expect(page.locator("#graph .node.live")).to_have_count(6)
        page.get_by_label("Kill agent-3").click()
        expect(locate_row(page, "agent-3").locator(".pill")).to_have_text("down")
        expect(page.locator("#graph .node.down[data-agent=agent-3]")).to_have_count(1)
        expect(page.locator("#graph .node.live")).to_have_count(5)
        expect(page.locator("#events")).to_contain_text(re.compile(r"agent-3.* (is|are) down"))
        assert "agent-3" not in demo.find_children()

        page.get_by_label("Restart agent-3").click()
        expect(page.locator("#graph .node.live")).to_have_count(6)
        expect(page.locator("#events")).to_contain_text("agent-3 restarted")

        demo.kill_group()
        expect(page.locator("#progress")).to_contain_text("Broker not responding")


def test_markup_in_names_is_rendered_as_text(installed_command, page, tmp_path):
    output, column, table = f"y{MARKUP_NAME}", f"a{MARKUP_NAME}", generate_readings(1, 20_000)
    table[40, 1], table[200:, 1] = 1e30, 0.25
    table[200:, 0] = 0.5 - table[200:, 2]
    with (tmp_path / "site.csv").open("w", newline="") as file:
        csv.writer(file).writerows([[output, column, "b"], *table.tolist()])
    (tmp_path / "network.toml").write_text(
        f'[model]\nkind = "linear"\noutputs = {json.dumps([output, "b"])}\ninputs = {json.dumps([column])}\n'
        "[network]\nperiod = 0.2\nsteps_per_round = 10\n"
        f'[agents."{MARKUP_NAME}"]\nsource = "site.csv"\n[agents.__proto__]\nsource = "site.csv"\n'
    )
    with BackgroundCommand("up", tmp_path / "network.toml", "--port", 0, **installed_command) as network:
        page.goto(network.url)
        page.get_by_role("button", name=MARKUP_NAME, exact=True).click()
        expect(page.locator("#selection b")).to_have_text(MARKUP_NAME)
        expect(page.locator("#coefficients .term code")).to_have_text(column)
        expect(page.locator("#attention")).to_contain_text(f"{MARKUP_NAME}: the guard set aside 1 reading of {column}")
        expect(page.locator("#selection li")).to_contain_text([f"the guard set aside 1 reading of {column}"])
        expect(locate_cell(page, MARKUP_NAME, "Set aside")).to_have_text("1")
        expect(page.locator("#tiles")).to_contain_text("2 readings set aside")
        expect(page.locator("#selection li", has_text="frozen")).to_contain_text(column)
        expect(locate_row(page, MARKUP_NAME).locator(".pill")).to_have_text("alarm")
        for selector in ("#model", "#output", "#events", "#graph", "#excitation .legend", "#coefficients > p"):
            expect(page.locator(selector)).to_contain_text(MARKUP_NAME)
        assert page.locator("img").count() == 1  # the logo
        expect(page.get_by_role("button", name="Kill")).to_have_count(0)
        expect(page.locator("#error")).to_be_hidden()
        page.select_option("#output", "b")
        expect(page.locator("#coefficients > p b").first).to_have_text("b")
        page.set_viewport_size({"width": 340, "height": 700})
        wait_until(lambda: is_within_viewport(page))  # The charts resize one frame later.


def test_protected_dashboard_requires_sign_in(page):
    with serve_network(create_network(), open_reads=False) as served:
        assert page.goto(served.url).status == 401
        page.fill("#token", "wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That is not the broker's token.")
        page.fill("#token", TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator("#graph .node.absent")).to_have_count(3)

        page.context.clear_cookies()
        expect(page.get_by_role("button", name="Sign in")).to_be_visible()
        page.goto(f"{served.url}/#token={TOKEN}")
        expect(page.locator("#graph .node")).to_have_count(3)
        assert TOKEN not in page.url


def test_unauthorized_action_prompts_for_token_and_evictions_and_alarms_are_shown(page):
    with serve_network(create_network(), control=lambda action, name: None) as served:
        served.network.outputs["north"] = StubOutputs(Monitoring(alarms=[f"drift in {MARKUP_NAME}"]))
        served.run_for(5)
        page.goto(served.url)
        expect(page.locator("#attention")).to_contain_text(f"north: drift in {MARKUP_NAME}")
        expect(locate_row(page, "north").locator(".pill")).to_have_text("alarm")
        expect(locate_cell(page, "north", "Alarms")).to_have_text("1")
        expect(locate_cell(page, "south", "Alarms")).to_have_text("0")
        page.locator("#graph .node[data-agent=north] .core").click()
        expect(page.locator("#selection li")).to_have_text([f"drift in {MARKUP_NAME}"])

        page.locator("#graph .node[data-agent=west] .core").click()
        page.get_by_label("Evict west").click()
        page.fill("#token", "wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#token-error")).to_be_visible()
        page.fill("#token", TOKEN)
        page.keyboard.press("Enter")
        expect(locate_row(page, "west").locator(".pill")).to_have_text("evicted")
        expect(page.locator("#attention")).to_contain_text("west: evicted")
        page.get_by_label("Readmit west").click()
        expect(locate_row(page, "west").locator(".pill")).to_have_text("live")


def test_hundred_agents_fit_mobile_viewport(page):
    with serve_network(create_network([f"site-{index}" for index in range(100)])) as served:
        served.run_for(3)
        served.network.silenced.add("site-77")
        served.run_for(5)
        page.set_viewport_size({"width": 360, "height": 740})
        page.goto(served.url)
        expect(page.locator("#graph .node")).to_have_count(100)
        assert is_within_viewport(page)
        page.fill("#filter", "down")
        expect(page.locator("#agents .name")).to_have_text(["site-77"])
        page.get_by_role("link", name="1 down").click()
        expect(page.locator("#attention li").first).to_be_in_viewport()
        page.get_by_label("How to read this page").click()
        expect(page.get_by_role("heading", name="How to read this page")).to_be_in_viewport(ratio=1)
        page.get_by_role("button", name="Close").click()
        expect(page.locator("#guide")).to_be_hidden()
        # Each value has the precision of its margin, which has two significant digits.
        precision_pattern = re.compile(r"\.(\d{4} ± 0\.00|\d{3} ± 0\.0)[1-9]\d$")
        expect(page.locator("#coefficients .term > span")).to_have_text([precision_pattern] * 2)
