"""ZeroMQ, HTTP and MQTT transport, and their credentials."""
