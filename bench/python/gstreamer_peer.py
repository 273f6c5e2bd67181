"""Plays the pipeline that is its argument. For each line on its input, it prints how many frames the element `last` has
had, and the seconds of CPU time that the process has used. It needs the system's Python, for GStreamer's bindings.
"""

import sys
import time

import gi

gi.require_version("Gst", "1.0")
from gi.repository import Gst  # noqa: E402


def main() -> None:
    Gst.init(None)
    pipeline = Gst.parse_launch(sys.argv[1])
    pipeline.set_state(Gst.State.PLAYING)
    for _ in sys.stdin:
        if failure := pipeline.get_bus().pop_filtered(Gst.MessageType.ERROR):
            sys.exit(str(failure.parse_error()))
        frames = pipeline.get_by_name("last").get_property("stats").get_value("rendered")
        print(frames, time.process_time(), flush=True)


if __name__ == "__main__":
    main()
