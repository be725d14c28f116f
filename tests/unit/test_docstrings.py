"""The examples in docstrings and in docs/python.md produce the output that they show."""

import doctest
import importlib
import re

import pytest

from support.environment import ROOT

MODULES = sorted(
    ".".join(["cofit", *path.relative_to(ROOT).with_suffix("").parts[package == "cofit" :]]).removesuffix(".__init__")
    for package in ("agent", "broker", "common", "cofit")
    for path in (ROOT / package).rglob("*.py")
    if path.resolve().is_relative_to(ROOT / package) and ">>> " in path.read_text("utf-8")
)


def test_modules_with_examples_are_discovered():
    assert {"cofit.runners.fitting", "cofit.estimators.rls", "cofit.agent.guard.stream"} <= set(MODULES)


@pytest.mark.parametrize("module", MODULES)
def test_docstring_examples(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = doctest.testmod(importlib.import_module(module))
    assert outcome.attempted and not outcome.failed


def test_python_page_examples(monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = re.findall(r"```pycon\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.DOTALL)
    examples = doctest.DocTestParser().get_doctest("\n".join(blocks), {}, "python.md", None, 0)
    outcome = doctest.DocTestRunner().run(examples)
    assert outcome.attempted and not outcome.failed
