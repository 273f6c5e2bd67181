import torch
from transformers import GPT2Config, GPT2LMHeadModel

trainer = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8))
trainer.save_pretrained("policy")
optimizer = torch.optim.SGD(trainer.parameters(), lr=0.1)
tokens = torch.arange(8)[None]
