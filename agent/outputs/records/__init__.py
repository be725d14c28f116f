"""The record streams of an agent, and the code that creates their records."""
