import argparse
import pathlib

import numpy as np
import pytest
from huggingface_hub import constants

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import weight_files as files

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("zipped", [True, False])
def test_what_trainers_pickle_beside_the_tensors_is_passed_over(tmp_path, zipped):
    flags = argparse.Namespace(job_dir=pathlib.Path("/a/%j"), other=pathlib.PureWindowsPath("C:"))
    content = {"model": {"w": torch.ones(2)}, "args": flags, "meta": {"best": np.float64(0.5)}}
    torch.save(content, path := tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    assert files.read(path)["w"].tolist() == [1, 1]


@pytest.mark.parametrize("module", [b"pathlib", b"pathlib._local"])
def test_paths_are_read_whichever_python_pickled_them(tmp_path, module):
    content = {"w": torch.ones(2), "folder": pathlib.PosixPath("a")}
    torch.save(content, path := tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    own = f"c{pathlib.PosixPath.__module__}\n".encode()
    assert own in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(own, b"c" + module + b"\n"))
    assert list(files.read(path)) == ["w"]


def test_any_other_class_is_named_and_never_run(tmp_path):
    class Saves:
        def __reduce__(self):
            return np.save, (str(tmp_path / "ran.npy"), 1)

    torch.save({"w": torch.ones(2), "args": Saves()}, path := tmp_path / "a.pth")
    with pytest.raises(UserError, match=r"a pickled numpy\.save, which could run code"):
        files.read(path)
    assert not (tmp_path / "ran.npy").exists()


def test_a_download_is_announced_with_its_size_before_it_starts(tmp_path, monkeypatch, warnings):
    def download(name, file, dry_run=False):
        assert dry_run or "someone/model (1,500 MB)" in warnings()[0]
        return argparse.Namespace(file_size=15 * 10**8) if dry_run else tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert files.locate("someone/model") == tmp_path / "model.safetensors"
    assert len(warnings()) == 1


def test_offline_a_cached_model_with_only_a_bin_is_found(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--model", "0" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (weights := repository / "snapshots" / commit / "pytorch_model.bin").touch()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert files.locate("someone/model") == weights
    with pytest.raises(UserError, match="someone/other is no file"):
        files.locate("someone/other")
