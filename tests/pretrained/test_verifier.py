"""SmolVLM2 with its real weights, against transformers' on a real frame."""

import jax
import numpy as np
import pytest
from PIL import Image

from omnistvg_jax.core import hub_files
from omnistvg_jax.pretrained import verifier

QUESTIONS = (
    "Is there a ball? Answer yes or no.",
    "Is there a giraffe?",
    "Is the ball that lies in the middle of this rather small picture blue? Answer yes or no.",
)


@pytest.mark.slow
def test_packed_questions_get_the_odds_that_transformers_gives_each(smolvlm, monkeypatch):
    monkeypatch.setenv("OMNISTVG_WEIGHT_CACHE_GB", "0")  # No other test reads them in float32.
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    y, x = np.indices((512, 512))
    pixels = np.stack([x // 2, y // 2, np.full_like(x, 200)], -1).astype(np.uint8)
    pixels[np.hypot(x - 200, y - 300) < 120] = 220, 30, 30
    with jax.default_matmul_precision("highest"):
        ours = verifier.Verifier(smolvlm).log_odds(Image.fromarray(pixels), QUESTIONS)

    folder = hub_files.folder(smolvlm, "model.safetensors")
    model = transformers.SmolVLMForConditionalGeneration.from_pretrained(folder, dtype="float32")
    tokenize = transformers.AutoTokenizer.from_pretrained(folder)
    image = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    values = torch.tensor(pixels / 127.5 - 1, dtype=torch.float32).permute(2, 0, 1)[None, None]
    yes, no = (tokenize.encode(words) for words in (" Yes yes", " No no"))
    with torch.inference_mode():
        for question, odds in zip(QUESTIONS, ours, strict=True):
            prompt = f"<|im_start|>User:{image}{question}<end_of_utterance>\nAssistant:"
            inputs = tokenize(prompt, return_tensors="pt")
            logits = model(**inputs, pixel_values=values).logits[0, -1]
            assert odds == pytest.approx(
                float(logits[yes].logsumexp(0) - logits[no].logsumexp(0)), abs=0.02
            )
    assert ours[0] > 0 > ours[1]
