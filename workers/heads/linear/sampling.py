"""Comparing models cheaply, on a sample of the labels."""

import numpy as np

SAMPLE_LABELS = 32


def sample_labels(counts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Drawn by the root of their counts, so that both common and rare labels are met."""
    return np.argsort(random.exponential(size=len(counts)) / np.sqrt(counts + 1e-9))[:SAMPLE_LABELS]


def average_precision(truth: np.ndarray, scores: np.ndarray) -> float:
    """Of (cells,) pooled over the labels, of which at least one is true."""
    ranks = 1 + np.flatnonzero(truth[np.argsort(-scores)])
    return float(np.mean(np.arange(1, len(ranks) + 1) / ranks))
