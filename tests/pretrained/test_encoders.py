"""CLIP, OWL-ViT and SigLIP 2 against transformers."""

import jax
import numpy as np
import pytest
from PIL import Image, ImageOps

from omnistvg_jax.core.devices import Devices
from omnistvg_jax.media.video import Video
from omnistvg_jax.networks import precision
from omnistvg_jax.networks.backbones.clip import ClipImageEncoder
from omnistvg_jax.pretrained import hub, layouts, model_configs
from omnistvg_jax.pretrained.clips import ClipEncoder
from omnistvg_jax.pretrained.detector import Detector
from omnistvg_jax.pretrained.scorer import Scorer
from omnistvg_jax.pretrained.sentences import SentenceEncoder
from tests import helpers

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
torch.set_grad_enabled(False)


@pytest.fixture
def frame(shapes):
    return next(Video.open(shapes / "videos/test-00000.mp4").frames([3], (96, 192)))


def test_clips_images_and_sentences_on_random_weights(clip, frame):
    reference = transformers.CLIPModel.from_pretrained(clip)
    prepare = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    ids = transformers.AutoTokenizer.from_pretrained(clip)("a dog runs", return_tensors="pt")
    expected = reference(**ids, **prepare(Image.fromarray(frame), return_tensors="pt"))
    encoder, sentences = ClipEncoder(str(clip)), SentenceEncoder(str(clip))
    [image] = encoder._tower([np.asarray(ImageOps.fit(Image.fromarray(frame), (32, 32)))], 8)
    [stored] = encoder.embed([frame])
    np.testing.assert_array_equal(stored, image.astype(np.float16))
    assert (
        helpers.relative_error(image / np.linalg.norm(image), expected.image_embeds[0].numpy())
        < 1e-4
    )
    words, _ = sentences(map(sentences.tokens, ["A dog  runs", "a longer sentence beside it"]))
    assert (
        helpers.relative_error(words, expected.text_model_output.last_hidden_state[0].numpy())
        < 1e-4
    )


def test_a_tower_gives_the_same_outputs_in_order_on_several_devices(clip):
    config = model_configs.read(str(clip), "clip")
    module = ClipImageEncoder(hub.vision_tower(config), config.projection_dim)
    images = np.random.default_rng(0).integers(256, size=(5, 32, 32, 3), dtype=np.uint8)
    one, several = (
        list(hub.Tower(module, str(clip), layouts.CLIP, images[0], devices=devices)(images))
        for devices in (None, Devices())
    )
    assert len(several) == 5 and jax.device_count() > 1
    np.testing.assert_allclose(several, one, atol=1e-5)


def each_precision(monkeypatch):
    """Yields the tolerance for float32, and then for bfloat16 matrix products."""
    for bfloat16, tolerance in (False, 1e-4), (True, 2e-2):
        monkeypatch.setattr(precision, "use_cpu_bfloat16", lambda chosen=bfloat16: chosen)
        yield tolerance


def test_bfloat16_is_used_on_a_cpu_that_has_it_unless_jax_is_told_otherwise(tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "_CPU", flags := tmp_path / "cpuinfo")
    assert not precision.use_cpu_bfloat16()
    flags.write_text("flags: avx2 avx512f")
    assert not precision.use_cpu_bfloat16()
    flags.write_text("flags: avx2 avx512f avx512_bf16")
    assert precision.use_cpu_bfloat16()
    with jax.default_matmul_precision("highest"):
        assert not precision.use_cpu_bfloat16()


def test_owl_vit_on_the_real_weights(owlvit, frame, monkeypatch):
    texts = ["a photo of a red square", "a circle"]
    prepare = transformers.OwlViTProcessor.from_pretrained(owlvit)
    inputs = prepare(text=[texts], return_tensors="pt")
    inputs |= transformers.OwlViTImageProcessorPil.from_pretrained(owlvit)(
        frame, return_tensors="pt"
    )
    expected = transformers.OwlViTForObjectDetection.from_pretrained(owlvit)(**inputs)
    for tolerance in each_precision(monkeypatch):
        detector = Detector(owlvit)
        [patches] = detector.detect([frame])
        logits, cxcywh = patches.logits(detector.embed_texts(texts)), patches.boxes_cxcywh
        # In bfloat16, the background patches, which nothing reads, may move by several percent.
        rows = np.argsort(-logits.max(1))[: 10 if precision.use_cpu_bfloat16() else None]
        for ours, theirs in ((logits, expected.logits), (cxcywh, expected.pred_boxes)):
            assert helpers.relative_error(ours[rows], theirs[0].numpy()[rows]) < tolerance


def test_siglip_on_the_real_weights(siglip, frame, monkeypatch):
    texts = ["a red square", "a long way round " * 30]
    tokenizer = transformers.AutoTokenizer.from_pretrained(siglip)
    cut = {"padding": "max_length", "truncation": True, "max_length": 64}
    ids = tokenizer(texts, return_tensors="pt", **cut).input_ids
    prepare = transformers.SiglipImageProcessorPil.from_pretrained(siglip)
    reference = transformers.SiglipModel.from_pretrained(siglip)
    expected = reference(input_ids=ids, **prepare(frame, return_tensors="pt"))
    for tolerance in each_precision(monkeypatch):
        scorer = Scorer(siglip)
        [embedding] = scorer.embed_all([Image.fromarray(frame)])
        logits = [scorer.logits(embedding, text.upper()) for text in texts]
        assert helpers.relative_error(embedding, expected.image_embeds[0].numpy()) < tolerance
        np.testing.assert_allclose(logits, expected.logits_per_image[0], atol=10 * tolerance)
