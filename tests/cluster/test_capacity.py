import shlex
from fnmatch import fnmatch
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
    assert "--env RAY_task_oom_retries=2" in config["docker"]["run_options"]
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in shlex.split(config["head_start_ray_commands"][-1])
    assert f":{ray.__version__}-" in config["docker"]["image"]
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())
    monkeypatch.setenv(*cluster_yaml_variable())
    assert promised_worker() == Amount(worker["resources"]["CPU"], worker["resources"]["GPU"])


@pytest.fixture
def stack():
    """The resources of the CloudFormation template, with `!Ref X` read as X."""

    class Loader(yaml.SafeLoader):
        pass

    Loader.add_multi_constructor("!", lambda loader, tag, node: node.value)
    template = yaml.load((ROOT / "docs/aws-stack.yaml").read_text(), Loader)
    return {name: one["Properties"] for name, one in template["Resources"].items()}


def test_the_stack_admits_only_the_nodes_and_the_user_and_keeps_workers_from_runs(stack):
    assert [rule["CidrIp"] for rule in stack["Nodes"]["SecurityGroupIngress"]] == ["SshFrom"]
    between = stack["BetweenNodes"]
    assert (between["IpProtocol"], between["SourceSecurityGroupId"]) == ("-1", between["GroupId"])
    statements = stack["WorkerRole"]["Policies"][0]["PolicyDocument"]["Statement"]
    [writable] = [one["Resource"] for one in statements if "s3:PutObject" in one["Action"]]
    keys = ["cache/features/a.npz", "runs/a/unfinished/b.npz", "runs/a/manifest.json", "data/a.csv"]
    allowed = [any(fnmatch(f"arn:aws:s3:::${{Bucket}}/{k}", one) for one in writable) for k in keys]
    assert allowed == [True, True, False, False]


def test_ray_launches_every_node_in_the_given_group_and_opens_none_itself(s3, config, stack):
    """Ray's own bootstrap and node provider, on moto's EC2 and IAM."""
    import boto3
    from ray.autoscaler._private.aws.config import bootstrap_aws
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    aws, nodes = (
        boto3.Session(region_name=config["provider"]["region"]),
        config["available_node_types"],
    )
    config["auth"]["ssh_private_key"] = "unused"  # or Ray writes a key into the home folder
    for node in nodes.values():
        node["node_config"]["KeyName"] = "unused"
    with pytest.raises(AssertionError):
        bootstrap_aws(config)  # with the placeholder still in it

    ec2 = aws.resource("ec2")
    group = ec2.create_security_group(GroupName="nodes", Description="nodes")
    nodes["head"]["node_config"]["SecurityGroupIds"][0] = group.id
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    launched = bootstrap_aws(config)["available_node_types"]
    for name, profile in (("head", stack["HeadProfile"]), ("gpu", stack["WorkerProfile"])):
        profile = aws.resource("iam").create_instance_profile(
            InstanceProfileName=profile["InstanceProfileName"]
        )
        [made] = provider.create_node(launched[name]["node_config"], {}, 1).values()
        assert [one["GroupId"] for one in made.security_groups] == [group.id]
        assert ec2.Instance(made.id).iam_instance_profile["Arn"] == profile.arn
    assert {one.group_name for one in ec2.security_groups.all()} == {"default", "nodes"}


def cluster_yaml_variable():
    options = yaml.safe_load((ROOT / "cluster.yaml").read_text())["docker"]["run_options"]
    [setting] = [option.removeprefix("--env ") for option in options if WORKER_VARIABLE in option]
    return setting.split("=", 1)


def test_the_rayjob_describes_its_workers_and_ends_with_the_job(monkeypatch):
    job = yaml.safe_load((ROOT / "docs/rayjob.yaml").read_text())["spec"]
    [head] = job["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    [group] = job["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    for variable in head["env"]:
        monkeypatch.setenv(**variable)
    for pod in (head, *group["template"]["spec"]["containers"]):
        assert {"name": "RAY_task_oom_retries", "value": "2"} in pod["env"]
    assert job["rayClusterSpec"]["autoscalerOptions"] == {"version": "v2"}
    assert promised_worker() == Amount(limits["cpu"], limits["nvidia.com/gpu"])
    assert job["shutdownAfterJobFinishes"] and group["minReplicas"] == 0
