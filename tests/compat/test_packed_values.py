"""A packed value is an ordinary bundle, so a release's daemon keeps it and a release's clients pass it on."""

import collections
import os
import subprocess
import textwrap

import numpy as np
from pack_support import described
from support import PATIENCE

import tensord

REQUEST = {"id": "r1", "sizes": (2, None), "image": np.arange(150_000), "when": np.zeros(3, "M8[s]")}


def test_packed_values_pass_through_a_daemon_and_a_client_that_do_not_know_them(service, release):
    forward = """
        import sys, tensord
        assert tensord.__file__.startswith(sys.argv[2])
        client = tensord.connect(sys.argv[1])
        sender = client.sender("back")
        for name in ("plain", "pickled"):
            sender.send(client.get(name))
    """
    with tensord.connect(service.socket) as client:
        client.put("plain", tensord.pack(REQUEST))
        client.put("pickled", tensord.pack(collections.OrderedDict(REQUEST), allow_pickle=True))
        receiver = client.receiver("back")
        command = [release.python, "-c", textwrap.dedent(forward), service.socket, release.package]
        environment = {**os.environ, "PYTHONPATH": release.package.parent}
        subprocess.run(command, env=environment, check=True, timeout=PATIENCE)
        plain = tensord.unpack(receiver.recv(PATIENCE).value)
        pickled = tensord.unpack(receiver.recv(PATIENCE).value, allow_pickle=True)
    assert type(pickled) is collections.OrderedDict
    assert described(plain) == described(dict(pickled)) == described(REQUEST)
