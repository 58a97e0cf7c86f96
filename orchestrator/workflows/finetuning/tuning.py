"""`finetune`: read, split, decode once, train, and write the backbone's folder."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from typing import Any

import joblib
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
from labelfleet.orchestrator.workflows.finetuning.crew import plan_crew
from labelfleet.orchestrator.workflows.finetuning.options import FinetuneOptions
from labelfleet.orchestrator.workflows.finetuning.roles import Roles, assign_roles
from labelfleet.workers.errors import UserError, options_named
from labelfleet.workers.features import Features
from labelfleet.workers.finetuning import assignment as messages
from labelfleet.workers.finetuning.assignment import BEST, Assignment, Schedule, under
from labelfleet.workers.finetuning.loop import fine_tune
from labelfleet.workers.finetuning.network import Network
from labelfleet.workers.finetuning.team import Team
from labelfleet.workers.runtime import run_task
from labelfleet.workers.units import Model, Split
from labelfleet.workers.vision.decoding import DECODER_VERSION
from labelfleet.workers.vision.preprocessing import Preprocessing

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
    start, chosen = time.monotonic(), options
    recipe = _recipe(chosen)
    _check_resources(chosen, resources)
    with claim(out, BACKBONE_FOLDER, chosen.overwrite), Workspace(resources) as workspace:
        folder = BackboneFolder(out)
        problem = read_problem([data], Recipe(), columns, workspace, chosen.skip_bad_images)
        images = Images.of(problem.files)
        _check_problem(problem, chosen)
        with options_named(FLAGS):
            backbone = load_pretrained(recipe.features.backbone[0], recipe.features)
        roles = assign_roles(problem, backbone, chosen.unseen, chosen.seed)
        facts = _describe(backbone, chosen, roles)
        metric = recipe.metric(problem.targets.schema.is_tags)
        assignment, rows = _assignment(problem, backbone, recipe, chosen, roles)
        name = fingerprint(
            *(
                backbone.digest,
                backbone.preprocessing,
                DECODER_VERSION,
                assignment.schedule,
                metric,
            ),
            *([images.digests[row] for row in rows], assignment.targets, assignment.watched),
        )
        keeper = _Keeper(folder, name, metric, folder.checkpoint(name, chosen.overwrite))
        # Ray is the default at any size, since it restarts a worker that dies.
        engine = workspace.engine(math.inf)
        facts |= _run(assignment, problem, rows, chosen.workers, engine, keeper)
        summary = facts | keeper.outcome() | {"settings": asdict(assignment.schedule)}
        summary["seconds"] = round(time.monotonic() - start, 1)
        folder.finish(_tuned(backbone, keeper.best(), problem, roles), summary)
    return summary


def _recipe(chosen: FinetuneOptions) -> Recipe:
    values: dict[str, Any] = {
        "features.backbone": [str(chosen.backbone)],
        "features.weights": chosen.weights and str(chosen.weights),
        **{f"features.{key}": getattr(chosen, key) for key in ("size", "fit", "precision")},
        "head.loss": chosen.loss,
        "optimize": chosen.optimize,
        "seed": chosen.seed,
    }
    with options_named(FLAGS):
        return vary(Recipe(), values)


def _check_resources(chosen: FinetuneOptions, resources: Resources) -> None:
    if resources.engine == "local" and (chosen.workers or 1) > 1:
        raise UserError("Several --workers need Ray; leave out --engine local.")
    if resources.gpus_per_task not in (None, 0, 1):
        raise UserError("A fine-tuning worker takes a whole GPU: --gpus-per-task must be 0 or 1.")


def _check_problem(problem: Problem, chosen: FinetuneOptions) -> None:
    source = problem.data.source
    if problem.images is None:
        raise UserError(f"{source} is a table, and only images have a backbone; use `train`.")
    if chosen.loss != FinetuneOptions.loss and not problem.targets.schema.is_tags:
        raise UserError(f"--loss is for tags; the classes of {source} take cross-entropy.")


def _describe(backbone: Pretrained, chosen: FinetuneOptions, roles: Roles) -> dict[str, Any]:
    """Builds the network, so that wrong weights or --blocks are refused before the work."""
    network = Network(
        backbone.name, backbone.weights, backbone.preprocessing, str(chosen.blocks), 0
    )
    blocks = network.unfrozen
    rows = {role: len(members) for role, members in asdict(roles).items()}
    log.info(
        "%s at %d px: the last %d of %d blocks learn from %d rows; "
        "%d choose the epoch, and %d stay unseen for `train` to validate on.",
        *(backbone.name, backbone.preprocessing.size, blocks, len(network.blocks), *rows.values()),
    )
    size = backbone.preprocessing.size
    return {"backbone": backbone.name, "size": size, "blocks": blocks, "rows": rows}


def _assignment(
    problem: Problem, backbone: Pretrained, recipe: Recipe, chosen: FinetuneOptions, roles: Roles
) -> tuple[Assignment, np.ndarray]:
    """An assignment that still lacks its pictures, and the rows of `problem` that it holds."""
    # An epoch mixes only a few shards at a time, and files are often sorted by class.
    learned = np.random.default_rng(chosen.seed).permutation(roles.learned)
    rows = np.concatenate([learned, roles.watched])
    targets, watched = problem.targets.take(rows), np.arange(len(rows)) >= len(learned)
    nothing = np.zeros(len(rows), bool)
    split = Split(~watched, problem.rows.groups[rows], watched - 1, watched, nothing, refit=False)
    settings = {field.name: getattr(chosen, field.name) for field in fields(Schedule)}
    schedule = replace(Schedule(**settings), blocks=str(chosen.blocks))
    network = (backbone.name, backbone.weights, backbone.preprocessing)
    judge = Tuning(recipe, targets, split).measure
    return Assignment(*network, schedule, Features([], (), ()), targets, watched, judge), rows


def _decode(
    problem: Problem, rows: np.ndarray, preprocessing: Preprocessing, engine: Engine
) -> Features:
    images = Images.of(problem.files)
    chosen = Images([images.paths[row] for row in rows], [images.digests[row] for row in rows])
    return decode_images(chosen, preprocessing, SHARD_ROWS, engine)


def _run(
    assignment: Assignment,
    problem: Problem,
    rows: np.ndarray,
    workers: int | None,
    engine: Engine,
    keeper: "_Keeper",
) -> dict[str, Any]:
    if engine.name == "ray":
        from labelfleet.orchestrator.engines.on_ray import current_capacity
        from labelfleet.orchestrator.workflows.finetuning import on_ray

        crew = plan_crew(current_capacity(), workers, on_gpus=engine.device != "cpu")
        workers = crew.workers
    workers = workers or 1
    assignment = replace(
        assignment, pictures=_decode(problem, rows, assignment.preprocessing, engine)
    )
    log.info("Workers: %d, on the %s engine (%s).", workers, engine.name, engine.device)
    with keeper.following(int(np.sum(~assignment.watched)), assignment.schedule.epochs):
        if engine.name == "ray":
            on_ray.run_on_ray(assignment, crew, keeper.state, keeper.notify)
        else:
            arguments = (assignment, Team(), keeper.state, keeper.notify)
            run_task(fine_tune, joblib.cpu_count(), engine.device, *arguments)
    return {"engine": engine.name, "device": engine.device, "workers": workers}


class _Keeper:
    """Shows what the workers report, and stores their checkpoints."""

    def __init__(self, folder: BackboneFolder, name: str, metric: str, state: Model | None) -> None:
        self.folder, self.name, self.metric, self.state = folder, name, metric, state
        self.starts: list[int] = []  # the epochs that were done each time that workers started
        self.digests: list[str] = []
        self.advance: progress.Advance = lambda rows: None
        self.epoch_rows = self.position = self.shown = 0

    @property
    def history(self) -> list[dict[str, Any]]:
        return self.state.info["history"] if self.state else []

    @contextmanager
    def following(self, epoch_rows: int, epochs: int) -> Iterator[None]:
        self.epoch_rows, self.shown = epoch_rows, max(0, len(self.history) - 1) * epoch_rows
        with progress.track("Fine-tuning", epochs * epoch_rows - self.shown) as self.advance:
            yield

    def notify(self, event: messages.Event) -> None:
        match event:
            case messages.Started(done):
                if self.starts:
                    log.warning("A worker died; resuming after epoch %d.", done)
                elif self.state:
                    log.info("Resuming after epoch %d.", done)
                self.starts.append(done)
                self.position, self.digests = done * self.epoch_rows, []
            case messages.Advanced(rows):
                self.position += rows
                if self.position > self.shown:
                    self.advance(self.position - self.shown)
                    self.shown = self.position
            case messages.Checkpoint(state):
                self.folder.save_checkpoint(self.name, state)
                for one in state.info["history"][len(self.history) :]:
                    log.info(
                        "%s: loss %.4f; on validation rows, loss %.4f and %s %.4f (%.1f s).",
                        f"Epoch {one['epoch']}" if one["epoch"] else "Head alone",
                        *(one["training_loss"], one["validation_loss"], self.metric),
                        *(one["metric"], one["seconds"]),
                    )
                self.state = state
            case messages.Finished(digest):
                self.digests.append(digest)

    def outcome(self) -> dict[str, Any]:
        assert self.state is not None
        if len(set(self.digests)) != 1:
            raise ChildProcessError(f"The workers ended with different weights: {self.digests}.")
        if not (best := self.state.info["best_epoch"]):
            log.warning(
                "No epoch beat the head alone, so the backbone has learned nothing. "
                "Try a lower --learning-rate, more --epochs or other --blocks."
            )
        return {
            "optimize": self.metric,
            "best_epoch": best,
            "history": self.history,
            "started_after_epochs": self.starts,
            "worker_digests": self.digests,
        }

    def best(self) -> dict[str, np.ndarray]:
        assert self.state is not None
        return under(f"{BEST}body.", self.state.arrays)


def _tuned(
    start: Pretrained, changed: dict[str, np.ndarray], problem: Problem, roles: Roles
) -> Model:
    images = Images.of(problem.files)
    digests = start.seen_digests | {images.digests[row] for row in roles.seen}
    groups = set(start.seen_groups)
    if problem.named_groups is not None:
        groups.update(problem.named_groups[roles.seen].tolist())
    seen: dict[str, np.ndarray] = {
        SEEN_DIGESTS: np.frombuffer(" ".join(sorted(digests)).encode(), np.uint8),
        SEEN_GROUPS: np.array(sorted(groups), np.int64),
    }
    info = {"name": start.name, "size": start.preprocessing.size, "fit": start.preprocessing.fit}
    return Model(start.weights | changed | seen, info)
