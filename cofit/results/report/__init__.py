"""`--report`: renders a result as one self-contained HTML page, without scripts or external resources."""

from cofit.results.report.page import render_report

__all__ = ["render_report"]
