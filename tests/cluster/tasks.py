"""Tasks for the tests. A new worker imports this file, so it stays light."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import ray


def reserved(*, device):
    return ray.get_runtime_context().get_assigned_resources()


def allocate(least_cpus, log, *, device):
    cpus = reserved(device=device)["CPU"]
    with open(log, "a") as file:
        print(int(cpus), file=file)
    return np.zeros(2**62 if cpus < least_cpus else 1, np.uint8)


def die(log, *, device):
    with open(log, "a") as file:
        print("attempt", file=file)
    os.kill(os.getpid(), signal.SIGKILL)


def stall_unless_alone(started, *, device):
    if (cpus := reserved(device=device)["CPU"]) > 1:
        started.touch()
        time.sleep(600)
    return cpus


def slow_first(index, *, device):
    time.sleep(2 if index == 0 else 0)
    return index


def trapped(function, trap, *arguments, device):
    """The first attempt of a trapped task says where it runs, and waits for its fate."""
    if trap and not Path(trap).exists():
        Path(trap).write_text(f"{os.getpid()} {ray.get_runtime_context().get_node_id()}")
        while not Path(trap).with_name("pardon").exists():
            time.sleep(0.1)
    return function(*arguments, device=device)


def linger(*, device):
    time.sleep(600)


def trapped_at(model, trap, digests, weights, decoded, *, device):
    return trapped(model, decoded[0] == digests and trap, weights, decoded, device=device)


def large_with_node(value, *, device):
    return np.full(2**18, value), ray.get_runtime_context().get_node_id()


def summed(kept, *, device):
    return int(kept[0].sum()), kept[1]
