"""The GStreamer plug-in in processes of gst-launch-1.0. tests/gstreamer has the tests that must steer a pipeline."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import PATIENCE, ROOT, code_in, eventually, run_python, used_bytes

import tensord

PLUGINS = Path(os.environ.get("TENSORD_TEST_BUILD", ROOT / "build/release")) / "gstreamer-1.0"
GUIDE = "docs/guides/gstreamer.md"
IMAGES = {
    "RGB": "RGB3", "BGR": "BGR3", "RGBA": "AB24", "RGBx": "XB24", "BGRA": "AR24", "BGRx": "XR24", "GRAY8": "GREY",
    "GRAY16_LE": "Y16", "NV12": "NV12", "NV21": "NV21", "NV16": "NV16", "P010_10LE": "P010", "I420": "YU12",
    "YV12": "YV12", "Y42B": "YU16", "Y444": "YU24", "NV61": "NV61", "NV24": "NV24", "YUY2": "YUYV", "UYVY": "UYVY",
}  # fmt: skip

pytestmark = pytest.mark.skipif(
    not (shutil.which("gst-launch-1.0") and (PLUGINS / "libgsttensord.so").exists()),
    reason=f"gst-launch-1.0 is not installed, or the plug-in is not in {PLUGINS}; run scripts/test release",
)


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path):
    monkeypatch.setenv("GST_PLUGIN_PATH", str(PLUGINS))
    monkeypatch.setenv("GST_REGISTRY", str(PLUGINS.with_name("gstreamer.registry")))
    monkeypatch.setenv("G_DEBUG", "fatal-warnings")
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def launched(description):
    with subprocess.Popen(["gst-launch-1.0", "-q", *description.split()]) as process:
        try:
            yield process
        finally:
            process.kill()


def launch(description):
    with launched(description) as process:
        assert process.wait(PATIENCE) == 0


def frames(format, width=33, height=17, count=3):
    """No two of them are alike."""
    caps = f"video/x-raw,format={format},width={width},height={height}"
    return f"videotestsrc num-buffers={count} horizontal-speed=1 ! {caps}"


def to_file(name, properties=""):
    return f"tensordsrc channel={name} until-closed=true {properties} ! filesink location={name} async=false"


def rows_in(file, height, row_bytes):
    """The packed frames that filesink wrote, without the padding of their rows."""
    return np.fromfile(file, "uint8").reshape(-1, height, -(-row_bytes // 4) * 4)[:, :, :row_bytes]


def written_by(sources, heap_byte):
    """What filesink gets from each source, in a process whose new memory is full of that byte."""
    heap = {"G_SLICE": "always-malloc", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    with mock.patch.dict(os.environ, heap, MALLOC_PERTURB_=str(255 - heap_byte)):
        launch(" ".join(f"{source} ! filesink location={name}.sent" for name, source in sources.items()))
    return {name: np.fromfile(f"{name}.sent", "uint8") for name in sources}


@pytest.mark.parametrize(("width", "height"), [(33, 17), (34, 18), (1, 1)])
@pytest.mark.parametrize("before_the_sink", ["", "identity drop-allocation=true !"], ids=["shared", "copied"])
def test_every_format_arrives_byte_for_byte(client, width, height, before_the_sink):
    formats = [*IMAGES, "ARGB", "RGB16", "v210", "Y41B", "I420_10LE", "GBR", "RGB8P"]
    sources = {name: frames(name, width, height) for name in formats}
    receivers = {name: client.receiver(name) for name in formats}
    sink = f"{before_the_sink} tensordsink min-receivers=2 sync=false"
    with launched(" ".join(map(to_file, formats))) as receiver:
        launch(" ".join(f"{source} ! {sink} channel={name}" for name, source in sources.items()))
        assert receiver.wait(PATIENCE) == 0

    sent, again = written_by(sources, 0), written_by(sources, 0xAA)
    for name in formats:
        # The other bytes are padding that videotestsrc never writes.
        written = sent[name] == again[name]
        assert written.sum() >= 3 * width * height, name
        assert np.array_equal(np.fromfile(name, "uint8")[written], sent[name][written]), name
        image = receivers[name].recv(timeout=PATIENCE).value.image
        is_image = name in IMAGES and not (name in ("YUY2", "UYVY") and width % 2)
        assert (image and image.fourcc) == (IMAGES[name] if is_image else None)


def test_python_gets_rgb_as_rows_and_columns_with_caps_and_times(client):
    rx = client.receiver("c", until_closed=True)
    launch(f"{frames('RGB')} ! tensordsink channel=c {frames('RGB')} ! filesink location=sent")
    messages = list(rx)
    arrays = [m.value.numpy() for m in messages]
    assert [(array.shape, array.strides) for array in arrays] == [((17, 33, 3), (100, 3, 1))] * 3
    assert np.array_equal(np.stack(arrays).reshape(3, 17, 99), rows_in("sent", 17, 99))
    assert [m.meta["gst.pts"] for m in messages] == ["0", "33333333", "66666666"]
    assert messages[0].meta["gst.duration"] == "33333333"
    assert "width=(int)33, height=(int)17" in messages[2].meta["gst.caps"]


@pytest.mark.parametrize(("format", "order"), [("I420", (1, 2)), ("YV12", (2, 1)), ("NV12", None)])
def test_python_gets_the_planes_of_a_frame(client, format, order):
    rx = client.receiver("c")
    launch(f"{frames(format, count=1)} ! tensordsink channel=c {frames('I420', count=1)} ! filesink location=sent")
    sent = np.fromfile("sent", "uint8")
    luma, chroma = sent[: 36 * 18].reshape(18, 36)[:17, :33], sent[36 * 18 :].reshape(2, 9, 20)[:, :, :17]
    frame = rx.recv(timeout=PATIENCE).value
    assert np.array_equal(frame.plane(0).numpy(), luma)
    planes = [frame.plane(index).numpy() for index in order] if order else frame.plane(1).numpy().transpose(2, 0, 1)
    assert np.array_equal(planes, chroma)


def test_arrays_and_views_from_python_become_frames(client):
    random = np.random.default_rng(0)
    rgb = random.integers(0, 256, (6, 8, 3), "uint8")
    pooled = client.tensor(rgb)
    values = [
        rgb,
        rgb[:, :5],
        rgb[:, :, 0],
        rgb[:1, :1],
        random.integers(0, 256, (3, 5, 4), "uint8"),
        random.integers(0, 65536, (3, 5), "uint16"),
        pooled[1:4, 2:7],
        pooled[::-1],
        pooled[:, ::2],
        pooled[:, :, 1],
    ]
    with launched(to_file("c")) as receiver:
        with client.sender("c", min_receivers=1) as tx:
            for value in values:
                tx.send(value, timeout=PATIENCE)
        assert receiver.wait(PATIENCE) == 0
    rows = [row.tobytes() for value in values for row in np.asarray(value)]
    assert Path("c").read_bytes() == b"".join(row + bytes(-len(row) % 4) for row in rows)


@pytest.mark.parametrize(
    ("fourcc", "pixel"),
    [("RGB3", b"RGB"), ("BG24", b"RGB"), ("BGR3", b"BGR"), ("RG24", b"BGR"), ("AB24", b"RGBA"), ("XB24", b"RGBx"),
     ("AR24", b"BGRA"), ("XR24", b"BGRx")],
)  # fmt: skip
def test_an_images_fourcc_gives_its_colours(client, fourcc, pixel):
    image = client.empty_image(tensord.Image(fourcc, 5, 3))
    image.numpy()[:] = list(pixel)
    with launched(to_file("c", "! videoconvert ! video/x-raw,format=RGB")) as receiver:
        with client.sender("c", min_receivers=1) as tx:
            tx.send(image, timeout=PATIENCE)
        assert receiver.wait(PATIENCE) == 0
    assert rows_in("c", 3, 15).tobytes() == b"RGB" * 15


def test_a_padded_planar_image_and_audio_from_python(client):
    image = client.empty_image(tensord.Image("NV12", 8, 4))
    image.plane(0).numpy()[:] = np.arange(32).reshape(4, 8)
    image.plane(1).numpy()[:] = np.arange(32, 48).reshape(2, 4, 2)
    stacked = np.arange(48, dtype="uint8").reshape(6, 8)
    sound = np.arange(10, dtype="int16").reshape(5, 2)
    with launched(to_file("c")) as receiver:
        with client.sender("c", min_receivers=1) as tx:
            tx.send(image, timeout=PATIENCE)
            tx.send(stacked, meta={"gst.caps": "video/x-raw,format=NV12,height=4"})
            tx.send(sound, meta={"gst.caps": "audio/x-raw,format=S16LE,rate=8000,channels=2,layout=interleaved"})
        assert receiver.wait(PATIENCE) == 0
    assert Path("c").read_bytes() == 2 * stacked.tobytes() + sound.tobytes()


def test_compressed_video_decodes_as_it_would_in_one_pipeline(client):
    encoded = f"{frames('I420', 64, 48, 20)} ! theoraenc"
    with launched(to_file("c", "! theoradec")) as receiver:
        launch(f"{encoded} ! tensordsink channel=c min-receivers=1 sync=false")
        assert receiver.wait(PATIENCE) == 0
    launch(f"{encoded} ! theoradec ! filesink location=sent")
    assert Path("c").stat().st_size == 20 * 64 * 48 * 3 // 2
    assert Path("c").read_bytes() == Path("sent").read_bytes()


def test_a_receiver_goes_on_through_senders_that_end_die_and_change_the_size(client):
    grey = "videoconvert ! videoscale add-borders=false ! video/x-raw,format=GRAY8,width=4,height=1"
    onward = client.receiver("onward", depth=64)
    with launched(f"tensordsrc channel=c ! {grey} ! tensordsink channel=onward sync=false"):
        launch(
            "videotestsrc pattern=white num-buffers=2 ! video/x-raw,format=RGB ! tensordsink channel=c min-receivers=1"
        )
        assert [onward.recv(timeout=PATIENCE).value.numpy().min() for _ in range(2)] == [255, 255]
        with launched("videotestsrc pattern=black ! video/x-raw,format=BGRx,width=33 ! tensordsink channel=c"):
            assert onward.recv(timeout=PATIENCE).value.numpy().max() == 0
        launch("videotestsrc pattern=white num-buffers=1 ! video/x-raw,format=RGBA,height=9 ! tensordsink channel=c")
        eventually(lambda: onward.recv(timeout=PATIENCE).value.numpy().min() == 255)
    onward.close()
    eventually(lambda: used_bytes(client) == 0)


def test_a_sender_goes_on_through_receivers_that_hang_die_and_come(client):
    with launched(f"{frames('RGB', count=-1)} ! tensordsink channel=c min-receivers=1 sync=false"):
        with launched("tensordsrc channel=c ! identity sleep-time=600000000 ! fakesink"):
            eventually(lambda: [end["queued"] for channel in client.channels() for end in channel["receivers"]] == [8])
        launch(to_file("c", "num-buffers=5"))
    assert len(rows_in("c", 17, 99)) == 5
    eventually(lambda: used_bytes(client) == 0)


def test_the_guides_program_prints_what_it_says(daemon):
    program = "".join(code_in(GUIDE, "python"))
    printed = run_python(program).splitlines()
    assert printed[1:] == re.findall(r"print\(.*\) +# (.*)", program)


def test_the_guide_lists_each_property():
    def properties(element):
        text = subprocess.run(["gst-inspect-1.0", element], check=True, capture_output=True, text=True).stdout
        return set(re.findall(r"^  ([a-z-]+) +: ", text.partition("Element Properties:")[2], re.MULTILINE))

    guide = (ROOT / GUIDE).read_text()
    for element, side, relative in (("tensordsink", "Sink", "fdsink"), ("tensordsrc", "Source", "fdsrc")):
        listed = re.findall(rf"^\| `([a-z-]+)` \| (?:Both|{side}) ", guide, re.MULTILINE)
        assert set(listed) == properties(element) - properties(relative)
