"""A client for tests/compat/peer.py to drive, which describes the commands. It uses only the first release's API."""

import os
import sys

import numpy as np

import tensord

PATIENCE = 60


def digest(tensor):
    words = tensor.numpy().astype("uint64")
    return int((words * np.arange(1, words.size + 1, dtype="uint64")).sum())


def meta_for(seed):
    return {"seed": seed} if int(seed) % 2 else {}


class Peer:
    def __init__(self, socket):
        self.client = tensord.connect(socket)
        self.last = self.held = self.message = self.tx = self.rx = None

    def value(self, seed, count):
        tensor = self.client.empty(int(count), "int64")
        tensor.numpy()[:] = int(seed) * 1_000_003 + np.arange(int(count))
        return {"all": tensor, "back": tensor[::-2]} if int(seed) % 2 else tensor

    def describe(self, value, meta):
        tensors = [value] if isinstance(value, tensord.Tensor) else [value["all"], value["back"]]
        return " ".join(map(str, [value.revision, meta.get("seed", "-"), *map(digest, tensors)]))

    def take(self, value, message=None):
        self.message, self.last = message, (value, (message or value).meta)
        return self.describe(*self.last)

    def put(self, name, seed, count):
        return self.client.put(name, self.value(seed, count), meta_for(seed))

    def get(self, name):
        return self.take(self.client.get(name))

    def make(self, name, seed, count):
        return self.take(self.client.get_or_put(name, lambda: self.value(seed, count), meta_for(seed)))

    def load(self, name, path):
        return self.take(self.client.load(name, path))

    def remove(self, name):
        self.client.remove(name)

    def share(self):
        return self.client.share(self.last[0], claims=2)

    def claim(self, ticket):
        return self.take(self.client.claim(ticket))

    def keep(self):
        self.held = self.last

    def kept(self):
        return self.describe(*self.held)

    def forked(self, name):
        if os.fork() == 0:
            print(self.kept(), self.get(name), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0

    def counter(self, name):
        self.client.put(name, self.client.zeros(1, "int64"), writable=True)

    def add(self, name):
        with self.client.get(name, writable=True).write(PATIENCE) as array:
            array[0] += 1
            return array[0]

    def sender(self, channel):
        self.tx = self.client.sender(channel, min_receivers=1)

    def receiver(self, channel):
        self.rx = self.client.receiver(channel, depth=5)

    def send(self, seed, count):
        return self.tx.send(self.value(seed, count), meta_for(seed), PATIENCE)

    def forward(self):
        return self.tx.send(*self.last, PATIENCE)

    def recv(self):
        message = self.rx.recv(PATIENCE)
        return self.take(message.value, message)

    def request(self, seed, count):
        message = self.tx.request(self.value(seed, count), meta_for(seed), PATIENCE)
        return self.take(message.value, message)

    def reply(self, seed, count):
        return int(self.message.reply(self.value(seed, count), meta_for(seed)))

    def report(self, name):
        status, pool, info = self.client.status(), self.client.pools()[0], self.client.info(name)
        channel = self.client.channels()[0]
        fields = [status["pid"], status["names"], pool["name"], pool["capacity_bytes"], info["revision"]]
        return " ".join(map(str, [*fields, info["shape"][0], channel["name"], channel["receivers"][0]["depth"]]))


peer = Peer(sys.argv[1])
for line in sys.stdin:
    command, *arguments = line.split()
    try:
        answer = getattr(peer, command)(*arguments)
    except tensord.Error as error:
        answer = f"error {type(error).__name__}: {error}"
    print("ok" if answer is None else answer, flush=True)
