"""`labelfleet compare`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from labelfleet.jobs.flags import JsonFlag
from labelfleet.jobs.terminal import printable
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.workflows.options import SKIP_BAD_IMAGES

if TYPE_CHECKING:
    from labelfleet.orchestrator.workflows.comparing import Comparison


def compare(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN RUN...", help="Each is compared with the first.")
    ],
    data: Annotated[str, typer.Option("--data", metavar="DATA", help="Labelled rows to test on.")],
    *,
    skip_bad_images: Annotated[
        bool, typer.Option("--skip-bad-images", help=SKIP_BAD_IMAGES)
    ] = False,
    columns: DataOptions,
    resources: Resources,
    as_json: JsonFlag = False,
) -> None:
    """Say whether one run is better than another."""
    from labelfleet.orchestrator.workflows import comparing

    result = comparing.compare(
        runs, data, skip_bad_images=skip_bad_images, columns=columns, resources=resources
    )
    print(json.dumps(result.to_json()) if as_json else printable(_as_text(result)))


def _as_text(result: "Comparison") -> str:
    left_out = f", without {result.trained_rows:,} that a run trained on"
    lines = [f"On {result.rows:,} rows{left_out if result.trained_rows else ''}:"]
    first, *others = (one["metrics"] for one in result.runs)
    for metrics, one in zip(others, result.comparisons, strict=True):
        lines += ["", f"A is {one.against}; B is {one.run}."]
        lines += [f"{'':<17}{'A':>8}{'B':>8}{'B - A':>9}{'95% interval':>20}  B is"]
        for name, (low, high) in one.intervals.items():
            figures = f"{first[name]:>8.4f}{metrics[name]:>8.4f}{one.differences[name]:>+9.4f}"
            lines += [f"{name:<17}{figures}  {low:+.4f} to {high:+.4f}  {one.verdicts[name]}"]
        for title, labels in (("Gained most", one.gained), ("Lost most", one.lost)):
            lines += ["", f"{title:<17}{'F1 of A':>8}{'F1 of B':>8}{'rows':>9}"] * bool(labels)
            for own in labels:
                figures = f"{own['f1_before']:>8.3f}{own['f1_after']:>8.3f}{own['rows']:>9,}"
                lines += [f"{own['label']:<17}{figures}"]
        lines += ["", one.in_words(result.metric)]
    return "\n".join(lines)
