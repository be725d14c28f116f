"""Writes a Docker build context from the installed cofit package, so that containers run the installed code."""

import re
import shutil
from collections.abc import Collection
from hashlib import blake2b
from importlib import metadata
from pathlib import Path
from typing import Any

import tomlkit


def write_build_context(directory: Path, extras: Collection[str], packages: Collection[str]) -> str:
    """Replace `directory` with a build context and return a digest of its files.

    The image installs cofit with the optional dependency groups `extras`, and the requirements in `packages`.
    """
    if directory.exists():
        shutil.rmtree(directory)
    shutil.copytree(Path(__file__).parents[1], directory / "cofit", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    shutil.copy(directory / "cofit" / "Dockerfile", directory)
    pyproject = _build_pyproject([*_list_requirements(extras), *packages])
    (directory / "pyproject.toml").write_text(tomlkit.dumps(pyproject), encoding="utf-8")
    digest = blake2b(digest_size=6)
    for path in sorted(filter(Path.is_file, directory.rglob("*"))):
        digest.update(path.relative_to(directory).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def _list_requirements(extras: Collection[str]) -> list[str]:
    """Return the installed package's base requirements and those of `extras`, without their `extra` markers."""
    requirements = []
    for requirement in metadata.requires("cofit") or []:
        marker = re.search(r"""; *extra == ["'](.+)["']$""", requirement)
        if marker is None or marker[1] in extras:
            requirements.append(requirement[: marker and marker.start()])
    return requirements


def _build_pyproject(dependencies: list[str]) -> dict[str, Any]:
    """Return the tables of a pyproject.toml that installs the copied package with `dependencies`."""
    return {
        "build-system": {"requires": ["setuptools>=77"], "build-backend": "setuptools.build_meta"},
        "project": {
            "name": "cofit",
            "version": metadata.version("cofit"),
            "requires-python": ">=3.15",
            "dependencies": dependencies,
            "scripts": {"cofit": "cofit.cli:main"},
        },
        "tool": {"setuptools": {"packages": {"find": {"include": ["cofit*"]}}, "package-data": {"*": ["*"]}}},
    }
