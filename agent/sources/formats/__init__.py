"""Parsers that turn files, data frames and payloads into timestamped numeric rows."""
