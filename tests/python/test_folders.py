"""Folders that transformers has saved into more than once."""

import torch
from transformers import GPT2Config, GPT2Model


def test_load_follows_a_folder_that_is_saved_with_and_without_shards(client, tmp_path):
    model = GPT2Model(GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=1))
    for step, shard_size in enumerate(["8KB", "1GB", "8KB", "4KB", "1GB"]):
        torch.nn.init.constant_(model.wte.weight, step)
        model.save_pretrained(tmp_path, max_shard_size=shard_size)
        loaded = client.load("model", tmp_path).torch()
        torch.testing.assert_close(loaded, dict(model.state_dict()), rtol=0, atol=0)
