"""Data, images, cache and output on an S3 server."""

import logging
import os
import time

import numpy as np
import pytest

from labelfleet import load, train
from labelfleet.orchestrator import storage
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.images import scan as image_check
from labelfleet.orchestrator.features.images import stamps
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.storage import lease
from labelfleet.orchestrator.storage.folders import exclusive
from labelfleet.workers.errors import UserError
from tests.cluster.conftest import upload


def test_a_run_on_s3_equals_one_on_disk_and_reuses_its_cache(
    bucket, pictures, tiny, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("labelfleet"), "propagate", True)
    monkeypatch.setattr(stamps, "SETTLED_OBJECT_SECONDS", -5)
    upload(pictures.parent / "test", f"{bucket}/my data/test")
    storage.write_bytes(f"{bucket}/my data/a.csv", (pictures.parent / "test.csv").read_bytes())
    near = train(pictures.parent / "test.csv", tmp_path / "run", overrides=tiny, engine="local")
    places = {"engine": "local", "cache": f"{bucket}/cache"}
    train(f"{bucket}/my data/a.csv", f"{bucket}/run", overrides=tiny, **places)
    written = storage.list_files(f"{bucket}/run", recursive=True)
    assert list(written) == list(storage.list_files(tmp_path / "run", recursive=True))

    monkeypatch.setattr(image_check, "scan_images", None)  # no image may be downloaded again
    with caplog.at_level(logging.INFO, "labelfleet"):
        far = load(f"{bucket}/run").predict_proba(f"{bucket}/my data/test", **places)
    assert "0 images to compute, 30 cached" in caplog.text
    np.testing.assert_array_equal(far, near.predict_proba(pictures.parent / "test", engine="local"))


def test_a_replaced_object_is_read_again(bucket, pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "SETTLED_OBJECT_SECONDS", -5)
    for name in ("0.png", "1.png"):
        content = (pictures.parent / "test" / name).read_bytes().ljust(20_000, b"\0")
        storage.write_bytes(f"{bucket}/a.png", content)
        found = image_check.check_images(
            [f"{bucket}/a.png", f"{bucket}/b.png"], Workspace(Resources())
        )
        assert found.digests[0] == image_check.content_digest(content)
        assert found.problems == {1: "no such file"}
        time.sleep(1)  # S3's times are whole seconds


def test_a_failed_write_leaves_the_old_object(bucket):
    storage.write_bytes(f"{bucket}/a.csv", b"old")
    with pytest.raises(KeyboardInterrupt), storage.open_output(f"{bucket}/a.csv") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert list(storage.list_files(bucket)) == ["a.csv"]
    assert storage.read_bytes(f"{bucket}/a.csv") == b"old"


@pytest.mark.parametrize("query", ["region=us-east-1", "scheme=http&endpoint_override={}"])
def test_a_query_configures_the_bucket_and_is_no_part_of_a_key(bucket, tmp_path, query):
    query = query.format(os.environ["AWS_ENDPOINT_URL"])
    rows = "".join(f"{n}.5,{'a' if n < 20 else 'b'};c\n" for n in range(40))
    (tmp_path / "a.csv").write_text("x,labels\n" + rows)
    train(tmp_path / "a.csv", f"{bucket}/run/?{query}", recipe="ecc")
    keys = storage.list_files(bucket, recursive=True)
    assert "run/manifest.json" in keys and not any("=" in key for key in keys)
    assert load(f"{bucket}/run?{query}").labels == ("a", "b", "c")


def test_another_question_mark_is_part_of_the_name(bucket):
    storage.write_bytes(f"{bucket}/photo.jpg?width=200", b"")
    assert list(storage.list_files(bucket)) == ["photo.jpg?width=200"]


def test_an_empty_folder_marker_does_not_pass_for_an_unfinished_run(s3, bucket):
    storage.write_bytes(f"{bucket}/run/unfinished/gone", b"")
    storage.delete(f"{bucket}/run/unfinished/gone")
    assert storage.is_folder(f"{bucket}/run/unfinished")  # pyarrow has left its marker
    storage.write_bytes(f"{bucket}/run/report.html", b"mine")
    with pytest.raises(UserError, match="holds other files"):
        train("absent.csv", f"{bucket}/run")


def test_a_missing_bucket_is_refused_before_the_data_is_read(s3):
    with pytest.raises(UserError, match="Cannot write to s3://no-such-bucket/run"):
        train("absent.csv", "s3://no-such-bucket/run")


def test_a_second_writer_is_refused_until_the_first_ends(bucket, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_RENEWALS", 0.2)
    with exclusive(f"{bucket}/run"):
        with pytest.raises(UserError, match="Another run is writing"):
            train("absent.csv", f"{bucket}/run")
        storage.write_bytes(f"{bucket}/run/own", b"")
    with exclusive(f"{bucket}/run"):
        pass
    assert list(storage.list_files(f"{bucket}/run")) == ["own"]


def test_a_silent_writer_is_replaced_and_can_then_change_nothing(bucket, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS_TO_EXPIRE", 0.5)
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_RENEWALS", 0.2)
    monkeypatch.setattr(lease._Lease, "renew_until", lambda *_: None)
    with exclusive(f"{bucket}/run"):
        with monkeypatch.context() as other_process:
            other_process.setattr(storage.files, "_guards", {})
            with exclusive(f"{bucket}/run"):
                storage.write_bytes(f"{bucket}/run/manifest.json", b"theirs")
        with pytest.raises(UserError, match="took over"):
            storage.write_bytes(f"{bucket}/run/manifest.json", b"ours")
        with pytest.raises(UserError, match="took over"):
            storage.delete(f"{bucket}/run/manifest.json")
    assert storage.read_bytes(f"{bucket}/run/manifest.json") == b"theirs"


def test_a_file_uri_is_a_local_path(tmp_path):
    storage.write_bytes(f"file://{tmp_path}/new/a", b"text")
    assert (tmp_path / "new/a").read_bytes() == b"text"
