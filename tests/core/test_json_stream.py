import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnistvg_jax import UserError
from omnistvg_jax.core import json_stream, storage
from omnistvg_jax.formats import annotations
from tests import helpers, strategies


@given(
    st.dictionaries(st.text(), strategies.json_values, max_size=5),
    st.sampled_from([None, 1]),
    st.integers(1, 9),
)
def test_it_reads_what_json_does_wherever_the_chunks_end(tmp_path_factory, content, indent, chunk):
    path = tmp_path_factory.getbasetemp() / "members.json"
    path.write_text(f" {json.dumps(content, indent=indent, ensure_ascii=False)}\r\n", "utf-8-sig")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "_CHUNK_BYTES", chunk)
        members = list(json_stream.members(path, ""))
    assert json.dumps(members) == json.dumps(list(content.items()))  # NaN is not equal to itself.


@pytest.mark.parametrize(
    "text", ["", "[]", '{"a": 1', '{"a": 1,}', '{"a": 1} x', "{1: 2}", '{"a" 1}']
)
def test_what_is_no_object_is_refused(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=r"not valid JSON|must hold one JSON object"):
        list(json_stream.members(tmp_path / "a.json", ""))


def test_annotations_are_never_all_held_as_python_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_CHUNK_BYTES", 2**14)
    boxes = np.random.default_rng(0).uniform(0, 999, (2, 150, 4)).round(2).tolist()
    path = tmp_path / "a.json"
    path.write_text(json.dumps({f"{n}\U0001f415": helpers.record(boxes) for n in range(60)}))
    tracemalloc.start()
    try:
        annotations.write_events(tmp_path / "b.json", annotations.read_annotations(path))
        assert tracemalloc.get_traced_memory()[1] < 3 * path.stat().st_size
    finally:
        tracemalloc.stop()
