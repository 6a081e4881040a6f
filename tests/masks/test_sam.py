"""The port of SAM 2.1, against transformers."""

import jax
import numpy as np
import pytest
from PIL import Image

from omnistvg_jax import Prompt, Tracker, UserError
from omnistvg_jax.formats import davis
from omnistvg_jax.formats.masks import CroppedMask
from omnistvg_jax.metrics.masks import region_similarity
from omnistvg_jax.networks import attention_kernels
from omnistvg_jax.pretrained import segmenter
from tests import helpers
from tests.masks import scenes
from tests.sam_reference import Ours, Theirs


@pytest.fixture(scope="module")
def sam():
    return helpers.downloaded(segmenter.DEFAULT)


@pytest.mark.slow
def test_logits_equal_transformers_through_an_occlusion_and_a_full_memory(sam, tmp_path):
    pytest.importorskip("torch")
    folder = scenes.film(tmp_path / "clip", hidden=range(4, 7), frames=18)
    frames = [np.asarray(Image.open(path).resize((256, 256))) for path in sorted(folder.iterdir())]
    theirs = Theirs(sam, 256)
    with jax.default_matmul_precision("highest"):
        ours = Ours(sam, 256)
        for count, places in (18, [[8, 32, 40, 96], [200, 144, 248, 224]]), (2, [[24, 64]]):
            ours._model.max_batch = len(places)
            found, expected = (
                np.array([*m.follow(frames[:count], places)]) for m in (ours, theirs)
            )
            np.testing.assert_allclose(found, expected, atol=0.05)
            assert (found[:2].max((2, 3)) > 0).all() and (found[4:7, 0] < 0).all()


@pytest.mark.slow
def test_a_box_at_default_settings_follows_a_real_dancer_both_ways(sam, shared):
    files = list(davis.frame_files(shared / "data/davis/Annotations/breakdance").values())
    box = CroppedMask.of(davis.read(files[3]) > 0).xyxy
    [found] = (
        Tracker()
        .track(shared / "data/davis/JPEGImages/breakdance", "a boy", [Prompt(3, box)], end=0.24)
        .objects
    )
    ious = [
        region_similarity(davis.read(f) > 0, m) for f, m in zip(files, found.masks, strict=False)
    ]
    assert len(ious) == 6 and min(ious) > 0.8


def test_attention_in_chunks_equals_attention_at_once(monkeypatch):
    monkeypatch.setattr(attention_kernels, "_CACHED_LOGITS", 128 * 2 * 3 * 10)
    rng = np.random.default_rng(0)
    query, key, value = (rng.normal(size=(2, n, 3, 4)).astype("f") for n in (384, 10, 10))
    mask = rng.random((2, 1, 1, 10)) < 0.7
    assert "scan" in str(jax.make_jaxpr(attention_kernels.in_chunks)(query, key, value, mask))
    expected, _ = attention_kernels.explicit(query, key, value, mask, None)
    np.testing.assert_allclose(
        attention_kernels.in_chunks(query, key, value, mask), expected, atol=1e-5
    )


@pytest.mark.parametrize("size", [0, 500, 4096, 512.0])
def test_a_size_that_the_model_cannot_take_is_refused(size):
    with pytest.raises(UserError, match="multiple of 64 from 256 to 2048"):
        Tracker(mask_size=size)
