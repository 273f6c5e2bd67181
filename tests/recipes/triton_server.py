"""A real Triton server on loopback, from the wheel that scripts/test-recipes installs."""

import contextlib
import os
import socket
import subprocess
import sysconfig
import urllib.request

from support import PATIENCE, ROOT, eventually

VENV = ROOT / "build/recipes/triton"
SERVER = VENV / f"lib/python{sysconfig.get_python_version()}/site-packages/pytriton/tritonserver"

CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 }
instance_group { kind: KIND_CPU }
"""

# While the file `gate` exists, a request waits, and says so with the file `waiting`.
MODEL = """
import pathlib, time
import triton_python_backend_utils as backend

class TritonPythonModel:
    def execute(self, requests):
        while pathlib.Path("gate").exists():
            pathlib.Path("waiting").touch()
            time.sleep(0.01)
        inputs = [backend.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [backend.InferenceResponse([backend.Tensor("y", 2 * x)]) for x in inputs]
"""


class Triton:
    """Serves the model `double` from a folder."""

    def __init__(self, folder):
        self.folder = folder
        model = folder / "models/double"
        (model / "1").mkdir(parents=True)
        (model / "config.pbtxt").write_text(CONFIG)
        (model / "1/model.py").write_text(MODEL)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"127.0.0.1:{self._port}"

    def __enter__(self):
        command = [SERVER / "bin/tritonserver", "--model-repository=models", f"--backend-directory={SERVER}/backends"]
        command += ["--http-address=127.0.0.1", f"--http-port={self._port}", "--allow-grpc=0", "--allow-metrics=0"]
        # The Python backend takes its packages from the first Python on the path.
        environment = os.environ | {"PATH": f"{VENV}/bin:{os.environ['PATH']}"}
        log = self.folder / "log"
        with log.open("w") as output:
            self._process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=output, stderr=output)
        try:
            eventually(lambda: self._process.poll() is not None or self._is_ready())
            assert self._process.poll() is None, log.read_text()
        except BaseException:
            self._process.kill()
            raise
        return self

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.wait(PATIENCE)

    def restart(self):
        self.__exit__()
        self.__enter__()

    def _is_ready(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), direct.open(f"http://{self.url}/v2/models/double/ready", timeout=PATIENCE):
            return True
        return False
