import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import labelfleet
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.reading import from_memory, read_dataset
from labelfleet.workers.errors import UserError
from tests.data.helpers import answers, save_image

KINDS = {
    "pandas": lambda frame: frame,
    "categories": lambda frame: frame.astype({"ward": "category"}),
    "indexed": lambda frame: frame.set_index("id"),
    "polars": lambda frame: pl.from_pandas(frame).cast({"ward": pl.Categorical}),
    "arrow": pa.Table.from_pandas,
    "dicts": lambda frame: frame.to_dict("records"),
}


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    size, ward = random.normal(size=80).round(3), random.choice(["north", "south"], 80)
    labels = [["any"] + ["big"] * bool(s > 0) for s in size]
    size[3] = np.nan
    ids = [f"r{row}" for row in range(80)]
    return pd.DataFrame({"id": ids, "size": size, "ward": ward, "labels": labels})


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_in_memory_reads_like_its_file(tmp_path, frame, kind):
    frame.to_csv(tmp_path / "rows.csv", index=False)
    file, held = read_dataset(tmp_path / "rows.csv"), read_dataset(KINDS[kind](frame))
    assert (held.ids, answers(held.targets)) == (file.ids, answers(file.targets))
    for table in (held.table, from_memory(KINDS[kind](frame), file.layout).table):
        pd.testing.assert_frame_equal(table.to_pandas(), file.table.to_pandas())


def test_every_workflow_takes_tables(tmp_path, frame):
    frame[:60].to_parquet(tmp_path / "train.parquet")
    frame[60:].to_parquet(tmp_path / "valid.parquet")
    train, valid = pl.from_pandas(frame[:60]), frame[60:]
    run = labelfleet.train(train, tmp_path / "a", valid=valid)
    same = labelfleet.train(
        tmp_path / "train.parquet", tmp_path / "b", valid=tmp_path / "valid.parquet"
    )
    assert run.predict(valid.to_dict("records")) == same.predict(tmp_path / "valid.parquet")
    assert run.evaluate(pa.Table.from_pandas(valid)).metrics["samples_f1"] > 0.9
    assert labelfleet.cross_validate(frame, folds=2)["samples_f1"] > 0.9
    labelfleet.sweep(train, tmp_path / "c", space={"seed": [1, 2]}, trials=2, engine="local")
    assert labelfleet.load(tmp_path / "c" / "best").predict(valid).ids == list(valid["id"])


def test_paths_start_at_the_working_folder_or_the_images_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "a.png")
    save_image(tmp_path / "new" / "a.png", 9)
    data = read_dataset(pd.DataFrame({"image": ["a.png"], "labels": [{"sea"}]}))
    assert data.images == [str(tmp_path / "a.png")]
    later = from_memory([{"image": "a.png"}], data.layout, DataOptions(images="new"))
    assert later.images == [str(tmp_path / "new" / "a.png")]


def test_an_array_cannot_be_trained_on():
    with pytest.raises(UserError, match="ndarray has no named columns"):
        read_dataset(np.ones((3, 2)))
