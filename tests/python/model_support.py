"""What the tests of models and examples share."""

import contextlib
import functools
import multiprocessing
import traceback
from pathlib import Path

import pytest
import torch
from support import PATIENCE

from tensord import _bundle

DISTILGPT2 = "distilbert/distilgpt2"

# A process that has used torch's thread pool hangs in it after a fork.
torch.set_num_threads(1)


def in_processes(count, work):
    """Runs `work(index)` in forked processes that start together, and returns the results, which must be plain data."""
    context = multiprocessing.get_context("fork")
    start = context.Barrier(count)

    def run(index, pipe):
        # torch makes a new thread pool after a fork, and the threads with which transformers loads would race to do so.
        torch.set_num_threads(1)
        start.wait(PATIENCE)
        try:
            pipe.send((True, work(index)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))

    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    processes = [context.Process(target=run, args=(index, pipes[index][1])) for index in range(count)]
    for process in processes:
        process.start()
    try:
        results = []
        for pipe, _ in pipes:
            assert pipe.poll(PATIENCE), "a process gave no result"
            succeeded, result = pipe.recv()
            assert succeeded, result
            results.append(result)
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()


@contextlib.contextmanager
def after_the_next_get(change):
    """Calls `change` at the moment when the next bundle has come from the daemon, as another process might."""
    real, pending = _bundle.from_native, [change]

    def from_native(native):
        if pending:
            pending.pop()()
        return real(native)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_bundle, "from_native", from_native)
        yield
    assert not pending


def mapping_of(tensor):
    """The line of /proc/self/maps that has the tensor's data."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        begin, end = (int(address, 16) for address in line.split()[0].split("-"))
        if begin <= tensor.data_ptr() < end:
            return line
    raise AssertionError("the tensor is not mapped")


def in_daemon(*tensors):
    return all("/memfd:tensord" in mapping_of(tensor) for tensor in tensors)


def bytes_of(module):
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


class Tally:
    """Counts events across forked processes."""

    def __init__(self):
        self._count = multiprocessing.get_context("fork").Value("i")

    def add(self):
        with self._count.get_lock():
            self._count.value += 1

    @property
    def count(self):
        return self._count.value


@functools.cache
def _download_error():
    from huggingface_hub import hf_hub_download

    try:
        for file in ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json"):
            hf_hub_download(DISTILGPT2, file)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def require_distilgpt2():
    if error := _download_error():
        pytest.skip(f"{DISTILGPT2} cannot be downloaded ({error})")
