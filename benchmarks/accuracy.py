"""Test-split figures of the built-in recipes, each after one `train`, with bootstrap intervals.

python -m benchmarks.accuracy [corel5k bibtex delicious fashion] [--recipes default best]
"""

import argparse
import tempfile

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.public_data import data_file
from labelfleet import ImageFeaturizer, train
from labelfleet.orchestrator.data.alignment import align_targets
from labelfleet.orchestrator.data.reading import read_dataset
from labelfleet.orchestrator.scoring.counts import DECISION_METRICS, Counts
from labelfleet.workers.targets import UNKNOWN, Targets

RESAMPLES = 1000
# For each --optimize, the metrics to report.
ASKED = {
    "corel5k": {None: ["samples_f1"], "label_f1": ["label_f1"]},
    "bibtex": {None: ["p_at_1"]},
    "delicious": {None: ["p_at_1"]},
    "fashion": {None: ["hamming_score", "exact_match"]},
}


def interval(metric: str, decisions: np.ndarray, truth: Targets) -> str:
    """The figure, and the middle 95% of it over resampled test rows."""
    measure = DECISION_METRICS["precision" if metric == "p_at_1" else metric]

    def value(rows: np.ndarray) -> float:
        return float(measure(Counts.of(decisions[rows], truth.take(rows))))

    draws = np.random.default_rng(0).integers(len(truth), size=(RESAMPLES, len(truth)))
    resampled, figure = np.array([value(rows) for rows in draws]), value(np.arange(len(truth)))
    # Resampling loses rare labels, which flatters means over labels, so that shift is taken out.
    low, high = np.quantile(resampled, [0.025, 0.975]) - resampled.mean() + figure
    return f"{metric} {figure:.4f} ({low:.3f} to {high:.3f})"


def reliability(scores: np.ndarray, present: np.ndarray) -> str:
    bins = np.digitize(scores, [0.05, 0.2, 0.4, 0.6, 0.8])
    pairs = (
        f"{scores[bins == b].mean():.3f}:{present[bins == b].mean():.3f}" for b in np.unique(bins)
    )
    return "mean score:share present " + " ".join(pairs)


def logistic_baseline(name: str) -> None:
    """One logistic regression a target, on the same pooled VGG16 vectors."""
    known, new = (read_dataset(data_file(name, part)) for part in ("train", "test"))
    truth, codes = align_targets(new.targets, known.targets.schema), known.targets.codes()
    x, x_test = (ImageFeaturizer().transform(part.images) for part in (known, new))
    for strength in (1.0, 0.1, 0.01):
        model = make_pipeline(StandardScaler(), LogisticRegression(C=strength, max_iter=1000))
        predicted = [model.fit(x[y != UNKNOWN], y[y != UNKNOWN]).predict(x_test) for y in codes.T]
        decisions = Targets.from_codes(truth.schema, np.column_stack(predicted)).positives.toarray()
        print(
            name,
            f"logistic C={strength}",
            *(interval(m, decisions, truth) for m in ASKED[name][None]),
        )


def measure(name: str, recipe: str, optimize: str | None) -> None:
    with tempfile.TemporaryDirectory() as out:
        run = train(data_file(name, "train"), out, recipe=recipe, optimize=optimize)
        test, schema = data_file(name, "test"), run.fitted.schema
        scores = run.predict_proba(test)
    truth = align_targets(read_dataset(test, layout=run.layout).targets, schema)
    scores = scores if schema.is_tags else np.hstack(scores)
    own, found = (
        truth.schema.offsets[schema.owners]
        + np.arange(schema.n_outputs)
        - schema.offsets[schema.owners],
        [],
    )
    for metric in ASKED[name][optimize]:
        decisions = np.zeros(truth.positives.shape, bool)
        decisions[:, own] = run.fitted.decide(scores, 1 if metric == "p_at_1" else None)
        found.append(interval(metric, decisions, truth))
    print(name, recipe, *found, f"{run.summary['seconds']} s on {run.summary['engine']}")
    print("   ", *(one["name"] for one in run.backbones), "and names" * bool(run.fitted.names))
    print("   ", reliability(scores, truth.positives.toarray()[:, own]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", default=list(ASKED))
    parser.add_argument("--recipes", nargs="+", default=["default", "best"])
    arguments = parser.parse_args()
    for name in arguments.data:
        for recipe in arguments.recipes:
            for optimize in ASKED[name]:
                measure(name, recipe, optimize)
        if name == "fashion":
            logistic_baseline(name)


if __name__ == "__main__":
    main()
