"""tensord.torch.collate"""

import collections
import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from model_support import in_daemon
from support import PATIENCE, Daemon, eventually, used_bytes
from torch.utils.data import DataLoader, default_collate
from torchvision import tv_tensors

import tensord
from tensord import _collate
from tensord.torch import collate

Box = collections.namedtuple("Box", ["corners", "kind"])


class Samples:
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def image(index):
    return torch.arange(2048.0).view(32, 64) + index


def record(index):
    return {
        "image": image(index),
        "half": image(index).t().bfloat16(),
        "mask": np.full((64, 64), index % 2 == 0),
        "box": Box(np.arange(4) + index, f"kind {index}"),
        "numbers": [index, index / 2, np.float32(index), index > 2],
        "pair": (torch.tensor(index), torch.empty(0, 3)),
        "mixed": image(index).double() if index % 2 else image(index),
        "raw": b"bytes",
    }


def load(samples, collate_fn=collate, start="fork", workers=2, batch_size=4):
    return DataLoader(
        samples,
        batch_size=batch_size,
        num_workers=workers,
        collate_fn=collate_fn,
        multiprocessing_context=start,
        timeout=PATIENCE,
    )


def first_batch(loader):
    batches = iter(loader)
    try:
        return next(batches)
    finally:
        # An error's traceback would leave this to the garbage collector, which closes the queues' pipes twice.
        batches._shutdown_workers()


def assert_same_batch(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
        assert not got.is_shared()
    elif isinstance(expected, dict):
        assert_same_batch(list(got.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(got, expected, strict=True):
            assert_same_batch(*pair)
    else:
        assert got == expected


@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_batches_equal_the_default_ones_and_arrive_in_pool_memory(client, start, workers):
    samples = Samples(10, record)
    batches = list(load(samples, start=start, workers=workers))
    assert_same_batch(batches, list(DataLoader(samples, batch_size=4)))
    assert in_daemon(*(batch[key] for batch in batches for key in ("image", "half", "mask", "mixed")))
    assert "/dev/shm/torch_" not in Path("/proc/self/maps").read_text()

    batches[0]["image"].zero_()
    assert torch.equal(batches[1]["image"][0], image(4))


class Tagged(torch.Tensor):
    """Its tag follows it through stacking."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.stack:
            result.tag = args[0][0].tag
        return result


def test_a_subclass_decides_what_its_batch_is(client):
    def sample(index):
        parts = [part.as_subclass(Tagged) for part in (image(index), torch.tensor(index), torch.empty(0))]
        for part in parts:
            part.tag = "metres"
        return [*parts, tv_tensors.Image(image(index)), torch.nn.Parameter(image(index), requires_grad=False)]

    samples = Samples(4, sample)
    batch = first_batch(load(samples, workers=1))
    expected = default_collate([sample(index) for index in range(4)])
    assert [type(part) for part in batch] == [type(part) for part in expected]
    assert [part.tolist() for part in batch] == [part.tolist() for part in expected]
    assert (type(batch[0]), batch[0].tag) == (Tagged, "metres")
    assert in_daemon(batch[0], batch[3], batch[4])


def test_outside_a_worker_it_is_default_collate_and_needs_no_daemon(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORD_SOCKET", str(tmp_path / "none"))
    samples = [record(index) for index in range(4)]
    assert_same_batch(collate(samples), default_collate(samples))


def test_a_wrapper_can_work_on_the_batch(client):
    def post_process(batch):
        copied = copy.deepcopy(batch)
        batch.mul_(2).transpose_(1, 2).unsqueeze_(1)
        return batch, copied, batch.sum()

    for start, got in zip((0, 4), load(Samples(8, image), lambda samples: post_process(collate(samples))), strict=True):
        torch.testing.assert_close(got, post_process(torch.stack([image(start + row) for row in range(4)])))
        assert in_daemon(got[0])


def test_a_batch_sent_beside_a_view_of_it_arrives_whole(client):
    def with_view(samples):
        batch = collate(samples)
        return batch[:, 0], batch

    ((rows, batch),) = load(Samples(4, image), with_view)
    assert torch.equal(batch, torch.stack([image(index) for index in range(4)]))
    assert torch.equal(rows, batch[:, 0])


def test_memory_stays_flat_for_10000_batches_and_returns_when_the_epoch_is_left(client):
    sample = image(0)
    reserved = []
    for index, (images, labels) in enumerate(load(Samples(40_000, lambda index: (sample, index)), batch_size=2)):
        if index % 1000 == 0:
            assert labels.tolist() == [2 * index, 2 * index + 1]
            assert torch.equal(images[1], sample)
            reserved.append(client.pools()[0]["reserved_bytes"])
            assert 0 < used_bytes(client) <= 16 * images.nbytes
        if index == 10_000:
            break
    assert max(reserved) <= 2 * reserved[1]
    del images, labels
    # Far less than the time to live of other tickets.
    eventually(lambda: used_bytes(client) == 0, timeout=30)


def test_samples_of_different_shapes_raise_torchs_error(client):
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        first_batch(load(Samples(4, lambda index: torch.zeros(2000 + index))))


def test_a_batch_and_its_view_arrive_as_copies_when_tickets_run_out(monkeypatch):
    def with_view(samples):
        batch = collate(samples)
        return batch, batch[:, 0]

    with Daemon(settings="[limits]\ntickets = 1") as strict:
        monkeypatch.setenv("TENSORD_SOCKET", strict.socket)
        tensord.connect().zeros(1).share()
        batch, rows = first_batch(load(Samples(4, image), with_view))
        assert torch.equal(batch, torch.stack([image(index) for index in range(4)]))
        assert torch.equal(rows, batch[:, 0])
        assert not in_daemon(rows)


def test_a_batch_that_exceeds_the_pool_raises_in_the_consumer(monkeypatch):
    monkeypatch.setattr(_collate, "_WAIT_FOR_ROOM", 0.01)
    with Daemon(capacity="4MiB") as small:
        monkeypatch.setenv("TENSORD_SOCKET", small.socket)
        with pytest.raises(tensord.OutOfMemory, match="default"):
            first_batch(load(Samples(4, lambda _: torch.zeros(1 << 20))))
