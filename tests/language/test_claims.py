"""The claims of a sentence: its colours, clothes and actions, with negation and order."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnistvg_jax.language.parser import parse_sentence


def parse(sentence):
    return parse_sentence(sentence, verified=True)


@pytest.mark.parametrize(
    ("sentence", "claims"),
    [
        ("the man in the red hat", ["0 wearing a red hat"]),
        ("a man in a blue shirt and jeans", ["0 wearing a blue shirt", "0 wearing jeans"]),
        ("a man without a hat", ["0 not wearing a hat"]),
        ("a man with no hat", ["0 not wearing a hat"]),
        ("a man without a backpack", ["0 not holding or wearing a backpack"]),
        ("the dog that is not running", ["0 not running"]),
        ("a car that is not red", ["0 not red"]),
        ("a dog (brown)", ["0 brown"]),
        ("a black and white dog runs to the left", ["0 black and white", "0 running"]),
        ("did anyone fall?", ["0 falling"]),
        ("a person sits or lies down", ["0 sitting or lying down"]),
        ("a man rides a bike while a dog barks", ["0 riding a bike", "2 barking"]),
        ("a person sits on a chair reading a book", ["0 sitting on a chair", "0 reading a book"]),
        ("person turns on a light", ["0 turning on a light"]),
        ("person puts the broom down", ["0 putting the broom down"]),
        ("a person starts running", ["0 running"]),
        ("dancing people", ["0 dancing"]),
        ("a black man", []),
        ("a car turns", []),
    ],
)
def test_claims(sentence, claims):
    assert [f"{claim.mention} {claim}" for claim in parse(sentence).claims] == claims


@pytest.mark.parametrize(
    ("sentence", "earlier", "later", "main"),
    [
        ("a person sits and then falls", "sitting", "falling", "sitting"),
        ("a person sits before falling", "sitting", "falling", "sitting"),
        ("a person falls after drinking", "drinking", "falling", "falling"),
        ("after he drinks, a person falls", "drinking", "falling", "falling"),
    ],
)
def test_order(sentence, earlier, later, main):
    parsed = parse(sentence)
    assert [*map(str, parsed.order.sequence), str(parsed.order.main)] == [earlier, later, main]
    assert not parsed.unused


def test_what_is_denied_gets_no_tube_and_may_be_denied_for_now_or_throughout():
    assert [m.noun for m in parse("a person is not holding a cup").mentions] == ["person"]
    sentences = "a dog is not running", "a dog does not run", "a dog sits without running"
    assert [parse(s).claims[-1].at_no_time for s in sentences] == [False, True, True]


def test_the_first_time_is_not_the_first_from_the_left():
    parsed = parse("the first time a person falls")
    assert (parsed.which_time, parsed.mentions[0].places) == ("first", ())
    assert parse("a person falls for the last time").which_time == "last"


WORDS = (
    "a the man dog red hat not no without falls is running and or then after , first time in who"
)


@given(st.lists(st.sampled_from(WORDS.split()), min_size=1, max_size=9), st.booleans())
def test_every_claim_is_about_a_mention(words, subject):
    parsed = parse_sentence(" ".join(words), subject=subject, verified=True)
    assert all(claim.mention < len(parsed.mentions) for claim in parsed.claims)


@pytest.mark.parametrize(
    ("sentence", "touches"),
    [
        ("a cat sleeps on a sofa", True),
        ("a man is holding a cup", True),
        ("a person turns on a lamp", False),
        ("a woman looks in a mirror", False),
        ("a dog chases a ball", False),
        ("a dog next to a bench", False),
    ],
)
def test_only_some_words_say_that_two_objects_touch(sentence, touches):
    first, _ = parse_sentence(sentence, verified=True).mentions
    assert first.touches == touches
