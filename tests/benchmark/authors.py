"""Times OmniTube's training step on a CPU, in this package or in the authors' code.

    python tests/benchmark/authors.py ours [--profile]
    python tests/benchmark/authors.py theirs --checkout OmniSTVG

The checkout is JellyYao3000/OmniSTVG at af8db2e, which needs torch, torchvision, timm, einops, yacs
and easydict. A step is the forward pass, the loss, the backward pass, clipping, AdamW and the
moving average, for one video at 320 x 448 with 30 tokens and three objects. The weights are random.
"""

import argparse
import collections
import copy
import pathlib
import re
import statistics
import sys
import tempfile
import time
import types
from unittest import mock

TOKENS, CANVAS = 30, (320, 448)


def ours(args):
    import jax

    from omnistvg_jax import load_config, tasks
    from omnistvg_jax.benchmark import steps
    from omnistvg_jax.cli import process
    from omnistvg_jax.core import xla_workarounds

    xla_workarounds.set_xla_flags()
    process.start(argparse.Namespace(command="train"))
    model = tasks.for_config(load_config("omnitube")).model
    bench = steps.StepBenchmark(model, frames=args.frames, videos_per_device=1)
    batch = bench._step.put(bench._batch)
    print_times(lambda: jax.block_until_ready(bench._train_step(batch)), args.repeats)
    if args.profile:
        program = bench._step.trace(bench._batch).lower().compile().as_text()
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                jax.block_until_ready(bench._train_step(batch))
            [trace] = pathlib.Path(folder).rglob("*.xplane.pb")
            print_shares(jax.profiler.ProfileData.from_file(str(trace)), program, bench._parts)
        matrix, multiply = jax.numpy.ones((2048, 2048)), jax.jit(jax.numpy.dot)
        rate = (
            2 * 2048**3 / min(cpu_seconds(lambda: multiply(matrix, matrix).block_until_ready(), 9))
        )
        flops = bench._count_flops()[0].total()
        print(f"{flops / 1e12:.2f} TFLOP at a large product's {rate / 1e9:.0f} GFLOP/s", end=" ")
        print(f"would take {flops / rate:.1f} CPU-seconds.")


def print_shares(profile, program, parts):
    """Splits the kernels' time by the part of the model and by the kind of operation."""
    from omnistvg_jax.benchmark import profiling

    scopes = dict(re.findall(r'%?([\w.-]+) = .*op_name="([^"]*)"', program))
    times = collections.Counter()
    for event in (e for plane in profile.planes for line in plane.lines for e in line.events):
        if name := (stats := dict(event.stats)).get("hlo_op"):
            scope = "optimizer" if "update" in stats["hlo_module"] else scopes.get(name, "")
            is_product = re.match("ynn|dot|conv(?!ert)", name)
            kind = "products and convolutions" if is_product else "everything else"
            times[kind, "all"] += event.duration_ns
            times[kind, profiling.part(scope, parts)] += event.duration_ns
    for (kind, part), nanoseconds in sorted(times.items(), key=lambda x: (x[0][0], -x[1])):
        if (share := 2 * nanoseconds / times.total()) >= 0.01:
            print(f"{share:6.1%}  {kind}: {part}")


def theirs(args):
    import torch
    import torchvision
    import transformers

    sys.path.insert(0, str(args.checkout))
    # It imports these, and a step does not use them.
    for name in "pytorch_pretrained_bert.modeling", "torchtext", "engine.evaluate":
        sys.modules[name] = mock.Mock()
    from config import cfg
    from engine import make_optimizer, update_ema
    from models import build_model
    from models.language_model import bert
    from models.vidswin import video_swin_transformer
    from utils.misc import NestedTensor

    cfg.merge_from_file(str(args.checkout / "experiments/omnistvg.yaml"))
    resnet, ids = torchvision.models.resnet101, torch.randint(3, 50265, (1, TOKENS))
    torchvision.models.resnet101 = lambda pretrained, **options: resnet(**options)
    video_swin_transformer.model_paths["video_swin_t_p4w7_k400_1k"] = None
    roberta = transformers.RobertaModel(transformers.RobertaConfig(vocab_size=50265))
    bert.RobertaModel = types.SimpleNamespace(from_pretrained=lambda _: roberta)
    bert.RobertaTokenizerFast = types.SimpleNamespace(from_pretrained=lambda _: None)
    model, criterion, weights = build_model(cfg)
    optimizer, average = make_optimizer(cfg, model, None), copy.deepcopy(model)
    tokens = transformers.BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    model.text_encoder.tokenizer = types.SimpleNamespace(batch_encode_plus=lambda *_, **__: tokens)

    frames, inside = args.frames, list(range(args.frames // 4, 3 * args.frames // 4))
    pixels, mask = torch.randn(frames, 3, *CANVAS), torch.zeros(frames, *CANVAS, dtype=torch.bool)
    tracks = (types.SimpleNamespace(bbox=0.2 + 0.4 * torch.rand(len(inside), 4)) for _ in range(3))
    target = {
        "actioness": torch.isin(torch.arange(frames), torch.tensor(inside)),
        "boxs": [{"temp": inside, "bbox": track, "id": n} for n, track in enumerate(tracks)],
    }

    def step():
        outputs = model(NestedTensor(pixels, mask, [frames]), [""], [target], 0.5)
        terms = criterion(outputs, [target], [frames])
        optimizer.zero_grad()
        sum(terms[name] * weights[name] for name in terms if name in weights).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.SOLVER.MAX_GRAD_NORM)
        optimizer.step()
        update_ema(model, average, cfg.MODEL.EMA_DECAY)

    model.train()
    print(f"{sum(x.numel() for x in model.parameters()) / 1e6:.0f}M parameters", flush=True)
    print_times(step, args.repeats)


def cpu_seconds(call, repeats):
    for _ in range(repeats):
        start = time.process_time()
        call()
        yield time.process_time() - start


def print_times(step, repeats):
    step()  # It compiles, or allocates the optimiser's state.
    start = time.monotonic()
    times = [round(seconds, 1) for seconds in cpu_seconds(step, repeats)]
    wall = (time.monotonic() - start) / repeats
    print(f"{statistics.median(times):.1f} CPU-seconds a step {times}, {wall:.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=("ours", "theirs"))
    parser.add_argument("--checkout", type=pathlib.Path)
    parser.add_argument("--frames", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    globals()[args.which](args)


if __name__ == "__main__":
    main()
