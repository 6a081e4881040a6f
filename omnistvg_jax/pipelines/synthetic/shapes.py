"""The demo's data: videos of moving shapes in BOSTVG's layout.

The sentence names one of a video's events and some of the shapes that take part in it, so neither
the span nor the tubes follow from the video alone.
"""

import concurrent.futures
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
from omnistvg_jax.pipelines.synthetic import scenes

VERSION = 1
_FPS = 8
# ImageNet's mean, which the model normalises to zero. Any other background would add an offset to
# all features, which frozen batch norm with random weights cannot remove.
_BACKGROUND = (124, 116, 104)
# Each event's verb in the singular and in the plural.
_VERBS = {
    "glow": ("glows", "glow"),
    "hollow": ("turns hollow", "turn hollow"),
    "spark": ("sparkles", "sparkle"),
    "fade": ("darkens", "darken"),
    "right": ("moves right", "move right"),
    "left": ("moves left", "move left"),
    "grow": ("grows", "grow"),
    "shrink": ("shrinks", "shrink"),
}
_COUNTS = {2: "two", 3: "three"}
_MAX_NAMED_SHAPES = 4
_MAX_THREADS = 4  # Drawing holds Python's lock, so further threads would only wait for it.


def generate(
    folder: pathlib.Path, videos: Mapping[str, int], seed: int, name: str = "plain"
) -> None:
    """Writes `videos[split]` videos of one of `scenes.SETS`. The annotations are written last."""
    splits, journal = {}, Journal.beside(folder / "videos")
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        for split, count in videos.items():
            write = functools.partial(_write_video, folder, journal, seed, name, split)
            written = pool.map(write, range(count))
            bar = progress.bar(written, f"Generating {split}", total=count, unit="video")
            splits[split] = {key: label for labels in bar for key, label in labels.items()}
    annotations.write_splits(folder, splits)
    journal.finish()


def _write_video(
    folder: pathlib.Path, journal: Journal, seed: int, name: str, split: str, index: int
) -> dict[str, Annotation]:
    """Returns a record for each occurrence of the named event, since a record has one span."""
    rng = np.random.default_rng([seed, index, *split.encode()])
    scene = scenes.SETS[name](rng)
    frames = (
        _render(scene.groups, episode, frame)
        for episode in scene.episodes
        for frame in range(episode.start, episode.end)
    )
    key = f"{split}-{index:05d}.mp4"
    path, job = folder / "videos" / key, [VERSION, seed, key, name]
    if journal.get(job) != storage.fingerprint_files([path]):
        mp4.write(content := io.BytesIO(), frames, _FPS, crf=18)
        outputs.write(path, content.getvalue(), remember=False)
        journal.add(job, storage.fingerprint_files([path]))
    actors = scene.named[0].actors[: rng.integers(1, 3)]
    caption, named = _describe([scene.groups[n] for n in actors], scene.named[0].event, rng)
    labels = {}
    for number, episode in enumerate(scene.named):
        start, end = episode.start, episode.end
        tubes = (Tube(word, start, track[start:end], kind) for word, kind, track in named)
        labels[f"{key}#{number + 1}" if number else key] = Annotation(
            *(caption, scenes.SIZE, scenes.SIZE, _FPS, scene.episodes[-1].end),
            *(start, end, tuple(tubes)),
            video=key if number else None,
            sentence_type=scene.sentence_type,
        )
    return labels


def _describe(
    groups: list[scenes.Group], event: str, rng: np.random.Generator
) -> tuple[str, list[tuple[int, str, np.ndarray]]]:
    """Returns the sentence, and the word's position, the kind and the track of each named shape."""
    words: list[str] = []
    named: list[tuple[int, str, np.ndarray]] = []
    for group in groups:
        count = len(group.tracks)
        if len(named) + count > _MAX_NAMED_SHAPES:
            break
        article = _COUNTS[count] if count > 1 and rng.random() < 0.7 else "the"
        words += ["and"] * bool(words) + [article, group.colour, group.kind + "s" * (count > 1)]
        named += [(len(words) - 1, group.kind, track) for track in group.tracks]
    return " ".join([*words, _VERBS[event][len(named) > 1]]).capitalize(), named


def _render(groups: list[scenes.Group], episode: scenes.Episode, frame: int) -> np.ndarray:
    image = Image.new("RGB", (scenes.SIZE, scenes.SIZE), _BACKGROUND)
    draw = ImageDraw.Draw(image)
    for index, group in enumerate(groups):
        event = episode.event if index in episode.actors else None
        colour = tuple(x // 2 if event == "fade" else x for x in scenes.COLOURS[group.colour])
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
