import jax
import numpy as np
import pytest

from omnistvg_jax.language import text
from omnistvg_jax.networks.losses.tubes import class_probabilities
from omnistvg_jax.networks.omnitube.words import WordHead
from tests import helpers

SENTENCE = " A  skateboarder's dog, near the Café."


@pytest.mark.parametrize(
    "name", ["words", pytest.param("FacebookAI/roberta-base", marks=pytest.mark.slow)]
)
def test_a_words_tokens_spell_it(name):
    tokenizers = pytest.importorskip("tokenizers")
    stored = (
        text.fit_tokenizer([SENTENCE])
        if name == "words"
        else text.download_tokenizer(helpers.downloaded(name))
    )
    tokenize, decode = text.Tokenizer(stored), tokenizers.Tokenizer.from_str(stored).decode
    ids, words = np.array(tokenize(SENTENCE)), np.array(tokenize.words(SENTENCE))
    spelled = [decode(ids[words == n].tolist()).replace(" ", "") for n in range(words.max() + 1)]
    assert spelled == SENTENCE.lower().split()
    assert (words == -1).sum() == (0 if name == "words" else 2) and (words >= 0).sum() > 6


def test_a_box_gets_the_word_like_what_is_under_it_wherever_that_word_stands():
    marker, filler, cat, dog = 9 * np.eye(4, dtype=np.float32)
    appearance = np.stack([cat, filler, dog, filler])[None, None]  # One row of four cells.
    boxes = np.float32([[0.05, 0.3, 0.2, 0.5], [0.5, 0.3, 0.2, 0.5]])[None, None, None]
    head, states = WordHead(8, (1, 4), np.float32), np.ones((1, 1, 1, 2, 4), np.float32)

    def inputs(tokens, words):
        return states, boxes, appearance, np.stack(tokens)[None], np.array([words])

    first = inputs([marker, cat, filler, dog, dog], [-1, 0, 1, 2, 2])
    second = inputs([marker, filler, dog, cat, marker], [-1, 0, 1, 2, -1])
    variables = jax.jit(head.init)(jax.random.key(0), *first)
    variables["params"]["look"]["kernel"] = np.eye(4)
    variables["params"]["words"]["kernel"] = np.eye(8, 4)
    for given, expected in ((first, [0, 2]), (second, [2, 1])):
        logits = jax.jit(head.apply)(variables, *given)[0, 0, 0]
        assert logits[:, :-1].argmax(-1).tolist() == expected
        for kind in ("sigmoid", "softmax"):
            chances = class_probabilities(logits, kind)
            assert not chances[:, 3:-1].any()
            np.testing.assert_allclose(chances.sum(-1), 1, atol=1e-3)
