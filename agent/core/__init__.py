"""The agent's state machine. It does no I/O: it consumes events and returns effects."""
