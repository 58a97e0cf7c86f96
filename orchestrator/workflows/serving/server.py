"""Starting and stopping the server, in this process or under Ray Serve."""

import ipaddress
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

import joblib

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.engines.selection import Engines
from labelfleet.orchestrator.features.cache import Cache
from labelfleet.orchestrator.runs.manifest import load_run
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.scoring.decisions import Rule
from labelfleet.orchestrator.workflows.decision_rule import decision_rule
from labelfleet.orchestrator.workflows.options import PredictOptions
from labelfleet.orchestrator.workflows.serving.options import TOKEN_VARIABLE, Limits, ServeOptions
from labelfleet.workers.errors import UserError

log = logging.getLogger(__name__)

# Takes the cores and the share of a GPU that the application may use.
AppBuilder = Callable[[int, float | None], Any]


def serve(
    folder: storage.Location, where: ServeOptions, options: PredictOptions, limits: Limits
) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests in flight are answered."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart"))):
        raise UserError("`serve` needs an extra: pip install 'labelfleet[serve]'")
    if options.skip_bad_images:
        raise UserError("A server answers a bad image with 422; leave out --skip-bad-images.")
    token, address = os.environ.get(TOKEN_VARIABLE, "").strip() or None, _resolved(where)
    if not token and not ipaddress.ip_address(address[4][0]).is_loopback:
        raise UserError(
            f"--host {where.host} lets other machines in. Put a secret in {TOKEN_VARIABLE}; "
            "clients send it as `Authorization: Bearer SECRET`."
        )
    run = load_run(folder)
    build = partial(build_app, run, decision_rule(run, options), options.top_k, limits, token)
    with suppress(KeyboardInterrupt):
        if where.replicas or where.address:
            run.featurizer(Cache())  # loads the backbones' weights, which then travel with the run
            _on_ray(build, address[4][0], where, limits, uses_gpu=bool(run.backbones))
        else:
            _in_this_process(build, address, where)


def build_app(
    run: StoredRun,
    rule: Rule,
    top_k: int | None,
    limits: Limits,
    token: str | None,
    cores: int,
    gpus: float | None,
) -> Any:
    from labelfleet.orchestrator.workflows.serving.app import create_app
    from labelfleet.orchestrator.workflows.serving.service import Service

    return create_app(Service(run, rule, top_k, limits, cores, gpus), token)


def _resolved(where: ServeOptions) -> Any:
    try:
        found = socket.getaddrinfo(where.host, where.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UserError(f"--host {where.host} is not an address: {error}") from None
    return min(found)  # IPv4 where a name has both kinds


def _in_this_process(build: AppBuilder, address: Any, where: ServeOptions) -> None:
    import uvicorn

    with socket.socket(*address[:3]) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address[4])
        except OSError as error:
            raise UserError(
                f"Cannot listen on {where.host}, port {where.port}: {error.strerror}. "
                "Choose another --host or --port."
            ) from None
        app = build(joblib.cpu_count(), where.gpus_per_replica)
        listener.listen()
        _announce(*listener.getsockname()[:2])
        uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])


def _on_ray(
    build: AppBuilder, host: str, where: ServeOptions, limits: Limits, uses_gpu: bool
) -> None:
    if not where.port:
        raise UserError("Under Ray Serve, --port cannot be 0.")
    with Engines(Resources("ray", where.address, where.gpus_per_replica)) as engines:
        engine, gpus = engines.engine(), where.gpus_per_replica
        if gpus is None:
            gpus = float(uses_gpu and engine.device == "cuda")
        from labelfleet.orchestrator.engines.ray_serve import deployed, wait

        with deployed(build, host, where.port, where.replicas or 1, gpus, limits.max_queue):
            _announce(host, where.port)
            wait()


def _announce(host: str, port: int) -> None:
    log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
