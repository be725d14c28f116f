"""The numerical implementation of `cofit.RLS`.

The moments are the authoritative state. Predictions are computed incrementally from the last solution, by row or by
block, and the normal equations are solved again regularly, so rounding errors do not accumulate as in textbook RLS.
"""
