"""Annotation tools' own formats: COCO, FiftyOne, CVAT, Pascal VOC and fastText."""

import os
import re
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

import pyarrow.compute as pc

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.formats.text_files import lines_of, read_utf8
from labelfleet.orchestrator.data.sheet import FORMATS, Sheet, naming
from labelfleet.orchestrator.data.splits import parts_of_paths
from labelfleet.orchestrator.data.structured import labels_in
from labelfleet.workers.errors import UserError

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_XML_GROWTH = 15


def read_coco(document: dict[str, Any], source: str) -> Sheet:
    try:
        categories = {entry["id"]: str(entry["name"]) for entry in document.get("categories", [])}
        files = {entry["id"]: str(entry["file_name"]) for entry in document["images"]}
        pairs = [
            (entry["image_id"], part["category_id"])
            for entry in document.get("annotations", [])
            for part in entry.get("segments_info", [entry])
        ]
        tags: dict[str, list[str]] = {file: [] for file in files.values()}
        unlisted = next((p for p in pairs if p[0] not in files or p[1] not in categories), None)
    except KeyError as error:
        raise UserError(f"a COCO image, category or annotation has no {error}.") from None
    except (TypeError, AttributeError):
        raise UserError(
            "COCO's images, categories and annotations must be lists of objects."
        ) from None
    if len(files) < len(document["images"]):
        raise UserError("two COCO images have the same id. Give each its own.")
    if unlisted:
        raise UserError(
            f"an annotation joins image {unlisted[0]} to category {unlisted[1]}, but one of them "
            "is not listed under 'images' or 'categories'."
        )
    for image, category in pairs:
        tags[files[image]].append(categories[category])
    sheet = Sheet.of_tags("COCO", tags, categories.values())
    sheet.folders = ["data", "../" + os.path.basename(source).partition(".")[0].split("_")[-1]]
    return sheet


def read_fiftyone(document: dict[str, Any]) -> Sheet:
    classes = labels_in(document.get("classes"))
    names = {str(number): name for number, name in enumerate(classes)}
    tags = {
        image: [names.get(label, label) for label in labels_in(value)]
        for image, value in document["labels"].items()
    }
    sheet = Sheet.of_tags("FiftyOne", tags, classes)
    sheet.folders = ["data"]
    return sheet


def parse_xml(source: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(read_utf8(source, _XML_GROWTH))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"cannot be read as XML: {error}.") from None


def read_xml(source: str) -> Sheet:
    root = parse_xml(source)
    if root.tag == "annotation":
        return read_voc(storage.parent(source), [os.path.basename(source)], [])
    if root.tag != "annotations" or not (images := root.findall("image")):
        raise UserError(f"this XML holds neither CVAT's images nor Pascal VOC's objects. {FORMATS}")
    tags: dict[str, list[str]] = {}
    subsets = {}
    for image in images:
        name = image.get("name", "")
        tags.setdefault(name, []).extend(filter(None, (shape.get("label") for shape in image)))
        subsets[name] = image.get("subset", "")
    declared = [name.text or "" for name in root.iterfind("meta//labels/label/name")]
    sheet = Sheet.of_tags("CVAT", tags, declared, list(subsets.values()))
    sheet.folders = [f"images/{subset}" for subset in set(subsets.values()) if subset]
    return sheet


def read_voc(folder: str, files: Sequence[str], images: Sequence[str]) -> Sheet:
    """`files` and `images` are paths inside `folder`. A difficult object alone is unknown."""
    by_stem = {os.path.splitext(image)[0]: image for image in images}
    by_stem = {os.path.basename(stem): image for stem, image in by_stem.items()} | by_stem

    def parsed(file: str) -> ElementTree.Element:
        with naming(file):
            return parse_xml(storage.join(folder, file))

    found: tuple[dict[str, list[str]], ...] = ({}, {})  # plain objects, and difficult ones
    for file, root in zip(files, storage.in_parallel(parsed, files, 8), strict=True):
        if root.tag != "annotation":
            raise UserError(f"{file} is not a Pascal VOC annotation. Move it out of the folder.")
        # Files get renamed, and then the name inside is stale.
        stem = os.path.splitext(file)[0]
        image = by_stem.get(stem) or by_stem.get(os.path.basename(stem))
        image = image or root.findtext("filename", "").strip() or stem
        own = [tags.setdefault(image, []) for tags in found]
        for item in root.iterfind("object"):
            is_difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
            own[is_difficult].append(item.findtext("name", ""))
    parts = parts_of_paths(list(found[0])) or _voc_parts(folder, list(found[0]))
    sheet = Sheet.of_tags("Pascal VOC", found[0], parts=parts)
    sheet.unsure = cells.string_lists(found[1].values())
    sheet.folders = ["../JPEGImages", "../images"]
    return sheet


def _voc_parts(folder: str, images: list[str]) -> list[str]:
    marked: dict[str, str] = {}
    for root in (storage.parent(folder), folder):
        for part in ("train", "val", "test"):
            if storage.is_file(path := storage.join(root, "ImageSets", "Main", f"{part}.txt")):
                marked |= dict.fromkeys(read_utf8(path).decode().split(), part)
    return [marked.get(os.path.splitext(os.path.basename(i))[0], "train") for i in images]


def is_fasttext(data: bytes) -> bool:
    line = data[:100_000].decode(errors="ignore").lstrip().partition("\n")[0]
    return _FASTTEXT_LABEL.search(line) is not None


def read_fasttext(data: bytes) -> Sheet:
    def lines() -> Any:
        return filter(str.strip, lines_of(data))

    texts = cells.strings(_FASTTEXT_LABEL.sub("", line) for line in lines())
    labels = cells.string_lists(map(_FASTTEXT_LABEL.findall, lines()))
    return Sheet.of("fastText", ["text", "labels"], [pc.utf8_trim_whitespace(texts), labels])
