"""The registry of source URL schemes."""

import subprocess
import sys

import pytest

from cofit.agent.sources.connectors.feed import Delivery, Feed
from cofit.agent.sources.schemes import SCHEMES, Scheme
from cofit.common.config.source import SourceConfig, is_live
from cofit.common.errors import InputError

from support.source_harness import SourceHarness, read_source


class CounterFeed(Feed):
    label = "counter"

    def __init__(self, spec):
        self._value = spec.position or 0

    def run(self, inbox):
        inbox.put(Delivery([{"y": self._value, "u": 1}], self._value + 1))


def test_registry_entry_adds_resumable_source(monkeypatch):
    monkeypatch.setitem(SCHEMES, "counter", Scheme(CounterFeed))
    assert read_source("counter://").read_to_end().first_column == [0, 1]


def test_position_of_another_scheme_is_rejected(monkeypatch):
    monkeypatch.setitem(SCHEMES, "counter", Scheme(CounterFeed))
    harness = SourceHarness("-")
    harness.position = read_source("counter://").position
    with pytest.raises(InputError, match="read another kind of source before"):
        harness.open()


@pytest.mark.parametrize("settings", [{}, {"follow": True, "poll": 1}])
@pytest.mark.parametrize("name", SCHEMES)
def test_scheme_has_factory_that_is_live_selects(name, settings):
    scheme = SCHEMES[name]
    assert scheme.create_feed if is_live(SourceConfig(url=f"{name}://host", **settings)) else scheme.create_source


def test_file_source_imports_no_network_library(tmp_path):
    (tmp_path / "readings.csv").write_text("y\n1\n2\n")
    script = """
import sys
from cofit.agent.sources import open_source
from cofit.common.config.source import SourceConfig
open_source(SourceConfig(url=sys.argv[1]), ["y"], "a").close()
print(sorted({"aiohttp", "paho", "zmq"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "readings.csv"], text=True) == "[]\n"
