"""`serve`: a run behind HTTP."""
