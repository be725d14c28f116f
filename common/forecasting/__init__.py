"""Forecasts and their intervals, for agents, saved models and the report."""
