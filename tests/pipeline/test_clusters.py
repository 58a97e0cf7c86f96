"""Label subsets, partitions, merges and splits."""

import numpy as np
import pytest

from labelfleet.orchestrator.config.recipe import Clusters, Labels
from labelfleet.orchestrator.methods.merging import merge_scores
from labelfleet.orchestrator.methods.partitions import choose_labels, partition
from labelfleet.orchestrator.pipeline.splitting import join_groups, make_split
from labelfleet.workers.targets import Schema
from tests.pipeline.made_up import as_tags, tagged


@pytest.mark.parametrize("strategy", ["none", "random", "occurrences", "cooccurrence"])
@pytest.mark.parametrize(("labels", "count"), [(1, 5), (7, 50), (60, 7)])
def test_a_disjoint_partition_holds_each_label_once(strategy, labels, count):
    targets = as_tags(tagged(labels=labels)[1])
    clusters = partition(targets, Clusters(strategy=strategy, count=count), seed=1)
    assert sorted(np.concatenate(clusters)) == list(range(labels))
    assert 1 <= len(clusters) <= count and all(map(len, clusters))


def test_redundant_clusters_hold_a_label_one_to_five_times():
    targets = as_tags(tagged(labels=300)[1])
    held = np.bincount(
        np.concatenate(partition(targets, Clusters(strategy="redundant", count=50), 0))
    )
    assert len(held) == 300 and held.min() >= 1 and held.max() == 5


def test_occurrence_clusters_gather_labels_of_like_frequency():
    y = np.arange(200)[:, None] < np.array([3, 100, 4, 190, 101, 5, 191])
    clusters = partition(as_tags(y), Clusters(strategy="occurrences", count=3), 0)
    assert sorted(map(list, clusters)) == [[0, 2, 5], [1, 4], [3, 6]]


def test_cooccurrence_clusters_find_planted_topics():
    random = np.random.default_rng(0)
    topic = random.permutation(np.arange(40) % 2)
    y = (random.integers(2, size=(500, 1)) == topic) & (random.random((500, 40)) < 0.3)
    clusters = partition(as_tags(y), Clusters(strategy="cooccurrence", count=2), 0)
    assert [len(set(topic[cluster])) for cluster in clusters] == [1, 1]


def test_label_subsets():
    counts = np.array([1, 9, 4, 7, 2])
    assert list(choose_labels(counts, Labels(subset="commonest", count=2), 0)) == [1, 3]
    assert list(choose_labels(counts, Labels(min_count=4), 0)) == [1, 2, 3]
    drawn = choose_labels(counts, Labels(subset="random", count=2, min_count=2), 0)
    assert len(drawn) == 2 and 0 not in drawn


@pytest.mark.parametrize(
    ("merge", "expected"),
    [
        ("indicator", [0.9, 0.7, 0.2]),
        ("average", [1.6 / 3, 0.5, 0.2]),
        ("majority", [0.6, 0.3, 0.2]),
        ("vote", [(2 + 1.6 / 3) / 4, 1.5 / 3, 0.1]),
    ],
)
def test_a_merge_counts_only_the_clusters_that_hold_a_label(merge, expected):
    columns = [np.array([0, 1]), np.array([2, 0]), np.array([1, 0])]
    scores = np.array([[[0.9, 0.7]], [[0.2, 0.1]], [[0.3, 0.6]]], np.float32)
    assert merge_scores(merge, Schema(("a", "b", "c")), columns, scores)[0] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("seed", range(10))
def test_a_split_never_parts_a_group_or_copies(seed):
    random = np.random.default_rng(seed)
    rows = int(random.integers(60, 400))
    patients, copies = random.integers(rows, size=rows), random.integers(20 * rows, size=rows)
    targets = as_tags(tagged(rows, seed=seed)[1])
    groups = join_groups(rows, patients, copies)
    split = make_split(targets, groups, seed=seed, wanted_rows=int(random.integers(rows)))
    for key in (patients, copies):
        roles = set(zip(key, split.fold, split.reported, strict=True))
        assert len(roles) == len(set(key))
    assert split.tuning.any() and split.reported.any() and (split.fold[split.scored] >= 0).all()


def test_a_split_spreads_a_rare_label_over_the_folds_and_follows_the_seed():
    y = tagged(500)[1]
    y[:, 7] = np.isin(np.arange(500), [3, 4, 5, 6, 7])
    first, again, other = (
        make_split(as_tags(y), np.arange(500), seed=s, wanted_rows=500) for s in (0, 0, 1)
    )
    assert sorted(first.fold[y[:, 7]]) == [0, 1, 2, 3, 4]
    assert (first.fold == again.fold).all() and (first.fold != other.fold).any()


def test_rows_that_tuned_the_backbone_are_never_held_out():
    seen_by_backbone = np.arange(400) < 320
    split = make_split(
        as_tags(tagged()[1]),
        np.arange(400),
        seed=0,
        wanted_rows=400,
        seen_by_backbone=seen_by_backbone,
    )
    assert (split.scored == ~seen_by_backbone).all() and split.trainable.all()
