"""Input size limits, which are documented in docs/protocol.md."""

MAX_TERMS = 4096
MAX_OUTPUTS = 64
MAX_AGENTS = 2048
MAX_LAG = 10_000
MAX_NAME = 128
MAX_MATRIX_MESSAGE = 72 << 20  # bytes: the packed triangle of MAX_TERMS + MAX_OUTPUTS columns, and its envelope
MAX_CONTROL_MESSAGE = 16 << 20
