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
        ("qvhighlights/highlight_train_release.jsonl", 7218),
        ("qvhighlights/highlight_val_release.jsonl", 1550),
        ("qvhighlights/highlight_test_release.jsonl", 1542),
        ("qvhighlights/highlight_test_with_gt.jsonl", 1542),
        ("charades_sta/charades_sta_train.txt", 12408),
        ("charades_sta/charades_sta_test.txt", 3720),
        ("charades_len/train_len_80.jsonl", 11633),
        ("charades_len/test_len_80.jsonl", 985),
        ("charades_mom/train_mom_80.jsonl", 6662),
        ("charades_mom/test_mom_80.jsonl", 1297),
        *(
            (f"charades_cd/charades_{split}{ending}", count)
            for split, count in {"train": 11071, "test_iid": 823, "test_ood": 3375}.items()
            for ending in (".json", "_momentdiff.jsonl")
        ),
        ("charades_cd/charades_val.json", 859),
    ],
)
def test_published_files_load_whole(shared, name, count):
    assert len(queries.read_queries(shared / f"data/annotations/{name}.gz")) == count


def test_tacos_times_become_seconds(shared):
    folder = shared / "data/annotations/tacos"
    splits = [queries.read_queries(folder / f"{name}.json.gz") for name in ("train", "val", "test")]
    assert [len({query.vid for query in split.values()}) for split in splits] == [75, 27, 25]
    assert splits[1]["s34-d28_0"].windows[0] == pytest.approx([201 / 29.4, 487 / 29.4])


def test_charades_moments_that_end_after_their_video_are_cut_and_counted(shared):
    found = queries.read_queries(shared / "data/annotations/charades_sta/charades_sta_test.txt.gz")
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
