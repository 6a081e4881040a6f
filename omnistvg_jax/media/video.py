"""Reading chosen frames of a video, and writing H.264."""

import contextlib
import dataclasses
import fractions
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from omnistvg_jax import optional
from omnistvg_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class SampledVideo:
    frames: list[np.ndarray]  # Each [H, W, 3] uint8 RGB, upright.
    frame_ids: np.ndarray  # [T], counted from 0 in decoding order.
    num_frames: int
    fps: float


def read_frames(
    path: pathlib.Path, choose: Callable[[int, float], np.ndarray], size: Sequence[int]
) -> SampledVideo:
    """Decodes a video, keeping the frames `choose(num_frames, fps)` stretched to `size` (H, W)."""
    # Headers miss or misstate the frame count. Counting packets is quick and nearly always right.
    with _open(path) as (container, stream):
        count = sum(
            1 for packet in container.demux(stream) if packet.size and not packet.is_discard
        )
        fps = float(stream.average_rate or stream.guessed_rate or 25)
    frames, decoded = _decode(path, choose(max(count, 1), fps), size)
    if not decoded:
        raise UserError(f"{path} has no frame that can be decoded.")
    if decoded != count:
        frames, _ = _decode(path, choose(decoded, fps), size)
    return SampledVideo(frames, choose(decoded, fps), decoded, fps)


def _decode(
    path: pathlib.Path, frame_ids: np.ndarray, size: Sequence[int]
) -> tuple[list[np.ndarray], int]:
    wanted, frames, count = set(frame_ids.tolist()), [], 0
    with _open(path) as (container, stream):
        for frame in container.decode(stream):
            if count in wanted:
                turns = frame.rotation // 90
                height, width = size[::-1] if turns % 2 else size
                rgb = frame.reformat(width, height, "rgb24", interpolation="AREA").to_ndarray()
                frames.append(np.rot90(rgb, turns))
            count += 1
    return frames, count


@contextlib.contextmanager
def _open(path: pathlib.Path) -> Iterator[tuple[Any, Any]]:
    av = optional.require("av", "Reading video")
    # Before version 19, PyAV fails on tags that are not UTF-8 unless it is given this.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        # An absolute path cannot be taken for one of FFmpeg's protocols, such as "http:".
        with av.open(str(path.absolute()), **lenient) as container:
            if not container.streams.video:
                raise UserError(f"{path} has no video stream.")
            yield container, container.streams.best("video")
    except av.FFmpegError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error


def write_mp4(target: IO[bytes], frames: Sequence[np.ndarray], fps: float, crf: int = 23) -> None:
    """Encodes RGB frames of even height and width as H.264 that browsers play."""
    av = optional.require("av", "Writing video")
    with av.open(target, "w", format="mp4") as container:
        rate = fractions.Fraction(fps).limit_denominator(1001)
        options = {"crf": str(crf), "preset": "veryfast", "threads": "1"}
        stream = container.add_stream("libx264", rate=rate, options=options)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame))))
        container.mux(stream.encode())
