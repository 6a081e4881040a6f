"""Measures `review`, the feature cache and the blur, with the real models.

    python tests/benchmark/review.py falls DATA/actions WORK
    python tests/benchmark/review.py night DATA/actions WORK [--minutes 60]
    python tests/benchmark/review.py again VIDEO WORK "SENTENCE" "ANOTHER SENTENCE"
    python tests/benchmark/review.py blur DATA/real_tubes WORK

`falls` reviews the short videos. `night` joins them into one recording with quiet footage between
them, and compares its events with those that `falls` left in WORK. Each measurement has a feature
cache of its own in WORK, which is empty the first time. Times are CPU seconds.
"""

import argparse
import csv
import json
import os
import pathlib
import resource
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import tabulate
from PIL import Image, ImageDraw, ImageOps

from omnistvg_jax import Grounder, Library, review
from omnistvg_jax.cli import process
from omnistvg_jax.core import storage, xla_workarounds
from omnistvg_jax.formats import annotations
from omnistvg_jax.inference.indexing import Indexer
from omnistvg_jax.media import cutting, mp4, render
from omnistvg_jax.media.video import Video
from omnistvg_jax.reviewing import results

SENTENCES = "a person falls down", "a person lies down"
UNLABELLED_FALL = "s4_fall02"  # It counts neither as a fall nor as a video without one.
SIZE, FPS = (480, 360), 15


def labelled_falls(data):
    records = map(json.loads, (data / "val.jsonl").read_text().splitlines())
    return {r["vid"]: r["relevant_windows"][0] for r in records if r["query"] == SENTENCES[0]}


def read_events(out):
    rows = csv.DictReader((out / "events.csv").read_text("utf-8-sig").splitlines())
    return [
        (r["video"][:-4], r["sentence"], float(r["start_seconds"]), float(r["end_seconds"]))
        for r in rows
    ]


def print_scores(data, events):
    """Takes each event's video, sentence, start and end."""
    falls, rows = labelled_falls(data), []
    names = sorted(path.stem for path in data.glob("videos/*"))
    for group, subjects in ("tuned on", ("s1", "s2")), ("held out", ("s3", "s4")), ("all", "s"):
        for sentences in (SENTENCES, SENTENCES[:1]):
            spans = {n: [e[2:] for e in events if e[0] == n and e[1] in sentences] for n in names}
            own = [n for n in names if n.startswith(subjects) and n != UNLABELLED_FALL]
            hits = {
                n: [(a, b) for a, b in spans[n] if a < falls[n][1] and falls[n][0] < b]
                for n in own
                if n in falls
            }
            shown = [any(a - cutting.MARGIN <= falls[n][0] for a, _ in hits[n]) for n in hits]
            empty = [not spans[n] for n in own if n not in falls]
            shares = list(map(bool, hits.values())), shown, empty
            rows.append([group, len(sentences), *(f"{sum(x)} of {len(x)}" for x in shares)])
    headers = "videos", "sentences", "falls listed", "start in the clip", "no fall, no event"
    print(tabulate.tabulate(rows, headers))


def measure_falls(args):
    start = time.process_time()
    print(review(args.data / "videos", SENTENCES, args.work / "falls"))
    print(f"It took {time.process_time() - start:.0f} s.")
    print_scores(args.data, read_events(args.work / "falls"))


def quiet_frames(room, seconds, number):
    """An empty room by day or by night, with sensor noise, drifting light and a running clock."""
    rng, font = np.random.default_rng(number), render.font(14)
    gain, noise = ((1.0, 2), (0.3, 4))[number % 2]
    grain = rng.normal(0, noise, (2 * SIZE[1], 2 * SIZE[0], 1)).round().astype(np.int16)
    for second in range(seconds):
        light = gain * (1 + 0.03 * np.sin(2 * np.pi * second / 600))
        image = Image.fromarray((room * light).clip(0, 255).astype(np.uint8))
        ImageDraw.Draw(image).text((8, 6), results.clock(number * seconds + second), "white", font)
        pixels = np.asarray(image).astype(np.int16)
        for x, y in rng.integers(SIZE, size=(FPS, 2)):
            yield (pixels + grain[y : y + SIZE[1], x : x + SIZE[0]]).clip(0, 255).astype(np.uint8)


def join(data, path, minutes):
    """Writes the recording, unless it exists, and returns each video's seconds in it."""
    videos = [Video.open(file) for file in sorted(data.glob("videos/*"))]
    quiet, places, position = round(60 * minutes / len(videos)), {}, 0.0
    for video in videos:
        places[video.path.stem] = position + quiet, position + quiet + video.num_frames / FPS
        position = places[video.path.stem][1]

    def frames():
        # The person moves about in these two, so their median is the empty room.
        walks = [video for video in videos if video.path.stem in ("s2_fall12", "s2_fall13")]
        room = np.median([rgb for video in walks for rgb in video.frames(range(0, 130, 6))], 0)
        for number, video in enumerate(videos):
            yield from quiet_frames(room, quiet, number)
            for rgb in video.frames(range(video.num_frames)):
                yield np.asarray(ImageOps.pad(Image.fromarray(rgb), SIZE))

    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            mp4.write(file, frames(), FPS)
    return places


def measure_night(args):
    folder, out = args.work / "recording", args.work / "night"
    places, memory, indexed = join(args.data, folder / "night.mp4", args.minutes), [], []

    def watch_memory():
        while True:
            memory.append(psutil.Process().memory_info().rss / 1e6)
            time.sleep(1)

    def timed_update(indexer, update=Indexer.update):
        entries = update(indexer)
        indexed.extend([time.process_time() - start, len(memory)])
        return entries

    threading.Thread(target=watch_memory, daemon=True).start()
    Indexer.update, start = timed_update, time.process_time()
    print(done := review(Library(folder), SENTENCES, out))
    total, (indexing, count) = time.process_time() - start, indexed
    print(f"Indexing took {indexing:.0f} s, and all {total:.0f} s: {total / indexing:.2f} times.")
    for name, part in ("indexing", memory[:count]), ("checking", memory[count:]):
        peaks = [round(fifth.max(initial=0)) for fifth in np.array_split(part, 5)]
        print(f"Peak MB in each fifth of the {name}: {peaks}")

    events, in_quiet = [], 0
    for _, sentence, a, b in read_events(out):
        inside = [(n, s) for n, (s, e) in places.items() if min(b, e) - max(a, s) > 0.2]
        events += [(name, sentence, a - first, b - first) for name, first in inside]
        in_quiet += not inside
    print_scores(args.data, events)
    before, after = ({e[:2] for e in x} for x in (read_events(args.work / "falls"), events))
    print(f"Pairs of a video and a sentence: {len(before & after)} in both reviews.")
    print(
        f"Only in the short videos: {sorted(before - after)}; only here: {sorted(after - before)}"
    )
    has_fall = {*labelled_falls(args.data), UNLABELLED_FALL}
    false = in_quiet + sum(event[0] not in has_fall for event in events)
    hours = done.videos[0].seconds / 3600
    print(f"False alarms: {false / hours:.1f} an hour; {in_quiet} of {false} in quiet footage.")


def measure_again(args):
    first, other = args.sentences
    for name, sentence in ("first", first), ("the same again", first), ("another", other):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = sys.executable, "-m", "omnistvg_jax", "ground", args.data, sentence
        subprocess.run(command, check=True, capture_output=True)
        print(f"{name}: {sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before:.1f} s")


def painted(xyxy, size):
    mask = np.zeros(size[::-1], bool)
    for x1, y1, x2, y2 in xyxy.clip(0).round().astype(int):
        mask[y1:y2, x1:x2] = True
    return mask


def measure_blur(args):
    grounder, rows = Grounder.load(), []
    for split in args.splits:
        for key, label in annotations.read_annotations(args.data / f"annos/{split}.json").items():
            if key.startswith("street"):
                result = grounder.ground(args.data / "videos" / key, "people")
                regions, size = result._blurred_regions((), False), (label.width, label.height)
                areas = np.zeros(4)
                for frame in range(label.num_frames):
                    truth, tubes = (
                        painted(np.vstack([t.boxes_at(np.array([frame])) for t in group]), size)
                        for group in (label.tubes, result._prediction.all_tubes)
                    )
                    blur = painted(regions.at(frame), size)
                    areas += [(truth & x).sum() for x in (truth, tubes, blur)] + [blur.mean()]
                shares = *(areas[1:3] / areas[0]), areas[3] / label.num_frames
                rows.append([key, split, *(100 * x for x in shares), *result.count()])
    headers = "clip", "split", "% under tubes", "% under the blur", "% of the frame blurred", ""
    print(tabulate.tabulate(rows, headers, floatfmt=".2f"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("falls", "night", "again", "blur"))
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("work", type=pathlib.Path)
    parser.add_argument("sentences", nargs="*")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--splits", nargs="+", default=["train", "test"])
    args = parser.parse_args()
    # The weights, their conversions and the compiled programs stay where they are.
    cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache / "omnistvg_jax"))
    xla_workarounds.set_xla_flags()
    process.start(argparse.Namespace(command="review"))
    converted = storage.cache_dir("converted")
    os.environ["XDG_CACHE_HOME"] = str(args.work.absolute() / f"cache-{args.what}")
    if not storage.cache_dir().exists():
        storage.cache_dir().mkdir(parents=True)
        converted.mkdir(parents=True, exist_ok=True)
        storage.cache_dir("converted").symlink_to(converted)
    globals()[f"measure_{args.what}"](args)


if __name__ == "__main__":
    main()
