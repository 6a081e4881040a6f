"""`omnistvg review`."""

import argparse

import tabulate

from omnistvg_jax.cli import process
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.inference.library import Library
from omnistvg_jax.reviewing import api

_MAX_PRINTED = 20


def run(args: argparse.Namespace) -> None:
    models = {name: getattr(args, name) for name in ("scorer", "detector", "verifier")}
    library = Library(args.folder, index=args.index, fps=args.fps, **models)
    process.start(args)
    options = {name: getattr(args, name) for name in ("threshold", "margin", "thorough")}
    with process.raise_on_sigterm("Stopped by SIGTERM. Run the same command to resume."):
        review = api.review(library, args.sentences, args.out, **options)
    print(*review.notes, sep="\n")
    if events := review.events:
        rows = [(e.video, *e.times, e.sentence, e.answer, f"{e.chance:.2f}") for e in events]
        headers = "video", "start", "end", "sentence", "answer", "chance"
        print(tabulate.tabulate(rows[:_MAX_PRINTED], headers, disable_numparse=True))
    if len(events) > _MAX_PRINTED:
        print(f"And {len(events) - _MAX_PRINTED} more.")
    print(review)
    print(f"Wrote {review.page}, with events.csv, videos.csv and the clips beside it.")
    if all(video.skipped for video in review.videos):
        raise UserError("No video could be checked. videos.csv says why.")
