"""The name by which pickles refer to the classes of `_serialized`."""

from tensord._serialized import Entry, Manifest

__all__ = ["Entry", "Manifest"]
