"""Runs the production state machines under seeded faults. `make simulate SEEDS=0:200` runs a range of seeds."""
