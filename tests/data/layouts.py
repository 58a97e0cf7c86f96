"""Writers of one set of tagged rows in each layout. Each returns the path to read."""

import bz2
import gzip
import json
import lzma
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import yaml
from pyarrow import parquet


def names_in(tags):
    return sorted({name for own in tags.values() for name in own})


def flags(tags, yes=1, no=0):
    names = names_in(tags)
    cells = {name: [yes if name in own else no for own in tags.values()] for name in names}
    return pd.DataFrame({"image": list(tags)} | cells)


def lists(tags, cell=";".join):
    return pd.DataFrame({"image": list(tags), "labels": list(map(cell, tags.values()))})


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def csv(folder, tags, frame=lists, **options):
    return saved(folder / "labels.csv", frame(tags).to_csv(index=False, **options))


def compressed(folder, tags, suffix, compress):
    text = lists(tags).to_csv(index=False).encode()
    return saved(folder / f"labels.csv{suffix}", bytes(compress(text)))


def pairs(tags):
    rows = [(image, name) for image, own in tags.items() for name in own]
    return pd.DataFrame(rows, columns=["image", "label"])


def workbook(folder, tags):
    lists(tags).to_excel(folder / "labels.xlsx", index=False)
    return folder / "labels.xlsx"


def records(folder, tags):
    rows = lists(tags, list).to_dict("records")
    return saved(folder / "labels.json", json.dumps({"version": 2, "items": rows}))


def fiftyone(folder, tags):
    names = names_in(tags)
    labels = {image[:-4]: list(map(names.index, own)) for image, own in tags.items()}
    return saved(folder / "labels.json", json.dumps({"classes": names, "labels": labels}))


def cvat(folder, tags):
    images = (
        f'<image name="{image}">' + "".join(f'<tag label="{name}"/>' for name in own) + "</image>"
        for image, own in tags.items()
    )
    return saved(folder / "cvat.xml", f"<annotations>{''.join(images)}</annotations>")


def voc(folder, tags):
    for image, own in tags.items():
        objects = "".join(f"<object><name>{name}</name></object>" for name in own)
        text = f"<annotation><filename>{image}</filename>{objects}</annotation>"
        saved(folder / f"{image[:-4]}.xml", text)
    return folder


def yolo(folder, tags):
    names = names_in(tags)
    (folder / "images").mkdir()
    for image, own in tags.items():
        shutil.move(folder / image, folder / "images")
        boxes = (f"{names.index(name)} 0.5 0.5 0.2 0.2\n" for name in own * 2)
        saved(folder / "labels" / f"{image[:-4]}.txt", "".join(boxes))
    return saved(folder / "data.yaml", yaml.dump({"train": "images", "names": names}))


def class_folders(folder, tags):
    for image, own in tags.items():
        for name in own:
            saved(folder / "classes" / name / image, (folder / image).read_bytes())
    return folder / "classes"


def text_files(folder, tags):
    for image, own in tags.items():
        saved(folder / f"{image[:-4]}.txt", ", ".join(own))
    return folder


def aligned(folder, tags):
    rows = flags(tags, 1, -1).itertuples(index=False)
    lines = [row[0] + "".join(f"{cell:3}" for cell in row[1:]) for row in rows]
    return saved(folder / "attr.txt", "\n".join([str(len(tags)), " ".join(names_in(tags)), *lines]))


def embedded(folder, tags):
    images = [{"bytes": (folder / image).read_bytes(), "path": image} for image in tags]
    parquet.write_table(pa.table({"image": images, "labels": list(tags.values())}), folder / "a.pq")
    return folder / "a.pq"


def fasttext(folder, tags):
    lines = (
        "".join(f"__label__{name} " for name in own) + f"message {row} is about {' and '.join(own)}"
        for row, own in enumerate(tags.values())
    )
    return saved(folder / "train.txt", "\n".join(lines))


def label_studio(own):
    return json.dumps({"choices": own}) if len(own) > 1 else own[0]


CONTAINERS = {
    "workbook": workbook,
    "records under a key": records,
    "FiftyOne": fiftyone,
    "CVAT": cvat,
    "Pascal VOC": voc,
    "YOLO": yolo,
    "class folders": class_folders,
    "a .txt beside each image": text_files,
    "aligned columns": aligned,
    "embedded images": embedded,
    "xz": partial(compressed, suffix=".xz", compress=lzma.compress),
}
LAYOUTS = CONTAINERS | {
    "lists": csv,
    "lists from Windows": partial(csv, sep="\t", lineterminator="\r\n"),
    "Python's lists": partial(csv, frame=partial(lists, cell=repr)),
    "NumPy's lists": partial(csv, frame=partial(lists, cell=lambda own: str(np.array(own)))),
    "Label Studio": partial(csv, frame=partial(lists, cell=label_studio)),
    "columns": partial(csv, frame=flags),
    "columns of truths": partial(csv, frame=partial(flags, yes=True, no=False), sep=";"),
    "columns of floats": partial(csv, frame=partial(flags, yes=1.0, no=0.0)),
    "pairs": partial(csv, frame=pairs),
    "gz": partial(compressed, suffix=".gz", compress=gzip.compress),
    "bz2": partial(compressed, suffix=".bz2", compress=bz2.compress),
    "zst": partial(compressed, suffix=".zst", compress=partial(pa.compress, codec="zstd")),
}
