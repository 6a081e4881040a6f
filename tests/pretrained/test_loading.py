"""Configs, tokenizers and converted weights, which are read without transformers."""

import json
import os
import shutil

import filelock
import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from omnistvg_jax import UserError
from omnistvg_jax.formats import mapped_weights
from omnistvg_jax.language import text
from omnistvg_jax.networks import precision
from omnistvg_jax.networks.backbones.clip import ClipImageEncoder
from omnistvg_jax.pretrained import convert, hub, layouts, model_configs
from tests import helpers

ARRAYS = {"a": np.arange(5).astype(ml_dtypes.bfloat16), "b/c": np.full((100, 100), 2, np.float32)}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "omnistvg_jax/converted"


def converts(identity):
    """Asks for the arrays, and tells whether they had to be made."""
    calls = []
    arrays = mapped_weights.cached(identity, lambda: calls.append(identity) or ARRAYS)
    assert jax.tree.all(jax.tree.map(np.array_equal, arrays, ARRAYS))
    assert arrays["a"].dtype == ml_dtypes.bfloat16
    return bool(calls)


def test_the_cpu_computes_with_the_mapped_file_itself(folder):
    for array in mapped_weights.cached("a", lambda: ARRAYS).values():
        assert isinstance(array.base, np.memmap)
        assert jax.device_put(array).unsafe_buffer_pointer() == array.ctypes.data


def test_an_incomplete_or_misplaced_file_or_another_version_is_made_again(folder, monkeypatch):
    assert [converts(name) for name in "abcab"] == [True, True, True, False, False]
    first, second, third = folder.glob("*.weights")
    first.write_bytes(second.read_bytes())
    second.write_bytes(second.read_bytes()[:-1])
    third.write_bytes(b"")
    assert [converts(name) for name in "abcabc"] == [True] * 3 + [False] * 3
    monkeypatch.setattr(mapped_weights, "FORMAT_VERSION", 2)
    assert converts("a")


def test_the_files_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setenv(mapped_weights.SIZE_VARIABLE, "1e-4")  # Two files fit.
    assert converts("a") and converts("b")
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    assert [converts(name) for name in "acab"] == [False, True, False, True]
    assert len(list(folder.glob("*.weights"))) == 2


def test_nothing_is_stored_if_it_is_off_too_small_busy_or_cannot_be_written(folder, monkeypatch):
    for size in "0", "1e-5":
        monkeypatch.setenv(mapped_weights.SIZE_VARIABLE, size)
        assert converts("a") and converts("a")
    monkeypatch.delenv(mapped_weights.SIZE_VARIABLE)
    with filelock.FileLock(folder / ".lock"):
        assert converts("a") and converts("a")
    shutil.rmtree(folder)
    folder.touch()
    assert converts("a")


def test_a_tower_is_converted_again_for_other_weights_or_precision(clip, folder, monkeypatch):
    source = shutil.copytree(clip, folder.parent / "model")
    helpers.spy(monkeypatch, convert, "convert", calls := [])

    def kernel(bfloat16=False):
        monkeypatch.setattr(precision, "use_cpu_bfloat16", lambda: bfloat16)
        config = model_configs.read(str(source), "clip")
        module = ClipImageEncoder(hub.vision_tower(config, low_precision=True), 16)
        params = hub.read_params(module, str(source), layouts.CLIP, [np.zeros((1, 32, 32, 3))])
        return params["vision"]["layer_0"]["hidden"]["kernel"]

    before = kernel()
    assert (kernel() == before).all() and len(calls) == 1
    assert kernel(bfloat16=True).dtype == ml_dtypes.bfloat16
    tensors = safetensors.numpy.load_file(clip / "model.safetensors")
    tensors["vision_model.encoder.layers.0.mlp.fc1.weight"] *= 2
    safetensors.numpy.save_file(tensors, source / "model.safetensors")
    assert (kernel() == 2 * before).all()


@pytest.mark.parametrize("model_type", model_configs.DEFAULTS)
def test_omitted_fields_get_the_defaults_of_transformers(model_type, tmp_path):
    def compare(ours, theirs):
        for name, value in vars(ours).items():
            if hasattr(value, "__dict__"):
                compare(value, getattr(theirs, name))
            else:
                assert value == getattr(theirs, name), name

    parts = {name: {} for name in model_configs.DEFAULTS[model_type] if name.endswith("_config")}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | parts))
    theirs = pytest.importorskip("transformers").AutoConfig.for_model(model_type, **parts)
    compare(model_configs.read(str(tmp_path), model_type), theirs)


def test_given_fields_win_and_one_of_another_type_is_refused(tmp_path):
    def read(**fields):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "clip"} | fields))
        return model_configs.read(str(tmp_path), "clip").text_config

    assert read(text_config={"hidden_size": 8}, text_config_dict=None).hidden_size == 8
    assert read(text_config={}, text_config_dict={"hidden_size": 4}).hidden_size == 4
    with pytest.raises(UserError, match="hidden_size must be a value like 512, not 'wide'"):
        read(text_config={"hidden_size": "wide"})


def test_the_published_tokenizers_give_the_tokens_of_transformers(owlvit, siglip):
    sentences = "A man's 12 dogs don't run!! (Really?)", "cafe\u0301 猫 🐈 <|endoftext|> e-mail", ""
    for name in owlvit, siglip:
        ours = text.Tokenizer(text.read_tokenizer(name, owlvit=name == owlvit))
        theirs = text.Tokenizer(text.download_tokenizer(name))
        assert list(map(ours, sentences)) == list(map(theirs, sentences))
