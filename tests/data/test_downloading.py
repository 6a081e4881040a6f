import io
import json
import pathlib
import shutil
import tarfile
import types
import zipfile

import pytest

from omnistvg_jax import cli
from omnistvg_jax.pipelines import hub_data
from omnistvg_jax.pipelines import sources as data_sources
from tests import helpers, sources


@pytest.fixture
def prepare(served, tmp_path, monkeypatch, capsys):
    """Runs `prepare` in an empty folder, and returns its status and its messages."""
    monkeypatch.chdir(tmp_path)

    def run(source="BOSTVG", decode=False):
        flags = helpers.flags(**helpers.LEAN, data__source=source, data__prepared_dir="prepared")
        with monkeypatch.context() as patch:
            if not decode:  # Most tests are only about the downloaded files.
                patch.setattr(data_sources, "open_split", lambda *_: None)
                patch.setattr(data_sources, "open_with_all_frames", lambda *_: None)
            return cli.main(["prepare", "--config=omnitube:demo", *flags]), capsys.readouterr().err

    return run


def files_of(folder):
    paths = (path for path in pathlib.Path(folder).rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def in_pieces(files):
    whole = zipped(files)
    size = len(whole) // 11 + 1
    return {f"all.zip.{n + 1}": whole[n * size : (n + 1) * size] for n in range(11)}


def with_a_subset_and_forks(files):
    subset = dict(list(json.loads(files["annos/test.json"]).items())[:2])
    forks = {f"__MACOSX/videos/._{name[7:]}": b"fork" for name in files if "videos" in name}
    return {
        "a.zip": zipped(files | forks),
        "test_low.json": json.dumps(subset).encode(),
        "x.json": b"{}",
    }


LAYOUTS = {
    "loose": lambda files: files,
    "one archive": lambda files: {"OmniSTVG.ZIP": zipped({f"a/{n}": x for n, x in files.items()})},
    "nested": lambda files: {"data/all.zip": zipped({"inner.tar.gz": tarred(files)})},
    "in pieces": in_pieces,
    "with a subset and forks": with_a_subset_and_forks,
}


def lay_out(served, files):
    for name, content in files.items():
        (path := served.folder / "dataset" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_becomes_annos_and_videos(prepare, served, shapes, layout):
    lay_out(served, LAYOUTS[layout](files_of(shapes)))
    status, message = prepare(decode=layout == "one archive")
    assert status == 0 and files_of("BOSTVG") == files_of(shapes), message
    assert (
        message.startswith("Downloading Jelly3000/OmniSTVG (")
        and "MB; licence: cc-by-nc-4.0" in message
    )
    assert str(pathlib.Path("BOSTVG").absolute()) in message.splitlines()[0]
    served.asked.clear()
    assert prepare()[0] == 0 and not served.asked


def test_unnamed_annotations_are_told_apart_by_size_or_not_at_all(prepare, served, shapes):
    files = files_of(shapes)
    files |= {"a.txt": files.pop("annos/test.json"), "b.txt": files.pop("annos/train.json")}
    lay_out(served, files)
    status, message = prepare()
    assert status == 1 and "a.txt (8 videos), b.txt (8 videos)" in message and "by hand" in message
    shutil.rmtree("BOSTVG")
    helpers.edit_json(served.folder / "dataset/a.txt", dict.popitem)
    assert prepare()[0] == 0 and files_of("BOSTVG")["annos/train.json"] == files["b.txt"]


def test_a_broken_download_goes_on(prepare, served, shapes):
    total = sum(map(len, files_of(sources.publish(shapes, served.folder)).values()))
    served.chunk, served.goes_on = 512, lambda name, offset: offset < 2048
    status, message = prepare()
    assert status == 1 and "Cannot download" in message and not files_of("BOSTVG/annos")
    served.sent, served.goes_on = 0, lambda *_: True
    assert prepare()[0] == 0 and files_of("BOSTVG") == files_of(shapes)
    assert served.sent <= total - 2000


@pytest.mark.parametrize("renames", [1, 3, 9, 20, 21])
def test_unpacking_and_arranging_go_on_after_a_stop(prepare, served, shapes, monkeypatch, renames):
    sources.publish(shapes, served.folder)
    rename, left = pathlib.Path.rename, iter(range(renames))

    def stopping(path, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(pathlib.Path, "rename", stopping)
        assert prepare()[0] == 130
    served.sent = 0
    assert prepare()[0] == 0 and files_of("BOSTVG") == files_of(shapes) and served.sent <= 2
    assert not pathlib.Path("BOSTVG", hub_data.STAGING).exists()


def test_a_file_that_differs_from_its_checksum_is_not_kept(prepare, served, shapes):
    path = sources.publish(shapes, served.folder) / "part0.zip"
    served.goes_on = lambda *_: path.open("r+b", buffering=0).write(b"XX")  # After the listing.
    status, message = prepare()
    assert status == 1 and "checksum" in message and not any(pathlib.Path().rglob("*part0.zip"))


def test_no_member_or_key_reaches_outside_the_folder(prepare, served, shapes, tmp_path):
    files = files_of(shapes)
    records = json.loads(files["annos/train.json"])
    records["../../out.mp4"] = next(iter(records.values()))
    files |= {"annos/train.json": json.dumps(records).encode(), "../" * 4 + "out.mp4": b"x"}
    lay_out(served, {"a.zip": zipped(files)})
    assert prepare()[0] == 0 and not any(tmp_path.rglob("out.mp4"))


def test_a_gated_source_and_a_small_disk_are_refused_at_once(prepare, served, shapes, monkeypatch):
    sources.publish(shapes, served.folder)
    served.gated = True
    status, message = prepare()
    assert status == 1 and message.count("error:") == 1 and "hf auth login" in message
    served.gated = False
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
    status, message = prepare()
    assert status == 1 and "are free" in message and served.sent <= 1


def test_neither_another_name_nor_a_folder_with_files_starts_a_download(prepare, served):
    pathlib.Path("BOSTVG/mine").mkdir(parents=True)
    assert prepare()[0] == prepare("BOSTVg2")[0] == 1 and not served.asked
