"""Alignment of timestamped rows to the time grid."""
