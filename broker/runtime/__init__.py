"""The asyncio driver of the broker's state machine, and its state file."""
