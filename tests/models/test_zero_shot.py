"""The zero-shot engine: its logic with fake models, and its accuracy with the real ones."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools.coco import COCO

from omnistvg_jax import Grounder, Library, cli, settings, tasks
from omnistvg_jax.app import example
from omnistvg_jax.formats import annotations
from omnistvg_jax.formats.grounding import Annotation, Tube
from omnistvg_jax.media import mp4
from omnistvg_jax.media.video import Video
from omnistvg_jax.metrics import tubes
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.open.candidates import Candidates
from omnistvg_jax.models.zero_shot import fit_weights, tracking, weights
from omnistvg_jax.ops import boxes, linking
from omnistvg_jax.pretrained import scorer
from omnistvg_jax.pretrained.detector import Detector
from tests import helpers, painted


@pytest.fixture(scope="module")
def grounder(owlvit, siglip):
    return Grounder.load(detector=owlvit, scorer=siglip, fps=1)


@pytest.fixture
def fake_grounder(monkeypatch):
    painted.install(monkeypatch)
    return Grounder.load(fps=1)


def tracker_input(paths):
    """Yields frames of identical objects at these x positions, which are NaN while hidden."""
    for sample, xs in enumerate(np.transpose(paths)):
        [patches] = np.nonzero(~np.isnan(xs))
        patches = patches[xs[patches].argsort()]
        cxcywh = np.reshape([[x, 0.5, 0.1, 0.2] for x in xs[patches]], (-1, 4))
        ones = np.ones((len(patches), 1))
        timesteps, scores = np.full(len(patches), sample), np.full(len(patches), 2.0)
        yield sample / 2, tracking.Detections(timesteps, patches, cxcywh, scores, ones), ones


def test_identities_survive_a_crossing_and_an_occlusion():
    rightward, leftward = np.linspace(0.1, 0.9, 10), np.linspace(0.9, 0.1, 10)
    leftward[4:6] = np.nan
    first, second = tracking.link_detections(tracker_input([rightward, leftward]))
    np.testing.assert_allclose(first.boxes_cxcywh[:, 0], rightward)
    assert second.ids() == [(sample, 1) for sample in (0, 1, 2, 3, 6, 7, 8, 9)]


def test_a_counted_object_is_one_track_however_long_it_was_lost():
    path = np.full(20, 0.3)
    path[5:15] = np.nan
    tracks = tracking.link_detections(tracker_input([path]))
    assert len(tracks) == 2
    [merged] = tracking.merge_tracks(tracks, 2)
    assert merged.timesteps.tolist() == [*range(5), *range(15, 20)]


def test_an_object_that_arrives_late_is_found_and_one_that_never_does_is_not(
    grounder, tmp_path, monkeypatch
):
    frames = [Image.new("RGB", (320, 240), "white") for _ in range(40)]
    for number, frame in enumerate(frames[22:]):
        ImageDraw.Draw(frame).ellipse((40 + 4 * number, 60, 160 + 4 * number, 180), "red")
    with (path := tmp_path / "late arrival.MP4").open("wb") as file:
        mp4.write(file, map(np.asarray, frames), 10)
    result = grounder.ground(path, "[a red circle] moves")
    [found] = result.objects
    assert (result.span.start_seconds, result.span.end_seconds) == pytest.approx((2.2, 4))
    assert boxes.iou(found.boxes[8], np.array([72, 60, 192, 180])) > 0.85
    assert result.sentence == "a red circle moves" and "not OmniTube" in str(result)

    monkeypatch.setattr(Detector, "detect", None)  # The features are reused.
    result = grounder.ground(path, "A giraffe walks")
    assert result.span is None and 'Not found: "A giraffe"' in str(result)
    result.save_json(tmp_path / "none.json")
    result.save_video(tmp_path / "none.mp4")
    assert json.loads((tmp_path / "none.json").read_text())[path.name]["bbox"] == []
    assert Video.open(tmp_path / "none.mp4").num_frames == 40


def draw(path, scenes, backgrounds=None):
    """Each scene is a list of (shape, colour, x, y). Ten are shown a second."""
    frames = []
    for number, scene in enumerate(scenes):
        frame = Image.new("RGB", (640, 360), backgrounds[number] if backgrounds else "white")
        for shape, colour, x, y in scene:
            getattr(ImageDraw.Draw(frame), shape)((x - 45, y - 45, x + 45, y + 45), colour)
        frames.append(np.asarray(frame))
    with path.open("wb") as file:
        mp4.write(file, frames, 10)
    return path


def circle(x, y=180, colour="red"):
    return "ellipse", colour, x, y


def centre(found, frame=0):
    return pytest.approx(found.boxes[frame].reshape(2, 2).mean(0).tolist(), abs=20)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    scenes = [[circle(320, 90), circle(80 + 12 * n, 270)] for n in range(40)]
    return draw(tmp_path_factory.mktemp("twins") / "a.mp4", scenes)


def test_a_moving_and_a_still_twin_are_told_apart(grounder, twins):
    for sentence, place in {
        "the red circle that moves": [320, 270],
        "the red circle that stays still": [320, 90],
    }.items():
        for subject in (False, True):
            [found] = grounder.ground(twins, sentence, subject=subject).objects
            assert centre(found, 20 - found.span.start_frame) == place, sentence


def test_stored_candidates_decode_to_the_engines_answer(fake_grounder, twins):
    check_stored_candidates(fake_grounder, twins)


def test_stored_candidates_of_the_real_models_are_small(grounder, twins):
    check_stored_candidates(grounder, twins)


def check_stored_candidates(grounder, twins):
    sentence, engine = "a red circle rolls past a red circle", grounder._runner.engine
    model = tasks.for_config(settings.load("omnitube:open")).model
    model.preprocessor.engine = engine
    video = engine.encode_video(Video.open(twins), 2)
    for options in DecodeOptions(), DecodeOptions(subject=True):
        stored = model.preprocessor.build_query(video, sentence, options).to_bytes()
        ours = model.decode(Candidates.from_bytes(stored), [], options)
        expected = engine.predict(video, sentence, options)
        assert len(ours.tubes) == 2 - options.subject
        assert len(stored) < 30_000 * len(video.frame_ids)
        assert (ours.start, ours.end) == (expected.start, expected.end)
        for actual, tube in zip(ours.tubes, expected.tubes, strict=True):
            assert (actual.score, actual.position_id) == (tube.score, tube.position_id)
            if engine._verifier:
                np.testing.assert_allclose(actual.boxes_xyxy, tube.boxes_xyxy, atol=0.011)
                continue
            # Without a verifier, the boxes in the frames of a close look are not stored.
            frames = video.frame_ids[tube.boxes_at(video.frame_ids).any(1)]
            between = linking.interpolate(frames, tube.boxes_at(frames), tube.start, tube.end)
            np.testing.assert_allclose(actual.boxes_xyxy, between, atol=0.011)


@pytest.fixture(scope="module")
def row(tmp_path_factory):
    scene = [*(circle(x, 260) for x in (70, 230, 400, 570)), ("rectangle", "blue", 230, 130)]
    return draw(tmp_path_factory.mktemp("row") / "a.mp4", [scene] * 10)


@pytest.mark.parametrize(
    ("sentence", "x"),
    [
        ("the circle on the left", 70),
        ("the rightmost circle", 570),
        ("the second circle from the right", 400),
        ("the circle next to the blue square", 230),
    ],
)
@pytest.mark.parametrize("subject", [False, True])
def test_one_of_a_row_is_chosen_by_its_place(grounder, row, sentence, x, subject):
    found = grounder.ground(row, sentence, subject=subject).objects
    assert centre(found[0]) == [x, 260]
    assert len(found) == (2 if "square" in sentence and not subject else 1)


def test_what_is_not_there_is_named(grounder, row):
    result = grounder.ground(row, "a blue square and a giraffe")
    assert result.span is None
    assert 'Not found: "a giraffe"' in str(result) and "Read as: " in str(result)
    unverified = Grounder.load(fps=1, verifier="none").ground(row, "a blue square and a giraffe")
    assert [found.phrase for found in unverified.objects] == ["a blue square"]
    assert 'Not found: "a giraffe"' in str(unverified)
    assert grounder.ground(row, "a blue square", threshold=1).span is None
    assert len(grounder.ground(row, "a giraffe", threshold=0).objects) == 1
    [forced] = grounder.ground(row, "a giraffe", subject=True).objects
    assert forced.score < 0.2


@pytest.fixture(scope="module")
def twice(tmp_path_factory):
    """It moves from 1.5 to 3.5 s, and from 6.5 to 9.5 s."""
    xs = np.interp(np.arange(110), [15, 35, 65, 95], [80, 280, 280, 580])
    return draw(tmp_path_factory.mktemp("twice") / "twice.mp4", [[circle(x)] for x in xs])


def test_an_action_that_happens_twice_has_two_occurrences(fake_grounder, twice):
    result = fake_grounder.ground(twice, "a red circle moves")
    spans = [(one.span.start_seconds, one.span.end_seconds) for one in result.occurrences]
    np.testing.assert_allclose(spans, [(6.5, 9.5), (1.5, 3.5)], atol=0.7)
    best, other = result.occurrences
    assert (result.span, result.objects) == (best.span, best.objects) and best.score > other.score
    assert centre(other.objects[0], 25 - other.span.start_frame) == [180, 180]
    assert fake_grounder.ground(twice, "a red circle").span.end_frame == 110


def test_a_short_pause_parts_two_longer_movements(grounder, tmp_path, monkeypatch):
    monkeypatch.setattr(grounder._runner.engine, "_fps", 2)
    result = grounder.ground(example.draw(tmp_path / "a.mp4"), example.SENTENCE)
    spans = sorted((one.span.start_seconds, one.span.end_seconds) for one in result.occurrences)
    np.testing.assert_allclose(spans, [(0.5, 2.5), (4.5, 7.5)], atol=0.55)


def test_a_file_of_queries_gets_moments_that_can_be_scored(fake_grounder, twice, tmp_path, capsys):
    about = {"vid": "twice", "duration": 11, "relevant_windows": [[6.5, 9.5]]}
    queries = [
        about | {"qid": 7, "query": "a red circle moves"},
        about | {"qid": "b", "query": "a cow"},
    ]
    helpers.write_lines(asked := tmp_path / "a.jsonl", queries)
    command = ["ground", f"--annotations={asked}", f"--videos={twice.parent}", "--fps=1"]
    assert cli.main([*command, f"--json={tmp_path / 'b.json'}"]) == 1
    assert "ending in .jsonl" in capsys.readouterr().err
    assert cli.main([*command, f"--json={(output := tmp_path / 'b.jsonl')}"]) == 0
    assert "nothing was found in 1" in capsys.readouterr().out
    assert [len(line["pred_relevant_windows"]) for line in helpers.read_lines(output)] == [2, 0]
    assert cli.main(["score", str(asked), str(output), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["MR-full-R1@0.5"] == 50


def test_a_search_grounds_its_hits_and_nothing_else(grounder, tmp_path, monkeypatch, capsys):
    engine, detected = grounder._runner.engine, []
    monkeypatch.setattr(Library, "_scorer", engine._scorer)
    monkeypatch.setattr(Library, "_engine", engine)

    def detect(self, frames, real=Detector.detect):
        detected.extend(frames := list(frames))
        return real(self, frames)

    monkeypatch.setattr(Detector, "detect", detect)
    (folder := tmp_path / "videos").mkdir()
    draw(folder / "a.mp4", [[circle(320, colour="green")]] * 20)
    draw(folder / "b.mp4", [[]] * 30 + [[("rectangle", "blue", 200, 100)]] * 20 + [[]] * 10)
    flags = "--top=1", "--json", f"--coco={tmp_path / 'set'}", f"--csv={tmp_path / 'a.csv'}"
    assert cli.main(["search", str(folder), "a blue square", *flags]) == 0
    [hit] = json.loads(capsys.readouterr().out)
    # The check looks at the four frames around the best one, and the tubes at the hit's two.
    assert hit["video"] == str(folder / "b.mp4") and len(detected) == 4 + 2
    assert (hit["start_seconds"], hit["end_seconds"]) == pytest.approx((3, 5))
    [found] = hit["objects"]
    assert found["start_frame"] == 30 and found["boxes"][0] == pytest.approx(
        [155, 55, 245, 145], abs=8
    )
    assert [image["frame"] for image in COCO(tmp_path / "set/annotations.json").imgs.values()] == [
        35,
        45,
    ]
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 21


def test_a_tube_ends_at_a_cut(fake_grounder, tmp_path):
    path = draw(tmp_path / "a.mp4", [[circle(320)]] * 40, ["white"] * 23 + ["black"] * 17)
    found = [one.objects[0].span for one in fake_grounder.ground(path, "a red circle").occurrences]
    assert sorted((span.start_frame, span.end_frame) for span in found) == [(0, 23), (23, 40)]


def test_without_the_second_model_it_stops_unless_nouns_are_asked_for(owlvit, row, monkeypatch):
    monkeypatch.setattr(scorer, "DEFAULT", str(row.parent))
    with pytest.raises(ValueError, match=r"(?s)Cannot load.*--nouns-only"):
        Grounder.load(detector=owlvit)
    grounder = Grounder.load(detector=owlvit, nouns_only=True)
    result = grounder.ground(row, "a blue square on the right")
    assert centre(result.objects[0]) == [230, 130] and 'not used: "on the right"' in str(result)


def test_refitting_learns_what_its_sentences_mean(grounder, row, tmp_path):
    def record(caption, x, y):
        tube = Tube(0, 0, np.tile([x - 45, y - 45, x + 45, y + 45], (10, 1)))
        return Annotation(caption, 640, 360, end=10, tubes=(tube,), video=row.name)

    # Here "left" means right.
    records = {"a": record("the left circle", 570, 260), "b": record("the square", 230, 130)}
    assert fit_weights.refit(grounder._runner.engine, records, row.parent, tmp_path / "a") == 2
    tables = json.loads((tmp_path / "a").read_text())["weights"]
    assert tables["shortlist"]["left"] < 0 < weights.tables()["shortlist"]["left"]
    assert {k: set(v) for k, v in tables.items()} == {
        k: set(v) for k, v in weights.tables().items()
    }


def test_someone_small_and_blurred_is_found(grounder, shared):
    result = grounder.ground(shared / "data/real_tubes/videos/rollerblade.mp4", "a man")
    assert 36 <= result.span.start_frame < result.span.end_frame <= 71


def test_two_animals_among_four_in_real_video(grounder, shared, tmp_path):
    key, folder = "grid-train-2b.mp4", shared / "data/real_tubes"
    truth = annotations.read_annotations(folder / "annos/train.json")[key]
    grounder.ground(folder / "videos" / key, truth.caption).save_json(path := tmp_path / "a.json")
    assert (
        tubes.score({key: truth}, annotations.read_predictions(path), "strict")["all"]["m_vIoU"]
        > 70
    )
