"""The agent of one site: its state machine, asyncio runtime, journal, sources and outputs."""
