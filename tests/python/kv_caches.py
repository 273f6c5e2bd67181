"""KV caches as vLLM lays them out, for the connector's copies on the CPU and on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tensord.vllm._kv_cache import open_kv_cache

SIZES = {"layer": 3, "block": 6, "head": 2, "token": 16, "content": 128}
# The order of the axes in memory, and into how many blocks of its own the backend cuts each of vLLM's.
LAYOUTS = [
    ("layer block head token content", 1),
    ("layer block token head content", 1),
    ("block layer head token content", 1),
    ("layer head block token content", 1),
    ("layer block token head content", 2),
]


def _random_cache(layout, device):
    """Also returns a tensor of all of it, as [layer, block, ...]."""
    order, cuts = layout[0].split(), layout[1]
    sizes = SIZES | {"block": SIZES["block"] * cuts, "token": SIZES["token"] // cuts}
    memory = torch.randn([sizes[axis] for axis in order], dtype=torch.bfloat16, device=device)
    whole = memory.permute([order.index(axis) for axis in SIZES])
    layers = {str(number): layer for number, layer in enumerate(whole)}
    pages = dict.fromkeys(layers, whole[0].nbytes // SIZES["block"])
    return open_kv_cache(layers, SIZES["block"], pages), whole.unflatten(1, (SIZES["block"], cuts))


def assert_blocks_move_between_caches(client, layout, device, delay=lambda: None):
    """`delay` holds up the work that follows it on the current stream."""
    with torch.inference_mode(), ThreadPoolExecutor(1) as thread:
        (source, in_source), (target, in_target) = (_random_cache(layout, device) for _ in range(2))
        expected = in_target * 2
        expected[:, [5, 0]] = in_source[:, [1, 4]] * 2

        values = {name: client.empty(source.block_bytes, "uint8") for name in ("one", "other")}
        delay()
        in_source *= 2
        source.order_reads()
        thread.submit(source.read, [1, 4], list(values.values())).result()
        client.put_many(values)

        delay()
        in_target *= 2
        target.order_writes()
        thread.submit(target.write, [5, 0], client.get_many(values)).result()
        assert torch.equal(in_target, expected)
