import pathlib
import tarfile

import pytest


@pytest.fixture
def commit():
    """The release under test. A module about another release overrides this fixture."""
    return "892275e"


@pytest.fixture
def release(commit, tmp_path, monkeypatch):
    """A copy of what that release stored; test_release.py says what that is."""
    with tarfile.open(pathlib.Path(__file__).with_name(f"{commit}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "prepared"))
    return tmp_path
