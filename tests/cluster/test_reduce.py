"""The kernel head's preparation on real nodes."""

import numpy as np
import pytest

from labelfleet.orchestrator.engines.on_ray import RayEngine
from labelfleet.orchestrator.pipeline import dispatch
from labelfleet.orchestrator.runs.model_files import ModelFiles
from labelfleet.workers.heads.kernel import KernelHead, preparation
from tests.cluster.clusters import local_cluster
from tests.cluster.test_nodes import add_plain_node, set_traps, strike
from tests.pipeline.made_up import as_tags, fit, sharded, tagged


def test_a_node_lost_in_the_reduce_changes_no_score_and_the_preparation_resumes(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(preparation, "FEWEST_MACHINE_ROWS", 100)
    monkeypatch.setattr(preparation, "MOST_TASK_ROWS", 300)
    monkeypatch.setattr(dispatch, "STORED_AFTER_SECONDS", 0)
    x, y = tagged(1200)
    # With so many landmarks the sums are too large to be sent inline, and so lie on the nodes.
    settings = {"head.kind": "kernel", "head.landmarks": 256, "clusters.count": 2}

    def scores(engine, folder=None):
        store = folder and ModelFiles(str(folder))
        return fit(sharded(x, 20_000), as_tags(y), settings, engine, store=store).scores(x)

    with local_cluster(health_check_period_ms=500) as cluster:
        add_plain_node(cluster)
        add_plain_node(cluster)
        calm = scores(RayEngine())
        trap, run = tmp_path / "reduce-node", tmp_path / "run"
        set_traps(monkeypatch, {("factorize_sums", 0): trap})
        struck = strike(cluster, [trap], lambda: scores(RayEngine(), run), tmp_path)
        for file in run.glob("*/*.safetensors"):
            file.unlink()
        with monkeypatch.context() as patch:
            patch.setattr(KernelHead, "prepare_in_tasks", None)
            resumed = scores(RayEngine(), run)
    np.testing.assert_array_equal(struck, calm)
    np.testing.assert_array_equal(resumed, calm)
    assert scores(None) == pytest.approx(calm, abs=1e-3)
