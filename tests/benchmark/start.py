"""Measures how long commands take to start, in this checkout and in others.

    git archive 858d059 --prefix=old/ | tar x -C WORK
    python tests/benchmark/start.py search WORK --videos FOLDER --checkouts WORK/old .
    python tests/benchmark/start.py demo WORK --checkouts WORK/old .
    python tests/benchmark/start.py compile WORK --checkouts WORK/old .

`search` indexes the folder, and then times sentences that were never asked before. `demo` times
`omnitube:demo` up to its first step, with empty caches and then again. `compile` traces and
compiles the paper's model. Each checkout has caches of its own in WORK. Every figure is of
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
COMMAND = "from omnistvg_jax import cli; sys.exit(cli.main())"
IMPORTS = "import av, omnistvg_jax.cli, omnistvg_jax.training.run"
UNTIL_FIRST_STEP = """
import os
from omnistvg_jax import cli
from omnistvg_jax.cli import commands

def train(args, run=commands.run_train):  # The imports wait until the command has started.
    from omnistvg_jax.training.parallel import TrainStep, jax

    def last_step(*arguments, step=TrainStep.__call__):
        jax.block_until_ready(step(*arguments))
        os._exit(0)

    TrainStep.__call__ = last_step
    run(args)

commands.run_train = train
sys.exit(cli.main())
"""
# `bench` with shapes in place of the weights, which ends once its three programs are compiled.
COMPILE = """
import os, time
from omnistvg_jax import cli
from omnistvg_jax.benchmark import steps
from omnistvg_jax.benchmark.steps import Batcher, Optimizer, TrainStep, jax, np
from omnistvg_jax.core.devices import Devices

def compile_programs(_, model, *, frames, **__):
    def timed(name, make):
        start, cpu = time.monotonic(), time.process_time()
        make()
        seconds, cpu = time.monotonic() - start, time.process_time() - cpu
        print(f"  {name}: {cpu:.1f} CPU-seconds, {seconds:.1f} s", flush=True)

    devices, rng = Devices(), np.random.default_rng(0)
    timed("the shapes of the weights", lambda: model.shapes)
    if hasattr(model, "random_batch"):  # The names at commit 858d059.
        batch, inputs = model.random_batch(rng, 1, frames), model.random_inputs(rng, 1, frames)
        step = TrainStep(model, Optimizer(model.config.optimizer, 1000, 1), devices)
        step._trace_update, update = lambda: None, step._trace_update
        gradients, batcher = lambda: step.trace(batch)[0], Batcher(model, 1, devices)
        timed("the update", lambda: update().lower().compile())
    else:
        batch = steps.fake_batch(model, rng, 1, frames)
        step = TrainStep(model, Optimizer.from_recipe(model.config, 1000, 1), devices)
        inputs = batch.inputs.replace(view=None)
        gradients, batcher = lambda: step.trace(batch), Batcher(model.infer, 1, devices)
        timed("the update", lambda: step._compile_update().result())
    timed("the gradients", lambda: gradients().lower().compile())
    timed("inference", lambda: batcher.infer.lower(model.shapes, inputs).compile())
    os._exit(0)

steps.StepBenchmark.__init__ = compile_programs
sys.exit(cli.main())
"""


def run(label, checkout, cache, code, *words):
    """Runs code in a checkout with that command line, and prints its time and its peak memory."""
    user_cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
    variables = {"HF_HOME": user_cache / "huggingface", **os.environ, "PYTHONPATH": checkout}
    variables |= {"XDG_CACHE_HOME": cache, "TFDS_DATA_DIR": cache / "tfds"}
    # An installed package has its bytecode, whatever this environment's settings are.
    variables |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache.parent / "pyc"}
    cache.mkdir(parents=True, exist_ok=True)
    with (log := cache / "output.txt").open("w") as file:
        start, command = time.monotonic(), [sys.executable, "-c", code, *words]
        output = None if code.endswith(COMPILE) else file
        child = subprocess.Popen(command, cwd=checkout, env=variables, stdout=output, stderr=file)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(log.read_text())
    print(
        f"{checkout.name}, {label}: {usage.ru_utime + usage.ru_stime:.1f} CPU-seconds, "
        f"{time.monotonic() - start:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB",
        flush=True,
    )


def measure_demo(args, checkout, cache):
    run("bytecode", checkout, cache, args.prelude + IMPORTS)
    shutil.rmtree(cache)
    for name in "cold", "warm":
        words = "train", "--config=omnitube:demo", f"--workdir={cache / name}"
        run(name, checkout, cache, args.prelude + UNTIL_FIRST_STEP, *words)


def measure_compile(args, checkout, cache):
    words = "bench", "--config=omnitube", "--frames=8"
    run("the whole process", checkout, cache, args.prelude + COMPILE, *words)


def measure_search(args, checkout, cache):
    has_verifier = (checkout / "omnistvg_jax/pretrained/verifier.py").exists()
    command = args.prelude + COMMAND, "search", args.videos.absolute()
    unchecked = ["--verifier", "none"] * has_verifier
    shutil.rmtree(cache / "omnistvg_jax/features", ignore_errors=True)
    run("indexing", checkout, cache, *command, SENTENCES[0], *unchecked)
    for sentence in SENTENCES[1:]:
        run("a search with no verifier", checkout, cache, *command, sentence, *unchecked)
    if has_verifier and args.checked:
        run("converting and compiling", checkout, cache, *command, SENTENCES[0], "--top=1")
        shutil.rmtree(cache / "omnistvg_jax/features")
        run("a checked search for one hit", checkout, cache, *command, SENTENCES[1], "--top=1")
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
    parser.add_argument("--without-torch", action="store_true", help="as in a plain installation")
    args = parser.parse_args()
    args.prelude = "import sys\n" + "sys.modules['torch'] = None\n" * args.without_torch
    for checkout in map(pathlib.Path.resolve, args.checkouts):
        cache = args.work.resolve() / f"cache-{args.what}-{checkout.name}"
        globals()[f"measure_{args.what}"](args, checkout, cache)


if __name__ == "__main__":
    main()
