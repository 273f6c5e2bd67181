"""vLLM with tensord's connector, beside stock vLLM and LMCache. `scripts/bench vllm` runs it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness import (
    PATIENCE_SECONDS,
    Row,
    Timing,
    Worker,
    gain_row,
    medians,
    run_subjects,
    server,
    speed_row,
    temporary_folder,
    time_row,
)
from huggingface_hub import snapshot_download

import tensord

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LMCACHE = Path(__file__).resolve().parents[2] / "build/lmcache"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    # Or vLLM keeps a core from the model, which is half of a small machine.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}
OPTIONS = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "max_model_len": 2048,
    "kv_cache_memory_bytes": 448 << 20,
    "gpu_memory_utilization": 0.1,
    # It changes nothing for this model, and keeps vLLM from importing LMCache before it has set up its own kernels.
    "disable_hybrid_kv_cache_manager": True,
}
PROMPTS, PROMPT_TOKENS = 9, 1600
# Both vLLM's blocks and LMCache's chunks end here.
CACHED_TOKENS = 1536
BATCH, BATCH_PROMPT_TOKENS, BATCH_NEW_TOKENS = 4, 500, 24
BATCH_MIB, FILLING_BATCHES, LATER_BATCHES = 45, 9, 17
# vLLM's usual processes poll each other, which needs a core that the model does not use.
MULTIPROCESSING = os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0") == "1"
# They go on for this long after a request, which must not be charged to the other engine.
POLLING_SECONDS = 1.0 if MULTIPROCESSING else 0.0


class Answer(NamedTuple):
    seconds: float
    cached: int
    tokens: list[int]


def _start(transfer: Mapping[str, Any] | None) -> Any:
    if transfer and transfer["kv_connector"].startswith("LMCache"):
        sys.path.append(str(LMCACHE))
    from vllm import LLM

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    return LLM(folder, kv_transfer_config=transfer, **OPTIONS)


def _generate(llm: Any, prompts: Sequence[list[int]], new_tokens: int = 1) -> Answer:
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    start = time.perf_counter()
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    seconds = time.perf_counter() - start
    tokens = [token for output in outputs for token in output.outputs[0].token_ids]
    return Answer(seconds, sum(output.num_cached_tokens for output in outputs), tokens)


def _stop(llm: Any) -> None:
    llm.llm_engine.engine_core.shutdown()


def _prompt(seed: object, length: int = PROMPT_TOKENS) -> list[int]:
    return random.Random(str(seed)).choices(range(100, 40_000), k=length)


@contextlib.contextmanager
def _engines(*transfers: Mapping[str, Any] | None) -> Iterator[list[Worker]]:
    """Each has computed one short prompt of its own, since a first request is slow whatever it finds."""
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(contextlib.closing(Worker(_start, transfer))) for transfer in transfers]
        warming = [engine.start(_generate, [_prompt(os.urandom(8), 320)]) for engine in engines]
        for engine in engines:
            stack.callback(engine.start, _stop)
        for answer in warming:
            answer.result()
        yield engines


@contextlib.contextmanager
def _tensord(capacity_mib: int) -> Iterator[dict[str, Any]]:
    connector = {"kv_connector": "TensordConnector", "kv_connector_module_path": "tensord.vllm"}
    with temporary_folder() as folder:
        config = Path(folder, "tensord.toml")
        config.write_text(f'[pool.default]\ncapacity = "{capacity_mib}MiB"\n')
        with server(Path(tensord.__file__).parent / "bin/tensord", "--config", str(config)) as path:
            yield connector | {"kv_role": "kv_both", "kv_connector_extra_config": {"socket": path}}


@contextlib.contextmanager
def _lmcache() -> Iterator[dict[str, Any]]:
    """Its server, which is its way to share blocks between engines."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    # On the CPU this is the faster of its two modes.
    mode = "engine_driven"
    command = [sys.executable, "-m", "lmcache.v1.multiprocess.server", f"--host={host}", f"--port={port}"]
    command += ["--l1-size-gb=0.5", "--no-l1-use-lazy", "--eviction-policy=LRU", "--disable-observability"]
    command += [f"--supported-transfer-mode={mode}", f"--shm-name=bench-{os.getpid()}"]
    with subprocess.Popen(command, stdout=sys.stderr, env=os.environ | {"PYTHONPATH": str(LMCACHE)}) as process:
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not _is_listening(host, port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("LMCache's server did not start")
                time.sleep(0.1)
            options = {"host": f"tcp://{host}", "port": port, "mp_transfer_mode": mode}
            extra = {f"lmcache.mp.{name}": value for name, value in options.items()}
            yield {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
        finally:
            process.terminate()


def _is_listening(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def _checked(answer: Answer, cached: int) -> Answer:
    if answer.cached != cached:
        raise RuntimeError(f"an engine found {answer.cached} tokens in a cache, and not {cached}")
    return answer


def _hits(engines: Sequence[Worker], prompts: Sequence[list[int]]) -> tuple[list[Timing], list[list[int]]]:
    """Each engine is asked for each prompt once. Returns their times and their tokens."""
    tokens: dict[Worker, list[int]] = {engine: [] for engine in engines}

    def next_hit(engine: Worker) -> float:
        time.sleep(POLLING_SECONDS)
        answer = _checked(engine.call(_generate, [prompts[len(tokens[engine])]]), CACHED_TOKENS)
        tokens[engine] += answer.tokens
        return answer.seconds

    seconds = medians({engine: functools.partial(next_hit, engine) for engine in engines}, len(prompts))
    return list(seconds.values()), list(tokens.values())


def _compute(engine: Worker, prompts: Sequence[list[int]]) -> Timing:
    seconds = Timing([_checked(engine.call(_generate, [prompt]), 0).seconds for prompt in prompts])
    # The last blocks are saved meanwhile.
    engine.call(_generate, [_prompt("last", 100)])
    return seconds


def first_token() -> Iterator[Row]:
    """No more than two engines run at a time, since each takes up to 3 GB."""
    work = f"first token of a cached prompt of {PROMPT_TOKENS:,} tokens, in a new engine"
    for_stock, for_lmcache = ([_prompt((part, number)) for number in range(PROMPTS)] for part in range(2))
    with _tensord(1024) as ours, _lmcache() as theirs:
        with _engines(ours, theirs) as (with_tensord, with_lmcache):
            _compute(with_tensord, for_stock + for_lmcache)
            _compute(with_lmcache, for_lmcache)

        with _engines(ours) as (with_tensord,):
            with _engines(None) as (stock,):
                miss = _compute(stock, for_stock)
                (hit, own), (tokens, expected) = _hits([with_tensord, stock], for_stock)
            if tokens != expected:
                raise RuntimeError(f"the tokens are {tokens}, and not {expected}")
            yield time_row(work, hit, "a hit in the engine's own prefix cache", own, 1.3)
            yield gain_row(work, hit, "stock vLLM", miss)

            with _engines(theirs) as (with_lmcache,):
                (hit, peer), _ = _hits([with_tensord, with_lmcache], for_lmcache)
            yield speed_row(work, hit, "LMCache", peer, 1.5)


def _keep_freed_memory(llm: Any) -> None:
    """Or the page faults of a batch depend on how the heap happens to lie, and two stock engines differ by 15%."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def throughput() -> Iterator[Row]:
    with _tensord(FILLING_BATCHES * BATCH_MIB) as ours, _engines(None, ours) as (stock, with_tensord):
        chances = {stock: random.Random(0), with_tensord: random.Random(0)}

        for engine in chances:
            engine.call(_keep_freed_memory)

        def next_batch(engine: Worker) -> float:
            time.sleep(POLLING_SECONDS)
            prompts = [_prompt(chances[engine].random(), BATCH_PROMPT_TOKENS) for _ in range(BATCH)]
            return _checked(engine.call(_generate, prompts, BATCH_NEW_TOKENS), 0).seconds

        for pool, batches in (("still takes memory from the system", FILLING_BATCHES), ("is full", LATER_BATCHES)):
            seconds = medians({engine: functools.partial(next_batch, engine) for engine in chances}, batches)
            work = f"a batch in which nothing hits, while the pool {pool}"
            yield speed_row(work, seconds[with_tensord], "stock vLLM", seconds[stock], 0.97)


if __name__ == "__main__":
    subjects = {"first-token": first_token, "throughput": throughput}
    if unknown := set(sys.argv[1:]) - set(subjects):
        sys.exit(f"cannot measure {', '.join(sorted(unknown))}; choose from {', '.join(subjects)}")
    os.environ.update(ENVIRONMENT, OMP_NUM_THREADS=str(len(os.sched_getaffinity(0))))
    run_subjects({name: subjects[name] for name in sys.argv[1:] or subjects})
