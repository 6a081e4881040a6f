"""Whether a sentence is true of a video, with fake models that see plain colours.

A circle "glows" while it has a white spot, and "smokes" while it has a black one.
"""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

from omnistvg_jax import Grounder, Library, cli
from omnistvg_jax.media import mp4
from omnistvg_jax.models.zero_shot import spans
from omnistvg_jax.pipelines.synthetic import scenes
from omnistvg_jax.pretrained import scorer, verifier
from tests import painted

SPOTS = {"glowing": "white", "smoking": "black"}


def spots(image):
    return dict(zip(SPOTS, painted.tones(np.asarray(image))[:2] > 0.005, strict=True))


class Scorer(painted.Scorer):
    side = 64

    def identity(self):
        return "spots"

    def embed(self, image):
        return np.array([*spots(image).values(), 0, 1], "f")

    def embed_all(self, images):
        return map(self.embed, images)

    def logits(self, embeddings, text):
        return embeddings @ [*(4.0 * (verb[:4] in text) for verb in SPOTS), 0, 0]


class Verifier(painted.Verifier):
    """It cannot tell whether a circle hums, and sees no other action and no clothes."""

    def log_odds(self, image, questions):
        def odds(question, by_colour):
            if not (verbs := [w.strip("?") for w in question.split() if "ing" in w]):
                return by_colour
            return 0.0 if verbs[0] == "humming" else 4.0 if spots(image).get(verbs[0]) else -4.0

        return np.array(list(map(odds, questions, super().log_odds(image, questions))))


@pytest.fixture(autouse=True)
def fakes(monkeypatch):
    painted.install(monkeypatch)
    monkeypatch.setattr(scorer, "Scorer", Scorer)
    monkeypatch.setattr(verifier, "load", Verifier)


def draw(path, *circles):
    """Each circle is a letter for each second: g glows, s smokes, a space is gone."""
    frames = []
    for states in zip(*circles, strict=True):
        frame = Image.new("RGB", (320, 128), (150, 150, 150))
        for x, state in zip((50, 260), states, strict=False):
            if state != " ":
                ImageDraw.Draw(frame).ellipse(
                    (x - 40, 24, x + 40, 104), tuple(scenes.COLOURS["red"])
                )
            if spot := {"g": "white", "s": "black"}.get(state):
                ImageDraw.Draw(frame).ellipse((x - 14, 50, x + 14, 78), spot)
        frames += [np.asarray(frame)] * 4
    with path.open("wb") as file:
        mp4.write(file, frames, 4)
    return path


def ground(path, sentence, **options):
    return Grounder.load().ground(path, sentence, **options)


def seconds(result):
    spans = [(one.span.start_seconds, one.span.end_seconds) for one in result.occurrences]
    return [pytest.approx(span, abs=0.8) for span in sorted(spans)]


def middles(result):
    spans = [one.span for one in result.occurrences]
    return pytest.approx(sorted((s.start_seconds + s.end_seconds) / 2 for s in spans), abs=0.3)


@pytest.fixture
def story(tmp_path):
    return draw(tmp_path / "story.mp4", "..ggg....sss..")


@pytest.mark.parametrize(
    ("sentence", "span"),
    [
        ("a red circle glows", (2, 5)),
        ("a red circle glows and then smokes", (2, 12)),
        ("a red circle glows before smoking", (2, 5)),
        ("a red circle smokes after glowing", (9, 12)),
        ("a red circle that does not swim", (0, 14)),
        ("a red circle swims or smokes", (9, 12)),
        ("a red circle or a blue circle", (0, 14)),
    ],
)
def test_a_true_sentence_is_found(story, sentence, span):
    result = ground(story, sentence)
    assert seconds(result) == [span] and not result.occurrences[0].unsure
    assert len(result.objects) == 1


@pytest.mark.parametrize(
    ("sentence", "part"),
    [
        ("a red circle swims", "swims"),
        ("a red circle glows and swims", "swims"),
        ("a red circle that does not smoke", "not smoke"),
        ("a red circle smokes and then glows", "smokes then glows"),
        ("a red circle glows after smoking", "glows after smoking"),
        ("a red circle that is not red", "not red"),
        ("a red circle and a blue circle", "a blue circle"),
        ("a red circle rolls", "moving"),
        ("three red circles", "three red circles"),
    ],
)
def test_a_false_sentence_is_not_found_and_its_false_part_is_named(story, sentence, part):
    result = ground(story, sentence)
    assert result.span is None and f'Not found: "{part}"' in str(result)


def test_a_doubtful_answer_is_shown_as_unsure_unless_the_threshold_is_higher(story, tmp_path):
    [found] = (result := ground(story, "a red circle hums", start=1)).occurrences
    assert found.unsure == "hums" and 'unsure of "hums"' in str(result)
    result.save_json(tmp_path / "a.json")
    assert json.loads((tmp_path / "a.json").read_text())["story.mp4"]["unsure"] == "hums"
    assert ground(story, "a red circle hums", threshold=found.score + 0.05).span is None


def test_the_subject_is_always_given(story):
    result = ground(story, "a red circle swims", subject=True)
    assert len(result.objects) == 1 and result.occurrences[0].score < 0.1
    assert 'Not found: "swims"' in str(result) and "the most like it" in str(result)


def test_a_chance_does_not_depend_on_what_else_is_in_the_file(tmp_path):
    alone = ground(draw(tmp_path / "a.mp4", "...ggg..."), "a red circle glows")
    both = ground(path := draw(tmp_path / "b.mp4", "...ggg......gggggg..."), "a red circle glows")
    assert middles(both) == [4.5, 15]
    assert both.occurrences[1].score == pytest.approx(alone.occurrences[0].score, abs=0.02)
    assert middles(ground(path, "the first time a red circle glows")) == [4.5]
    assert middles(ground(path, "a red circle glows for the last time")) == [15]


def test_a_denied_action_gives_the_time_or_the_object_without_it(tmp_path):
    path = draw(tmp_path / "a.mp4", "ggggg.....")
    assert seconds(ground(path, "the red circle that is not glowing")) == [(5, 10)]
    for left, right in ("gggg", "...."), ("....", "gggg"):
        path = draw(tmp_path / f"{left}.mp4", left, right)
        for sentence, is_left in {
            "the red circle that is not glowing": left == "....",
            "the red circle that is glowing": left == "gggg",
            "red circles that are glowing": left == "gggg",
        }.items():
            [found] = ground(path, sentence).objects
            assert (found.boxes[0, 0] < 100) == is_left, sentence


def test_a_missed_detection_does_not_end_a_span_but_a_long_absence_does(tmp_path):
    assert seconds(ground(draw(tmp_path / "a.mp4", "...  ..."), "a red circle")) == [(0, 8)]
    path = draw(tmp_path / "b.mp4", "...     ...")
    assert seconds(ground(path, "a red circle")) == [(0, 3), (8, 11)]


def test_a_number_counts_the_objects_that_are_in_view_together(tmp_path):
    together, in_turn = draw(tmp_path / "a.mp4", "....", "...."), tmp_path / "b.mp4"
    assert len(ground(together, "two red circles").objects) == 2
    assert ground(draw(in_turn, "...   ", "   ..."), "two red circles").span is None


def two_circles(path, blue_x):
    image = Image.new("RGB", (640, 128), (150, 150, 150))
    for x, colour in (300, "red"), (blue_x, "blue"):
        ImageDraw.Draw(image).ellipse((x - 30, 34, x + 30, 94), tuple(scenes.COLOURS[colour]))
    image.save(path)
    return path


@pytest.mark.parametrize(
    ("link", "true_x", "false_x"),
    [("left of", 500, 100), ("right of", 100, 500), ("next to", 375, 600), ("on", 340, 375)],
)
def test_a_relation_is_checked_and_named_if_it_fails(tmp_path, link, true_x, false_x):
    sentence = f"a red circle {link} a blue circle"
    assert len(ground(two_circles(tmp_path / "a.png", true_x), sentence).objects) == 2
    result = ground(two_circles(tmp_path / "b.png", false_x), sentence)
    assert result.span is None and f'Not found: "{link} a blue circle"' in str(result)


def test_a_sentence_about_an_absence_is_refused(story):
    with pytest.raises(ValueError, match="Ask for the opposite"):
        ground(story, "nobody falls")


def test_a_search_lists_only_what_passes_its_check(story, capsys):
    draw(story.with_name("quiet.mp4"), "....")
    [hit] = Library(story.parent).search("a red circle glows")
    assert (hit.video, hit.unsure) == (story, "") and hit.score > 0.9
    assert (hit.start_seconds, hit.end_seconds) == pytest.approx((2, 5), abs=0.5)
    assert Library(story.parent).search("a red circle hums", 1)[0].unsure == "hums"
    assert cli.main(["search", str(story.parent), "a red circle swims"]) == 0
    assert "Nothing was found" in capsys.readouterr().out
    with pytest.raises(ValueError, match="Only English"):
        Library(story.parent).search("una persona se cae en la cocina")


def test_a_weak_event_is_found_far_from_a_strong_one():
    curve = np.zeros(400)
    curve[50:70], curve[300:320] = 12, 3
    strong, weak = spans.event_spans(curve, 2)
    assert 47 <= strong.start <= 50 and 70 <= strong.stop <= 73
    assert weak == range(strong.start + 250, strong.stop + 250)
