"""Checks the queries of a moment retrieval data set, and their features."""

import collections
import math
import pathlib
from collections.abc import Iterator

import numpy as np

from omnistvg_jax.core import progress, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import queries
from omnistvg_jax.formats.feature_files import FeatureFolders
from omnistvg_jax.pipelines.checks.diagnostics import AnnotationCheck, Problem, format_range


def find_problems(query: queries.Query) -> Iterator[Problem]:
    if not query.sentence.strip():
        yield Problem("The sentence is empty; write one.")
    yield from (Problem(f"In this record {warning}.", warning) for warning in query.warnings)
    if outside := [start for start, _ in query.windows if not 0 <= start < query.duration]:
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
    """Returns a video's [T, D] clip features, after checking that T fits its duration."""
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
    path: pathlib.Path, folders: FeatureFolders, check_sentences: bool, decode: bool
) -> AnnotationCheck:
    """Checks a file of queries. Without `decode`, feature files only have to exist."""
    parsed, faults = queries.read_records(path)
    result = AnnotationCheck(videos={key: query.vid for key, query in parsed.items()})
    for key, fault in faults.items():
        result.add(key, [Problem(fault)])
    by_video = collections.defaultdict(list)
    for key, query in parsed.items():
        by_video[query.vid].append(query)
        result.add(key, find_problems(query))
        if "train" in path.name and not len(query.windows):
            result.add(key, [Problem("There are no 'relevant_windows' to learn; add them.")])
        try:
            if check_sentences and (decode or not storage.exists(folders.sentence_path(query))):
                folders.sentence(query)
        except UserError as error:
            result.add(key, [Problem(f"{error} Make its features again.")])
    for vid, group in progress.bar(by_video.items(), "Checking", leave=False):
        try:
            if decode or not all(map(storage.exists, folders.video_paths(vid))):
                read_clips(folders, vid, max(query.duration for query in group))
        except UserError as error:
            result.add(str(group[0].qid), [Problem(str(error))])
    result.statistics = {
        "records": len(parsed.keys() | faults.keys()),
        "videos": len(by_video),
        "seconds in a video": format_range([round(q.duration) for q, *_ in by_video.values()]),
        "windows in a record": format_range([len(q.windows) for q in parsed.values()]),
        "words in a sentence": format_range([len(q.sentence.split()) for q in parsed.values()]),
    }
    return result
