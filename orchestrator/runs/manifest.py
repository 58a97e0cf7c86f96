"""A run to its folder and back. The manifest names everything else, and is written last."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from importlib import metadata
from typing import Any

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.loading import vary
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.methods.table import method_of
from labelfleet.orchestrator.pipeline.fitted import Fitted, Member
from labelfleet.orchestrator.runs.model_files import MANIFEST, ModelFiles
from labelfleet.orchestrator.runs.run import TRAINED_ROWS, StoredRun
from labelfleet.orchestrator.runs.trained_rows import TrainedRows
from labelfleet.orchestrator.scoring.decisions import Rule
from labelfleet.orchestrator.scoring.operating_points import Curve
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.orchestrator.storage.models import save_model
from labelfleet.orchestrator.storage.third_party import library_versions
from labelfleet.workers.errors import UserError
from labelfleet.workers.heads.names import NameScorer
from labelfleet.workers.targets import Schema
from labelfleet.workers.units import Model

FORMAT = 2
_LIBRARIES = ("labelfleet", "torch", "timm", "scikit-learn", "numpy")


def save_run(run: StoredRun, trained: TrainedRows, extra_files: Mapping[str, str]) -> None:
    """Finish `run.folder`, which has its model files, and drop what it no longer needs."""
    fitted, files = run.fitted, ModelFiles(run.folder)
    names = fitted.names and _save(fitted.names.to_model(), files)
    stack = None if fitted.stack is None else _save(Model({"weights": fitted.stack}), files)
    manifest = {
        "format": FORMAT,
        "libraries": _library_versions(fitted),
        "recipe": run.recipe.model_dump(mode="json"),
        "layout": run.layout,
        "schema": {"names": fitted.schema.names, "classes": fitted.schema.classes},
        "label_names": run.label_names,
        "encoder": run.encoder and run.encoder.to_json(),
        "backbones": run.backbones,
        "members": [_describe(member) for member in fitted.members],
        "names": names,
        "stack": stack,
        "rule": asdict(fitted.rule),
        "counts": fitted.counts.tolist(),
        "training_rows": fitted.training_rows,
        "summary": run.summary,
        "knows_its_rows": run.knows_its_rows,
        "curve": run.curve and vars(run.curve),
    }
    indent = 1 if fitted.schema.n_outputs <= 1000 else None  # indenting is ten times as slow
    texts = {
        "recipe.yaml": run.recipe_yaml(),
        "metrics.json": json.dumps(run.summary, indent=indent, ensure_ascii=False),
        **extra_files,
        MANIFEST: json.dumps(manifest),
    }
    save_model(storage.join(run.folder, TRAINED_ROWS), trained.to_model())
    for name, text in texts.items():
        storage.write_text(storage.join(run.folder, name), text)
    kept = {name for member in fitted.members for name in member.files}
    kept |= {one["digest"] for one in run.backbones}
    files.keep_only(kept | {name for name in (names, stack) if name})


def _save(model: Model, files: ModelFiles) -> str:
    files.save_model(name := fingerprint(model), model)
    return name


def _describe(member: Member) -> dict[str, Any]:
    keys = ("changes", "merge", "weight", "source", "files", "seconds")
    plain = {key: getattr(member, key) for key in keys}
    return plain | {"columns": [columns.tolist() for columns in member.columns]}


def _library_versions(fitted: Fitted) -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:  # a Ray job runs from a folder, not an installation
            continue
    models = [model for member in fitted.members for model in member.models]
    if estimators := [estimator for model in models for estimator in model.estimators]:
        versions |= library_versions(estimators)
    return versions


def load_run(folder: storage.Location) -> StoredRun:
    """Open a run folder. Nothing in it is run as code."""
    location = storage.join(storage.absolute(folder), MANIFEST)
    if not storage.is_file(location):
        raise UserError(
            f"{folder} is not a finished run: it has no {MANIFEST}. "
            "If its training was interrupted, the same command resumes it."
        )
    try:
        manifest = json.loads(storage.read_bytes(location))
        if manifest["format"] > FORMAT:
            raise UserError(f"{folder} was written by a newer labelfleet; upgrade to open it.")
        return _open(storage.absolute(folder), manifest)
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise UserError(f"{location} is damaged or not a run's; train the run again.") from error


def _open(folder: str, manifest: dict[str, Any]) -> StoredRun:
    recipe, files = vary(Recipe(), manifest["recipe"]), ModelFiles(folder)
    members = []
    for stored in manifest["members"]:
        shared, *models = (files.load_model(name) for name in stored["files"])
        columns = [np.array(columns) for columns in stored["columns"]]
        learner = method_of(vary(recipe, stored["changes"])).learner()
        members.append(
            Member(**stored | {"columns": columns}, learner=learner, shared=shared, models=models)
        )
    names, classes = manifest["schema"]["names"], manifest["schema"]["classes"]
    schema = Schema(tuple(names), classes and tuple(map(tuple, classes)))
    counts = np.array(manifest["counts"])
    fitted = Fitted(schema, members, Rule(**manifest["rule"]), counts, manifest["training_rows"])
    if manifest.get("names"):
        fitted = replace(fitted, names=NameScorer.of(files.load_model(manifest["names"])))
    if manifest.get("stack"):
        fitted = replace(fitted, stack=files.load_model(manifest["stack"]).arrays["weights"])
    encoder = manifest["encoder"] and TableEncoder.from_json(manifest["encoder"])
    rest = {key: manifest[key] for key in ("layout", "backbones", "label_names", "summary")}
    if manifest["format"] > 1:
        rest["knows_its_rows"] = manifest["knows_its_rows"]
        rest["curve"] = Curve(**curve) if (curve := manifest.get("curve")) else None
    return StoredRun(folder, recipe, fitted, encoder, **rest)
