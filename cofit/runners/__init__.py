"""Runners of a whole network, in one process or as supervised processes."""
