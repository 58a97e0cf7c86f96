"""Recipes: the typed settings of a run."""
