"""Walking along a fitted chain: greedily, or with a beam of the likeliest paths."""

import numpy as np

from labelfleet.workers.chains.links import LinkScorer, choose, favour
from labelfleet.workers.targets import Schema


def independent(scorer: LinkScorer, schema: Schema, rows: int) -> np.ndarray:
    """(rows, outputs) probabilities of links that read no other link."""
    nothing = np.zeros((rows, 0), np.float32)
    return np.hstack([scorer(link, nothing, None) for link in range(len(schema.names))])


def greedy(scorer: LinkScorer, schema: Schema, rows: int) -> np.ndarray:
    """(rows, outputs) each link's probabilities, given the choices of the links before it."""
    scores = np.empty((rows, schema.n_outputs), np.float32, order="F")
    chosen = np.zeros_like(scores)
    for link in range(len(schema.names)):
        start, stop = schema.offsets[link : link + 2]
        scores[:, start:stop] = scorer(link, chosen[:, :start], None)
        _mark(chosen, start, choose(scores[:, start:stop], schema.is_tags), schema.is_tags)
    return scores


def beam_search(
    scorer: LinkScorer, schema: Schema, rows: int, width: int, firm: bool
) -> np.ndarray:
    """(rows, outputs) probabilities along the likeliest path found, made to favour that path."""
    chosen = np.zeros((rows, schema.n_outputs), np.float32)  # (rows * paths, outputs)
    likelihood = np.zeros((rows, 1))  # logarithms, best path first
    history = []
    for link in range(len(schema.names)):
        start, paths = schema.offsets[link], likelihood.shape[1]
        scores = scorer(link, chosen[:, :start], np.repeat(np.arange(rows), paths))
        options = np.hstack([1 - scores, scores]) if schema.is_tags else scores
        with np.errstate(divide="ignore"):
            extended = (likelihood.reshape(-1, 1) + np.log(options)).reshape(rows, -1)
        best = np.argsort(-extended, axis=1, kind="stable")[:, :width]
        likelihood = np.take_along_axis(extended, best, axis=1)
        parents, codes = np.divmod(best, options.shape[1])
        parents = (parents + paths * np.arange(rows)[:, None]).ravel()
        chosen = chosen[parents]
        _mark(chosen, start, codes.ravel(), schema.is_tags)
        history.append((scores, parents, codes.ravel()))
    path, pieces = np.arange(rows) * likelihood.shape[1], []
    for scores, parents, codes in reversed(history):
        pieces.append(favour(scores[parents[path]], codes[path], schema.is_tags, firm))
        path = parents[path]
    return np.hstack(pieces[::-1])


def _mark(chosen: np.ndarray, start: int, codes: np.ndarray, is_tag: bool) -> None:
    if is_tag:
        chosen[:, start] = codes
    else:
        chosen[np.arange(len(codes)), start + codes] = 1
