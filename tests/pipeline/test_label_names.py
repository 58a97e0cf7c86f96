"""Labels' names, new labels, and the choice among backbones."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from labelfleet import UserError, load, train
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.features.images.texts import has_words
from labelfleet.orchestrator.pipeline.backbone_choice import choose_backbones
from labelfleet.orchestrator.pipeline.fitting import Tuning, choose_split, fit_model
from labelfleet.orchestrator.pipeline.label_names import NameVectors, join_names
from labelfleet.orchestrator.pipeline.splitting import RowConstraints
from labelfleet.workers.features import Features
from labelfleet.workers.heads.names import NamedLabels
from labelfleet.workers.units import TrainingData
from tests.pipeline.image_text import tiny_model
from tests.pipeline.made_up import as_tags

RECIPE, ENGINE, ROWS = Recipe(method="clusters"), LocalEngine(0, cores=1), 90


def pictures_of_words(rows=600, labels=40, width=64):
    """A picture's vector is the sum of its labels' text vectors, in noise."""
    random = np.random.default_rng(0)
    texts = random.normal(size=(labels, width)) / width**0.5
    y = random.random((rows, labels)) < 0.06
    return (y @ texts + 0.2 * random.normal(size=(rows, width))).astype("f2"), y, texts


def with_and_without_names(x, y, texts, outputs):
    features, targets = Features.of(x[:ROWS], ((x.shape[1],),)), as_tags(y[:ROWS])
    split = choose_split([RECIPE], targets, RowConstraints(np.arange(ROWS)))
    plain = fit_model(features, targets, RECIPE, ENGINE, rows=split)
    named = NameVectors(0, NamedLabels(outputs, texts[outputs], plain.counts[outputs]))
    return join_names(plain, features, Tuning(RECIPE, targets, split), split, named, ENGINE), plain


def test_names_help_labels_with_few_examples_and_shuffled_ones_change_nothing():
    x, y, texts = pictures_of_words()
    joined, plain = with_and_without_names(x, y, texts, np.arange(40))
    precisions = [average_precision_score(y[ROWS:], m.scores(x[ROWS:])) for m in (joined, plain)]
    assert precisions[0] > precisions[1] + 0.15
    assert joined.scores(x[ROWS:]).mean() == pytest.approx(y.mean(), abs=0.02)
    shuffled, plain = with_and_without_names(x, y, np.roll(texts, 1, 0), np.arange(40))
    assert (shuffled.scores(x) == plain.scores(x)).all() and shuffled.rule == plain.rule


def test_a_label_without_examples_is_given_only_on_request_and_never_validated():
    x, y, texts = pictures_of_words()
    hidden = y * (np.arange(40) < 38)
    joined, _ = with_and_without_names(x, hidden, texts, np.arange(39))
    scores = joined.scores(x[ROWS:])
    assert roc_auc_score(y[ROWS:, 38], scores[:, 38]) > 0.95 and joined.decide(scores)[:, 38].any()
    assert not scores[:, 39].any() and not joined.held_out.scores[:, 38:].any()


@pytest.mark.parametrize("name", ["C0040405", "17", "n01440764", "3.5", "L_0042"])
def test_a_code_has_no_words(name):
    assert not has_words(name) and all(map(has_words, ["f-16", "sky", "猫", "boeing 747", "4x4"]))


def test_validation_drops_a_backbone_of_noise_and_keeps_two_that_complement_each_other():
    x, y, _ = pictures_of_words(400, labels=20)
    noise = np.random.default_rng(1).normal(size=(400, 8)).astype("f2")
    features, targets = Features.of(np.hstack([noise, x]), ((8,), (32,), (32,))), as_tags(y)
    split = choose_split([RECIPE], targets, RowConstraints(np.arange(400)))
    assert choose_backbones(
        TrainingData(features, targets, split), ~split.reported, None, ENGINE
    ) == [1, 2]


def test_a_run_with_new_labels_marks_them_and_needs_no_text_tower_later(
    pictures, tiny, tmp_path, tmp_path_factory, monkeypatch
):
    (new := tmp_path / "new.txt").write_bytes(b"\xef\xbb\xbfteal <b>\r\n\r\nred\r\n")
    settings = {"features.backbone": tiny_model("siglip", tmp_path_factory.getbasetemp())}
    run = train(pictures, tmp_path / "run", overrides=settings, new_labels=new, engine="local")
    assert run.labels[-1] == "teal <b>" and run.summary["never_validated"] == ["teal <b>"]
    assert "no row has them: teal &lt;b&gt;." in (tmp_path / "run/report.html").read_text()
    monkeypatch.setattr("labelfleet.orchestrator.features.images.texts.text_vectors", None)
    scores = load(tmp_path / "run").predict_proba(pictures.parent / "test")
    assert (scores == run.predict_proba(pictures.parent / "test")).all() and scores[:, -1].all()
    with pytest.raises(UserError, match="a backbone that knows words"):
        train(pictures, tmp_path / "vgg", overrides=tiny, new_labels=new, engine="local")
