"""The paper's config at full size, on real video, from files like the published ones."""

import json
import pathlib
import re
import shutil

import numpy as np
import pytest

from omnistvg_jax import settings
from omnistvg_jax.training import logs
from tests import helpers, published_weights, sources

TOKENS = "<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *"abcdefghijklmnopqrstuvwxyz"
VOCABULARY = {token: index for index, token in enumerate(TOKENS)}


@pytest.mark.slow
def test_the_one_command_goes_from_an_empty_machine_to_scores(shared, served, tmp_path):
    config, roberta = settings.load("omnitube"), "FacebookAI/roberta-base"
    mdetr, swin = (
        served.folder / pathlib.Path(config.weights[n]).name for n in ("mdetr", "motion")
    )
    modules = published_weights.mdetr_modules(config.model)
    published_weights.save_mdetr(published_weights.tensors_of(modules), mdetr)
    del modules
    published_weights.save_swin(published_weights.torchvision.models.video.swin3d_t(), swin)
    words = published_weights.transformers.RobertaTokenizer(vocab=VOCABULARY, merges=[])
    words.save_pretrained(served.folder / roberta)
    published = sources.publish(shared / "data/real_tubes", served.folder)
    for name in ("Omni_Train.JSON", "Omni_Test.JSON"):
        helpers.edit_json(published / name, lambda c: list(map(c.pop, list(c)[1:])))
    served.chunk = 2**22
    fields = {"data.fps": 0.01, "train.batch_size": 1, "train.steps": 2}
    command = ["train", "--config=omnitube", *helpers.flags(**fields)]
    [printed] = helpers.finish(helpers.spawn_at(tmp_path, command))
    workdir = tmp_path / "runs/omnitube"
    for large in (workdir / "checkpoints", tmp_path / "cache", served.folder):  # Six gigabytes.
        shutil.rmtree(large)

    assert f"{mdetr.name}: " in printed and f"{swin.name}: " in printed
    assert "Report: runs/omnitube/eval/report.html" in printed
    assert re.search(r"the paper's OmniTube, on BOSTVG's 1,912 +35.83 +9.47 +6.17 +0.89", printed)
    used = [
        json.loads((workdir / f / "metrics.json").read_text())["used_labels"]
        for f in ("eval", "eval_published")
    ]
    assert used == [False, True]
    last = logs.read_history(workdir)[-1]
    norms = {n.removeprefix("gradient_norm/"): v for n, v in last.items() if "gradient_norm" in n}
    assert last["step"] == 2 and np.isfinite(last["loss"]) and min(norms.values()) > 0
    assert {"appearance", "text", "encoder", "spatial_decoder", "temporal_decoder"} < norms.keys()
    assert {"anchor_boxes", "anchor_cells", "word_head"} < norms.keys() and "motion" not in norms
    assert len(json.loads((workdir / "eval/predictions.json").read_text())) == 1
