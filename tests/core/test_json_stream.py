import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnistvg_jax import UserError
from omnistvg_jax.core import json_stream, storage
from omnistvg_jax.core.journal import Journal
from omnistvg_jax.formats import annotations
from tests import helpers

VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(
    st.dictionaries(st.text(), VALUES, max_size=5), st.sampled_from([None, 1]), st.integers(1, 9)
)
def test_it_reads_what_json_does_wherever_the_pieces_end(tmp_path_factory, content, indent, piece):
    path = tmp_path_factory.getbasetemp() / "members.json"
    path.write_text(f" {json.dumps(content, indent=indent, ensure_ascii=False)}\r\n", "utf-8-sig")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "_CHUNK_BYTES", piece)
        assert list(json_stream.members(path, "")) == list(content.items())


@pytest.mark.parametrize(
    "text", ["", "[]", '{"a": 1', '{"a": 1,}', '{"a": 1} x', "{1: 2}", '{"a" 1}']
)
def test_what_is_no_object_is_refused(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=r"not valid JSON|must hold one JSON object"):
        list(json_stream.members(tmp_path / "a.json", ""))


def test_annotations_are_never_all_held_as_python_numbers(tmp_path):
    boxes = np.random.default_rng(0).uniform(0, 999, (2, 300, 4)).round(2).tolist()
    path = tmp_path / "a.json"
    path.write_text(json.dumps({f"{n}\U0001f415": helpers.record(boxes) for n in range(300)}))
    tracemalloc.start()
    try:
        annotations.write_events(tmp_path / "b.json", annotations.read_annotations(path))
        assert tracemalloc.get_traced_memory()[1] < 3 * path.stat().st_size
    finally:
        tracemalloc.stop()


def test_tensorflows_files_can_be_read(tmp_path):
    class File:
        """Like `tf.io.gfile.GFile`, it has no `readinto`, and its `seek` returns nothing."""

        def __init__(self, file):
            self.read, self.tell, self._file = file.read, file.tell, file

        def seek(self, *place):
            self._file.seek(*place)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self._file.close()

    class Remote(type(tmp_path)):
        def open(self, mode):
            return File(super().open(mode))

    (path := tmp_path / "a.json").write_text('{"a": 1}')
    assert storage.read_json(Remote(path)) == {"a": 1}
    assert storage.sha256(Remote(path)) == storage.sha256(path)


def test_a_journals_damaged_line_counts_as_not_done(tmp_path):
    Journal(path := tmp_path / "journal").add("work", "0a0b")
    assert Journal(path).get("work") == "0a0b"
    path.write_bytes(path.read_bytes().replace(b'"0a0b"', b'"0a0c"'))
    assert Journal(path).get("work") is None
