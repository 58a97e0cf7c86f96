"""Several real nodes, which come and go."""

import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import psutil
import pytest
import ray
from sklearn.metrics import roc_auc_score

from labelfleet import train
from labelfleet.orchestrator.engines import ray_tasks
from labelfleet.orchestrator.engines.on_ray import RayEngine
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.engines.selection import Engines
from labelfleet.orchestrator.features.images import backbones as featurizer
from labelfleet.orchestrator.workflows import prediction
from labelfleet.workers.errors import UserError
from labelfleet.workers.runtime import has_cuda
from tests.cluster.clusters import local_cluster
from tests.cluster.conftest import wait_until
from tests.cluster.tasks import (
    allocate,
    die,
    large_with_node,
    linger,
    reserved,
    slow_first,
    stall_unless_alone,
    summed,
    trapped,
    trapped_at,
)
from tests.cluster.test_capacity import cluster_yaml_variable
from tests.pipeline.made_up import as_tags, fit, sharded

STORE_BYTES = 80 * 2**20


@pytest.fixture(scope="module")
def head():
    with local_cluster(STORE_BYTES, health_check_period_ms=500) as cluster:
        yield cluster


@pytest.fixture
def cluster(head, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "labelfleet")
    monkeypatch.setattr(logging.getLogger("labelfleet"), "propagate", True)
    return head


def remove(cluster, *nodes):
    """As a cloud takes a spot node back: every process at once, with no warning."""
    for node in nodes:
        workers = psutil.Process(node.all_processes["raylet"][0].process.pid).children(True)
        cluster.remove_node(node, allow_graceful=False)
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
    gone = {node.node_id for node in nodes}
    wait_until(lambda: not any(n["Alive"] and n["NodeID"] in gone for n in ray.nodes()))


@pytest.fixture
def empty(cluster):
    remove(cluster, *cluster.worker_nodes)
    return cluster


@pytest.fixture
def two_nodes(cluster):
    remove(cluster, *(n for n in cluster.worker_nodes if "plain" not in n._ray_params.labels))
    while len(cluster.worker_nodes) < 2:
        add_plain_node(cluster)
    return cluster


def add_plain_node(cluster):
    cluster.add_node(object_store_memory=STORE_BYTES, labels={"plain": "yes"})


def test_a_request_that_no_node_can_meet_is_an_error(empty):
    with pytest.raises(UserError, match="No node of the cluster has the 1 CPU of one task"):
        RayEngine()
    with pytest.raises(UserError, match="no node of the cluster has one"):
        RayEngine(0.5)


def test_without_flags_tasks_wait_for_the_gpu_node_of_cluster_yaml(empty, monkeypatch, caplog):
    monkeypatch.setenv(*cluster_yaml_variable())
    monkeypatch.setattr(ray_tasks, "SECONDS_BEFORE_NOTICE", 1)
    with Engines(Resources()) as engines, ThreadPoolExecutor() as pool:
        engine = engines.engine()
        assert engine.device == "cuda"
        results = pool.submit(list, engine.map_in_order(reserved, [()], 1, gpu=True))
        wait_until(lambda: "still waiting for a node with 8 CPU and 0.25 GPU" in caplog.text)
        assert not results.done()
        empty.add_node(num_cpus=8, num_gpus=1)
        assert results.result() == [{"CPU": 8, "GPU": 0.25}]
        assert list(engine.map_in_order(reserved, [()], 1, gpu=False)) == [{"CPU": 8}]


def test_a_task_that_was_given_a_gpu_and_finds_none_fails(empty, monkeypatch):
    monkeypatch.delenv(ray_tasks.SIMULATED_GPUS, raising=False)
    if has_cuda():
        pytest.skip("this machine has a GPU")
    empty.add_node(num_gpus=1)
    with pytest.raises(UserError, match=r"offers a GPU, but torch finds none.*Container Toolkit"):
        list(RayEngine().map(reserved, [()], 1, gpu=True))


def test_a_task_that_rays_memory_monitor_kills_is_not_retried_for_ever(empty, monkeypatch):
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.001")
    empty.add_node()
    with pytest.raises(UserError, match="memory"):
        list(RayEngine().map(linger, [()], 1, False))


def test_a_task_short_of_memory_gets_more_of_its_node_and_then_an_error(empty, tmp_path):
    empty.add_node(num_cpus=2)
    engine, log = RayEngine(), tmp_path / "log"
    assert len(list(engine.map(allocate, [(2, log)] * 2, 2, False))) == 2
    assert sorted(log.read_text().split()) == ["1", "1", "2", "2"]
    with pytest.raises(UserError, match="out of memory with a node to itself"):
        list(engine.map(allocate, [(3, log)] * 2, 2, False))
    assert len(log.read_text().split()) <= 8


def test_a_task_sized_for_a_lost_node_moves_to_a_smaller_one(cluster, tmp_path):
    large = [node for node in cluster.worker_nodes if node._ray_params.num_cpus > 1]
    large = large or [cluster.add_node(num_cpus=2)]
    add_plain_node(cluster)
    results = RayEngine().map_in_order(stall_unless_alone, [(tmp_path / "started",)], 1, False)
    with ThreadPoolExecutor() as pool:
        cpus = pool.submit(list, results)
        wait_until((tmp_path / "started").exists)
        remove(cluster, *large)
        assert cpus.result() == [1]


def test_a_task_that_always_dies_is_given_up(two_nodes, tmp_path):
    with pytest.raises(UserError, match="died 4 times"):
        list(RayEngine().map(die, [(tmp_path / "log",)], 1, False))
    assert len((tmp_path / "log").read_text().split()) == 4


def test_results_do_not_pile_up_behind_a_slow_task(two_nodes):
    asked = []
    calls = ((asked.append(index) or index,) for index in range(40))
    results = RayEngine().map_in_order(slow_first, calls, 40, False)
    assert next(results) == 0 and len(asked) <= 4
    assert list(results) == list(range(1, 40))


def strike(cluster, traps, work, tmp_path):
    """Run `work`, and kill the worker or the node of each task that falls into a trap."""
    with ThreadPoolExecutor() as pool:
        result = pool.submit(work)
        try:
            for trap in traps:  # only the main thread can add nodes
                wait_until(lambda t=trap: result.done() or (t.exists() and t.read_text()))
                assert not result.done(), result.result()
                pid, node = trap.read_text().split()
                if trap.name.endswith("worker"):
                    os.kill(int(pid), signal.SIGKILL)
                else:
                    remove(cluster, *(n for n in cluster.worker_nodes if n.node_id == node))
                    add_plain_node(cluster)
        finally:
            (tmp_path / "pardon").touch()
    return result.result()


def set_traps(monkeypatch, traps):
    """`traps` has a file for some (name of a task, number of its call)."""
    for name in ("map", "keep"):

        def trapping(self, function, calls, count, gpu, plain=getattr(RayEngine, name)):  # noqa: B008
            armed = ((function, traps.get((function.__name__, i)), *c) for i, c in enumerate(calls))
            return plain(self, trapped, armed, count, gpu)

        monkeypatch.setattr(RayEngine, name, trapping)


def test_lost_workers_and_nodes_change_no_prediction(
    two_nodes, pictures, tiny, tmp_path, monkeypatch, caplog
):
    monkeypatch.setitem(featurizer.SHARD_PIXELS, "cpu", 15 * 32**2)
    monkeypatch.setattr(prediction, "ROWS_A_SLOT", 10)
    settings = tiny | {"head.kind": "dense", "head.epochs": 3, "clusters.count": 5}

    def scores(name, **places):
        places["cache"] = tmp_path / f"{name}-cache"
        run = train(pictures, tmp_path / name, overrides=settings, **places)
        return run.predict_proba(pictures.parent / "test", **places)

    with monkeypatch.context() as one_thread:
        one_thread.setenv("LOKY_MAX_CPU_COUNT", "1")
        calm = scores("calm", engine="local")
    streaming = tmp_path / "stream-node"
    traps = {("fit_units", 2): tmp_path / "fit-worker", ("fit_units", 3): tmp_path / "fit-node"}
    plain_stream = RayEngine.stream

    def stream_with_trap(self, load, model, weights, items, gpu):
        trapping = partial(trapped_at, model, streaming, items[len(items) // 2].digests)
        return plain_stream(self, load, trapping, weights, items, gpu)

    monkeypatch.setattr(RayEngine, "stream", stream_with_trap)
    set_traps(monkeypatch, traps)
    disturbed = strike(two_nodes, [streaming, *traps.values()], lambda: scores("struck"), tmp_path)
    assert "A worker died" in caplog.text and "A node was lost" in caplog.text
    np.testing.assert_array_equal(disturbed, calm)


def test_a_kept_result_is_made_again_when_its_node_is_lost(two_nodes):
    engine = RayEngine()
    handles = list(engine.keep(large_with_node, [(n,) for n in range(4)], 4, False))
    first = [node for _, node in engine.map_in_order(summed, [(h,) for h in handles], 4, False)]
    remove(two_nodes, *two_nodes.worker_nodes)
    add_plain_node(two_nodes)
    sums, nodes = zip(*engine.map_in_order(summed, [(h,) for h in handles], 4, False), strict=True)
    assert sums == (0, 2**18, 2**19, 3 * 2**18) and not set(nodes) & set(first)


def test_features_twice_the_size_of_every_object_store_train_the_papers_head(two_nodes):
    random = np.random.default_rng(0)
    maps = np.tile(random.random((100, 25, 25, 64), np.float32).astype(np.float16), (24, 1, 1, 1))
    y = random.random((len(maps), 2)) < 0.4
    maps[y[:, 0], :, :, :8] += 1
    maps[y[:, 1], :, :, -8:] += 1
    features = sharded(maps[:2200])
    assert maps[:2200].nbytes > 2 * STORE_BYTES
    settings = {"head.kind": "conv", "head.epochs": 1, "head.batch_size": 64}
    model = fit(features, as_tags(y[:2200]), settings | {"validation.refit": False}, RayEngine())
    assert roc_auc_score(y[2200:], model.scores(maps[2200:])) > 0.95
