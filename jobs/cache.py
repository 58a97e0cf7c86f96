"""`labelfleet cache`."""

import json
from typing import Annotated

import typer

from labelfleet.jobs.flags import JsonFlag


def cache(
    folder: Annotated[
        str | None, typer.Option("--cache", metavar="DIR", help="Default: LABELFLEET_CACHE.")
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Delete all cached features.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show or clear the feature cache."""
    from labelfleet.orchestrator.features.cache import Cache

    store = Cache(folder)
    folder, freed = store.folder, store.clear() if clear else 0
    entries = store.describe()
    total = sum(entry["bytes"] for entry in entries)
    if as_json:
        print(json.dumps({"cache": folder, "bytes": total, "freed": freed, "entries": entries}))
        return
    print(f"{folder}: " + (f"freed {freed / 1e6:,.1f} MB" if clear else f"{total / 1e6:,.1f} MB"))
    for entry in entries:
        shape = entry["preprocessing"]
        kind = f"maps in blocks of {entry['block']}" if entry["block"] else "vectors"
        print(
            f"  {entry['name']}, {shape['size']} px ({shape['fit']}), {entry['precision']}, "
            f"{kind}: {entry['images']:,} images, {entry['bytes'] / 1e6:,.1f} MB"
        )
