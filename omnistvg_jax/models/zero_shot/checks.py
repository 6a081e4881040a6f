"""Checks a track against one part of a sentence, by asking the verifier and the scorer.

Each kind of part has a logistic model in `checks.json`, which gives the log odds that it is true
if true and false parts are equally common. `tests/benchmark/whether.py` fits them.
"""

import dataclasses
import functools
import pathlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image
from scipy.special import logit

from omnistvg_jax.core import storage
from omnistvg_jax.language import lexicon, words
from omnistvg_jax.language.claims import Claim
from omnistvg_jax.language.parser import Mention
from omnistvg_jax.models.zero_shot import motion, tracking
from omnistvg_jax.models.zero_shot.detection import PROMPT, PhraseDetections, key_frames
from omnistvg_jax.models.zero_shot.selection import ScoredTrack
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.tracking import Detections, Track
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures
from omnistvg_jax.ops import boxes
from omnistvg_jax.pretrained.verifier import Verifier

_INSTRUCTION = " Answer yes or no."
_WHOLE_FRAME = np.array([0.5, 0.5, 1, 1])


@functools.cache
def tables() -> dict[str, dict[str, float]]:
    return storage.read_json(pathlib.Path(__file__).with_name("checks.json"))["weights"]


@dataclasses.dataclass(frozen=True)
class Check:
    """The evidence about one part of a sentence."""

    part: str  # The user's words for it.
    kind: str
    features: dict[str, float]
    negated: bool = False

    @property
    def logit(self) -> float:
        table = tables()[self.kind]
        total = table["bias"] + sum(table[name] * x for name, x in self.features.items())
        return -total if self.negated else total


def scene(verifier: Verifier, image: Image.Image, sentence: str) -> Check:
    """Checks a sentence that names no object, such as "a kitchen at night"."""
    [answer] = verifier.log_odds(image, [f'Does "{sentence}" describe this image?{_INSTRUCTION}'])
    return Check(sentence, "scene", {"verifier": float(answer)})


def joint_logit(checks: Iterable[Check]) -> float:
    """Returns the log odds that all parts are true, if a false sentence has one false part."""
    return -float(np.logaddexp.reduce([-check.logit for check in checks], initial=-np.inf))


def object_name(mention: Mention) -> str:
    """Leaves out a person's age, sex and role, so that these never veto an answer."""
    return "person" if lexicon.is_person(mention.noun) else mention.noun or "object"


def _separate(cxcywh: np.ndarray) -> int:
    """Counts the boxes that do not lie mostly inside a larger one."""
    xyxy = boxes.to_xyxy(cxcywh[np.argsort(-cxcywh[:, 2:].prod(1))])
    shares = boxes.share_inside(xyxy, xyxy[:, None])
    return int((np.triu(shares, 1).max(0) < THRESHOLDS.part_overlap).sum())


@dataclasses.dataclass(frozen=True)
class Checker:
    video: VideoFeatures
    verifier: Verifier

    def presence(self, mention: Mention, one: ScoredTrack) -> Check:
        """Checks that a track shows the named kind of object, asking only if that is in doubt."""
        features = {"detector": float(logit(np.clip(one.presence, 1e-6, 1 - 1e-6)))}
        check = Check(mention.phrase.text, "detected", features)
        if check.logit > THRESHOLDS.sure_detection_logit:
            return check
        best, name = one.track[[one.track.scores.argmax()]], object_name(mention)
        view = self._surroundings(best, THRESHOLDS.context_scale)
        image = self.video.crop(best.timesteps[0], _WHOLE_FRAME if view[2:].prod() > 0.5 else view)
        [answer] = self._ask(image, [f"Is there a {name}?"])
        features |= {"verifier": answer, "person": float(name == "person")}
        return Check(check.part, "object", features)

    def count(self, mention: Mention, tracks: Sequence[Track]) -> list[Check]:
        """Checks a stated number of objects, unless some frame shows that many of the tracks."""
        rows, stated = tracking.concatenate(tracks), mention.phrase.count or 1
        frames = {int(n): rows.boxes_cxcywh[rows.timesteps == n] for n in np.unique(rows.timesteps)}
        found, timestep = max((_separate(cxcywh), n) for n, cxcywh in frames.items())
        if found >= stated:
            return []
        image, name = self.video.crop(timestep, _WHOLE_FRAME), lexicon.plural(object_name(mention))
        more, same = self._ask(image, [f"Are there {n} {name}?" for n in (stated, found)])
        features = {"found": float(np.log(found / stated)), "verifier": more - same}
        return [Check(mention.phrase.text, "count", features)]

    def motion(self, mention: Mention, track: Track) -> list[Check]:
        """Checks that an object ever moves, or rests, as stated. The camera must be still."""
        stated = [name for name in mention.motions if name in ("moving", "still")]
        if not stated or len(track) == 1:
            return []
        if np.isnan(moving := motion.moving_probabilities(self.video, track)).any():
            return []
        logits = logit(moving.clip(1e-3, 1 - 1e-3)) * (1 if stated[0] == "moving" else -1)
        return [Check(stated[0], "motion", {"track": float(logits.max())})]

    def attribute(self, claim: Claim, phrase: PhraseDetections, track: Track) -> Check:
        """Averages over the track's key frames, the best first, until the answer is clear."""
        keys, seen = key_frames(track), []
        for row in np.argsort(-keys.scores)[: THRESHOLDS.questioned_frames - 1]:
            seen.append(self._about(claim, phrase, keys[[row]], None))
            means = {name: float(np.mean([one[name] for one in seen])) for name in seen[0]}
            check = Check(claim.text, claim.kind, means, claim.negated)
            if abs(check.logit) > THRESHOLDS.clear_logit:
                break
        return check

    def action(self, claim: Claim, phrase: PhraseDetections, likeliest: Detections) -> Check:
        """Returns the best evidence for the action, from detections in the order of likelihood."""
        checks = []
        for row in range(min(len(likeliest), THRESHOLDS.questioned_frames)):
            view = self._view_of_action(phrase, one := likeliest[[row]])
            checks.append(Check(claim.text, "action", self._about(claim, phrase, one, view)))
            if checks[-1].logit > THRESHOLDS.clear_logit:
                break
        return dataclasses.replace(max(checks, key=lambda c: c.logit), negated=claim.negated)

    def _about(
        self, claim: Claim, phrase: PhraseDetections, one: Detections, view: np.ndarray | None
    ) -> dict[str, float]:
        """Returns the features of the claim's likeliest alternative in one frame."""
        video, name = self.video, object_name(phrase.mention)
        assert video.scorer
        image = video.crop(one.timesteps[0], one.boxes_cxcywh[0] if view is None else view)
        [crop] = video.crop_embeddings(one) if view is None else video.scorer.embed_all([image])
        alternatives = (
            dict(self._features(claim.kind, name, predicate, image, crop))
            for predicate in claim.predicates
        )
        return max(alternatives, key=lambda features: Check("", claim.kind, features).logit)

    def _features(
        self, kind: str, name: str, predicate: str, image: Image.Image, crop: np.ndarray
    ) -> Iterator[tuple[str, float]]:
        def likeness(predicate: str) -> float:
            assert self.video.scorer
            text = f"{predicate} {name}" if kind == "colour" else f"{name} {predicate}"
            return float(self.video.scorer.logits(crop, PROMPT + text.strip()))

        # The verifier tends to agree if it sees the verb's object, so it is asked without it too.
        asked = list(dict.fromkeys([predicate, predicate.split()[0]][: 1 + (kind == "action")]))
        answers = self._ask(image, [f"Is the {name} {text}?" for text in asked])
        yield "verifier", min(answers)
        yield "scorer", likeness(predicate) - likeness("")
        named = [word for word in predicate.split() if word in words.COLOURS]
        if named and kind != "action":
            others = set(words.DISTINCT_COLOURS) - {word.replace("grey", "gray") for word in named}
            rivals = [likeness(predicate.replace(named[0], colour)) for colour in sorted(others)]
            yield "rivals", likeness(predicate) - float(np.logaddexp.reduce(rivals))

    def _ask(self, image: Image.Image, questions: Sequence[str]) -> list[float]:
        asked = [question + _INSTRUCTION for question in questions]
        return self.verifier.log_odds(image, asked).tolist()

    def _view_of_action(self, phrase: PhraseDetections, one: Detections) -> np.ndarray:
        """Shows an object's surroundings, unless they hold another of its kind."""
        box, around = one.boxes_cxcywh[0], self._surroundings(one, THRESHOLDS.action_scale)
        found = phrase.in_frame(one.timesteps[0])
        others = found.boxes_cxcywh[found.scores >= THRESHOLDS.rival_score * one.scores[0]]
        is_apart = boxes.iou(boxes.to_xyxy(others), boxes.to_xyxy(box)) < THRESHOLDS.clear_iou
        is_inside = (np.abs(others[:, :2] - around[:2]) < around[2:] / 2).all(1)
        return box if (is_apart & is_inside).any() else around

    def _surroundings(self, one: Detections, scale: float) -> np.ndarray:
        """Returns a square around a detection, as far as the frame has room for it."""
        [cxcywh], video = one.boxes_cxcywh, self.video.video
        pixels = np.array([video.width, video.height])
        side = max(scale * (cxcywh[2:] * pixels).max(), pixels.min() / 3)
        size = (side / pixels).clip(max=1)
        return np.hstack([cxcywh[:2].clip(size / 2, 1 - size / 2), size])
