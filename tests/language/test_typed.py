"""Sentences as people type them, rather than as captions are written."""

import hypothesis
import pytest
from hypothesis import strategies as st

from omnistvg_jax import find_phrases
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.language.parser import parse_sentence
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.zero_shot.engine import check_mentions
from omnistvg_jax.models.zero_shot.timeline import missing_object_notes


@pytest.mark.parametrize(
    ("sentence", "queries", "actions"),
    [
        ("did anyone fall?", {"person": 1}, "fall"),
        ("does the kid wave?", {"kid": 1}, "wave"),
        ("did a car crash into the wall", {"car": 1, "wall": 1}, "crash"),
        ("where is the dog?", {"dog": 1}, ""),
        ("who is at the door", {"person": 1, "door": 1}, ""),
        ("find me the moment where a man falls", {"man": 1}, "falls"),
        ("I'm looking for a red van", {"red van": 1}, ""),
        ("fall", {"person": 1}, "fall"),
        ("lie on the floor", {"person": 1}, "lie"),
        ("she opens the door", {"person": 1, "door": 1}, "opens"),
        ("train", {"train": 1}, ""),
        ("can of soda", {"can": 1, "soda": 1}, ""),
        ("head on the left", {"head": 1}, ""),
        ("man pizza", {"man": 1, "pizza": 1}, ""),
        ("everyone wearing purple", {"person": None}, ""),
        ("everyone who is walking left", {"person": None}, ""),
        ("each person walking", {"person": None}, ""),
        ("four kids", {"kid": 4}, ""),
        ("3 dogs run", {"dog": 3}, "run"),
        ("twenty five cars", {"car": 25}, ""),
        ("two dozen eggs", {"egg": 24}, ""),
        ("a hundred birds", {"bird": 100}, ""),
        ("traffic cones", {"traffic cone": None}, ""),
        ("the people in black jackets", {"person": None}, ""),
        ("the man in black waves", {"man": 1}, "waves"),
        ("the girl who waves", {"girl": 1}, "waves"),
        ("a resident falls", {"person": 1}, "falls"),
        ("the security guards", {"person": None}, ""),
        ("a dog (brown) runs", {"brown dog": 1}, "runs"),
        ("a (brown) dog", {"brown dog": 1}, ""),
        ("a man walks (slowly)", {"man": 1}, ""),
        ("peple walking", {"person": None}, ""),
    ],
)
def test_the_detector_is_asked_for_what_was_meant(sentence, queries, actions):
    parsed = parse_sentence(sentence)
    assert [(m.query, m.phrase.count) for m in parsed.mentions] == list(queries.items())
    assert " ".join(parsed.actions) == actions


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("cat . dog . person .", [("cat", 0), ("dog", 2), ("person", 4)]),
        ("a person (left) holds two cups", [("a person", 1), ("two cups", 5)]),
        ("near the door children chase a cat", [("the door", 2), ("children", 3), ("a cat", 6)]),
        ("when does the man open the door?", [("the man", 3), ("the door", 6)]),
        ("show me the girafe", [("the girafe", 3)]),
    ],
)
def test_phrases_keep_the_positions_and_the_spelling_that_were_typed(sentence, expected):
    assert [(phrase.text, phrase.position) for phrase in find_phrases(sentence)] == expected


@pytest.mark.parametrize(
    ("sentence", "said"),
    [
        ("a man (left) and a dog", 'subject "a man" (left) and "a dog"'),
        ("a boy or girl", 'subject "a boy" or "girl"'),
        ("a person sits or lies down", 'subject "a person"; action "sits or lies"'),
        ("a girafe", 'subject "a girafe"; "girafe" taken for "giraffe"'),
        ("a red bke", 'subject "a red bke"; the dictionary lacks "bke" (did you mean "bike"?)'),
        (
            "[a girafe]",
            'subject "a girafe"; the dictionary lacks "girafe" (did you mean "giraffe"?)',
        ),
    ],
)
def test_the_line_tells_of_alternatives_and_of_doubtful_words(sentence, said):
    assert str(parse_sentence(sentence)) == f"Read as: {said}."


def test_the_scorer_gets_each_alternative_and_no_word_that_only_asks():
    parsed = parse_sentence("show me when a man sits, kneels or lies down")
    assert parsed.alternatives == ("a man sits", "a man kneels", "a man lies down")
    assert parse_sentence("falling").event == "someone falling"


def test_a_role_still_ranks_the_people_and_a_subject_keeps_its_noun():
    [anyone] = parse_sentence("the nurse").mentions
    assert anyone.is_qualified and anyone.description == "the nurse"
    assert parse_sentence("the nurse", subject=True).mentions[0].query == "nurse"


@pytest.mark.parametrize("subject", [False, True])
@pytest.mark.parametrize(
    ("sentence", "said"),
    [
        ("un hombre camina", "Spanish"),
        ("ein Hund läuft", "German"),
        ("le chien court", "French"),
        ("男人在跑", "Only English"),
        ("[собака] бежит", "Only English"),
    ],
)
def test_another_language_is_refused(sentence, said, subject):
    with pytest.raises(UserError, match=said):
        check_mentions(sentence, DecodeOptions(subject=subject))


@pytest.mark.parametrize("sentence", ["asdfgh", "pies biegnie", "mężczyzna otwiera drzwi"])
def test_unknown_words_are_refused_rather_than_reported_absent(sentence):
    with pytest.raises(UserError, match="not understood"):
        check_mentions(sentence, DecodeOptions())
    check_mentions(f"[{sentence}]", DecodeOptions())


@pytest.mark.parametrize("sentence", ["peple walking", "a man in a café", "a segway"])
def test_a_typo_or_a_rare_word_is_no_other_language(sentence):
    check_mentions(sentence, DecodeOptions())


def test_an_object_with_an_unknown_name_is_not_reported_absent():
    notes = missing_object_notes(find_phrases("a girafe licks a blorptex"), ())
    assert list(notes) == ['Not found: "a girafe".', 'Not understood: "a blorptex".']


WORDS = "did show me who she fall or , ( ) ? . ! 3 dozen half a man dogs not one is peple [ ] - '"


@hypothesis.settings(max_examples=400, deadline=None)
@hypothesis.given(st.lists(st.sampled_from(WORDS.split()), max_size=9).map(" ".join), st.booleans())
def test_any_words_are_parsed_with_positions_inside_the_sentence(sentence, subject):
    parsed = parse_sentence(sentence, subject=subject)
    assert str(parsed).startswith("Read as")
    assert all(0 <= m.phrase.position < len(sentence.split()) for m in parsed.mentions)
