"""Screens a site's readings for sensor faults. docs/guard.md gives the rules and their limits."""

from cofit.agent.guard.stream import Guard, SetAside

__all__ = ["Guard", "SetAside"]
