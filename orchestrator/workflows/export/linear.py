"""The linear head's scores, as `workers.heads.linear` computes them."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.pipeline.fitted import Member
from labelfleet.orchestrator.workflows.export.decisions import best, normalized
from labelfleet.orchestrator.workflows.export.graph import Value, check_size, concatenate, sigmoid
from labelfleet.workers.heads.linear import calibration, routing, scaling
from labelfleet.workers.heads.linear.head import LinearHead
from labelfleet.workers.heads.linear.index import TYPES, Index, best_margins
from labelfleet.workers.targets import Schema

UNSCORED = -1e4  # a margin below any other


def linear_scores(features: Value, member: Member, schema: Schema) -> Value:
    assert isinstance(member.learner, LinearHead)
    shared, indexes = member.shared.arrays, [model.arrays for model in member.models]
    x, width = _scaled(features, shared), len(shared["factor"])
    margins, outputs = _margins(x, indexes, width), shared["terms"].shape[1]
    if routing.PREFIX + "outputs" in indexes[0]:
        margins = _routed(margins, x, indexes, width, member.learner.beam)
    intercept, odds_weight, log_common, log_rare, linear_common, linear_rare = shared["curve"]
    odds, common = shared["terms"]
    logits = ((margins.maximum(-100) + 1) / calibration.CROWDED).apply("Asinh")
    logits *= log_common * common + log_rare * (1 - common)
    logits += margins * (linear_common * common + linear_rare * (1 - common))
    scores = sigmoid(logits + (intercept + odds_weight * odds))
    if 0 < (depth := member.shared.info["depth"]) < outputs:
        scores = scores.where(best(margins, depth), 0)
    if schema.is_tags:  # tags that no training row had score 0
        places = np.full(schema.n_outputs, outputs)
        places[member.learned] = np.arange(outputs)
        scores = scores.apply("Pad", [0, 0, 0, 1]).columns(places)
    return normalized(scores, schema)


def _scaled(features: Value, statistics: scaling.Statistics) -> Value:
    factor = statistics["factor"]
    if "centre" not in statistics:
        sizes = (values := features.cast(np.float32)).apply("Abs")
        damped = (sizes.maximum(1).apply("Log") + sizes.minimum(1)) * values.apply("Sign")
        return (damped * factor).unit()
    values = (features - statistics["centre"]) * factor
    values = values.clip(-scaling.LARGEST_DEVIATION, scaling.LARGEST_DEVIATION).cast(np.float32)
    return values.unit() if statistics["unit_length"] else values / np.sqrt((factor > 0).sum() or 1)


def _margins(x: Value, indexes: Sequence[Index], width: int) -> Value:
    """The weights are read off the margins of an empty row, and of a row for each feature."""
    outputs = sum(len(index["outputs"]) for index in indexes)
    check_size(4 * width * outputs)
    rows = sparse.eye_array(width + 1, width, k=-1, dtype=np.float32, format="csr")
    margins = best_margins(indexes, rows, outputs)[0]
    return x @ (margins[1:] - margins[0]) + margins[0]


def _routed(margins: Value, x: Value, indexes: Sequence[Index], width: int, beam: int) -> Value:
    routers = [{name: index[routing.PREFIX + name] for name in TYPES} for index in indexes]
    own = concatenate([_margins(x, [router], width) for router in routers])
    sizes = np.concatenate([np.diff(index["label_starts"]) for index in indexes])
    by_output = np.argsort(np.concatenate([index["outputs"] for index in indexes]))
    clusters = np.repeat(np.arange(len(sizes)), sizes)[by_output]
    shifts = (own - 1).minimum(0) * routing.ROUTER_SHARE
    shifts = shifts.where(best(own, min(beam, len(sizes))), UNSCORED)
    return margins + shifts.columns(clusters)
