"""The second way to number a video's frames: as `ffmpeg -f rawvideo` puts them out.

That is how BOSTVG's authors read their videos. FFmpeg repeats and drops frames to keep a constant
rate, so its numbers differ from decoding order if the rate varies or the picture starts late.
"""

import numpy as np

SLACK_FRAMES = 2  # By which two programs' counts of one video may differ.
_DRIFT = 1.1  # Frames by which FFmpeg lets its output run ahead or behind.


def at_constant_rate(times: np.ndarray, rate: float, count: int) -> np.ndarray | None:
    """Returns the decoded frame that each number shows, if `count` was counted that way.

    Args:
        times: the seconds at which each decoded frame appears, and then the end.
        rate: the stream's nominal frames a second.
        count: a record's `img_num`. Decoding order wins wherever it fits that as well.
    """
    decoded = len(times) - 1
    if count == decoded:
        return None
    copies, put_out, held = np.zeros(decoded, int), 0, [0, 0, 0]
    for frame, tick in enumerate((times[:-1] * rate).tolist()):
        behind = tick - put_out
        added = round(behind + 1) if behind + 1 > _DRIFT else int(behind + 1 >= -_DRIFT)
        held = [*held[1:], round(behind - 0.6) if behind > _DRIFT else 0]
        copies[frame - 1] += held[-1]
        copies[frame] += added - held[-1]
        put_out += added
    # How long the last frame is held depends on FFmpeg's version.
    ends = put_out + sorted(held)[1], round(times[-1] * rate)
    nearest = int(np.clip(count, min(ends), max(ends)))
    if abs(count - nearest) > SLACK_FRAMES or abs(count - nearest) >= abs(count - decoded):
        return None
    return np.searchsorted(copies.cumsum(), np.arange(nearest), "right").clip(max=decoded - 1)
