"""Counts how often two objects of one kind keep their tubes when their paths meet.

    python tests/benchmark/crossings.py ANNOTATIONS.json IMAGES FOLDER [--cases 16] [--seed 0]

The annotations hold one-frame videos with one boxed object each, such as RefCOCO's. Objects are
cut from those images, and moved across other ones. The videos are kept in FOLDER. The
threshold is 0, so that whether a cut-out is believed to be real plays no part.
"""

import argparse
import itertools
import json
import pathlib
import time

import numpy as np
from PIL import Image, ImageFilter

from omnistvg_jax import Grounder, Prompt, Tracker
from omnistvg_jax.formats import annotations
from omnistvg_jax.media import mp4
from omnistvg_jax.media.video import Video
from omnistvg_jax.ops import boxes
from omnistvg_jax.pretrained.detector import Detector

WIDTH, HEIGHT, FPS = 640, 360, 24
NOUNS = {"man": "men", "zebra": "zebras", "dog": "dogs", "elephant": "elephants"}
NOUNS |= {"woman": "women", "cow": "cows", "giraffe": "giraffes", "horse": "horses"}
# How far along its path an object is, from -1 to 1, at a time from -1 to 1. They meet at 0.
KINDS = {
    "steady": lambda t: t,
    "dash": lambda t: 0.7 * np.clip(3 * t, -1, 1),
    "turn": lambda t: -abs(t),
    "swing": lambda t: 0.8 * np.sin(3.7 * t + 0.4),
    "overtake": lambda t: t,
    "wait": lambda t: np.sign(t) * (1.3 * abs(t) - 0.3).clip(0),
    "diagonal": lambda t: t * abs(t) ** -0.3,
}


def is_recognised(detector, cutout, noun):
    """Many cut-outs are fragments that the detector cannot find at all, which says nothing."""
    scale = 90 / np.prod(cutout.size) ** 0.5
    small, canvas = (
        cutout.resize([round(side * scale) for side in cutout.size]),
        Image.new("RGB", (WIDTH, HEIGHT), "grey"),
    )
    canvas.paste(small, (250, 100), small)
    [patches] = detector.detect([np.asarray(canvas)])
    return patches.logits(detector.embed_texts([f"a photo of a {noun}"])).max() > -2


def cut_out(tracker, detector, folder, records, noun, rng):
    """Yields the objects that are whole, and whose sentence begins with the noun."""
    seen = set()
    for key in rng.permutation(list(records)):
        record = records[key]
        box, size = record.tubes[0].boxes_xyxy[0], [record.width, record.height]
        is_whole = min(*box[:2], *size - box[2:]) > 4 and min(box[2:] - box[:2]) > 40
        path = folder / (record.video or key)
        if is_whole and noun in record.caption.lower().split()[:2] and path not in seen:
            seen.add(path)
            [found] = tracker.track(path, "an object", [Prompt(0, box)]).objects
            [rgb] = Video.open(path).frames([0])
            image = Image.fromarray(np.dstack([rgb, found.masks[0] * np.uint8(255)]))
            cutout = image.crop(found.boxes[0].tolist())
            if is_recognised(detector, cutout, noun):
                yield cutout


def paths(kind, frames, rng):
    """Returns the two objects' centres, [2, frames, 2]."""
    time, meeting = np.linspace(0, 1, frames), rng.uniform(0.4, 0.6)
    progress = (time - meeting) / max(meeting, 1 - meeting)
    progress = KINDS[kind](progress + 1e-6)
    x = np.array([[1], [0.2 if kind == "overtake" else -rng.uniform(0.7, 1)]]) * progress
    slopes = [[0.3], [0.3]] if kind == "diagonal" else [[0], [0]]
    y = slopes * progress + rng.uniform(-0.06, 0.06, (2, 1)) + 0.02 * np.sin(20 * time + [[0], [2]])
    return np.stack([WIDTH * (0.5 + 0.38 * x), HEIGHT * (0.52 + 0.8 * y)], -1)


def film(path, cutouts, background, kind, is_twin, rng):
    """Writes a video, and returns its boxes, [2, frames, 4]."""
    frames, area = int(rng.uniform(1.5, 4) * FPS), rng.uniform(75, 115)
    if is_twin:  # Only their motion tells an object from its mirror image.
        cutouts = cutouts[0], cutouts[0].transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    sizes = np.array([np.divide(c.size, np.prod(c.size) ** 0.5) * area for c in cutouts], int)
    corners = (paths(kind, frames, rng) - sizes[:, None] / 2).astype(int)
    cutouts = [cutout.resize(size.tolist()) for cutout, size in zip(cutouts, sizes, strict=True)]

    def draw(frame):
        canvas = background.copy()
        for cutout, corner in zip(cutouts, corners[:, frame].tolist(), strict=True):
            canvas.paste(cutout, corner, cutout)
        return np.asarray(canvas)

    with path.open("wb") as file:
        mp4.write(file, map(draw, range(frames)), FPS)
    return np.concatenate([corners, corners + sizes[:, None]], -1)


def generate(args):
    rng, models = np.random.default_rng(args.seed), (Tracker(), Detector())
    records, cases = annotations.read_annotations(args.annotations), {}
    sources = {noun: cut_out(*models, args.images, records, noun, rng) for noun in NOUNS}
    args.folder.mkdir(parents=True, exist_ok=True)
    for noun in itertools.islice(itertools.cycle(NOUNS), 20 * args.cases):
        if len(cases) < args.cases and len(pair := list(itertools.islice(sources[noun], 2))) == 2:
            key = rng.choice(list(records))
            [rgb] = Video.open(args.images / (records[key].video or key)).frames([0])
            background = Image.fromarray(rgb[-40:]).resize((WIDTH, HEIGHT)).filter(ImageFilter.BLUR)
            kind = list(KINDS)[len(cases) % len(KINDS)]
            is_twin = len(cases) % 3 == 0 and kind not in ("turn", "wait")
            name = f"{len(cases)}-{kind}-{noun}{'-twins' * is_twin}.mp4"
            truth = film(args.folder / name, pair, background, kind, is_twin, rng)
            cases[name] = {"sentence": f"two {NOUNS[noun]}", "boxes": truth.tolist()}
    (args.folder / "cases.json").write_text(json.dumps(cases))


def judge(result, truth):
    """Tells whether each object has one tube both before and after, and gives the mean IoU."""
    frames = truth.shape[1]
    found = np.zeros((max(len(result.objects), 2), frames, 4))
    for row, one in enumerate(result.objects):
        found[row, one.span.start_frame : one.span.end_frame] = one.boxes
    ious = boxes.iou(truth[:, None].astype(float), found)
    before, after = ious[..., : frames // 4].mean(-1), ious[..., -frames // 4 :].mean(-1)
    tubes = before.argmax(1)
    is_kept = (tubes == after.argmax(1)).all() and min(*before.max(1), *after.max(1)) > 0.15
    return bool(is_kept and tubes[0] != tubes[1]), ious[[0, 1], tubes].mean()


def main():
    parser = argparse.ArgumentParser()
    for name in ("annotations", "images", "folder"):
        parser.add_argument(name, type=pathlib.Path)
    parser.add_argument("--cases", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--masks", action="store_true")
    args = parser.parse_args()
    if not (args.folder / "cases.json").exists():
        generate(args)
    grounder, verdicts = Grounder.load(), []
    for name, case in json.loads((args.folder / "cases.json").read_text()).items():
        start, options = time.perf_counter(), {"masks": True} if args.masks else {}
        result = grounder.ground(args.folder / name, case["sentence"], threshold=0, **options)
        verdicts.append(verdict := judge(result, np.array(case["boxes"])))
        seconds = time.perf_counter() - start
        print(f"{name:28} {len(result.objects)} {verdict[0]!s:6} {verdict[1]:.2f} {seconds:.1f} s")
    kept, iou = np.sum(verdicts, 0)
    print(f"{kept:.0f} of {len(verdicts)} keep their identities; IoU {iou / len(verdicts):.3f}")


if __name__ == "__main__":
    main()
