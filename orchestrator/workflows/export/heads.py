"""From features to scores, as `workers.heads` computes them."""

import math
from collections.abc import Mapping

import numpy as np

from labelfleet.orchestrator.pipeline.fitted import USED_FEATURES, Fitted, Member
from labelfleet.orchestrator.workflows.export.decisions import by_target, merged, normalized
from labelfleet.orchestrator.workflows.export.graph import Value, check_size, concatenate, sigmoid
from labelfleet.orchestrator.workflows.export.linear import linear_scores
from labelfleet.orchestrator.workflows.export.tables import standardized
from labelfleet.orchestrator.workflows.export.trees import is_trees, tree_scores
from labelfleet.workers.chains.learners import IMAGE_ROW_LENGTH
from labelfleet.workers.heads.kernel import KernelHead
from labelfleet.workers.heads.kernel.space import landmark_points
from labelfleet.workers.heads.linear.head import LinearHead
from labelfleet.workers.heads.names import SMALLEST_SCORE, NameScorer
from labelfleet.workers.heads.neural import NeuralHead
from labelfleet.workers.tables.numbers import NumberScales
from labelfleet.workers.tables.scaling import LARGEST_DEVIATION
from labelfleet.workers.targets import Schema

Arrays = Mapping[str, np.ndarray]


def can_write(member: Member) -> bool:
    return isinstance(member.learner, KernelHead | LinearHead | NeuralHead) or is_trees(member)


def model_scores(features: Value, fitted: Fitted) -> Value:
    schema = fitted.schema
    parts = (_member_scores(features, one, schema) * one.weight for one in fitted.members)
    scores = features.graph.node("Sum", *parts)
    if fitted.names is None:
        return scores
    return normalized(_with_names(scores, features, fitted.names, schema.n_outputs), schema)


def _with_names(scores: Value, features: Value, names: NameScorer, width: int) -> Value:
    images = features.columns(names.start + np.arange(len(names.vectors))).unit()
    own = scores.columns(names.outputs).clip(SMALLEST_SCORE, 1 - SMALLEST_SCORE)
    logits = (own / (1 - own)).apply("Log") * names.slopes + images @ names.vectors + names.biases
    return _replaced(scores, width, names.outputs, sigmoid(logits))


def _replaced(values: Value, width: int, columns: np.ndarray, new: Value) -> Value:
    places = np.arange(width)
    places[columns] = width + np.arange(len(columns))
    return concatenate([values, new]).columns(places)


def _member_scores(features: Value, member: Member, schema: Schema) -> Value:
    if USED_FEATURES in member.shared.arrays:
        features = features.columns(member.shared.arrays[USED_FEATURES])
    if isinstance(member.learner, LinearHead):
        return linear_scores(features, member, schema)
    return merged(_unit_scores(features, member, schema), member, schema)


def _unit_scores(features: Value, member: Member, schema: Schema) -> list[Value]:
    shared = member.shared.arrays
    if isinstance(member.learner, KernelHead):
        embedded = _kernel(scaled(features, shared), shared, member.shared.info["gamma"])
        return [_calibrated(embedded, model.arrays) for model in member.models]
    if not isinstance(member.learner, NeuralHead):
        return tree_scores(_tree_inputs(features, shared), member, schema)
    embedded = _network_inputs(features, shared, member.learner)
    logits = [_network(embedded, model.arrays) for model in member.models]
    if schema.is_tags:
        return list(map(sigmoid, logits))
    return [
        by_target(one, schema.select(columns), lambda part: part.apply("Softmax", axis=1))
        for one, columns in zip(logits, member.columns, strict=True)
    ]


def scaled(features: Value, statistics: Arrays) -> Value:
    """As `scaling.scale`."""
    if "centre" not in statistics:
        length, total = (float(statistics.get(key, 1.0)) for key in ("length", "total"))
        return _scaled_table(features, statistics, length, total)
    values = (features.cast(np.float32) - statistics["centre"]) * statistics["factor"]
    values = values.clip(-LARGEST_DEVIATION, LARGEST_DEVIATION)
    if not len(widths := statistics["parts"]):
        return values * max(1, int(np.count_nonzero(statistics["factor"]))) ** -0.5
    parts = np.split(np.arange(widths.sum()), np.cumsum(widths)[:-1])
    pairs = zip(parts, statistics["shares"], strict=True)
    return concatenate([values.columns(part).unit() * share**0.5 for part, share in pairs])


def _scaled_table(features: Value, statistics: Arrays, length: float, total: float) -> Value:
    values = (features * statistics["factor"]).clip(-1e15, 1e15).cast(np.float32)
    values = values.unit() * length if length else values
    if len(numbers := statistics.get("numbers", np.zeros(0))):
        own = standardized(features.columns(numbers), NumberScales(*statistics["scales"]))
        values = _replaced(values, len(statistics["factor"]), numbers, own.cast(np.float32))
    return values * total**-0.5


def _tree_inputs(features: Value, statistics: Arrays) -> Value:
    """As `BaseLearner.embed`."""
    if "factor" not in statistics:
        return features.cast(np.float32)
    if "centre" not in statistics:
        return _scaled_table(features, statistics, length=0, total=1)
    length = IMAGE_ROW_LENGTH if len(statistics["parts"]) else len(statistics["factor"]) ** 0.5
    return scaled(features, statistics) * length


def _kernel(points: Value, space: Arrays, gamma: float) -> Value:
    if "rotation" in space:
        points = (points @ space["rotation"]).unit()
    if "lengths" not in space:
        points = points.columns(space["linear_columns"]) if "linear_columns" in space else points
        return points.apply("Pad", [0, 0, 0, 1], np.float32(1))
    landmarks = landmark_points(dict(space), len(space["factor"]))
    check_size(4 * landmarks.shape[0] * landmarks.shape[1])
    products = points @ (landmarks if isinstance(landmarks, np.ndarray) else landmarks.toarray()).T
    squares = products * -2 + space["lengths"] + points.reduce("SumSquare", 1)
    return (squares.maximum(0) * -gamma).apply("Exp")


def _calibrated(embedded: Value, arrays: Arrays) -> Value:
    intercept, odds_weight, log_common, log_rare, linear_common, linear_rare = arrays["curve"]
    (odds, common), values = arrays["terms"], embedded @ arrays["coefficients"]
    logits = (values / 0.03).apply("Asinh") * (log_common * common + log_rare * (1 - common))
    logits += values * (linear_common * common + linear_rare * (1 - common))
    return sigmoid(logits + (intercept + odds_weight * odds))


def _network_inputs(features: Value, statistics: Arrays, head: NeuralHead) -> Value:
    if head.kind != "conv":
        is_sparse = "centre" not in statistics and statistics.get("is_sparse", True)
        gain = 8.0 if is_sparse else min(len(statistics["factor"]), 256) ** 0.5
        return scaled(features, statistics) * gain
    block = math.gcd(head.window, head.stride)
    window = {"kernel_shape": [1, head.window // block], "strides": [1, head.stride // block]}
    pooled = (features.apply("MaxPool", **window) - statistics["centre"]) * statistics["factor"]
    return pooled.apply("Transpose", perm=[0, 3, 1, 2])


def _network(inputs: Value, weights: Arrays) -> Value:
    def linear(name: str, values: Value) -> Value:
        return values @ weights[name] + weights[f"{name}_bias"]

    if "spatial" in weights:
        filters = weights["spatial"], weights["spatial_bias"]
        maps = inputs.apply("Conv", *filters, strides=[2, 2], pads=[1] * 4).apply("Relu")
        maps = linear("pointwise", maps.apply("Transpose", perm=[0, 2, 3, 1])).apply("Relu")
        inputs = concatenate([maps.reduce(kind, 1, 2, keep=False) for kind in ("Mean", "Max")])
    return linear("output", linear("hidden", inputs).apply("Relu"))
