"""Real Ray nodes on this machine, which keep to loopback."""

import logging
import os
from contextlib import contextmanager
from unittest import mock

from labelfleet.orchestrator.engines.embedded import private_settings


@contextmanager
def local_cluster(head_store_bytes=300 * 2**20, **system_config):
    """A cluster with this process attached. As in cluster.yaml, its head has no CPU."""
    with private_settings() as folder, mock.patch.dict(os.environ, RAY_TMPDIR=folder):
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            cluster.add_node(
                num_cpus=0,
                object_store_memory=head_store_bytes,
                include_dashboard=False,
                _system_config={"enable_worker_prestart": False, **system_config},
            )
            ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
