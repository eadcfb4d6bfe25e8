"""A real Ray cluster on loopback, whose nodes are processes."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path
from unittest import mock

from pipeline.execution.loopback import RAY_RESOURCES, quiet_home, stay_on_loopback
from tests.support.faults import faulty_decoder

NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
# A node that refuses connections is known to be lost within a second, and not twenty.
HEALTH = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "200"}


class LoopbackCluster:
    def __init__(self, home):
        from ray.cluster_utils import Cluster

        self.home = home
        self.cluster = Cluster(shutdown_at_exit=False)

    @property
    def address(self):
        return self.cluster.address

    def add_node(self, **options):
        cache = os.getenv("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        # With its own RAY_TMPDIR, nobody's `--address auto` finds this cluster.
        variables = {
            "HOME": self.home,
            "RAY_TMPDIR": self.home,
            "HF_HOME": cache,
            **HEALTH,
            **faulty_decoder(),
        }
        with mock.patch.dict(os.environ, {**variables, **options.pop("env", {})}):
            resources = {**RAY_RESOURCES, **options.pop("resources", {})}
            return self.cluster.add_node(**NODE, resources=resources, **options)

    def remove_node(self, node):
        self.cluster.remove_node(node, allow_graceful=False)


@contextlib.contextmanager
def ray_cluster(**head):
    stay_on_loopback()
    # Drivers are other processes with another HOME, so the token cannot be a file there.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(16))
    with tempfile.TemporaryDirectory(prefix="ray-home-") as home:
        cluster = LoopbackCluster(quiet_home(Path(home)))
        try:
            cluster.add_node(**{"include_dashboard": False, **head})
            yield cluster
        finally:
            cluster.cluster.shutdown()
