"""Tick positions and labels of the report's charts."""

from cofit.results.report.axes import Axis


def test_tick_labels_are_round_and_distinct():
    assert [tick.label for tick in Axis(101324.9, 101325.35).compute_ticks()] == [
        f"101,32{tenths / 10:.1f}" for tenths in range(49, 54)
    ]
    assert [tick.label for tick in Axis(-1.2e-7, 1e-7).compute_ticks(3)] == [
        "\N{MINUS SIGN}1e\N{MINUS SIGN}7",
        "0",
        "1e\N{MINUS SIGN}7",
    ]
