import atexit
import os
import subprocess

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import tensord

# Each model takes 2 MiB in bfloat16.
with open("tensord.toml", "w") as config:
    config.write(f'[pool.default]\nmemory = "shm"\ncapacity = "9MiB"\ndisk = "{os.getcwd()}/disk"\n')
os.environ["TENSORD_SOCKET"] += "-small"
small = subprocess.Popen(["tensord", "--config", "tensord.toml", "--socket", os.environ["TENSORD_SOCKET"]])
atexit.register(lambda: small.terminate() or small.wait())
tensord.connect(timeout=60)

folders = [f"model{number}" for number in range(12)]
for folder in folders:
    GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=20)).save_pretrained(folder)
tokens = torch.arange(8)[None]
