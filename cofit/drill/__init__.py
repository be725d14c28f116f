"""`cofit drill`: injects faults into a network of real processes and verifies its recovery. See docs/drills.md."""
