"""Small seeded problems, and a way to fit them."""

import numpy as np

from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.pipeline.fitting import fit_model
from labelfleet.orchestrator.pipeline.splitting import RowConstraints
from labelfleet.workers.features import Features
from labelfleet.workers.targets import Schema, Targets


def linked_tags(rows=400, width=8, labels=5, seed=0):
    """Tags that share noise, so that they depend on each other given the features."""
    random = np.random.default_rng(seed)
    features = random.normal(size=(rows, width))
    noise = random.normal(size=(rows, 1)) + 0.5 * random.normal(size=(rows, labels))
    logits = features @ random.normal(size=(width, labels)) / width**0.5 + noise
    return features, (logits > 0.3).astype(int)


def linked_classes(rows=400, widths=(3, 2, 4), seed=0):
    random = np.random.default_rng(seed)
    features, shared = random.normal(size=(rows, 6)), random.normal(size=(rows, 4))
    logits = [features @ random.normal(size=(6, k)) + 2 * shared[:, :k] for k in widths]
    return features, np.stack([one.argmax(axis=1) for one in logits], axis=1)


def as_targets(codes):
    names = tuple(f"y{column}" for column in range(codes.shape[1]))
    classes = tuple(tuple(map(str, range(top + 1))) for top in codes.max(axis=0))
    return Targets.from_codes(Schema(names, None if codes.max() <= 1 else classes), codes)


def fit(features, codes, settings, engine=None, validate=False, valid=None, **more):
    return fit_model(
        Features.of(features),
        as_targets(codes),
        load_recipe("default", settings),
        engine or LocalEngine(gpus_per_task=0),
        rows=RowConstraints(np.arange(len(codes)), valid, validate=validate),
        **more,
    )
