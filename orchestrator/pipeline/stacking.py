"""Joining several models' scores, with weights for each label that held-out rows choose.

A stacked logit is the label's prior, plus each model's weighted departure from it, plus a bias. A
model that knows nothing of a label stays at the prior, and so changes nothing. Where models score
only some cells of each row, the stack scores those cells alone.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse, special

from labelfleet.orchestrator.scoring.cells import at, dense, row_numbers
from labelfleet.orchestrator.scoring.classes import class_normalize
from labelfleet.workers.features import Matrix
from labelfleet.workers.targets import Schema, Targets

SMALLEST = 1e-6  # of a probability
COMMON_PENALTY = 4.0  # the inverse variance of the common weights about 1
# That of a label's weights about the common ones is estimated, within these bounds.
OWN_PENALTIES, EM_STEPS = (0.5, 64.0), 4
BLOCK_CELLS = 2**19
NEWTON_STEPS = 12


def fit_stack(scores: Sequence[Matrix], targets: Targets, prior: np.ndarray) -> np.ndarray:
    """(models + 1, outputs) each model's weights, and then the bias."""
    schema, offset = targets.schema, special.logit(prior.clip(SMALLEST, 1 - SMALLEST))

    cells = _scored_cells(scores)

    def problem(outputs: np.ndarray) -> list[np.ndarray]:
        inputs = [_logits(dense(one[:, outputs])) - offset[outputs] for one in scores]
        design = np.stack([*inputs, np.ones_like(inputs[0])], axis=-1)
        known = ~targets.unknown[:, schema.owners[outputs]].toarray()
        if cells is not None:
            known &= cells[:, outputs].toarray()
        offsets = np.broadcast_to(offset[outputs], known.shape)
        parts = (design, offsets, targets.positives[:, outputs].toarray(), known)
        return [part.swapaxes(0, 1) for part in parts]

    step = max(1, BLOCK_CELLS // max(1, len(targets)))
    learned = np.flatnonzero(prior > 0)
    sample = problem(learned[:: max(1, -(-len(learned) // step))])
    pooled = [part.reshape(1, -1, *part.shape[2:]) for part in sample]
    ones = np.ones(len(scores) + 1)
    [common], _ = _regress(np.append(ones[1:], 0), COMMON_PENALTY * ones, *pooled)
    penalties = 16 * ones
    for _ in range(EM_STEPS if len(learned) else 0):
        own, variances = _regress(common, penalties, *sample)
        penalties = np.clip(1 / np.mean((own - common) ** 2 + variances, axis=0), *OWN_PENALTIES)
    weights = np.tile(common, (len(prior), 1))
    for start in range(0, len(learned), step):
        outputs = learned[start : start + step]
        weights[outputs] = _regress(common, penalties, *problem(outputs))[0]
    weights[:, :-1] = weights[:, :-1].clip(0)
    weights[:, -1] += offset * (1 - weights[:, :-1].sum(1))
    weights[prior == 0, -1] = -np.inf
    return np.ascontiguousarray(weights.T, np.float32)


def stacked_scores(scores: Sequence[Matrix], stack: np.ndarray, schema: Schema) -> Matrix:
    if (cells := _scored_cells(scores)) is not None:
        rows, outputs = row_numbers(cells), cells.indices
        inputs = np.array([_logits(at(one, rows, outputs)) for one in scores])
        proba = special.expit((stack[:-1, outputs] * inputs).sum(0) + stack[-1, outputs])
        return sparse.csr_array((proba.astype(np.float32), outputs, cells.indptr), cells.shape)
    terms = (own * _logits(dense(one)) for own, one in zip(stack, scores, strict=False))
    proba = special.expit(sum(terms, stack[-1])).astype(np.float32)
    return proba if schema.is_tags else class_normalize(proba, schema)


def _scored_cells(scores: Sequence[Matrix]) -> sparse.csr_array | None:
    """The cells that any of the sparse blocks holds; None if all are dense."""
    held = [one != 0 for one in scores if sparse.issparse(one)]
    return sum(held[1:], held[0]).sorted_indices() if held else None


def _logits(proba: np.ndarray) -> np.ndarray:
    return special.logit(proba.astype(np.float64).clip(SMALLEST, 1 - SMALLEST))


def _regress(
    centre: np.ndarray,
    penalty: np.ndarray,
    design: np.ndarray,
    offsets: np.ndarray,
    truth: np.ndarray,
    known: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Logistic regressions on (problems, rows, k): weights near `centre`, and their variances."""
    weights, transposed = np.tile(centre, (len(design), 1)), design.swapaxes(1, 2)
    for _ in range(NEWTON_STEPS):
        proba = special.expit((design @ weights[..., None])[..., 0] + offsets)
        gradient = transposed @ ((proba - truth) * known)[..., None]
        gradient += (penalty * (weights - centre))[..., None]
        hessian = transposed * (proba * (1 - proba) * known)[:, None] @ design
        covariance = np.linalg.inv(hessian + np.diag(penalty))
        step = (covariance @ gradient)[..., 0]
        # Full steps overshoot where a model is sure and wrong.
        weights -= step / np.maximum(1, 3 * abs(step).max(1, keepdims=True))
        if abs(step).max() < 1e-2:
            break
    return weights, covariance.diagonal(axis1=1, axis2=2)
