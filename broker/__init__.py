"""The broker: tracks membership and assigns each round's communication graph."""
