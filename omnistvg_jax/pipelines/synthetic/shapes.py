"""The demo's data: videos of moving shapes in BOSTVG's layout.

A video has three episodes. In each, some of the groups of shapes act out one event. The sentence
names one episode's event and some of the groups that take part in it, so neither the span nor
the tubes follow from the video alone.
"""

import concurrent.futures
import dataclasses
import functools
import io
import os
import pathlib
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

from omnistvg_jax.core import outputs, progress, storage
from omnistvg_jax.core.journal import Journal
from omnistvg_jax.formats import annotations
from omnistvg_jax.formats.grounding import Annotation, Tube
from omnistvg_jax.media import mp4

VERSION = 1
_SIZE = 128
_FPS = 8
# ImageNet's mean, which the model normalises to zero. Any other background would add an offset to
# all features, which frozen batch norm with random weights cannot remove.
_BACKGROUND = (124, 116, 104)
_COLOURS = {
    "red": (230, 50, 50),
    "green": (50, 200, 70),
    "blue": (60, 100, 255),
    "yellow": (240, 220, 40),
    "purple": (200, 70, 230),
    "cyan": (50, 220, 230),
}
_KINDS = ("square", "circle", "diamond")
# Each event's verb in the singular and in the plural.
_EVENTS = {
    "glow": ("glows", "glow"),
    "hollow": ("turns hollow", "turn hollow"),
    "spark": ("sparkles", "sparkle"),
    "fade": ("darkens", "darken"),
}
_COUNTS = {2: "two", 3: "three"}
_MAX_SHAPES, _MAX_NAMED_SHAPES = 6, 4


@dataclasses.dataclass(frozen=True)
class _Group:
    colour: str
    kind: str
    tracks: list[np.ndarray]  # Each [frames, 4] xyxy.


@dataclasses.dataclass(frozen=True)
class _Episode:
    event: str
    start: int
    end: int
    actors: list[int]


def generate(folder: pathlib.Path, videos: Mapping[str, int], seed: int) -> None:
    """Writes `videos[split]` videos for each split. The annotations are written last."""
    splits, journal = {}, Journal.beside(folder / "videos")
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for split, count in videos.items():
            write = functools.partial(_write_video, folder, journal, seed, split)
            written = pool.map(write, range(count))
            bar = progress.bar(written, f"Generating {split}", total=count, unit="video")
            splits[split] = dict(bar)
    annotations.write_splits(folder, splits)
    journal.finish()


def _write_video(
    folder: pathlib.Path, journal: Journal, seed: int, split: str, index: int
) -> tuple[str, Annotation]:
    rng = np.random.default_rng([seed, index, *split.encode()])
    length = int(rng.choice([29, 33]))
    groups = _sample_groups(length, rng)
    episodes = _sample_episodes(length, len(groups), rng)
    frames = (
        _render(groups, episode, frame)
        for episode in episodes
        for frame in range(episode.start, episode.end)
    )
    key = f"{split}-{index:05d}.mp4"
    path, job = folder / "videos" / key, [VERSION, seed, key]
    if journal.get(job) != storage.fingerprint_files([path]):
        mp4.write(content := io.BytesIO(), frames, _FPS, crf=18)
        outputs.write(path, content.getvalue(), remember=False)
        journal.add(job, storage.fingerprint_files([path]))
    return key, _annotate(groups, episodes[rng.integers(len(episodes))], length, rng)


def _sample_groups(length: int, rng: np.random.Generator) -> list[_Group]:
    counts = rng.choice([1, 1, 1, 2, 2, 3], size=rng.integers(3, 5))
    while counts.sum() > _MAX_SHAPES:
        counts[counts.argmax()] -= 1
    tracks = iter(_sample_tracks(counts.sum(), length, rng))
    return [
        _Group(str(colour), str(rng.choice(_KINDS)), [next(tracks) for _ in range(count)])
        for colour, count in zip(rng.permutation(list(_COLOURS)), counts, strict=False)
    ]


def _sample_tracks(count: int, length: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns straight paths. Each is the farthest from the others of 40 random ones."""
    tracks = []
    others = np.empty((0, length, 2))
    for _ in range(count):
        radius = rng.integers(11, 16)
        start, end = rng.uniform(radius, _SIZE - radius, (2, 40, 2))
        candidates = np.linspace(start, start + 0.6 * (end - start), length, axis=1).round()
        gaps = np.abs(candidates[:, None] - others).max(-1).min((1, 2), initial=32)
        centres = candidates[gaps.argmax()]
        others = np.concatenate([others, centres[None]])
        tracks.append(np.concatenate([centres - radius, centres + radius], axis=-1))
    return tracks


def _sample_episodes(length: int, groups: int, rng: np.random.Generator) -> list[_Episode]:
    shortest = 7
    cuts = np.sort(rng.integers(length - 3 * shortest + 1, size=2)) + shortest * np.arange(1, 3)
    edges = [0, *cuts.tolist(), length]
    return [
        _Episode(str(event), start, end, rng.permutation(groups)[rng.integers(2) :].tolist())
        for event, start, end in zip(rng.permutation(list(_EVENTS)), edges, edges[1:], strict=False)
    ]


def _annotate(
    groups: list[_Group], episode: _Episode, length: int, rng: np.random.Generator
) -> Annotation:
    words: list[str] = []
    tubes: list[Tube] = []
    for actor in episode.actors[: rng.integers(1, 3)]:
        group = groups[actor]
        count = len(group.tracks)
        if len(tubes) + count > _MAX_NAMED_SHAPES:
            break
        article = _COUNTS[count] if count > 1 and rng.random() < 0.7 else "the"
        words += ["and"] * bool(words) + [article, group.colour, group.kind + "s" * (count > 1)]
        tubes += [
            Tube(len(words) - 1, episode.start, track[episode.start : episode.end], group.kind)
            for track in group.tracks
        ]
    caption = " ".join([*words, _EVENTS[episode.event][len(tubes) > 1]]).capitalize()
    return Annotation(caption, _SIZE, _SIZE, _FPS, length, episode.start, episode.end, tuple(tubes))


def _render(groups: list[_Group], episode: _Episode, frame: int) -> np.ndarray:
    image = Image.new("RGB", (_SIZE, _SIZE), _BACKGROUND)
    draw = ImageDraw.Draw(image)
    for index, group in enumerate(groups):
        event = episode.event if index in episode.actors else None
        colour = tuple(value // 2 if event == "fade" else value for value in _COLOURS[group.colour])
        for track in group.tracks:
            box = track[frame] - [0, 0, 1, 1]  # Pillow includes a box's far edges.
            inner = box + np.array([1, 1, -1, -1]) * (box[2] - box[0]) / 4
            if event == "glow":
                _draw_shape(draw, group.kind, box, "white")
                box = box + np.array([3, 3, -3, -3])
            _draw_shape(draw, group.kind, box, colour)
            if event in ("hollow", "spark"):
                _draw_shape(draw, group.kind, inner, "black" if event == "hollow" else "white")
    return np.asarray(image)


def _draw_shape(
    draw: ImageDraw.ImageDraw, kind: str, box: np.ndarray, fill: str | tuple[int, ...]
) -> None:
    left, top, right, bottom = box.tolist()
    if kind == "diamond":
        x, y = (left + right) / 2, (top + bottom) / 2
        draw.polygon([(x, top), (right, y), (x, bottom), (left, y)], fill)
    else:
        (draw.rectangle if kind == "square" else draw.ellipse)([left, top, right, bottom], fill)
