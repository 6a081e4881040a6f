import pytest

from tests import footage
from tests.footage import moving, still


@pytest.fixture(autouse=True)
def fakes(monkeypatch):
    footage.install(monkeypatch)


@pytest.fixture
def folder(tmp_path):
    """A red square moves from 40 to 44 s and from 74 to 77 s of one video, and in no other."""
    night = still(40) + moving(4, "red") + still(30) + moving(3, "red") + still(20)
    footage.write(tmp_path / "videos/room 1/night.mp4", night)
    footage.write(tmp_path / "videos/=day<b>.mp4", moving(4, "blue"))
    (tmp_path / "videos/broken.mp4").write_text("no video")
    return tmp_path / "videos"
