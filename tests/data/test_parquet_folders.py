import pickle

import numpy as np
import pandas as pd
import pytest

from labelfleet.orchestrator.data import parquet_files
from labelfleet.orchestrator.data.reading import read_dataset, read_inputs
from labelfleet.workers.errors import UserError
from tests.data.helpers import answers


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    columns = {"id": [f"r{row}" for row in range(600)], "size": random.normal(size=600)}
    columns |= {"y1": random.integers(0, 2, 600), "y2": random.integers(0, 2, 600)}
    return pd.DataFrame(columns | {"ward": np.repeat(["a b", "north", "south"], 200)})


@pytest.fixture
def folder(tmp_path, frame, monkeypatch):
    monkeypatch.setattr(parquet_files, "PART_BYTES", 3300)
    frame.to_parquet(tmp_path / "rows", partition_cols=["ward"], row_group_size=50)
    (tmp_path / "rows" / "_SUCCESS").touch()
    (tmp_path / "rows" / ".part-0.parquet.crc").touch()
    return tmp_path / "rows"


def test_a_partitioned_folder_reads_like_the_frame(folder, frame):
    whole, lazy = read_dataset(frame), read_dataset(folder, on_disk=True)
    assert (lazy.ids, answers(lazy.targets)) == (whole.ids, answers(whole.targets))
    assert lazy.table.shape == (600, 2) and lazy.table.sizes == [100] * 6
    assert lazy.table.read() == read_dataset(folder).table == whole.table
    assert pickle.loads(pickle.dumps(lazy.table.part(3))).read() == whole.table[300:400]
    assert read_inputs([folder], whole.layout, on_disk=True).table.stamp == lazy.table.stamp


@pytest.mark.parametrize("group_rows", [7, 600])
def test_rows_are_taken_lazily(tmp_path, frame, monkeypatch, group_rows):
    monkeypatch.setattr(parquet_files, "PART_BYTES", 3300)
    (tmp_path / "rows").mkdir()
    frame.to_parquet(tmp_path / "rows" / "0.parquet", row_group_size=group_rows)
    whole, lazy = read_dataset(frame).table, read_dataset(tmp_path / "rows", on_disk=True).table
    assert len(lazy.sizes) > 4
    random = np.random.default_rng(0)
    for share in (0.9, 0.5, 0.1):
        rows = np.flatnonzero(random.random(len(whole)) < share)
        whole, stamp, lazy = whole.take(rows), lazy.stamp, lazy.take(rows)
        assert lazy.read() == whole and lazy.stamp != stamp
    sample = lazy.sample(10).read()["size"].to_pylist()
    assert len(set(sample)) == 10 and set(sample) < set(whole["size"].to_pylist())


def test_a_changed_or_foreign_file_is_named(folder, frame):
    table = read_dataset(folder, on_disk=True).table
    frame[["id", "y1"]].to_parquet(table.locations[1])
    with pytest.raises(UserError, match=r"north.* was changed"):
        table.read()
    with pytest.raises(UserError, match=r"north.* has the columns 'size', 'y2'"):
        read_dataset(folder)
