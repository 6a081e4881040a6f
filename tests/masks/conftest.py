import pytest

from tests import painted


@pytest.fixture
def segmenter(monkeypatch):
    """The fake that stands for SAM 2.1, whatever its name."""
    return painted.install_segmenter(monkeypatch)
