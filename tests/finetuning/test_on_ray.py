"""The command, with two workers of Ray Train, one of which is killed."""

import contextlib
import ipaddress
import json
import os
import subprocess
import sys

import psutil
import pytest

from labelfleet import finetune

# bfloat16 keeps 8 bits, so there the order of a sum over workers shows in the third digit.
OPTIONS = {"epochs": 12, "learning_rate": 0.001, "precision": "float32"}


def listeners(processes):
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    return {ipaddress.ip_address(address.removeprefix("::ffff:")) for address in found}


def train_workers(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if "ray::RayTrainWorker" in " ".join(process.cmdline()):
                yield process


@pytest.fixture(scope="module")
def killed(pictures, small, tmp_path_factory):
    if psutil.cpu_count() < 2:
        pytest.skip("two workers need two cores")
    folder = tmp_path_factory.mktemp("killed")
    (home := folder / "home").mkdir()
    options = small | OPTIONS | {"engine": "ray", "workers": 2, "cache": folder / "cache"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [
        sys.executable,
        "-m",
        "labelfleet",
        "finetune",
        pictures,
        "--out",
        folder / "net",
        *flags,
    ]
    environment = {k: v for k, v in os.environ.items() if k != "RAY_ADDRESS"} | {"HOME": str(home)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    log, addresses = "", None
    with subprocess.Popen([*command, "--json"], env=environment, **pipes) as driver:
        for line in driver.stderr:
            log += line
            if line.startswith("Epoch 1:"):
                family = psutil.Process(driver.pid).children(recursive=True)
                list(train_workers(family))[-1].suspend()  # so that the run cannot finish first
                addresses = listeners([psutil.Process(driver.pid), *family])
                list(train_workers(family))[-1].kill()
        output = driver.stdout.read()
    assert driver.returncode == 0, log
    return {"summary": json.loads(output), "log": log, "addresses": addresses, "home": home}


def test_the_run_resumes_after_a_worker_dies(killed):
    first, second = killed["summary"]["started_after_epochs"]
    assert first == 0 < second < OPTIONS["epochs"]
    assert f"A worker died; resuming after epoch {second}." in killed["log"]
    assert "Traceback" not in killed["log"]


def test_two_workers_end_with_identical_weights(killed):
    first, second = killed["summary"]["worker_digests"]
    assert first == second


def test_two_workers_learn_what_one_does(killed, pictures, small, tmp_path):
    alone = finetune(pictures, tmp_path / "net", **small | OPTIONS)
    for loss in ("training_loss", "validation_loss"):
        expected = [epoch[loss] for epoch in alone["history"]]
        found = [epoch[loss] for epoch in killed["summary"]["history"]]
        assert found == pytest.approx(expected, rel=2e-3)


def test_it_listens_on_loopback_and_leaves_the_home_folder_alone(killed):
    assert killed["addresses"] and all(address.is_loopback for address in killed["addresses"])
    assert not list(killed["home"].iterdir())
