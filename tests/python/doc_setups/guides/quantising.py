import torch
from transformers import LlamaConfig, LlamaForCausalLM


def Net():
    return torch.nn.Sequential(torch.nn.Linear(32, 32))


torch.save(Net().state_dict(), "net.pt")
small = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LlamaForCausalLM(LlamaConfig(**small)).save_pretrained("llama")
