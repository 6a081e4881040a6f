"""The logged noise scale and update-to-weight ratios, against values that are known exactly."""

import jax
import numpy as np
import pytest

import omnistvg_jax
from omnistvg_jax import cli, settings, tasks
from omnistvg_jax.core.arrays import stack
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.report.history import read_history
from omnistvg_jax.training.loader import Loader
from tests import helpers
from tests.training import linear_model, runs
from tests.training.test_recovery import weights

# With a rate of 0 the weights stay as they are, and so does the noise.
FIXED_WEIGHTS = {"optimizer.learning_rate": 0, "optimizer.frozen": "('frozen/*',)"}
FIXED_WEIGHTS |= {"train.steps": 100, "train.batch_size": 2, "train.accumulate": 1}
FIXED_WEIGHTS |= {"train.statistics_every": 1, "train.log_every": 1, "train.then_evaluate": False}
FIXED_WEIGHTS |= {"train.eval_every": 100, "train.checkpoint_every": 100, "model.dropout": 0}


class LengthModel(linear_model.LinearModel):
    """A video's gradient is its number of frames, minus four."""

    def loss(self, params, batch, key, matcher, gather):
        return {"length": params["head/bias"][0] * (batch.inputs.frame_mask.sum(1) - 4)}


def train(shapes, workdir, model, fields):
    """Returns the run's loader, its task, and the means of its two estimates."""
    config = helpers.tiny_config(**helpers.LEAN | FIXED_WEIGHTS | fields, data__source=shapes)
    with config.unlocked():
        config.code = {"model": model}
    omnistvg_jax.train(config := settings.finalize(config), workdir)
    task, rows = tasks.for_config(config, Workdir(workdir).read_assets()), read_history(workdir)
    variance, squared = (
        np.array([row[f"noise/{name}"] for row in rows])
        for name in ("variance", "squared_gradient")
    )
    decay = 0.9 ** np.arange(len(rows))[::-1]
    assert rows[-1]["noise/scale"] == pytest.approx(decay @ variance / (decay @ squared))
    loader = Loader(task, helpers.open_split(config, "train"))
    return loader, task, (variance.mean(), squared.mean())


def test_the_noise_of_a_linear_model_is_that_of_its_videos_gradients(shapes, tmp_path):
    fields = {"augment.flip": 0, "parallel.fsdp": 2}
    loader, task, found = train(shapes, tmp_path, linear_model.LinearModel, fields)
    params, frames = weights(tmp_path, 100), loader.sampler.buckets[-1]
    epoch = stack([loader.example(*divmod(n, 2), frames) for n in range(8)], 8)

    def losses(head):
        return task.model.loss(params | head, epoch, jax.random.key(0), None, None)["boxes"]

    by_video = jax.jit(jax.jacrev(losses))({p: x for p, x in params.items() if "head/" in p})
    gradients = np.hstack([np.reshape(x, (8, -1)) for x in by_video.values()])
    variance = gradients.var(0).sum() * (8 - 2) / (8 - 1)  # A batch is drawn without replacement.
    assert found == pytest.approx((variance, np.square(gradients.mean(0)).sum()), rel=0.2)


def test_the_noise_includes_the_length_that_a_batchs_videos_share(shapes, tmp_path):
    fields = {"augment.temporal_crop": 1, "data.buckets": 3, "data.fill_buckets": True}
    loader, _, found = train(shapes, tmp_path, LengthModel, fields)
    steps = (loader.sampler.step(step)[0] for step in range(2000))
    gradients = np.array([[crop.length - 4 for crop in crops] for crops in steps])
    variance = 2 * gradients.mean(1).var()
    assert found == pytest.approx((variance, gradients.mean() ** 2), rel=0.2)
    # This is what the gradients within each batch would give.
    assert gradients.var(1, ddof=1).mean() < variance / 4


def test_the_update_ratio_is_that_of_the_checkpoints_and_training_is_unchanged(
    linear_run, shapes, tmp_path
):
    fields = {"train.statistics_every": 8, "train.checkpoint_every": 39}
    assert cli.main(runs.train_command(shapes, tmp_path, **fields)) == 0
    np.testing.assert_equal(weights(tmp_path, 40), weights(linear_run, 40))
    before, after = (
        np.hstack([x.ravel() for path, x in weights(tmp_path, step).items() if "head/" in path])
        for step in (39, 40)
    )
    rows = [row for row in read_history(tmp_path) if "update_ratio/head" in row]
    assert [row["step"] for row in rows] == [10, 20, 25, 35, 40]
    expected = np.linalg.norm(after - before) / np.linalg.norm(before)
    assert rows[-1]["update_ratio/head"] == pytest.approx(expected, rel=1e-4)
