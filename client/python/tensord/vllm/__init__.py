"""A KV connector for vLLM, which keeps KV blocks in a pool. vLLM loads it by the name `TensordConnector`.

docs/guides/vllm.md says how to turn it on.
"""

import importlib
import importlib.util
import re
from typing import TYPE_CHECKING

from tensord._errors import Unsupported

__all__ = ["TensordConnector"]

# vLLM changes its connectors' interface from one release to the next, and a misread one could give wrong tokens.
_VERSIONS = ("0.32",)


def _require_known_version() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise Unsupported(f"TensordConnector needs vLLM {' or '.join(_VERSIONS)}, which is not installed")
    version = importlib.import_module("vllm").__version__
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.*)?", version)
    if release is None or release[1] not in _VERSIONS:
        raise Unsupported(
            f"TensordConnector works with vLLM {' or '.join(_VERSIONS)}, and this is {version}; "
            "install that version of vLLM, or a tensord that knows this one"
        )


if TYPE_CHECKING:
    from tensord.vllm._connector import TensordConnector
else:

    def __getattr__(name: str) -> object:
        if name != "TensordConnector":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _require_known_version()
        return importlib.import_module(f"{__name__}._connector").TensordConnector
