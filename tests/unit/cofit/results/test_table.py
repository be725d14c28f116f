"""Plain-text table layout."""

import pytest

from cofit.results.table import format_table


@pytest.mark.parametrize("environment", [{}, {"COLUMNS": "10", "TERM": "dumb", "FORCE_COLOR": "1"}])
def test_layout_is_independent_of_terminal_settings(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert format_table([["agent", "row count"], ["north", "1"], ["東京都", "1,000"]]).splitlines() == [
        "agent   row count",
        "-----------------",
        "north           1",
        "東京都      1,000",
    ]


@pytest.mark.parametrize(
    "cell", ["y[t-1]", "[red]x[/red]", "[/]", ":smile:", "a b " * 2000 + "c"], ids=lambda s: s[:12]
)
def test_cells_are_not_parsed_wrapped_or_truncated(cell):
    header, _, row = format_table([[cell, "b"], [cell, "1"]]).splitlines()
    assert (header, row) == (f"{cell}  b", f"{cell}  1")


def test_control_characters_are_replaced():
    assert format_table([["a\nb", "c"], ["\x1b[2J", "\x9b"]]).splitlines() == ["a?b   c", "-------", "?[2J  ?"]
