"""What a user may set in `kv_connector_extra_config`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from tensord._errors import InvalidArgument


@dataclasses.dataclass(frozen=True)
class Options:
    pool: str = "default"
    socket: str | None = None
    timeout: float = 1.0

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        known = [field.name for field in dataclasses.fields(cls)]
        for key, value in given.items():
            if key not in known:
                raise InvalidArgument(f"TensordConnector has no option {key!r}; choose from {', '.join(known)}")
            if key == "timeout":
                if type(value) not in (int, float) or not 0 < value < math.inf:
                    raise InvalidArgument(f"TensordConnector's timeout must be seconds above 0, not {value!r}")
            elif not isinstance(value, str) or not value:
                raise InvalidArgument(f"TensordConnector's {key} must be a string that is not empty, not {value!r}")
        return cls(**given)
