"""Extracts from a raw video and a sentence the features that RGTR was trained on."""

import numpy as np

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import FeatureDataConfig
from omnistvg_jax.formats.feature_files import normalized
from omnistvg_jax.language import phrases
from omnistvg_jax.media.sampling import SampledFrames
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.preprocessing import Preprocessor
from omnistvg_jax.models.rgtr.config import FeatureProvenance
from omnistvg_jax.pipelines.records import MomentSample
from omnistvg_jax.pretrained import clips, hub
from omnistvg_jax.pretrained.sentences import SentenceEncoder


class FeatureExtractor(Preprocessor):
    def __init__(self, data: FeatureDataConfig, trained: FeatureProvenance) -> None:
        extractor = hub.canonical_name(data.extractor)
        encoder = hub.canonical_name(data.sentence_encoder)
        trained.check_same(extractor=extractor, sentence_encoder=encoder)
        extractor, encoder = trained.extractor or extractor, trained.sentence_encoder or encoder
        if len(trained.video_widths) > 1 or not encoder:
            raise UserError(
                "This model reads features that cannot be made here, such as SlowFast's, so it "
                "cannot take a raw video. Train on features from `omnistvg features`."
            )
        if not extractor:
            raise UserError(
                "This model's features came from an unknown extractor. If they are CLIP's, name "
                "it, as in --config.data.extractor=openai/clip-vit-base-patch32."
            )
        self._clips, self._sentences = clips.ClipEncoder(extractor), SentenceEncoder(encoder)
        self._clip_seconds = trained.clip_seconds
        trained.check_same(video_widths=[self._clips.width])
        if (width := self._sentences.width) != data.sentence_width:
            raise UserError(
                f"{encoder} gives features of width {width}, not {data.sentence_width}."
            )

    def check_sentence(self, sentence: str, options: DecodeOptions) -> None:
        if options.subject:
            raise UserError("RGTR finds moments and no objects, so it has no tube for a subject.")
        self._sentences.tokens(phrases.strip_brackets(sentence))

    def encode_video(self, video: Video, max_frames: int) -> SampledFrames:
        return self._clips(video, self._clip_seconds, max_frames)

    def build_query(
        self, encoded: SampledFrames, sentence: str, options: DecodeOptions
    ) -> MomentSample:
        caption, video = phrases.strip_brackets(sentence), encoded.video
        [words] = self._sentences([self._sentences.tokens(caption)], batch=1)
        rows, seconds = np.stack(encoded.per_frame[:]), self._clip_seconds
        if len(rows) < clips.count_clips(video, seconds):  # `max_frames` made the clips longer.
            seconds = video.duration / len(rows)
        return MomentSample(caption, normalized(rows), normalized(words), seconds, video.duration)
