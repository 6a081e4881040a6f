import hypothesis
import pytest
from hypothesis import strategies as st

from omnistvg_jax import find_phrases


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("a woman plays with two dogs", [("a woman", 1, 1), ("two dogs", 5, 2)]),
        ("[a woman] plays with [two dogs] and a cat", [("a woman", 1, 1), ("two dogs", 5, 2)]),
        ("People walk in different directions", [("People", 0, None)]),
        ("A race car drifts to the right", [("A race car", 2, 1)]),
        (
            "A train, a duck and 3 bears move",
            [("A train", 1, 1), ("a duck", 3, 1), ("3 bears", 6, 3)],
        ),
        ("The man in a red shirt rides a horse.", [("The man", 1, 1), ("a horse", 8, 1)]),
        ("A man skates and jumps", [("A man", 1, 1)]),
        ("a few birds fly over a pair of boats", [("a few birds", 2, None), ("boats", 8, 2)]),
        ("two black and white cats sleep", [("two black and white cats", 4, 2)]),
        ("Three sheep graze", [("Three sheep", 1, 3)]),
        ("it is [the man in a hat]", [("the man in a hat", 3, 1)]),
        ("and then", []),
    ],
)
def test_objects_are_found_with_their_head_nouns_and_counts(sentence, expected):
    assert [(p.text, p.position, p.count) for p in find_phrases(sentence)] == expected


WORDS = "a the two 0 dog dogs red and , of group in runs running is [ ] [cat] <b> 猫 é . to 's"


@hypothesis.settings(max_examples=400)
@hypothesis.given(st.lists(st.sampled_from(WORDS.split()), max_size=9).map(" ".join))
def test_any_words_give_positions_inside_the_sentence(sentence):
    assert all(0 <= phrase.position < len(sentence.split()) for phrase in find_phrases(sentence))


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("a man rides a horse and a dog runs", {"man": 1, "horse": 1, "dog": 1}),
        ("a traffic light and a fire hydrant", {"light": 1, "hydrant": 1}),
        ("a 3 year old boy kicks a ball", {"boy": 1, "ball": 1}),
        ("the girls' dog runs", {"dog": 1}),
        ("player number 10 kicks the ball", {"player": 1, "ball": 1}),
        ("cats & dogs", {"cats": None, "dogs": None}),
        ("a man holds a camera", {"man": 1, "camera": 1}),
        ("a woman watches a screen", {"woman": 1, "screen": 1}),
        ("a man walks towards the camera", {"man": 1}),
        ("a man without a hat", {"man": 1}),
        ("a pair of scissors", {"scissors": 1}),
        ("person turn on the light.", {"person": 1, "light.": 1}),
        ("there is a toy beneath a child", {"toy": 1, "child": 1}),
        ("two white sheep walk", {"sheep": 2}),
        ("an adult speaks to a child", {"adult": 1, "child": 1}),
        ("an adult wearing sunglasses rides a bike on the road", {"adult": 1, "bike": 1}),
    ],
)
def test_verbs_labels_places_and_clothes_are_not_taken_for_objects(sentence, expected):
    assert {sentence.split()[p.position]: p.count for p in find_phrases(sentence)} == expected
