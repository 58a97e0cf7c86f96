"""`labelfleet inspect`: what a data file holds, as training would read it."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from labelfleet.jobs.flags import DataArgument, JsonFlag
from labelfleet.jobs.terminal import printable
from labelfleet.orchestrator.data.options import DataOptions

_LISTED = 5
_KINDS = {"number": "numbers", "date": "dates", "category": "categories", "text": "text"}


def inspect(data: DataArgument, columns: DataOptions, as_json: JsonFlag = False) -> None:
    """Show a data file's rows, labels, long tail, missing images and dependent labels."""
    from labelfleet.orchestrator.data.reading import read_dataset
    from labelfleet.orchestrator.data.summary import summarize

    dataset = read_dataset(data, columns, on_disk=True)
    summary = summarize(dataset)
    if summary["images"] and summary["images"]["found"]:
        from labelfleet.orchestrator.engines.resources import Resources
        from labelfleet.orchestrator.features.images.copies import describe_near_copies
        from labelfleet.orchestrator.features.workspace import Workspace

        with Workspace(Resources()) as workspace:
            summary["images"] |= describe_near_copies(dataset, workspace)
    if as_json:
        print(json.dumps(summary))
        return
    for title, text in _lines(summary):
        print(f"{title:<18}{printable(text)}")


def _lines(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Task", summary["task"]
    yield "Rows", f"{summary['rows']:,}"
    if parts := summary["parts"]:
        yield "Split", ", ".join(f"{rows:,} {name}" for name, rows in parts.items() if rows)
    if summary["groups"]:
        yield "Groups", f"{summary['groups']:,}"
    if summary["features"] is not None:
        yield "Features", f"{summary['features']:,}"
    kinds = summary["columns"]["kinds"]
    for kind, title in _KINDS.items():
        if own := [name for name in kinds if kinds[name] == kind]:
            yield f"  {title}", _some(own)
    if images := summary["images"]:
        yield "Images", f"{images['found']:,} found"
        if images["missing"]:
            yield "Missing images", f"{images['missing']:,}: {_some(images['missing_examples'])}"
        if images["duplicates"]:
            sets = [" = ".join(ids) for ids in images["duplicate_examples"]]
            yield "Duplicate images", f"{images['duplicates']:,}: {_some(sets)}"
        if images.get("near_copies"):
            sets = [" ~ ".join(ids) for ids in images["near_copy_examples"]]
            yield "Near copies", f"{images['near_copies']:,}: {_some(sets)}"

    is_tags = "commonest" in summary
    yield "Labels" if is_tags else "Targets", f"{summary['labels']:,}"
    if is_tags:
        yield "Assignments", f"{summary['assignments']:,}, {summary['cardinality']:.2f} a row"
        yield "Untagged rows", f"{summary['rows_without_labels']:,}"
        yield "Commonest", _some([f"{e['label']} ({e['rows']:,})" for e in summary["commonest"]])
    else:
        yield from _titled("Classes", map(_describe_target, summary["targets"]))
    if summary["unknown_cells"]:
        yield "Unknown cells", f"{summary['unknown_cells']:,}"
    noun = "labels" if is_tags else "classes"
    tail = (f"{noun} on {band} rows: {n:,}" for band, n in summary["long_tail"].items() if n)
    yield from _titled("Long tail", (line.replace(" 1 rows", " 1 row") for line in tail))
    yield from _titled("Dependent pairs", map(_describe_pair, summary["dependent_pairs"][:_LISTED]))


def _titled(title: str, lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    return (("" if number else title, line) for number, line in enumerate(lines))


def _some(texts: list[str]) -> str:
    return ", ".join(texts[:_LISTED] + ["..."] * (len(texts) > _LISTED))


def _describe_target(entry: dict[str, Any]) -> str:
    ranked = sorted(entry["classes"].items(), key=lambda item: -item[1])
    shown = _some([f"{name} ({rows:,})" for name, rows in ranked])
    return f"{entry['target']} has {len(ranked):,}: {shown}"


def _describe_pair(pair: dict[str, Any]) -> str:
    names = " and ".join(pair["labels"])
    if "phi" in pair:
        return f"{names}: phi {pair['phi']:+.2f}, together on {pair['together']:,} rows"
    return f"{names}: Cramer's V {pair['cramers_v']:.2f}"
