"""Compares from_pretrained with transformers' own on small models of its architectures.

For each: the first load, a later worker's, detach and attach, and another save of it that tensorctl puts as the next
revision, in a running worker and a new one. All parameters and buffers must be equal to the bit. So must the outputs,
where one of the usual inputs works. The libraries are imported once, and each architecture runs in a forked process.
"""

import argparse
import collections
import multiprocessing
import multiprocessing.connection
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import transformers
import transformers.generation.utils
import transformers.modeling_utils
from small_models import classes, outputs_of, small_model
from support import PATIENCE, PROGRAMS, Daemon

import tensord
from tensord.torch import attach, detach, info, update
from tensord.transformers import from_pretrained

EQUAL, NO_INPUT, NOT_SMALL, FAILED = "equal", "equal weights, no input", "not made small", "FAILED"


def _tensors_of(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


class Reference:
    """A save of the model, and what transformers makes of that."""

    def __init__(self, model, inputs, folder):
        model.save_pretrained(folder)
        self.folder, self._inputs = folder, inputs
        torch.manual_seed(0)
        plain = type(model).from_pretrained(folder).requires_grad_(False)
        self._tensors = {key: tensor.clone() for key, tensor in _tensors_of(plain).items()}
        versions = {key: tensor._version for key, tensor in plain.named_parameters()}
        self._outputs = inputs and outputs_of(plain, inputs)
        # RWKV rescales some weights when it first runs, and what a process writes to becomes its own.
        self._unwritten = {key for key, tensor in plain.named_parameters() if tensor._version == versions.get(key)}
        # What no checkpoint has, transformers may draw at random or leave uninitialised.
        again = _tensors_of(type(model).from_pretrained(folder))
        self._varying = {key for key, tensor in self._tensors.items() if not torch.equal(tensor, again[key])}

    def compare(self, step, model):
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True, "msg": lambda text: f"{step}: {text}"}
        found, expected = _tensors_of(model), self._tensors
        steady = [{key: one for key, one in each.items() if key not in self._varying} for each in (found, expected)]
        torch.testing.assert_close(*steady, **exactly)
        private = self._unwritten.intersection(info(model).private_keys)
        assert not private, f"{step}: {sorted(private)} are private"
        if self.has_outputs:
            torch.testing.assert_close(outputs_of(model, self._inputs), self._outputs, **exactly)

    @property
    def has_outputs(self):
        return bool(self._inputs) and not self._varying


def _references(class_name, folder):
    torch.manual_seed(0)
    model, inputs = small_model(class_name)
    references = []
    for number in range(2):
        # No two tensors are alike then, so that none can stand in for another.
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data += 0.01 * torch.rand_like(parameter)
        # Training leaves these rows as zeros, and transformers writes zeros to some of them as it loads.
        for layer in model.modules():
            if isinstance(layer, torch.nn.Embedding) and layer.padding_idx is not None:
                layer.weight.data[layer.padding_idx] = 0
        references.append(Reference(model, inputs, folder / str(number)))
    return type(model), *references


def check(class_name, folder):
    """The outcome, and a remark."""
    try:
        model_class, first, second = _references(class_name, folder)
    except Exception as error:
        return NOT_SMALL, repr(error)

    def load():
        return from_pretrained(model_class, first.folder, name=class_name)

    first.compare("first load", load())
    first.compare("later worker", model := load())
    detach(model)
    attach(model)
    first.compare("detach and attach", model)
    # Running it may have filled caches, which is the business of other tests.
    model = load()
    command = [PROGRAMS / "tensorctl", "put", class_name, second.folder]
    subprocess.run(command, check=True, capture_output=True, timeout=PATIENCE)
    assert update(model)
    second.compare("update", model)
    second.compare("new worker", load())
    is_converted = bool(tensord.connect().names(f"{class_name}@"))
    return EQUAL if first.has_outputs else NO_INPUT, "converted" if is_converted else ""


def _in_child(class_name, folder, pipe):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", module="architectures")
    try:
        pipe.send(check(class_name, folder))
    except BaseException as error:
        pipe.send((FAILED, f"{type(error).__name__}: {error}"))


def sweep(class_names, jobs):
    """Yields each class's name, outcome and remark. It uses the daemon that connect() finds."""
    context = multiprocessing.get_context("fork")
    waiting, running = collections.deque(class_names), {}
    with tensord.connect() as client:
        while waiting or running:
            while waiting and len(running) < jobs:
                name, folder, (ours, theirs) = waiting.popleft(), tempfile.TemporaryDirectory(), context.Pipe(False)
                process = context.Process(target=_in_child, args=(name, Path(folder.name), theirs))
                process.start()
                theirs.close()
                running[ours] = name, folder, process, time.monotonic() + 10 * PATIENCE
            ready = multiprocessing.connection.wait(running, PATIENCE)
            for pipe in [pipe for pipe, (*_, due) in running.items() if pipe in ready or time.monotonic() > due]:
                name, folder, process, _ = running.pop(pipe)
                try:
                    result = pipe.recv() if pipe in ready else (FAILED, "it gave no result in time")
                except EOFError:
                    result = FAILED, "its process died"
                process.kill()
                process.join()
                folder.cleanup()
                client.remove_many([name, *client.names(f"{name}@")])
                yield name, *result


def sample(count, seed):
    return random.Random(seed).sample(sorted(set(classes().values())), count)


def main():
    parser = argparse.ArgumentParser(prog="scripts/sweep-architectures", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CLASS", help="as in ViTModel; default: one of each architecture")
    parser.add_argument("--sample", type=int, metavar="COUNT", help="only so many, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    drawn = sample(arguments.sample, arguments.seed) if arguments.sample else sorted(set(classes().values()))
    counts = collections.Counter()
    with Daemon() as daemon:
        os.environ["TENSORD_SOCKET"] = daemon.socket
        for name, outcome, remark in sweep(arguments.names or drawn, arguments.jobs):
            counts.update([outcome, *(["converted"] if remark == "converted" else [])])
            print(f"{name}: {outcome}" + (f" ({' '.join(remark.split())[:400]})" if remark else ""), flush=True)
    print(f"transformers {transformers.__version__}:", dict(counts))
    return int(FAILED in counts)


if __name__ == "__main__":
    # Some default configs name a backbone on the hub.
    import huggingface_hub

    huggingface_hub.constants.HF_HUB_OFFLINE = True
    sys.exit(main())
