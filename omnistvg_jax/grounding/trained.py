"""The engines that run a trained model. They see a long video in windows that overlap by half."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from scipy.special import softmax

from omnistvg_jax import feature_files, settings, tasks
from omnistvg_jax.errors import UserError
from omnistvg_jax.extractors import hub
from omnistvg_jax.extractors.clips import ClipEncoder
from omnistvg_jax.extractors.sentences import SentenceEncoder
from omnistvg_jax.grounding import phrases
from omnistvg_jax.grounding.engine import Engine, Found
from omnistvg_jax.grounding.spool import Spool
from omnistvg_jax.media import jpeg
from omnistvg_jax.media.video import Video
from omnistvg_jax.ops import linking
from omnistvg_jax.preprocessing import sampling
from omnistvg_jax.queries import Answer
from omnistvg_jax.structs import checksum, stack
from omnistvg_jax.tasks.base import Assets
from omnistvg_jax.tasks.moments import decoding, examples, rules
from omnistvg_jax.training import state
from omnistvg_jax.training.devices import Devices
from omnistvg_jax.training.workdir import Workdir

Infer = Callable[[Any], Any]  # From one example's inputs to its outputs.


def load(source: str, overrides: Mapping[str, str]) -> Engine:
    workdir = Workdir.open(source)
    config, assets = settings.override(workdir.read_config(), overrides), workdir.read_assets()
    task = tasks.for_config(config)(config, assets)
    shapes = Devices(jax.local_devices()[:1]).abstract(state.shapes(task, config))
    _, params = workdir.read_weights("best", *shapes, ema=config.inference.use_ema)
    compiled = functools.partial(jax.jit(task.infer), params)

    def infer(inputs: Any) -> Any:
        return jax.tree.map(lambda x: np.asarray(x)[0], compiled(stack([inputs], 1)))

    engine = _ENGINES[config.task](config, assets, task, infer)
    engine.identity = [config.to_dict(), assets, checksum(params)]
    return engine


def _windows(length: int, size: int) -> Iterator[slice]:
    for start in range(0, max(length - size, 0), -(-size // 2)):
        yield slice(start, start + size)
    yield slice(max(length - size, 0), length)


def _padded(length: int) -> int:
    return -(-length // 8) * 8


class Tubes:
    identity: object

    def __init__(self, config: ConfigDict, assets: Assets, task: Any, infer: Infer) -> None:
        self._data, self._examples, self._infer = config.data, task.examples, infer
        self._decode = dataclasses.replace(task.decoder, position_base=0)

    def check(self, sentence: str) -> None:
        self._tokens(sentence)

    def _tokens(self, sentence: str) -> int:
        return self._examples.token_length(
            [{"key": "the video", "caption": phrases.unmarked(sentence)}]
        )

    def watch(self, video: Video) -> tuple[Video, np.ndarray, Spool[bytes]]:
        count = video.num_frames
        frame_ids = sampling.choose_frames(count, video.fps, rate=self._data.fps, most=count)
        return video, frame_ids, Spool(map(jpeg.encode, video.frames(frame_ids, self._data.canvas)))

    def ground(self, watched: tuple[Video, np.ndarray, Spool[bytes]], sentence: str) -> Found:
        """Returns the answer from the window in which the model is surest."""
        windows = _windows(len(watched[1]), self._data.max_frames)
        found = (self._in_window(*watched, sentence, window) for window in windows)
        return max(found, key=lambda pair: pair[0])[1]

    def _in_window(
        self,
        video: Video,
        frame_ids: np.ndarray,
        frames: Spool[bytes],
        sentence: str,
        window: slice,
    ) -> tuple[float, Found]:
        first, end = linking.covered_frames(
            frame_ids, window.start, window.stop - 1, video.num_frames
        )
        jpegs, about = list(frames.read(window)), (video.fps, video.width, video.height)
        clip = sampling.Clip(
            phrases.unmarked(sentence), jpegs, frame_ids[window] - first, end - first, *about
        )
        outputs = self._infer(
            self._examples.inputs(clip, _padded(len(jpegs)), self._tokens(sentence))
        )
        outputs = jax.tree.map(lambda x: x[: len(jpegs)], outputs)
        found = self._decode(outputs, clip)
        tubes = [dataclasses.replace(tube, start=tube.start + first) for tube in found.tubes]
        surety = softmax(outputs.boundary_logits, axis=0).max(0).prod()
        surety *= max((tube.score for tube in tubes), default=0)
        notes = ["OmniTube."] + ["No object was found."] * (not tubes)
        return surety, Found(found.start + first, found.end + first, tubes, notes)


class Moments:
    identity: object

    def __init__(self, config: ConfigDict, assets: Assets, task: Any, infer: Infer) -> None:
        data, trained = config.data, assets["features"]
        given = {name: hub.canonical(data[name]) for name in ("extractor", "sentence_encoder")}
        rules.check_same_features(trained, given)
        extractor, encoder = (trained[name] or given[name] for name in given)
        if len(trained["video_widths"]) > 1 or not encoder:
            raise UserError(
                "This model reads features that cannot be made here, such as SlowFast's, so it "
                "cannot take a raw video. Train on features from `omnistvg features`."
            )
        if not extractor:
            raise UserError(
                "This model's features came from an unknown extractor. If they are CLIP's, name "
                "it, as in --config.data.extractor=openai/clip-vit-base-patch32."
            )
        self._clips, self._sentences = ClipEncoder(extractor), SentenceEncoder(encoder)
        widths = {"video_widths": [self._clips.width], "sentence_width": self._sentences.width}
        rules.check_same_features(trained | {"sentence_width": data.sentence_width}, widths)
        self._seconds, self._window = trained["clip_seconds"], assets["longest"]
        self._nms, self._infer = config.inference.nms, infer

    def check(self, sentence: str) -> None:
        self._sentences.tokens(phrases.unmarked(sentence))

    def watch(self, video: Video) -> tuple[Video, np.ndarray]:
        return video, feature_files.normalized(self._clips(video, self._seconds))

    def ground(self, watched: tuple[Video, np.ndarray], sentence: str) -> Found:
        video, clips = watched
        [words] = self._sentences([self._sentences.tokens(phrases.unmarked(sentence))], batch=1)
        words, spans, scores = feature_files.normalized(words), [], []
        saliency = np.full(len(clips), -np.inf)
        for window in _windows(len(clips), self._window):
            length = len(part := clips[window])
            found = self._infer(examples.inputs(part, words, _padded(length), _padded(len(words))))
            spans.append((window.start + found.spans.clip(0, 1) * length) * self._seconds)
            scores.append(found.scores)
            saliency[window] = np.maximum(saliency[window], found.saliency[:length])
        ranked = decoding.rank(
            np.concatenate(spans), np.concatenate(scores), video.duration, self._nms
        )
        start, last = video.frame_at(ranked[0, :2] - [0, 1e-3]).tolist()
        notes = ["RGTR: it finds moments, and no boxes."]
        return Found(start, max(start, last) + 1, [], notes, Answer(ranked, saliency.round(4)))


_ENGINES: dict[str, Callable[..., Engine]] = {"tubes": Tubes, "moments": Moments}
