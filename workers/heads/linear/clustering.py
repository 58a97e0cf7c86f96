"""Clusters of equal size, of labels whose rows are alike."""

from itertools import pairwise

import numpy as np
from scipy import sparse

from labelfleet.workers.heads.linear.scaling import squared_lengths
from labelfleet.workers.heads.linear.training import strongest, with_entries, within
from labelfleet.workers.units import Split

POWER_STEPS, MEANS_STEPS = 6, 3
PROFILE_ROWS = 32  # of a label's positive rows, about so many make up its profile
BLOCK_ENTRIES = 2**22


def label_profiles(
    x: sparse.csr_array, positives: sparse.csr_array, split: Split, seed: int
) -> sparse.csr_array:
    """(labels, features) the strongest features of the sum of each label's rows, at unit length.

    Held-out rows would steer the router towards themselves, so they serve only a label that has no
    others. Where most rows are held out, that holds for the reported ones.
    """
    usable = split.trainable & (split.fold < 0)
    if 2 * usable.sum() < split.trainable.sum():
        usable = split.trainable & ~split.reported
    positives = within(positives, split.trainable)
    counts, sizes = np.diff(within(positives, usable).indptr), np.diff(positives.indptr)
    counts = np.repeat(counts, sizes)
    drawn = (
        np.random.default_rng(seed).random(len(usable))[positives.indices] * counts < PROFILE_ROWS
    )
    chosen = with_entries(positives, drawn & (usable[positives.indices] | (counts == 0)))
    entries = -(-x.nnz // x.shape[0])
    cuts = np.searchsorted(chosen.indptr, np.arange(0, chosen.nnz, BLOCK_ENTRIES // (entries + 1)))
    edges, blocks = np.unique([0, *cuts, len(sizes)]), []
    for start, stop in pairwise(edges):
        sums = chosen[start:stop].astype(np.float32) @ x
        block = strongest(sums, np.full(stop - start, max(32, entries)))
        block.data /= np.repeat(np.sqrt(squared_lengths(block)), np.diff(block.indptr))
        blocks.append(block)
    return sparse.vstack(blocks, format="csr")


def equal_clusters(
    profiles: sparse.csr_array, count: int, random: np.random.Generator, steps: int = POWER_STEPS
) -> list[np.ndarray]:
    """The rows of `profiles` in each cluster, by halving along their main direction."""
    size, left = profiles.shape[0], count // 2
    if count == 1:
        return [np.arange(size)]
    cut, across, position = size * left // count, profiles.T, random.normal(size=size)
    for step in range(steps + MEANS_STEPS):
        if step >= steps:  # from power iteration on to balanced 2-means
            position = np.argsort(np.argsort(position)) >= cut
        position = profiles @ (across @ (position - position.mean()).astype(np.float32))
        position /= np.abs(position).max() or 1
    halves = map(np.sort, np.split(np.argsort(position, kind="stable"), [cut]))
    return [
        half[cluster]
        for half, pieces in zip(halves, (left, count - left), strict=True)
        for cluster in equal_clusters(profiles[half], pieces, random, steps)
    ]
