"""Seeded data whose labels can be learned."""

import csv

import numpy as np

from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.pipeline.fitting import fit_model
from labelfleet.workers.features import Features
from labelfleet.workers.targets import Targets


def tagged(rows=400, width=12, labels=8, seed=0, noise=0.3):
    """Features, and tags that grow rarer from the first to the last."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, width)).astype(np.float32)
    drive = x @ random.normal(size=(width, labels)) / width**0.5
    drive += noise * random.normal(size=drive.shape)
    return x, drive > np.linspace(0.2, 1.5, labels)


def as_tags(y, unknown=None):
    return Targets.from_tags([f"t{j}" for j in range(y.shape[1])], y, unknown)


def fit(x, targets, overrides=None, engine=None, **options):
    recipe = load_recipe("default", {"method": "clusters", **(overrides or {})})
    features = x if isinstance(x, Features) else Features.of(x)
    return fit_model(features, targets, recipe, engine or LocalEngine(cores=1), **options)


def write_table(path, x, y, **more_columns):
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", *(f"x{j}" for j in range(x.shape[1])), "labels", *more_columns])
        for row in range(len(x)):
            tags = ";".join(f"t{j}" for j in np.flatnonzero(y[row]))
            writer.writerow([f"r{row}", *x[row], tags, *(c[row] for c in more_columns.values())])
    return str(path)


def rows_of(label_file):
    with open(label_file) as file:
        return [(str(label_file.parent / r["image"]), r["labels"]) for r in csv.DictReader(file)]


def write_rows(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("image", "labels"), *rows])
    return path


def sharded(values, shard_bytes=2**25):
    shards = np.array_split(values, -(-values.nbytes // shard_bytes))
    return Features(shards, tuple(map(len, shards)), values.shape[1:])
