"""Recursive estimators for a single stream: RLS, ARX, ARMAX, OE, BJ and StateSpace."""
