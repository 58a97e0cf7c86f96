"""`labelfleet demo`: the whole pipeline on pictures that it draws itself."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from jobs.flags import as_keywords
from jobs.terminal import print_metrics
from orchestrator.engines.resources import Resources

SHOWN = 8


def demo(
    resources: Resources,
    out: Annotated[
        str | None, typer.Option(metavar="RUN", help="Keep the run in this folder.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a finished run.")] = False,
) -> None:
    """Train VGG16 label clusters on Ray, on pictures of coloured digits."""
    from orchestrator.demo_pictures import draw_pictures
    from orchestrator.training import train

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        draw_pictures(folder / "train.csv", 600, test=False)
        truth = draw_pictures(folder / "test.csv", 100, test=True)
        places = as_keywords(replace(resources, cache=resources.cache or str(folder / "cache")))
        on_ray: dict[str, Any] = places | {"engine": resources.engine or "ray"}
        run = train(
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
