"""The scores of boosted trees and forests, as `workers.tables` and `workers.chains` give them."""

from collections.abc import Mapping

import numpy as np
from onnx.numpy_helper import from_array
from scipy import sparse

from labelfleet.orchestrator.pipeline.fitted import Member
from labelfleet.orchestrator.workflows.export.decisions import best, by_target
from labelfleet.orchestrator.workflows.export.graph import ML_DOMAIN, Value, concatenate, sigmoid
from labelfleet.workers.chains.learners import ChainLearner, PowersetLearner
from labelfleet.workers.tables.boosting import BoostedTrees
from labelfleet.workers.targets import Schema, Targets
from labelfleet.workers.units import Model

Arrays = Mapping[str, np.ndarray]
MARGIN = 1e-4  # by which a powerset's scores favour its likeliest combination


def is_trees(member: Member) -> bool:
    """Whether it is boosted trees, a forest for each target, or a forest of combinations."""
    learner = member.learner
    if isinstance(learner, BoostedTrees):
        return True
    are_apart = isinstance(learner, ChainLearner) and learner.inputs == "none"
    return (are_apart or isinstance(learner, PowersetLearner)) and all(
        link["kind"] in ("forest", "constant")
        for model in member.models
        for link in model.info.get("links", [{"kind": "logistic"}])
    )


def tree_scores(features: Value, member: Member, schema: Schema) -> list[Value]:
    """Of each unit, from float32 features."""
    units = zip(member.models, map(schema.select, member.columns), strict=True)
    if isinstance(member.learner, BoostedTrees):
        return [_boosted(features, model.arrays, own) for model, own in units]
    if isinstance(member.learner, PowersetLearner):
        return [_powerset(features, model, own, member.learner.firm) for model, own in units]
    return [_independent(features, model, own) for model, own in units]


def _boosted(features: Value, arrays: Arrays, schema: Schema) -> Value:
    logits = _zeros(features) + arrays["bias"]
    if len(arrays["roots"]):
        count = len(arrays["leaves"])
        outputs = np.repeat(np.arange(schema.n_outputs), np.diff(arrays["starts"]))
        owners = outputs[_node_trees(arrays, count)[-count:]]
        cells = (arrays["leaves"], (np.arange(count), owners))
        leaves = sparse.coo_array(cells, (count, schema.n_outputs))
        logits += _leaf_sums(features.columns(arrays["inputs"]), arrays, leaves)
    # Of two classes, only the second has trees.
    places, signs = np.arange(schema.n_outputs), np.ones(schema.n_outputs)
    firsts = schema.offsets[:-1][schema.widths == 2]
    places[firsts], signs[firsts] = firsts + 1, -1
    return sigmoid(logits.columns(places) * signs)


def _independent(features: Value, model: Model, schema: Schema) -> Value:
    if schema.is_tags:
        links = range(len(schema.names))
        return concatenate([_link(features, model, link, 2).columns([1]) for link in links])
    return concatenate([_link(features, model, *pair) for pair in enumerate(schema.widths)])


def _powerset(features: Value, model: Model, schema: Schema, firm: bool) -> Value:
    outputs = Targets.from_codes(schema, model.arrays["combinations"]).positives.toarray()
    joint = _link(features, model, 0, len(outputs))
    scores, chosen = (joint @ outputs).minimum(1), best(joint).cast(np.float32) @ outputs
    if not schema.is_tags:
        highest = by_target(scores, schema, lambda part: part * 0 + part.reduce("Max", 1))
        ahead = by_target(scores, schema, best).cast(np.float32)
        return (highest + MARGIN).where(chosen > ahead, scores)
    scores = (scores + chosen) / 2 if firm else scores
    agrees = (scores > 0.5).apply("Equal", chosen > 0)
    return scores.where(agrees, chosen * (2 * MARGIN) + (0.5 - MARGIN))


def _link(features: Value, model: Model, link: int, width: int) -> Value:
    """(batch, width) probabilities of a link's classes."""
    info, prefix = model.info["links"][link], f"{link}."
    if info["kind"] == "constant":
        return _zeros(features) + np.isin(np.arange(width), info["classes"])
    forest = {k.removeprefix(prefix): v for k, v in model.arrays.items() if k.startswith(prefix)}
    classes, starts = np.array(info["classes"])[forest["leaf_classes"]], forest["leaf_starts"]
    leaves = sparse.csr_array((forest["leaf_shares"], classes, starts), (len(starts) - 1, width))
    return _leaf_sums(features, forest, leaves.tocoo()) / len(forest["roots"])


def _zeros(features: Value) -> Value:
    return features.columns([0]) * 0


def _leaf_sums(features: Value, trees: Arrays, leaves: sparse.coo_array) -> Value:
    """(batch, outputs) sums over the trees of the rows of `leaves` that the features reach."""
    splits, count = len(trees["columns"]), leaves.shape[0]
    owners = _node_trees(trees, count)
    # ONNX lists the nodes tree by tree, and numbers each tree's from its root.
    order = np.argsort(owners, kind="stable")
    ids = np.argsort(order) - np.searchsorted(owners[order], owners)
    order, reached = order[owners[order] >= 0], owners[splits + leaves.row] >= 0
    ends = splits + leaves.row[reached]
    children = ids[_nodes(trees["children"], splits)]

    def of_splits(values: np.ndarray) -> np.ndarray:
        return np.pad(values, (0, count))[order]

    # In float64, so that combinations that tie in the run tie here too.
    sums = features.cast(np.float64).apply(
        "TreeEnsembleRegressor",
        domain=ML_DOMAIN,
        n_targets=leaves.shape[1],
        nodes_treeids=owners[order].tolist(),
        nodes_nodeids=ids[order].tolist(),
        nodes_modes=np.where(order < splits, "BRANCH_LEQ", "LEAF").tolist(),
        nodes_featureids=of_splits(trees["columns"]).tolist(),
        nodes_values_as_tensor=from_array(of_splits(trees["thresholds"])),
        nodes_truenodeids=of_splits(children[:, 0]).tolist(),
        nodes_falsenodeids=of_splits(children[:, 1]).tolist(),
        target_treeids=owners[ends].tolist(),
        target_nodeids=ids[ends].tolist(),
        target_ids=leaves.col[reached].tolist(),
        target_weights_as_tensor=from_array(leaves.data[reached].astype(np.float64)),
    )
    return Value(sums.graph, sums.name, np.float32)


def _nodes(numbers: np.ndarray, splits: int) -> np.ndarray:
    """Places among the splits and then the leaves, whose stored numbers are ~0, ~1, ..."""
    return np.where(numbers >= 0, numbers, splits + ~numbers)


def _node_trees(trees: Arrays, leaves: int) -> np.ndarray:
    """The tree of each split, and then of each leaf; -1 for a leaf that no root leads to."""
    splits = len(trees["columns"])
    owners, nodes = np.full(splits + leaves, -1), _nodes(trees["roots"], splits)
    owners[nodes] = np.arange(len(nodes))
    while len(parents := nodes[nodes < splits]):
        nodes = _nodes(trees["children"][parents], splits).ravel()
        owners[nodes] = np.repeat(owners[parents], 2)
    return owners
