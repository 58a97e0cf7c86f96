import numpy as np
import pytest
from sklearn import metrics as reference

from labelfleet.orchestrator.scoring.counts import DECISION_METRICS, Counts
from labelfleet.orchestrator.scoring.decisions import Rule, tune_rule
from labelfleet.orchestrator.scoring.metrics import evaluate
from labelfleet.workers.propensity import propensities
from labelfleet.workers.targets import Schema, Targets
from tests.pipeline.made_up import as_tags


def measure(scores, decisions, targets, block=1000):
    spans = [slice(start, start + block) for start in range(0, len(scores), block)]
    blocks = [(scores[span], decisions[span], targets.take(span)) for span in spans]
    return evaluate(lambda: blocks, targets.counts(), len(targets))


def noisy(seed, rows=120, labels=9):
    random = np.random.default_rng(seed)
    y = random.random((rows, labels)) < np.linspace(0.4, 0.1, labels)
    return y, (0.3 * y + 0.7 * random.random(y.shape)).astype(np.float32)


@pytest.mark.parametrize("seed", range(5))
def test_tag_metrics_equal_scikit_learn_in_blocks_and_with_ties(seed):
    y, scores = noisy(seed)
    scores = scores.round(1)
    chosen = scores > 0.55
    found = measure(scores, chosen, as_tags(y), block=17).metrics
    precision = reference.precision_score(y, chosen, average="macro", zero_division=0)
    recall = reference.recall_score(y, chosen, average="macro")
    tagged = y.any(1)
    expected = {
        "samples_f1": reference.f1_score(y, chosen, average="samples", zero_division=1),
        "imageclef_f1": reference.f1_score(y[tagged], chosen[tagged], average="samples"),
        "micro_f1": reference.f1_score(y, chosen, average="micro"),
        "macro_f1": reference.f1_score(y, chosen, average="macro"),
        "label_f1": 2 * precision * recall / (precision + recall),
        "exact_match": reference.accuracy_score(y, chosen),
        "hamming_score": 1 - reference.hamming_loss(y, chosen),
        "sub_exact_match": ((y != chosen).sum(1) <= 1).mean(),
        "auroc": reference.roc_auc_score(y, scores),
        "map": reference.average_precision_score(y, scores),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_row_metrics_equal_scikit_learn_where_every_row_is_tagged():
    y, scores = noisy(0)
    y[:, 0] |= ~y.any(1)
    found = measure(scores, scores > 0.6, as_tags(y)).metrics
    options = {"average": "samples", "zero_division": 0}
    assert found["ndcg_at_5"] == pytest.approx(reference.ndcg_score(y, scores, k=5))
    assert found["precision"] == pytest.approx(
        reference.precision_score(y, scores > 0.6, **options)
    )
    assert found["recall"] == pytest.approx(reference.recall_score(y, scores > 0.6, **options))


def test_precision_at_k_and_its_propensity_scored_form_by_hand():
    y = np.array([[1, 0, 0, 0, 0, 1], [1, 1, 0, 0, 0, 0]], bool)
    scores = np.array([[6, 5, 4, 3, 2, 1], [2, 1.5, 6, 5, 4, 1]], np.float32) / 10
    counts = np.array([50, 20, 5, 5, 5, 1])
    found = evaluate(lambda: [(scores, y, as_tags(y))], counts, 100).metrics
    gain = 1 + (np.log(100) - 1) * 2.5**0.55 * (counts + 1.5) ** -0.55
    assert 1 / propensities(counts, 100, 0.55, 1.5) == pytest.approx(gain)
    assert [found[f"p_at_{k}"] for k in (1, 3, 5)] == pytest.approx([1 / 2, 1 / 6, 3 / 10])
    reached = 2 * gain[0] + gain[1]
    assert found["psp_at_5"] == pytest.approx(reached / (reached + gain[5]))


def test_blank_cells_count_for_nothing():
    y, scores = noisy(1)
    blank = np.random.default_rng(0).random(y.shape) < 0.3
    targets = as_tags(y & ~blank, blank)
    found = measure(scores, scores > 0.5, targets, block=50)
    spoiled = np.where(blank, 1 - scores, scores)
    assert measure(spoiled, spoiled > 0.5, targets).metrics == pytest.approx(found.metrics)
    known = ~blank[:, 2]
    expected = reference.roc_auc_score(y[known, 2], scores[known, 2])
    assert found.details["t2"]["auroc"] == pytest.approx(expected)


def test_multi_class_targets_by_hand():
    schema = Schema(("a", "b"), (("x", "y", "z"), ("p", "q")))
    truth = Targets.from_codes(schema, np.array([[0, 0], [1, 1], [2, -1], [2, 0]]))
    scores = Targets.from_codes(schema, np.array([[0, 0], [1, 0], [2, 1], [0, 1]])).positives
    scores = scores.toarray().astype(np.float32)
    found = measure(scores, Rule().decide(scores, schema), truth)
    names = ("hamming_score", "exact_match", "sub_exact_match")
    assert [found.metrics[name] for name in names] == pytest.approx([4 / 7, 2 / 4, 3 / 4])
    assert found.details["b"]["accuracy"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("metric", ["samples_f1", "micro_f1", "label_f1", "hamming_score"])
def test_a_tuned_rule_is_about_as_good_as_the_best_plain_threshold(metric):
    y, scores = noisy(2, rows=2000)
    scores, targets = scores**3 / 4, as_tags(y)

    def value(decisions):
        return DECISION_METRICS[metric](Counts.of(decisions, targets))

    rule = tune_rule(scores, targets, metric)
    reached = value(rule.decide(scores, targets.schema))
    assert reached > max(value(scores > t) for t in np.linspace(0, 0.25, 200)) - 0.02
    assert reached == pytest.approx(
        rule.curve[metric][rule.curve["threshold"].index(rule.threshold)], abs=1e-3
    )


def test_a_clear_gap_in_the_scores_is_cut_inside_it():
    y, _ = noisy(3)
    scores, targets = np.where(y, 0.9, 0.1).astype(np.float32), as_tags(y)
    rule = tune_rule(scores, targets, "samples_f1")
    later = np.where(y, 0.8, 0.2).astype(np.float32)
    assert (rule.decide(later, targets.schema) == y).all()


def test_tuning_for_labels_gives_hard_labels_a_lower_threshold():
    random = np.random.default_rng(0)
    scores = (random.random((4000, 12)) ** 4 * np.geomspace(1, 0.1, 12)).astype(np.float32)
    targets = as_tags(random.random(scores.shape) < scores)
    rule = tune_rule(scores, targets, "macro_f1")
    best = np.mean([_best_f1(targets.positives.toarray()[:, j], scores[:, j]) for j in range(12)])
    reached = Counts.of(rule.decide(scores, targets.schema), targets).label_f1.mean()
    assert rule.factors[-1] > 2 * rule.factors[0] and reached > best - 0.04


def _best_f1(truth, scores):
    precision, recall, _ = reference.precision_recall_curve(truth, scores)
    return (2 * precision * recall / (precision + recall + 1e-12)).max()
