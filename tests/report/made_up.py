"""Seeded scores whose quality is known."""

import numpy as np
from scipy import special

from labelfleet.orchestrator.scoring.decisions import Rule
from labelfleet.orchestrator.scoring.metrics import evaluate
from labelfleet.workers.targets import Schema, Targets


def tag_schema(labels):
    return Schema(tuple(f"t{j}" for j in range(labels)))


def measured(scores, codes, schema=None, threshold=0.5):
    schema = schema or tag_schema(codes.shape[1])
    truth = Targets.from_codes(schema, codes.astype(int))
    block = (scores, Rule(threshold).decide(scores, schema), truth)
    return evaluate(lambda: [block], np.ones(schema.n_outputs), 100)


def scored_tags(random, rows, labels, group=1, rarest=-3.0):
    """Calibrated scores and their tags. The rows of a group mostly share both."""
    shape = (rows // group, labels)
    logits = np.linspace(-1, rarest, labels) + 2 * random.normal(size=shape).repeat(group, 0)
    scores = special.expit(logits + 0.3 * random.normal(size=logits.shape)).astype(np.float32)
    return scores, random.random(shape).repeat(group, 0) < scores
