"""An ASGI application as replicas under Ray Serve, behind a proxy on the head node."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ray
from ray import serve

from labelfleet.orchestrator.engines.capacity import Amount
from labelfleet.orchestrator.engines.ray_tasks import current_capacity
from labelfleet.workers.errors import UserError

NAME = "labelfleet"
DRAINING_SECONDS = 60
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class Replica:
    def __init__(self, builder: list[Any], cores: int, gpus: float) -> None:
        _keep_to_the_nodes_address()
        self.application = ray.get(builder[0])(cores, gpus)

    def __serve_build_asgi_app__(self) -> Any:
        return self.application


@contextmanager
def deployed(
    build: Callable[[int, float], Any], host: str, port: int, replicas: int, gpus: float, queue: int
) -> Iterator[None]:
    """Each replica serves `build(cores, gpus)`, and holds `queue` requests; as many more wait."""
    capacity, least = current_capacity(), Amount(1, gpus)
    if capacity.slots(least) < replicas and not capacity.promised:
        raise UserError(
            f"The cluster has room for {capacity.slots(least)} replicas of {least}; "
            "lower --replicas or --gpus-per-replica."
        )
    # A Serve that is running keeps its own address, which may be open to other machines.
    if _is_running():
        raise UserError("Ray Serve already runs on this cluster. End it with `serve shutdown`.")
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    cores = int(capacity.need(replicas, gpus).cpus)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name=NAME,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cores, "num_gpus": gpus},
        max_ongoing_requests=queue,
        max_queued_requests=queue,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=DRAINING_SECONDS,
        logging_config=_QUIET,
    )
    builder = [ray.put(build)]  # in a list, so that the model stays out of Serve's own records
    try:
        serve.start("HeadOnly", {"host": host, "port": port}, logging_config=_QUIET)
        serve.run(deployment.bind(builder, cores, gpus), name=NAME)
    except (RuntimeError, ValueError) as error:
        application = serve.status().applications.get(NAME)
        cause = application.deployments[NAME].message if application else error
        _shut_down()
        raise ChildProcessError(f"Ray Serve did not start on {host}:{port}: {cause}") from error
    except KeyboardInterrupt:
        _shut_down()
        raise
    try:
        yield
    finally:
        serve.delete(NAME)  # waits for the requests in flight, while the proxy still runs
        _shut_down()


def wait() -> None:
    """Until an interruption. Serve replaces lost replicas by itself."""
    while True:
        time.sleep(1)


def _keep_to_the_nodes_address() -> None:
    """A replica would open a port on every interface, even in a Ray that keeps to loopback."""
    from ray._common.network_utils import build_address
    from ray.serve._private import replica

    add_port, own = (
        replica.add_port_to_grpc_server,
        build_address(ray.util.get_node_ip_address(), 0),
    )
    mock.patch.object(replica, "add_port_to_grpc_server", lambda to, _: add_port(to, own)).start()


def _shut_down() -> None:
    from ray._private import worker

    # Serve's controller ends by killing itself, which Ray would report as a failure.
    with mock.patch.object(worker, "print_worker_logs", lambda *_, **__: None):
        serve.shutdown()
        time.sleep(0.2)


def _is_running() -> bool:
    actors = ray.util.list_named_actors(all_namespaces=True)
    return any(actor["namespace"] == "serve" for actor in actors)
