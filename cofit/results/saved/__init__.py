"""Saved models: the JSON file, forecasts from it, and conversion to scipy and python-control."""

from cofit.results.saved.model import SavedModel, load

__all__ = ["SavedModel", "load"]
