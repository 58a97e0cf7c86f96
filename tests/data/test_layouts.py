"""One data set reads the same in every layout, and trains and predicts from every container."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from labelfleet import UserError, train
from labelfleet.orchestrator.data.reading import read_dataset, read_inputs
from tests.data.helpers import answers, read, save_image
from tests.data.layouts import CONTAINERS, LAYOUTS, fasttext

WORDS = ["sea", "sky", "Été", "cat", "t-shirt", "C0040405", "森", "x_ray", "boat", "NA2"]


def draw_tags(seed):
    random = np.random.default_rng(seed)
    names = random.permutation(WORDS)[: random.integers(4, 9)]
    own = (random.permutation(names)[: random.integers(1, 4)] for _ in range(40))
    return {f"p{row:02}.png": sorted(one.tolist()) for row, one in enumerate(own)}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_data_set_reads_the_same_in_every_layout(layout, seed, tmp_path):
    tags = draw_tags(seed)
    for shade, image in enumerate(tags):
        save_image(tmp_path / image, shade)
    names = {(tmp_path / image).read_bytes(): image for image in tags}
    data = read_dataset(LAYOUTS[layout](tmp_path, tags))
    images = [names[Path(path).read_bytes()] for path in data.images]
    assert len(images) == len(tags)
    assert dict(zip(images, answers(data.targets), strict=True)) == tags


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_trains_and_predicts(container, pictures, tiny, tmp_path):
    data, folder = read_dataset(pictures), tmp_path / "data"
    rows = [row for row, own in enumerate(answers(data.targets)) if own][:40]
    folder.mkdir()
    tags = {Path(shutil.copy(data.images[r], folder)).name: answers(data.targets)[r] for r in rows}
    tags = {image: [name.replace(" ", "_") for name in own] for image, own in tags.items()}
    source = CONTAINERS[container](folder, tags)
    run = train(source, tmp_path / "run", overrides=tiny, engine="local")
    predicted = run.predict(source).to_pandas()
    assert len(predicted) >= len(tags)
    assert run.evaluate(source).metrics["auroc"] > 0.8


def test_fasttext_trains_and_predicts(tmp_path):
    source = fasttext(tmp_path, tags := draw_tags(0))
    assert answers(read_dataset(source).targets) == list(tags.values())
    assert train(source, tmp_path / "run").metrics["auroc"] > 0.8


def test_each_made_up_case_gives_its_counts_or_stops(real_data):
    for case in pd.read_csv(real_data / "cases/expected.csv").itertuples():
        try:
            targets = read_dataset(real_data / "cases" / case.file).targets
        except UserError:
            assert case.stops != "never", case.file
            continue
        found = (len(targets), len(targets.schema.names), targets.positives.nnz)
        expected = (case.rows, case.labels, case.assignments)
        assert case.stops != "must", case.file
        assert all(pd.isna(b) or a == b for a, b in zip(found, expected, strict=True)), case.file


@pytest.mark.parametrize(
    "cell",
    [
        "[1. 0. 1.]",
        '"tensor([1., 0., 1.])"',
        '"array([1, 0, 1], dtype=int8)"',
        "[ True False  True]",
    ],
)
def test_a_printed_vector_names_labels_by_position(cell, tmp_path):
    other = cell.replace("1", "0", 1).replace(" True", "False", 1)
    data = read(tmp_path, f"image,labels\na.jpg,{cell}\nb.jpg,{other}\n")
    assert answers(data.targets) == [["0", "2"], ["2"]]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.svm", "1.0,2.0 qid:3 1:1 2:2\n2.0 qid:4 2:1\n", [["1", "2"], ["2"]]),
        (
            "a.arff",
            "@relation 'x: -C 1'\n@attribute\tsea\t{0,1} % {a,b}\n@attribute v real\n"
            "@data\n% none\n1\t0.5\n0\t2\n",
            [["sea"], []],
        ),
        (
            "a.csv",
            "image,x_min,y_min,x_max,y_max,class\na.jpg,0,1,5,6,cat\na.jpg,2,2,7,8,dog\n"
            "b.jpg,1,3,4,9,cat\n",
            [["cat", "dog"], ["cat"]],
        ),
        (
            "a.csv",
            "ImageID,LabelName,Confidence\na.jpg,cat,1\na.jpg,dog,0\nb.jpg,dog,1.0\n",
            [["cat"], ["dog"]],
        ),
    ],
)
def test_files_as_other_tools_write_them(name, text, expected, tmp_path):
    assert answers(read(tmp_path, text, name).targets) == expected


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.csv", 'image,labels\na.jpg,"tensor([1., 0., ..., 1.])"\n', "cut short"),
        ("a.csv", "image,cat,dog\n" + "a.jpg,1,-1\nb.jpg,0,1\nc.jpg,-1,-1\n", "--minus-one absent"),
        ("a.dat", "one line\nanother, with, commas\n", "COCO"),
        ("a.npy", "anything", "Parquet"),
    ],
)
def test_what_cannot_be_read_one_way_says_what_to_do(name, text, said, tmp_path):
    with pytest.raises(UserError, match=said):
        read(tmp_path, text, name)


def test_a_folder_to_predict_gives_every_photo_and_counts_the_other_files(tmp_path, caplog):
    for name in ("a.HEIC", "b.avif", "c.jpg", "clip.mov", "notes.txt"):
        (tmp_path / name).write_bytes(b"content")
    data = read_inputs([tmp_path], {"kind": "images", "features": None})
    assert list(data.ids) == ["a.HEIC", "b.avif", "c.jpg"]
    assert "Passed over 2 files" in caplog.text and "1 .mov" in caplog.text
