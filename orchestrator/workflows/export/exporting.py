"""Building the file, checking it against the run, and putting it in place."""

import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from PIL import Image

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.columns.feature_columns import feature_names
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.scoring.cells import dense
from labelfleet.orchestrator.scoring.decisions import Rule
from labelfleet.orchestrator.workflows.decision_rule import decision_rule
from labelfleet.orchestrator.workflows.export import heads, tables
from labelfleet.orchestrator.workflows.export.decisions import decided
from labelfleet.orchestrator.workflows.export.graph import Graph, Value, concatenate
from labelfleet.orchestrator.workflows.export.trees import is_trees
from labelfleet.orchestrator.workflows.options import PredictOptions
from labelfleet.orchestrator.workflows.predictor import Predictor
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Matrix

PRODUCER = "labelfleet"
# Of a score. Resizing rounds some pixels another way, and a backbone in int8 magnifies that.
ROW_TOLERANCE, IMAGE_TOLERANCE, RESIZED_TOLERANCE = 0.002, 0.03, 0.2


def export(run: StoredRun, out: storage.Location, options: PredictOptions, overwrite: bool) -> str:
    """Write `out`, and return a line that describes it."""
    _check_exportable(run)
    _check_out(out, overwrite)
    if options.skip_bad_images:
        raise UserError("`export` reads no images; leave out --skip-bad-images.")
    rule, schema = decision_rule(run, options), run.fitted.schema
    predictor, graph = Predictor(run, gpus=0, floats="float32"), Graph()
    scores = heads.model_scores(_features(graph, predictor), run.fitted)
    outputs = {"scores": scores, "decisions": decided(scores, rule, schema, options.top_k)}
    model = graph.model(outputs, ("batch", schema.n_outputs))
    model.producer_name = PRODUCER
    onnx.helper.set_model_props(model, {k: json.dumps(v) for k, v in _metadata(run).items()})
    content = model.SerializeToString()
    difference = _compare(content, predictor, rule, options.top_k)
    storage.write_bytes(out, content)
    takes = f"{tables.input_type(run.encoder)} `features`" if run.encoder else "a uint8 `image`"
    return (
        f"Wrote {out}: {len(content) / 1e6:.1f} MB, which takes {takes}. "
        f"Its scores were within {difference:.1g} of the run's."
    )


def _check_exportable(run: StoredRun) -> None:
    if not all(map(heads.can_write, run.fitted.members)):
        raise UserError(
            f"{run.folder} holds chains, or base models other than forests, which cannot be "
            "exported. Use `labelfleet serve`, or train with the default recipe."
        )
    if run.encoder and run.backbones:
        raise UserError("A run of both images and columns cannot be exported; use `serve`.")
    if run.encoder:
        tables.check_numeric(run.encoder)


def _check_out(out: storage.Location, overwrite: bool) -> None:
    if not os.fspath(out).lower().endswith(".onnx") or storage.is_folder(out):
        raise UserError(f"--out {out} must name a file that ends in .onnx.")
    if overwrite or not storage.is_file(out):
        return
    try:
        producer = onnx.load_from_string(storage.read_bytes(out)).producer_name
    except DecodeError:
        producer = ""
    if producer != PRODUCER:
        raise UserError(f"{out} is not an earlier export. Choose another name, or add --overwrite.")


def _features(graph: Graph, predictor: Predictor) -> Value:
    if encoder := predictor.run.encoder:
        rows = graph.input("features", tables.input_type(encoder), ("batch", encoder.width))
        return tables.table_features(rows, encoder)
    from labelfleet.orchestrator.workflows.export.images import image_features

    image = graph.input("image", np.uint8, ("batch", "height", "width", 3))
    block = predictor.run.recipe.channel_block
    parts = [image_features(image, one[0], one[1], block) for one in predictor.backbones]
    return concatenate(parts, axis=-1)


def _metadata(run: StoredRun) -> dict[str, Any]:
    schema = run.fitted.schema
    found: dict[str, Any] = {"labels": schema.names}
    if schema.classes is not None:
        found["labels"] = [name for classes in schema.classes for name in classes]
        found["targets"] = [schema.names[owner] for owner in schema.owners]
    if run.encoder:
        found["features"] = run.encoder.names or feature_names(run.layout["features"])
    return found


def _compare(content: bytes, predictor: Predictor, rule: Rule, top_k: int | None) -> float:
    """The largest difference between the file's scores and the run's."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at the import
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    name, schema, largest = session.get_inputs()[0].name, predictor.run.fitted.schema, 0.0
    has_trees = any(map(is_trees, predictor.run.fitted.members))
    for inputs, features, tolerance in _examples(predictor):
        try:
            scores, decisions = session.run(None, {name: inputs})
        except Exception as error:  # the runtime's errors have no base class of their own
            raise UserError(f"The ONNX form fails on {inputs.shape}: {error}") from error
        differences = np.abs(scores - dense(predictor.scores(features))).max(1)
        # Now and then, rounding takes a row to the other side of a tree's threshold.
        difference = float(np.quantile(differences, 0.95 if has_trees else 1, method="higher"))
        same_rule = np.array_equal(decisions, rule.decide(scores, schema, top_k))
        if not (difference <= tolerance and same_rule):
            raise UserError(
                f"The ONNX form of this run {'scores' if same_rule else 'decides'} differently "
                f"(scores differ by {difference:.2g}), so it is not written. Use `serve`."
            )
        largest = max(largest, difference)
    return largest


def _examples(predictor: Predictor) -> Iterator[tuple[np.ndarray, Matrix, float]]:
    """Inputs of the file, with the features that the run computes from them."""
    if encoder := predictor.run.encoder:
        rows = tables.example_rows(encoder, 64)
        yield rows, encoder.transform(tables.as_table(rows, encoder)), ROW_TOLERANCE
        return
    coarse = np.random.default_rng(0).integers(0, 256, (2, 12, 12, 3), np.uint8)
    pictures = [Image.fromarray(one) for one in coarse]
    for batch, tolerance in (
        ([predictor.pixels(one.resize((600, 400)))[0] for one in pictures], IMAGE_TOLERANCE),
        ([np.asarray(pictures[0].resize((217, 333)))], RESIZED_TOLERANCE),
        ([np.asarray(pictures[1].resize((90, 90)))], RESIZED_TOLERANCE),
    ):
        yield np.stack(batch), predictor.features(list(map(predictor.pixels, batch))), tolerance
