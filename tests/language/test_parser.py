import pycrfsuite
import pytest

from omnistvg_jax.language import parser, tagger, train_tagger


@pytest.mark.parametrize(
    ("sentence", "said"),
    [
        ("the man on the left", 'subject "the man" (left)'),
        ("the second dog from the right", 'subject "the second dog" (number 2 from the right)'),
        ("the dog next to the bench", 'subject "the dog" near "the bench"'),
        ("a cat to the left of a box", 'subject "a cat" left of "a box"'),
        ("the one standing still", 'subject "the one" (still); action "standing"'),
        ("the car that turns", 'subject "the car" (turning)'),
        ("the ball that is not moving", 'subject "the ball" (still)'),
        ("a man walks on the left", 'subject "a man" (left, moving)'),
        ("a man walks to the left", 'subject "a man" (moving, heading left)'),
        ("the woman in a red jacket", 'subject "the woman" (a red jacket)'),
        ("a dog jumps", 'subject "a dog" (moving); action "jumps"'),
        ("a man without a hat", 'subject "a man"; not used: "without a hat"'),
    ],
)
def test_the_line_says_how_a_sentence_was_read(sentence, said):
    assert str(parser.parse_sentence(sentence)) == f"Read as: {said}."


@pytest.mark.parametrize(
    "said", ["in a red jacket", "with blond hair", "who waves", "on the grass", "who is tall"]
)
def test_whatever_follows_a_phrase_tells_it_from_its_like(said):
    assert parser.parse_sentence(f"the woman {said}").mentions[0].is_qualified
    assert not any(
        mention.is_qualified for mention in parser.parse_sentence("a woman and a dog.").mentions
    )


def test_by_its_nouns_alone_the_rest_is_named_as_unused():
    said = str(parser.parse_sentence("the black dog runs on the left", nouns_only=True))
    assert said == 'Read as: subject "the black dog"; not used: "runs on the left".'


def test_a_subject_needs_no_noun():
    assert not parser.parse_sentence("second from right").mentions
    [subject] = parser.parse_sentence("second from right", subject=True).mentions
    assert (subject.places, subject.ordinal) == (("right",), 2)


def test_a_tagger_that_is_taught_a_few_captions_tags_another(tmp_path):
    labels = "DETERMINER HEAD PREPOSITION DETERMINER MODIFIER HEAD verb adverb"
    captions = [f"a {noun} in a red coat runs fast" for noun in ("man", "girl", "boy")] * 9
    labelled = [list(zip(c.split(), labels.split(), strict=True)) for c in captions]
    train_tagger.train(labelled, path := tmp_path / "tagger")
    (taught := pycrfsuite.Tagger()).open(str(path))
    assert taught.tag(tagger.features(["a", "dog", "runs"])) == ["DETERMINER", "HEAD", "verb"]
