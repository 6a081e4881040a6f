import numpy as np

from omnistvg_jax.ops import tracking


def frames(paths):
    """Objects that look alike, at these x in each frame; NaN where one is hidden."""
    for sample, xs in enumerate(np.transpose(paths)):
        xs = np.sort(xs[~np.isnan(xs)])
        found = np.reshape([[x, 0.5, 0.1, 0.2] for x in xs], (-1, 4))
        ones = np.ones((len(xs), 1))
        yield tracking.Detections(sample / 2, found, np.full(len(xs), 2.0), ones, ones)


def test_identities_survive_a_crossing_and_an_occlusion():
    rightward, leftward = np.linspace(0.1, 0.9, 10), np.linspace(0.9, 0.1, 10)
    leftward[4:6] = np.nan
    first, second = tracking.link_detections(frames([rightward, leftward]))
    np.testing.assert_allclose(np.array(first.boxes_cxcywh)[:, 0], rightward)
    assert second.samples == [0, 1, 2, 3, 6, 7, 8, 9]


def test_a_counted_object_is_one_track_however_long_it_was_lost():
    path = np.full(20, 0.3)
    path[5:15] = np.nan
    tracks = tracking.link_detections(frames([path]))
    assert len(tracks) == 2
    [joined] = tracking.merge_tracks(tracks, 2)
    assert joined.samples == [*range(5), *range(15, 20)]
