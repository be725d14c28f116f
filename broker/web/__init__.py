"""The broker's HTTP server: the dashboard, the API and the metrics."""

from cofit.broker.web.server import WebServer

__all__ = ["WebServer"]
