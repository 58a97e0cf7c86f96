"""Joining each label's learned score with how well a picture matches the label's name."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from labelfleet.workers.units import Model

SMALLEST_SCORE = 1e-6
SAMPLE_CELLS = 200_000
# Names count only if their weight lies so many standard errors above zero.
SIGNIFICANT = 4.0
# The logit of a label without examples, at a name score of 0 and for each standard deviation more,
# until held-out rows say otherwise.
UNINFORMED = np.array([-7.0, 1.5])


def unit_rows(block: np.ndarray, start: int, width: int) -> np.ndarray:
    vectors = block[:, start : start + width].astype(np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def logits(scores: np.ndarray) -> np.ndarray:
    return special.logit(scores.clip(SMALLEST_SCORE, 1 - SMALLEST_SCORE))


@dataclass(frozen=True)
class NameScorer:
    """For `outputs`: sigmoid(slopes * logit(learned score) + image vector @ vectors + biases)."""

    start: int  # the column of the features at which the image vector begins
    outputs: np.ndarray
    vectors: np.ndarray  # (width, outputs)
    slopes: np.ndarray
    biases: np.ndarray

    def joined(self, scores: np.ndarray, images: np.ndarray) -> np.ndarray:
        """(rows, all outputs), given the rows' `unit_rows`."""
        own = self.slopes * logits(scores[:, self.outputs]) + images @ self.vectors + self.biases
        scores = scores.copy()
        scores[:, self.outputs] = special.expit(own)
        return scores

    def to_model(self) -> Model:
        arrays = {key: value for key, value in vars(self).items() if key != "start"}
        return Model(arrays, {"start": self.start})

    @classmethod
    def of(cls, model: Model) -> "NameScorer":
        return cls(model.info["start"], **model.arrays)


@dataclass(frozen=True)
class NamedLabels:
    """The outputs whose names are words."""

    outputs: np.ndarray
    vectors: np.ndarray  # (outputs, width) from the text tower
    counts: np.ndarray  # training rows; 0 for a new label


def fit_name_scorer(
    start: int,
    labels: NamedLabels,
    images: np.ndarray,
    scores: np.ndarray,
    truth: np.ndarray,
    known: np.ndarray,
) -> NameScorer | None:
    """From held-out rows; the last three are (rows, named outputs). None if names add nothing."""
    vectors, offsets = _standardized(labels.vectors, images)
    matches, seen = images @ vectors + offsets, labels.counts > 0
    commonness = np.broadcast_to(np.log(labels.counts + 1.0), matches.shape)
    terms = [np.ones_like(matches), matches, logits(scores), commonness]
    joint, errors = _logistic(terms, truth, known & seen, np.array([0.0, 0.0, 1.0, 0.0]))
    rare = seen & (labels.counts <= np.median(labels.counts[seen] if seen.any() else 0))
    alone, _ = _logistic(terms[:2], truth, known & rare, UNINFORMED)
    if alone[1] <= 0:  # the names that have examples mislead, which says nothing of the new ones
        alone = UNINFORMED
    used = ~seen | (joint[1] > SIGNIFICANT * errors[1])
    if not used.any():
        return None
    bias, weight, slope, by_count = np.where(
        seen[used], joint[:, None], np.r_[alone, 0, 0][:, None]
    )
    biases = bias + weight * offsets[used] + by_count * commonness[0, used]
    arrays = (vectors[:, used] * weight, np.maximum(slope, 0), biases)
    return NameScorer(start, labels.outputs[used], *(one.astype(np.float32) for one in arrays))


def _standardized(texts: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The linear map from image vectors to name scores: centred by label and row, of spread 1."""
    cosines = images @ texts.T
    # Some names match every picture more or less; the root evens out half of that.
    scales = (cosines.std(0) + 1e-3) ** -0.5
    vectors, offsets = texts.T * scales, -cosines.mean(0) * scales
    if len(texts) > 1:
        vectors, offsets = vectors - vectors.mean(1, keepdims=True), offsets - offsets.mean()
    spread = (images @ vectors + offsets).std() + 1e-6
    return vectors / spread, offsets / spread


def _logistic(
    terms: list[np.ndarray], truth: np.ndarray, cells: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The weights of `terms` on a sample of `cells`, pulled towards `prior`; and their errors."""
    from scipy import optimize  # slow to import, and prediction does without it

    share = min(1.0, SAMPLE_CELLS / max(1, cells.sum()))
    cells = cells & (truth | (np.random.default_rng(0).random(cells.shape, np.float32) < share))
    design, hit = np.stack([term[cells] for term in terms], 1).astype(np.float64), truth[cells]
    repeats, pull = np.where(hit, 1, 1 / share), 0.5

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        values, away = design @ weights, weights - prior
        gradient = design.T @ (repeats * (special.expit(values) - hit)) + pull * away
        return repeats @ (np.logaddexp(0, values) - hit * values) + pull * away @ away / 2, gradient

    def hessian(weights: np.ndarray) -> np.ndarray:
        proba = special.expit(design @ weights)
        return (design.T * (repeats * proba * (1 - proba))) @ design + pull * np.eye(len(prior))

    weights = optimize.minimize(loss, prior, jac=True, hess=hessian, method="trust-exact").x
    return weights, np.sqrt(np.linalg.inv(hessian(weights)).diagonal())
