"""What the command's own Ray does to the machine."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.pipeline.made_up import tagged, write_table

QUICK = ("method=binary_relevance",)
ENDLESS = ("head.kind=dense", "head.epochs=1000000", "head.patience=1000000")
PLAIN = ("-m", "labelfleet")
STUCK = """
import sys, time
import ray._private.node
from labelfleet.jobs.cli import main

def linger(*args, **kwargs):
    print("Stuck", file=sys.stderr, flush=True)
    time.sleep(600)

ray._private.{step} = linger
main()
"""
SLOW_TO_START = ("-c", STUCK.format(step="services.get_node"))  # waits for the raylet
SLOW_TO_STOP = ("-c", STUCK.format(step="node.Node.kill_all_processes"))


def command(tmp_path, *settings, program=PLAIN):
    data = write_table(tmp_path / "a.csv", *tagged(300))
    sets = [part for setting in settings for part in ("--set", setting)]
    return [
        sys.executable,
        *program,
        "train",
        data,
        "--out",
        tmp_path / "run",
        "--engine",
        "ray",
        *sets,
    ]


def heed_ctrl_c():
    """A shell's background job ignores it, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def is_loopback(address):
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_it_binds_and_connects_to_loopback_only_and_leaves_the_home_folder_alone(tmp_path):
    trace, home = tmp_path / "trace", tmp_path / "home"
    home.mkdir()
    watch = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect,sendto", "-o", trace]
    for _ in range(3):
        run = subprocess.run(
            [*watch, *command(tmp_path, *QUICK), "--overwrite"],
            env=os.environ | {"HOME": str(home)},
            capture_output=True,
            text=True,
        )
        addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
        assert all(map(is_loopback, addresses)), addresses
        assert not list(home.iterdir())
        # Ray ends a worker with SIGTERM and then SIGKILL. When the second comes while strace is
        # reading the first, strace gives up, and the trace lacks its end.
        if "strace: ptrace(PTRACE_LISTEN" not in run.stderr:
            break
    assert run.returncode == 0 and addresses, run.stderr


def has_agents(processes):
    with suppress(psutil.NoSuchProcess):
        return any("RuntimeEnvAgent" in " ".join(p.cmdline()[:1]) for p in processes)


def wait_until_stuck(run):
    assert any(line.startswith("Stuck") for line in run.stderr)
    deadline = time.monotonic() + 60
    while not has_agents(psutil.Process(run.pid).children(recursive=True)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def wait_until_it_trains(run):
    assert any(line.startswith("Shared preparation") for line in run.stderr)
    time.sleep(1)


def press_ctrl_c(run):
    os.killpg(run.pid, signal.SIGINT)  # as a terminal does


@pytest.mark.parametrize(
    ("program", "settings", "wait", "interrupt"),
    [
        (SLOW_TO_START, QUICK, wait_until_stuck, press_ctrl_c),
        (PLAIN, ENDLESS, wait_until_it_trains, press_ctrl_c),
        (PLAIN, ENDLESS, wait_until_it_trains, subprocess.Popen.terminate),
        (SLOW_TO_STOP, QUICK, wait_until_stuck, subprocess.Popen.terminate),
    ],
    ids=["starting", "training", "training, SIGTERM", "stopping, SIGTERM"],
)
def test_it_listens_on_loopback_and_an_interruption_leaves_nothing(
    tmp_path, program, settings, wait, interrupt
):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as temporary,  # short, for Ray's sockets
        subprocess.Popen(
            command(tmp_path, *settings, program=program),
            env=os.environ | {"TMPDIR": temporary},
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=heed_ctrl_c,
        ) as run,
    ):
        try:
            wait(run)
            started = psutil.Process(run.pid).children(recursive=True)
            listening = set()
            for process in [psutil.Process(run.pid), *started]:
                with suppress(psutil.NoSuchProcess):
                    listening |= {
                        c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"
                    }
        finally:
            interrupt(run)
        try:
            _, log = run.communicate(timeout=60)
        finally:
            run.kill()
        assert not list(Path(temporary).glob("lf*"))
    assert listening and all(map(is_loopback, listening)), listening
    assert run.returncode == 130 and log.endswith("goes on from here.\n"), log
    assert "Traceback" not in log and "SIGTERM" not in log, log
    _, left = psutil.wait_procs(started, timeout=10)
    assert len(started) > 3 and [p for p in left if p.status() != psutil.STATUS_ZOMBIE] == []
