"""Code shared by agents and the broker: estimation, models, messages, config and sockets."""
