"""What the command's own Ray does to the machine."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.pipeline.made_up import tagged, write_table


def command(tmp_path, *settings):
    data = write_table(tmp_path / "a.csv", *tagged(300))
    sets = [part for setting in settings for part in ("--set", setting)]
    return [
        sys.executable,
        "-m",
        "jobs",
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
    subprocess.run(
        [*watch, *command(tmp_path, "method=binary_relevance")],
        env=os.environ | {"HOME": str(home)},
        check=True,
        capture_output=True,
    )
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert addresses and all(map(is_loopback, addresses)), addresses
    assert not list(home.iterdir())


def test_it_listens_on_loopback_and_ctrl_c_leaves_no_process(tmp_path):
    endless = command(tmp_path, "head.kind=dense", "head.epochs=1000000", "head.patience=1000000")
    with subprocess.Popen(
        endless, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=heed_ctrl_c
    ) as run:
        try:
            assert any(line.startswith("Shared preparation") for line in run.stderr)
            time.sleep(1)
            started = psutil.Process(run.pid).children(recursive=True)
            listening = set()
            for process in [psutil.Process(run.pid), *started]:
                with suppress(psutil.NoSuchProcess):
                    listening |= {
                        c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"
                    }
        finally:
            os.killpg(run.pid, signal.SIGINT)  # as a terminal does
        try:
            _, said = run.communicate(timeout=60)
        finally:
            run.terminate()
    assert listening and all(map(is_loopback, listening)), listening
    assert run.returncode == 130 and "Traceback" not in said, said
    _, left = psutil.wait_procs(started, timeout=10)
    assert len(started) > 3 and [p for p in left if p.status() != psutil.STATUS_ZOMBIE] == []
