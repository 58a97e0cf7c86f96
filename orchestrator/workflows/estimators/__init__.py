"""The methods as scikit-learn estimators, on the same pipeline as the commands."""
