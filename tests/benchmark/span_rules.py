"""Scores rules that turn a curve of similarities into a span, on Charades-STA.

    python -m tests.benchmark.span_rules FEATURES [--split train] [--search]

FEATURES holds CLIP ViT-B/32 features for each second, and `train.jsonl`, `val.jsonl` and
`test.jsonl`. Sentences are embedded by X-CLIP's text tower, which was fine-tuned from that CLIP's.
No rule knows where in a video events tend to be, and none depends on the encoder.
"""

import argparse
import dataclasses
import itertools
import json
import pathlib

import numpy as np
from scipy import ndimage

from omnistvg_jax.models.zero_shot import spans
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS

TEXT_MODEL = "microsoft/xclip-base-patch32"
GRID = {
    "subject_weight": (0.0, 0.5, 1.0),
    "smoothing_fraction": (0.025, 0.05, 0.075),
    "event_level": (0.2, 0.3, 0.4),
    "event_pause_seconds": (2, 3, 5),
}


def load(folder, split):
    """Returns each sentence's logits, those of "a person", and its span."""
    import torch
    import transformers

    model = transformers.XCLIPModel.from_pretrained(TEXT_MODEL)
    tokenize = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    rows = list(map(json.loads, (folder / f"{split}.jsonl").read_text().splitlines()))
    texts = tokenize(["a person", *(r["query"] for r in rows)], padding=True, return_tensors="pt")
    with torch.inference_mode():
        embedded = model.text_projection(model.text_model(**texts).pooler_output)
    person, *sentences = 100 * torch.nn.functional.normalize(embedded).numpy()
    features = (np.load(folder / f"clip_features/{row['vid']}.npz")["features"] for row in rows)
    return [
        (frames @ sentence, frames @ person, row["relevant_windows"][0])
        for row, frames, sentence in zip(rows, features, sentences, strict=True)
    ]


def mean_iou(examples, find):
    found = [find(sentence, person) for sentence, person, _ in examples]
    ends = np.array([[(s.start, s.stop), e[2]] for s, e in zip(found, examples, strict=True)])
    shared = (ends[..., 1].min(1) - ends[..., 0].max(1)).clip(0)
    return 100 * np.mean(shared / np.ptp(ends, axis=(1, 2)))


def by_rule(rule):
    return lambda x, person: spans.event_spans(x - rule.subject_weight * person, 1, rule)[0]


def without_verifier(x, person):
    x = ndimage.gaussian_filter1d(x - person, THRESHOLDS.smoothing_seconds, mode="nearest")
    found = spans.action_spans(range(len(x)), x, 1)
    return max(found, key=lambda span: x[span].mean() + np.log(len(span)) / 2)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("features", type=pathlib.Path)
    parser.add_argument("--split", default="train")
    parser.add_argument("--search", action="store_true")
    args = parser.parse_args()
    examples = load(args.features, args.split)
    rules = {
        "the whole video": lambda x, _: range(len(x)),
        "the best run above the mean": lambda x, _: next(spans.positive_spans(x - x.mean())),
        "the engine's rule with no verifier": without_verifier,
        "the engine's rule": by_rule(THRESHOLDS),
    }
    for values in itertools.product(*GRID.values()) if args.search else ():
        fields = dict(zip(GRID, values, strict=True))
        rules[str(fields)] = by_rule(dataclasses.replace(THRESHOLDS, **fields))
    for name, find in rules.items():
        print(f"{mean_iou(examples, find):.1f} {name}")


if __name__ == "__main__":
    main()
