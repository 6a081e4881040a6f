import pathlib
import tarfile

import pytest


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A copy of what release 892275e stored; test_release.py says what that is."""
    with tarfile.open(pathlib.Path(__file__).with_name("892275e.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "prepared"))
    return tmp_path
