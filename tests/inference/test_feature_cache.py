"""The cache of the frozen models' outputs."""

import os
import types

import jax.numpy as jnp
import numpy as np
import pytest

from omnistvg_jax import UserError
from omnistvg_jax.formats import feature_store
from omnistvg_jax.inference import feature_cache
from omnistvg_jax.media import sampling
from omnistvg_jax.media.video import Video
from omnistvg_jax.pretrained import hub
from tests import videos


class Halving(hub.Tower):
    def __init__(self, computed):
        self._computed = computed

    def _compute(self, examples, per_device):
        for example in examples:
            self._computed.append(int(example[0]))
            yield (example / 2).astype(jnp.bfloat16), example


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(hub, "identity", str)
    return tmp_path / "omnistvg_jax/features"


def computed(*numbers, source="a"):
    """Runs a newly loaded model, and returns the inputs that it did not find in the cache."""
    model = types.SimpleNamespace(source=source, tower=Halving(new := []))
    outputs = list(feature_cache.attach(model).tower(np.array([n]) for n in numbers))
    assert [(float(a[0]), a.dtype, b[0]) for a, b in outputs] == [
        (n / 2, jnp.bfloat16, n) for n in numbers
    ]
    return new


def test_only_new_inputs_are_computed_and_the_folder_is_private(folder):
    assert computed(1, 3) == [1, 3]
    assert computed(0, 1, 2, 4, 3) == [0, 2, 4]
    assert computed(1, source="other weights") == [1]
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_damaged_or_misplaced_entry_or_another_version_is_computed_again(folder, monkeypatch):
    computed(1, 2, 3)
    first, second, third = folder.iterdir()
    first.write_bytes(second.read_bytes())
    second.write_bytes(second.read_bytes()[:-40])
    third.write_bytes(third.read_bytes().replace("bfloat16".encode("utf-32-le"), bytes(32)))
    assert (computed(1, 2, 3), computed(1, 2, 3)) == ([1, 2, 3], [])
    monkeypatch.setattr(feature_store, "FORMAT_VERSION", 2)
    assert computed(1) == [1]


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setenv(feature_cache.SIZE_VARIABLE, str(20 * 4096 / 1e9))
    computed(*range(18))
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    computed(0, *range(100, 110))
    assert 18 <= len(list(folder.iterdir())) <= 20 and computed(0, *range(100, 110)) == []


def test_nothing_is_stored_if_it_is_off_paused_or_cannot_be_written(folder, monkeypatch):
    with feature_cache.paused():
        computed(1)
    with monkeypatch.context() as patch:
        patch.setenv(feature_cache.SIZE_VARIABLE, "0")
        computed(1)
        patch.setenv(feature_cache.SIZE_VARIABLE, "5GB")
        with pytest.raises(UserError, match="a number of gigabytes"):
            computed(1)
    assert not folder.exists()
    folder.parent.touch()
    assert computed(1) == [1]


def test_a_part_of_a_video_gets_the_same_frames_as_the_whole(tmp_path):
    video = Video.open(videos.write(tmp_path / "a.mp4", [videos.picture()] * 30))
    assert sampling.shared_frames_at_rate(video, 2).tolist() == [2, 7, 12, 17, 22, 27]
    assert (sampling.shared_frames_at_rate(video.part(range(6, 19)), 2) + 6).tolist() == [7, 12, 17]
    assert sampling.shared_frames_at_rate(video.part(range(3, 6)), 2).tolist() == [1]
