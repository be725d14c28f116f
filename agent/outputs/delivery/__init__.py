"""Delivery of output records to files, MQTT topics and the agent's HTTP endpoint."""
