"""A persistent name outlives an upgrade, so later releases must attach to a module as 0.2.0 published it.

The sample is what `tensord.save` wrote of `load_module("net", lambda: Net(3))`. It never changes, nor do these classes.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

import tensord.torch

SAMPLE = Path(__file__).with_name("module_samples") / "format-2.safetensors"


class Scaled(torch.Tensor):
    def __new__(cls, integers, scale):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=torch.float32, device=integers.device)
        wrapper.integers, wrapper.scale = integers, scale
        return wrapper

    def __tensor_flatten__(self):
        return ["integers"], self.scale

    @classmethod
    def __tensor_unflatten__(cls, inner, scale, shape, strides):
        return cls(inner["integers"], scale)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, options=None):
        return cls(function(arguments[0].integers, *arguments[1:], **options or {}), arguments[0].scale)


class Net(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.weight = nn.Parameter(torch.full((2,), float(number)))
        self.register_buffer("scaled", Scaled(torch.full((2,), number, dtype=torch.int8), number / 2))
        self.extra = {"steps": number}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


# So small a value is copied, and not mapped.
@pytest.mark.filterwarnings("ignore:.*stay private")
def test_the_sample_is_attached_to_and_has_the_keys_and_the_meta_that_are_published_today(client):
    stored = client.load("stored", SAMPLE)
    with torch.serialization.safe_globals([Scaled]):
        net = tensord.torch.load_module("stored", lambda: Net(0))
        tensord.torch.load_module("net", lambda: Net(3))
    assert (net.weight.tolist(), net.extra) == ([3, 3], {"steps": 3})
    assert (net.scaled.integers.tolist(), net.scaled.scale) == ([3, 3], 1.5)
    today = client.get("net")
    assert (set(today), today.meta) == (set(stored), stored.meta)
