"""The source of from_pretrained's weights."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from tensord._errors import Unsupported
from tensord._loader import Keeping, Loader, Revision
from tensord._places import places_of
from tensord._pretrained_conversion import Conversion
from tensord._pretrained_request import OTHER_WAY, Request
from tensord._torch_memory import release_heap
from tensord._weights import Weights, has_no_format, state_of

if TYPE_CHECKING:
    from collections.abc import Mapping

    from tensord._client import Client

# The meta of the revisions that it publishes.
_ORIGIN = "transformers.origin"
_VERSIONS = "transformers.versions"
_CONFIG = "transformers.config"


class PretrainedLoader(Loader):
    def __init__(self, name: str, client: Client, keeping: Keeping, request: Request, empty: Any) -> None:
        """`empty` is the model as it was built."""
        super().__init__(name, client, keeping)
        self._request = request
        self._origin = request.origin(empty)
        self._keys = {place.key for place in places_of(empty)}
        self._conversion = Conversion(name, request, empty)
        self._has_obtained = False

    def obtain(self, timeout: float | None) -> Revision:
        """Also replaces what it has published from other files or with other arguments."""
        # Other workers may have gone on to a later commit, and the first would now replace that.
        request = self._request.renewed() if self._has_obtained else self._request
        self._has_obtained, made = True, False

        def make() -> object:
            nonlocal made
            made = True
            loaded = request.load()
            if extra := sorted({place.key for place in places_of(loaded)} - self._keys):
                raise Unsupported(f"loading adds {extra[0]!r} to the model that the config describes; {OTHER_WAY}")
            return state_of(loaded, whole=request.quantization is not None)

        outdated = 0
        while True:
            meta = {_ORIGIN: self._origin, _VERSIONS: json.dumps(request.versions()), _CONFIG: request.config_digest}
            revision = self._get_or_make(make, meta, timeout, outdated)
            if made:
                release_heap()
                return revision
            found = revision.value.meta
            if _ORIGIN not in found or not (revision.is_made or has_no_format(found)):
                return revision
            # A file that has gone is no change: what the daemon has is all that is left of it.
            if found[_ORIGIN] == self._origin and request.versions().items() <= _published_versions(found).items():
                return revision
            outdated = revision.value.revision

    def has_published(self, revision: Revision) -> bool:
        return revision.is_made and revision.value.meta.get(_ORIGIN) == self._origin

    def weights_of(self, revision: Revision, module: Any, timeout: float | None) -> Weights:
        return self._conversion.fitted(self.client, revision, module, timeout)


def _published_versions(meta: Mapping[str, str]) -> dict[str, str]:
    try:
        return dict(json.loads(meta[_VERSIONS]))
    except (KeyError, TypeError, ValueError):
        return {}


def doubts(config_digest: str, weights: Weights) -> list[str]:
    if weights.bundle.meta.get(_CONFIG, config_digest) == config_digest:
        return []
    return [f"{weights} was loaded with another config than this model, which keeps its own; load the model again"]
