"""How many planted wrong tags `review` finds, beside cleanlab on the same scores.

python -m benchmarks.review [corel5k|bibtex|enron]...

Wrong tags are drawn evenly from all labels, or as often as each label occurs.
"""

import json
import sys
import timeit
from dataclasses import replace
from typing import Any

import numpy as np
from cleanlab.multilabel_classification.rank import get_label_quality_scores_per_class
from scipy import sparse

from benchmarks.public_data import training_features
from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.pipeline.fitting import fit_model
from labelfleet.orchestrator.scoring.label_errors import find_suspects
from labelfleet.orchestrator.scoring.outcomes import notable_scores
from labelfleet.orchestrator.workflows.reviewing import folds_of
from labelfleet.workers.targets import Targets

PLANTED, READ = 200, 400


def compete(scores: np.ndarray, truth: Targets, planted: np.ndarray) -> dict[str, Any]:
    """The share of the planted tags among each ranking's first given cells, and its seconds."""
    lists = [
        row.tolist() for row in np.split(truth.positives.indices, truth.positives.indptr[1:-1])
    ]
    given = truth.positives.nonzero()

    def ours() -> np.ndarray:
        found = find_suspects(notable_scores(scores, truth.positives, truth), truth)
        return planted[found.rows, found.outputs][found.given]

    def cleanlab(**options: Any) -> np.ndarray:
        quality = get_label_quality_scores_per_class(lists, scores, **options)
        return planted[given][np.argsort(quality[given], kind="stable")]

    rankings = {
        "labelfleet": ours,
        "cleanlab": cleanlab,
        "cleanlab, adjusted": lambda: cleanlab(adjust_pred_probs=True),
    }
    return {
        name: {
            "found": round(ranking()[:READ].sum() / planted.sum(), 3),
            "seconds": round(min(timeit.repeat(ranking, number=1, repeat=3)), 4),
        }
        for name, ranking in rankings.items()
    }


def main(name: str) -> None:
    recipe = load_recipe("fast", {})
    problem, features = training_features(name, recipe)
    clean, random = problem.targets, np.random.default_rng(0)
    for drawn, shares in (("evenly", None), ("by frequency", clean.counts() / clean.positives.nnz)):
        planted = np.zeros(clean.positives.shape, bool)
        labels = random.choice(planted.shape[1], PLANTED, p=shares)
        planted[random.choice(len(clean), PLANTED, replace=False), labels] = True
        planted[clean.positives.nonzero()] = False
        truth = Targets.from_tags(clean.schema.names, clean.positives + sparse.csr_array(planted))
        scores = np.zeros(planted.shape, np.float32)
        for fold in folds_of(truth, problem.rows.groups, recipe.seed):
            rows = replace(problem.rows, valid=fold)
            fitted = fit_model(features, truth, recipe, LocalEngine(), rows=rows)
            scores[fold] = fitted.scores(features.take(np.flatnonzero(fold)))
        print(json.dumps({"data": name, "drawn": drawn, **compete(scores, truth, planted)}))


if __name__ == "__main__":
    for data in sys.argv[1:] or ["corel5k"]:
        main(data)
