"""Sparse scores give what the same scores give when dense, and what never occurs costs nothing."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import roc_auc_score

from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.pipeline.inference import decided_scores, to_predictions
from labelfleet.orchestrator.pipeline.splitting import make_split
from labelfleet.orchestrator.scoring.decisions import Rule, tune_rule
from labelfleet.orchestrator.scoring.metrics import evaluate
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import Schema
from tests.pipeline.made_up import as_tags, fit, tagged


def partly_scored(seed, blanks):
    """Each row has scores for 8 to 12 of 30 labels."""
    random = np.random.default_rng(seed)
    unknown = random.random((90, 30)) < blanks
    y = (random.random(unknown.shape) < 0.15) & ~unknown
    scores = (0.3 * y + 0.7 * random.random(y.shape) + 0.001).astype(np.float32)
    ranks = np.argsort(np.argsort(-np.where(unknown, 0.5, scores) + 0.3 * random.random(y.shape)))
    return np.where(ranks < random.integers(8, 13, (90, 1)), scores, 0), as_tags(y, unknown)


def measured(scores, rule, targets):
    spans = [slice(start, start + 25) for start in range(0, len(targets), 25)]
    blocks = [(scores[s], rule.decide(scores[s], targets.schema), targets.take(s)) for s in spans]
    return evaluate(lambda: blocks, targets.counts(), len(targets))


@pytest.mark.parametrize("blanks", [0, 0.05])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_of_sparse_scores_equal_those_of_zeros_in_their_gaps(seed, blanks):
    scores, targets = partly_scored(seed, blanks)
    rule = Rule(0.6, relative=0.25)
    whole, thin = (measured(form(scores), rule, targets) for form in (np.array, sparse.csr_array))
    assert thin.metrics == pytest.approx(whole.metrics)
    assert thin.details == whole.details
    assert (thin.outcomes.scores != whole.outcomes.scores).nnz == 0
    y, known = targets.positives.toarray(), ~targets.unknown.toarray()
    expected = []
    for row, label in zip(*y.nonzero(), strict=True):
        false = scores[known[:, label] & ~y[:, label], label]
        expected.append(
            (false > scores[row, label]).sum() + (false == scores[row, label]).sum() / 2
        )
    assert thin.outcomes.false_above.tolist() == expected


@pytest.mark.parametrize("metric", ["samples_f1", "label_f1"])
def test_a_rule_is_tuned_and_applied_alike(metric):
    scores, targets = partly_scored(0, 0.05)
    whole, thin = (tune_rule(f(scores), targets, metric) for f in (np.array, sparse.csr_array))
    assert thin.threshold == pytest.approx(whole.threshold, abs=0.02)
    assert thin.factors == pytest.approx(whole.factors, rel=1e-4)
    factors = np.linspace(1, 2, 30).tolist()
    for rule in (whole, replace(whole, factors=factors), Rule(0, single=True), Rule(0, floor=0.7)):
        for k in (None, 3):
            decided = rule.decide(sparse.csr_array(scores), targets.schema, k).toarray()
            assert (decided == rule.decide(scores, targets.schema, k)).all()
    assert (Rule().decide(sparse.csr_array(scores), targets.schema, 30) == (scores > 0)).all()


def test_a_class_below_the_floor_is_left_blank():
    schema = Schema(("a", "b"), (("x", "y"), ("u", "v")))
    scores = np.array([[0.5, 0.5, 0.25, 0.75], [1, 0, 0.5, 0.5]], np.float32)
    decided = decided_scores([scores], Rule(floor=0.7), schema, None)
    found = to_predictions(schema, decided, ["1", "2", "3"], np.array([0, 2]))
    assert found.labels == [[None, "v"], [], ["x", None]]
    assert found.scores == [[None, 0.75], [], [1.0, None]]


@pytest.mark.parametrize("head", ["kernel", "dense", "linear"])
@pytest.mark.parametrize("declared", [12, 20_000])
def test_features_and_labels_that_never_occur_change_nothing(head, declared):
    x, y = tagged(200)
    x = sparse.csr_array(np.maximum(x, 0))
    settings = {"head.kind": head} | ({"head.hidden": 32} if head == "dense" else {})
    labels = np.arange(8) * (declared // 8) + 1
    wide_x = sparse.csr_array((x.data, x.indices * 80_000, x.indptr), (200, 2**20))
    rows, own = y.nonzero()
    wide_y = sparse.csr_array((y[rows, own], (rows, labels[own])), (200, declared))
    plain, wide = fit(x, as_tags(y), settings), fit(wide_x, as_tags(wide_y), settings)
    scores = wide.scores(wide_x)
    assert scores.shape == (200, declared) and sparse.issparse(scores) == (declared > 1024)
    scores = sparse.csr_array(scores)
    assert set(scores.indices) == set(labels)
    assert scores[:, labels].toarray() == pytest.approx(plain.scores(x), abs=1e-5)
    assert roc_auc_score(y, plain.scores(x)) > 0.7
    assert wide.rule.threshold == pytest.approx(plain.rule.threshold, abs=0.02)

    def size(model):
        [member] = model.members
        return sum(a.nbytes for m in (member.shared, *member.models) for a in m.arrays.values())

    assert size(wide) < size(plain) + 1000


@pytest.mark.parametrize(
    "settings",
    [
        {"clusters.strategy": "redundant", "clusters.copies": 10**9},
        {"validation.fraction": 1e-320},
        {"head.gamma": 1e39},
        {"head.ridge": 1e39},
        {"head.kind": "dense", "head.batch_size": 10**30},
    ],
)
def test_numbers_that_would_overflow_are_refused(settings):
    with pytest.raises(UserError, match=f"{list(settings)[-1]} cannot be .* must lie from"):
        load_recipe("default", settings)


def test_small_folds_are_few():
    split = make_split(
        as_tags(tagged()[1]), np.arange(400), seed=0, fraction=0.001, wanted_rows=400
    )
    assert split.fold.max() + 1 == 10
