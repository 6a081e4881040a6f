"""Models of random weights, saved by transformers as the published ones are."""

import pytest

TOWER = {
    "hidden_size": 24,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}


def save_clip(folder, config_class="CLIPConfig", model_class="CLIPModel"):
    """The other classes that fit are those of OWL-ViT and SigLIP."""
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    letters = [*"abcdefghijklmnopqrstuvwxyz"]
    words = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    ends = {"bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
    config = getattr(transformers, config_class)(
        text_config={**TOWER, **ends, "vocab_size": len(words)},
        vision_config={**TOWER, "image_size": 32, "patch_size": 8},
        projection_dim=16 if model_class == "CLIPModel" else TOWER["hidden_size"],
    )
    torch.manual_seed(0)
    model = getattr(transformers, model_class)(config)
    for tensor in model.state_dict().values():
        tensor += 0.1 * torch.randn_like(tensor)  # Ones and zeros would hide mix-ups.
    model.save_pretrained(folder)
    return folder
