"""pyarrow's real `gs://` client, against a small read-only stand-in for the service."""

import io
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.storage import archives


@pytest.fixture
def gcs(tmp_path):
    """The URI of a file of `tmp_path`. The server is a process, as pyarrow may hold the GIL."""
    command = [sys.executable, Path(__file__).with_name("gcs_server.py")]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as server:
        query = f"scheme=http&endpoint_override=127.0.0.1:{int(server.stdout.readline())}"
        # An anonymous client looks for no credentials.
        yield lambda name: f"gs://anonymous@bucket/{name}?{query}&retry_limit_seconds=2"
        server.kill()


def test_an_archive_opens_although_a_seek_to_its_end_fails(gcs, tmp_path):
    values = np.random.default_rng(0).random(100_000)
    archives.save(str(tmp_path / "a.npz"), {"values": values})
    system, path = storage.locate(gcs("a.npz"))
    with system.open_input_file(path) as plain, pytest.raises(pa.ArrowInvalid):
        plain.seek(0, io.SEEK_END)
    np.testing.assert_array_equal(archives.load(gcs("a.npz"))["values"], values)


def test_other_readers_get_the_same_bytes(gcs, tmp_path):
    table = pa.table({"x": range(1000)})
    parquet.write_table(table, tmp_path / "a.parquet")
    content = (tmp_path / "a.parquet").read_bytes()
    with storage.open_input(gcs("a.parquet")) as file:
        assert parquet.read_table(file) == table
        assert (file.size(), file.read_at(9, 100)) == (len(content), content[100:109])
    assert storage.read_bytes(gcs("a.parquet")) == content
    (tmp_path / "cut.npz").write_bytes(b"PK")
    with pytest.raises(zipfile.BadZipFile):
        archives.load(gcs("cut.npz"))
