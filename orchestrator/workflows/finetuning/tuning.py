"""`finetune`: read, split, decode once, train, and write the backbone's folder."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.loading import vary
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.data.dataset import Images
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.images.backbone_folder import (
    BACKBONE_FOLDER,
    SEEN_DIGESTS,
    SEEN_GROUPS,
    BackboneFolder,
)
from labelfleet.orchestrator.features.images.batches import decode_images
from labelfleet.orchestrator.features.images.weights import Pretrained, load_pretrained
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.fitting import Tuning
from labelfleet.orchestrator.pipeline.problem import Problem, read_problem
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.orchestrator.storage.folders import claim
from labelfleet.orchestrator.workflows.finetuning.options import FinetuneOptions
from labelfleet.orchestrator.workflows.finetuning.splitting import RowSplit, split_rows
from labelfleet.workers.errors import UserError, options_named
from labelfleet.workers.features import Features
from labelfleet.workers.finetuning.job import BEST, FinetuneJob, Schedule, under
from labelfleet.workers.finetuning.loop import fine_tune
from labelfleet.workers.finetuning.network import Network
from labelfleet.workers.units import Model, Split
from labelfleet.workers.vision.decoding import DECODER_VERSION

log = logging.getLogger(__name__)

SHARD_ROWS = 256
# The flag of each recipe key that `finetune` sets.
FLAGS = {
    f"features.{key}": f"--{key}" for key in ("backbone", "weights", "size", "fit", "precision")
}
FLAGS |= {"head.loss": "--loss", "optimize": "--optimize", "seed": "--seed"}


def finetune(
    data: Any,
    out: storage.Location,
    *,
    options: FinetuneOptions,
    columns: DataOptions,
    resources: Resources,
) -> dict[str, Any]:
    """Fine-tune a backbone on the images of `data`, write the folder `out`, and sum it up."""
    start = time.monotonic()
    recipe = _recipe(options)
    _check_resources(options, resources)
    with claim(out, BACKBONE_FOLDER, options.overwrite), Workspace(resources) as workspace:
        folder = BackboneFolder(out)
        problem = read_problem([data], Recipe(), columns, workspace, options.skip_bad_images)
        images = Images.of(problem.files)
        _check_problem(problem, options)
        with options_named(FLAGS):
            backbone = load_pretrained(recipe.features.backbone[0], recipe.features)
        split = split_rows(problem, backbone, options.unseen, options.seed)
        summary = _describe(backbone, options, split)
        metric = recipe.metric(problem.targets.schema.is_tags)
        job, rows = _job(problem, backbone, recipe, options, split)
        own = Images([images.paths[row] for row in rows], [images.digests[row] for row in rows])
        settings = (backbone.digest, backbone.preprocessing, DECODER_VERSION, job.schedule, metric)
        name = fingerprint(*settings, own.digests, job.targets, job.validation)
        state = folder.checkpoint(name, options.overwrite)
        # Ray is the default at any size, since it restarts a worker that dies.
        engine = workspace.engine(math.inf)
        workers = engine.training_workers(options.workers)
        job = replace(job, pictures=decode_images(own, job.preprocessing, SHARD_ROWS, engine))
        log.info("Workers: %d, on the %s engine (%s).", workers, engine.name, engine.device)
        summary |= {"engine": engine.name, "device": engine.device, "workers": workers}
        summary |= {"optimize": metric, "settings": asdict(job.schedule)}
        best = _train(job, state, partial(folder.save_checkpoint, name), engine, summary)
        summary["seconds"] = round(time.monotonic() - start, 1)
        folder.finish(_tuned(backbone, best, problem, split), summary)
    return summary


def _recipe(options: FinetuneOptions) -> Recipe:
    values: dict[str, Any] = {
        "features.backbone": [str(options.backbone)],
        "features.weights": options.weights and str(options.weights),
        **{f"features.{key}": getattr(options, key) for key in ("size", "fit", "precision")},
        "head.loss": options.loss,
        "optimize": options.optimize,
        "seed": options.seed,
    }
    with options_named(FLAGS):
        return vary(Recipe(), values)


def _check_resources(options: FinetuneOptions, resources: Resources) -> None:
    if resources.engine == "local" and (options.workers or 1) > 1:
        raise UserError("Several --workers need Ray; leave out --engine local.")
    if resources.gpus_per_task not in (None, 0, 1):
        raise UserError("A fine-tuning worker takes a whole GPU: --gpus-per-task must be 0 or 1.")


def _check_problem(problem: Problem, options: FinetuneOptions) -> None:
    source = problem.data.source
    if problem.images is None:
        raise UserError(f"{source} is a table, and only images have a backbone; use `train`.")
    if options.loss != FinetuneOptions.loss and not problem.targets.schema.is_tags:
        raise UserError(f"--loss is for tags; the classes of {source} take cross-entropy.")


def _describe(backbone: Pretrained, options: FinetuneOptions, split: RowSplit) -> dict[str, Any]:
    """Builds the network, so that wrong weights or --blocks are refused before the work."""
    network = Network(
        backbone.name, backbone.weights, backbone.preprocessing, str(options.blocks), 0
    )
    blocks = network.unfrozen
    rows = {part: len(members) for part, members in asdict(split).items()}
    log.info(
        "%s at %d px: the last %d of %d blocks learn from %d rows; "
        "%d choose the epoch, and %d stay unseen for `train` to validate on.",
        *(backbone.name, backbone.preprocessing.size, blocks, len(network.blocks), *rows.values()),
    )
    size = backbone.preprocessing.size
    return {"backbone": backbone.name, "size": size, "blocks": blocks, "rows": rows}


def _job(
    problem: Problem,
    backbone: Pretrained,
    recipe: Recipe,
    options: FinetuneOptions,
    split: RowSplit,
) -> tuple[FinetuneJob, np.ndarray]:
    """A job that still lacks its pictures, and the rows of `problem` that it holds."""
    # An epoch mixes only a few shards at a time, and files are often sorted by class.
    training = np.random.default_rng(options.seed).permutation(split.training)
    rows = np.concatenate([training, split.validation])
    targets, valid = problem.targets.take(rows), np.arange(len(rows)) >= len(training)
    own = Split(~valid, problem.rows.groups[rows], valid - 1, valid, np.zeros_like(valid), False)
    settings = {field.name: getattr(options, field.name) for field in fields(Schedule)}
    schedule = replace(Schedule(**settings), blocks=str(options.blocks))
    network = (backbone.name, backbone.weights, backbone.preprocessing)
    metric = Tuning(recipe, targets, own).measure
    return FinetuneJob(*network, schedule, Features([], (), ()), targets, valid, metric), rows


def _train(
    job: FinetuneJob,
    state: Model | None,
    save: Callable[[Model], None],
    engine: Engine,
    summary: dict[str, Any],
) -> dict[str, np.ndarray]:
    """The best epoch's weights. It shows the workers' reports, and adds them to `summary`."""
    starts = summary["started_after_epochs"] = []
    epoch_rows = int(np.sum(~job.validation))
    shown = (len(state.info["history"]) - 1) * epoch_rows if state else 0

    def report(metrics: dict[str, Any], checkpoint: Model | None) -> None:
        nonlocal state, shown
        if (done := metrics.get("started_after")) is not None:
            if starts:
                log.warning("A worker died; resuming after epoch %d.", done)
            elif state:
                log.info("Resuming after epoch %d.", done)
            starts.append(done)
        if metrics.get("rows", 0) > shown:
            advance(metrics["rows"] - shown)
            shown = metrics["rows"]
        if checkpoint:
            save(state := checkpoint)
            log.info(
                "%s: loss %.4f; on validation rows, loss %.4f and %s %.4f (%.1f s).",
                f"Epoch {metrics['epoch']}" if metrics["epoch"] else "Head alone",
                *(metrics["training_loss"], metrics["validation_loss"], summary["optimize"]),
                *(metrics["metric"], metrics["seconds"]),
            )
        summary["worker_digests"] = metrics.get("digests", [])

    with progress.track("Fine-tuning", job.schedule.epochs * epoch_rows - shown) as advance:
        engine.train(partial(fine_tune, job), summary["workers"], state, report)
    assert state is not None
    if len(set(digests := summary["worker_digests"])) != 1:
        raise ChildProcessError(f"The workers ended with different weights: {digests}.")
    summary |= {key: state.info[key] for key in ("best_epoch", "history")}
    if not summary["best_epoch"]:
        log.warning(
            "No epoch beat the head alone, so the backbone has learned nothing. "
            "Try a lower --learning-rate, more --epochs or other --blocks."
        )
    return under(f"{BEST}body.", state.arrays)


def _tuned(
    start: Pretrained, changed: dict[str, np.ndarray], problem: Problem, split: RowSplit
) -> Model:
    images = Images.of(problem.files)
    digests = start.seen_digests | {images.digests[row] for row in split.seen}
    groups = set(start.seen_groups)
    if problem.named_groups is not None:
        groups.update(problem.named_groups[split.seen].tolist())
    seen: dict[str, np.ndarray] = {
        SEEN_DIGESTS: np.frombuffer(" ".join(sorted(digests)).encode(), np.uint8),
        SEEN_GROUPS: np.array(sorted(groups), np.int64),
    }
    info = {"name": start.name, "size": start.preprocessing.size, "fit": start.preprocessing.fit}
    return Model(start.weights | changed | seen, info)
