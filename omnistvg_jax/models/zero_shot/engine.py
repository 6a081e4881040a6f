"""The zero-shot engine's interface: from a video and a sentence to ranked occurrences."""

import dataclasses

from omnistvg_jax.core import limits
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.language import parser
from omnistvg_jax.language.phrases import check_language
from omnistvg_jax.media.sampling import SampledFrames
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions, Engine
from omnistvg_jax.models.zero_shot import checks, detection, video_features, weights
from omnistvg_jax.models.zero_shot.detection import PhraseDetections
from omnistvg_jax.models.zero_shot.occurrences import OccurrenceSearch
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.verification import VerifiedSearch
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures
from omnistvg_jax.pretrained import hub
from omnistvg_jax.pretrained.detector import Detector
from omnistvg_jax.pretrained.scorer import Scorer
from omnistvg_jax.pretrained.verifier import Verifier


def check_mentions(sentence: str, options: DecodeOptions, *, nouns_only: bool = False) -> None:
    """Refuses a sentence that is not understood, or that names no object or too many."""
    check_language(sentence, any_words=options.subject)
    parsed = parser.parse_sentence(sentence, subject=options.subject, nouns_only=nouns_only)
    if parsed.denies_subject and not options.subject:
        raise UserError(
            "The sentence says that something is absent, which has no span and no tube. Ask for "
            'the opposite, as in "someone falls": the answer is "not found" if nobody does.'
        )
    if not parsed.mentions:
        raise UserError(
            "The sentence names no object that could be recognised. Write it in English, or "
            'mark the objects, as in "[a woman] plays with [two dogs]".'
        )
    count = sum(mention.phrase.count or 1 for mention in parsed.mentions)
    limits.check(count, limits.OBJECTS, "The sentence has {} objects")


class ZeroShot(Engine):
    """Grounds with frozen models.

    With no verifier it takes the sentence to be true, and with no scorer it uses only the nouns.
    """

    def __init__(
        self,
        fps: float,
        detector: Detector,
        scorer: Scorer | None,
        verifier: Verifier | None = None,
    ) -> None:
        self._fps, self._detector, self._scorer, self._verifier = fps, detector, scorer, verifier
        self.sources = [model.source for model in (detector, scorer, verifier) if model]
        if verifier:
            self.NAME = "Zero-shot engine (OWL-ViT, SigLIP 2 and SmolVLM2), not OmniTube."
        elif scorer:
            self.NAME = (
                "Zero-shot engine (OWL-ViT and SigLIP 2), not OmniTube: with no verifier, it does "
                "not check that the sentence is true."
            )
        else:
            self.NAME = (
                "Zero-shot engine (OWL-ViT), not OmniTube: it finds when the named objects are in "
                "view, and does not understand verbs."
            )

    def identity(self) -> object:
        tables = [weights.tables(), *[checks.tables()] * bool(self._verifier)]
        return [*map(hub.identity, self.sources), self._fps, *tables]

    def check_sentence(self, sentence: str, options: DecodeOptions) -> None:
        check_mentions(sentence, options, nouns_only=not self._scorer)

    def encode_video(self, video: Video, max_frames: int) -> VideoFeatures:
        fps = min(self._fps, max_frames / video.duration)
        return video_features.extract(video, fps, self._detector, self._scorer)

    def predict(self, encoded: SampledFrames, sentence: str, options: DecodeOptions) -> Grounding:
        assert isinstance(encoded, VideoFeatures)
        search = self.search(encoded, sentence, options)
        occurrences = (found.occurrence for found in search.run())
        answer = Grounding(search.sentence.caption).with_occurrences(occurrences)
        notes = str(search.sentence), *search.missing_object_notes(answer.tubes)
        return dataclasses.replace(answer, notes=notes)

    def search(
        self, video: VideoFeatures, sentence: str, options: DecodeOptions
    ) -> OccurrenceSearch:
        """Parses the sentence and sets up the detection of its phrases."""
        parsed = parser.parse_sentence(
            sentence,
            subject=options.subject,
            nouns_only=not self._scorer,
            verified=bool(self._verifier),
        )
        if options.subject:  # The second phrase may say where the subject is.
            phrases = [PhraseDetections(video, self._detector, m) for m in parsed.mentions[:2]]
        else:
            phrases = detection.detect_jointly(video, self._detector, parsed.mentions)
        default = THRESHOLDS.least_chance if self._verifier else THRESHOLDS.presence
        threshold = default if options.threshold is None else options.threshold
        fields = video, parsed, phrases, options.subject, threshold
        if self._verifier:
            return VerifiedSearch(*fields, checks.Checker(video, self._verifier))
        return OccurrenceSearch(*fields)
