"""The package and its manual agree with the code."""

import ast
import re
import tomllib
from collections import Counter

import pytest

from cofit.common.config.load import SECTIONS
from cofit.common.protocol.messages import Message

from support.environment import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
SOURCE_PATHS = [path for package in ("cofit", "agent", "broker", "common") for path in (ROOT / package).rglob("*.py")]


def test_every_package_is_included_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {"cofit." + ".".join(path.parent.relative_to(ROOT).parts) for path in SOURCE_PATHS}
    assert {name.replace("cofit.cofit", "cofit") for name in packages} == set(listed)


def test_no_directory_has_over_20_python_files():
    file_counts = Counter(path.parent for path in [*SOURCE_PATHS, *ROOT.glob("tests/**/*.py")])
    assert [directory for directory, file_count in file_counts.items() if file_count > 20] == []


def test_no_class_name_is_defined_twice():
    nodes = (node for path in SOURCE_PATHS for node in ast.walk(ast.parse(path.read_text())))
    definition_counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in definition_counts.items() if count > 1] == []


@pytest.mark.parametrize(
    ("table", "pages"),
    [("model", ["config"]), ("network", ["config"]), ("source", ["sources"]), ("output", ["outputs", "models"])],
)
def test_every_key_is_documented(table, pages):
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages)
    assert [key for key in SECTIONS[table].model_fields if not re.search(rf"`(--)?{key}\b", text)] == []


def test_every_message_is_documented():
    kinds = [kind for base in [Message, *Message.__subclasses__()] for kind in base.__subclasses__()]
    types = {kind.model_fields["type"].default for kind in kinds if "type" in kind.model_fields}
    table = (ROOT / "docs" / "protocol.md").read_text().partition("| `type` |")[2].partition("\n\n")[0]
    assert set(re.findall(r"^\| `(\w+)`", table, re.M)) == types


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_link_targets_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], path
