"""examples/python/pipeline.py, with the real ResNet-18."""

import re

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from support import ROOT, child, eventually, finish, used_bytes

COUNT = 6


def test_the_pipeline_gives_what_the_model_gives_directly(client, tmp_path, monkeypatch, capfd):
    try:
        for file in ("config.json", "model.safetensors"):
            hf_hub_download("timm/resnet18.a1_in1k", file)
    except Exception as error:
        pytest.skip(f"ResNet-18 cannot be downloaded ({error})")
    monkeypatch.syspath_prepend(ROOT / "examples/python")
    import pipeline

    model = timm.create_model(pipeline.MODEL, pretrained=True).eval()
    paths, expected = [str(tmp_path / f"{index}.jpg") for index in range(COUNT)], []
    for index, path in enumerate(paths):
        Image.fromarray(np.random.default_rng(index).integers(0, 256, (8 + 9 * index, 40, 3), np.uint8)).save(path)
        pixels = torch.tensor(np.array(Image.open(path).resize((224, 224)))) / 255
        pixels = (pixels - torch.tensor(model.pretrained_cfg["mean"])) / torch.tensor(model.pretrained_cfg["std"])
        with torch.no_grad():
            score, label = model(pixels.permute(2, 0, 1)[None].contiguous())[0].max(0)
        expected.append(f"{path}: class {label}, score {score:.4f}")

    # Forked, because importing timm again would take longer than all the rest.
    with child(pipeline.main, paths) as process:
        finish(process)
    printed = capfd.readouterr().out
    assert [line for line in printed.splitlines() if ": class" in line] == expected
    shown, dropped = map(int, re.search(r"showed (\d+) and dropped (\d+)", printed).groups())
    assert shown >= 1
    assert shown + dropped == COUNT
    eventually(lambda: used_bytes(client) == 0)
