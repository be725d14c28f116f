"""State directory paths, atomic writes, serialization and checkpoints."""
