"""A real vLLM engine in a process of its own, which a test can run step by step."""

import contextlib
import functools
import multiprocessing
import os
import signal
import traceback
from pathlib import Path
from typing import NamedTuple

import psutil
from support import eventually

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Several engines share the cores.
    "OMP_NUM_THREADS": "1",
    # Even an eager engine compiles some small functions, which takes longer than all its requests.
    "TORCHDYNAMO_DISABLE": "1",
}
START_SECONDS = 600
NEW_TOKENS = 12


def connector(socket, role="kv_both", **options):
    """A busy machine must not look like a silent daemon, hence the timeout."""
    return {
        "kv_connector": "TensordConnector",
        "kv_connector_module_path": "tensord.vllm",
        "kv_role": role,
        "kv_connector_extra_config": {"socket": str(socket), "timeout": 5} | options,
    }


class Answer(NamedTuple):
    tokens: list
    cached: int
    transfer: dict | None


def _allow_async_scheduling():
    """It is the default on a GPU. On the CPU vLLM turns it off, although it works."""
    from vllm.platforms import current_platform

    update = current_platform.check_and_update_config

    def keeping_it_on(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    current_platform.check_and_update_config = keeping_it_on


class Driver:
    """The part in the engine's process."""

    def __init__(self, options):
        from vllm import LLM

        if options.get("async_scheduling"):
            _allow_async_scheduling()
        self._llm = LLM(**options)
        self._engine = self._llm.llm_engine
        self._core = self._engine.engine_core.engine_core
        self._scheduler = self._core.scheduler
        assert (type(self._scheduler).__name__ == "AsyncScheduler") == bool(options.get("async_scheduling"))
        self._requests = []
        self._outputs = {}
        self._count = 0

    def add(self, prompt, new_tokens=NEW_TOKENS, adapter=None, transfer=None, **inputs):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        extra = transfer and {"kv_transfer_params": transfer}
        greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, extra_args=extra)
        self._count += 1
        self._requests.append(str(self._count))
        rendered = self._llm._preprocess_cmpl_one({"prompt_token_ids": prompt, **inputs})
        self._engine.add_request(self._requests[-1], rendered, greedy, lora_request=adapter and LoRARequest(**adapter))

    def step(self, count=1):
        for _ in range(count):
            self._outputs |= {output.request_id: output for output in self._engine.step()}

    def step_until_looked_up(self):
        """Stops when the scheduler has learnt that blocks are there, and before it has them loaded."""
        questions = self._scheduler.connector._planner._finder._by_number
        eventually(lambda: self.step() or any(any(question.answers.values()) for question in questions.values()))

    def abort(self):
        self._engine.abort_request(self._requests)
        self._requests.clear()

    def finish(self):
        """Steps as the engine's own loop would, until it has nothing to do."""
        while self._scheduler.has_requests() or self._core.batch_queue:
            self.step()
        assert self._scheduler.kv_cache_manager.usage == 0
        outputs = [self._outputs.pop(request) for request in self._requests]
        self._requests.clear()
        assert all(output.outputs[0].finish_reason == "length" for output in outputs)
        return [
            Answer(list(one.outputs[0].token_ids), one.num_cached_tokens, one.kv_transfer_params) for one in outputs
        ]

    def ask(self, prompt, **options):
        self.add(prompt, **options)
        return self.finish()[0]

    def forget(self):
        """Empties the engine's own prefix cache, and tells the connector nothing."""
        assert self._llm.reset_prefix_cache()

    def forget_media(self):
        self._engine.reset_encoder_cache()

    def load_adapter(self, adapter):
        from vllm.lora.request import LoRARequest

        self._engine.add_lora(LoRARequest(**adapter))

    def call_workers(self, method, **options):
        self._llm.collective_rpc(method, kwargs=options)

    def counters(self):
        return {metric.name: metric.value for metric in self._llm.get_metrics() if type(metric).__name__ == "Counter"}


def _serve(pipe, log, options):
    os.setsid()
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    try:
        driver = Driver(options)
        pipe.send((None, None))
        while True:
            method, arguments, keywords = pipe.recv()
            pipe.send((getattr(driver, method)(*arguments, **keywords), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))


class Failed(Exception):
    pass


class Engine:
    """Has the methods of `Driver`. It starts in the background, so that several can start at once."""

    def __init__(self, log, model, **options):
        self._log = log
        defaults = {"enforce_eager": True, "gpu_memory_utilization": 0.1, "disable_log_stats": False}
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, log, defaults | options | {"model": str(model)}))
        self._process.start()
        theirs.close()
        self._has_started = False

    def wait_for_start(self):
        if not self._has_started:
            self._receive()
            self._has_started = True

    def _receive(self):
        assert self._pipe.poll(START_SECONDS), self.log()
        result, error = self._pipe.recv()
        if error:
            raise Failed(f"{self.log()[-3000:]}\n{error}")
        return result

    def _call(self, method, *arguments, **keywords):
        self.wait_for_start()
        self._pipe.send((method, arguments, keywords))
        return self._receive()

    def __getattr__(self, method):
        getattr(Driver, method)
        return functools.partial(self._call, method)

    @contextlib.contextmanager
    def counting(self):
        """Gives a dict which afterwards has how much each counter has grown, by its name without `vllm:tensord_`."""
        grown, before = {}, self.counters()
        yield grown
        for name, value in self.counters().items():
            grown[name.removeprefix("vllm:").removeprefix("tensord_")] = value - before[name]

    def log(self):
        return self._log.read_text()

    def kill(self):
        """With any workers that it has started, and the shared memory that they would have removed."""
        if self._process.exitcode is None:
            with contextlib.suppress(psutil.Error):
                for worker in psutil.Process(self._process.pid).children(recursive=True):
                    for mapping in worker.memory_maps():
                        if mapping.path.startswith("/dev/shm/"):
                            Path(mapping.path).unlink(missing_ok=True)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
