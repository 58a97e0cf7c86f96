"""`labelfleet demo`: the whole pipeline on pictures that it draws itself."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from labelfleet.jobs.terminal import print_metrics
from labelfleet.orchestrator.config.options import with_keywords
from labelfleet.orchestrator.engines.resources import Resources

SHOWN = 8


def demo(
    *,
    out: Annotated[
        str | None, typer.Option(metavar="RUN", help="Keep the run in this folder.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a finished run.")] = False,
    resources: Resources,
) -> None:
    """Train VGG16 label clusters on Ray, on pictures of coloured digits."""
    from labelfleet.orchestrator.workflows.demo_pictures import draw_pictures
    from labelfleet.orchestrator.workflows.training import train

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        draw_pictures(folder / "train.csv", 600, test=False)
        truth = draw_pictures(folder / "test.csv", 100, test=True)
        places = asdict(resources) | {"cache": resources.cache or folder / "cache"}
        on_ray = places | {"engine": resources.engine or "ray"}
        run = with_keywords(train)(
            folder / "train.csv",
            out or folder / "run",
            overwrite=overwrite,
            thumbnails=True,
            **on_ray,
        )
        tested = run.evaluate(folder / "test.csv", **places)
        predictions = run.predict(folder / "test.csv", **places)
    print_metrics(
        {"test": tested.metrics, "validation": run.metrics, "commonest": run.summary["baseline"]}
    )
    print(f"\n{'true tags':<40}predicted")
    for tags, labels, scores in list(
        zip(truth, predictions.labels, predictions.scores, strict=True)
    )[:SHOWN]:
        found = ", ".join(
            f"{label} {score:.2f}" for label, score in zip(labels, scores, strict=True)
        )
        print(f"{', '.join(tags):<40}{found}")
    if out:
        print(f"\nWrote {out}")
