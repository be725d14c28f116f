"""One connector module per kind of source, and the live and replay adapters that they share."""
