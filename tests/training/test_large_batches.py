"""Changing the batch size changes nothing else, and runs of different lengths compare."""

import signal
import types

import chex
import jax
import numpy as np
import pytest

from omnistvg_jax import cli, settings, tasks
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.report.history import read_history
from omnistvg_jax.training.batch_sampler import BatchSampler
from omnistvg_jax.training.loader import Loader
from omnistvg_jax.training.optimizer import Optimizer
from tests import helpers
from tests.training import runs
from tests.training.test_resuming import after_each_step, saved_arrays

MIXED = {"augment.temporal_crop": 1, "data.buckets": 2, "train.group_size": 2}


def papers_sampler(batch_size, **changes):
    """The paper's recipe on 8,106 videos with BOSTVG's mean length of 73 frames."""
    rng, config = np.random.default_rng(0), settings.load("omnitube")
    summaries = [
        types.SimpleNamespace(key=key, length=n, span=np.sort(rng.integers(n, size=2)))
        for key, n in enumerate(rng.gamma(2.5, 29.3, 8106).clip(4, 200).astype(int))
    ]
    fields = {"num_buckets": config.data.buckets, "fill_buckets": config.data.fill_buckets}
    fields |= {"group_size": config.train.group_size, "seed": 0, "batch_size": batch_size}
    return BatchSampler(summaries, tasks.for_config(config).sample_window, **fields | changes)


def test_every_batch_size_sees_the_crops_of_the_papers_recipe_in_their_order():
    def first_crops(sampler):
        draws = (x for step in range(12288 // sampler.batch_size) for x in sampler.draws(step))
        ordered = sorted(draws, key=lambda draw: draw.position)
        return [(draw.crop.summary.key, draw.crop.window) for draw in ordered]

    expected = first_crops(papers_sampler(32, group_size=0))
    for batch_size in 32, 48, 4096:
        assert first_crops(papers_sampler(batch_size)) == expected


def test_a_large_batch_mixes_lengths_and_its_padding_depends_on_the_microbatch():
    small, large = papers_sampler(32), papers_sampler(1024)
    assert large.padding_share(accumulate=32) == pytest.approx(small.padding_share(), abs=0.002)
    assert small.padding_share() < large.padding_share(accumulate=8) < 0.3
    means = [np.mean([crop.length for crop in large.step(step)[0]]) for step in range(16)]
    assert np.std(means) < 8  # It is near 40 if a batch holds one length.
    assert [large.min_microbatches(devices) for devices in (1, 8, 256)] == [8, 4, 1]
    assert small.min_microbatches(1) == 1


def test_the_augmented_videos_are_the_same_at_any_batch_size_and_on_any_host(config):
    settings.override(config, {name: str(value) for name, value in MIXED.items()})
    config.augment.min_crop = 0.7
    split = helpers.open_split(config, "train")

    def microbatches(batch_size, indices, pad_with=0):
        config.train.batch_size = batch_size
        loader = Loader(tasks.for_config(config).fitted(split), split)
        batches = loader.batches(0, 8 // batch_size, indices, pad_with)
        return [batch.replace(index=None) for batch in batches]

    def contents(batches):
        return sorted([leaf.tobytes() for leaf in jax.tree.leaves(batch)] for batch in batches)

    def lengths(batches):
        return [batch.inputs.frame_mask.shape[1] for batch in batches]

    whole = microbatches(8, indices := Devices().batch_indices(8, 4))
    assert contents(whole) == contents(microbatches(2, Devices().batch_indices(2, 1)))
    assert lengths(whole)[0] < lengths(whole)[-1]
    indices = Devices().batch_indices(8, 3)  # The last microbatch has only padding on one host.
    first, second = (lengths(microbatches(8, own)) for own in np.split(indices, 2, axis=1))
    assert first == second
    only_the_longest = np.where(indices == 7, indices, -1)
    assert lengths(microbatches(8, only_the_longest, pad_with=7)) == [first[-1]] * 3


@pytest.mark.parametrize(
    ("fields", "steps"),
    [
        ({"train.batch_size": 32}, [500, 1000]),
        ({"train.batch_size": 1024}, [16, 32, 47]),
        ({"train.batch_size": 32_000}, [1, 2, 3]),
        ({"train.batch_size": 1024, "train.eval_every": 7, "train.checkpoint_every": 7}, [7, 14]),
    ],
)
def test_a_run_is_saved_and_validated_every_so_many_examples(fields, steps):
    train = tasks.for_config(settings.load_config("omnitube", fields)).config.train
    for is_due in train.validates_after, train.saves_after:
        assert list(filter(is_due, range(1, steps[-1] + 1))) == steps


def test_a_step_of_mixed_lengths_leaves_out_a_bad_video_and_is_replayed(
    shapes, tmp_path, monkeypatch, capsys
):
    helpers.spoil_labels(monkeypatch, "train-00002")
    fields = MIXED | {"train.batch_size": 8, "train.steps": 2, "data.val_fraction": 0}
    assert cli.main(runs.train_command(shapes, tmp_path, **fields)) == 0
    assert "Chose train.accumulate=2 " in capsys.readouterr().err
    last = read_history(tmp_path)[-1]
    assert (last["dropped_videos"], last["skipped_steps"]) == (2, 0)
    assert cli.main(["replay", f"--workdir={tmp_path}", "--trust-code"]) == 1
    assert "The videos whose loss is not finite: train-00002" in capsys.readouterr().out


def test_a_cool_down_from_a_checkpoint_gives_the_run_of_that_length(shapes, tmp_path):
    fields = {"optimizer.schedule": "constant", "optimizer.warmup_examples": 9}
    fields |= {"train.checkpoint_every": 0, "train.checkpoint_examples": 60}
    assert cli.main(runs.train_command(shapes, tmp_path / "long", **fields)) == 0
    fields |= {"train.steps": 25, "optimizer.cooldown": 0.2}
    fork = f"--fork={tmp_path}/long/checkpoints/20"
    assert cli.main([*runs.train_command(shapes, tmp_path / "cooled", **fields), fork]) == 0
    assert cli.main(runs.train_command(shapes, tmp_path / "short", **fields)) == 0
    cooled, short = (read_history(tmp_path / name)[-1] for name in ("cooled", "short"))
    assert cooled["learning_rate"] == pytest.approx(1e-3 * np.mean([1, 0.8, 0.6, 0.4, 0.2]))
    for name in "loss", "val/loss":
        assert cooled[name] == pytest.approx(short[name], rel=1e-6)


def growing(**fields):
    """A batch of 32 that doubles after 4 steps, and twice more after another 2."""
    fields = {"train.double_batch_at": (100, 200, 200), "train.epochs": 1} | fields
    return tasks.for_config(settings.load_config("omnitube", fields)).config


def test_a_growing_batch_sees_the_examples_of_a_fixed_one_in_their_order():
    train = growing(**{"train.eval_examples": 250}).train
    assert [train.examples_after(n) for n in range(9)] == [0, 32, 64, 96, 128, 192, 256, 512, 768]
    assert [train.count_steps(videos) for videos in (128, 129, 256, 257)] == [4, 5, 6, 7]
    assert list(filter(train.validates_after, range(1, 9))) == [6, 7, 8]
    fixed = papers_sampler(32)
    expected = {x.position: x.crop.summary.key for step in range(24) for x in fixed.draws(step)}
    samplers = {stage: papers_sampler(32, stage=stage) for stage in train.stages}
    for step in range(8):
        draws = samplers[train.stage_after(step)].draws(step)
        positions = range(train.examples_after(step), train.examples_after(step + 1))
        assert {x.position: x.crop.summary.key for x in draws} == {
            n: expected[n] for n in positions
        }


def test_the_schedule_of_a_growing_batch_follows_the_examples():
    fields = {"optimizer.schedule": "cosine", "optimizer.scaling": "sqrt"}
    recipe = growing(
        **fields, **{"optimizer.warmup_examples": 160, "optimizer.scaled_betas": "both"}
    )
    first = Optimizer.from_recipe(recipe, 24, 32)
    for step, same_examples, factor in (4, 4, 2**0.5), (5, 6, 2**0.5), (7, 16, 8**0.5):
        grown = first.for_stage(recipe.train.stage_after(step))
        expected = factor * float(first.learning_rate("encoder", np.int32(same_examples)))
        assert grown.learning_rate("encoder", np.int32(step)) == pytest.approx(expected, rel=1e-6)
        assert grown.betas == (0.9, 0.999)


def test_a_run_whose_batch_grows_resumes_in_any_stage(shapes, tmp_path, monkeypatch):
    fields = {"train.double_batch_at": "5,", "train.steps": 4, "train.log_every": 1}
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert cli.main(runs.train_command(shapes, whole, **fields)) == 0
    assert [row["batch_size"] for row in read_history(whole)] == [3, 3, 6, 6]
    after_each_step(
        monkeypatch, lambda step: step in (1, 3) and signal.raise_signal(signal.SIGTERM)
    )
    command = runs.train_command(shapes, parts, **fields)
    assert [cli.main(command) for _ in range(3)] == [143, 143, 0]
    chex.assert_trees_all_equal(saved_arrays(parts), saved_arrays(whole))
    assert helpers.losses(parts) == helpers.losses(whole)
