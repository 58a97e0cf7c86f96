"""`ray job submit` and `--address` against a head that `ray start` runs."""

import csv
import io
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

from labelfleet import load
from labelfleet.orchestrator import storage
from labelfleet.orchestrator.engines.embedded import private_environment
from tests.cluster.conftest import free_port, is_listening, upload, wait_until
from tests.pipeline.made_up import tagged, write_table

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(sys.executable).parent


class Head:
    def __init__(self, folder):
        self.port, self.dashboard = free_port(), free_port()
        # Ray asks cloud metadata addresses where it runs, unless the home folder has this file.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        own = {
            "HOME": str(folder),
            "RAY_TMPDIR": str(folder),
            "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # Even with statistics off, it sends one report that says so.
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{self.dashboard}/nowhere",
        }
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "LABELF"))}
        self.environment = inherited | private_environment() | own
        # A copy, so that the jobs can be told from the installed package, and hold still.
        self.project = folder / "project"
        for package in ("labelfleet", "jobs", "orchestrator", "workers"):
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / package, self.project / package, ignore=ignore, symlinks=True)

    def start_command(self):
        ports = {"port": self.port, "dashboard-port": self.dashboard}
        ports |= {"dashboard-agent-listen-port": free_port(), "ray-client-server-port": free_port()}
        ports |= {"min-worker-port": 0, "max-worker-port": 0}
        sizes = ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={200 * 2**20}"]
        start = [PROGRAMS / "ray", "start", "--head", "--block", "--disable-usage-stats"]
        return [*start, *sizes, *(f"--{name}={port}" for name, port in ports.items())]

    def run(self, *command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, cwd=self.project, env=self.environment, timeout=600, **pipes)

    def submit(self, *command):
        submit = [PROGRAMS / "ray", "job", "submit", f"--address=http://127.0.0.1:{self.dashboard}"]
        return self.run(*submit, "--working-dir", ".", "--", *command)

    def job(self, *arguments):
        done = self.submit("python", "-m", "labelfleet", *arguments)
        assert done.returncode == 0, done.stdout
        return done.stdout


@pytest.fixture(scope="module")
def head(s3):
    with tempfile.TemporaryDirectory(prefix="lf", dir="/tmp") as folder:  # short, for its sockets
        head = Head(Path(folder))
        node = psutil.Popen(
            head.start_command(), env=head.environment, cwd=folder, stdout=subprocess.DEVNULL
        )
        try:
            started = Path(folder, "ray", "ray_current_cluster")
            wait_until(lambda: node.poll() is not None or started.exists())
            assert node.poll() is None and is_listening(head.dashboard)
            yield head
        finally:
            children = node.children(recursive=True)
            node.terminate()
            for process in psutil.wait_procs([node, *children], timeout=10)[1]:
                process.kill()


def test_jobs_train_and_predict_from_a_bucket_to_a_bucket(head, bucket, pictures, tiny):
    upload(pictures.parent / "test", f"{bucket}/test")
    storage.write_bytes(f"{bucket}/a.csv", (pictures.parent / "test.csv").read_bytes())
    sets = [f"--set={key}={value}" for key, value in tiny.items()]
    log = head.job("train", f"{bucket}/a.csv", "--out", f"{bucket}/run", *sets)
    assert "on the ray engine" in log
    head.job(
        *("predict", f"{bucket}/run", f"{bucket}/test"),
        *("--out", f"{bucket}/labels.csv", "--cache", f"{bucket}/cache", "--top-k", "2"),
    )
    rows = list(csv.DictReader(io.StringIO(storage.read_bytes(f"{bucket}/labels.csv").decode())))
    here = load(f"{bucket}/run").predict(pictures.parent / "test", top_k=2, engine="local")
    assert [row["labels"].split(";") for row in rows] == here.labels


def test_a_job_sweeps_a_table_of_its_working_directory(head, bucket):
    write_table(head.project / "table.csv", *tagged(120, labels=3))
    (head.project / "space.yaml").write_text("base.params.C: [0.1, 1.0]")
    log = head.job(
        *("sweep", "table.csv", "--out", f"{bucket}/sweep"),
        *("--space", "space.yaml", "--set", "method=binary_relevance"),
    )
    assert "Trials: 2 on Ray Tune" in log
    assert load(f"{bucket}/sweep/best").metrics["auroc"] > 0.8


def test_a_job_refuses_an_output_that_ray_would_delete(head):
    done = head.submit("python", "-m", "labelfleet", "train", "absent.csv", "--out", "runs/first")
    assert done.returncode and "runs/first lies in this Ray job's working directory" in done.stdout


NOVELTY = """
import os

def where(crashed, device):
    if not os.path.exists(crashed):
        os.mkdir(crashed)
        os._exit(1)
    return __file__
"""
DRIVER = """
import os, sys
from labelfleet.orchestrator.engines.selection import Engines, Resources
from labelfleet.workers.novelty import where

with Engines(Resources(address=sys.argv[1])) as engines:
    engine = engines.engine()
    os.rename(os.getcwd(), "../hidden")  # as it is from a node with another disk
    print(*engine.map_in_order(where, [(sys.argv[2],)], 1, False))
"""


def test_a_driver_outside_a_job_sends_its_code_and_keeps_stdout_clean(head, tmp_path):
    own = shutil.copytree(head.project, tmp_path / "own", symlinks=True)
    (own / "workers/novelty.py").write_text(NOVELTY)
    command = [sys.executable, "-c", DRIVER, f"127.0.0.1:{head.port}", tmp_path / "crashed"]
    done = subprocess.run(
        command, cwd=own, env=head.environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    [line] = done.stdout.splitlines()
    assert "/py_modules_files/" in line and "(raylet)" in done.stderr


def test_the_jobs_api_wants_the_token(head):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"http://127.0.0.1:{head.dashboard}/api/jobs/")
