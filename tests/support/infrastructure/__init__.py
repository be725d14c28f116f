"""Real servers, network namespaces and peers that the tests start."""
