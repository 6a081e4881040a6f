"""RGTR's demo data: features of videos in which one event follows another.

An event is an actor and an action, and a clip's feature is the sum of their vectors, with noise.
Each sentence names one event of its video.
"""

import json
import pathlib
from collections.abc import Mapping

import numpy as np

from omnistvg_jax.core import storage
from omnistvg_jax.formats import feature_files

VERSION = 1
_FEATURE_DIM = 32
_ACTORS = ("man", "woman", "child", "dog", "cat", "robot")
_ACTIONS = ("runs", "jumps", "eats", "sleeps", "waves", "dances")
_EVENTS_PER_VIDEO, _SENTENCES_PER_VIDEO = 4, 2


def generate(folder: pathlib.Path, counts: Mapping[str, int]) -> None:
    rng = np.random.default_rng(0)
    words = ("the", *_ACTORS, *_ACTIONS)
    visual, textual = ({word: rng.normal(size=_FEATURE_DIM) for word in words} for _ in range(2))
    qid = 0
    for split, count in counts.items():
        lines = []
        for vid in (f"{split}-{number:05}" for number in range(count)):
            lengths = rng.integers(2, 11, _EVENTS_PER_VIDEO)
            edges = np.concatenate([[0], lengths.cumsum()]).tolist()
            drawn = rng.choice(len(_ACTORS) * len(_ACTIONS), _EVENTS_PER_VIDEO, replace=False)
            events = [(_ACTORS[n // len(_ACTIONS)], _ACTIONS[n % len(_ACTIONS)]) for n in drawn]
            clips = np.repeat([visual[who] + visual[what] for who, what in events], lengths, axis=0)
            clips += rng.normal(size=clips.shape)
            feature_files.write(folder / "clip_features" / f"{vid}.npz", features=clips)
            for event in rng.choice(_EVENTS_PER_VIDEO, _SENTENCES_PER_VIDEO, replace=False):
                sentence, qid = ("the", *events[event]), qid + 1
                feature_files.write(
                    folder / "sentence_features" / f"qid{qid}.npz",
                    last_hidden_state=[textual[word] for word in sentence],
                )
                query = {"qid": qid, "query": " ".join(sentence), "vid": vid, "duration": edges[-1]}
                lines.append(json.dumps(query | {"relevant_windows": [edges[event : event + 2]]}))
        storage.write_atomically(folder / f"{split}.jsonl", "\n".join(lines).encode())
