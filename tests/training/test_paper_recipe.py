"""The paper's config, scaled down, from local copies of files like the published ones."""

import json
import pathlib
import re

import numpy as np
import pytest

from omnistvg_jax import settings
from omnistvg_jax.report.history import read_history
from tests import helpers, published_weights, sources

TOKENS = "<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *"abcdefghijklmnopqrstuvwxyz"
VOCABULARY = {token: index for index, token in enumerate(TOKENS)}
# Every part of the paper's model is there, with one layer in each stage.
SIZES = {
    "data.canvas": "96,128",  # 12 cells, so that each of the 10 anchors can get its own.
    "data.fps": 0.5,
    "model.appearance.depths": "1,1,1,1",
    "model.motion.width": 8,
    "model.motion.depths": "1,1",
    "model.motion.heads": "1,1",
    "model.text.vocabulary": 64,
    "model.text.width": 16,
    "model.text.layers": 1,
    "model.text.heads": 2,
    "model.width": 32,
    "model.feedforward": 32,
    "model.encoder_layers": 1,
    "model.decoder_layers": 1,
    "train.batch_size": 1,
    "train.steps": 2,
}


def publish_weights(config, folder):
    """Writes random weights under the names that the config downloads, and returns those."""
    mdetr, swin = (pathlib.Path(config.weights[name]).name for name in ("mdetr", "motion"))
    modules = published_weights.mdetr_modules(config.model)
    published_weights.save_mdetr(published_weights.tensors_of(modules), folder / mdetr)
    motion = published_weights.torchvision.models.video.SwinTransformer3d(
        patch_size=[2, 4, 4], embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=[8, 7, 7]
    )
    published_weights.save_swin(motion, folder / swin)
    tokenizer = published_weights.transformers.RobertaTokenizer(vocab=VOCABULARY, merges=[])
    tokenizer.save_pretrained(folder / config.model.tokenizer)
    return mdetr, swin


@pytest.mark.slow
def test_the_one_command_goes_from_an_empty_machine_to_scores(shapes, served, tmp_path):
    config = settings.override(settings.load("omnitube"), {k: str(v) for k, v in SIZES.items()})
    weight_files = publish_weights(config, served.folder)
    published = sources.publish(shapes, served.folder)
    for name in ("Omni_Train.JSON", "Omni_Test.JSON"):  # One record each.
        helpers.edit_json(published / name, lambda c: list(map(c.pop, list(c)[1:])))
    served.chunk = 2**22
    command = ["train", "--config=omnitube", *helpers.flags(**SIZES)]
    [printed] = helpers.finish(helpers.spawn_at(tmp_path, command))
    workdir = tmp_path / "runs/omnitube"

    assert {f"/{name}" for name in weight_files} < {path for path, _ in served.asked}
    assert all(f"{name}: " in printed for name in weight_files) and "Decoding" in printed
    assert "Report: runs/omnitube/eval/report.html" in printed
    assert re.search(r"the paper's OmniTube, on BOSTVG's 1,912 +35.83 +9.47 +6.17 +0.89", printed)
    used = [
        json.loads((workdir / f / "metrics.json").read_text())["used_labels"]
        for f in ("eval", "eval_published")
    ]
    assert used == [False, True]
    last = read_history(workdir)[-1]
    norms = {n.removeprefix("gradient_norm/"): v for n, v in last.items() if "gradient_norm" in n}
    assert last["step"] == 2 and np.isfinite(last["loss"]) and min(norms.values()) > 0
    assert {"appearance", "text", "encoder", "spatial_decoder", "temporal_decoder"} < norms.keys()
    assert {"anchor_boxes", "anchor_cells", "word_head"} < norms.keys() and "motion" not in norms
    assert len(json.loads((workdir / "eval/predictions.json").read_text())) == 1
