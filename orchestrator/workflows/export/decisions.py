"""From units' scores to one score and one decision an output, as `merging` and `Rule` do."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from labelfleet.orchestrator.pipeline.fitted import Member
from labelfleet.orchestrator.scoring.decisions import TINY, Rule
from labelfleet.orchestrator.workflows.export.graph import Value, concatenate
from labelfleet.workers.targets import Schema


def by_target(scores: Value, schema: Schema, step: Callable[[Value], Value]) -> Value:
    spans = pairwise(schema.offsets)
    return concatenate([step(scores.columns(range(a, b))) for a, b in spans])


def merged(units: Sequence[Value], member: Member, schema: Schema) -> Value:
    outputs = np.concatenate([schema.outputs(columns) for columns in member.columns])
    holders = np.bincount(outputs, minlength=schema.n_outputs)
    # For each output, its places among all the units' scores, and then the place of a zero.
    places, order = np.full((len(holders), holders.max()), len(outputs)), np.argsort(outputs)
    places[np.arange(holders.max()) < holders[:, None]] = order

    def gathered(values: Sequence[Value]) -> Value:
        return concatenate(values).apply("Pad", [0, 0, 0, 1]).columns(places)

    scores, count = gathered(units), np.maximum(holders, 1)
    if member.merge == "indicator":
        scores = scores.reduce("Max", 2, keep=False)
    elif member.merge == "majority":
        is_median = np.arange(holders.max()) == holders[:, None] // 2
        scores = (scores.apply("TopK", [holders.max()]) * is_median).reduce("Sum", 2, keep=False)
    else:
        scores = scores.reduce("Sum", 2, keep=False) / count
    if member.merge == "vote":
        pairs = zip(units, member.columns, strict=True)
        votes = [decided(unit, Rule(), schema.select(own)).cast(np.float32) for unit, own in pairs]
        scores = (gathered(votes).reduce("Sum", 2, keep=False) + scores) / (count + 1)
    return normalized(scores, schema)


def normalized(scores: Value, schema: Schema) -> Value:
    if schema.is_tags:
        return scores
    return by_target(scores.maximum(TINY), schema, lambda part: part / part.reduce("Sum", 1))


def decided(scores: Value, rule: Rule, schema: Schema, top_k: int | None = None) -> Value:
    boosted, width = scores * rule.factors if rule.factors else scores, schema.n_outputs
    if top_k is not None:
        chosen = best(scores, min(top_k, width))
    elif not schema.is_tags:
        chosen = by_target(boosted, schema, best)
    else:
        highest = boosted.reduce("Max", 1).maximum(TINY)
        chosen = boosted > highest**rule.relative * rule.threshold
        if rule.single:
            chosen = best(boosted) & chosen if rule.threshold else best(boosted)
    return chosen & (scores >= rule.floor)


def best(scores: Value, count: int = 1) -> Value:
    """True for each row's `count` highest scores, the first ones in a tie."""
    places = Value(scores.graph, scores.apply("TopK", [count]).name + ".indices", np.int64)
    return (scores * 0).apply("ScatterElements", places, places.cast(np.float32) + 1, axis=1) > 0
