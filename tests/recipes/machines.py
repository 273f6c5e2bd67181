"""Two machines: network namespaces that a veth pair joins, each with a daemon. They have no other route."""

import contextlib
import ctypes
import json
import os
import subprocess

from support import Daemon, eventually, python_command

CLONE_NEWNET = 0x40000000


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def _join(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "setns")


class Machine:
    def __init__(self, namespace, stack):
        self.namespace = namespace
        self._stack = stack
        ip("netns", "add", namespace)
        stack.callback(ip, "netns", "delete", namespace)

    def boot(self, address, capacity):
        ip("-n", self.namespace, "address", "add", f"{address}/24", "dev", "wire")
        for device in ("wire", "lo"):
            ip("-n", self.namespace, "link", "set", device, "up")
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.namespace}") as there:
            _join(there)
            try:
                self.daemon = self._stack.enter_context(Daemon(capacity))
            finally:
                _join(home)

    def start(self, source):
        """Runs a Python program, which is killed if it outlasts the machine."""
        # UCX would otherwise notice that both ends share a kernel, and go around the network.
        settings = {"UCX_TLS": "tcp", "NIXL_LOG_LEVEL": "ERROR", "TRANSFER_KEY": "secret"}
        process = subprocess.Popen(
            ["ip", "netns", "exec", self.namespace, *python_command(source)],
            env=os.environ | settings | {"TENSORD_SOCKET": self.daemon.socket},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def listens(self, port):
        return ip("netns", "exec", self.namespace, "ss", "--no-header", "--listening", "--tcp", f"sport = {port}") != ""

    def bytes_received(self):
        return self._wire()["stats64"]["rx"]["bytes"]

    def is_connected(self):
        return self._wire()["operstate"] == "UP"

    def _wire(self):
        return json.loads(ip("-n", self.namespace, "-json", "-stats", "link", "show", "wire"))[0]


@contextlib.contextmanager
def two_machines(capacities=("2GiB", "2GiB")):
    with contextlib.ExitStack() as stack:
        one, two = (Machine(f"tensord-test-{os.getpid()}-{number}", stack) for number in (1, 2))
        ip("-n", one.namespace, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", two.namespace)
        one.boot("192.0.2.1", capacities[0])
        two.boot("192.0.2.2", capacities[1])
        # UCX leaves out an interface that is not running yet.
        eventually(lambda: one.is_connected() and two.is_connected())
        yield one, two
