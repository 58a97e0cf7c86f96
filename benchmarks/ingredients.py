"""What each ingredient of the recipes adds, on held-out training rows. No test split is read.

python -m benchmarks.ingredients corel5k [VARIANT...]
"""

import argparse
import time
from contextlib import nullcontext
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.public_data import FILES, training_features
from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.pipeline.fitted import Fitted
from labelfleet.orchestrator.pipeline.fitting import fit_problem
from labelfleet.orchestrator.pipeline.splitting import make_split
from labelfleet.orchestrator.scoring import decisions
from labelfleet.orchestrator.scoring.metrics import evaluate
from labelfleet.workers.features import Features
from labelfleet.workers.heads.kernel import calibration, space
from labelfleet.workers.targets import Targets

DINO = "vit_small_patch14_dinov2.lvd142m"
NEURAL = {"head.kind": "dense", "validation.refit": False}
SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "last-depth": {},
    "no-whitening": {},
    "no-calibration": {},
    "plain-threshold": {},
    "fixed-kernel": {"head.gamma": 1, "head.ridge": 0.1},
    "blend": {"head.blend": True},
    **{f"landmarks-{count}": {"head.landmarks": count} for count in (1024, 2048, 4096)},
    "linear": {"head.linear": True},
    "resnet18": {"features.backbone": "resnet18.a1_in1k"},
    "dinov2": {"features.backbone": DINO},
    "both": {"features.backbone": ["vgg16.tv_in1k", DINO]},
    "dinov2-resnet18": {"features.backbone": ["resnet18.a1_in1k", DINO]},
    "both-blend": {"features.backbone": ["vgg16.tv_in1k", DINO], "head.blend": True},
    "dense-none": NEURAL | {"clusters.strategy": "none"},
    **{
        f"dense-{strategy}": NEURAL | {"clusters.strategy": strategy, "clusters.count": 10}
        for strategy in ("random", "cooccurrence")
    },
}
# Ingredients that no recipe can leave out.
REMOVALS = {
    "no-whitening": mock.patch.object(space, "WIDEST_WHITENED", 0),
    "no-calibration": mock.patch.object(
        calibration, "probabilities", lambda curve, terms, values: values.clamp(0, 1)
    ),
    "plain-threshold": mock.patch.multiple(decisions, BOOSTS=(), RELATIVES=(0.0,)),
}


def figures(fitted: Fitted, targets: Targets) -> dict[str, float]:
    """Over all held-out rows, each metric under the decision rule that is tuned for it."""
    scores, truth = fitted.held_out.scores, targets.take(fitted.held_out.rows)
    names = (
        ("samples_f1", "label_f1", "p_at_1")
        if truth.schema.is_tags
        else ("hamming_score", "exact_match")
    )
    found = {}
    for name in names:
        rule = decisions.tune_rule(scores, truth, name)
        block = (scores, rule.decide(scores, truth.schema), truth)
        found[name] = evaluate(lambda b=block: [b], fitted.counts, fitted.training_rows).metrics[
            name
        ]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=FILES)
    parser.add_argument("variants", nargs="*", help=", ".join(SETTINGS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for variant in arguments.variants or ["default"]:
        settings = {"method": "clusters", "seed": arguments.seed, **SETTINGS[variant]}
        recipe = load_recipe("default", settings)
        problem, features = training_features(arguments.data, recipe)
        if variant == "last-depth":
            width = features.parts[-1][-1]
            features = Features.of(features.take(np.arange(len(features)))[:, -width:], ((width,),))
        # Neural and landmark variants are scored on one fold; all others on the same rows.
        wanted = len(features) if recipe.head.kind == "kernel" and "landmarks" not in variant else 0
        split = make_split(
            problem.targets,
            problem.rows.groups,
            seed=recipe.seed,
            wanted_rows=wanted,
            refit=recipe.validation.refit,
        )
        with REMOVALS.get(variant, nullcontext()):
            start = time.process_time()
            fitted = fit_problem(problem, features, recipe, LocalEngine(), split=split)
            seconds = time.process_time() - start
            found = figures(fitted, problem.targets)
        notes = [fitted.members[0].shared.info, [member.weight for member in fitted.members]]
        cells = " ".join(f"{name} {value:.4f}" for name, value in found.items())
        print(
            f"{arguments.data} {variant}: {cells}, {seconds:.1f} core-seconds", *notes, flush=True
        )


if __name__ == "__main__":
    main()
