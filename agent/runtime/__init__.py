"""The asyncio driver of the agent's state machine, its connections and its journal."""
