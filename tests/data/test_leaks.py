"""Files that would flatter a model, or send it to the wrong images."""

import gzip
import shutil

import numpy as np
import pandas as pd
import pytest

from labelfleet import UserError, train
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.reading import read_dataset
from labelfleet.orchestrator.data.summary import summarize
from tests.data.helpers import save_image


def noise(rows=600, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 4)), columns=list("abcd"))
    return frame.assign(y1=random.integers(2, size=rows), y2=random.integers(2, size=rows))


def validation_auroc(frame, folder, suffix=".csv", **options):
    path = folder / f"table{suffix}"
    frame.to_csv(path, index=False) if suffix == ".csv" else frame.to_parquet(path)
    return train(path, folder / "run", recipe="fast", overwrite=True, **options).metrics["auroc"]


@pytest.mark.parametrize("name", ["id", "customer_id", "PatientID", "device_id", "user"])
def test_an_entity_stays_on_one_side_of_the_split(name, tmp_path):
    rows = noise(200).rename_axis(name).reset_index().sample(1200, replace=True, random_state=0)
    rows[list("abcd")] += 0.01 * np.random.default_rng(1).normal(size=(len(rows), 4))
    assert validation_auroc(rows, tmp_path) == pytest.approx(0.5, abs=0.13)


def test_the_index_of_a_frame_that_was_once_sorted_is_no_feature(tmp_path):
    frame = noise().sort_values(["y1", "y2"], ignore_index=True).sample(frac=1, random_state=0)
    assert validation_auroc(frame, tmp_path, ".parquet") == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("values", [(0, 1), ("open", "closed"), (7.5, -2.0)])
def test_a_copy_of_a_target_is_a_feature_only_on_request(values, tmp_path):
    frame = noise()
    frame.insert(0, "status", np.take(values, frame.y1))
    assert validation_auroc(frame, tmp_path) == pytest.approx(0.5, abs=0.1)
    assert validation_auroc(frame, tmp_path, features="a,status") > 0.7


def test_a_split_column_decides_what_each_command_reads(tmp_path):
    path, parts = tmp_path / "table.csv", ["train"] * 400 + ["val"] * 120 + ["TEST"] * 80
    noise().assign(split=parts).to_csv(path, index=False)
    run = train(path, tmp_path / "run", recipe="fast")
    assert run.fitted.training_rows == 400
    assert run.evaluate(path).rows == 80
    whole = train(path, tmp_path / "whole", recipe="fast", all_rows=True)
    assert whole.fitted.training_rows == 600
    summary = summarize(read_dataset(path))
    assert summary["rows"] == 600
    assert summary["parts"] == {"train": 400, "validation": 120, "test": 80}


def numbered_images(folder, labels, first_shade):
    for row in range(len(labels)):
        save_image(folder / f"{row}.png", first_shade + row)
    return "image,labels\n" + "".join(f"{row}.png,{one}\n" for row, one in enumerate(labels))


def test_a_test_files_ids_do_not_lead_to_the_training_images(tmp_path):
    known, new = tmp_path / "known/train.csv", tmp_path / "new/test.csv"
    text = numbered_images(known.parent, ["a;b", "c"] * 20, 0)
    known.write_text(text)
    text = numbered_images(tmp_path / "photos", ["c", "b", "a;c"] * 5, 100)
    new.parent.mkdir()
    new.write_text(text)
    layout = read_dataset(known).layout
    with pytest.raises(UserError, match="--images"):
        read_dataset(new, layout=layout)
    given = DataOptions(images=tmp_path / "photos")
    assert read_dataset(new, given, layout).images[0] == str(tmp_path / "photos/0.png")

    shutil.copytree(tmp_path / "photos", known.parent / "test")
    with pytest.raises(UserError, match="more than one folder"):
        read_dataset(shutil.copy(new, known.parent), layout=layout)


def test_a_small_file_that_expands_without_end_is_refused(tmp_path):
    block = gzip.compress(b"a.jpg,sky\n" * 2**21)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"image,labels\n") + block * 40)
    with pytest.raises(UserError, match="limit"):
        read_dataset(tmp_path / "a.csv.gz")
