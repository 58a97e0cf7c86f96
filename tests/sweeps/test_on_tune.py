"""Sweeps on a real Ray. Its GPUs are only declared, which is enough to test the scheduling."""

import faulthandler
import os

import numpy as np
import pytest

from labelfleet import sweep
from labelfleet.orchestrator.engines.embedded import embedded_ray
from labelfleet.orchestrator.workflows.sweeps import on_tune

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


def test_two_cpus_reuse_processes_and_agree_with_the_local_engine(tmp_path, table, monkeypatch):
    local = sweep(table, tmp_path / "local", engine="local", **CHAINS)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with cluster(2):
        found = sweep(table, tmp_path / "ray", **CHAINS)
    assert results(found) == results(local)
    assert len(processes(found)) <= 2
    assert os.getpid() not in processes(found)
    assert not list((tmp_path / "home").iterdir())


def test_trials_take_turns_on_one_gpu_and_read_one_copy(tmp_path, table, monkeypatch):
    import ray

    run_on_tune = on_tune.run_on_tune

    def checking(study, bench, *rest):
        [features] = bench.features.values()
        assert np.shares_memory(features.shard(0), features.shard(0))
        assert all(isinstance(shard, ray.ObjectRef) for shard in features.shards)
        assert features.shard(0)[0].tobytes() not in ray.cloudpickle.dumps(bench)
        run_on_tune(study, bench, *rest)

    monkeypatch.setattr(on_tune, "run_on_tune", checking)
    space = {"head.learning_rate": [1e-6, 2e-6, 3e-6, 1e-2, 4e-6, 5e-6]}
    overrides = {"head.kind": "dense", "head.hidden": 16, "head.epochs": 12}
    with cluster(2, gpus=1):
        found = sweep(table, tmp_path / "out", space=space, overrides=overrides, gpus_per_task=1)
    assert found.leaderboard.trials[0].changes == {"head.learning_rate": 1e-2}
    assert {status for _, status, _ in results(found)} == {"finished", "stopped"}
    assert len(processes(found)) == 1  # two would have run at once on the two CPUs


def test_one_cpu_runs_every_trial_even_after_a_process_dies(tmp_path, table, monkeypatch):
    monkeypatch.setattr(on_tune, "RESTARTS", 0)

    class Fragile(on_tune._Trainable):
        def step(self):
            if self.config["order"].recipe.chains.count == 3:
                os._exit(1)
            return super().step()

    monkeypatch.setattr(on_tune, "_Trainable", Fragile)
    with cluster(1):
        found = sweep(table, tmp_path / "out", recipe="ecc", space={"chains.count": [2, 3, 4]})
    statuses = {changes["chains.count"]: status for changes, status, _ in results(found)}
    assert statuses == {2: "finished", 3: "failed", 4: "finished"}
    assert "process was lost" in found.leaderboard.failures[0].error
