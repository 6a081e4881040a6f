import json
import shutil

import pytest


@pytest.fixture
def source(shapes, tmp_path):
    """A copy of the first two videos of each split of `shapes`, which the test may change."""
    for name in ("annos", "videos"):
        (tmp_path / "data" / name).mkdir(parents=True)
    for path in shapes.glob("annos/*.json"):
        records = dict(list(json.loads(path.read_text()).items())[:2])
        (tmp_path / "data/annos" / path.name).write_text(json.dumps(records))
        for name in records:
            shutil.copy2(shapes / "videos" / name, tmp_path / "data/videos")
    return tmp_path / "data"
