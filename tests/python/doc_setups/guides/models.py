import torch
from torch.utils.data import DataLoader  # noqa: F401
from transformers import AutoModel, GPT2Config, GPT2Model  # noqa: F401

import tensord
from tensord.transformers import from_pretrained  # noqa: F401


def Net():
    return torch.nn.Linear(4, 2)


client = tensord.connect()
trained = Net()
dataset = torch.zeros(128, 4)
torch.save(trained.state_dict(), "net.pt")
tensord.save(trained.state_dict(), "net.safetensors")
GPT2Model(GPT2Config(n_layer=1, n_head=1, n_embd=8)).save_pretrained("folder")
