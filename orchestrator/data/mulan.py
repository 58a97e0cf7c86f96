"""Mulan's XML file, which names the targets of an ARFF file."""

import os
import re
from xml.etree import ElementTree

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data import cells
from labelfleet.workers.errors import UserError


def read_mulan_labels(location: str) -> list[str]:
    try:
        root = ElementTree.fromstring(storage.read_bytes(location))
    except (ElementTree.ParseError, OSError) as error:
        raise UserError(f"{location} cannot be read as XML: {error}") from None
    labels = (node for node in root.iter() if node.tag.rpartition("}")[2] == "label")
    return [cells.clean_name(node.get("name", "")) for node in labels]


def find_mulan_targets(source: str, names: list[str]) -> list[str] | None:
    """From the XML file beside `source`: `yeast.xml` for `yeast-test.arff`, or the only one."""
    folder, own = storage.parent(source), os.path.basename(source).lower()
    files = [name for name in storage.list_files(folder) if name.lower().endswith(".xml")]
    matching = [name for name in files if re.match(re.escape(name.lower()[:-4]) + r"[\W_]", own)]
    for name in sorted(matching, key=len, reverse=True) or files[: len(files) == 1]:
        try:
            labels = set(read_mulan_labels(storage.join(folder, name)))
        except UserError:
            if matching:
                raise
            continue
        absent = sorted(labels - set(names))
        if labels and not absent:
            return [name for name in names if name in labels]
        if matching and 0 < len(absent) < len(labels):
            raise UserError(
                f"{name} names labels that are not attributes: {cells.listing(absent)}. "
                "Correct it, or name the targets with --targets."
            )
    return None
