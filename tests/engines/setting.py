"""The settings of the engines that the tests share, and the daemon behind them."""

import contextlib
import os
import signal
from pathlib import Path

from support import PATIENCE, Daemon, eventually

import tensord

BLOCK = 32
# 30 layers, of 3 heads of 64 numbers, for keys and for values.
BLOCK_BYTES = 30 * 3 * 64 * 2 * BLOCK * 4
# In bfloat16, stock vLLM's own tokens depend on which requests share a batch. Prompts here take several chunks, and a
# few at once do not fit.
SMALL = {
    "dtype": "float32",
    "block_size": BLOCK,
    "max_model_len": 512,
    "max_num_batched_tokens": 80,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 256 << 20,
    "num_gpu_blocks_override": 21,
    "enable_lora": True,
    "max_loras": 2,
    "max_lora_rank": 8,
}


class Pool(Daemon):
    """A daemon that the given socket leads to. At its end it checks that nothing is held but names."""

    def __init__(self, socket, capacity="1GiB", settings=""):
        super().__init__(capacity, settings)
        Path(socket).unlink(missing_ok=True)
        Path(socket).symlink_to(self.socket)
        self.client = tensord.connect(socket)

    def names(self):
        return self.client.names("vllm/")

    def figure(self, name):
        lines = self.client.metrics().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"tensord_{name}{{"))

    def stop(self):
        """A full stop, as at a reboot."""
        self._process.terminate()
        assert self._process.wait(PATIENCE) == 0

    def kill(self):
        """Both the keeper and the daemon, which leaves a socket that nobody answers on."""
        pid = self.pid
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    def __exit__(self, kind, *exception):
        if self._process.returncode is not None:
            self.client.close()
            self._folder.cleanup()
            return
        try:
            if kind is None:
                eventually(lambda: not self.client.remove_many(self.names()) and self.figure("pool_used_bytes") == 0)
        finally:
            self.client.close()
            super().__exit__()
