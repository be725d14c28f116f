"""The parts of the general recursion: predictor, search direction, criterion, gain and projection."""
