from hypothesis import given
from hypothesis import strategies as st

from omnistvg_jax.pipelines import holdout
from omnistvg_jax.pipelines.records import RecordSummary
from omnistvg_jax.pipelines.splits import Split


def split_of(videos, **fields):
    """Returns a split with two sentences about each video."""
    summaries = [
        RecordSummary(key=f"{video} {n}", row=0, video=f"{video}.mp4", caption="", length=1)
        for video in videos
        for n in range(2)
    ]
    return Split("train", None, None, [], summaries, {}, {}, [], **fields)


def train_and_val(videos, fraction=0.2, seen=None):
    splits = holdout.split_train_val(split_of(videos), fraction, seen or holdout.SeenVideos())
    return [{summary.video for summary in splits[name].summaries} for name in ("train", "val")]


@given(st.sets(st.integers(0, 99), min_size=1), st.sets(st.integers(0, 999)))
def test_more_videos_never_move_a_trained_one_into_validation(first, more):
    (trained, held), (train, val) = train_and_val(first), train_and_val(first | more)
    assert trained <= train and held and not train & val


def test_a_videos_split_depends_only_on_its_name_and_the_fraction_is_kept():
    _, val = train_and_val(range(2000))
    assert 360 < len(val) < 440
    assert train_and_val(range(0, 2000, 7))[1] == val & {f"{n}.mp4" for n in range(0, 2000, 7)}


def test_videos_that_a_run_has_seen_stay_in_their_split():
    old = holdout.split_train_val_by_count(split_of(range(40)), 0.5)
    seen = holdout.SeenVideos(
        *(holdout.VideoSet(holdout.video_identities(s)) for s in old.values())
    )
    for now, then in zip(train_and_val(range(80), 0.1, seen), old.values(), strict=True):
        assert {summary.video for summary in then.summaries} <= now


def test_another_data_sets_video_of_the_same_name_is_not_a_trained_one():
    trained = split_of([1, 2], video_digests={"1.mp4": "a", "2.mp4": "b"})
    seen = holdout.SeenVideos(holdout.VideoSet(holdout.video_identities(trained)))
    other = split_of([1, 2, 3], video_digests={"1.mp4": "c", "3.mp4": "a"})
    assert holdout.drop_trained_videos(other, seen)[1] == ["2 0", "2 1", "3 0", "3 1"]
