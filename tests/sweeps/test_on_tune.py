"""Sweeps on a real Ray. Its GPUs are only declared, which is enough to test the scheduling."""

import faulthandler
import os
import sqlite3
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from labelfleet import sweep
from labelfleet.orchestrator.engines import tune
from labelfleet.orchestrator.engines.embedded import embedded_ray

CHAINS = {"recipe": "ecc", "space": {"chains.count": [2, 3], "chains.col_rate": [0.2, 0.6, 1.0]}}


@pytest.fixture(autouse=True)
def _a_deadlock_ends_the_tests():
    faulthandler.dump_traceback_later(600, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


def cluster(cpus, gpus=0):
    return embedded_ray(num_cpus=cpus, num_gpus=gpus, object_store_memory=100 * 2**20)


def results(found):
    return [(trial.changes, trial.status, trial.score) for trial in found.leaderboard.trials]


def processes(found):
    return {trial.process for trial in found.leaderboard.trials}


def tensorboard_scores(folder):
    """A record of an event file is a length, a checksum, the event and a checksum."""
    [file] = folder.iterdir()
    content, scores = file.read_bytes(), []
    while content:
        [size] = struct.unpack("<Q", content[:8])
        values = Event.FromString(content[12 : 12 + size]).summary.value
        scores += [one.simple_value for one in values if one.tag == "ray/tune/score"]
        content = content[16 + size :]
    return scores


def test_two_cpus_reuse_processes_and_agree_with_the_local_engine(tmp_path, table, monkeypatch):
    local = sweep(table, tmp_path / "local", engine="local", **CHAINS)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with cluster(2):
        found = sweep(table, tmp_path / "ray", track="mlflow", **CHAINS)
    assert results(found) == results(local)
    assert len(processes(found)) <= 2
    assert os.getpid() not in processes(found)
    assert not list((tmp_path / "home").iterdir())
    tracked = sqlite3.connect(tmp_path / "ray" / "mlflow.db").execute(
        "select p.value, m.value from params p join metrics m using (run_uuid) "
        "where p.key = 'chains.col_rate' and m.key = 'score'"
    )
    expected = [(str(one["chains.col_rate"]), score) for one, _, score in results(found)]
    assert sorted(tracked) == sorted(expected)


def test_weak_trials_stop_early_on_one_gpu_and_read_one_copy(tmp_path, table, monkeypatch):
    import ray

    run_trials = tune.run_trials

    def checking(experiment, *rest):
        [features] = experiment.trainable.features.values()
        assert np.shares_memory(features.shard(0), features.shard(0))
        assert all(isinstance(shard, ray.ObjectRef) for shard in features.shards)
        assert features.shard(0)[0].tobytes() not in ray.cloudpickle.dumps(experiment.trainable)
        run_trials(experiment, *rest)

    monkeypatch.setattr(tune, "run_trials", checking)
    options = {
        "space": {"head.learning_rate": [1e-6, 2e-6, 3e-6, 1e-2, 4e-6, 5e-6]},
        "overrides": {"head.kind": "dense", "head.hidden": 16, "head.epochs": 12},
        "gpus_per_task": 1,
        "track": "tensorboard",
    }
    with cluster(2, gpus=1):
        found = sweep(table, tmp_path / "out", **options)
    best, *others = found.leaderboard.trials
    assert (best.changes, best.status) == ({"head.learning_rate": 1e-2}, "finished")
    later = [trial.state for trial in others if trial.number > best.number]
    assert {"stopped at epoch 3"} <= set(later) <= {"stopped at epoch 3", "stopped at epoch 9"}
    assert len(processes(found)) == 1  # two would have run at once on the two CPUs
    logged = tensorboard_scores(tmp_path / "out" / "tensorboard" / f"trial-{best.number + 1}")
    assert len(logged) == 12 and logged == pytest.approx([*best.curve, best.score])


def test_a_resumed_sweep_compares_with_the_earlier_trials():
    asha = tune._asha(SimpleNamespace(earlier_curves=[[0.1, 0.2, 0.5, 0.6]]))
    for name, score, decision in (("worse", 0.4, "STOP"), ("better", 0.55, "CONTINUE")):
        asha.on_trial_add(None, trial := SimpleNamespace(trial_id=name))
        assert asha.on_trial_result(None, trial, {"epoch": 3, "score": score}) == decision


def test_one_cpu_runs_every_trial_even_after_a_process_dies(tmp_path, table, monkeypatch):
    monkeypatch.setattr(tune, "RESTARTS", 0)

    class Fragile(tune._Trainable):
        def step(self):
            if self.config == {"chains.count": 3}:
                os._exit(1)
            return super().step()

    monkeypatch.setattr(tune, "_Trainable", Fragile)
    with cluster(1):
        found = sweep(table, tmp_path / "out", recipe="ecc", space={"chains.count": [2, 3, 4]})
    statuses = {changes["chains.count"]: status for changes, status, _ in results(found)}
    assert statuses == {2: "finished", 3: "failed", 4: "finished"}
    assert "process was lost" in found.leaderboard.failures[0].error
