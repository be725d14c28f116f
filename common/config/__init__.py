"""The schema of network.toml, with one module per table, and its loader."""
