"""The feature cache: its limit, its order, and a folder that cannot be written."""

import os
import time

import numpy as np
import pytest

from labelfleet import UserError
from labelfleet.orchestrator import storage
from labelfleet.orchestrator.engines import local
from labelfleet.orchestrator.features.cache import LIMIT_VARIABLE, Cache
from labelfleet.orchestrator.features.images import assembly, backbones
from tests.pipeline.test_features import featurize


@pytest.fixture
def paths(pictures):
    return [str(pictures.parent / f"test/{number}.png") for number in range(12)]


def shards(folder):
    return set(folder.glob("features/*/*.npz"))


def test_rows_come_in_their_own_order_whatever_shards_hold_them(paths, tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(backbones.SHARD_PIXELS, "cpu", 4 * 32**2)
    expected = featurize(paths, tiny, tmp_path)
    monkeypatch.setattr(assembly, "SHARD_BYTES", 5 * 2 * expected.shape[1])
    monkeypatch.setattr(local, "MOST_KEPT_BYTES", 6 * 2 * expected.shape[1])
    for seed in range(3):
        rows = np.random.default_rng(seed).integers(12, size=17)
        assert (featurize([paths[row] for row in rows], tiny, tmp_path) == expected[rows]).all()


def test_a_full_cache_drops_what_was_used_longest_ago(paths, tiny, tmp_path, monkeypatch):
    added = []
    for start in (0, 4):
        featurize(paths[start : start + 4], tiny, tmp_path)
        [new] = shards(tmp_path) - set(added)
        os.utime(new, (0, time.time() - 100 + start))
        added.append(new)
    featurize(paths[:4], tiny, tmp_path)
    monkeypatch.setenv(LIMIT_VARIABLE, f"{2.6 * added[0].stat().st_size / 1e9:.9f}")
    featurize(paths[8:], tiny, tmp_path)
    assert len(shards(tmp_path)) == 2 and added[0].exists() and not added[1].exists()
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    assert len(featurize(paths, tiny, tmp_path)) == 12 and len(shards(tmp_path)) == 3
    monkeypatch.setenv(LIMIT_VARIABLE, "2GB")
    with pytest.raises(UserError, match="number of gigabytes"):
        Cache()


def test_a_cache_that_cannot_be_written_is_still_read(paths, tiny, tmp_path, monkeypatch):
    expected = featurize(paths, tiny)
    featurize(paths[:8], tiny, tmp_path)
    before, locate, extract, computed = shards(tmp_path), storage.locate, backbones.extract, []

    class ReadOnly(type(locate(tmp_path)[0])):  # permissions do not hold back the root user
        def open_output_stream(self, *arguments, **keywords):
            raise PermissionError

        delete_file = open_output_stream

    def counting(extractor, weights, pictures, *rest, device):
        computed.extend(pictures)
        return extract(extractor, weights, pictures, *rest, device=device)

    monkeypatch.setattr(backbones, "extract", counting)
    monkeypatch.setattr(
        storage.files,
        "locate",
        lambda one: (ReadOnly(), str(one)) if str(one).startswith(str(tmp_path)) else locate(one),
    )
    np.testing.assert_allclose(featurize(paths, tiny, tmp_path), expected, atol=0.02)
    assert len(computed) == 4 and shards(tmp_path) == before


def test_a_cache_that_cannot_even_be_made_stops_nothing(paths, tiny, tmp_path):
    (tmp_path / "home").touch()
    assert (featurize(paths, tiny, tmp_path / "home/cache") == featurize(paths, tiny)).all()
