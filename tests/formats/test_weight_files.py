import argparse
import pathlib
import re

import numpy as np
import pytest
from huggingface_hub import constants

from omnistvg_jax import settings
from omnistvg_jax.core import hub_files, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import weight_files as files
from omnistvg_jax.language import text
from omnistvg_jax.pretrained import model_configs
from omnistvg_jax.pretrained.scorer import Scorer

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


@pytest.mark.parametrize("zipped", [True, False])
def test_every_type_and_view_is_read_as_torch_reads_it(tmp_path, zipped):
    whole = torch.arange(-12.0, 12).reshape(2, 3, 4) / 3
    kinds = "float16 bfloat16 float32 float64 bool uint8 int8 int16 int32 int64".split()  # noqa: SIM905
    tensors = {kind: whole.to(getattr(torch, kind)) for kind in kinds}
    tensors |= {"turned": whole.permute(2, 0, 1), "part": whole[1, 1:, ::2], "one": whole[1, 2, 3]}
    tensors |= {"spread": whole[0, 0].expand(5, 4), "none": torch.zeros(0, 3)}
    tensors |= {"parameter": torch.nn.Parameter(whole)}
    torch.save(tensors, path := tmp_path / "a.bin", _use_new_zipfile_serialization=zipped)
    found, expected = files.read(path), torch.load(path)
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        np.testing.assert_array_equal(found[name], tensor.detach().float().numpy(), strict=True)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_that_is_cut_off_anywhere_is_refused(tmp_path, zipped):
    torch.save(
        {"w": torch.ones(99)}, path := tmp_path / "a.pt", _use_new_zipfile_serialization=zipped
    )
    whole = path.read_bytes()
    for end in range(0, len(whole), 23):
        path.write_bytes(whole[:end])
        with pytest.raises(UserError, match=r"a\.pt "):
            files.read(path)


@pytest.fixture
def mdetr(served, tmp_path, monkeypatch):
    """The paper's config's name for a file that only the server has."""
    monkeypatch.chdir(tmp_path)
    source = settings.load("omnitube").weights.mdetr
    torch.save({"w": torch.arange(1e5)}, served.folder / pathlib.Path(source).name)
    return source


def test_a_published_file_is_downloaded_once_into_the_cache(mdetr, served, tmp_path, warnings):
    assert files.read(path := files.locate(mdetr))["w"][-1] == 99_999
    assert "(0.4 MB)" in warnings()[0] and path.parent == storage.cache_dir("weights")
    served.asked.clear()
    assert files.locate(mdetr) == path and not served.asked and not any(tmp_path.iterdir())


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_broken_download_leaves_no_file_and_goes_on(mdetr, served, takes_ranges):
    served.takes_ranges, served.goes_on = takes_ranges, lambda _, offset: offset < 300_000
    with pytest.raises(UserError, match="Cannot download"):
        files.locate(mdetr)
    assert not any(storage.cache_dir("weights").glob("[!.]*"))
    served.sent, served.goes_on = 0, lambda *_: True
    np.testing.assert_array_equal(files.read(files.locate(mdetr))["w"], np.arange(1e5))
    assert (served.sent < 110_000) == takes_ranges


def test_a_proxys_page_is_not_kept_as_the_weights(mdetr, served):
    (served.folder / pathlib.Path(mdetr).name).write_text("<html>Sign in</html>")
    with pytest.raises(UserError, match="no PyTorch checkpoint"):
        files.locate(mdetr)
    assert not any(storage.cache_dir("weights").glob("[!.]*"))


def test_a_default_model_comes_at_its_revision_and_then_needs_no_hub(served, warnings, monkeypatch):
    monkeypatch.setattr(hub_files, "_MIN_ANNOUNCED_BYTES", 0)
    (served.folder / (name := "FacebookAI/roberta-base")).mkdir(parents=True)
    (served.folder / name / "pytorch_model.bin").write_bytes(bytes(200_000))
    path = files.locate(name)
    assert path.parent.name == hub_files.REVISIONS[name] and f"{name} (0.2 MB)" in warnings()[0]
    assert all(f"/{path.parent.name}/" in url for url, _ in served.asked if "resolve" in url)
    served.asked.clear()
    assert files.locate(name) == path and not served.asked


def test_any_cached_model_needs_no_hub_and_a_broken_download_is_named(served, monkeypatch):
    (served.folder / "someone/model").mkdir(parents=True)
    (served.folder / "someone/model/config.json").write_text('{"model_type": "siglip"}')
    with pytest.raises(UserError, match="is a SigLIP 1"):
        Scorer("someone/model")
    served.asked.clear()
    assert model_configs.read("someone/model", "siglip") and not served.asked

    def broken(*_, **__):
        raise Exception("The peer closed the connection")  # As the hub's Xet client does.

    monkeypatch.setattr("huggingface_hub.hf_hub_download", broken)
    for load in (model_configs.read, text.download_tokenizer, files.locate):
        with pytest.raises(UserError, match="peer closed"):
            load("someone/other")


def test_every_hub_model_that_the_package_names_is_pinned():
    root = pathlib.Path(__file__).parents[2]
    code = "".join(
        p.read_text() for f in ("omnistvg_jax", "configs") for p in (root / f).rglob("*.py")
    )
    named = re.findall(
        r'"((?:google|facebook|FacebookAI|openai|microsoft|HuggingFaceTB)/[\w.-]+)"', code
    )
    assert set(named) == hub_files.REVISIONS.keys()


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
