"""Compares SAM 2.1 with transformers' on DAVIS, from the boxes of the first frame's masks.

    python -m tests.benchmark.masks agree DAVIS SEQUENCE... [--frames 30] [--bar]
    python -m tests.benchmark.masks speed DAVIS SEQUENCE [--objects 1] [--frames 20] [--theirs]

`agree` gives the IoU of the two programs' masks, and each one's J&F. `speed` gives one program's
frames a second once the memory is full, and its peak memory; ours is the whole of `Tracker.track`.
"""

import argparse
import itertools
import pathlib
import tempfile
import time

import jax
import numpy as np

from omnistvg_jax import Prompt, Tracker
from omnistvg_jax.core import progress
from omnistvg_jax.core.devices import peak_host_memory
from omnistvg_jax.formats import davis
from omnistvg_jax.formats.masks import CroppedMask
from omnistvg_jax.media.video import Video
from omnistvg_jax.metrics import masks as metrics
from omnistvg_jax.models.masks import outlines
from omnistvg_jax.pretrained import segmenter
from tests.sam_reference import Ours, Theirs

WARM_UP = 8  # Frames until the memory is full.


def load(root, sequence, count):
    files = list(davis.frame_files(root / "Annotations" / sequence).values())[:count]
    truth, video = list(map(davis.read, files)), Video.open(root / "JPEGImages" / sequence)
    boxes = [list(CroppedMask.of(truth[0] == n).xyxy) for n in np.unique(truth[0])[1:]]
    return [np.array(rgb) for rgb in video.frames(range(len(truth)))], truth, boxes


def full_size(logits, shape):
    mask = outlines.to_mask(logits, shape[::-1])
    return mask.in_frame(shape) if mask else np.zeros(shape, bool)


def agree(args):
    models = {"ours": Ours(args.segmenter, args.size)}
    if not args.ours_only:
        models["theirs"] = Theirs(args.segmenter, args.size, args.device)
    scores = {name: {} for name in models}
    for sequence in args.sequences:
        frames, truth, boxes = load(args.davis, sequence, args.frames)
        for rgb, indices in zip(frames[12:18], truth[12:18], strict=True) if args.bar else ():
            _, y1, _, y2 = CroppedMask.of(indices == 1).xyxy
            rgb[max(y1 - 8, 0) : y2 + 8], indices[max(y1 - 8, 0) : y2 + 8] = 90, 0
        masks = {}
        for name, model in models.items():
            logits = list(model.follow(frames, boxes))
            masks[name] = [[full_size(x, truth[0].shape) for x in frame] for frame in logits]
            for n in range(len(boxes)):
                pairs = [(t == n + 1, m[n]) for t, m in zip(truth, masks[name], strict=True)][1:-1]
                rows = [
                    (metrics.region_similarity(*p), metrics.contour_accuracy(*p)) for p in pairs
                ]
                scores[name][f"{sequence}_{n + 1}"] = np.array(rows)
        for n in range(len(boxes)) if len(masks) == 2 else ():
            pairs = [(a[n], b[n]) for a, b in zip(*masks.values(), strict=True)]
            ious = list(itertools.starmap(metrics.region_similarity, pairs))
            hidden = [sum(not pair[side].any() for pair in pairs) for side in (0, 1)]
            print(f"{sequence}_{n + 1}: IoU {np.mean(ious):.4f}, least {min(ious):.4f}; {hidden=}")
    for name, objects in scores.items():
        print(name, metrics.format_table(metrics.summarise(objects)), sep="\n")


def speed(args):
    """The sequence is played back and forth to make up the length."""
    source, _, boxes = load(args.davis, args.sequences[0], 15)
    boxes, stamps = (boxes * args.objects)[: args.objects], {}
    order = list(itertools.islice(itertools.cycle([*range(14), *range(14, 0, -1)]), args.frames))
    if args.theirs:
        model = Theirs(args.segmenter, args.size, args.device, args.dtype)
        for index, logits in enumerate(model.follow((source[n] for n in order), boxes), 1):
            for row in logits:
                outlines.to_mask(row, source[0].shape[1::-1])
            stamps[index] = time.perf_counter()
    else:

        def observe(label, count, total):
            if label == "Tracking":
                stamps.setdefault(count // args.objects, time.perf_counter())

        progress.observer.set(observe)
        files = sorted((args.davis / "JPEGImages" / args.sequences[0]).resolve().iterdir())
        with tempfile.TemporaryDirectory() as folder:
            for index, n in enumerate(order):
                pathlib.Path(folder, f"{index}.jpg").symlink_to(files[n])
            tracker = Tracker(segmenter=args.segmenter, mask_size=args.size)
            tracker.track(folder, "[objects]", [Prompt(0, box) for box in boxes])
    rate = (args.frames - WARM_UP) / (stamps[args.frames] - stamps[WARM_UP])
    print(f"{rate:.3f} frames/s, {peak_host_memory() / 2**30:.2f} GiB on {jax.default_backend()}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=("agree", "speed"))
    parser.add_argument("davis", type=pathlib.Path)
    parser.add_argument("sequences", nargs="+")
    parser.add_argument("--segmenter", default=segmenter.DEFAULT)
    for name, default in {"size": 1024, "frames": 1000, "objects": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("bar", "theirs", "ours-only"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--device", default="cpu", help="PyTorch's")
    parser.add_argument("--dtype", default="float32", help="PyTorch's")
    args = parser.parse_args()
    globals()[args.command](args)


if __name__ == "__main__":
    main()
