"""Measures the Python package beside its peers, and prints each target as a row of a Markdown table."""

from __future__ import annotations

import argparse
import functools
import resource
import signal

import cache
import cold_load
import converting_load
import data_loader
import fan_out
import following
import frames
import full_cache
import gstreamer
import large_put
import model_memory
import model_switching
import objects
import replicas
import round_trip
import serving_workers
import small_patch
import small_values
import strided
import varied_sizes
import weights
from harness import processes, run_subjects

SUBJECTS = {
    "small": small_values.measure,
    "large": large_put.measure,
    "strided": strided.measure,
    "patch": small_patch.measure,
    "weights": weights.measure,
    "cold": cold_load.measure,
    "queue": frames.measure,
    "loader": data_loader.measure,
    "channel": round_trip.measure,
    "cameras": fan_out.measure,
    "gstreamer": gstreamer.measure,
    "model": model_memory.measure,
    "int8": model_memory.measure_int8,
    "workers": serving_workers.measure,
    "switch": model_switching.measure,
    "convert": converting_load.measure,
    "trainer": following.measure,
    "cache": cache.measure,
    "full": full_cache.measure,
    "sizes": varied_sizes.measure,
    "replicas": replicas.measure,
    "objects": objects.measure,
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench python", description=__doc__)
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help=f"any of {', '.join(SUBJECTS)}; default: all")
    parser.add_argument("--repetitions", type=int, default=5, metavar="N", help="samples for each median; default: 5")
    arguments = parser.parse_args()
    for subject in arguments.subjects:
        if subject not in SUBJECTS:
            parser.error(f"there is no subject {subject!r}; choose from {', '.join(SUBJECTS)}")
    if arguments.repetitions < 1:
        parser.error("--repetitions must be at least 1")
    return arguments


def main() -> None:
    arguments = _arguments()
    chosen = [subject for subject in SUBJECTS if subject in arguments.subjects or not arguments.subjects]

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped then too.
    # torch.multiprocessing keeps descriptors open for each tensor.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # The fork server skips those that are not installed.
    slow_imports = ["tensord", "torch", "vineyard"] + ["transformers.models.gpt2.modeling_gpt2"] * ("model" in chosen)
    if {"int8", "workers", "switch", "trainer"} & set(chosen):
        slow_imports += ["transformers.models.llama.modeling_llama", "torchao.quantization", "tensord.transformers"]
    processes.set_forkserver_preload(slow_imports)

    run_subjects({subject: functools.partial(SUBJECTS[subject], arguments.repetitions) for subject in chosen})


if __name__ == "__main__":
    main()
