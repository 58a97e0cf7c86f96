"""From a read problem to a fitted model and its scores, for every method."""
