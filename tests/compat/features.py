"""What the protocol has gained since the first release. CONTRIBUTING.md has the steps for adding to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass
class Feature:
    # As in Hello.features and Welcome.features.
    name: str
    # What it adds to proto/tensord.proto, as "Message.field". A new message's own fields need not be listed.
    fields: Sequence[str] = ()
    # Functions of today's Python client, connected, that cannot do without it. Each must work on today's daemon, and
    # raise Unsupported on one that lacks the feature.
    uses: Sequence[Callable] = ()
    # Likewise, where the client does it the old way on such a daemon. Each must work on both, and asserts its result.
    fallbacks: Sequence[Callable] = ()


FEATURES: list[Feature] = []
