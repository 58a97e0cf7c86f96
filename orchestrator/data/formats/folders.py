"""Images whose labels lie in the folder tree: class folders, `.txt` files beside them, YOLO."""

import logging
import os
import re
from collections.abc import Sequence
from typing import Any

import yaml

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.formats.text_files import read_text, read_utf8
from labelfleet.orchestrator.data.image_files import identical_files, images_in
from labelfleet.orchestrator.data.sheet import FORMATS, Sheet, naming
from labelfleet.orchestrator.data.splits import part_named, parts_of_paths
from labelfleet.workers.errors import UserError

logger = logging.getLogger(__name__)

_YOLO_LINE = re.compile(r"\s*([0-9]+)(?:\.0*)?(?:\s+[-+.0-9eE]+){4,}\s*")
_YOLO_NAMES = ("classes.txt", "obj.names", "classes.names", "labels/classes.txt")
_NO_CLASS = r"(jpeg)?images?|imgs?|photos?|data|files"


def classes_of(images: Sequence[str]) -> list[str]:
    """Each image's first folder below those that all share or that name a part of a split."""
    folders = [image.split("/")[:-1] for image in images]
    inside = [names for names in folders if names]
    while inside and all(inside):
        top = {names[0] for names in inside}
        if len(top) > 1 and any(part_named(name) is None for name in top):
            break
        for names in inside:
            del names[0]
        inside = [names for names in inside if names]
    return [
        names[0] if names and not re.fullmatch(_NO_CLASS, names[0], re.I) else ""
        for names in folders
    ]


def read_class_folders(folder: str, images: list[str]) -> Sheet:
    """A photo that was copied into several folders is one row, with each of their labels."""
    classes = dict(zip(images, classes_of(images), strict=True))
    _note_left_out([image for image in images if not classes[image]], "are in no class's folder")
    images = [image for image in images if classes[image]]
    above = [f"/{image}".partition(f"/{classes[image]}/")[0] for image in images]
    parts = parts_of_paths(above) or [""] * len(images)
    tags = {image: [classes[image]] for image in images}
    for rows in identical_files([storage.join(folder, image) for image in images]):
        first: dict[str, str] = {}
        for row in rows:
            if (kept := first.setdefault(parts[row], images[row])) != images[row]:
                tags[kept] += tags.pop(images[row])
    parts = [part for image, part in zip(images, parts, strict=True) if image in tags]
    return Sheet.of_tags("class folders", tags, parts=parts)


def text_files_of(image: str) -> list[str]:
    """The places of an image's labels: beside it, or under `labels/` in place of `images/`."""
    stem = os.path.splitext(image)[0]
    twin = "/labels/".join(f"/{stem}".rsplit("/images/", 1))[1:]
    return [f"{twin}.txt", f"{stem}.txt", f"{image}.txt"]


def _read_text_files(folder: str, images: Sequence[str]) -> list[str | None]:
    def read(image: str) -> str | None:
        paths = (storage.join(folder, name) for name in text_files_of(image))
        if (path := next(filter(storage.is_file, paths), None)) is None:
            return None
        with naming(path):
            return read_utf8(path).decode().strip()

    return list(storage.in_parallel(read, images, 16 if storage.is_uri(folder) else 1))


def read_sidecars(folder: str, images: list[str]) -> Sheet:
    texts = _read_text_files(folder, images)
    if any(texts) and all(_YOLO_LINE.fullmatch(text.split("\n")[0]) for text in texts if text):
        path = next(filter(storage.is_file, (storage.join(folder, n) for n in _YOLO_NAMES)), None)
        classes = read_text(path).strip().split("\n") if path else None
        return _yolo_sheet(images, texts, classes, parts_of_paths(images))
    tags = {image: text for image, text in zip(images, texts, strict=True) if text is not None}
    _note_left_out([image for image in images if image not in tags], "have no .txt file")
    sheet = Sheet.of_tags(
        "a .txt beside each image", dict.fromkeys(tags, ()), None, parts_of_paths(list(tags))
    )
    # In one file, both a comma and a new line end a tag.
    listed = [re.sub(r",?\s*\n", ",", text) for text in tags.values()]
    sheet.put("labels", cells.strings(listed))
    return sheet


def read_yolo(source: str) -> Sheet:
    try:
        settings = yaml.load(read_text(source), yaml.BaseLoader)  # a class may be called `no`
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"cannot be read as YAML: {error}") from None
    if not isinstance(settings, dict) or not {"train", "val", "test"} & set(settings):
        raise UserError(f"this YAML has no 'train', as YOLO's data.yaml has. {FORMATS}")
    folder, parts = storage.parent(source), dict[str, str]()
    for part in ("train", "val", "test"):
        entries = settings.get(part) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            if entry not in ("null", "~"):
                own = _yolo_images(folder, str(settings.get("path", "")), str(entry), part)
                parts |= {image: part for image in own if image not in parts}
    texts = _read_text_files(folder, list(parts))
    if all(text is None for text in texts):
        raise UserError("no image has a .txt file, beside it or under labels/ in place of images/.")
    return _yolo_sheet(list(parts), texts, settings.get("names"), list(parts.values()))


def _yolo_images(folder: str, root: str, entry: str, part: str) -> list[str]:
    """Exports keep a `path` of the machine that made them, and Roboflow's add a `../`."""
    for tried in (os.path.join(root, entry), entry, entry.removeprefix("../")):
        tried = os.path.normpath(tried)
        if storage.is_folder(path := storage.join(folder, tried)):
            return [os.path.normpath(f"{tried}/{name}") for name in images_in(path)]
        if storage.is_file(path):
            lines = filter(None, map(str.strip, read_text(path).split("\n")))
            return [os.path.normpath(os.path.join(os.path.dirname(tried), name)) for name in lines]
    if part == "train":
        raise UserError(f"'train' names {entry}, which does not exist. Correct it, or 'path'.")
    logger.warning("%r names %s, which does not exist, and is left out.", part, entry)
    return []


def _yolo_sheet(
    images: list[str], texts: list[str | None], classes: Any, parts: list[str] | None
) -> Sheet:
    """An image without a file of labels shows none of the classes."""
    numbered = enumerate(classes) if isinstance(classes, list) else ()
    names = classes if isinstance(classes, dict) else {str(n): name for n, name in numbered}
    tags: dict[str, list[str]] = {image: [] for image in images}
    for image, text in zip(images, texts, strict=True):
        for line in filter(str.strip, (text or "").split("\n")):
            box = _YOLO_LINE.fullmatch(line)
            if box is None or (names and box[1] not in names):
                raise UserError(
                    f"the labels of {image} have the line {line[:60]!r}, which is not the number "
                    "of a listed class and then a box."
                )
            tags[image].append(str(names.get(box[1], box[1])))
    return Sheet.of_tags("YOLO", tags, map(str, names.values()), parts)


def _note_left_out(images: list[str], why: str) -> None:
    if images:
        logger.warning(
            "%d images %s, and are left out: %s.", len(images), why, cells.listing(images)
        )
