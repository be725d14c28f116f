"""Wire messages and their encoding."""
