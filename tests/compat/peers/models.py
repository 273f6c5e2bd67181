"""A worker with models, which uses only what release 0.1.0 has. Tests import it for today's side too.

It reads a command from a line, and answers with one. A digest stands for the model's output.

    load SOCKET KIND FOLDER SEED -> digest      update -> revision, digest      package -> the folder of its tensord
"""

import hashlib
import sys
from pathlib import Path

import torch
import transformers
from torch import nn

import tensord
import tensord.torch
import tensord.transformers

torch.set_num_threads(1)


class Net(nn.Module):
    """With a tie, and a buffer that is in no state dict."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.table, self.norm, self.head = nn.Embedding(300, 64), nn.LayerNorm(64), nn.Linear(64, 300)
        self.head.weight = self.table.weight
        self.register_buffer("ramp", torch.linspace(1, 2, 64), persistent=False)

    def forward(self, tokens):
        return self.head(self.norm(self.table(tokens) * self.ramp))


def load(client, kind, folder, seed=0):
    """from_pretrained chooses its name itself, and the versions must agree on that."""
    if kind == "from_pretrained":
        return tensord.transformers.from_pretrained(transformers.LlamaForCausalLM, folder, client=client)
    weights = Path(folder, "model.safetensors") if kind == "file" else None
    return tensord.torch.load_module("net", lambda: Net(seed), weights=weights, client=client)


def digest(model):
    with torch.no_grad():
        output = model.requires_grad_(False)(torch.arange(3, 11)[None])
    return hashlib.sha256(getattr(output, "logits", output).numpy().tobytes()).hexdigest()


def main():
    model = None
    for line in sys.stdin:
        try:
            match line.split():
                case ["package"]:
                    print(Path(tensord.__file__).parent)
                case ["load", socket, kind, folder, seed]:
                    model = load(tensord.connect(socket), kind, folder, int(seed))
                    print(digest(model))
                case ["update"]:
                    print(tensord.torch.update(model), digest(model))
        except Exception as error:
            print("error", type(error).__name__, *str(error).split())
        sys.stdout.flush()


if __name__ == "__main__":
    main()
