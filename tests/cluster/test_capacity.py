import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from labelfleet.orchestrator.engines.capacity import (
    WORKER_VARIABLE,
    Amount,
    Capacity,
    promised_worker,
)
from labelfleet.workers.errors import UserError

ROOT = Path(__file__).parents[2]
NODES = st.lists(st.builds(Amount, st.integers(0, 96), st.integers(0, 8)), max_size=5)


@settings(derandomize=True, deadline=None)
@given(NODES, st.integers(0, 200), st.sampled_from([0, 0.1, 0.25, 1 / 3, 1]))
def test_a_request_is_refused_or_fits_a_node_however_often_it_grows(nodes, tasks, gpus):
    capacity = Capacity(tuple(nodes))
    if not any(node.cpus >= 1 and node.gpus >= gpus for node in nodes):
        with pytest.raises(UserError, match=WORKER_VARIABLE):
            capacity.check(gpus)
        return
    capacity.check(gpus)
    need = capacity.need(tasks, gpus)
    for _ in range(12):
        if need is not None:
            assert any(node.cpus >= need.cpus >= 1 and node.gpus >= need.gpus for node in nodes)
            need = capacity.doubled(need)
    assert need is None


def test_tasks_share_out_the_cores_of_a_worker_that_is_yet_to_come():
    capacity = Capacity((Amount(0),), promised=Amount(8, 1))
    assert capacity.need(50, 0.25) == Amount(2, 0.25)
    assert capacity.need(1, 0.25) == Amount(8, 0.25)
    assert capacity.need(50, 0) == Amount(1)


@pytest.mark.parametrize("text", ["1", "GPU=1", "CPU=0,GPU=1", "CPU=8;GPU=1"])
def test_a_misspelt_worker_is_refused(text, monkeypatch):
    monkeypatch.setenv(WORKER_VARIABLE, text)
    with pytest.raises(UserError, match="must look like CPU=8,GPU=1"):
        promised_worker()


@pytest.fixture
def config():
    return yaml.safe_load((ROOT / "cluster.yaml").read_text())


def test_cluster_yaml_passes_rays_own_checks(config):
    import jsonschema
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(prepare_config(config))
    with pytest.raises(jsonschema.ValidationError):
        validate_config(prepare_config(config | {"max_wrokers": 1}))


def test_cluster_yaml_is_private_scales_from_zero_and_describes_its_workers(config, monkeypatch):
    import ray

    head, worker = (config["available_node_types"][name] for name in ("head", "gpu"))
    assert "InstanceMarketOptions" not in head["node_config"] and head["resources"] == {"CPU": 0}
    assert worker["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
    assert worker["min_workers"] == 0
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in shlex.split(config["head_start_ray_commands"][-1])
    assert f":{ray.__version__}-" in config["docker"]["image"]
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())
    monkeypatch.setenv(*cluster_yaml_variable())
    assert promised_worker() == Amount(worker["resources"]["CPU"], worker["resources"]["GPU"])


def cluster_yaml_variable():
    options = yaml.safe_load((ROOT / "cluster.yaml").read_text())["docker"]["run_options"]
    [setting] = [option.removeprefix("--env ") for option in options if "--env" in option]
    return setting.split("=", 1)


def test_the_rayjob_describes_its_workers_and_ends_with_the_job(monkeypatch):
    job = yaml.safe_load((ROOT / "docs/rayjob.yaml").read_text())["spec"]
    [head] = job["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    [group] = job["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    for variable in head["env"]:
        monkeypatch.setenv(**variable)
    assert promised_worker() == Amount(limits["cpu"], limits["nvidia.com/gpu"])
    assert job["shutdownAfterJobFinishes"] and group["minReplicas"] == 0
