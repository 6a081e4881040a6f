"""Measures how long commands take to start, in this checkout and in others.

    git archive 858d059 --prefix=old/ | tar x -C WORK
    python tests/benchmark/start.py search WORK --videos FOLDER --checkouts WORK/old .
    python tests/benchmark/start.py demo WORK --checkouts WORK/old .
    python tests/benchmark/start.py compile WORK --checkouts WORK/old .

`search` indexes the folder, and then times sentences that were never asked before. `demo` times
`omnitube:demo` up to its first step, with empty caches and then again. `compile` traces and
compiles the paper's training step. Each checkout has caches of its own in WORK. Every figure is of
a new process.
"""

import argparse
import os
import pathlib
import shutil
import subprocess
import sys
import time

SENTENCES = "a person sits on a bed", "a person falls down", "a person walks", "a person lies down"


def run(label, checkout, cache, *words):
    """Runs Python in a checkout, and prints its time and its peak memory."""
    user_cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
    variables = {"HF_HOME": user_cache / "huggingface", **os.environ, "PYTHONPATH": checkout}
    variables |= {"XDG_CACHE_HOME": cache, "TFDS_DATA_DIR": cache / "tfds"}
    cache.mkdir(parents=True, exist_ok=True)
    with (log := cache / "output.txt").open("w") as file:
        start = time.monotonic()
        child = subprocess.Popen(
            [sys.executable, *words], cwd=checkout, env=variables, stdout=file, stderr=file
        )
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(log.read_text())
    print(
        f"{checkout.name}, {label}: {usage.ru_utime + usage.ru_stime:.1f} CPU-seconds, "
        f"{time.monotonic() - start:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB",
        flush=True,
    )


def measure_search(args, checkout, cache):
    has_verifier = (checkout / "omnistvg_jax/pretrained/verifier.py").exists()
    command = "-m", "omnistvg_jax", "search", args.videos.absolute()
    unchecked = ["--verifier", "none"] * has_verifier
    shutil.rmtree(cache / "omnistvg_jax/features", ignore_errors=True)
    run("indexing", checkout, cache, *command, SENTENCES[0], *unchecked)
    for sentence in SENTENCES[1:]:
        run("a search with no verifier", checkout, cache, *command, sentence, *unchecked)
    if has_verifier and args.checked:
        run("converting and compiling", checkout, cache, *command, SENTENCES[0], "--top=1")
        shutil.rmtree(cache / "omnistvg_jax/features")
        for label in "a checked search", "the same again":
            run(label, checkout, cache, *command, SENTENCES[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("search", "demo", "compile"))
    parser.add_argument("work", type=pathlib.Path)
    parser.add_argument("--checkouts", nargs="+", type=pathlib.Path, default=[pathlib.Path()])
    parser.add_argument("--videos", type=pathlib.Path)
    parser.add_argument("--checked", action="store_true", help="also search with the verifier")
    args = parser.parse_args()
    for checkout in map(pathlib.Path.resolve, args.checkouts):
        cache = args.work.resolve() / f"cache-{args.what}-{checkout.name}"
        globals()[f"measure_{args.what}"](args, checkout, cache)


if __name__ == "__main__":
    main()
