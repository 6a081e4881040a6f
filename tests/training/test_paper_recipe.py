"""The paper's config at full size, on real video, from files like the published ones."""

import json
import shutil

import numpy as np
import pytest

from omnistvg_jax import settings
from omnistvg_jax.training import logs
from tests import helpers, published_weights


@pytest.mark.slow
def test_the_papers_model_starts_from_checkpoints_trains_and_is_evaluated(shared, tmp_path):
    modules = published_weights.mdetr_modules(settings.load("omnitube").model)
    mdetr = published_weights.save_mdetr(published_weights.tensors_of(modules), tmp_path / "m.pth")
    del modules
    swin = published_weights.torchvision.models.video.swin3d_t()
    real = shared / "data/real_tubes"
    shutil.copytree(real / "annos", tmp_path / "annos", copy_function=shutil.copyfile)
    (tmp_path / "videos").symlink_to(real / "videos")
    helpers.edit_json(tmp_path / "annos/test.json", lambda c: list(map(c.pop, list(c)[2:])))
    fields = {
        "data.source": tmp_path,
        "data.max_frames": 2,
        "augment.temporal_crop": 0,
        "weights.mdetr": mdetr,
        "weights.motion": published_weights.save_swin(swin, tmp_path / "swin.pth"),
        "train.batch_size": 1,
        "train.steps": 2,
        "train.log_every": 1,
        "train.then_evaluate": True,
    }
    workdir = tmp_path / "run"
    command = ["train", "--config=omnitube", f"--workdir={workdir}", *helpers.flags(**fields)]
    [printed] = helpers.finish(helpers.spawn(command, devices=1))
    shutil.rmtree(workdir / "checkpoints")  # Three gigabytes.
    mdetr.unlink()

    assert f"{mdetr}: " in printed and "swin.pth: " in printed
    last = logs.read_history(workdir)[-1]
    norms = {n.removeprefix("gradient_norm/"): v for n, v in last.items() if "gradient_norm" in n}
    assert last["step"] == 2 and np.isfinite(last["loss"]) and min(norms.values()) > 0
    assert {"appearance", "text", "encoder", "spatial_decoder", "temporal_decoder"} < norms.keys()
    assert {"anchor_boxes", "anchor_cells", "word_head"} < norms.keys() and "motion" not in norms
    assert len(json.loads((workdir / "eval/predictions.json").read_text())) == 2
