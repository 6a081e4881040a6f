"""The Python interface."""

import contextlib
import logging
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import Literal

import jax
from etils import epy

from omnistvg_jax.core import limits
from omnistvg_jax.core.batching import Batcher
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.typed import Fraction, validate
from omnistvg_jax.inference import feature_cache
from omnistvg_jax.inference.result import Result, build_result
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.inference.trained import TrainedEngine, stored_calibration
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.masks.refiner import MaskRefiner
from omnistvg_jax.models.masks.tracker import MaskTracker
from omnistvg_jax.models.zero_shot.engine import ZeroShot
from omnistvg_jax.pretrained import detector as detectors
from omnistvg_jax.pretrained import scorer as scorers
from omnistvg_jax.pretrained import verifier as verifiers

with epy.lazy_imports():  # Orbax is slow to import, and the zero-shot engine does without.
    from omnistvg_jax.formats import workdir as workdirs
    from omnistvg_jax.models import registry

DEFAULT_FPS = 2.0


class Grounder:
    """Finds when a sentence's event happens in a video, and where its objects are."""

    def __init__(self, runner: Runner, tracker: MaskTracker | None = None) -> None:
        """Private: use `Grounder.load`."""
        self._runner, self._tracker = runner, tracker or MaskTracker.named()

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str] | None = None,
        *,
        fps: float = DEFAULT_FPS,
        detector: str = detectors.DEFAULT,
        overrides: Mapping[str, object] | None = None,
        long_videos: str = "windows",
        scorer: str | os.PathLike[str] | None = None,
        nouns_only: bool = False,
        trust_code: bool = False,
        segmenter: str | os.PathLike[str] | None = None,
        mask_size: int | None = None,
        verifier: str | os.PathLike[str] | None = None,
    ) -> "Grounder":
        """Loads a trained model or, with no source, the zero-shot engine.

        Args:
            source: a run's workdir, a folder from `omnistvg export`, or `hf://USER/NAME`.
            fps: the frames that the zero-shot engine looks at each second.
            detector: the zero-shot engine's OWL-ViT, as a Hugging Face name or a folder.
            overrides: config fields of a trained model, such as `inference.keep_threshold`.
            long_videos: a trained model sees them in "windows", or all at once with "thin".
            scorer: the zero-shot engine's SigLIP 2, as a Hugging Face name or a folder.
            nouns_only: do without that model, and read nothing but the sentence's objects.
            trust_code: let a run or an export import the code of its own that it names.
            segmenter: the SAM 2.1 that makes masks, as a Hugging Face name or a folder.
            mask_size: the side, in pixels, of the square in which that model sees a frame.
            verifier: the zero-shot engine's SmolVLM2, as a name or a folder, or "none".
        """
        fields = {name: str(value) for name, value in (overrides or {}).items()}
        name = None if source is None else os.fspath(source)
        scorer = None if scorer is None else os.fspath(scorer)
        verifier = None if verifier is None else os.fspath(verifier)
        tracker, options = (
            MaskTracker.named(segmenter, mask_size),
            (nouns_only, trust_code, verifier),
        )
        return cls(load_runner(name, fps, detector, fields, long_videos, scorer, *options), tracker)

    def ground(
        self,
        video: str | os.PathLike[str],
        sentence: str,
        *,
        image_fps: float = 25.0,
        subject: bool = False,
        threshold: float | None = None,
        start: float | None = None,
        end: float | None = None,
        masks: bool = False,
        whole_video: bool = False,
    ) -> Result:
        """Further sentences about the same video reuse its features. Bad input is a `ValueError`.

        Args:
            video: a video, a GIF or a folder of images.
            sentence: its objects may be marked, as in "[a woman] plays with [two dogs]".
            image_fps: the frame rate of a folder of images.
            subject: give only the one best tube for the sentence's subject, whatever its score.
            threshold: the chance below which the sentence, or an object, is not found.
            start: the second from which to look. Times and frames stay the whole video's.
            end: the second at which to stop.
            masks: give each object a mask on every frame, and take its boxes from the masks.
            whole_video: give masks before and after the event too, up to the nearest cuts.
        """
        if threshold is not None:
            validate("threshold", threshold, Fraction)
        self._runner.options = DecodeOptions(subject, threshold)
        self._runner.refiners = [MaskRefiner(self._tracker, whole_video)] * (masks or whole_video)
        path = pathlib.Path(video).expanduser()
        opened, prediction = self._runner.on_video(
            path, sentence, (start, end), image_fps=image_fps
        )
        engine = self._runner.engine
        detector = engine.sources[0] if isinstance(engine, ZeroShot) else detectors.DEFAULT
        return build_result(opened, prediction, sentence, engine.NAME, detector)


def load_runner(
    source: str | None,
    fps: float,
    detector: str,
    overrides: Mapping[str, str],
    long_videos: str,
    scorer: str | None,
    nouns_only: bool,
    trust_code: bool = False,
    verifier: str | None = None,
) -> Runner:
    validate("long_videos", long_videos, Literal["windows", "thin"])
    if source is None:
        if overrides:
            raise UserError("Config fields are for a trained model; name one with --workdir.")
        if long_videos == "thin":
            raise UserError("Thinning is for a trained model; the zero-shot engine takes an fps.")
        limits.check_rate("fps", fps)
        if nouns_only and (scorer or verifier):
            raise UserError("The nouns-only engine has no scorer or verifier; ask for one of them.")
        return Runner(_zero_shot(fps, detector, scorer, nouns_only, verifier))
    if scorer or verifier or nouns_only:
        raise UserError("A scorer or a verifier, or doing without, is for the zero-shot engine.")
    with logging_unchanged():
        workdir, device = workdirs.Workdir.open(source), Devices(jax.local_devices()[:1])
        config = workdir.read_config(overrides, trust_code=trust_code)
        model = registry.build(config, workdir.read_assets())
        step, params = workdir.read_weights("best", device.abstract(model.shapes), model.config)
        calibration = stored_calibration(model, workdir.about(step))
    _ = model.preprocessor  # A model that cannot take raw videos says so now.
    return Runner(
        TrainedEngine(model, params, Batcher(model.infer, 1, device), long_videos, calibration)
    )


@contextlib.contextmanager
def logging_unchanged() -> Iterator[None]:
    """Orbax and TFDS log through absl, which would leave a handler on the caller's root logger."""
    handlers = logging.root.handlers[:]
    try:
        yield
    finally:
        logging.root.handlers[:] = handlers


def _zero_shot(
    fps: float, detector: str, scorer: str | None, nouns_only: bool, verifier: str | None
) -> ZeroShot:
    owlvit = detectors.Detector(detector)
    try:
        siglip = None if nouns_only else scorers.Scorer(scorer or scorers.DEFAULT)
    except UserError as error:
        raise UserError(
            f"{error}\nTo do without it, pass --nouns-only, or nouns_only=True in Python. The "
            "engine then reads only the sentence's objects, and is wrong much more often."
        ) from error
    smolvlm = None if nouns_only else verifiers.load(verifier)
    attach = feature_cache.attach
    return ZeroShot(fps, attach(owlvit), attach(siglip), attach(smolvlm))
