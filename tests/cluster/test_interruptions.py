"""Real processes that are killed, run out of disk, or meet each other."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from pyarrow import fs

from labelfleet import load, train
from labelfleet.orchestrator import storage
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.features.images import backbones as featurizer
from labelfleet.orchestrator.pipeline import dispatch, preparations
from labelfleet.orchestrator.storage import archives
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.workers import units
from labelfleet.workers.errors import UserError
from labelfleet.workers.heads.kernel import KernelHead
from labelfleet.workers.units import Model, Shared
from tests.cluster.conftest import wait_until
from tests.pipeline.made_up import tagged, write_table

SHARDS, UNITS = 3, 3
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [__name__, "labelfleet.orchestrator.workflows.training", "labelfleet.workers.heads.kernel"]
)


class Command:
    """One training command, which can be run again and again, each time in a new process."""

    def __init__(self, pictures, tiny, out, cache):
        self.data, self.out, self.cache = pictures.parent / "test.csv", out, cache
        self.settings = tiny | {"clusters.count": UNITS}

    def start(self, mischief=None, *arguments):
        self.log = self.out.with_name(f"{time.monotonic_ns()}.log")
        self.log.touch()
        process = FORKS.Process(target=self._run, args=(mischief, arguments), daemon=True)
        process.start()
        return process

    def run(self, mischief=None, *arguments):
        """The exit code, and the number of tasks of each kind, or the error."""
        process = self.start(mischief, *arguments)
        process.join()
        notes = {}
        for name, value in map(json.loads, self.log.read_text().splitlines()):
            notes[name] = notes[name] + value if name in notes else value
        return process.exitcode, notes

    def _run(self, mischief, arguments):
        os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # the last digits follow the number of threads
        featurizer.SHARD_PIXELS["cpu"] = 30 // SHARDS * 32**2
        dispatch.STORED_AFTER_SECONDS = 0
        plain_map = LocalEngine.map

        def note(*entry):
            with self.log.open("a") as file:
                print(json.dumps(entry), file=file)

        def noting_map(engine, function, calls, count, gpu):
            name = {"load_and_apply": "extract"}.get(function.__name__, function.__name__)
            if name in ("extract", "prepare_units", "fit_units"):
                note(name, count)
            return plain_map(engine, function, calls, count, gpu)

        LocalEngine.map = noting_map
        if mischief:
            mischief(*arguments)
        places = {"cache": self.cache, "engine": "local", "gpus_per_task": 0}
        try:
            train(self.data, self.out, overrides=self.settings, **places)
        except UserError as error:
            note("error", str(error))
            os._exit(2)

    def models(self):
        return {file.name: file.read_bytes() for file in (self.out / "models").iterdir()}

    def shards(self):
        return sorted(self.cache.glob("features/*/*.npz"))


@pytest.fixture(scope="module")
def calm(pictures, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    command = Command(pictures, tiny, folder / "run", folder / "cache")
    assert command.run() == (0, {"extract": SHARDS, "prepare_units": 1, "fit_units": UNITS})
    return command


@pytest.fixture
def command(pictures, tiny, tmp_path):
    return Command(pictures, tiny, tmp_path / "run", tmp_path / "cache")


def before_each_file_appears(action):
    class Observed(fs.LocalFileSystem):
        def move(self, source, target):
            action(target)
            super().move(source, target)

    storage.files._LOCAL = Observed()


def die_once_at_each_file(seen):
    def die(target):
        if target not in seen.read_text().split("\n"):
            seen.write_text(f"{seen.read_text()}\n{target}")
            os.kill(os.getpid(), signal.SIGKILL)

    before_each_file_appears(die)


def test_a_driver_killed_at_every_file_resumes_and_repeats_nothing(command, calm, tmp_path):
    (tmp_path / "seen").touch()
    for attempt in range(40):
        done = len(list(command.out.glob("unfinished/*.safetensors")))
        left = {"extract": SHARDS - len(command.shards()), "fit_units": UNITS - done}
        left["prepare_units"] = 1 - len(list(command.out.glob("unfinished/*.npz")))
        code, tasks = command.run(die_once_at_each_file, tmp_path / "seen")
        assert tasks == {name: left[name] for name in tasks}
        if code == 0:
            assert attempt > SHARDS + 2 * UNITS
            break
        assert code == -signal.SIGKILL
        with pytest.raises(UserError, match="not a finished run"):
            load(command.out)
    assert command.models() == calm.models()
    assert load(command.out).fitted.rule == load(calm.out).fitted.rule
    assert not list(command.out.rglob("*.partial")) and not (command.out / "unfinished").exists()


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"base.params.C": 0.1}, "features", "labels", "nothing"]
)
def test_a_resume_with_other_data_or_settings_mixes_nothing(change, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "STORED_AFTER_SECONDS", 0)
    (x, y), settings = tagged(80, labels=4), {"method": "ecc", "chains.count": 4}
    data = write_table(tmp_path / "a.csv", x, y)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(dispatch, "merge_scores", lambda *_: 1 / 0)
        train(data, tmp_path / "resumed", overrides=settings, engine="local")
    assert len(list(tmp_path.glob("resumed/unfinished/*"))) == 5
    x[0, 0] += change == "features"
    y[0, 0] ^= change == "labels"
    write_table(data, x, y)
    settings |= change if isinstance(change, dict) else {}
    fresh = train(data, tmp_path / "fresh", overrides=settings, engine="local")
    if change == "nothing":
        monkeypatch.setattr(units, "prepare_units", None)
        monkeypatch.setattr(dispatch, "fit_units", None)
    resumed = train(data, tmp_path / "resumed", overrides=settings, engine="local")
    np.testing.assert_array_equal(resumed.predict_proba(data), fresh.predict_proba(data))
    assert sorted(os.listdir(tmp_path / "resumed/models")) == sorted(
        os.listdir(tmp_path / "fresh/models")
    )


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_full_disk_is_a_clear_error_and_the_command_then_goes_on(command, calm):
    for size, place in ((10_000, command.cache), (1_000_000, command.out)):
        code, log = command.run(limit_files, size)
        assert code == 2 and log["error"].startswith(f"Cannot write {place}")
        assert not list(place.rglob("*.partial")) and not (command.out / "manifest.json").exists()
    code, tasks = command.run()
    assert code == 0 and "extract" not in tasks
    assert command.models() == calm.models()


def test_cut_and_altered_cache_shards_are_computed_again(command, calm):
    shutil.copytree(calm.cache, command.cache)
    cut, altered, _ = command.shards()
    cut.write_bytes(cut.read_bytes()[:-100])
    content = bytearray(altered.read_bytes())
    content[len(content) // 2] ^= 1
    altered.write_bytes(content)
    code, tasks = command.run()
    assert (code, tasks["extract"]) == (0, 2)
    assert command.models() == calm.models()


def pause_at_first_shard(arrived, go):
    def pause(target):
        if target.endswith(".npz"):
            arrived.touch()
            wait_until(go.exists)

    before_each_file_appears(pause)


def test_two_runs_share_a_cache_but_not_an_output(command, calm, pictures, tiny, tmp_path):
    other = Command(pictures, tiny, tmp_path / "other", command.cache)
    processes = [
        one.start(pause_at_first_shard, tmp_path / f"arrived{number}", tmp_path / "go")
        for number, one in enumerate((command, other))
    ]
    wait_until(lambda: len(list(tmp_path.glob("arrived*"))) == 2)
    code, log = command.run()
    assert code == 2 and "Another run is writing" in log["error"]
    (tmp_path / "go").touch()
    for process in processes:
        process.join()
    assert command.models() == other.models() == calm.models()
    assert len(command.shards()) == SHARDS


@pytest.mark.parametrize("nodes_reach_it", [True, False])
def test_a_preparation_comes_back_whole_or_not_at_all(nodes_reach_it, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalEngine, "can_write", lambda *_: nodes_reach_it)
    monkeypatch.setattr(preparations, "PIECE_BYTES", 4000)
    engine, file = LocalEngine(), tmp_path / "unfinished" / "a.npz"
    scratch = {"factor": np.asfortranarray(np.tri(50)), None: (1, [2.5])}
    shared = Shared(Model({"curve": np.arange(6.0)}, {"gamma": 0.5}), scratch)
    preparations.save(engine, str(file), preparations.describe(engine, shared))
    found = preparations.load(engine, str(file), KernelHead())
    assert fingerprint(found.model) == fingerprint(shared.model)
    scratch = found.handle.scratch
    assert scratch["factor"].flags.f_contiguous and (scratch["factor"] == np.tri(50)).all()
    assert scratch[None] == (1, [2.5])
    whole = file.read_bytes()
    for damaged in (b"", whole[:-30], whole[:9000] + b"!" + whole[9001:]):
        file.write_bytes(damaged)
        assert preparations.load(engine, str(file), KernelHead()) is None


def test_an_archive_builds_no_class_from_outside_the_workers(tmp_path):
    archives.save(str(tmp_path / "a.npz"), featurizer.Images([], []))
    with pytest.raises(ValueError, match="not a class of the workers"):
        archives.load(str(tmp_path / "a.npz"))


def test_an_output_in_a_jobs_working_directory_is_refused(tmp_path, monkeypatch):
    folder = Path(tmp_path, "runtime_resources/working_dir_files/_ray_pkg_0")
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    with pytest.raises(UserError, match="which Ray deletes"):
        storage.write_bytes("labels.csv", b"")
    with pytest.raises(UserError, match="which Ray deletes"):
        train("absent.csv", tmp_path / "run", cache="cache")
