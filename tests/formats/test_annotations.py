import json

import hypothesis
import pytest
from hypothesis import strategies as st

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import annotations
from tests import strategies
from tests.helpers import record


@pytest.fixture
def read(tmp_path):
    def run(content):
        path = tmp_path / "a.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return annotations.read_annotations(path)

    return run


def test_frames_count_from_zero_and_exclude_the_end(read):
    annotation = read({"v": record(start=5)})["v"]
    assert (annotation.start, annotation.end) == (5, 9)
    assert (annotation.tubes[0].start, annotation.tubes[0].end) == (5, 9)


def test_what_is_written_reads_back(read, tmp_path):
    original = record(start=5, caption="Un café 猫")
    annotations.write_events(path := tmp_path / "out.json", read({"v": original}))
    written = json.loads(path.read_text())["v"]
    assert written == original | {"format_version": 1, "st_time": 0.5, "ed_time": 0.9}


def test_a_file_as_windows_tools_save_it(read):
    text = json.dumps({"v": record(st_frame=1.0, caption="é")}, indent=1, ensure_ascii=False)
    saved = read(text.replace("\n", "\r\n").encode("utf-8-sig"))["v"]
    assert annotations.to_record(saved) == annotations.to_record(
        read({"v": record(caption="é")})["v"]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{", "not valid JSON"),
        (b'{"v": 1, "v": 2}', "'v': The key is a duplicate"),
        ('{"é": 1}'.encode("latin-1"), "not UTF-8"),
        ([record()], "one JSON object"),
        ({"v": {}}, "video 'v': 'caption' is missing"),
        ({"v": record(st_frame=1.5)}, "'st_frame' must be a whole number"),
        ({"v": record(width=0)}, "'width' must be at least 1"),
        ({"v": record(format_version=2)}, "format version 2"),
        ({"v": record([[(0, 0, 1)]])}, "object 0: every box must be four finite numbers"),
        ({"v": record([[(0, 0, 1, float("nan"))]])}, "four finite numbers"),
        ({"v": record(bbox=[{"temp": [0, 3], "bbox": []}])}, "covers 3 frames but has 0 boxes"),
    ],
)
def test_faults_are_named(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


@hypothesis.given(strategies.annotations(), st.booleans())
def test_any_record_survives_writing_and_reading(tmp_path_factory, annotation, windows):
    annotations.write_events(path := tmp_path_factory.mktemp("a") / "a.json", {"é": annotation})
    if windows:
        text = json.dumps(json.loads(path.read_text(), parse_int=float), indent=1)
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    again = annotations.read_annotations(path)["é"]
    assert annotations.to_record(again) == annotations.to_record(annotation)


@hypothesis.given(st.sampled_from([*record(), "segment", "video"]), strategies.json_values)
def test_any_value_in_any_field_is_read_or_spoils_only_its_record(tmp_path_factory, name, value):
    path = tmp_path_factory.mktemp("a") / "a.json"
    path.write_text(json.dumps({"odd": record() | {name: value}, "good": record()}))
    records = annotations.read_records(path)
    assert "good" in records.annotations
    assert ("odd" in records.annotations) != ("odd" in records.faults)


def test_a_request_for_a_segment_still_needs_a_valid_frame_count():
    record = {"caption": "a dog", "segment": [2, 5]}
    assert annotations.parse_request("a.mp4", record | {"img_num": 3}).file_frames is None
    with pytest.raises(ValueError, match="'img_num' must be a number"):
        annotations.parse_request("a.mp4", record | {"img_num": "many"})
