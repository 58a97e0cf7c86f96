"""Using what the labels' names mean, where a backbone has a text tower."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.features.featurizer import Featurizer
from labelfleet.orchestrator.pipeline.fitted import Fitted
from labelfleet.orchestrator.pipeline.fitting import Tuning
from labelfleet.orchestrator.pipeline.problem import Problem
from labelfleet.orchestrator.scoring.cells import dense
from labelfleet.orchestrator.scoring.counts import known_outputs
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Features
from labelfleet.workers.heads.names import NamedLabels, fit_name_scorer, unit_rows
from labelfleet.workers.targets import Targets
from labelfleet.workers.units import SCORING_ROWS, Split

log = logging.getLogger(__name__)

MOST_NAMES = 10_000  # the text tower takes a tenth of a core-second for each


@dataclass(frozen=True)
class LabelNames:
    readable: Mapping[str, str] = field(default_factory=dict)  # by id, from --label-names
    new: Sequence[str] = ()  # from --new-labels


@dataclass(frozen=True)
class NameVectors:
    backbone: int  # its place among the featurizer's
    labels: NamedLabels


def text_backbone(featurizer: Featurizer, recipe: Recipe) -> int | None:
    """The place of the first backbone that has a text tower, if the recipe uses one."""
    if featurizer.backbones is None or recipe.reads_maps or not recipe.features.names:
        return None
    return next((n for n, one in enumerate(featurizer.backbones.backbones) if one.has_text), None)


def with_new_labels(
    problem: Problem, featurizer: Featurizer, recipe: Recipe, names: LabelNames
) -> Problem:
    """With a column for each new label, which no row has."""
    if not names.new:
        return problem
    targets = problem.targets
    if text_backbone(featurizer, recipe) is None:
        raise UserError("--new-labels needs images and a backbone that knows words: --recipe best.")
    if not targets.schema.is_tags or recipe.labels.subset != "all" or recipe.labels.min_count:
        raise UserError("--new-labels is for tags, without labels.subset or labels.min_count.")
    if targets.schema.n_outputs + len(names.new) > MOST_NAMES:
        raise UserError(f"--new-labels: the limit is {MOST_NAMES:,} labels, old and new together.")
    added = [name for name in names.new if name not in set(targets.schema.names)]
    empty = sparse.csr_array((len(targets), len(added)), dtype=bool)
    matrices = (sparse.hstack([one, empty]) for one in (targets.positives, targets.unknown))
    return replace(problem, targets=Targets.from_tags([*targets.schema.names, *added], *matrices))


def name_vectors(
    targets: Targets, split: Split, featurizer: Featurizer, recipe: Recipe, names: LabelNames
) -> NameVectors | None:
    """Of the outputs that have a training row, or are new, and whose names are no codes."""
    place, schema = text_backbone(featurizer, recipe), targets.schema
    if place is None or featurizer.backbones is None or schema.n_outputs > MOST_NAMES:
        return None
    from labelfleet.orchestrator.features.images.texts import has_words, text_vectors

    ids, new = [one for own in schema.classes or [schema.names] for one in own], set(names.new)
    texts = [names.readable.get(one, one) for one in ids]
    if codes := [one for one in names.new if not has_words(names.readable.get(one, one))]:
        raise UserError(f"--new-labels: {codes[0]!r} is a code; give its name in --label-names.")
    counts = targets.take(np.flatnonzero(split.trainable)).counts()
    outputs = [n for n, one in enumerate(ids) if (counts[n] or one in new) and has_words(texts[n])]
    if not outputs:
        return None
    backbone, cache = featurizer.backbones.backbones[place], featurizer.backbones.cache
    vectors = text_vectors(backbone, [texts[n] for n in outputs], cache)
    return NameVectors(place, NamedLabels(np.array(outputs), vectors, counts[outputs]))


def join_names(
    fitted: Fitted,
    features: Features,
    tuning: Tuning,
    split: Split,
    named: NameVectors | None,
    engine: Engine,
) -> Fitted:
    """`fitted` with the names' scores joined in and its rule tuned again, if they add anything."""
    if named is None:
        return fitted
    labels, held = named.labels, fitted.held_out
    start = sum(map(sum, features.parts[: named.backbone]))
    rows = np.flatnonzero(split.trainable)[:SCORING_ROWS] if held is None else held.rows
    call = (engine.share_features(features), rows, start, labels.vectors.shape[1])
    [images] = engine.map_in_order(image_vectors, [call], 1, gpu=False)
    shape = (len(rows), fitted.schema.n_outputs)
    scores = np.zeros(shape, np.float32) if held is None else dense(held.scores)
    truth, known, fit = np.zeros(shape, bool), np.zeros(shape, bool), np.ones(len(rows), bool)
    if held is not None:
        fit = ~held.reported
        truth[fit], known[fit] = tuning.targets.positives.toarray(), known_outputs(tuning.targets)
    cells = (one[fit][:, labels.outputs] for one in (scores, truth, known))
    if not (scorer := fit_name_scorer(start, labels, images[fit], *cells)):
        log.info("The labels' names add nothing on validation rows, and are not used.")
        return fitted
    log.info("The names of %d labels join their scores.", len(scorer.outputs))
    fitted = replace(fitted, names=scorer)
    if held is None:
        return fitted
    # No row says whether it has a new label, so those take no part in validation.
    scores = fitted.with_names(scores, images) * (fitted.counts > 0)
    rule = tuning.rule(scores)
    if rule.factors:
        rule = replace(rule, factors=np.where(fitted.counts > 0, rule.factors, 1.0).tolist())
    return replace(fitted, rule=rule, held_out=replace(held, scores=scores))


def image_vectors(
    features: Features, rows: np.ndarray, start: int, width: int, *, device: str
) -> np.ndarray:
    blocks = features.blocks(rows, SCORING_ROWS)
    return np.concatenate([unit_rows(dense(block), start, width) for _, block in blocks])
