"""What other processes run. It is apart from the tests so that a spawned process need not import pytest."""

import numpy as np


def double(tensor):
    tensor.numpy()[:] *= 2
    return tensor


def total(bundle):
    return bundle, {key: int(array.sum()) for key, array in bundle.numpy().items()}


def produce(client, queue):
    client.put("model", {"w": np.arange(3)}, {"step": "7"})
    queue.put(client.tensor(np.full(1 << 18, 7)))
    queue.put(client.get("model"))
    client.remove("model")


def mark(row):
    """Takes torch's tensors as well as tensord's."""
    row.numpy()[:] = 1
    return row
