"""Modules whose state is more than their parameters. Each takes rows of WIDTH numbers, and draws its own weights."""

import types
from dataclasses import dataclass

import peft
import torch
from torch import nn
from torch.ao import quantization
from torch.jit._script import script
from torch.jit._trace import trace
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

# Smaller values are copied instead of mapped.
WIDTH = 160


def linear():
    return nn.Linear(WIDTH, WIDTH)


def mixed():
    return nn.Sequential(linear(), nn.LayerNorm(WIDTH))


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)


def dynamic_int8():
    return quantization.quantize_dynamic(mixed())


def static_int8():
    net = nn.Sequential(quantization.QuantStub(), linear(), quantization.DeQuantStub()).eval()
    net.qconfig = quantization.default_qconfig
    quantization.prepare(net, inplace=True)(torch.randn(16, WIDTH))
    return quantization.convert(net)


class TensorExtraState(Layer):
    def __init__(self):
        super().__init__()
        self.options = types.SimpleNamespace(gain=float(torch.rand(())))

    def get_extra_state(self):
        return torch.tensor(self.options.gain)

    def set_extra_state(self, state):
        self.options.gain = float(state)

    def forward(self, x):
        return super().forward(x) * self.options.gain


class DictExtraState(TensorExtraState):
    def get_extra_state(self):
        return vars(self.options)

    def set_extra_state(self, state):
        vars(self.options).update(state)


class Cached(Layer):
    """Computes with twice its weight, which a hook renews."""

    def __init__(self):
        super().__init__()
        self.make_room()
        self.renew()
        self.register_load_state_dict_post_hook(lambda layer, keys: layer.renew())

    def make_room(self):
        pass

    def renew(self):
        self.doubled = self.weight.detach() * 2

    def forward(self, x):
        return functional.linear(x, self.doubled, self.bias)


class CachedInBuffer(Cached):
    def make_room(self):
        self.register_buffer("doubled", None, persistent=False)


class CachedInPlace(Cached):
    def make_room(self):
        self.register_buffer("doubled", torch.zeros(WIDTH, WIDTH), persistent=False)

    def renew(self):
        # With a weight on the meta device, adding does nothing and raises nothing.
        self.doubled.zero_().add_(self.weight.detach(), alpha=2)


class CachedInHelper(Cached):
    def make_room(self):
        self.helper = types.SimpleNamespace()

    def renew(self):
        self.helper.doubled = self.weight.detach() * 2

    @property
    def doubled(self):
        return self.helper.doubled


class CachedOnFirstUse(CachedInBuffer):
    def renew(self):
        self.doubled = None

    def forward(self, x):
        if self.doubled is None:
            self.doubled = self.weight.detach() * 2
        return super().forward(x)


class CachedNumber(Cached):
    def renew(self):
        self.peak = self.weight.abs().max().item()

    def forward(self, x):
        return functional.linear(x, self.weight / self.peak)


class NeverRenewed(Layer):
    """In plain torch too, its copy stays that of the weight that it began with."""

    def __init__(self):
        super().__init__()
        self.helper = types.SimpleNamespace(first=self.weight.detach().clone())

    def forward(self, x):
        return super().forward(x) + functional.linear(x, self.helper.first)


class RandomFeatures(Layer):
    """Its numbers depend on how many the layer's initialisation has drawn."""

    def __init__(self):
        super().__init__()
        self.helper = types.SimpleNamespace(projection=torch.randn(WIDTH, WIDTH))

    def forward(self, x):
        return super().forward(x @ self.helper.projection)


class BeginsAsNone(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", None)

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}offset" in state:
            self.offset = torch.empty_like(state[f"{prefix}offset"])
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x):
        return super().forward(x) + (0 if self.offset is None else self.offset)


def calibrated(layer):
    layer.offset = torch.randn(WIDTH)


class Renamed(Layer):
    """Its checkpoints have the weight transposed, and under another key."""

    def __init__(self):
        super().__init__()
        self.register_state_dict_post_hook(lambda _, state, prefix, meta: self.swap(state, prefix, "weight", "kernel"))
        self.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *rest: self.swap(state, prefix, "kernel", "weight")
        )

    @staticmethod
    def swap(state, prefix, old, new):
        state[prefix + new] = state.pop(prefix + old).t()

    def forward(self, x):
        # Rounding depends on the strides.
        return functional.linear(x, self.weight.contiguous(), self.bias)


class WritesToItsState(Layer):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}bias"].add_(1)
        super()._load_from_state_dict(state, prefix, *rest)


class CopiesInPlace(Layer):
    def _load_from_state_dict(self, state, prefix, *rest):
        for name, parameter in self.named_parameters():
            parameter.data.copy_(state[prefix + name])


class OldOverride(Cached):
    def load_state_dict(self, state, strict=True):
        super().load_state_dict(state, strict)


class Versioned(Layer):
    _version = 2

    def _load_from_state_dict(self, state, prefix, meta, *rest):
        if meta.get("version", 1) < 2:
            state[f"{prefix}bias"] = -state[f"{prefix}bias"]
        super()._load_from_state_dict(state, prefix, meta, *rest)


class SparseBuffer(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("links", torch.randn(WIDTH, WIDTH).relu().to_sparse())

    def forward(self, x):
        return super().forward(x @ self.links.to_dense())


class Recurrent(nn.LSTM):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(x)[0]


class Attending(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(WIDTH, 2, WIDTH)


class Tied(nn.Sequential):
    """One layer runs twice, and another has its weight."""

    def __init__(self):
        super().__init__(twice := linear(), twice, linear())
        self[2].weight = twice.weight


class MadeInTheLoader(Layer):
    def _load_from_state_dict(self, state, prefix, *rest):
        super()._load_from_state_dict(state, prefix, *rest)
        self.register_buffer("doubled", self.weight.detach() * 2, persistent=False)

    def forward(self, x):
        return super().forward(x) + (x @ self.doubled if hasattr(self, "doubled") else 0)


class RegisteredOnFirstUse(Cached):
    def renew(self):
        if "doubled" in self._buffers:
            del self.doubled

    def forward(self, x):
        if "doubled" not in self._buffers:
            self.register_buffer("doubled", self.weight.detach() * 2, persistent=False)
        return super().forward(x)


class CachedInDict(Cached):
    def renew(self):
        self.by_device = {}

    def forward(self, x):
        return functional.linear(x, self.by_device.setdefault(x.device, self.weight.detach() * 2))


class Growing(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.rand(int(torch.randint(1, 99, ()))))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.bank.resize_(state[f"{prefix}bank"].shape)
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x):
        return super().forward(x) + self.bank.sum()


class WritesThroughData(Cached):
    def renew(self):
        self.weight.data.clamp_(min=0)
        self.doubled = self.weight.detach() * 2


class TiedToTheTranspose(nn.Sequential):
    def __init__(self):
        super().__init__(linear(), linear())
        self[1].weight = nn.Parameter(self[0].weight.t())

    def forward(self, x):
        return self[0](x) @ self[1].weight.contiguous()


def after_one_run(module):
    module(torch.randn(4, WIDTH))
    return module


def fake_quantized():
    net = nn.Sequential(linear())
    net.qconfig = quantization.get_default_qat_qconfig("x86", version=0)
    return after_one_run(quantization.prepare_qat(net)).apply(quantization.disable_observer)


def with_lora(**options):
    return peft.get_peft_model(mixed(), peft.LoraConfig(target_modules=["0"], init_lora_weights=False, **options))


def on_the_meta_device():
    with torch.device("meta"):
        net = linear()
    net.to_empty(device="cpu").reset_parameters()
    return net


@dataclass
class Case:
    make: object
    # Changes a module that was just made, as training would.
    train: object = None
    # What every route warns of.
    warning: str | None = None
    # A checkpoint of dense tensors cannot hold all its state, so `weights=` and a put are refused or warned of by key.
    refused: str | None = None
    left_out: str | None = None
    # What `weights=` warns of, since torch takes a file for an old checkpoint and converts it.
    as_old: str | None = None


CASES = {
    "dynamic int8": Case(dynamic_int8, warning="stay private.*_packed_params", refused="0._packed_params"),
    "static int8": Case(static_int8, warning="stay private.*_packed_params", refused="1._packed_params"),
    "sparse buffer": Case(SparseBuffer, warning="stay private.*links", refused="links"),
    "extra state, a tensor": Case(TensorExtraState),
    "extra state, a dict": Case(DictExtraState, left_out="_extra_state"),
    "cache in an attribute": Case(Cached),
    "cache in a buffer": Case(CachedInBuffer),
    "cache renewed in place": Case(CachedInPlace),
    "cache in a helper": Case(CachedInHelper),
    "cache filled on first use": Case(CachedOnFirstUse),
    "cache of a number": Case(CachedNumber),
    "helper with a copy of a weight": Case(NeverRenewed),
    "helper with random numbers": Case(RandomFeatures),
    "buffer that begins as None": Case(BeginsAsNone, train=calibrated),
    "hooks that rename": Case(lambda: nn.Sequential(Renamed(), linear())),
    "loader that writes to its state": Case(WritesToItsState, warning="stay private.*bias"),
    "loader that copies in place": Case(CopiesInPlace, warning="stay private.*weight"),
    "override without assign": Case(OldOverride),
    "weight norm by hook": Case(lambda: nn.utils.weight_norm(linear())),
    "weight norm by parametrization": Case(lambda: parametrizations.weight_norm(linear())),
    "spectral norm by hook": Case(lambda: nn.utils.spectral_norm(linear())),
    "spectral norm by parametrization": Case(lambda: parametrizations.spectral_norm(linear())),
    "orthogonal": Case(lambda: parametrizations.orthogonal(linear())),
    "pruned": Case(lambda: prune.l1_unstructured(linear(), "weight", 0.5)),
    "recurrent": Case(Recurrent),
    "attention": Case(Attending),
    "tied": Case(Tied),
    "tied to the transpose": Case(TiedToTheTranspose),
    "loader that resizes a buffer": Case(Growing),
    "hook that writes through data": Case(WritesThroughData, warning="stay private.*weight"),
    "buffer that the loader makes": Case(MadeInTheLoader),
    "buffer registered on first use": Case(RegisteredOnFirstUse),
    "cache in a dict": Case(CachedInDict),
    "lazy, after one run": Case(lambda: after_one_run(nn.Sequential(nn.LazyLinear(WIDTH), nn.LazyBatchNorm1d()))),
    "made on the meta device": Case(on_the_meta_device),
    "fake quantization": Case(fake_quantized, as_old="stay private.*eps"),
    "lora": Case(with_lora),
    "dora": Case(lambda: with_lora(use_dora=True)),
    "scripted": Case(lambda: script(mixed())),
    "traced": Case(lambda: trace(mixed(), torch.zeros(3, WIDTH))),
    "fx": Case(lambda: torch.fx.symbolic_trace(mixed())),
    # The other backends run autograd, which torch would then refuse in the processes that later tests fork.
    "compiled": Case(lambda: torch.compile(mixed(), backend="eager")),
}
