"""Inference with tiny frozen models, on four simulated devices and on one."""

import collections
import dataclasses
import os
import pathlib
import subprocess
import sys

import jax
import numpy as np

from omnistvg_jax import Grounder, Library, load_config, tasks
from omnistvg_jax.core.batching import Batcher
from omnistvg_jax.models.open.candidate_cache import CandidateCache
from omnistvg_jax.pipelines import features
from omnistvg_jax.pretrained import hub
from tests import tiny_models, videos

FRAMES = 64
SENTENCES = "a red square", "a square", "a grey wall", "a wall"


def ground(folder, models, _):
    result = Grounder.load(fps=10, **models).ground(folder / "videos/a.mp4", "a box", subject=True)
    return [result.objects[0].boxes, result.objects[0].score]


def search(folder, models, output):
    library = Library(folder / "videos", index=output, fps=10, **models)
    return [(hit.start_frame, hit.end_frame, hit.score) for hit in library.search("a box")]


def extract(folder, _, output):
    features.extract(folder / "videos", output, str(folder / "clip"), 0.1)
    return np.load(output / "a.npz")["features"]


def prepare(folder, models, output):
    data = tasks.for_config(load_config("omnitube:open")).config.data
    cache = CandidateCache(dataclasses.replace(data, fps=10, prepared_dir=str(output), **models))
    _, found = cache.get(folder / "videos", ("a.mp4", None, None), SENTENCES, True)
    return [(one.boxes_cxcywh, one.choice_logits, one.scenes) for one in found.values()]


def compare_four_devices_with_one(folder):
    models = {name: str(folder / name) for name in ("detector", "scorer")} | {"verifier": "none"}
    devices, put = jax.local_devices(), Batcher.put
    images, texts = collections.Counter(), collections.Counter()

    def counting(batcher, inputs):
        placed = put(batcher, inputs)
        for shard in placed.addressable_shards:  # Padding is all zeros.
            rows = np.reshape(shard.data, (len(shard.data), -1))
            (images if placed.ndim == 4 else texts)[shard.device] += int(rows.any(1).sum())
        return placed

    Batcher.put, hub.images_per_device = counting, lambda: 2  # Batches, as on an accelerator.
    for work in ground, search, extract, prepare:
        answers = []
        for count in 1, 4:
            images.clear(), texts.clear()
            jax.local_devices = lambda count=count, **_: devices[:count]
            answers.append(
                jax.tree.leaves(work(folder, models, folder / f"{work.__name__}{count}"))
            )
        for one, four in zip(*answers, strict=True):
            np.testing.assert_allclose(four, one, atol=1e-5, err_msg=work.__name__)
        print(work.__name__, shares := [images[device] for device in devices])
        # Each device gets its quarter of the frames. The last crops of a track fill no batch.
        assert answers[0] and min(shares) >= FRAMES / 4 and max(shares) < sum(shares) / 3
    assert len(texts) == 4  # In `prepare`, the towers that take one input at a time are spread too.
    assert not {"torch", "transformers"} & sys.modules.keys()


def test_four_devices_share_the_frames_and_give_the_answers_of_one(clip, tmp_path):
    (tmp_path / "clip").symlink_to(clip)
    tiny_models.save_clip(tmp_path / "detector", "OwlViTConfig", "OwlViTForObjectDetection")
    tiny_models.save_clip(tmp_path / "scorer", "SiglipConfig", "SiglipModel")
    (tmp_path / "videos").mkdir()
    videos.write(tmp_path / "videos/a.mp4", [videos.picture(left % 50) for left in range(FRAMES)])
    variables = {"JAX_NUM_CPU_DEVICES": "4", "OMNISTVG_FEATURE_CACHE_GB": "0"}
    command = sys.executable, "-m", "tests.inference.test_devices", tmp_path
    subprocess.run(
        command, env=os.environ | variables, cwd=pathlib.Path(__file__).parents[2], check=True
    )


if __name__ == "__main__":
    compare_four_devices_with_one(pathlib.Path(sys.argv[1]))
