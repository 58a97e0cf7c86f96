"""Chains, binary relevance and powersets, and the base models that they are made of."""
