"""1080p RGB frames from one GStreamer pipeline to four, each in a process of its own, beside shmsink and shmsrc."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness import PATIENCE_SECONDS, Row, floor_row, medians, speed_row, temporary_folder
from stores import daemon

import tensord

PLUGINS = Path(__file__).resolve().parents[2] / "build/release/gstreamer-1.0"
RECEIVERS = 4
SAMPLE_SECONDS = 1.0
WARM_FRAMES = 20
CAPS = "video/x-raw,format=RGB,width=1920,height=1080,framerate=60/1"
# Both sinks offer their memory upstream, so neither copies these frames.
DRAWN = f"videotestsrc pattern=black ! {CAPS}"
# These cost nothing to make, and lie elsewhere, like those of a camera that keeps to its own buffers.
FOREIGN = f"videotestsrc pattern=black num-buffers=1 ! {CAPS} ! imagefreeze ! {CAPS} ! identity drop-allocation=true"
# shmsink copies once its area is full, so it gets far more than it uses.
AREA_BYTES = 32 * 1920 * 1080 * 3
OURS, SHM, ALONE = "tensord", "`shmsink`", "the first pipeline alone"


class Peer:
    """A pipeline in another process."""

    def __init__(self, description: str) -> None:
        self._process = subprocess.Popen(
            ["/usr/bin/python3", Path(__file__).with_name("gstreamer_peer.py"), description],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"GST_PLUGIN_PATH": str(PLUGINS)},
        )

    def progress(self) -> tuple[int, float]:
        """Its frames and its CPU time so far."""
        assert self._process.stdin and self._process.stdout
        print(file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"this pipeline has failed: {self._process.args}")
        frames, seconds = line.split()
        return int(frames), float(seconds)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        # A shmsink that is killed leaves its memory behind.
        for area in Path("/dev/shm").glob(f"shmpipe.{self._process.pid:5}.*"):
            area.unlink()


def _cpu_seconds(pid: int) -> float:
    return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


@contextlib.contextmanager
def _streaming(socket: str, way: str, source: str, paced: bool) -> Iterator[list[Peer]]:
    """The sender, and then its receivers."""
    with temporary_folder() as folder, contextlib.ExitStack() as stack:
        sink, receiver = {
            OURS: (f"tensordsink channel=frames socket={socket}", f"tensordsrc channel=frames socket={socket}"),
            SHM: (
                f"shmsink socket-path={folder}/shm shm-size={AREA_BYTES}",
                f"shmsrc socket-path={folder}/shm is-live=true ! {CAPS}",
            ),
            ALONE: ("fakesink", None),
        }[way]

        def start(description: str) -> Peer:
            peer = stack.enter_context(contextlib.closing(Peer(f"{description} name=last enable-last-sample=false")))
            peer.progress()
            return peer

        peers = [start(f"{source} ! {sink} sync={paced}")]
        peers += [start(f"{receiver} ! fakesink sync=false") for _ in range(RECEIVERS if receiver else 0)]
        yield peers


def _totals(peers: Sequence[Peer], daemon_pid: int) -> tuple[list[int], float, float]:
    frames, seconds = zip(*(peer.progress() for peer in peers), strict=True)
    return list(frames), sum(seconds) + _cpu_seconds(daemon_pid), time.perf_counter()


def _per_frame(socket: str, way: str, source: str, paced: bool) -> float:
    """For each frame that the slowest pipeline gets: the CPU time of all processes if `paced`, and else the time."""
    with tensord.connect(socket) as client:
        daemon_pid = client.status()["pid"]
    with _streaming(socket, way, source, paced) as peers:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while peers[-1].progress()[0] < WARM_FRAMES:
            if time.monotonic() > deadline:
                raise RuntimeError(f"no frames arrive through {way}")
            time.sleep(0.05)
        frames_before, cpu_before, began = _totals(peers, daemon_pid)
        time.sleep(SAMPLE_SECONDS)
        frames_after, cpu_after, ended = _totals(peers, daemon_pid)
    frames = min(after - before for before, after in zip(frames_before, frames_after, strict=True))
    return (cpu_after - cpu_before if paced else ended - began) / frames


def measure(repetitions: int) -> Iterator[Row]:
    with daemon() as socket:
        for frame, source, ways in (("drawn in place", DRAWN, (OURS, SHM, ALONE)), ("copied", FOREIGN, (OURS, SHM))):
            for paced, quantity in ((False, "time at the highest rate"), (True, "CPU time at 60 frames a second")):
                trials = {way: functools.partial(_per_frame, socket, way, source, paced) for way in ways}
                seconds = medians(trials, repetitions)
                work = f"a 1080p frame to four pipelines, {frame}: {quantity}"
                yield speed_row(work, seconds[OURS], SHM, seconds[SHM], 2)
                if ALONE in ways:
                    yield floor_row(work, seconds[OURS], ALONE, seconds[ALONE])
