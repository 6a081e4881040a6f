import json

import hypothesis
import pytest
from hypothesis import strategies as st

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import queries
from tests import helpers, strategies

RECORD = {"qid": 1, "query": "a", "vid": "v", "duration": 150, "relevant_windows": [[0, 2]]}


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("qvhighlights/highlight_val_release.jsonl", 1550),
        ("qvhighlights/highlight_test_release.jsonl", 1542),  # It has no labels.
        ("charades_len/test_len_80.jsonl", 985),
        ("charades_mom/test_mom_80.jsonl", 1297),
        ("charades_cd/charades_test_iid.json", 823),
        ("charades_cd/charades_test_iid_momentdiff.jsonl", 823),
    ],
)
def test_published_files_load_whole(shared, name, count):
    assert len(queries.read_queries(shared / f"data/annotations/{name}.gz")) == count


def test_tacos_times_become_seconds(shared):
    found = queries.read_queries(shared / "data/annotations/tacos/val.json.gz")
    assert len({query.vid for query in found.values()}) == 27
    assert found["s34-d28_0"].windows[0] == pytest.approx([201 / 29.4, 487 / 29.4])


def test_charades_moments_that_end_after_their_video_are_cut_and_counted(shared):
    found = queries.read_queries(shared / "data/annotations/charades_sta/charades_sta_test.txt.gz")
    assert len(found) == 3720
    assert all(query.windows[0, 1] <= query.duration for query in found.values())
    assert (
        sum(query.exceeds_duration for query in found.values()) == 562
    )  # By charades.json's durations.
    parts = map(queries.read_queries, shared.glob("data/charades_clip/*.jsonl"))
    assert sum(query.exceeds_duration for part in parts for query in part.values()) == 551


@hypothesis.given(st.text(max_size=30), strategies.windows, st.sampled_from(["\n", "\r\n\r\n"]))
def test_any_query_is_read_as_it_was_saved(tmp_path_factory, sentence, windows, newline):
    record = RECORD | {"qid": 7.0, "query": sentence, "relevant_windows": windows}
    text = newline.join(json.dumps(one, ensure_ascii=False) for one in (RECORD, record))
    (path := tmp_path_factory.mktemp("q") / "a.JSONL").write_bytes(text.encode("utf-8-sig"))
    query = queries.read_queries(path)["7"]
    assert (query.sentence, query.windows.tolist()) == (sentence, windows)


@hypothesis.given(st.sampled_from([*RECORD, "saliency_scores"]), strategies.json_values)
def test_any_value_in_any_field_is_read_or_spoils_only_its_line(tmp_path_factory, name, value):
    records = [RECORD | {"qid": "good"}, RECORD | {name: value}]
    found, faults = queries.read_records(
        helpers.write_lines(tmp_path_factory.mktemp("q") / "a.jsonl", records)
    )
    assert "good" in found and len(found) + len(faults) == 2


def test_a_repeated_qid_is_refused_with_its_line(tmp_path):
    with pytest.raises(UserError, match="line 2: the qid 1 is a duplicate"):
        queries.read_queries(helpers.write_lines(tmp_path / "a.jsonl", [RECORD, RECORD]))


def test_the_len_and_mom_files_are_numbered_by_line(tmp_path):
    path = helpers.write_lines(tmp_path / "train_len_80.jsonl", [RECORD, RECORD])
    assert list(queries.read_queries(path)) == ["0", "1"]
