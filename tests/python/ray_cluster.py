"""A real Ray cluster on loopback, with a daemon for each node. Import it before Ray, which reads settings once."""

import contextlib
import fcntl
import os
import secrets
import socket
import struct
import sys
import tempfile
from pathlib import Path
from unittest import mock

from support import Daemon

import tensord

assert "ray" not in sys.modules
os.environ.update(
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN=secrets.token_hex(32),
    RAY_USAGE_STATS_ENABLED="0",
    # With statistics off, a cluster still tells Ray's server that they are off.
    RAY_USAGE_STATS_REPORT_URL="",
    # On Linux too. Otherwise Ray replaces 127.0.0.1 with the address that routes to a public name server.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    # On a busy machine, Serve would kill its proxy for starting slowly.
    RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S="120",
    RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S="120",
)
os.environ.pop("RAY_ADDRESS", None)

import ray  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy  # noqa: E402

assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER

OBJECT_STORE_BYTES = 80 << 20
POOL_BYTES = 512 << 20
_SYSTEM_CONFIG = {
    # By default Ray frees in batches, which would hide how many chunks are still referred to.
    "free_objects_period_milliseconds": 0,
    # So that a value which did not fit the object store would fail, rather than go by way of the disk.
    "automatic_object_spilling_enabled": False,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
    "idle_worker_killing_time_threshold_ms": 600_000,
}


def _raise_loopback():
    """It is down in a new network namespace."""
    get_flags, set_flags, up, request = 0x8913, 0x8914, 1, struct.Struct("16sH22x")
    with socket.socket() as any_socket:
        _, flags = request.unpack(fcntl.ioctl(any_socket, get_flags, request.pack(b"lo", 0)))
        if not flags & up:
            fcntl.ioctl(any_socket, set_flags, request.pack(b"lo", flags | up))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def _start_raylet(node, *arguments, start=ray._private.node.Node.start_raylet, **options):
    """A node aborts unless its agents announce their ports within 15 s, so this announces them. -1 is none."""
    port = node._ray_params.runtime_env_agent_port = free_port()
    ray._raylet.persist_port(node.get_session_dir_path(), node.node_id, ray._raylet.RUNTIME_ENV_AGENT_PORT_NAME, port)
    for unused in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
        name = getattr(ray._raylet, f"{unused}_PORT_NAME")
        ray._raylet.persist_port(node.get_session_dir_path(), node.node_id, name, -1)
    return start(node, *arguments, **options)


class Node:
    def __init__(self, cluster, daemon, **options):
        self._cluster = cluster
        self.socket = daemon.socket
        self.client = tensord.connect(daemon.socket)
        with mock.patch.dict(os.environ, TENSORD_SOCKET=daemon.socket):
            self._node = cluster.add_node(
                node_ip_address="127.0.0.1",
                object_store_memory=OBJECT_STORE_BYTES,
                resources={"TPU": 0},  # A TPU that Ray finds makes it ask Google's metadata address.
                include_log_monitor=False,
                **options,
            )
        self.id = self._node.node_id

    def remote(self, function_or_class):
        here = NodeAffinitySchedulingStrategy(self.id, soft=False)
        return ray.remote(num_cpus=0, scheduling_strategy=here)(function_or_class)

    def kill(self):
        self._cluster.remove_node(self._node, allow_graceful=False)


@contextlib.contextmanager
def running():
    """Yields three nodes. This process is on the first, and only the second has a CPU for actors."""
    _raise_loopback()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-"))
        # Without this file in its home, Ray asks the clouds' metadata addresses where it runs, even with usage
        # statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
        daemons = [stack.enter_context(Daemon(f"{POOL_BYTES >> 20}MiB")) for _ in range(3)]
        environment = {"HOME": folder, "RAY_TMPDIR": folder, "TENSORD_SOCKET": daemons[0].socket}
        stack.enter_context(mock.patch.dict(os.environ, environment))
        # The dashboard's process starts even when it is not included. It is slow, and only it reports usage.
        stack.enter_context(mock.patch.object(ray._private.node.Node, "start_api_server"))
        # Each node's agent as in a minimal install. It starts much sooner.
        stack.enter_context(mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()))
        stack.enter_context(mock.patch.object(ray._private.node.Node, "start_raylet", _start_raylet))
        cluster = Cluster(enable_token_auth=True)
        stack.callback(cluster.shutdown)
        head = {"include_dashboard": False, "no_monitor": True, "_system_config": _SYSTEM_CONFIG}
        nodes = [
            Node(cluster, daemons[0], num_cpus=0, **head),
            Node(cluster, daemons[1], num_cpus=1),
            Node(cluster, daemons[2], num_cpus=0),
        ]
        os.environ["RAY_ADDRESS"] = cluster.address
        ray.init(_node_ip_address="127.0.0.1", log_to_driver=False)
        stack.callback(ray.shutdown)
        assert ray.get_runtime_context().get_node_id() == nodes[0].id
        yield nodes
