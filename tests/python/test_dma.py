"""DMA-BUFs from a real heap. scripts/test-vm has one."""

import os
import queue
import sys

import pytest
from support import PATIENCE, Daemon, check_config, code_in, eventually, run_python

import tensord

pytestmark = pytest.mark.skipif(
    not os.access("/dev/dma_heap/system", os.R_OK), reason="no DMA heap can be opened; run scripts/test-vm"
)


@pytest.fixture(scope="module")
def daemon():
    with Daemon(settings="[pool.frames]\nmemory = 'dma'") as started:
        yield started


def test_a_descriptor_goes_out_and_comes_back_with_a_callback(client):
    source = client.tensor(b"\1\0\2\0").to(memory="dma")
    released = queue.Queue()
    with open(source.export_dma_buf(), "rb", buffering=0) as file:
        imported = client.import_dma_buf(file, (2,), "uint16", on_release=lambda: released.put("free"))
    assert (imported.memory, imported.pool, imported.shape) == ("dma", "frames", (2,))
    with source.write() as array:
        array[0] = 7
    with imported.read() as array:
        assert array.tolist() == [7, 2]
    imported.close()
    assert (client.pools()[1]["buffers"], released.empty()) == (2, True)
    del array
    assert released.get(timeout=PATIENCE) == "free"


def test_an_exception_in_a_callback_is_reported_and_later_ones_still_come(client, monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reported.append(report.exc_type))
    source = client.empty_image(tensord.Image("YUYV", 64, 4), memory="dma")
    fd = source.export_dma_buf()
    for _ in range(2):
        client.import_dma_buf(fd, on_release=lambda: 1 / 0).close()
    eventually(lambda: reported == [ZeroDivisionError] * 2)
    with pytest.raises(tensord.InvalidArgument, match="must be callable"):
        client.import_dma_buf(fd, on_release=3)
    with pytest.raises(tensord.InvalidArgument, match="a descriptor or have fileno"):
        client.import_dma_buf("/dev/video0")
    os.close(fd)


def test_a_program_may_end_while_callbacks_are_due(daemon):
    source = """
        import sys, time, tensord
        client = tensord.connect(sys.argv[1])
        fd = client.empty(1, memory="dma").export_dma_buf()
        kept = client.import_dma_buf(fd, on_release=lambda: None)
        for _ in range(20):
            client.import_dma_buf(fd, on_release=lambda: time.sleep(0.01))
        print("done")
    """
    assert run_python(source, daemon.socket) == "done\n"


def test_the_manuals_blocks(client, tmp_path):
    names = {"client": client}
    exec(code_in("docs/guides/dma-buf.md", "python")[0], names)
    assert names["frame"].memory == "dma"
    (config,) = code_in("docs/guides/dma-buf.md", "toml")
    assert "pool camera: 256 MiB of dma" in check_config(config, tmp_path)
