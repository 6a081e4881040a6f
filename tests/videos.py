"""Makes small videos, each awkward in one way."""

import fractions
import os

import av
import numpy as np

from omnistvg_jax.media import sampling
from omnistvg_jax.media.video import Video

GREY, RED = (205, 205, 200), (220, 30, 30)


def picture(left=8):
    """64 x 32, with a red square in the top half."""
    frame = np.full((32, 64, 3), GREY, np.uint8)
    frame[2:14, left : left + 12] = RED
    return frame


def write(path, frames, codec="libx264", start=0, arrange=lambda stream: None, **options):
    """Writes ten frames a second. Returns the path."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 10, width=64, height=32, options=options)
        arrange(stream)
        for number, rgb in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(rgb)
            frame.pts, frame.time_base = 10 * start + number, fractions.Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def spoil(path, *numbers):
    """Zeroes those packets."""
    content = bytearray(path.read_bytes())
    with av.open(path) as container:
        for number, packet in enumerate(container.demux(video=0)):
            if number in numbers:
                content[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    path.write_bytes(content)
    return path


def replace_keeping_date(path, content):
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def scanned(path, size=None):
    """The video as decoding shows it to be, and all its frames."""
    opened = path if isinstance(path, Video) else Video.open(path)
    sampled = sampling.sample(opened, lambda video: np.arange(video.num_frames), size=size)
    return sampled.video, np.array(sampled.per_frame[:])


def red_box(frame):
    rows, columns = np.nonzero(frame[..., 0].astype(int) - frame[..., 1] > 90)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
