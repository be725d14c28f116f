"""The project's root, and the reference data and tools that some tests require."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def skip_unless(condition, reason):
    """Skip the test with `reason` unless `condition` holds. In CI, fail it instead."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def get_shared_path(name):
    """Return the path of `name` in ../shared, or skip the test if it does not exist."""
    path = ROOT.parent / "shared" / name
    skip_unless(path.exists(), f"needs ../shared/{name}")
    return path
