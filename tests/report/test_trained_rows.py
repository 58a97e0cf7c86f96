import itertools
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import sparse

from labelfleet import load, train
from labelfleet.orchestrator.runs.trained_rows import TrainedRows, guessing_bits
from tests.pipeline.made_up import rows_of, tagged, write_rows, write_table

KERNEL = {"method": "clusters"}


def digests(matrix):
    return pd.util.hash_pandas_object(pd.DataFrame(matrix), index=False).to_numpy()


def recorded(matrix):
    return TrainedRows.of(digests(matrix), guessing_bits(matrix))


def payments(rows, seed):
    """An amount in cents, and two flags."""
    return np.random.default_rng(seed).integers([200_000, 2, 2], size=(rows, 3)).astype(float)


@pytest.mark.parametrize("width", [2, 12])
def test_evaluate_leaves_out_the_rows_that_the_run_trained_on(tmp_path, caplog, width):
    x, y = tagged(300, width)
    train(write_table(tmp_path / "a.csv", x[:200], y[:200]), tmp_path / "run", overrides=KERNEL)
    run, mixed = load(tmp_path / "run"), np.random.default_rng(0).permutation(np.arange(150, 300))
    new = run.evaluate(write_table(tmp_path / "new.csv", x[200:], y[200:]))
    found = run.evaluate(write_table(tmp_path / "mixed.csv", x[mixed], y[mixed]))
    assert found.rows == 100
    assert found.metrics == pytest.approx(new.metrics)
    assert run.evaluate(tmp_path / "a.csv").rows == 200
    assert "trained on all 200 rows" in caplog.text


def test_training_images_are_known_under_other_names_and_saved_another_way(
    tmp_path, pictures, tiny
):
    run = train(pictures, tmp_path / "run", overrides=tiny)
    (path, labels), *others = rows_of(pictures)[:11]
    rows = [(shutil.copy(path, tmp_path), labels), *rows_of(pictures.with_name("test.csv"))]
    for number, (path, labels) in enumerate(others):
        rows.append((tmp_path / f"copy{number}.jpg", labels))
        with Image.open(path) as picture:
            picture.resize((picture.width * 2, picture.height * 2)).save(rows[-1][0], quality=90)
    found = run.evaluate(write_rows(tmp_path / "mixed.csv", rows))
    assert (found.rows, found.trained_rows) == (30, 11)


@pytest.mark.parametrize("derived", [0, 6])
def test_trying_every_value_does_not_single_out_the_rows(derived):
    def widened(rows):
        return np.column_stack([rows, *(rows[:, 0] * (1.1 + n) for n in range(derived))])

    known = widened(payments(1000, 0))
    flags = np.array(list(itertools.product([0, 1], repeat=2)))
    guesses = np.column_stack([np.repeat(np.arange(200_000), 4), np.tile(flags, (200_000, 1))])
    stored = recorded(known).digests
    lengths = np.unique(np.log2(stored.astype(float)).astype(np.uint64))
    tried = digests(widened(guesses.astype(float)))
    marked = [(tried >> (np.uint64(64) - n)) | (np.uint64(1) << n) for n in lengths]
    assert np.isin(digests(known), tried).all()
    assert np.isin(marked, stored).sum() > 20 * len(known)


def test_guessable_rows_are_found_in_bulk_and_never_by_chance():
    known, new = payments(1000, 0), payments(1000, 1)
    trained = recorded(known)
    assert not any(trained.find(digests(payments(500, seed))).rows.any() for seed in range(1, 30))
    joined = trained.find(digests(np.concatenate([new[:300], known, new[300:]]))).rows
    assert joined.tolist() == [False] * 300 + [True] * 1000 + [False] * 700
    shuffled = trained.find(digests(np.concatenate([known[::-5], new]))).rows
    assert shuffled[:200].all()
    assert shuffled[200:].mean() < 0.08


@pytest.mark.parametrize("values", [(2,), (2, 3, 4), (10, 10, 10), (90, 50, 2, 2), (2,) * 14])
def test_new_rows_of_a_coarse_table_may_equal_training_rows(values):
    random = np.random.default_rng(0)
    known, new = (random.random((2, 2000, len(values))) ** 2 * values).round()
    assert not recorded(known).find(digests(new)).rows.any()
    assert recorded(known).find(digests(known)).rows.all()


def test_one_text_among_many_is_found_but_not_an_empty_one():
    words = (np.random.default_rng(0).random((600, 400)) < 0.06).astype(np.float32)
    words[::20] = 0
    trained = TrainedRows.of(digests(words[:300]), guessing_bits(sparse.csr_array(words[:300])))
    assert np.flatnonzero(trained.find(digests(words[299:])).rows).tolist() == [0]


def test_a_wide_table_of_few_profiles_keeps_its_new_rows(tmp_path):
    x, y = tagged(21, width=30)
    known, new = np.random.default_rng(0).integers(20, size=(2, 300))
    new[0] = 20
    data = write_table(tmp_path / "a.csv", x[known], y[known])
    run = train(data, tmp_path / "run", overrides=KERNEL)
    assert run.evaluate(write_table(tmp_path / "b.csv", x[new], y[new])).rows == 300
