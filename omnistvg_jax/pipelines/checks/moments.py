"""What can be wrong with a query or its features."""

import collections
import math
import pathlib
from collections.abc import Iterator

import numpy as np

from omnistvg_jax.core import progress, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import queries
from omnistvg_jax.formats.feature_files import FeatureFolders
from omnistvg_jax.pipelines.checks.diagnostics import AnnotationCheck, Problem, spread


def problems(query: queries.Query) -> list[Problem]:
    return list(_problems(query))


def _problems(query: queries.Query) -> Iterator[Problem]:
    if not query.sentence.strip():
        yield Problem("The sentence is empty; write one.")
    yield from (Problem(f"In this record {fault}.", fault) for fault in query.mended)
    outside = [start for start, _ in query.windows if not 0 <= start < query.duration]
    if outside:
        yield Problem(
            f"A window starts at {outside[0]:g}, outside the video's {query.duration:g} s. Correct "
            "it or the duration; times are seconds."
        )
    elif (np.diff(query.windows) <= 0).any():
        yield Problem(f"Each of the windows {query.windows.tolist()} must end after it starts.")
    elif query.exceeds_duration:
        message = f"A window ends after the video's {query.duration:g} s. It is cut there."
        yield Problem(message, "a moment ended after its video did")


def read_clips(folders: FeatureFolders, vid: str, duration: float) -> np.ndarray:
    """Returns a video's features, or says why they do not fit it."""
    data, clips = folders.data, folders.video(vid)
    if abs(len(clips) - duration / data.clip_seconds) > max(3, 0.25 * len(clips)):
        raise UserError(
            f"{folders.video_paths(vid)[0]}: {len(clips)} features of {data.clip_seconds:g} s do "
            f"not fit a duration of {duration:g} s. Correct the duration, or set "
            f"config.data.clip_seconds to about {duration / len(clips):.2g}."
        )
    clips = clips[: math.ceil(duration / data.clip_seconds)]
    if len(clips) > data.max_frames:
        raise UserError(
            f"The video {vid!r} has {len(clips)} clips, and config.data.max_frames is "
            f"{data.max_frames}. Raise it, or use longer clips."
        )
    return clips


def inspect(
    path: pathlib.Path, folders: FeatureFolders, sentences: bool, decode: bool
) -> AnnotationCheck:
    """`sentences` tells whether their features are supplied."""
    parsed, faults = queries.read_records(path)
    found, by_video = AnnotationCheck(), collections.defaultdict(list)
    found.videos = {key: query.vid for key, query in parsed.items()}
    for key, fault in faults.items():
        found.add(key, [Problem(fault)])
    for key, query in parsed.items():
        by_video[query.vid].append(query)
        found.add(key, problems(query))
        if "train" in path.name and not len(query.windows):
            found.add(key, [Problem("There are no 'relevant_windows' to learn; add them.")])
        try:
            if sentences and (decode or not storage.exists(folders.sentence_path(query))):
                folders.sentence(query)
        except UserError as error:
            found.add(key, [Problem(f"{error} Make its features again.")])
    for vid, own in progress.bar(by_video.items(), "Checking", leave=False):
        try:
            if decode or not all(map(storage.exists, folders.video_paths(vid))):
                read_clips(folders, vid, max(query.duration for query in own))
        except UserError as error:
            found.add(str(own[0].qid), [Problem(str(error))])
    found.statistics = {
        "records": len(parsed.keys() | faults.keys()),
        "videos": len(by_video),
        "seconds in a video": spread([round(own[0].duration) for own in by_video.values()]),
        "windows in a record": spread([len(query.windows) for query in parsed.values()]),
        "words in a sentence": spread([len(query.sentence.split()) for query in parsed.values()]),
    }
    return found
