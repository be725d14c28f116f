"""Conversion of user-supplied files and tables into a network configuration."""
