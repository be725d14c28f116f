"""Helpers, reference implementations and the fault simulator that the tests share."""
